//! The client comes in at one node, through a Service, and the pod is on the other.

use drain_tests::{
    agent,
    cluster::{self, Cluster, PodSpec, SECOND_NODE},
    isolated,
    traffic::{End, Received},
};
use serde_json::json;

use crate::{assert_rescued, await_hold, nginx};

#[test]
fn hold_reset_and_gate_work_across_vxlan() {
    isolated(|| {
        let cluster = Cluster::of_two_nodes();
        cluster::install_chart(&[]);
        let annotated =
            |name, annotations| nginx(name).set(&["metadata", "annotations"], annotations);
        let abrupt = |name| PodSpec::new(name, "nginx-abrupt").send_buffer(64 << 10);
        let specs = [
            annotated("opted-out", json!({"cni-drain/enabled": "false"})),
            nginx("held"),
            annotated("reset", json!({"cni-drain/deadline": "1s"})),
            abrupt("no-hook"),
            abrupt("gated")
                .gate("?timeout=85")
                .set(&["spec", "terminationGracePeriodSeconds"], 90.into()),
        ];
        let pods = cluster.start_pods(specs.map(|spec| spec.on_node(SECOND_NODE)));
        cluster.on_second_node(|| agent::await_status("gated", "gate", "listening"));
        let mut node_ports = 30080..;
        let [opted_out, held, reset, no_hook, gated] = pods.map(|pod| {
            let service = cluster::expose(&pod.name, node_ports.next().unwrap());
            let download = cluster.download_via(&pod, service);
            pod.delete();
            (pod, download)
        });

        cluster.on_second_node(|| {
            agent::await_status("gated", "gate", "holding");
            assert_eq!(gated.1.read(), Received::WHOLE);
            assert_eq!(agent::gate("gated")["outcome"], "drained");
            await_hold(&no_hook.0);
            no_hook.1.read().assert_cut(End::Eof);

            assert_rescued(&held.0, held.1);
            assert_eq!(agent::drain("reset")["outcome"], "deadline");
            reset.1.read().assert_cut(End::Reset);
            assert_eq!(agent::drain("opted-out")["outcome"], "opted-out");
            opted_out.0.await_gone();
            opted_out.1.read().assert_cut(End::Hung);
        });
        assert!(agent::drains().is_empty(), "the first node had a pod");
    });
}
