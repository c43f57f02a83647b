//! Whether a gate over very many flows keeps the agent from answering others.

use std::{thread::sleep, time::Duration};

use drain_core::{client::Client, protocol::Request, store::RunDir};
use drain_tests::{
    agent::{self, RUN_DIR},
    cluster::{Cluster, PodSpec},
    crowd::Crowd,
};
use serde::de::IgnoredAny;

use crate::stats::{Samples, target};

const FLOWS: usize = 50_000;

pub fn run() {
    let cluster = Cluster::with_chart(&[]);
    let spec = PodSpec::new("busy", "workload").gate("?min=20s");
    let [pod] = cluster.start_pods([spec]);
    agent::await_status("busy", "gate", "listening");
    let _crowd = Crowd::connect(&pod.netns(), &cluster.client, pod.ip.into(), FLOWS, 0);
    agent::await_status("busy", "flows", FLOWS);

    let mut client = Client::connect(&RunDir::new(RUN_DIR)).unwrap();
    let mut ask_for_10_s = || {
        let mut times = Samples::default();
        for _ in 0..2000 {
            times.time_ms(|| {
                client.send(&Request::Status).unwrap();
                client.receive::<IgnoredAny>(Duration::from_secs(5)).unwrap().unwrap();
            });
            sleep(Duration::from_millis(5));
        }
        times
    };
    let before = ask_for_10_s();
    pod.delete();
    agent::await_status("busy", "gate", "holding");
    let during = ask_for_10_s();
    println!("status, ms: with no gate running {before}, longest {:.1}", before.percentile(100));
    let longest = during.percentile(100);
    target(
        format_args!(
            "during the gate {during}, longest {longest:.1}, under the 100 that DEL waits"
        ),
        longest < 100.0,
    );
}
