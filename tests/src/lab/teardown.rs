//! A pod's DELs, in the order in which a runtime makes them.

use std::{
    path::{Path, PathBuf},
    process::Child,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::Pod;
use crate::{agent::RUN_DIR, cni::DelLog, shell::eventually};

impl Pod {
    /// cni-drain's DEL alone. The pod keeps its network.
    pub fn del_only(&self) -> DelLog {
        DelLog::of(&self.call("DEL").output())
    }

    /// Starts the teardown: cni-drain's DEL, then the main plugin's, then the netns.
    pub fn del(&self) -> Del {
        self.finish_after(self.call("DEL").spawn())
    }

    /// As [`Self::del`], and returns once the DEL has begun to wait.
    pub fn del_and_hold(&self) -> Del {
        // An earlier pod of this name may have left its clock.
        let _ = std::fs::remove_file(self.clock_file());
        let del = self.del();
        self.await_hold();
        del
    }

    pub fn finish_after(&self, running: Child) -> Del {
        let (pod, began) = (self.clone(), Instant::now());
        Del(thread::spawn(move || {
            let output = running.wait_with_output().unwrap();
            let took = began.elapsed();
            pod.del_stock();
            (DelLog::of(&output), took)
        }))
    }

    /// Teardown with no cni-drain in the chain.
    pub fn del_stock(&self) {
        self.datapath.del(&self.netns, &self.result, &|verb, config| self.any_call(verb, config));
        self.netns.remove();
        self.unplugged.set();
    }

    pub fn clock_file(&self) -> PathBuf {
        Path::new(RUN_DIR).join(format!("clocks/{}@eth0.json", self.id()))
    }

    pub fn await_hold(&self) {
        eventually("the hold", || self.clock_file().exists());
    }
}

pub struct Del(JoinHandle<(DelLog, Duration)>);

impl Del {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    pub fn finish(self) -> DelLog {
        self.finish_timed().0
    }

    /// Also how long cni-drain's DEL took.
    pub fn finish_timed(self) -> (DelLog, Duration) {
        self.0.join().unwrap()
    }
}
