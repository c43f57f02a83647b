//! The model with no kernel: inputs in, plans and effects out.

mod faults;
mod hooks;
mod property;

use std::time::Duration;

use drain_api::{
    drain::Drain,
    gate::GateOutcome,
    record::{PodName, Sandbox},
    status::SandboxStatus,
};
use drain_gate::Answered;
use drain_pod::hooks::GateHook;

use super::*;

struct Bench {
    model: Model,
    now: Uptime,
    /// Every effect so far.
    effects: Vec<Effect>,
}

impl Bench {
    fn new() -> Self {
        let now = Uptime::default() + Duration::from_secs(100);
        Self {
            model: Model::new(Setup { has_shield: true, has_filters: true, ..Setup::default() }),
            now,
            effects: Vec::new(),
        }
    }

    /// With pod 1 running, which has a hook.
    fn with_pod() -> Self {
        let mut bench = Self::new();
        bench.apply(Input::PodSeen(pod(1).into()));
        bench.apply(Input::Added { record: record(1, "eth0"), was_held: false });
        bench
    }

    /// Gives the effects of this input alone.
    fn apply(&mut self, input: Input) -> Vec<Effect> {
        self.now = self.now + Duration::from_millis(1);
        let effects = self.model.apply(input, self.now).effects;
        self.effects.extend(effects.clone());
        effects
    }

    fn tried(&mut self, part: Part, result: Result<(), &str>) -> Vec<Effect> {
        self.apply(Input::Tried { cookie: 1, part, result: result.map_err(str::to_owned) })
    }

    fn plan(&self) -> Plan {
        self.model.plan(1).unwrap()
    }

    fn status(&self) -> SandboxStatus {
        self.model.status().remove(0)
    }

    fn result(&self, record: &Sandbox, outcome: Outcome) -> Drain {
        Drain::at(record, outcome, self.now, 0)
    }

    fn recorded(&self) -> Vec<&Drain> {
        let drains = self.effects.iter().filter_map(|effect| match effect {
            Effect::Drained(drain) | Effect::Reaped(drain) => Some(drain),
            _ => None,
        });
        drains.collect()
    }
}

fn name(number: u64) -> PodName {
    PodName { namespace: "shop".into(), pod: format!("web-{number}"), uid: format!("uid-{number}") }
}

fn pod(number: u64) -> Pod {
    let hooks = vec![GateHook { query: String::new(), user_agent: None }];
    let addresses = vec![[10, 0, 0, number as u8].into()];
    Pod { name: name(number), hooks, addresses, ..Pod::default() }
}

/// In the netns whose cookie is `number`.
fn record(number: u64, ifname: &str) -> Sandbox {
    let key = Key { id: format!("id-{number}"), ifname: ifname.into() };
    Sandbox { key, name: name(number), netns_cookie: number, ..Sandbox::default() }
}

fn answered(outcome: GateOutcome) -> Option<Box<Answered>> {
    let mut answered = Answered::default();
    answered.run.outcome = outcome;
    Some(Box::new(answered))
}

fn shield() -> Part {
    Part::Shield { ifname: "eth0".into() }
}
