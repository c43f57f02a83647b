//! What an operator sees.

use std::{fs, io::Write};

use drain_tests::{
    agent::{self, Agent},
    http, isolated,
    lab::{Family, Spec},
    shell::{eventually, fail, project, sh, succeed},
};
use serde_json::Value;

use crate::{on_node, with_agent};

fn rows(args: &[&str]) -> Vec<Vec<String>> {
    succeed(&mut agent::command(args))
        .lines()
        .map(|line| line.split_whitespace().map(str::to_owned).collect())
        .collect()
}

#[test]
fn tables_show_sandboxes_flows_and_history() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        pod.await_zero_window();
        assert_eq!(
            rows(&["status"])[1],
            ["default", "web", "id-web", "eth0", "1", "no", "no", "none"]
        );
        for name in ["web", "default/web", "id-w"] {
            let flow = &rows(&["flows", name])[1];
            assert_eq!(flow[2], download.stream.local_addr().unwrap().to_string());
            assert_eq!([&flow[3], &flow[5], &flow[6]], ["FIN_WAIT1", "yes", "zero-window"]);
        }
        assert!(fail(&mut agent::command(&["flows", "absent"])).contains("no pod \"absent\""));
        let twin = lab.pod_from("twin", Spec { gets_add: false, ..Spec::default() });
        twin.call("ADD").set("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web").result();
        assert!(fail(&mut agent::command(&["release", "web"])).contains("give NAMESPACE/NAME"));

        let del = pod.del_and_hold();
        download.read();
        del.finish();
        assert_eq!(rows(&["history"])[1][4], "drained");
    });
}

#[test]
fn http_is_read_only_and_shows_no_peer() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let _flow = pod.connect(Family::V4);
        assert_eq!(
            ["/healthz", "/readyz", "/status"].map(|path| agent::get(path).unwrap().status),
            [200, 200, 404]
        );
        assert!(!agent::get("/metrics").unwrap().body.contains("192.0.2."));
        let mut stream = http::connect(([127, 0, 0, 1], 9754).into()).unwrap();
        stream.write_all(b"POST /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        assert_eq!(http::receive(&mut stream).unwrap().status, 405);
    });
}

/// A `console` block is a command and its output, in which `…` stands for a number.
#[test]
fn the_bpftool_commands_in_the_docs_print_what_the_docs_say() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let _flow = pod.connect(Family::V4);
        let docs = fs::read_to_string(project("docs").join("internals/ebpf.md")).unwrap();
        let blocks: Vec<_> = docs
            .split("```console\n$ ")
            .skip(1)
            .map(|block| block.split("```").next().unwrap())
            .collect();
        assert!(blocks.len() >= 3);
        for (command, promised) in blocks.iter().map(|block| block.split_once('\n').unwrap()) {
            let squeezed = |text: &str| text.split_whitespace().collect::<String>();
            let printed = squeezed(&sh(
                command.replace("/sys/fs/cgroup", drain_tests::cgroup().to_str().unwrap())
            ));
            let mut rest = printed.as_str();
            for part in squeezed(promised).split('…') {
                rest = rest
                    .split_once(part)
                    .unwrap_or_else(|| panic!("`{command}` printed {printed}, which lacks {part}"))
                    .1;
            }
        }
    });
}

#[test]
fn the_log_can_be_json() {
    on_node(|lab| {
        let running = Agent::start_with(&["--log-format", "JSON"]);
        lab.pod("web").del().finish();
        eventually("the line", || running.log().contains("sandbox finished"));
        let lines: Vec<Value> =
            running.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(lines.iter().any(|line| line["pod"] == "default/web" && line["outcome"] == "idle"));
    });
}

#[test]
fn an_agent_that_cannot_start_says_what_is_missing() {
    isolated(|| {
        let refusal = |args: &[&str]| fail(agent::command(&["run"]).args(args));
        assert!(refusal(&["--cgroup", "/run"]).contains("mount -t cgroup2"));
        assert!(refusal(&["--listen", "192.0.2.9:1"]).contains("another --listen"));
        // This machine has a cgroup namespace of its own, as a pod does.
        assert!(
            fail(agent::command(&["run"]).env_remove("CNI_DRAIN_CGROUP"))
                .contains("only this container's cgroup")
        );
        let mut powerless = agent::through(&["setpriv", "--bounding-set=-sys_admin"], &["run"]);
        assert!(fail(&mut powerless).contains("CAP_SYS_ADMIN is missing"));
    });
}

#[test]
fn it_has_a_version_and_completions() {
    isolated(|| {
        assert_eq!(
            succeed(&mut agent::command(&["--version"])),
            format!("drain-agent {}\n", env!("CARGO_PKG_VERSION"))
        );
        fs::write("/run/completions", succeed(&mut agent::command(&["completions", "bash"])))
            .unwrap();
        let offered = sh(
            r#"bash -c '. /run/completions; COMP_WORDS=(drain-agent hi); COMP_CWORD=1; $(complete -p drain-agent | grep -o "_drain[^ ]*") drain-agent hi; echo $COMPREPLY'"#,
        );
        assert_eq!(offered, "history\n");
    });
}

#[test]
fn listening_on_every_address_covers_both_families() {
    on_node(|lab| {
        for any in ["0.0.0.0:9754", "[::]:9754"] {
            let _agent = Agent::start_with(&["--listen", any]);
            for node in ["192.0.2.1:9754", "[fd00:c::1]:9754"] {
                let page = lab.client.enter(|| http::get(node.parse().unwrap(), "/metrics"));
                assert_eq!(page.unwrap().status, 200);
            }
        }
    });
}
