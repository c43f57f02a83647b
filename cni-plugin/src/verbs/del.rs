//! DEL: hold the sandbox until its flows have drained, and report how that went.

use drain_api::{drain::Drain, record::Sandbox, settings::Annotations, time::Uptime};
use drain_core::{
    netns::{self, Netns},
    store::RunDir,
};

use crate::{
    agent::Agent, call::Invocation, clock::SharedClock, fail_open, hold::HoldLoop, log,
    report::Report,
};

pub fn del(call: &Invocation) {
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
    let report = Report::begin(&run_dir, &sandbox);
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
    let hold = HoldLoop::new(&netns, &sandbox, settings, &mut agent, &mut clock, &report);
    if let Err(error) = hold.run() {
        report
            .revise(|drain| drain.reason = Some(format!("cannot read the pod's sockets: {error}")));
    }
    report.finish(&mut agent);
}
