//! Each netns's entries in the count and watch maps, and what sock_diag has found wrong with them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use drain_api::time::Uptime;
use drain_core::protocol::Fault;
use drain_ebpf::Watch;

use crate::{
    ebpf::Maps,
    journal::metrics::Metrics,
    model::{Cookie, Part, Plan},
};

const PERIOD: Duration = Duration::from_secs(5);

/// No event tells when an unseen flow ends, so a count that includes one goes stale sooner.
const PERIOD_WITH_UNSEEN: Duration = Duration::from_secs(1);

/// A closed socket stays in FIN_WAIT2 for 60 s, and an unseen flow may end between two checks.
const TAIL_LIFETIME: Duration = Duration::from_secs(70);

pub struct Counts {
    pub maps: Maps,
    metrics: Arc<Metrics>,
    counted: HashMap<Cookie, Counted>,
    /// Netns that have ended with flows still in the flow map. Their counts stay until those go.
    retired: HashSet<Cookie>,
}

#[derive(Default)]
struct Counted {
    /// What the map should hold.
    watch: Watch,
    is_written: bool,
    /// Live flows that eBPF does not know.
    unseen: u32,
    reconciled: Option<Uptime>,
    /// When a socket could last have closed without eBPF seeing it.
    last_blind: Option<Uptime>,
}

/// A netns whose count is due for a check.
pub struct Due {
    pub cookie: Cookie,
    pub evicted: u32,
    pub is_first: bool,
}

impl Counts {
    pub fn new(maps: Maps, metrics: Arc<Metrics>) -> Self {
        Self { maps, metrics, counted: HashMap::new(), retired: HashSet::new() }
    }

    /// Says whether the netns is new. What an earlier agent counted is kept.
    pub fn follow(&mut self, cookie: Cookie, plan: &Plan) -> bool {
        let known = self.counted.get(&cookie).map(|counted| counted.watch);
        let watch = Watch {
            evicted: known.unwrap_or_else(|| self.maps.watch(cookie)).evicted,
            held: plan.wakes_holds.into(),
            counts_arrivals: plan.counts_arrivals().into(),
            is_terminating: plan.parts.contains(&Part::Meter).into(),
            shielded: plan.is_shielded.into(),
        };
        if known != Some(watch) {
            self.retired.remove(&cookie);
            let last_blind = (!self.maps.is_registered(cookie)).then(Uptime::now);
            self.counted
                .entry(cookie)
                .or_insert(Counted { last_blind, ..Counted::default() })
                .watch = watch;
            if let Err(error) = self.write(cookie) {
                self.metrics.fault(
                    Fault::Other,
                    format_args!("cannot count a netns: {error}; trying again"),
                );
            }
        }
        known.is_none()
    }

    /// The netns was registered by its ADD, before it had any connection.
    pub fn note_seen_from_start(&mut self, cookie: Cookie) {
        self.counted.entry(cookie).and_modify(|counted| counted.last_blind = None);
    }

    pub fn knows_tails(&self, cookie: Cookie) -> bool {
        let has_seen_all =
            |counted: &Counted| counted.last_blind.is_none_or(|at| at.elapsed() > TAIL_LIFETIME);
        self.counted.get(&cookie).is_some_and(has_seen_all)
    }

    /// Whether the netns is known never to have had a connection.
    pub fn is_unused(&self, cookie: Cookie) -> bool {
        self.knows_tails(cookie) && self.maps.counts(cookie).opened == 0
    }

    pub fn retry_writes(&mut self) {
        let unwritten = self.counted.iter().filter(|(_, counted)| !counted.is_written);
        for cookie in Vec::from_iter(unwritten.map(|(&cookie, _)| cookie)) {
            let _ = self.write(cookie);
        }
    }

    pub fn retire(&mut self, cookie: Cookie) {
        self.counted.remove(&cookie);
        let evicted = self.maps.watch(cookie).evicted;
        if self.maps.counts(cookie).live > i64::from(evicted) {
            self.retired.insert(cookie);
            let _ = self.maps.set_watch(cookie, Watch { evicted, ..Watch::default() });
        } else {
            self.retired.remove(&cookie);
            self.maps.unregister(cookie);
        }
    }

    /// For the sandboxes that went while no agent ran.
    pub fn retire_leftovers(&mut self) {
        for cookie in self.maps.registered() {
            if !self.counted.contains_key(&cookie) {
                self.retire(cookie);
            }
        }
    }

    pub fn retired(&self) -> HashSet<Cookie> {
        self.retired.clone()
    }

    /// Whether an earlier agent left the netns in mid-hold.
    pub fn was_held(&self, cookie: Cookie) -> bool {
        !self.counted.contains_key(&cookie) && self.maps.watch(cookie).held != 0
    }

    pub fn live(&self, cookie: Cookie) -> u64 {
        (self.maps.counts(cookie).live + self.correction(cookie)).try_into().unwrap_or(0)
    }

    pub fn correction(&self, cookie: Cookie) -> i64 {
        let of = |counted: &Counted| i64::from(counted.unseen) - i64::from(counted.watch.evicted);
        self.counted.get(&cookie).map_or(0, of)
    }

    /// The netns that is longest overdue.
    pub fn next_due(&self) -> Option<Due> {
        let due = |counted: &Counted| {
            let period = if counted.unseen > 0 { PERIOD_WITH_UNSEEN } else { PERIOD };
            counted.reconciled.map(|at| at + period)
        };
        let (&cookie, counted) = self.counted.iter().min_by_key(|(_, counted)| due(counted))?;
        let (evicted, is_first) = (counted.watch.evicted, counted.reconciled.is_none());
        (due(counted) <= Some(Uptime::now())).then_some(Due { cookie, evicted, is_first })
    }

    /// `unseen` is `None` if the netns could not be read.
    pub fn note_reconciled(&mut self, cookie: Cookie, unseen: Option<u32>) {
        let Some(counted) = self.counted.get_mut(&cookie) else { return };
        let unseen = unseen.unwrap_or(counted.unseen);
        self.metrics.count_corrections.inc_by(counted.unseen.abs_diff(unseen).into());
        if unseen > 0 {
            counted.last_blind = Some(Uptime::now());
        }
        (counted.unseen, counted.reconciled) = (unseen, Some(Uptime::now()));
    }

    /// The janitor has taken this many of the netns's entries out of the flow map.
    pub fn note_evicted(&mut self, cookie: Cookie, flows: u32) {
        if let Some(counted) = self.counted.get_mut(&cookie) {
            if flows > 0 {
                self.metrics.count_corrections.inc_by(flows.into());
                counted.watch.evicted = counted.watch.evicted.saturating_add(flows);
                let _ = self.write(cookie);
            }
        } else if self.retired.contains(&cookie) {
            let evicted = self.maps.watch(cookie).evicted.saturating_add(flows);
            let _ = self.maps.set_watch(cookie, Watch { evicted, ..Watch::default() });
            self.retire(cookie);
        }
    }

    fn write(&mut self, cookie: Cookie) -> Result<(), aya::maps::MapError> {
        let Some(counted) = self.counted.get_mut(&cookie) else { return Ok(()) };
        counted.is_written = false;
        self.maps.register(cookie)?;
        // Most netns never need an entry.
        if self.maps.watch(cookie) != counted.watch {
            self.maps.set_watch(cookie, counted.watch)?;
        }
        counted.is_written = true;
        Ok(())
    }
}
