//! Input past the limits is turned down clearly, and text from outside stays text.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::Path,
};

use drain_tests::{
    agent::{self, RUN_DIR},
    cni::DelLog,
    gate::{self, Hook},
    http,
    lab::{Family, Spec},
    shell::{eventually, fail, sh, succeed},
};
use serde_json::json;

use crate::{hold::assert_rescues, with_agent, with_gates};

fn connect() -> UnixStream {
    UnixStream::connect(Path::new(RUN_DIR).join("agent.sock")).unwrap()
}

fn ask(mut stream: &UnixStream, request: &[u8]) -> String {
    let _ = stream.write_all(request);
    let mut reply = String::new();
    BufReader::new(stream).read_line(&mut reply).unwrap();
    reply
}

#[test]
fn a_config_over_the_limit_is_turned_down() {
    with_agent(|lab, _| {
        let sized = |bytes| Spec {
            annotations: json!({"blob": "x".repeat(bytes)}),
            gets_add: false,
            ..Spec::default()
        };
        assert_rescues(&lab.pod_from("large", sized(3 << 20)), Family::V4);
        let log = lab.pod_from("huge", sized(5 << 20)).del().finish();
        assert!(log.0.contains("over the limit of 4194304 bytes"), "{log:?}");
    });
}

#[test]
fn the_socket_turns_down_long_unknown_and_garbled_requests() {
    with_agent(|_, _| {
        assert!(ask(&connect(), &vec![b'x'; 2 << 20]).contains("over the limit of 1048576 bytes"));
        let stream = connect();
        assert!(
            ask(&stream, b"{\"request\": \"from-a-newer-plugin\"}\n").starts_with("{\"error\"")
        );
        assert!(ask(&stream, b"\xff\x00{\n").starts_with("{\"error\""));
        assert_eq!(
            ask(&stream, b"{\"request\": \"status\", \"newField\": 1}\n"),
            "{\"ok\":{\"sandboxes\":[]}}\n"
        );
        assert_eq!(agent::metric(r#"faults_total{fault="bad-request"}"#), Some(3.0));
    });
}

#[test]
fn a_del_works_while_the_agent_has_its_limit_of_connections() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let mut crowd = Vec::new();
        eventually("the limit", || {
            crowd.extend((0..1024).map(|_| connect()));
            !agent::command(&["status"]).output().unwrap().status.success()
        });
        assert!(fail(&mut agent::command(&["status"])).contains("limit of 1024 connections"));
        assert_rescues(&pod, Family::V4);
        agent::await_fault("too-many-connections");
        drop(crowd);
        eventually("room", || agent::command(&["status"]).output().unwrap().status.success());
        assert_eq!(agent::drain("web")["outcome"], "drained");
    });
}

#[test]
fn the_socket_and_the_records_are_roots_alone() {
    with_agent(|lab, _| {
        lab.pod("web");
        for path in ["", "agent.sock", "sandboxes", "sandboxes/id-web@eth0.json"] {
            assert_eq!(
                fs::metadata(Path::new(RUN_DIR).join(path)).unwrap().mode() & 0o077,
                0,
                "{path}"
            );
        }
    });
}

#[test]
fn a_container_id_never_becomes_a_path() {
    with_agent(|lab, _| {
        let pod = lab.pod_from("web", Spec { gets_add: false, ..Spec::default() });
        let outside = || sh(format!("find /run -path {RUN_DIR} -prune -o -print"));
        let before = outside();
        for id in ["../../escaped", "/run/escaped", "..", &"x".repeat(5000)] {
            let call =
                |verb| pod.call(verb).set("CNI_CONTAINERID", id).set("CNI_IFNAME", "../eth0");
            call("ADD").result();
            assert_eq!((outside(), agent::sandboxes().len()), (before.clone(), 1));
            assert_eq!(DelLog::of(&call("DEL").output()).outcome(), "idle");
            eventually("the sandbox to go", || agent::sandboxes().is_empty());
        }
        assert_eq!(outside(), before);
    });
}

#[test]
fn names_and_annotations_stay_plain_text() {
    const NAME: &str = "a\"} 1\nforged_metric \\ \u{1b}[2J";

    with_agent(|lab, running| {
        let pod = lab.pod_from(
            "web",
            Spec {
                gets_add: false,
                annotations: json!({"cni-drain/deadline": NAME}),
                ..Spec::default()
            },
        );
        let call = |verb| {
            pod.call(verb).set("CNI_ARGS", &format!("K8S_POD_NAMESPACE=n;K8S_POD_NAME={NAME}"))
        };
        call("ADD").result();
        assert_eq!(agent::sandboxes()[0]["pod"], NAME);
        let page = agent::get("/metrics").unwrap().body;
        assert!(page.contains(r#"pod="a\"} 1\\nforged_metric \\ \\u{1b}[2J"} 0"#), "{page}");

        let status = succeed(&mut agent::command(&["status"]));
        let log = DelLog::of(&call("DEL").output()).0;
        let history = succeed(&mut agent::command(&["history"]));
        for text in [status, log, history, running.log()] {
            assert!(
                text.contains(r"1\nforged_metric")
                    && !text.contains("\nforged")
                    && !text.contains('\u{1b}'),
                "{text}"
            );
        }
    });
}

#[test]
fn silent_connections_keep_out_neither_a_probe_nor_a_hook() {
    with_gates(&[("web", "")], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let crowd_at = |address| Vec::from_iter((0..100).map(|_| http::connect(address).unwrap()));
        let at_agent = crowd_at(([127, 0, 0, 1], 9754).into());
        assert_eq!(agent::get("/healthz").unwrap().status, 200);
        let at_gate = crowd_at((pod.ip(Family::V4), gate::PORT).into());
        assert_eq!(Hook::call(&pod).gate()["outcome"], "drained");
        // The control: each listener was full, and made room by dropping the oldest.
        for mut oldest in [&at_agent[0], &at_gate[0]] {
            oldest.set_nonblocking(true).unwrap();
            assert_eq!(oldest.read(&mut [0]).unwrap(), 0);
        }
    });
}
