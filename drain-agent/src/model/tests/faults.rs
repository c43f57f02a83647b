//! Orders of inputs that are easy to get wrong.

use std::collections::HashSet;

use drain_api::status::GateState;
use drain_core::{attachment::InterfaceAddress, protocol::Release};

use super::*;

fn starts(effects: &[Effect], wanted: &Part) -> bool {
    effects.iter().any(|effect| matches!(effect, Effect::Start(_, part) if part == wanted))
}

#[test]
fn a_netns_that_cannot_be_opened_is_unreachable_and_its_del_is_recorded() {
    let mut bench = Bench::with_pod();
    bench.tried(Part::Access, Err("not mounted"));
    assert_eq!(bench.status().unreachable.as_deref(), Some("not mounted"));
    assert!(!bench.model.has_opened(1) && bench.recorded().is_empty());
    assert!(!bench.effects.iter().any(|effect| matches!(effect, Effect::RemoveRecord(_))));

    bench.apply(Input::DelFinished(bench.result(&record(1, "eth0"), Outcome::Idle)));
    assert!(matches!(bench.recorded()[..], [drain] if drain.outcome == Outcome::Idle));
}

#[test]
fn a_hook_of_a_pod_that_lives_on_leaves_nothing_behind() {
    let mut bench = Bench::with_pod();
    let before = bench.plan();
    bench.apply(Input::HookBegan { id: HookId(1), cookie: 1 });
    bench.apply(Input::ReleaseHooks { cookie: 1, reason: "by hand".into() });
    assert!(bench.plan().hooks[&HookId(1)].release.is_some());
    let answered_first = answered(GateOutcome::Released);
    let effects =
        bench.apply(Input::HookEnded { id: HookId(1), cookie: 1, answered: answered_first });
    assert_eq!(bench.plan(), before);
    assert!(
        effects.iter().any(|effect| matches!(effect, Effect::HooksEnded(runs) if runs.len() == 1))
    );

    bench.apply(Input::PodSeen(Pod { is_terminating: true, ..pod(1) }.into()));
    bench.apply(Input::HookBegan { id: HookId(2), cookie: 1 });
    assert_eq!(bench.plan().hooks[&HookId(2)].release, None);
    bench.apply(Input::HookEnded {
        id: HookId(2),
        cookie: 1,
        answered: answered(GateOutcome::Drained),
    });
    let effects = bench.apply(Input::DelFinished(bench.result(&record(1, "eth0"), Outcome::Idle)));
    assert!(
        effects
            .iter()
            .any(|effect| matches!(effect, Effect::CountLate(1, late) if late.len() == 1))
    );
}

#[test]
fn only_a_deletion_that_was_seen_arms_the_shield() {
    let deleted = || Input::PodDeleted { uid: name(1).uid };
    let is_shielded_after = |inputs: Vec<Input>| {
        let mut bench = Bench::with_pod();
        inputs.into_iter().for_each(|input| drop(bench.apply(input)));
        assert!(bench.plan().parts.contains(&Part::Listener), "the pod has lost its gate");
        bench.plan().is_shielded
    };
    let terminating = || Input::PodSeen(Pod { is_terminating: true, ..pod(1) }.into());
    assert!(is_shielded_after(vec![deleted()]));
    assert!(is_shielded_after(vec![terminating(), Input::PodSeen(pod(1).into())]));
    assert!(!is_shielded_after(vec![Input::PodsListed { uids: HashSet::new() }]));

    let mirror = || Input::PodSeen(Pod { is_static: true, ..pod(1) }.into());
    assert!(!is_shielded_after(vec![mirror(), deleted()]));
    // As an earlier agent may have stored it.
    assert!(!is_shielded_after(vec![terminating(), mirror()]));
}

#[test]
fn a_part_that_fails_is_retried_until_it_works_and_is_not_shown_before() {
    let mut bench = Bench::with_pod();
    bench.apply(Input::PodDeleted { uid: name(1).uid });
    for part in [Part::Access, Part::Listener, shield()] {
        let mut pauses = Vec::new();
        for attempt in 0..6 {
            let effects = bench.tried(part.clone(), Err("busy"));
            assert_eq!(matches!(effects[..], [Effect::Failed { .. }]), attempt == 0);
            let status = bench.status();
            assert!(
                !status.shielded && (part != Part::Listener || status.gate == GateState::Failed)
            );
            pauses.push(bench.model.next_retry().unwrap().since(bench.now).as_millis());
            assert!(bench.apply(Input::Tick).is_empty());
            bench.now = bench.model.next_retry().unwrap();
            assert!(starts(&bench.apply(Input::Tick), &part));
        }
        assert_eq!(pauses, [250, 500, 1000, 2000, 4000, 4000]);
        bench.tried(part, Ok(()));
    }
    let status = bench.status();
    assert!(
        status.shielded && status.gate == GateState::Listening && status.gate_problems.is_empty()
    );
    assert_eq!(
        (status.unreachable, status.shield_problem, bench.model.next_retry()),
        (None, None, None)
    );
}

#[test]
fn a_part_that_is_set_up_after_its_netns_has_ended_is_taken_down() {
    let mut bench = Bench::with_pod();
    bench.apply(Input::NetnsGone { cookie: 1, at: 0 });
    assert!(matches!(bench.tried(Part::Listener, Ok(()))[..], [Effect::Stop(1, Part::Listener)]));
}

#[test]
fn the_window_for_lost_bytes_slides() {
    for millis in (20_000..30_000).step_by(70) {
        let seconds = seconds_before_hold(Uptime::default() + Duration::from_millis(millis));
        assert!((0..=10_000).all(|age| seconds.contains(&((millis - age) / 1000))));
        assert!(!seconds.contains(&((millis - 11_000) / 1000)));
    }
}

#[test]
fn a_retried_del_keeps_the_first_ones_start_release_shield_and_lost_bytes() {
    let (mut bench, record) = (Bench::with_pod(), record(1, "eth0"));
    let first = bench.now;
    for (id, bytes_cut) in [(HoldId(1), 500), (HoldId(2), 0)] {
        bench.apply(Input::DelBegan { record: record.clone(), bytes_cut });
        bench.apply(Input::HoldBegan {
            id,
            record: record.clone(),
            started: if id.0 == 1 { first } else { bench.now },
        });
        let release = Release { at: bench.now, reason: format!("during {}", id.0) };
        bench.apply(Input::ReleaseHolds { cookie: None, release });
        bench.apply(Input::NetnsGone { cookie: 1, at: 0 });
        let directive = bench.plan().directives.remove(&id).unwrap();
        assert_eq!(
            (directive.held_since, &*directive.release.unwrap().reason),
            (Some(first), "during 1")
        );
        bench.apply(Input::HoldEnded { id, cookie: 1 });
        assert!(bench.plan().is_shielded && !bench.status().held);
    }
    bench.apply(Input::DelFinished(bench.result(&record, Outcome::Released)));
    assert_eq!(bench.recorded()[0].bytes_lost_before_hold, Some(500));
}

#[test]
fn an_older_pod_is_adopted_once_and_takes_the_runtimes_id_at_del() {
    let mut bench = Bench::new();
    bench.apply(Input::PodSeen(pod(1).into()));
    let found = || {
        let address =
            InterfaceAddress { ifname: "eth0".into(), ip: pod(1).addresses[0], is_up: true };
        Input::NetnsFound { path: "/run/netns/1".into(), cookie: 1, addresses: vec![address] }
    };
    bench.apply(found());
    assert!(bench.status().adopted && bench.plan().parts.contains(&Part::Listener));
    let effects = bench.apply(Input::DelBegan { record: record(1, "eth0"), bytes_cut: 0 });
    assert!(matches!(&effects[0], Effect::RemoveRecord(key) if key.id == "uid-1"));
    assert_eq!(bench.status().key.id, "id-1");

    bench.apply(Input::DelFinished(bench.result(&record(1, "eth0"), Outcome::Idle)));
    bench.apply(found());
    assert!(bench.model.status().is_empty());
}
