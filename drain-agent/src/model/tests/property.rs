//! Any inputs, and then "all gone": the model is empty, and each attachment was recorded once.

use std::collections::HashSet;

use drain_core::protocol::Release;
use proptest::prelude::*;

use super::*;

/// What the runtime has done to one attachment. Its messages can come late, twice or never.
#[derive(Default)]
struct Life {
    result: Option<Drain>,
    is_gone: bool,
    hold_started: Option<Uptime>,
}

struct World {
    bench: Bench,
    lives: BTreeMap<(Cookie, &'static str), Life>,
    /// The attachments that the model has had, or has had a result for.
    seen: BTreeSet<(Cookie, String)>,
}

impl World {
    fn step(&mut self, action: u8, cookie: Cookie, ifname: &'static str, choice: u8) {
        let mut record = record(cookie, ifname);
        // One runtime passes no UID.
        if cookie == 2 {
            record.name.uid.clear();
        }
        let (uid, flag, now) = (name(cookie).uid, choice.is_multiple_of(2), self.bench.now);
        let id = cookie * 10 + u64::from(choice % 2) + 2 * u64::from(ifname == "eth0");
        let life = self.lives.entry((cookie, ifname)).or_default();
        let input = match action {
            0 | 1 if !self.bench.model.has_ended(&record) => {
                Input::Added { record, was_held: flag }
            }
            2 => Input::DelBegan { record, bytes_cut: 1 },
            3 if !life.is_gone => {
                let started = life.result.as_ref().map_or(now, |result| result.ended);
                Input::HoldBegan {
                    id: HoldId(id),
                    record,
                    started: *life.hold_started.get_or_insert(started),
                }
            }
            4 => Input::HoldEnded { id: HoldId(id), cookie },
            5 if !life.is_gone || life.result.is_some() => {
                self.seen.insert((cookie, ifname.to_owned()));
                let repeat = self.bench.result(&record, Outcome::Idle);
                let first = Drain { outcome: Outcome::Drained, waited_ms: 1, ..repeat.clone() };
                let is_repeat = life.result.is_some() && flag;
                Input::DelFinished(if is_repeat {
                    repeat
                } else {
                    life.result.get_or_insert(first).clone()
                })
            }
            6 => {
                life.is_gone = true;
                Input::Dropped { key: record.key, at: 0 }
            }
            7 => {
                for ifname in ["eth0", "net1"] {
                    self.lives.entry((cookie, ifname)).or_default().is_gone = true;
                }
                Input::NetnsGone { cookie, at: 0 }
            }
            8 | 9 => Input::PodSeen(
                Pod { is_terminating: flag, is_static: cookie == 3, ..pod(cookie) }.into(),
            ),
            10 if flag => Input::PodDeleted { uid },
            10 => Input::PodsListed { uids: [uid].into() },
            11 => Input::PodDue { uid, reason: flag.then(|| "taint".into()) },
            12 => Input::HookBegan { id: HookId(id), cookie },
            13 => Input::HookEnded {
                id: HookId(id),
                cookie,
                answered: answered(GateOutcome::Drained),
            },
            14 => Input::ReleaseHolds {
                cookie: None,
                release: Release { at: now, reason: "all".into() },
            },
            15 => {
                let shield = Part::Shield { ifname: ifname.into() };
                let part = [Part::Access, Part::Listener, shield][usize::from(choice % 3)].clone();
                Input::Tried { cookie, part, result: if flag { Ok(()) } else { Err("no".into()) } }
            }
            _ => {
                self.bench.now = now + Duration::from_secs(1);
                Input::Tick
            }
        };
        self.bench.apply(input);
        let tracked = self.bench.model.status().into_iter();
        self.seen.extend(tracked.map(|sandbox| (sandbox.netns_cookie, sandbox.key.ifname)));
    }

    fn end_everything(&mut self) {
        for cookie in 1..=3 {
            for id in cookie * 10..cookie * 10 + 4 {
                self.bench.apply(Input::HoldEnded { id: HoldId(id), cookie });
            }
            self.bench.apply(Input::NetnsGone { cookie, at: 0 });
        }
        self.bench.apply(Input::PodsListed { uids: HashSet::new() });
    }

    /// What the effects have set up, and not taken down.
    fn left_behind(&self) -> BTreeSet<String> {
        let mut left = BTreeSet::new();
        for effect in &self.bench.effects {
            match effect {
                Effect::Start(target, part) => left.insert(format!("{} {part:?}", target.cookie)),
                Effect::Stop(cookie, part) => left.remove(&format!("{cookie} {part:?}")),
                Effect::SavePod(key, _) => left.insert(key.file_stem()),
                Effect::RemovePod(key) => left.remove(&key.file_stem()),
                _ => continue,
            };
        }
        left
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases.max(2000), ..drain_core::seeded!() })]

    #[test]
    fn after_any_inputs_and_all_gone_nothing_is_left_and_each_attachment_was_recorded_once(
        steps in prop::collection::vec((0..17u8, 1..=3u64, prop::sample::select(&["eth0", "net1"]), 0..6u8), 0..80),
    ) {
        let mut world = World { bench: Bench::new(), lives: BTreeMap::new(), seen: BTreeSet::new() };
        for (action, cookie, ifname, choice) in steps {
            world.step(action, cookie, ifname, choice);
            for (&cookie, netns) in &world.bench.model.netns {
                let planned = world.bench.model.plan(cookie).unwrap().parts;
                prop_assert!(netns.parts.keys().eq(&planned));
            }
        }
        world.end_everything();

        let model = &world.bench.model;
        prop_assert!(model.netns.is_empty() && model.by_attachment.is_empty() && model.by_pod_name.is_empty());
        prop_assert_eq!(model.pod_uids(), HashSet::new());
        prop_assert_eq!(world.left_behind(), BTreeSet::new());
        let mut recorded: Vec<_> =
            world.bench.recorded().iter().map(|drain| (drain.netns_cookie, drain.key.ifname.clone())).collect();
        recorded.sort();
        prop_assert_eq!(recorded, Vec::from_iter(world.seen));
    }
}
