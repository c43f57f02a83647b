//! Tells the eBPF programs how much kernel memory new connections may take.

use std::{convert::Infallible, sync::Arc, time::Duration};

use drain_core::protocol::Fault;
use drain_ebpf::Allowance;
use tokio::time::{self, Instant};

use crate::{ebpf::Maps, journal::metrics::Metrics, memory::Memory};

const PERIOD: Duration = Duration::from_secs(1);
const BETWEEN_FAULTS: Duration = Duration::from_secs(60);

pub async fn renew(memory: Memory, mut maps: Maps, metrics: Arc<Metrics>) -> Infallible {
    let mut next_fault = Instant::now();
    loop {
        let (usage, was_spent) = (memory.usage(), maps.allowance().bytes <= 0);
        // After a failure the last allowance stands until the next try.
        let _ = maps.set_allowance(usage.map_or(Allowance::UNLIMITED, |usage| usage.allowance()));
        if let Some(usage) = usage.filter(|_| was_spent && Instant::now() >= next_fault) {
            next_fault = Instant::now() + BETWEEN_FAULTS;
            let problem = format_args!(
                "the agent is near its memory limit of {} MiB, so new connections are not followed, \
                 and a gate is a sleep for them: raise resources.limits.memory",
                usage.limit >> 20
            );
            metrics.fault(Fault::Memory, problem);
        }
        time::sleep(PERIOD).await;
    }
}
