//! Plays seeded worlds twice, with the gate and with what the pod had before, and judges by what
//! the clients and the containers saw. Their bytes go through the real `drain-wire`, on a virtual clock.
//!
//! `CNI_DRAIN_WORLDS=1000000` plays more worlds, and `CNI_DRAIN_SEED=7` plays one and prints it.

mod client;
mod examples;
mod frames;
mod generate;
mod history;
mod judge;
mod kernel;
mod limits;
mod manifest;
mod play;
mod service;
mod timeline;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    num::NonZero,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use crate::{
    client::Failure,
    judge::{Finding, Rule},
    limits::Limit,
    manifest::Stored,
    play::play,
    world::World,
};

const WORLDS: u64 = 20_000;

/// The simplest of this many is simple enough to read.
const ENOUGH_FAILURES: usize = 20;

fn number(variable: &str) -> Option<u64> {
    Some(env::var(variable).ok()?.trim().parse().expect(variable))
}

fn findings(world: &World) -> Vec<(Finding, Option<usize>)> {
    let gated = Stored::with_gate(world);
    if gated.gates.iter().all(Option::is_none)
        && gated.mover.is_none()
        && gated.grace == world.grace
    {
        return vec![(Finding::LeftAlone, None)];
    }
    judge::judge(world, &play(world, &gated), &play(world, &Stored::control(world)))
}

/// The seeds of the worlds in which each thing was found.
fn survey(worlds: u64) -> BTreeMap<Finding, Vec<u64>> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let broken = &AtomicUsize::new(0);
    let share = |first: usize| {
        let seeds = (first as u64..worlds).step_by(threads);
        let of_seed = |seed| {
            let found = findings(&World::generate(seed));
            broken.fetch_add(broken_rules(found.iter().map(|one| one.0)).len(), Relaxed);
            found.into_iter().map(move |(one, _)| (one, seed))
        };
        Vec::from_iter(
            seeds.take_while(|_| broken.load(Relaxed) < ENOUGH_FAILURES).flat_map(of_seed),
        )
    };
    let mut all = thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        Vec::from_iter(running.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    all.sort();
    all.dedup();
    let mut seeds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    all.into_iter().for_each(|(finding, seed)| seeds.entry(finding).or_default().push(seed));
    seeds
}

fn broken_rules(findings: impl Iterator<Item = Finding>) -> Vec<Rule> {
    findings.filter_map(Finding::broken_rule).collect()
}

#[test]
fn no_world_is_worse_off_under_enabled_and_others_only_by_a_limit_that_the_manual_lists() {
    if let Some(seed) = number("CNI_DRAIN_SEED") {
        let world = World::generate(seed);
        let found = findings(&world);
        println!("{}", timeline::of(&world, &found));
        return assert_eq!(broken_rules(found.into_iter().map(|(finding, _)| finding)), []);
    }
    let worlds = number("CNI_DRAIN_WORLDS").unwrap_or(WORLDS);
    let found = survey(worlds);
    for (finding, seeds) in &found {
        println!("{finding:?}: {} of {worlds} worlds", seeds.len());
    }
    let broken = found.iter().filter(|(finding, _)| finding.broken_rule().is_some());
    let simplest = |seeds: &Vec<u64>| {
        seeds.iter().copied().min_by_key(|&seed| World::generate(seed).clients.len())
    };
    for seed in BTreeSet::from_iter(broken.filter_map(|(_, seeds)| simplest(seeds))) {
        let world = World::generate(seed);
        println!("\n{}", timeline::of(&world, &findings(&world)));
    }
    assert_eq!(broken_rules(found.keys().copied()), []);

    let with = |is_meant: fn(&Finding) -> bool| {
        BTreeSet::from_iter(
            found.iter().filter(|(one, _)| is_meant(one)).flat_map(|(_, seeds)| seeds),
        )
    };
    let worse = with(|one| matches!(one, Finding::Excused(_)));
    let saved = &with(|one| *one == Finding::SavedWhatTheControlLost) - &worse;
    let sooner = &(&with(|one| *one == Finding::EndedEarly) - &worse) - &saved;
    let has_defaults = |world: World| {
        ["", examples::SLEEP_15].contains(&world.query) && !world.hook.is_until_quiet
    };
    let by_default = worse.iter().filter(|&&&seed| has_defaults(World::generate(seed))).count();
    let [worse, saved, sooner] = [worse, saved, sooner].map(|seeds| seeds.len());
    let better = saved + sooner;
    println!(
        "Of {worlds} worlds, {better} are better off: {saved} save a request, and {sooner} more end sooner. {worse} are worse off: they lose a request, {by_default} of them with default parameters."
    );

    // A gate that only slept, or worlds in which nothing is at stake, would pass too.
    let share = |finding| found.get(&finding).map_or(0, Vec::len) as u64 * 100 / worlds;
    assert!(share(Finding::EndedEarly) >= 7 && share(Finding::SavedWhatTheControlLost) >= 5);
    assert!(found.contains_key(&Finding::ShortenedALabelledSleep));
    let enabled = |finding| {
        found[&finding].iter().filter(|&&seed| World::generate(seed).is_enabled()).count()
    };
    println!(
        "Under `enabled`, {} save a request, and {} lose one only by the instant of SIGTERM.",
        enabled(Finding::SavedWhatTheControlLost),
        enabled(Finding::CutAtAnotherInstant)
    );
    for (limit, _) in Limit::ALL {
        assert!(found.contains_key(&Finding::Excused(limit)), "no world needs {limit:?}");
    }
}

/// The control: a gate that takes every client to have somewhere to go.
#[test]
fn a_gate_that_knows_no_service_is_found_to_lose_names_look_ups_and_sessions() {
    let mut lost = BTreeSet::new();
    for world in (0..WORLDS).map(World::generate).filter(|world| world.service.is_some()) {
        let blind = play(&world, &Stored { reads_services: false, ..Stored::with_gate(&world) });
        let findings = judge::judge(&world, &blind, &play(&world, &Stored::control(&world)));
        for (_, id) in findings.iter().filter(|one| one.0 == Finding::Broke(Rule::LosesNothing)) {
            lost.extend(blind.exchanges[id.unwrap()].iter().find_map(|exchange| exchange.failure));
        }
        if [Failure::NoAddress, Failure::StaleAddress, Failure::WrongPod]
            .iter()
            .all(|one| lost.contains(one))
        {
            return;
        }
    }
    panic!("it lost only {lost:?}");
}

#[test]
fn the_manual_lists_each_limit() {
    let manual = include_str!("../../../docs/limits.md");
    for (_, words) in Limit::ALL {
        assert!(manual.contains(words), "{words}");
    }
}
