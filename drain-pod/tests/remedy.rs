//! The remedies that a gate's Event names.

use drain_api::gate::{GateOutcome::*, GateRun, NotMoved, Route, Unproved::*};
use drain_pod::remedy::{self, END_STREAMS, NAME_PORTS, RAISE_TIMEOUT};

#[test]
fn a_remedy_is_named_only_where_it_would_help() {
    let run = |outcome, why| GateRun { outcome, unproved: vec![why], ..GateRun::default() };
    let stayed = |not_moved| GateRun { not_moved, ..run(Busy, Request) };
    for (run, expected) in [
        (run(Deadline, Request), RAISE_TIMEOUT),
        (run(Deadline, Download), "if that response ends"),
        (run(Slept, Request), ""),
        (run(Slept, Download), ""),
        (run(Slept, StalledReader), ""),
        (run(Released, Stream), ""),
        (run(Deadline, Stream), END_STREAMS),
        (run(Busy, Arrivals), NAME_PORTS),
        (run(Slept, Unwatched), "`drain-agent doctor POD`"),
        (GateRun { was_forced: true, ..run(Deadline, Request) }, "the deletion cut"),
        (
            GateRun { forwarded_ports: vec![80, 81], ..run(Busy, Arrivals) },
            "all ports counted, because a proxy in the pod may serve the clients of port 80, 81",
        ),
        (
            GateRun { unserved_ports: vec![80], ..run(Drained, Other) },
            "nothing listens on port 80:",
        ),
        (GateRun { route: Route::Dropped, ..run(Drained, Other) }, "the hook never reached"),
        (
            stayed(NotMoved { unknown_protocol: 1, ..NotMoved::default() }),
            "1 connections could not be moved, because they are not",
        ),
        (
            stayed(NotMoved { ignored: 2, ..NotMoved::default() }),
            "2 connections could not be moved, because their clients",
        ),
    ] {
        let found = remedy::for_gate(&run);
        assert!(
            found.len() == usize::from(!expected.is_empty())
                && found.concat().starts_with(expected),
            "{run:?}: {found:?}"
        );
    }
}
