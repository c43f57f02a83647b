//! The evacuator's metrics and readiness.

use std::sync::atomic::{AtomicBool, Ordering};

use prometheus_client::{metrics::counter::Counter, registry::Registry};

use crate::journal::metrics::{self, Labelled};

pub struct Health {
    pub registry: Registry,
    evacuations: Labelled<Counter, 1>,
    has_listed: AtomicBool,
}

impl Health {
    pub fn new() -> Self {
        let mut registry = metrics::new_registry();
        let evacuations = metrics::register(
            &mut registry,
            "evacuations",
            "Force deletes of pods on tainted nodes, by result",
        );
        let health = Self { registry, evacuations, has_listed: AtomicBool::new(false) };
        ["deleted", "dry-run", "failed"].into_iter().for_each(|result| health.count(result, 0));
        health
    }

    pub(super) fn set_ready(&self) {
        self.has_listed.store(true, Ordering::Relaxed);
    }

    pub(super) fn count(&self, result: &str, times: u64) {
        self.evacuations.get_or_create(&[("result", result.to_owned())]).inc_by(times);
    }

    pub fn is_ready(&self) -> bool {
        self.has_listed.load(Ordering::Relaxed)
    }
}
