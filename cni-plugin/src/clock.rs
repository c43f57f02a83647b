//! One clock a sandbox, so that a retried DEL cannot start the deadline again.

use std::{fs::File, time::Duration};

use drain_api::{
    record::{Clock, Sandbox},
    time::Uptime,
};
use drain_core::{
    netns::Netns,
    store::{RecordDir, RunDir},
};

use crate::{agent::Agent, ledger::Owed};

pub struct SharedClock {
    records: RecordDir<Clock>,
    stem: String,
    clock: Clock,
    /// The clock's file. Of DELs that run at once, the one that locked it reports.
    file: Option<File>,
    is_inherited: bool,
}

impl SharedClock {
    /// Takes over the clock of an earlier DEL, if there is one. Writes nothing.
    pub fn join(run_dir: &RunDir, sandbox: &Sandbox, started: Uptime, agent: &Agent) -> Self {
        let clock = Clock {
            netns: sandbox.netns.clone(),
            netns_cookie: sandbox.netns_cookie,
            started,
            expires: started,
            bytes_queued: 0,
            flows_owing: 0,
            outcome: None,
        };
        let stem = sandbox.key.file_stem();
        let mut shared =
            Self { records: run_dir.clocks(), stem, clock, file: None, is_inherited: false };
        shared.inherit(agent);
        shared
    }

    pub fn started(&self) -> Uptime {
        self.clock.started
    }

    /// What the first DEL found, if this is not the first.
    pub fn inherited(&self) -> Option<Owed> {
        self.is_inherited
            .then_some(Owed { bytes: self.clock.bytes_queued, flows: self.clock.flows_owing })
    }

    /// Sets the clock going for other DELs to see, unless one of them has.
    pub fn start(&mut self, longest: Duration, owed: Owed, agent: &Agent) {
        if self.is_inherited {
            return;
        }
        self.clock.expires = self.clock.started + longest;
        (self.clock.bytes_queued, self.clock.flows_owing) = (owed.bytes, owed.flows);
        match agent.tolerate(self.records.put_if_absent(&self.stem, &self.clock)) {
            Some(true) => self.open_file(),
            Some(false) => self.inherit(agent),
            None => {}
        }
        if agent.fd().is_none() {
            self.remove_dead_clocks();
        }
    }

    /// The agent remembers the start too, for when the run dir cannot.
    pub fn wind_back(&mut self, held_since: Option<Uptime>) {
        self.clock.started =
            held_since.map_or(self.clock.started, |since| since.min(self.clock.started));
    }

    /// Waits until `limit` for a DEL that is still telling the peers: ours would take the link away.
    pub fn await_turn(&self, limit: Uptime) {
        while self.file.as_ref().is_some_and(|file| file.try_lock().is_err())
            && Uptime::now() < limit
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn inherit(&mut self, agent: &Agent) {
        match agent.tolerate(self.records.get(&self.stem)) {
            Some(None) => {}
            // A clock from another netns, or from before a reboot, is not this sandbox's.
            Some(Some(clock))
                if clock.netns_cookie == self.clock.netns_cookie
                    && clock.started <= Uptime::now() =>
            {
                (self.clock, self.is_inherited) = (clock, true);
                self.open_file();
            }
            _ => self.records.remove(&self.stem),
        }
    }

    fn open_file(&mut self) {
        self.file = File::open(self.records.path(&self.stem)).ok();
        self.await_turn(Uptime::default());
    }

    /// The reaper's job, on a node that has no agent.
    fn remove_dead_clocks(&self) {
        for stem in self.records.stems() {
            if let Ok(Some(clock)) = self.records.get(&stem)
                && clock.expires < Uptime::now()
                && Netns::is_gone(&clock.netns, clock.netns_cookie)
            {
                self.records.remove(&stem);
            }
        }
    }
}
