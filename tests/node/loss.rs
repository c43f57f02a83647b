//! On a path that loses packets, resets arrive and live peers are not given up.

use std::{io::Write, thread::sleep, time::Duration};

use drain_tests::{
    lab::{self, FAMILIES, Family},
    traffic::{BODY, End, Received, end_of},
};
use serde_json::json;

use crate::on_node;

/// For each family: peers that are idle, that have stalled, and that have data on its way.
const EACH: [usize; 3] = [300, 300, 150];

#[test]
fn resets_get_through_10_and_30_percent_loss() {
    on_node(|lab| {
        for (percent, reset, most_hung) in [(10, false, 1.0), (10, true, 0.005), (30, true, 0.03)] {
            let mut pod = lab.pod_with("web", json!({"deadline": "1s", "reset": reset}));
            pod.put_behind_nat();
            let (mut flows, mut moving) = (Vec::new(), Vec::new());
            for family in FAMILIES {
                flows.extend(pod.connect_many(family, EACH[0]));
                for (mut server, client) in pod.connect_many(family, EACH[1]) {
                    server.write_all(&BODY[..100_000]).unwrap();
                    flows.push((server, client));
                }
                moving.extend(pod.connect_many(family, EACH[2]));
            }
            lab::drop_forwarded(&format!("numgen random mod 100 < {percent}"));
            moving.iter_mut().for_each(|(server, _)| server.write_all(&BODY[..100_000]).unwrap());
            flows.extend(moving);

            let log = pod.del().finish();
            assert!(lab::stop_dropping() > 100);
            let hung =
                flows.iter().filter(|(_, client)| end_of(&client.stream) == End::Hung).count();
            println!("{percent}% loss: {hung} of {} hang; {log:?}", flows.len());
            assert!(hung as f64 <= most_hung * flows.len() as f64);
            assert!(reset || hung == flows.len());
        }
    });
}

#[test]
fn a_peer_that_pauses_for_7_s_gets_everything_though_most_of_its_answers_are_lost() {
    on_node(|lab| {
        for (family, lost, outcome) in [
            (Family::V4, "", "peer-silent"),
            (Family::V4, "numgen inc mod 4 != 3", "drained"),
            (Family::V6, "numgen inc mod 4 != 3", "drained"),
        ] {
            let pod = lab.pod("web");
            let download = pod.download(family);
            pod.await_zero_window();
            let del = pod.del_and_hold();
            lab::drop_forwarded(&format!("iifname uplink meta l4proto tcp {lost}"));
            sleep(Duration::from_secs(7));
            assert!(lab::stop_dropping() >= 3);
            assert_eq!(download.read() == Received::WHOLE, outcome == "drained");
            assert_eq!(del.finish().outcome(), outcome);
        }
    });
}
