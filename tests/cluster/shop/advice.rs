//! Each piece of advice is followed, and must bring what it promises.

use drain_tests::{
    cluster::{self, Pod, PodSpec},
    isolated,
    traffic::Received,
};
use serde_json::{Value, json};

use super::{Deletion, Shop, Stall, a_few_at_a_time, row_of};
use crate::{await_hold, nginx};

#[derive(Clone, Copy)]
enum Gain {
    NoFailure,
    Time,
    ExactCounts,
    NoSigkill,
}

struct Case {
    name: &'static str,
    stall: Stall,
    /// How it starts.
    advice: &'static str,
    follow: fn(Stall, &str) -> Stall,
    gain: Gain,
}

/// Makes the changes that the advice spells out.
fn as_written(stall: Stall, advice: &str) -> Stall {
    let word_after = |words: &str| advice.split_once(words)?.1.split([' ', ',']).next();
    let places = [
        ("label its pods ", "labels"),
        ("annotate them ", "annotations"),
        ("annotate its pods ", "annotations"),
    ];
    stall.with(|mut pod| {
        for (words, place) in places {
            if let Some((key, value)) = word_after(words).and_then(|pair| pair.split_once('=')) {
                pod = pod.set(&["metadata", place, key], value.into());
            }
        }
        if let Some(seconds) = word_after("terminationGracePeriodSeconds to ") {
            pod = grace(pod, seconds.parse().unwrap());
        }
        let Some((path, port)) = word_after("httpGet of ").zip(word_after("on port ")) else {
            return pod;
        };
        let action = json!({"path": path, "port": port.parse::<u16>().unwrap()});
        pod.container("lifecycle", json!({"preStop": {"httpGet": action}}))
    })
}

fn script(pod: PodSpec, script: &str) -> PodSpec {
    pod.container("lifecycle", json!({"preStop": {"exec": {"command": ["sh", "-c", script]}}}))
}

fn grace(pod: PodSpec, seconds: u32) -> PodSpec {
    pod.set(&["spec", "terminationGracePeriodSeconds"], seconds.into())
}

fn play(shop: &Shop, case: &Case) {
    let before = shop.delete(&format!("{}-before", case.name), &case.stall);
    let advice = before.row["advice"].as_str().unwrap_or_default();
    assert!(advice.starts_with(case.advice), "{before:?}");
    let after =
        shop.delete(&format!("{}-after", case.name), &(case.follow)(case.stall.clone(), advice));
    let figures = |one: &Deletion| (one.failures.len(), one.figure("terminationMs"));
    println!("{advice}\n    failures and ms: {:?}, then {:?}", figures(&before), figures(&after));
    let has_gained = match case.gain {
        Gain::NoFailure => !before.failures.is_empty(),
        Gain::Time => after.figure("savedMs") > 0 && before.figure("savedMs") == 0,
        Gain::NoSigkill => (before.figure("sigkills"), after.figure("sigkills")) == (1, 0),
        Gain::ExactCounts => {
            assert_eq!((before.reported(), after.figure("connectionsCut")), (0, 0));
            return after.assert_within_a_tenth();
        }
    };
    assert!(
        has_gained && after.failures.is_empty() && after.reported() == 0,
        "{before:?}, then {after:?}"
    );
}

fn play_all(values: &[&str], cases: &[Case]) {
    let shop = Shop::open(values);
    a_few_at_a_time(cases, |case| play(&shop, case));
}

fn web() -> Stall {
    Stall::new("http", "exits", "keep-alive")
}

#[test]
fn advice_on_failures_ends_them() {
    isolated(|| {
        let late = || Stall::new("http", "lingers", "short").lagging(4);
        let case = |name, stall, advice, follow| Case {
            name,
            stall,
            advice,
            follow,
            gain: Gain::NoFailure,
        };
        let cases = [
            case("add", web().followed(), "add the gate: label", as_written),
            case("mend", web().with(|pod| pod.labelled("true")), "its label", |stall, _| {
                stall.with(|pod| pod.labelled("enabled"))
            }),
            case("move", web().with(|pod| pod.sleep(8)), "HTTP clients outlast", as_written),
            case(
                "call",
                late().with(|pod| script(pod, "true")),
                "call the gate",
                |stall, advice| {
                    as_written(stall, advice)
                        .with(|pod| script(pod, "wget -q -O- http://127.0.0.1:9755/cni-drain"))
                },
            ),
            case(
                "sleep",
                late().with(|pod| pod.sleep(1)),
                "refuses clients after its sleep",
                |stall, _| stall.with(|pod| pod.sleep(12)),
            ),
            case(
                "min",
                late().with(|pod| pod.gate("?sleep=1")),
                "refuses clients after its gate",
                |stall, _| stall.with(|pod| pod.gate("?sleep=1&min=12")),
            ),
            case(
                "timeout",
                Stall::new("http", "exits", "long")
                    .with(|pod| grace(pod.gate("?sleep=1&timeout=1"), 10)),
                "requests outlast its gate",
                |stall, _| stall.with(|pod| grace(pod.gate("?sleep=1&timeout=21"), 30)),
            ),
            case(
                "streams",
                Stall::new("http", "exits", "sse").followed(),
                "cuts streams",
                |_, _| Stall::new("http", "graceful", "sse").followed(),
            ),
            case(
                "close",
                Stall::new("http", "exits", "websocket").followed(),
                "drops connections that no gate",
                |_, _| Stall::new("http", "graceful", "websocket").followed(),
            ),
        ];
        play_all(&["gate.inject=true"], &cases);
    });
}

#[test]
fn advice_on_time_and_on_counts_brings_its_gain() {
    isolated(|| {
        let (short, tls) =
            (|manner| Stall::new("http", manner, "short"), || Stall::new("tls", "graceful", "tls"));
        let case = |name, stall, advice, gain, follow| Case { name, stall, advice, follow, gain };
        let cases = [
            case(
                "long",
                short("exits").lagging(1).with(|pod| pod.sleep(16)),
                "sleeps 16 s, needs",
                Gain::Time,
                as_written,
            ),
            case(
                "tls",
                tls().with(|pod| pod.sleep(16)),
                "its TLS connections",
                Gain::Time,
                as_written,
            ),
            case(
                "quiet",
                tls().with(|pod| pod.gate("?sleep=16")),
                "its TLS connections",
                Gain::Time,
                |stall, _| stall.with(|pod| pod.gate("?sleep=16&until=quiet")),
            ),
            case(
                "ports",
                Stall::new("monitored", "lingers", "short").with(|pod| pod.gate("?sleep=16")),
                "its gate slept, as traffic was still arriving on port 9100, from a process on its node",
                Gain::Time,
                |stall, _| stall.with(|pod| pod.gate("?sleep=16&ports=8080")),
            ),
            case(
                "follow",
                Stall::new("grpc", "exits", "grpc"),
                "drops connections that may",
                Gain::ExactCounts,
                as_written,
            ),
            case(
                "deaf",
                short("deaf").with(|pod| grace(pod, 5)),
                "ignores SIGTERM",
                Gain::NoSigkill,
                |_, _| Stall::new("http", "exits", "short").with(|pod| grace(pod, 5)),
            ),
            case(
                "grace",
                short("slow").with(|pod| grace(pod.gate("?min=6"), 12)),
                "was killed after the gate took",
                Gain::NoSigkill,
                |stall, advice| {
                    let more: u32 = advice
                        .split("add ")
                        .nth(1)
                        .unwrap()
                        .split(' ')
                        .next()
                        .unwrap()
                        .parse()
                        .unwrap();
                    stall.with(|pod| grace(pod, 12 + more))
                },
            ),
        ];
        play_all(&[], &cases);
    });
}

#[test]
fn advice_on_lost_bytes_saves_them() {
    isolated(|| {
        let shop = Shop::open(&["plugin.mode=observe", "plugin.silentAfter=45s"]);
        let delete = |name: &str, deadline: &str, wait: fn(&Pod)| -> (Received, Value) {
            let annotations = json!({"cni-drain/deadline": deadline});
            let pod = shop.start(name, nginx("").set(&["metadata", "annotations"], annotations));
            let download = shop.cluster.download(&pod);
            pod.delete();
            wait(&pod);
            (download.read(), row_of(name)["advice"].take())
        };
        let (received, advice) = delete("observed", "45s", Pod::await_gone);
        assert!(
            received != Received::WHOLE
                && advice.as_str().unwrap().ends_with("plugin.mode to enforce")
        );
        cluster::install_chart(&["plugin.mode=enforce", "plugin.silentAfter=45s"]);
        let (received, advice) = delete("hurried", "100ms", Pod::await_gone);
        assert!(
            received != Received::WHOLE && advice.as_str().unwrap().ends_with("cni-drain/deadline")
        );
        assert_eq!(delete("patient", "45s", await_hold), (Received::WHOLE, Value::Null));
    });
}
