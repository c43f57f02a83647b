//! What a hook meets when no agent answers it.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent},
    gate::{self, ENDLESS, Hook},
    lab::{FAMILIES, Family},
    shell::eventually,
};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::signal::Signal,
    unistd::Pid,
};
use socket2::{Domain, Socket, Type};

use crate::{count::map_entries, with_gates};

/// Two thirds of the sleep below.
const AT_LEAST: Duration = Duration::from_secs(4);

#[test]
fn a_hook_is_a_sleep_when_the_agent_is_killed_absent_or_frozen() {
    with_gates(&[("web", "sleep=6")], |lab, agent| {
        let (pod, control) = (lab.gated_pod("web"), lab.pod("control"));
        let _unproved = pod.connect(Family::V4);
        let assert_slept = |hook: Hook| {
            eventually("the hook to end", || hook.is_over());
            let (is_answered, waited) = hook.join();
            assert!(!is_answered && waited >= AT_LEAST, "{waited:?}");
        };
        let running = Hook::start(&pod);
        drop(agent);
        let absent = FAMILIES.map(|family| Hook::call_over(&pod, family));
        assert!(!Hook::call(&control).join().0 && !absent[0].is_over());
        absent.into_iter().chain([running]).for_each(assert_slept);

        let agent = Agent::start();
        agent::await_status("web", "gate", "listening");
        agent.signal(Signal::SIGSTOP);
        assert_slept(Hook::call(&pod));
    });
}

#[test]
fn a_stopping_agent_finishes_its_hooks_and_the_next_one_takes_the_new() {
    with_gates(&[("early", ENDLESS), ("late", "sleep=10m")], |lab, agent| {
        let [early, late] = ["early", "late"].map(|name| lab.gated_pod(name));
        let running = Hook::start(&early);
        agent.signal(Signal::SIGTERM);
        eventually("the listener to close", || late.netns.sh("ss -tlH").is_empty());
        let new = Hook::call(&late);
        drain_tests::shell::succeed(&mut agent::command(&["release", "early"]));
        assert!(running.join().0);
        eventually("the agent's exit", || agent::get("/healthz").is_none());
        drop(agent);
        assert!(!new.is_over());

        let _next = Agent::start();
        assert_eq!(new.gate()["outcome"], "drained");
    });
}

#[test]
fn a_call_that_was_never_answered_goes_with_its_pod() {
    with_gates(&[("gone", "sleep=50m"), ("staying", "sleep=50m&min=50m")], |lab, agent| {
        let [gone, staying] = ["gone", "staying"].map(|name| lab.gated_pod(name));
        drop(agent);
        let _hooks = [&gone, &staying].map(Hook::call);
        eventually("both calls", || map_entries("drain_node_calls") == 2);
        gone.del().finish();

        let _next = Agent::start();
        eventually("one call to go", || map_entries("drain_node_calls") < 2);
        agent::await_status("staying", "gate", "holding");
        assert_eq!(map_entries("drain_node_calls"), 1);
    });
}

#[test]
fn a_live_agent_keeps_a_hook_past_the_sleep_and_hangs_up_on_nonsense_at_once() {
    with_gates(&[("web", "sleep=1"), ("patient", "sleep=50m")], |lab, _agent| {
        let patient = lab.gated_pod("patient");
        let mut stranger =
            lab.client.enter(|| TcpStream::connect((patient.ip(Family::V4), gate::PORT))).unwrap();
        stranger.write_all(b"nonsense\r\n\r\n").unwrap();
        assert_eq!(stranger.read(&mut [0]).unwrap(), 0);

        let pod = lab.gated_pod("web");
        let (_server, mut client) = pod.connect(Family::V4);
        drain_tests::http::send(&mut client.stream, "/").unwrap();
        let hook = Hook::start(&pod);
        // Longer than the filters give a frozen agent.
        std::thread::sleep(Duration::from_secs(7));
        assert_eq!(hook.release()["heldBy"], "request");
    });
}

#[test]
fn an_agent_that_wakes_as_the_kernel_gives_up_on_it_does_not_leave_the_hook_hanging() {
    with_gates(&[("web", "sleep=30&timeout=40")], |lab, agent| {
        let pod = lab.gated_pod("web");
        let _unproved = pod.connect(Family::V4);
        let hook = Hook::start(&pod);
        agent.signal(Signal::SIGSTOP);
        eventually("the last keepalive probe", || {
            pod.netns.sh(format!("ss -tnoH state established sport {}", gate::PORT)).contains(",3)")
        });
        agent.signal(Signal::SIGCONT);
        eventually("the hook to end", || hook.is_over());
        let (is_answered, waited) = hook.join();
        assert!(!is_answered && waited >= Duration::from_secs(20), "{waited:?}");
    });
}

/// An evicted call's next SYN is taken for a new call, so under a flood its sleep never ends.
#[test]
fn a_flood_of_calls_from_elsewhere_does_not_evict_kubelets() {
    /// TCP's timers end the hook after 7 s at most.
    const LONGEST_FLOOD: Duration = Duration::from_secs(15);

    with_gates(&[("web", "sleep=6")], |lab, agent| {
        let pod = lab.gated_pod("web");
        drop(agent);
        let (control, hook) = (lab.client.enter(|| Hook::call(&pod)), Hook::call(&pod));
        let (gate, began) = (SocketAddr::from((pod.ip(Family::V4), gate::PORT)), Instant::now());
        lab.client.enter(|| {
            let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
            let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap());
            let turns = (10_000..30_000).step_by(200).cycle().zip(cpus.cycle());
            let goes_on = |_: &_| !hook.is_over() && began.elapsed() < LONGEST_FLOOD;
            for (first, cpu) in turns.take_while(goes_on) {
                // An LRU map keeps a CPU's newest entries until that CPU has added 128 more.
                let mut one = CpuSet::new();
                one.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &one)).unwrap();
                for port in first..first + 200 {
                    let socket =
                        Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
                    socket.bind(&SocketAddr::from(([192, 0, 2, 2], port)).into()).unwrap();
                    let _ = socket.connect(&gate.into());
                }
            }
        });
        assert!(hook.is_over() && !control.is_over());
        assert!(hook.join().1 >= AT_LEAST);
    });
}
