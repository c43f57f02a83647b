//! Plays one world from its first request to its last, with kubelet and the agent in it.

use std::{cmp::Reverse, collections::BinaryHeap};

use drain_api::{gate::GateRun, time::millis};
use drain_gate::{Call, Failures, HookFacts, Next, PortHints, Wait, parameters::Parameters};

use crate::{
    client::{Caller, Exchange},
    kernel::{KUBELET_CGROUP, Kernel},
    world::{Cause, Filters, Hook, Ms, NEVER, SECOND, World},
};

/// The agent looks at least this often.
pub const TICK: Ms = 250;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PreStop {
    Gate,
    Sleep,
}

/// What happened.
pub struct Played {
    pub sigterm: Ms,
    pub was_killed: bool,
    /// For each client: its requests that came to this pod, and when it dialled.
    pub exchanges: Vec<Vec<Exchange>>,
    pub dials: Vec<Vec<Ms>>,
    pub run: GateRun,
    pub failures: Failures,
}

struct Stage<'a> {
    kernel: Kernel<'a>,
    callers: Vec<Caller<'a>>,
    /// When each caller is due.
    agenda: BinaryHeap<Reverse<(Ms, usize)>>,
}

pub fn play(world: &World, pre_stop: PreStop) -> Played {
    let callers = world.clients.iter().enumerate().map(|(id, client)| Caller::new(client, id));
    let mut stage =
        Stage { kernel: Kernel::new(world), callers: callers.collect(), agenda: BinaryHeap::new() };
    stage.kernel.now = -world.uptime;
    stage.plan_all();
    stage.run_until(0, true);
    let (sigterm, run) = match pre_stop {
        PreStop::Gate => stage.run_gate(world),
        PreStop::Sleep => (world.hook.sleep, GateRun::default()),
    };
    stage.run_until(sigterm, true);
    stage.kernel.closing.clear();

    let (stopped, sigkill) =
        (sigterm + world.server.needs_to_stop, world.grace.max(sigterm + 2 * SECOND));
    stage.hang_up(world.server.is_graceful);
    // What comes next comes after SIGTERM, also if it was overdue.
    stage.kernel.now += 1;
    stage.run_until(stopped.min(sigkill).max(sigterm + 1), false);
    stage.hang_up(false);
    stage.run_until(NEVER, false);

    let failures = Failures::of(stage.kernel.tables(), &hints(world), KUBELET_CGROUP, 0);
    let (exchanges, dials) =
        stage.callers.into_iter().map(|one| (one.exchanges, one.dials)).unzip();
    Played { sigterm, was_killed: stopped > sigkill, exchanges, dials, run, failures }
}

impl Stage<'_> {
    fn run_gate(&mut self, world: &World) -> (Ms, GateRun) {
        let started = self.kernel.uptime(0);
        let mut wait = Wait::new(Call {
            parameters: parameters(world.hook),
            started,
            kubelet_cgroup: KUBELET_CGROUP,
            hints: hints(world),
            was_seen_by_filters: world.filters.see_packets_at(0),
            ..Call::default()
        });
        let facts = HookFacts {
            is_terminating: world.cause == Cause::Deletion,
            has_filters: world.filters != Filters::Missing,
            grace_seconds: (world.grace / SECOND).cast_unsigned(),
            ..HookFacts::default()
        };
        loop {
            let (now, uptime) = (self.kernel.now, self.kernel.uptime(self.kernel.now));
            let Next::LookAgainBy(by) =
                self.kernel.read(|reading| wait.look(reading, &facts, uptime))
            else {
                return (now, wait.record(GateRun::default()).run);
            };
            assert!(by > uptime, "the wait of world {} would spin", world.seed);
            self.kernel.closing = wait.ports_to_close().iter().copied().collect();
            self.run_until(
                millis(by.since(started)).cast_signed().clamp(now + 1, now + TICK),
                true,
            );
        }
    }

    fn run_until(&mut self, end: Ms, is_listening: bool) {
        while let Some(&Reverse((at, id))) = self.agenda.peek().filter(|next| next.0.0 <= end) {
            self.agenda.pop();
            self.kernel.now = self.kernel.now.max(at);
            self.callers[id].step(&mut self.kernel, is_listening);
            self.agenda.extend(self.callers[id].next_step().map(|at| Reverse((at, id))));
        }
        self.kernel.now = end;
    }

    fn hang_up(&mut self, spares_requests: bool) {
        self.callers
            .iter_mut()
            .for_each(|caller| caller.hang_up(&mut self.kernel, spares_requests));
        self.plan_all();
    }

    fn plan_all(&mut self) {
        let due = |(id, caller): (usize, &Caller<'_>)| Some(Reverse((caller.next_step()?, id)));
        self.agenda = self.callers.iter().enumerate().filter_map(due).collect();
    }
}

fn parameters(hook: Hook) -> Parameters {
    let Hook { sleep, quiet, timeout, request_timeout, moves_clients } = hook;
    let keep_alive = if moves_clients { "close" } else { "leave" };
    let query = format!(
        "sleep={sleep}ms&quiet={quiet}ms&timeout={timeout}ms&requestTimeout={request_timeout}ms&keepAlive={keep_alive}"
    );
    let (parameters, warnings) = Parameters::default().with_query(&query);
    assert_eq!(warnings, []);
    parameters
}

fn hints(world: &World) -> PortHints {
    let named = world.ports.iter().filter(|port| port.is_named_for_monitoring);
    PortHints {
        side_ports: named.map(|port| port.number).collect(),
        scraped_port: None,
        has_other_port: world.ports.iter().any(|port| !port.is_named_for_monitoring),
    }
}
