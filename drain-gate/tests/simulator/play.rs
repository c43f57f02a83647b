//! Plays one world from its first request to its last, with kubelet and the agent in it.

use std::{cmp::Reverse, collections::BinaryHeap};

use drain_api::{gate::GateRun, time::millis};
use drain_gate::{Failures, HookCall, HookFacts, Moves, Next, Scope, Shifter, Wait};
use drain_pod::{parameters::Parameters, ports::PortHints};

use crate::{
    client::{Caller, Exchange},
    kernel::{KUBELET_CGROUP, Kernel},
    manifest::Stored,
    world::{Cause, Filters, Ms, NEVER, SECOND, World},
};

/// The agent looks at least this often.
pub const TICK: Ms = 250;

/// All has ended by then.
const DAY: Ms = 86_400 * SECOND;

/// How one container ended.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub sigterm: Ms,
    pub sigkill: Ms,
    pub was_killed: bool,
}

/// What happened.
pub struct Played {
    /// The server's.
    pub sigterm: Ms,
    /// A restart stops only the first container.
    pub stops: Vec<Stop>,
    /// For each client: its requests that came to this pod, and when it dialled.
    pub exchanges: Vec<Vec<Exchange>>,
    pub dials: Vec<Vec<Ms>>,
    pub run: GateRun,
    pub has_changed_http1: bool,
    pub has_inserted: bool,
    pub failures: Failures,
}

struct Stage<'a> {
    kernel: Kernel<'a>,
    callers: Vec<Caller<'a>>,
    /// When each caller is due.
    agenda: BinaryHeap<Reverse<(Ms, usize)>>,
}

pub fn play(world: &World, pod: &Stored) -> Played {
    let callers = world.clients.iter().map(|client| Caller::new(world, client));
    let mut stage =
        Stage { kernel: Kernel::new(world), callers: callers.collect(), agenda: BinaryHeap::new() };
    stage.kernel.now = -world.uptime;
    stage.plan_all();
    stage.run_until(0, true);
    let (answers, run) = stage.run_gates(world, pod);

    // kubelet stops waiting for a hook at the end of the grace period, and then allows 2 s.
    let grace = world.own_grace.unwrap_or(pod.grace);
    let stops =
        Vec::from_iter(answers.into_iter().zip(&world.containers).map(|(answer, container)| {
            let sigterm = answer.or(pod.sigterm).unwrap_or(container.hook.duration()).min(grace);
            let allowed = (grace - sigterm / SECOND * SECOND).max(2 * SECOND);
            Stop {
                sigterm,
                sigkill: sigterm + allowed,
                was_killed: container.needs_to_stop > allowed,
            }
        }));
    let Stop { sigterm, sigkill, .. } = stops[0];
    stage.run_until(sigterm, true);
    stage.kernel.moves = Moves::default();
    stage.hang_up(world.server.is_graceful);
    // What comes next comes after SIGTERM, also if it was overdue.
    stage.kernel.now += 1;
    stage.run_until(
        (sigterm + world.containers[0].needs_to_stop).clamp(sigterm + 1, sigkill),
        false,
    );
    stage.hang_up(false);
    stage.run_until(DAY, false);

    let scope = Scope { hints: hints(world), kubelet_cgroup: KUBELET_CGROUP, ..Scope::default() };
    let failures = Failures::of(
        stage.kernel.tables(),
        &stage.kernel.endings,
        &scope,
        stage.kernel.uptime(sigkill),
    );
    let has_changed_http1 = stage.callers.iter().any(|caller| caller.was_told_to_close);
    let has_inserted = stage.kernel.goaways.get() > 0 || stage.kernel.has_inserted_header;
    let (exchanges, dials) =
        stage.callers.into_iter().map(|one| (one.exchanges, one.dials)).unzip();
    Played { sigterm, stops, exchanges, dials, run, has_changed_http1, has_inserted, failures }
}

impl Stage<'_> {
    /// For each container that stops, when its gate answered. Also the record of the first that did.
    fn run_gates(&mut self, world: &World, pod: &Stored) -> (Vec<Option<Ms>>, GateRun) {
        let (started, is_terminating) = (self.kernel.uptime(0), world.cause == Cause::Deletion);
        let gates = &pod.gates[..if world.cause == Cause::Restart { 1 } else { pod.gates.len() }];
        let seconds = |grace: Ms| (grace / SECOND).cast_unsigned();
        let mut facts = HookFacts {
            is_terminating,
            has_filters: world.filters != Filters::Missing,
            grace_seconds: seconds(world.own_grace.filter(|_| is_terminating).unwrap_or(pod.grace)),
            probe_grace_seconds: world.own_grace.filter(|_| !is_terminating).map(seconds),
            ..HookFacts::default()
        };
        let call = HookCall {
            started,
            kubelet_cgroup: KUBELET_CGROUP,
            hints: hints(world),
            was_seen_by_filters: world.filters.see_packets_at(0),
            ..HookCall::default()
        };
        // Each with the time of its next look.
        let mut waits = Vec::from_iter(gates.iter().enumerate().filter_map(|(index, gate)| {
            Some((0, index, Wait::new(HookCall { parameters: gate.clone()?, ..call.clone() })))
        }));
        // It stands where the server's gate would, and nothing waits for its answer.
        let mover = pod.mover.clone().filter(|_| is_terminating);
        waits.extend(
            mover.map(|parameters| (0, 0, Wait::new(HookCall { parameters, ..call.clone() }))),
        );
        let own_hook_ends =
            pod.mover.as_ref().map_or(NEVER, |_| world.containers[0].hook.duration());
        let (mut answers, mut first) = (vec![None; gates.len()], None);
        let grace = world.own_grace.unwrap_or(pod.grace);
        // When each hook asked for its destination, and when the first asked for the shifter.
        let (mut asked, mut shifter_asked) = (vec![None; gates.len()], None);
        while let Some(next) = (0..waits.len()).min_by_key(|&place| waits[place].0) {
            let (now, index, mut wait) = waits.swap_remove(next);
            if now >= own_hook_ends {
                break;
            }
            // The server's clients are played on only for as long as it runs.
            if answers[0].is_none() {
                self.run_until(now.min(grace), true);
            }
            // The agent does not begin such a wait.
            if !is_terminating
                && gates[index].as_ref().is_some_and(Parameters::is_for_deletions_only)
            {
                answers[index] = Some(0);
                continue;
            }
            if pod.reads_services {
                wait.set_destination(world.destination(asked[index], now));
            }
            if shifter_asked.is_some_and(|at| now > at + world.shifter_latency) {
                wait.set_shifter(Shifter::Attached);
            }
            let uptime = self.kernel.uptime(now);
            match self.kernel.read(|reading| wait.look(reading, &facts, uptime)) {
                Next::Answer if pod.mover.is_some() => {}
                Next::LookAgainBy(_) if now >= grace => answers[index] = Some(now),
                Next::LookAgainBy(by) => {
                    assert!(by > uptime, "the wait of world {} would spin", world.seed);
                    if answers[0].is_none() {
                        self.move_clients(wait.moves());
                    }
                    // The hooks of a pod do not look at the same moments.
                    let tick = TICK - 7 * index as Ms;
                    let due = millis(by.since(started)).cast_signed().clamp(now + 1, now + tick);
                    asked[index] = asked[index].or(wait.moves().wants_destination.then_some(now));
                    shifter_asked = shifter_asked.or(wait.moves().wants_shifter.then_some(now));
                    // Each answer wakes the hook.
                    let answered = [
                        asked[index].map(|at| at + world.api_latency),
                        shifter_asked.map(|at| at + world.shifter_latency + 1),
                    ];
                    let due =
                        answered.into_iter().flatten().filter(|&at| at > now).fold(due, Ms::min);
                    waits.push((due.min(grace), index, wait));
                }
                Next::Answer => {
                    let answered = wait.record(GateRun::default());
                    if answered.ends_twins(is_terminating) {
                        facts.has_twin_ended = true;
                        waits.iter_mut().for_each(|(due, ..)| *due = now);
                    }
                    answers[index] = Some(now);
                    first.get_or_insert(answered.run);
                }
            }
        }
        (answers, first.unwrap_or_default())
    }

    fn run_until(&mut self, end: Ms, is_listening: bool) {
        while let Some(&Reverse((at, id))) = self.agenda.peek().filter(|next| next.0.0 <= end) {
            self.agenda.pop();
            self.kernel.advance_to(self.kernel.now.max(at));
            self.callers[id].step(&mut self.kernel, is_listening);
            self.agenda.extend(self.callers[id].next_step().map(|at| Reverse((at, id))));
        }
        self.kernel.advance_to(end);
    }

    fn move_clients(&mut self, moves: &Moves) {
        self.kernel.moves = moves.clone();
        self.kernel.poke();
        if self.kernel.goaways.get() > 0 {
            self.callers.iter_mut().for_each(|caller| caller.heed_goaway(&mut self.kernel, true));
            self.plan_all();
        }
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

fn hints(world: &World) -> PortHints {
    let named = world.ports.iter().filter(|port| port.is_named_for_monitoring);
    PortHints {
        is_ambient: false,
        has_cloud_balancer: world.has_cloud_balancer,
        side_ports: named.map(|port| port.number).collect(),
        scraped_port: None,
        has_other_port: world.ports.iter().any(|port| !port.is_named_for_monitoring),
    }
}
