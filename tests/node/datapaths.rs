//! The core scenarios on each datapath.

use std::time::Duration;

use drain_tests::{
    agent::{self, Agent},
    datapath::Datapath,
    gate::{self, ENDLESS, Hook},
    http,
    http2::Connection,
    lab::{FAMILIES, Family, Lab},
    shell::eventually,
    traffic::{End, Received},
};
use serde_json::json;

use crate::{
    connections::{GET, say},
    on_node, rewrite, shield, shifter,
};

macro_rules! on_each_datapath {
    ($($(#[$attribute:meta])* $module:ident: $datapath:ident,)*) => {$(
        mod $module {
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: a_download_survives_del);
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: a_stalled_client_is_reset);
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: a_client_that_writes_is_shielded);
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: the_gate_awaits_a_request_and_moves_its_client);
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: an_http2_client_gets_its_goaway_and_every_byte);
            on_each_datapath!(@tests [$(#[$attribute])*] $datapath: a_hook_waits_with_no_agent);
        }
    )*};
    (@tests [$($attributes:tt)*] $datapath:ident: $scenario:ident) => {
        #[test]
        $($attributes)*
        fn $scenario() {
            super::on_node(|lab| super::$scenario(&lab.on(super::Datapath::$datapath)));
        }
    };
}

on_each_datapath! {
    routed: Routed,
    redirect_peer: RedirectPeer,
    bandwidth: Bandwidth,
    #[ignore = "the kernels layer runs it, on a kernel that has netkit"]
    netkit: Netkit,
    #[ignore = "the kernels layer runs it, on a kernel that has ipvlan"]
    ipvlan: Ipvlan,
}

fn a_download_survives_del(lab: &Lab) {
    let control = lab.pod("control");
    let download = control.download(Family::V4);
    control.del_stock();
    download.read().assert_cut(End::Hung);

    let pod = lab.pod("web");
    let downloads = FAMILIES.map(|family| pod.download(family));
    let del = pod.del_and_hold();
    assert_eq!(downloads.map(|download| download.read()), [Received::WHOLE; 2]);
    assert_eq!(del.finish().outcome(), "drained");
}

fn a_stalled_client_is_reset(lab: &Lab) {
    for (reset, end) in [(false, End::Hung), (true, End::Reset)] {
        let pod = lab.pod_with("web", json!({"deadline": 1, "reset": reset}));
        let downloads = FAMILIES.map(|family| pod.download(family));
        assert_eq!(pod.del().finish().outcome(), "deadline");
        downloads.into_iter().for_each(|download| download.read().assert_cut(end));
    }
}

fn a_client_that_writes_is_shielded(lab: &Lab) {
    let _agent = Agent::start();
    shield::assert_shields(lab, |_| {}, shield::ping);
}

fn the_gate_awaits_a_request_and_moves_its_client(lab: &Lab) {
    gate::declare("web", "sleep=50m");
    gate::declare("control", &format!("{ENDLESS}&keepAlive=leave"));
    let _agent = Agent::start();
    let control = lab.gated_pod("control");
    let (mut pair, _hook) = (rewrite::connect(&control, Family::V4), Hook::start(&control));
    assert!(!rewrite::is_told(&mut pair));

    let pod = lab.gated_pod("web");
    let [mut asking, mut moved] = FAMILIES.map(|family| rewrite::connect(&pod, family));
    say(&mut asking.1, &mut asking.0, GET);
    let hook = rewrite::start_hook(&pod, &mut moved);
    drop(moved);
    assert!(!hook.is_over());
    let response = "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n";
    std::io::Write::write_all(&mut asking.0, response.as_bytes()).unwrap();
    assert!(http::receive(&mut asking.1).unwrap().closes);
    drop(asking);
    let gate = hook.gate();
    assert_eq!((&gate["outcome"], &gate["connectionsMoved"]), (&json!("drained"), &json!(2)));
    assert!(agent::finding(&["web"], "path").starts_with("ok"));
}

fn an_http2_client_gets_its_goaway_and_every_byte(lab: &Lab) {
    gate::declare("web", ENDLESS);
    let _agent = Agent::start();
    let pod = lab.gated_pod("web");
    for family in FAMILIES {
        shifter::assert_whole(Connection::shifted(&pod, family));
    }
}

fn a_hook_waits_with_no_agent(lab: &Lab) {
    gate::declare("web", "sleep=3");
    let agent = Agent::start();
    let (pod, control) = (lab.gated_pod("web"), lab.pod("control"));
    drop(agent);
    let hook = Hook::call(&pod);
    assert!(!Hook::call(&control).join().0);
    eventually("the hook to end", || hook.is_over());
    assert!(hook.join().1 >= Duration::from_secs(2));
}
