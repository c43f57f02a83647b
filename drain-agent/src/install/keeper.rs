//! Keeps the plugin installed, and backs off from a fight with the conflist's owner.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, oneshot, watch},
    time::{self, Instant},
};
use tracing::{info, warn};

use super::{Installer, Pass};
use crate::metrics::METRICS;

/// For what inotify cannot see: a symlink's target, a directory that is not there yet.
const RECHECK: Duration = Duration::from_secs(30);
const RECHECK_UNTIL_INSTALLED: Duration = Duration::from_secs(2);

/// Lets an owner that writes in place finish.
const SETTLE: Duration = Duration::from_millis(100);

/// Why the entry is not in place, if it is not.
pub type Health = Result<(), String>;

/// Installs until `stop`'s sender is dropped. It never stops in the middle of a pass.
pub async fn keep_installed(
    installer: Installer,
    changed: Arc<Notify>,
    health: watch::Sender<Health>,
    mut stop: oneshot::Receiver<()>,
) {
    let mut fight = Fight::default();
    loop {
        let own = installer.clone();
        let Ok(Pass { written, removed, result }) =
            tokio::task::spawn_blocking(move || own.install()).await
        else {
            return;
        };
        let mut pause = SETTLE;
        if let Some(path) = written.iter().chain(&removed).next() {
            info!(?written, ?removed, "changed the CNI configs");
            METRICS.config_writes.inc();
            if let Some(backoff) = fight.note_write(Instant::now()) {
                warn!(
                    "something keeps taking our entry out of {}, so the next repair waits {backoff:?}; with Cilium, set cni.exclusive=false",
                    path.display()
                );
                pause = backoff;
            }
        }
        let recheck = if result.is_ok() { RECHECK } else { RECHECK_UNTIL_INSTALLED };
        report(&health, result.map(drop));

        let wait = async {
            let pause_ends = Instant::now() + pause;
            loop {
                let _ = time::timeout(recheck, changed.notified()).await;
                time::sleep(SETTLE).await;
                if Instant::now() >= pause_ends {
                    break;
                }
                if let Err(problem) = installer.check_entry() {
                    let advice = "backing off from a fight over the conflist; with Cilium, set cni.exclusive=false";
                    report(&health, Err(problem.context(advice)));
                    break time::sleep_until(pause_ends).await;
                }
            }
        };
        tokio::select! {
            () = wait => {}
            _ = &mut stop => return,
        }
    }
}

fn report(health: &watch::Sender<Health>, result: anyhow::Result<()>) {
    let result = result.map_err(|error| format!("the plugin is not installed: {error:#}"));
    METRICS.installed.set(result.is_ok().into());
    if let Err(problem) = &result
        && *health.borrow() != result
    {
        warn!("{}", drain_core::text::Plain(problem));
    }
    health.send_modify(|health| *health = result);
}

/// Each write makes the runtime reload, so a fight with the file's owner hurts the whole node.
#[derive(Default)]
struct Fight {
    recent_writes: VecDeque<Instant>,
}

impl Fight {
    /// How long to leave the file alone, once there have been too many writes lately.
    fn note_write(&mut self, now: Instant) -> Option<Duration> {
        const LATELY: Duration = Duration::from_secs(1800);
        const PEACEFUL_WRITES: usize = 4;
        const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

        self.recent_writes.retain(|&at| now - at < LATELY);
        self.recent_writes.push_back(now);
        let rounds = self.recent_writes.len().checked_sub(PEACEFUL_WRITES + 1)?;
        Some(Duration::from_secs(5 << rounds.min(8)).min(LONGEST_BACKOFF))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fight_slows_to_one_write_in_five_minutes_and_is_forgotten() {
        let (mut fight, mut now) = (Fight::default(), Instant::now());
        let mut pauses = Vec::new();
        for _ in 0..12 {
            let pause = fight.note_write(now).unwrap_or_default();
            pauses.push(pause.as_secs());
            now += pause;
        }
        assert_eq!(pauses, [0, 0, 0, 0, 5, 10, 20, 40, 80, 160, 300, 300]);
        assert_eq!(fight.note_write(now + Duration::from_secs(3600)), None);
    }
}
