//! A DEL's one log line and one record, which it leaves however it ends.

use std::{cell::RefCell, ffi::CString, path::PathBuf};

use drain_api::{
    drain::Drain,
    record::{Outcome, Sandbox},
    time::{Uptime, millis, unix_millis},
};
use drain_core::store::RunDir;

use crate::{agent::Agent, fail_open, log};

pub struct Report {
    run_dir: RunDir,
    /// What to report if the DEL were ended now.
    draft: RefCell<Drain>,
}

impl Report {
    pub fn begin(run_dir: &RunDir, sandbox: &Sandbox) -> Self {
        let report =
            Self { run_dir: run_dir.clone(), draft: Drain::new(sandbox, Outcome::Unknown).into() };
        report.revise(|_| {});
        report
    }

    pub fn revise(&self, change: impl FnOnce(&mut Drain)) {
        let mut draft = self.draft.borrow_mut();
        change(&mut draft);
        let text = serde_json::to_vec(&(self.run_dir.path(), &*draft)).ok();
        fail_open::keep_draft(text.and_then(|text| CString::new(text).ok()));
    }

    /// Files the last draft of a DEL that was ended.
    pub fn finish_interrupted(cause: &str, draft: &str) {
        fail_open::install();
        let Ok((run_dir, mut drain)) = serde_json::from_str::<(PathBuf, Drain)>(draft) else {
            return;
        };
        if drain.outcome == Outcome::Unknown && drain.waited_ms > 0 {
            drain.waited_ms += millis(drain.ended.elapsed());
        }
        drain.reason =
            Some(drain.reason.map_or(cause.to_owned(), |first| format!("{first}; {cause}")));
        let run_dir = RunDir::new(run_dir);
        let mut agent = Agent::connect(&run_dir);
        Self { run_dir, draft: drain.into() }.finish(&mut agent);
    }

    pub fn finish(&self, agent: &mut Agent) {
        fail_open::begin_filing();
        let drain = self.draft.borrow().clone();
        let mut drain = Drain { ended: Uptime::now(), ended_at_ms: unix_millis(), ..drain };
        match self.stop_clock(&drain, agent) {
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

    /// If another DEL has stopped it, gives the outcome which that one reported.
    fn stop_clock(&self, drain: &Drain, agent: &Agent) -> Option<Outcome> {
        let (clocks, stem) = (self.run_dir.clocks(), drain.key.file_stem());
        let found = clocks.get(&stem).ok().flatten();
        let mut clock = found.filter(|clock| clock.netns_cookie == drain.netns_cookie)?;
        let reported = clock.outcome;
        if reported.is_none() {
            clock.outcome = Some(drain.outcome);
            agent.tolerate(clocks.put(&stem, &clock));
        }
        reported
    }
}
