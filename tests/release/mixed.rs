//! Each plugin with the other's agent, and each agent with what the other has stored.

use std::path::Path;

use drain_tests::{
    agent::{self, Agent, PIN_DIR},
    filters, isolated,
    lab::{Family, Lab, Pod, Spec},
    shell::{eventually, product, sh, succeed},
    traffic::{BODY_BYTES, End, Received},
};

use crate::{assert_whole, json_from, release};

fn assert_works(lab: &Lab, plugin: &Path) {
    let [rescued, let_go, idle] = ["rescued", "let-go", "idle"].map(|name| {
        let pod = lab.pod_from(name, Spec { gets_add: false, ..Spec::default() });
        pod.call("ADD").through(plugin.to_owned()).result();
        pod
    });
    let del = |pod: &Pod| pod.finish_after(pod.call("DEL").through(plugin.to_owned()).spawn());
    let hold = |pod: &Pod| {
        let download = pod.download(Family::V4);
        agent::await_status(&pod.name, "flows", 1);
        let del = del(pod);
        agent::await_status(&pod.name, "held", true);
        (download, del)
    };
    let (download, held) = hold(&rescued);
    assert_eq!(download.read(), Received::WHOLE);
    let (download, released) = hold(&let_go);
    succeed(&mut agent::command(&["release", "let-go"]));
    eventually("the release", || released.is_finished());
    download.read().assert_cut(End::Reset);

    for (del, pod, outcome) in [
        (held, "rescued", "drained"),
        (released, "let-go", "released"),
        (del(&idle), "idle", "idle"),
    ] {
        let log = del.finish();
        assert!(log.outcome() == outcome && log.0.lines().count() == 1, "{log:?}");
        assert_eq!(agent::drain(pod)["outcome"], outcome);
    }
    assert!(agent::sandboxes().is_empty());
    assert_eq!(agent::metric(r#"faults_total{fault="bad-request"}"#), Some(0.0));
}

#[test]
fn the_released_plugin_works_with_this_agent() {
    isolated(|| {
        let (lab, _agent) = (Lab::start(), Agent::start());
        assert_works(&lab, &release::path("bin/cni-drain"));
    });
}

#[test]
fn this_plugin_works_with_the_released_agent() {
    isolated(|| {
        let (lab, _agent) = (Lab::start(), release::agent());
        assert_works(&lab, &product("cni-drain"));
    });
}

#[test]
fn the_released_agents_run_dir_and_pins_open_whole_and_a_rollback_works() {
    isolated(|| {
        let (lab, old) = (Lab::start(), release::agent());
        let call = |pod: &Pod, verb| pod.call(verb).through(release::path("bin/cni-drain"));
        let [past, unread, steady, held] = ["past", "unread", "steady", "held"].map(|name| {
            let pod = lab.pod_from(name, Spec { gets_add: false, ..Spec::default() });
            call(&pod, "ADD").result();
            pod
        });
        past.finish_after(call(&past, "DEL").spawn()).finish();
        agent::drain("past");
        let _flows = steady.connect_many(Family::V6, 3);
        let download = held.download(Family::V4);
        let del = held.finish_after(call(&held, "DEL").spawn());
        eventually("the shield", || !filters::shield(&held.netns).is_empty());
        // From here on, a moment without the shield would cut the download.
        download.chatter(b"ping".to_vec(), std::time::Duration::from_millis(2));
        let history = json_from(&mut release::command(&["history"]));
        let map_id = || sh(format!("bpftool map show pinned {PIN_DIR}/drain_flows | cut -d: -f1"));
        let flow_map = map_id();
        old.stop();
        unread.finish_after(call(&unread, "DEL").spawn()).finish();

        let new = Agent::start();
        let drains = agent::drains();
        assert_eq!((drains.len(), &drains[0]["pod"]), (2, &"unread".into()));
        assert_whole(&history["drains"][0], &drains[1]);
        let counted = agent::sandbox("steady").unwrap();
        assert_eq!(
            (&counted["flows"], &counted["correction"], map_id()),
            (&3.into(), &0.into(), flow_map)
        );
        agent::await_status("held", "held", true);
        assert_eq!(download.read_in_background(4 << 20).join().bytes, BODY_BYTES);
        assert_eq!(del.finish().outcome(), "drained");
        assert_eq!(agent::drain("held")["flowsShielded"], 1);
        assert!(!new.log().contains("WARN"), "{}", new.log());

        let history = json_from(&mut agent::command(&["history"]));
        new.stop();
        let _old = release::agent();
        assert_whole(&json_from(&mut release::command(&["history"])), &history);
        assert_eq!(agent::sandbox("steady").unwrap()["correction"], 0);
        assert_eq!(agent::sandbox("steady").unwrap()["flows"], 3);
    });
}
