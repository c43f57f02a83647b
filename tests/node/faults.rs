//! Whatever fails, the answer gets slower and stays right.

use std::{
    fs,
    io::Write,
    net::TcpListener,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent, PIN_DIR, RUN_DIR},
    cgroup,
    cni::DelLog,
    lab::{self, Family, Pod},
    netns::sysctl,
    shell::{eventually, fail, kill, provided, sh},
    traffic::{End, Received},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{count::await_count, hold::assert_rescues, on_node, with_agent};

fn attached_counters() -> usize {
    let listing = sh(format!("bpftool --json cgroup show {}", cgroup().display()));
    let programs: Vec<Value> = serde_json::from_str(&listing).unwrap();
    programs.iter().filter(|program| program["name"] == "drain_count").count()
}

fn clock(pod: &Pod) -> Value {
    serde_json::from_slice(&fs::read(pod.clock_file()).unwrap()).unwrap()
}

#[test]
fn what_happens_while_the_agent_is_dead_or_frozen_appears_when_it_is_back() {
    on_node(|lab| {
        for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
            let away = Agent::start();
            away.signal(signal);
            let [added, held, idle] =
                ["added", "held", "idle"].map(|role| lab.pod(&format!("{role}-{signal}")));
            let _flow = added.connect(Family::V4);
            assert_rescues(&held, Family::V4);
            assert_eq!(idle.del().finish().outcome(), "idle");
            assert!(fail(&mut agent::command(&["status"])).contains("no agent answers"));

            drop(away);
            let _back = Agent::start();
            agent::await_status(&added.name, "flows", 1);
            assert_eq!(agent::drain(&held.name)["outcome"], "drained");
            assert_eq!(agent::metric(r#"holds_total{outcome="idle"}"#), Some(1.0));
        }
    });
}

#[test]
fn a_thawed_agent_catches_up_and_counts_each_hold_once() {
    with_agent(|lab, frozen| {
        frozen.signal(Signal::SIGSTOP);
        assert_rescues(&lab.pod("web"), Family::V4);
        frozen.signal(Signal::SIGCONT);
        assert_eq!(agent::drain("web")["outcome"], "drained");
        assert_eq!((agent::drains().len(), agent::sandboxes().len()), (1, 0));
    });
}

#[test]
fn a_restart_during_a_hold_keeps_counts_and_history_and_attaches_once() {
    on_node(|lab| {
        let first = Agent::start();
        lab.pod("earlier").del().finish();
        let (steady, held) = (lab.pod("steady"), lab.pod("held"));
        let mut flows = steady.connect_many(Family::V4, 3);
        let (download, del) = (held.download(Family::V4), held.del());
        agent::await_status("held", "held", true);

        drop(first);
        flows.extend(steady.connect_many(Family::V6, 2));
        let second = Agent::start();
        assert_eq!(attached_counters(), 1);
        await_count(&steady, 5, 0);
        agent::await_status("held", "held", true);
        second.stop();
        let _third = Agent::start();
        assert_eq!(attached_counters(), 1);

        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(del.finish().outcome(), "drained");
        assert_eq!(
            agent::drains().iter().map(|drain| &drain["pod"]).collect::<Vec<_>>(),
            ["held", "earlier"]
        );
    });
}

#[test]
fn pins_of_another_layout_are_replaced_and_rebuilt() {
    on_node(|lab| {
        let pod = lab.pod("web");
        let another_version = format!(
            "bpftool map update pinned {PIN_DIR}/drain_layout key 0 0 0 0 value 99 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0"
        );
        let another_shape = format!(
            "rm {PIN_DIR}/drain_counts; bpftool map create {PIN_DIR}/drain_counts type hash key 4 value 4 entries 1 name old"
        );
        let mut flows = Vec::new();
        let mut running = Agent::start();
        sh(format!(
            "bpftool map create {PIN_DIR}/foreign type hash key 4 value 4 entries 1 name foreign"
        ));
        for change in [another_version, another_shape] {
            flows.push(pod.connect(Family::V4));
            running.stop();
            sh(change);
            running = Agent::start();
            assert_eq!(attached_counters(), 1);
            await_count(&pod, flows.len(), flows.len() as i64);
        }
        assert!(Path::new(PIN_DIR).join("foreign").exists());
    });
}

#[test]
fn a_map_of_another_version_or_size_is_replaced_alone() {
    on_node(|lab| {
        let ids = || {
            let names = sh(format!("cd {PIN_DIR}; ls | grep -v -e link -e 'count$' -e 'shield$'"));
            let id = |name| sh(format!("bpftool map show pinned {PIN_DIR}/{name} | cut -d: -f1"));
            Vec::from_iter(names.lines().map(|name| (name.to_owned(), id(name))))
        };
        let mut running = Agent::start();
        let pod = lab.pod("web");
        let _flow = pod.connect(Family::V4);
        let resized = "rm drain_ports; bpftool map create $PWD/drain_ports type hash key 4 value 4 entries 1 name old";
        let counting = ["drain_counts", "drain_flows", "drain_watches"];
        for (change, flag, replaced, correction) in [
            ("mv drain_connections drain_connections_v9", None, &["drain_connections"][..], 0),
            (resized, None, &["drain_ports"], 0),
            ("", Some("--max-flows=1000"), &counting, 1),
        ] {
            let before = ids();
            running.stop();
            sh(format!("cd {PIN_DIR}; {change}"));
            running = Agent::start_with(flag.as_slice());
            let new = ids().into_iter().filter(|pin| !before.contains(pin));
            assert_eq!(Vec::from_iter(new.map(|(name, _)| name)), replaced);
            await_count(&pod, 1, correction);
        }
    });
}

#[test]
fn a_second_agent_refuses_to_start() {
    with_agent(|_, _| {
        assert!(
            fail(&mut agent::command(&["run", "--listen", "127.0.0.1:0"]))
                .contains("another agent is running")
        );
        assert!(agent::sandboxes().is_empty());
    });
}

#[test]
fn a_retried_del_and_two_at_once_share_the_first_deadline() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        let first = pod.call("DEL").spawn();
        pod.await_hold();
        kill(first);
        // Backdating the clock stands for a first DEL that ran for all but a second of the deadline.
        let mut earlier = clock(&pod);
        earlier["started"] = (earlier["started"].as_u64().unwrap() - 44_000_000).into();
        fs::write(pod.clock_file(), earlier.to_string()).unwrap();
        let began = Instant::now();
        let both = [pod.call("DEL").spawn(), pod.call("DEL").spawn()]
            .map(|running| DelLog::of(&running.wait_with_output().unwrap()));
        assert!(began.elapsed() < Duration::from_secs(45), "a retry started the deadline again");
        for log in both {
            assert_eq!(log.outcome(), "deadline");
        }
        pod.del_stock();
        download.read().assert_cut(End::Reset);
        assert_eq!(agent::drains().len(), 1);
    });
}

#[test]
fn a_retry_does_not_vouch_for_what_ended_while_no_del_watched() {
    on_node(|lab| {
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        let first = pod.call("DEL").spawn();
        pod.await_hold();
        kill(first);
        drop(download);
        eventually("the reset", || pod.flows_by_ss() == 0);
        let log = pod.del().finish();
        assert_eq!((log.outcome(), log.field("bytesLost")), ("unknown", "unknown"));
    });
}

#[test]
fn a_jump_of_the_wall_clock_changes_nothing() {
    on_node(|lab| {
        let library = sh(format!(
            "find {} -name libfaketime.so.1",
            provided("CNI_DRAIN_WITNESSES").display()
        ));
        let _agent = Agent::start();
        for (name, jump) in [("forward", "+10d"), ("back", "-10d")] {
            fs::write("/run/faketime", "+0").unwrap();
            let pod = lab.pod_with(name, json!({"deadline": "2s"}));
            let _download = pod.download(Family::V4);
            // Only a dynamically linked build can be given a wall clock of its own.
            let call = pod
                .call("DEL")
                .through(provided("CNI_DRAIN_DYNAMIC_PLUGIN"))
                .set("LD_PRELOAD", library.trim());
            let call =
                call.set("FAKETIME_TIMESTAMP_FILE", "/run/faketime").set("FAKETIME_NO_CACHE", "1");
            let del = pod.finish_after(call.set("FAKETIME_DONT_FAKE_MONOTONIC", "1").spawn());
            pod.await_hold();
            fs::write("/run/jump", jump)
                .and_then(|()| fs::rename("/run/jump", "/run/faketime"))
                .unwrap();
            let log = del.finish();
            assert!(
                log.outcome() == "deadline" && (2000..60_000).contains(&log.number("waitedMs")),
                "{log:?}"
            );
        }
        let drains = agent::drains();
        assert_eq!(drains[0]["pod"], "back", "history goes by the monotonic clock too");
        let ended = |index: usize| drains[index]["endedAtMs"].as_u64().unwrap();
        assert!(ended(1) - ended(0) > 19 * 86_400_000, "the wall clock did not jump");
    });
}

#[test]
fn a_full_flow_map_gives_a_corrected_count() {
    on_node(|lab| {
        let running = Agent::start_with(&["--max-flows", "16"]);
        let pods = ["greedy", "b", "c", "d", "last"].map(|name| lab.pod(name));
        let _greedy = pods[0].connect_many(Family::V4, 10);
        let _others: Vec<_> = pods[1..].iter().map(|pod| pod.connect_many(Family::V4, 4)).collect();
        await_count(&pods[0], 10, 6);
        await_count(&pods[1], 4, 0);
        await_count(&pods[4], 4, 4);
        for (fault, line) in [
            ("sandbox-full", "its share of the flow map"),
            ("flow-map-full", "the flow map is full"),
        ] {
            agent::await_fault(fault);
            eventually(line, || running.log().contains(line));
        }
        let (download, del) = (pods[4].download(Family::V4), pods[4].del_and_hold());
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(del.finish().outcome(), "drained");
    });
}

#[test]
fn an_overflowing_ring_loses_no_byte() {
    with_agent(|lab, frozen| {
        let pod = lab.pod("web");
        let (download, del) = (pod.download(Family::V4), pod.del());
        agent::await_status("web", "held", true);
        frozen.signal(Signal::SIGSTOP);
        let listener = lab.client.enter(|| TcpListener::bind("192.0.2.2:80")).unwrap();
        pod.netns.enter(|| sysctl("ipv4/tcp_max_tw_buckets", "100"));
        for _ in 0..9000 {
            drop((
                lab::dial(&pod.netns, listener.local_addr().unwrap()),
                listener.accept().unwrap(),
            ));
        }
        assert_eq!(download.read(), Received::WHOLE);
        frozen.signal(Signal::SIGCONT);
        assert_eq!(del.finish().outcome(), "drained");
        agent::await_fault("ring-full");
        eventually("the log line", || frozen.log().contains("the event ring is full"));
    });
}

#[test]
fn a_full_or_read_only_run_dir_keeps_the_hold_the_clock_and_the_history() {
    on_node(|lab| {
        sh(format!("mkdir {RUN_DIR}; mount -t tmpfs -o size=64k tmpfs {RUN_DIR}"));
        let running = Agent::start();
        for (name, error, breakage) in [
            ("full", "No space left", format!("cat /dev/zero >{RUN_DIR}/filler || true")),
            (
                "read-only",
                "Read-only",
                format!("rm {RUN_DIR}/filler; mount -o remount,bind,ro {RUN_DIR}"),
            ),
        ] {
            sh(breakage);
            let pod = lab.pod(name);
            let download = pod.download(Family::V4);
            let first = pod.call("DEL").spawn();
            agent::await_status(name, "held", true);
            sleep(Duration::from_secs(1));
            kill(first);
            agent::await_status(name, "held", false);

            let del = pod.del();
            agent::await_status(name, "held", true);
            assert_eq!(download.read(), Received::WHOLE);
            let log = del.finish();
            assert!(
                log.outcome() == "drained"
                    && log.number("waitedMs") >= 1000
                    && log.0.contains(error),
                "{log:?}"
            );
            assert_eq!(agent::drain(name)["outcome"], "drained");
            agent::await_fault("run-dir");
            assert!(running.log().contains(error));
        }
    });
}

#[test]
fn corrupt_files_are_reported_and_those_of_a_newer_release_are_kept() {
    on_node(|lab| {
        let pod = lab.pod("web");
        for records in ["sandboxes", "clocks", "results", "history"] {
            let dir = Path::new(RUN_DIR).join(records);
            fs::create_dir_all(&dir).unwrap();
            fs::File::create(dir.join("id-web@eth0.json"))
                .unwrap()
                .write_all(b"{\"version\": 1, \"id\": \xff")
                .unwrap();
            fs::write(dir.join("newer.json"), r#"{"version": 2, "shape": "unknown"}"#).unwrap();
        }
        let (download, del) = (pod.download(Family::V4), pod.del());
        eventually("a new clock", || {
            fs::read_to_string(pod.clock_file()).is_ok_and(|text| text.contains("started"))
        });
        let running = Agent::start();
        assert_eq!(download.read(), Received::WHOLE);
        assert!(del.finish().0.contains("is corrupt"));
        assert_eq!(agent::drain("web")["outcome"], "drained");
        agent::await_fault("corrupt-record");
        assert!(
            running.log().contains("is corrupt") && running.log().contains("a newer release wrote")
        );
        assert_eq!(sh(format!("find {RUN_DIR} -name newer.json")).lines().count(), 4);
    });
}

/// So a message that the agent drops shows in every test that asks right after a call.
#[test]
fn asking_repairs_nothing_and_the_janitor_finds_a_lost_add() {
    with_agent(|lab, _| {
        let socket = Path::new(RUN_DIR).join("agent.sock");
        let mut unseen = Vec::new();
        for name in ["a", "b", "c"] {
            fs::rename(&socket, "/run/cni-drain/hidden").unwrap();
            lab.pod(name);
            fs::rename("/run/cni-drain/hidden", &socket).unwrap();
            unseen.extend(agent::sandbox(name).is_none().then_some(name));
        }
        // The janitor's pass may fall on one of the three by chance.
        assert!(!unseen.is_empty());
        eventually("the janitor", || agent::sandboxes().len() == 3);
    });
}

#[test]
fn healthz_fails_while_the_janitor_is_stuck() {
    with_agent(|_, running| {
        let janitor = || {
            let mut threads = fs::read_dir(running.proc().join("task")).unwrap().flatten();
            threads.find(|task| {
                fs::read(task.path().join("comm")).is_ok_and(|name| name == b"janitor\n")
            })
        };
        eventually("the thread to name itself", || janitor().is_some());
        let tracer = std::process::Command::new("strace")
            .args(["--output=/dev/null", "--inject=futex:delay_exit=100s", "--attach"])
            .arg(janitor().unwrap().file_name())
            .spawn()
            .unwrap();
        eventually("the failure", || {
            agent::get("/healthz").unwrap().body.contains("janitor has been stuck")
        });
        assert_eq!(["/healthz", "/readyz"].map(|path| agent::get(path).unwrap().status), [503; 2]);
        kill(tracer);
        eventually("the recovery", || agent::get("/healthz").unwrap().status == 200);
    });
}
