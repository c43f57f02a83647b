//! DEL: hold the sandbox until its flows have drained, and report how that went.

use drain_core::{
    netns::{self, Netns},
    record::{Drain, Outcome, Sandbox},
    settings::Annotations,
    store::RunDir,
    time::Uptime,
};

use crate::{agent::Agent, call::Call, clock::SharedClock, fail_open, hold::Hold, log};

pub fn del(call: &Call) {
    let started = Uptime::now();
    let (settings, warnings) = call.config.entry().settings();
    fail_open::watchdog(started + settings.deadline);
    let run_dir = RunDir::new(&settings.run_dir);
    let mut agent = Agent::connect(&run_dir);

    // containerd sends two more DELs for each pod, with no netns.
    let Some(path) = &call.netns else { return agent.forget(&call.key) };
    log::warnings(&warnings);
    let netns = match Netns::open(path) {
        Ok(netns) => netns,
        Err(error) => {
            let sandbox =
                Sandbox { key: call.key.clone(), name: call.name.clone(), ..Sandbox::default() };
            log::drain(&Drain::unknown(&sandbox, format!("netns {}: {error}", path.display())));
            if matches!(error, netns::Error::Gone | netns::Error::NotNetns) {
                agent.forget(&call.key);
            }
            return;
        }
    };

    let mut sandbox = call.sandbox(&netns);
    // A runtime need not repeat at DEL what it said at ADD.
    if let Some(Some(added)) = agent.tolerate(run_dir.sandboxes().get(&call.key.file_stem())) {
        if sandbox.annotations == Annotations::default() {
            sandbox.annotations = added.annotations;
        }
        if sandbox.name.pod.is_empty() {
            sandbox.name = added.name;
        }
    }

    agent.del(&sandbox);
    let mut clock = SharedClock::join(&run_dir, &sandbox, started, &agent);
    let mut drain = Hold::open(&netns, &sandbox, settings, &mut agent, &mut clock)
        .and_then(Hold::run)
        .unwrap_or_else(|error| {
            Drain::unknown(&sandbox, format!("cannot read the pod's sockets: {error}"))
        });

    match clock.finish(drain.outcome, &agent) {
        None => agent.report(&drain),
        Some(first) => {
            // Another DEL of this sandbox has reported, and saw more of the hold than this one.
            drain.outcome = first;
            if first != Outcome::Drained {
                drain.bytes_lost = None;
            }
        }
    }
    log::drain(&drain);
}
