//! When the gate opens, on a clock that the tests turn by hand.

use std::time::Duration;

use drain_api::tcp::Flow;
use drain_gate::quiet::{Blocker, Gate};
use drain_pod::parameters::Parameters;

/// One inbound flow, and the gate that watches it. Times are in seconds from the hook's start.
struct Scene {
    gate: Gate,
    flow: Flow,
    asked: f64,
    answered: f64,
    last_arrival: f64,
}

impl Scene {
    fn new(query: &str) -> Self {
        let gate = Gate::new(Parameters::default().with_query(query).0);
        Self { gate, flow: Flow::example(), asked: -100.0, answered: -100.0, last_arrival: 0.0 }
    }

    fn ask(&mut self, at: f64) -> &mut Self {
        self.flow.info.bytes_received += 100;
        self.asked = at;
        self
    }

    fn answer(&mut self, at: f64, bytes: u32) -> &mut Self {
        self.flow.unacknowledged += bytes;
        self.flow.info.bytes_sent += u64::from(bytes);
        self.answered = at;
        self
    }

    fn acknowledge(&mut self) -> &mut Self {
        self.flow.info.bytes_acked += u64::from(std::mem::take(&mut self.flow.unacknowledged));
        self
    }

    fn at(&mut self, now: f64) -> &'static str {
        self.flow.info.since_data_received = Duration::from_secs_f64(now - self.asked);
        self.flow.info.since_data_sent = Duration::from_secs_f64(now - self.answered);
        let [now, last_arrival] = [now, self.last_arrival].map(Duration::from_secs_f64);
        match self.gate.blocker(now, last_arrival, std::slice::from_ref(&self.flow)) {
            Some(Blocker::Arrivals) => "arrivals",
            Some(Blocker::Request(_)) => "request",
            Some(Blocker::Min) => "min",
            None => "open",
        }
    }
}

#[test]
fn quiet_counts_from_the_hook_or_the_last_arrival() {
    let mut scene = Scene::new("");
    assert_eq!([scene.at(1.9), scene.at(2.0)], ["arrivals", "open"]);
    scene.last_arrival = 5.0;
    assert_eq!([scene.at(6.9), scene.at(7.0)], ["arrivals", "open"]);
    let mut scene = Scene::new("min=5");
    assert_eq!([scene.at(4.9), scene.at(5.0)], ["min", "open"]);
}

#[test]
fn a_silent_request_holds_until_it_is_answered_and_acknowledged() {
    let mut scene = Scene::new("");
    assert_eq!(scene.ask(0.0).at(7.9), "request");
    assert_eq!(scene.answer(8.0, 500).at(15.0), "request");
    assert_eq!(scene.acknowledge().at(15.1), "open");
}

#[test]
fn silence_has_its_own_bound() {
    let mut scene = Scene::new("");
    scene.answer(-5.0, 9).acknowledge().ask(-4.0);
    assert_eq!([scene.at(5.9), scene.at(6.0)], ["request", "open"]);
}

#[test]
fn a_response_that_comes_in_bursts_holds_between_them() {
    let mut scene = Scene::new("");
    scene.ask(0.0);
    for second in 1..20 {
        assert_ne!(
            scene.answer(second.into(), 500).acknowledge().at(f64::from(second) + 0.9),
            "open"
        );
    }
    assert_eq!(scene.at(21.0), "open");
}

#[test]
fn an_upload_and_its_answer_are_one_request() {
    let mut scene = Scene::new("");
    for second in 2..20 {
        assert_eq!(scene.ask(second.into()).at(f64::from(second) + 0.5), "request");
    }
    assert_eq!(scene.ask(20.0).answer(20.1, 500).acknowledge().at(20.2), "request");
    assert_eq!(scene.answer(21.0, 500).acknowledge().at(21.2), "request");
    assert_eq!(scene.at(23.0), "open");
}

#[test]
fn a_busy_keep_alive_holds_for_one_request_unless_until_is_idle() {
    for (query, expected) in [("", "open"), ("until=idle", "request")] {
        let mut scene = Scene::new(query);
        assert_eq!(scene.ask(1.9).at(2.0), "request");
        assert_eq!(scene.answer(2.1, 500).acknowledge().ask(2.2).at(2.25), expected);
    }
}

#[test]
fn a_pipelined_request_does_not_cut_the_answer_before_it() {
    let mut scene = Scene::new("");
    assert_eq!(scene.ask(0.0).answer(1.0, 5000).at(2.0), "request");
    assert_eq!(scene.ask(2.1).at(2.25), "request");
    assert_eq!(scene.acknowledge().at(3.0), "open");
}

#[test]
fn a_dead_peer_does_not_hold_for_its_queue() {
    let mut scene = Scene::new("");
    scene.ask(-20.0).answer(-19.0, 5000);
    (scene.flow.info.probes, scene.flow.info.since_ack) = (3, Duration::from_secs(19));
    assert_eq!(scene.at(2.0), "open");
}

#[test]
fn unread_bytes_are_a_request_and_a_lone_fin_or_a_tie_is_none() {
    for (unread, expected) in [(0, "open"), (1, "open"), (2, "request")] {
        let mut scene = Scene::new("");
        scene.ask(0.0).answer(0.0, 9).acknowledge().flow.unread = unread;
        assert_eq!(scene.at(3.0), expected);
    }
}
