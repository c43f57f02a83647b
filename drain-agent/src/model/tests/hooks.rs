//! What is reported of a pod's hooks, and what stands in for the agent.

use super::*;

fn reported(bench: &Bench) -> Vec<Vec<GateOutcome>> {
    let of = |effect: &Effect| match effect {
        Effect::HooksEnded(runs) => Some(runs.iter().map(|run| run.outcome).collect()),
        _ => None,
    };
    bench.effects.iter().filter_map(of).collect()
}

fn run_hook(bench: &mut Bench) {
    bench.apply(Input::HookBegan { id: HookId(1), cookie: 1 });
    bench.apply(Input::HookEnded {
        id: HookId(1),
        cookie: 1,
        answered: answered(GateOutcome::Drained),
    });
}

#[test]
fn hooks_that_run_together_are_reported_together() {
    let mut bench = Bench::with_pod();
    bench.apply(Input::HookBegan { id: HookId(2), cookie: 1 });
    run_hook(&mut bench);
    assert!(reported(&bench).is_empty());
    bench.apply(Input::HookEnded {
        id: HookId(2),
        cookie: 1,
        answered: answered(GateOutcome::Slept),
    });
    assert_eq!(reported(&bench), [[GateOutcome::Drained, GateOutcome::Slept]]);
}

#[test]
fn a_hook_is_missed_once_if_kubelet_had_to_call_it_and_no_agent_answered() {
    for (expects_hook, answered_before, expected) in
        [(true, None, 1), (true, Some(1), 0), (true, Some(3600), 1), (false, None, 0)]
    {
        let mut bench = Bench::with_pod();
        bench.apply(Input::Added { record: record(1, "net1"), was_held: false });
        let ending = Pod { is_terminating: true, grace_seconds: 30, ..pod(1) };
        bench.apply(Input::PodSeen(Pod { expects_hook, ..ending.clone() }.into()));
        if let Some(seconds) = answered_before {
            run_hook(&mut bench);
            bench.now = bench.now + Duration::from_secs(seconds);
        }
        // Its containers have stopped by now.
        bench.apply(Input::PodSeen(ending.into()));
        for ifname in ["net1", "eth0"] {
            bench.apply(Input::DelFinished(bench.result(&record(1, ifname), Outcome::Idle)));
        }
        let missed = reported(&bench).into_iter().filter(|runs| runs == &[GateOutcome::Missed]);
        assert_eq!(missed.count(), expected, "{expects_hook}, {answered_before:?}");
    }
}

#[test]
fn the_fallback_sleep_is_most_of_the_sleep_unless_the_port_may_be_the_pods_own() {
    let mut bench = Bench::with_pod();
    for (grace_seconds, millis) in [(30, 10_000), (10, 2500)] {
        bench.apply(Input::PodSeen(Pod { grace_seconds, ..pod(1) }.into()));
        assert_eq!(bench.plan().fallback_sleep, Some(Duration::from_millis(millis)));
    }
    bench.tried(Part::Listener, Err("in use"));
    assert_eq!(bench.plan().fallback_sleep, None);
}

#[test]
fn a_proxied_call_is_recorded_only_as_the_one_hook_of_a_pod_that_ends() {
    for (is_terminating, has_direct_hook, expected) in
        [(false, false, 0), (true, true, 0), (true, false, 1)]
    {
        let mut bench = Bench::with_pod();
        bench.apply(Input::PodSeen(Pod { is_terminating, ..pod(1) }.into()));
        has_direct_hook.then(|| bench.apply(Input::HookBegan { id: HookId(1), cookie: 1 }));
        for id in [HookId(2), HookId(3)] {
            bench.apply(Input::ProxiedCallBegan { id, cookie: 1 });
            bench.apply(Input::HookEnded { id, cookie: 1, answered: answered(GateOutcome::Slept) });
        }
        let recorded =
            bench.effects.iter().filter(|effect| matches!(effect, Effect::GateOpened(_)));
        assert_eq!(recorded.count(), expected, "{is_terminating} {has_direct_hook}");
        assert_eq!(bench.plan().hooks.len(), usize::from(has_direct_hook));
    }
}

#[test]
fn the_label_has_a_running_pod_followed_and_its_clients_moved_while_its_own_hook_runs() {
    let own = Pod {
        hooks: Vec::new(),
        kept_hooks: Some(Default::default()),
        suits_label: true,
        ..pod(1)
    };
    let mut bench = Bench::new();
    bench.apply(Input::PodSeen(own.clone().into()));
    bench.apply(Input::Added { record: record(1, "eth0"), was_held: false });
    let label = |value: &str| Input::NamespacesLabelled([("shop".into(), value.into())].into());
    let parts =
        |bench: &Bench| [Part::Follow, Part::Mover].map(|part| bench.plan().parts.contains(&part));
    assert_eq!(parts(&bench), [false, false]);

    bench.apply(label("enabled"));
    bench.tried(Part::Filters { ifname: "eth0".into() }, Ok(()));
    assert_eq!(parts(&bench), [true, false]);
    bench.apply(Input::PodSeen(Pod { is_terminating: true, ..own }.into()));
    assert_eq!(parts(&bench), [true, true]);
    let effects = bench.apply(label("off"));
    assert!(effects.iter().any(|it| matches!(it, Effect::Stop(1, Part::Mover))), "{effects:?}");
}
