//! The wait, on a clock that the tests turn by hand.

use drain_api::{
    flow::State,
    gate::{GateOutcome::*, Unproved},
    tcp::Flow,
};
use drain_wire::http1::Stage;

use super::*;
use crate::Http;

const STEP_MS: u64 = 250;
const FOREVER: i64 = 1000;

/// One thing that a pod's clients do. Times are in seconds from the hook's start.
#[derive(Clone, Copy, Debug)]
enum Load {
    /// New connections, this far apart, until then.
    Arrivals {
        every: i64,
        until: i64,
    },
    /// An HTTP/1 request that is answered then, on a connection that stays open.
    Request {
        until: i64,
    },
    /// One long request after another on one connection.
    Requests {
        each: i64,
    },
    /// A response that the server paces.
    Stream {
        until: i64,
    },
    /// A response with a backlog, which the client reads until then.
    Download {
        reads_until: i64,
        ends: i64,
    },
    Tls {
        last_used: i64,
    },
    HalfClosed,
    Unused,
    Udp,
    FoundRunning {
        at: i64,
    },
    NoListener,
}

fn at(second: i64) -> Uptime {
    Uptime::default() + Duration::from_secs((10_000 + second).cast_unsigned())
}

fn snapshot(loads: &[Load], now: Duration) -> Snapshot {
    let mut snapshot = Snapshot { tcp_ports: [80].into(), ..Snapshot::default() };
    let (second, now) = (now.as_secs().cast_signed(), at(0) + now);
    for (cookie, &load) in (1..).zip(loads) {
        let mut flow = Flow { cookie, ..Flow::example() };
        let info = &mut flow.info;
        (info.bytes_received, info.since_data_received) = (100, now.since(at(-3)));
        let (mut stage, mut asked) = (Some(Stage::Idle), 1);
        match load {
            Load::Arrivals { every, until } => {
                let last = at(second.min(until).div_euclid(every) * every);
                let traffic = &mut snapshot.traffic;
                (traffic.last, traffic.last_connection) =
                    (traffic.last.max(Some(last)), traffic.last_connection.max(last));
                traffic.expected_until =
                    traffic.expected_until.max(last + at(3 * every).since(at(0)));
                continue;
            }
            Load::Request { until } if second < until => stage = Some(Stage::Asking),
            Load::Requests { each } => {
                (stage, asked) = (Some(Stage::Asking), 1 + (second / each) as u32);
                info.since_data_received = now.since(at(second / each * each));
            }
            Load::Stream { until } if second < until => {
                (stage, flow.unacknowledged) = (Some(Stage::Answering { is_open_ended: true }), 10);
                (info.bytes_acked, info.since_data_sent) = (second.cast_unsigned(), Duration::ZERO);
            }
            Load::Download { reads_until, ends } if second < ends => {
                (stage, flow.unacknowledged) =
                    (Some(Stage::Answering { is_open_ended: false }), 9000);
                (info.not_sent, info.since_data_sent) = (8000, now.since(at(reads_until)));
                info.bytes_acked = second.min(reads_until).max(0).cast_unsigned();
            }
            Load::Request { .. } | Load::Stream { .. } | Load::Download { .. } => {
                info.bytes_sent = 1
            }
            Load::Tls { last_used } => {
                (stage, info.since_data_received) = (None, now.since(at(last_used)))
            }
            Load::HalfClosed => (stage, flow.state) = (Some(Stage::Asking), State::CloseWait),
            Load::Unused => (stage, info.bytes_received) = (None, 0),
            Load::Udp => {
                snapshot.udp_ports.insert(53);
                continue;
            }
            Load::FoundRunning { at: found } => {
                snapshot.traffic.unwatched_until = Some(at(found));
                continue;
            }
            Load::NoListener => {
                snapshot.tcp_ports.clear();
                continue;
            }
        }
        let answered = asked - u32::from(stage != Some(Stage::Idle));
        let http = |stage| Http {
            stage,
            asked,
            answered,
            was_sent_close: false,
            has_ignored_close: false,
            lacks_line: false,
            needs_insertion: false,
            is_monitor: false,
        };
        snapshot.http.extend(stage.map(|stage| (cookie, http(stage))));
        snapshot.inbound.push(flow);
    }
    snapshot
}

fn deleted() -> HookFacts {
    HookFacts { is_terminating: true, has_filters: true, grace_seconds: 30, ..HookFacts::default() }
}

fn play(query: &str, facts: &HookFacts, loads: &[Load]) -> (Duration, GateRun) {
    play_call(HookCall { was_seen_by_filters: true, ..HookCall::default() }, query, facts, loads)
}

fn play_call(
    call: HookCall,
    query: &str,
    facts: &HookFacts,
    loads: &[Load],
) -> (Duration, GateRun) {
    let parameters = Parameters::default().with_query(query).0;
    let mut wait = Wait::new(HookCall { parameters, started: at(0), ..call });
    let mut now = Duration::ZERO;
    while let Next::LookAgainBy(by) = wait.step(&snapshot(loads, now), facts, at(0) + now) {
        assert!(by > at(0) + now);
        now = by.since(at(0)).min(now + Duration::from_millis(STEP_MS));
    }
    (now, wait.record(GateRun::default()).run)
}

#[test]
fn each_workload_has_its_time_its_outcome_and_its_doubt() {
    use Load::*;

    for (query, loads, seconds, outcome, unproved) in [
        ("", &[][..], 2, Drained, None),
        ("", &[NoListener], 0, Drained, None),
        ("quiet=100h", &[NoListener], 0, Drained, None),
        ("min=4", &[NoListener], 4, Drained, None),
        ("ports=81", &[NoListener], 15, Slept, Some(Unproved::UnservedPorts)),
        ("", &[Udp, NoListener], 2, Drained, None),
        ("", &[Request { until: -1 }], 2, Drained, None),
        ("", &[Request { until: 14 }], 14, Drained, None),
        ("", &[Request { until: 20 }], 15, Deadline, Some(Unproved::Request)),
        ("timeout=25", &[Request { until: 20 }], 20, Drained, None),
        ("timeout=25", &[Request { until: 40 }], 25, Deadline, Some(Unproved::Request)),
        ("timeout=25&requestTimeout=8", &[Request { until: 20 }], 20, Drained, None),
        ("requestTimeout=8", &[Tls { last_used: -3 }], 5, Drained, None),
        ("timeout=25", &[Requests { each: 6 }], 18, Busy, Some(Unproved::Request)),
        ("", &[Arrivals { every: 1, until: 7 }], 10, Drained, None),
        ("", &[Arrivals { every: 3, until: 3 }], 12, Drained, None),
        ("", &[Arrivals { every: 3, until: -30 }], 2, Drained, None),
        ("", &[Arrivals { every: 10, until: 0 }], 15, Slept, Some(Unproved::SparseArrivals)),
        ("", &[Arrivals { every: 1, until: FOREVER }], 15, Busy, Some(Unproved::Arrivals)),
        ("", &[Stream { until: 8 }], 8, Drained, None),
        ("", &[Stream { until: FOREVER }], 15, Slept, Some(Unproved::Stream)),
        ("sleep=4", &[Stream { until: FOREVER }], 4, Slept, Some(Unproved::Stream)),
        ("timeout=25", &[Download { reads_until: 20, ends: 20 }], 20, Drained, None),
        (
            "",
            &[Download { reads_until: 0, ends: FOREVER }],
            15,
            Slept,
            Some(Unproved::StalledReader),
        ),
        ("", &[Tls { last_used: -1 }], 15, Slept, Some(Unproved::UnknownProtocol)),
        ("", &[Tls { last_used: -55 }], 5, Drained, None),
        ("", &[Tls { last_used: FOREVER }], 15, Busy, Some(Unproved::UnknownProtocol)),
        ("", &[HalfClosed], 15, Slept, Some(Unproved::HalfClosed)),
        ("", &[Unused], 15, Slept, Some(Unproved::UnusedConnection)),
        ("", &[FoundRunning { at: -6 }], 15, Slept, Some(Unproved::Unwatched)),
        ("", &[FoundRunning { at: -51 }], 9, Drained, None),
        ("min=60", &[], 25, Drained, None),
        ("until=quiet", &[NoListener], 2, Drained, None),
        ("until=quiet", &[Arrivals { every: 3, until: 3 }], 2, Drained, None),
        (
            "until=quiet",
            &[Arrivals { every: 1, until: FOREVER }],
            15,
            Deadline,
            Some(Unproved::Arrivals),
        ),
        ("until=idle", &[Requests { each: 1 }], 15, Deadline, Some(Unproved::Arrivals)),
    ] {
        let (waited, run) = play(query, &deleted(), loads);
        let found = (waited.as_secs_f64(), run.outcome, run.unproved.first().copied());
        assert_eq!(found, (f64::from(seconds), outcome, unproved), "{query} {loads:?}");
        assert_eq!(run.reason.is_some(), unproved.is_some());
    }
}

#[test]
fn what_is_known_of_the_pod_changes_the_wait() {
    let lives_on = HookFacts { is_terminating: false, ..deleted() };
    let request = Load::Request { until: 20 };
    for (query, facts, load, seconds, outcome) in [
        ("", lives_on.clone(), Load::Request { until: 9 }, 9, Drained),
        ("min=20", lives_on.clone(), request, 15, Slept),
        ("until=idle&requestTimeout=1m", lives_on, request, 15, Slept),
        ("", HookFacts { grace_seconds: 10, ..deleted() }, Load::Unused, 5, Slept),
        ("", HookFacts { has_filters: false, ..deleted() }, Load::Udp, 15, Slept),
        ("", HookFacts { is_opted_out: true, ..deleted() }, request, 0, OptedOut),
        ("", HookFacts { release: Some("by hand".to_owned()), ..deleted() }, request, 0, Released),
    ] {
        let (waited, run) = play(query, &facts, &[load]);
        assert_eq!((waited, run.outcome), (Duration::from_secs(seconds), outcome), "{facts:?}");
    }
}

#[test]
fn a_hook_that_did_not_come_straight_ends_early_only_on_evidence() {
    use Load::*;
    use Route::{Dropped, Proxied};

    for (route, was_seen_by_filters, query, load, seconds) in [
        (Proxied, false, "", NoListener, 15),
        (Proxied, false, "until=quiet", NoListener, 15),
        (Proxied, false, "", Request { until: 20 }, 15),
        (Dropped, false, "timeout=25", Request { until: 20 }, 20),
        (Dropped, false, "", NoListener, 0),
        (Dropped, false, "", Udp, 15),
        (Dropped, true, "", Udp, 2),
        (Dropped, true, "", NoListener, 15),
        (Dropped, true, "until=quiet", NoListener, 15),
    ] {
        let call = HookCall { route, was_seen_by_filters, ..HookCall::default() };
        let (waited, _) = play_call(call, query, &deleted(), &[load]);
        assert_eq!(waited.as_secs(), seconds, "{route:?} {was_seen_by_filters} {query} {load:?}");
    }
}

#[test]
fn time_is_saved_and_added_against_what_the_pod_had() {
    let (idle, request) = (&[][..], &[Load::Request { until: 20 }][..]);
    // The sleep before, and the time saved, added and taken from the app's, in seconds.
    for (query, loads, expected) in [
        ("replaces=nothing&reserve=15", idle, (Some(0), 0, 0, 0)),
        ("replaces=nothing&reserve=15&timeout=25", request, (Some(0), 0, 20, 5)),
        ("sleep=10", idle, (Some(10), 8, 0, 0)),
        ("sleep=10&timeout=25", request, (Some(10), 0, 10, 10)),
        ("sleep=600", idle, (Some(30), 28, 0, 0)),
        ("sleep=5&replaces=sleep&sleep=8", idle, (Some(5), 0, 3, 3)),
        ("", idle, (None, 0, 0, 2)),
    ] {
        let GateRun { saved_ms, time, .. } = play(query, &deleted(), loads).1;
        let [saved, added, taken] =
            [saved_ms, time.added_ms, time.grace_taken_ms].map(|ms| ms / 1000);
        assert_eq!(
            (time.sleep_before_ms.map(|ms| ms / 1000), saved, added, taken),
            expected,
            "{query}"
        );
    }
    let released = HookFacts { release: Some("by hand".to_owned()), ..deleted() };
    assert_eq!(play("sleep=10", &released, request).1.saved_ms, 0);
}
