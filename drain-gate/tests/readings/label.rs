//! What the label's default adds to a pod: a wait while that helps, or moves beside its own hook.

use drain_pod::{destination::Successor, kept::KeptHooks};

use super::*;

const UPGRADE: &str = "HTTP/1.1 101 \r\n\r\n";

/// `change` is what has become of the pod by each second.
fn added_wait(
    query: &str,
    destination: Destination,
    change: impl Fn(&mut Pod, i64),
) -> (i64, GateOutcome) {
    let mut wait = Wait::new(call(&format!("replaces=nothing&{query}")));
    wait.set_destination(destination);
    let is_over = |&second: &i64| {
        let mut pod = Pod::listening(&[80]);
        change(&mut pod, second);
        pod.look(&mut wait, &deleted(), second) == Next::Answer
    };
    ((0..).find(is_over).unwrap(), wait.record(GateRun::default()).run.outcome)
}

fn served() -> Destination {
    behind(ObstacleKind::SessionAffinity)
}

#[test]
fn a_wait_ends_when_all_that_is_left_can_neither_be_moved_nor_finish() {
    use GateOutcome::{Drained, NoGain};

    type Change = fn(&mut Pod, i64);
    let cases: [(&str, Change, _); 7] = [
        (
            "redis",
            |pod, second| pod.socket(80).info.bytes_received = 9 + second as u64,
            (3, NoGain),
        ),
        ("websocket", |pod, _| _ = pod.http1(GET, UPGRADE, false), (2, NoGain)),
        (
            "every 5 s",
            |pod, second| {
                (-15..=second).step_by(5).for_each(|at| pod.arrive(Source::tcp(0, 80), false, at))
            },
            (2, NoGain),
        ),
        (
            "a late balancer",
            |pod, second| {
                (-9..=second.min(6)).for_each(|at| pod.arrive(Source::tcp(0, 80), false, at))
            },
            (8, NoGain),
        ),
        (
            "a long request",
            |pod, second| _ = (second < 7).then(|| pod.http1(GET, "", false)),
            (7, Drained),
        ),
        (
            "a query that was running",
            |pod, second| {
                let info = &mut pod.socket(80).info;
                (info.bytes_received, info.bytes_sent) = (50 + second.max(5) as u64, 1);
                info.since_data_sent = Duration::from_secs(9);
            },
            (6, NoGain),
        ),
        ("no client", |_, _| {}, (2, Drained)),
    ];
    for (name, change, expected) in cases {
        assert_eq!(added_wait("", served(), change), expected, "{name}");
    }
    assert_eq!(added_wait("min=26", served(), cases[0].1).0, 26);
    assert_eq!(added_wait("", Destination::default(), |_, _| {}), (0, Drained));
}

#[test]
fn a_pod_whose_replacement_may_be_waiting_is_not_kept() {
    let asking = |pod: &mut Pod, _| _ = pod.http1(GET, "", false);
    for (query, successor, expected) in [
        ("", Successor::Independent, 15),
        ("", Successor::Unknown, 2),
        ("", Successor::MayWait, 0),
        ("min=4", Successor::MayWait, 4),
    ] {
        let mut destination = served();
        destination.successor = successor;
        assert_eq!(added_wait(query, destination, asking).0, expected, "{successor:?}");
    }
}

#[test]
fn beside_a_kept_hook_clients_are_moved_only_where_that_risks_nothing() {
    use ObstacleKind::*;

    // The first second at which HTTP/1 clients are told, and HTTP/2 ones.
    for (sleep, kind, expected) in [
        (Some(15), None, [Some(0), Some(0)]),
        (None, None, [Some(0), Some(0)]),
        (Some(15), Some(NoOtherEndpoint), [None, None]),
        (Some(15), Some(SessionAffinity), [None, None]),
        (Some(15), Some(Headless), [Some(12), Some(30)]),
        (None, Some(Headless), [None, None]),
    ] {
        let hooks = KeptHooks { sleep_ms: sleep.map(|seconds| seconds * 1000) };
        let (mut pod, mut wait) = (
            Pod::listening(&[80]),
            Wait::new(HookCall { parameters: Parameters::default().beside(hooks), ..call("") }),
        );
        pod.http2(&[], &[]);
        wait.set_shifter(Shifter::Attached);
        wait.set_destination(kind.map(behind).unwrap_or_default());
        let moves = Vec::from_iter((0..60).map(|second| {
            assert_ne!(pod.look(&mut wait, &deleted(), second), Next::Answer);
            [&wait.moves().close_ports, &wait.moves().goaway_ports].map(|ports| ports.contains(&80))
        }));
        let first = [0, 1].map(|means| moves.iter().position(|told| told[means]));
        assert_eq!(first, expected, "{sleep:?} {kind:?}");
    }
}

#[test]
fn a_shortened_sleep_waits_for_a_balancer_that_never_uses_an_address_twice() {
    let unproved = |addresses: [u32; 3]| {
        let pod = Pod::listening(&[80]);
        for second in -20..=0_i64 {
            pod.arrive(Source::tcp(0, 80), false, second);
            let number = [-13, -7, -1].iter().position(|&at| at == second);
            if let Some(address) = number.map(|number| [addresses[number]; 4]) {
                pod.tables().note_connection(
                    Source::tcp(0, 80),
                    &address,
                    false,
                    at(second).as_nanos(),
                );
            }
        }
        pod.run("sleep=15&replaces=sleep", 4).unproved
    };
    assert_eq!(unproved([2, 3, 4]), [Unproved::SparseArrivals]);
    assert_eq!(unproved([1, 1, 1]), []);
}

#[test]
fn a_shortened_sleep_names_the_limit_on_clients() {
    let pod = Pod::listening(&[80]);
    pod.clients.full_ns.set(at(-5).as_nanos());
    assert!(pod.run("", 4).unproved.contains(&Unproved::TooManyClients));
}
