//! Each piece of advice is pasted as it is printed, and must bring what it promises.

use drain_tests::{
    cluster::{self, Pod, PodSpec, kubectl},
    isolated,
    traffic::Received,
};
use serde_json::json;

use super::{Deletion, Shop, Stall, a_few_at_a_time, asks_for_a_longer_silence, paste};
use crate::{await_hold, nginx};

#[derive(Clone, Copy)]
enum Gain {
    /// Clients failed, and now the check passes.
    NoFailure,
    /// None did, and now the check knows that.
    Knowledge,
    Time,
    ExactCounts,
    NoSigkill,
}

/// Its name, its stall, some words of its advice, and what that brings.
type Case = (&'static str, Stall, &'static str, Gain);

impl Shop {
    /// It has no pod yet.
    fn create(&self, name: &str, pod: PodSpec) {
        cluster::create(&pod.named(name).controlled_by(
            "apps/v1",
            "Deployment",
            json!({"replicas": 0}),
        ));
    }

    fn scale_up(&self, name: &str) -> Pod {
        kubectl(&format!("scale deployment/{name} --replicas=1"));
        self.cluster.await_server(name)
    }

    /// Starts a pod from the Deployment as it is now, and ends that.
    fn try_out(&self, name: &str, stall: &Stall) -> Deletion {
        self.watch(&self.scale_up(name), stall, || scale_down(name))
    }
}

fn scale_down(name: &str) {
    kubectl(&format!("scale deployment/{name} --replicas=0"));
}

fn script(pod: PodSpec, script: &str) -> PodSpec {
    pod.container("lifecycle", json!({"preStop": {"exec": {"command": ["sh", "-c", script]}}}))
}

fn grace(pod: PodSpec, seconds: u32) -> PodSpec {
    pod.set(&["spec", "terminationGracePeriodSeconds"], seconds.into())
}

fn play(shop: &Shop, &(name, ref stall, words, gain): &Case) {
    shop.create(name, stall.pod.clone());
    let mut before = shop.try_out(name, stall);
    // A connection that was dropped before it had shown its protocol must be followed first.
    if !before.advice().contains(words) && before.figure("connectionsCut") > 0 {
        paste(&before.text);
        before = shop.try_out(name, stall);
    }
    assert!(before.advice().contains(words), "{before:?}");
    paste(&before.text);
    let mut after = shop.try_out(name, stall);
    if after.failures.is_empty() && asks_for_a_longer_silence(&after.text) {
        paste(&after.text);
        after = shop.try_out(name, stall);
    }
    let figures = |one: &Deletion| (one.failures.len(), one.code, one.figure("terminationMs"));
    println!(
        "{}\nfailures, exit code and ms: {:?}, then {:?}\n",
        before.text,
        figures(&before),
        figures(&after)
    );
    let has_gained = match gain {
        Gain::NoFailure => !before.failures.is_empty() && after.code == 0,
        Gain::Knowledge => (before.code, after.code) == (3, 0),
        Gain::Time => after.figure("savedMs") > 0 && before.figure("savedMs") == 0,
        Gain::NoSigkill => (before.figure("sigkills"), after.figure("sigkills")) == (1, 0),
        Gain::ExactCounts => {
            assert_eq!((before.reported(), after.figure("connectionsCut")), (0, 0));
            return after.assert_within_a_tenth();
        }
    };
    assert!(has_gained && after.failures.is_empty(), "{before:?}, then {after:?}");
}

fn play_all(values: &[&str], cases: &[Case]) {
    let shop = Shop::open(values);
    a_few_at_a_time(cases, |case| play(&shop, case));
}

fn web() -> Stall {
    Stall::new("http", "exits", "keep-alive")
}

fn short(manner: &str) -> Stall {
    Stall::new("http", manner, "short")
}

#[test]
fn advice_on_failures_ends_them() {
    isolated(|| {
        let late = || short("lingers").lagging(5);
        let hurried = |pod: PodSpec| {
            pod.labelled("enabled")
                .set(&["metadata", "annotations", "cni-drain/gate-parameters"], "sleep=1".into())
        };
        let long = Stall::new("http", "exits", "long")
            .with(|pod| grace(pod.gate("?sleep=1&timeout=1"), 10));
        let cases = [
            ("sleep", late().followed().with(|pod| script(pod, "sleep 1")), "lengthen the sleep"),
            ("min", late().with(|pod| pod.gate("?sleep=1")), "give its gate min="),
            ("annotated", late().with(hurried), "give its gate min="),
            ("timeout", long, "requests outlast its gate"),
            ("move", web().followed().with(|pod| pod.sleep(8)), "HTTP clients outlast"),
            ("add", web().followed(), "give its pods the gate"),
            ("plainest", short("exits").lagging(4), "give its pods the gate"),
            ("mend", web().with(|pod| pod.labelled("true")), "which means nothing"),
        ];
        play_all(
            &["gate.inject=true"],
            &cases.map(|(name, stall, words)| (name, stall, words, Gain::NoFailure)),
        );
    });
}

#[test]
fn with_no_policy_advice_on_time_and_on_counts_brings_its_gain() {
    isolated(|| {
        let polled = Stall::new("monitored", "lingers", "short").with(|pod| pod.gate("?sleep=12"));
        let sleepy = |seconds| short("exits").lagging(1).with(|pod| pod.sleep(seconds));
        let cases = [
            ("long", sleepy(16).followed(), "it sleeps 16 s, and needs", Gain::Time),
            ("ports", polled, "on port 9100, from a process on its node", Gain::Time),
            ("label", sleepy(8), "was not followed: label its pods", Gain::Knowledge),
            ("inject", web(), "give its pods the gate", Gain::NoFailure),
            ("follow", Stall::new("http", "exits", "sse"), "annotate its pods", Gain::ExactCounts),
            (
                "slow",
                short("slow").with(|pod| grace(pod, 4)),
                "needs longer to stop",
                Gain::NoSigkill,
            ),
            (
                "grace",
                short("slow").with(|pod| grace(pod.gate("?min=6"), 12)),
                "the gate took",
                Gain::NoSigkill,
            ),
        ];
        play_all(&[], &cases);
    });
}

#[test]
fn what_only_the_app_can_mend_gets_words_and_no_command() {
    isolated(|| {
        let shop = Shop::open(&[]);
        let (stream, websocket) = (
            |manner| Stall::new("http", manner, "sse"),
            |manner| Stall::new("http", manner, "websocket"),
        );
        let late = |seconds| {
            short("lingers").lagging(5).with(|pod| script(pod, &format!("true; sleep {seconds}")))
        };
        let cases = [
            ("script", late(0), "have its own hook take 15 s longer", late(15)),
            ("streams", stream("exits"), "it cuts streams", stream("graceful")),
            ("close", websocket("exits"), "no gate can move", websocket("graceful")),
        ];
        a_few_at_a_time(&cases, |(name, stall, words, mended)| {
            let before = shop.delete(name, &stall.clone().followed());
            assert!(
                before.advice().contains(words) && before.row["command"].is_null(),
                "{before:?}"
            );
            let after = shop.delete(&format!("{name}-mended"), &mended.clone().followed());
            assert!(
                !before.failures.is_empty() && after.failures.is_empty(),
                "{before:?}, then {after:?}"
            );
        });
    });
}

#[test]
fn advice_on_lost_bytes_saves_them() {
    isolated(|| {
        let shop = Shop::open(&["plugin.mode=observe", "plugin.silentAfter=45s"]);
        shop.create(
            "files",
            nginx("").set(&["metadata", "annotations", "cni-drain/deadline"], "100ms".into()),
        );
        let end_a_pod = |wait: fn(&Pod)| {
            let pod = shop.scale_up("files");
            let download = shop.cluster.download(&pod);
            scale_down("files");
            wait(&pod);
            (download.read(), Deletion::of(&pod.name, Vec::new()))
        };
        for words in ["plugin.mode to enforce", "give its hold 20 s"] {
            let (received, deletion) = end_a_pod(Pod::await_gone);
            assert!(
                received != Received::WHOLE
                    && deletion.code == 1
                    && deletion.advice().contains(words),
                "{deletion:?}"
            );
            paste(&deletion.text);
            cluster::await_agent();
        }
        let (received, deletion) = end_a_pod(await_hold);
        assert_eq!((received, deletion.figure("bytesLost")), (Received::WHOLE, 0));
    });
}
