//! Keeps the plugin installed, and backs off from a fight with the conflist's owner.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    sync::{Mutex, Notify, watch},
    task,
    time::{self, Instant},
};
use tracing::{info, warn};

use super::{Installer, Pass, Runtime};
use crate::journal::metrics::Metrics;

/// For what inotify cannot see: a symlink's target, a directory that is not there yet.
const RECHECK: Duration = Duration::from_secs(30);
const RECHECK_UNTIL_INSTALLED: Duration = Duration::from_secs(2);

/// Lets an owner that writes in place finish.
const SETTLE: Duration = Duration::from_millis(100);

/// Why the entry is not in place, if it is not.
type Health = Result<(), String>;

#[derive(Clone)]
pub struct Keeper {
    /// Locked for a whole pass. `None` once the plugin has been uninstalled.
    installer: Arc<Mutex<Option<Installer>>>,
    health: watch::Sender<Health>,
    metrics: Arc<Metrics>,
}

impl Keeper {
    pub fn new(installer: Installer, metrics: Arc<Metrics>) -> Self {
        let health = watch::Sender::new(Err("the plugin is not installed yet".to_owned()));
        Self { installer: Arc::new(Mutex::new(Some(installer))), health, metrics }
    }

    pub fn readiness(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Never returns. `changed` is notified when a CNI directory changes.
    pub async fn run(self, changed: Arc<Notify>, mut runtime: watch::Receiver<String>) {
        let mut fight = Fight::default();
        let mut backoff_ends = Instant::now();
        loop {
            let mut recheck = RECHECK_UNTIL_INSTALLED;
            if let Some(installer) = self.installer.lock().await.as_mut() {
                let now = Runtime::named(&runtime.borrow_and_update());
                if std::mem::replace(&mut installer.runtime, now) != now {
                    backoff_ends = Instant::now();
                }
                // An owner that looks at its list only now and then shows itself by the fight.
                installer.is_list_restored = fight.is_on(Instant::now());
            }
            if Instant::now() < backoff_ends {
                let checked = self.with_installer(Installer::check_entry).await;
                // The last pass has said why the entry does not stay.
                if checked.is_ok() || self.health.borrow().is_ok() {
                    self.report(
                        checked.context("backing off from a fight over the conflist").map(drop),
                    );
                }
            } else {
                let Pass { written, removed, result } =
                    self.with_installer(Installer::install).await;
                if let Some(path) = written.iter().chain(&removed).next() {
                    info!(?written, ?removed, "changed the CNI configs");
                    self.metrics.config_writes.inc();
                    if let Some(backoff) = fight.note_write(Instant::now()) {
                        warn!(
                            "something keeps taking our entry out of {}, so the next repair waits {backoff:?}",
                            path.display()
                        );
                        backoff_ends = Instant::now() + backoff;
                    }
                } else if result.is_ok() {
                    recheck = RECHECK;
                }
                self.report(result.map(drop));
            }
            tokio::select! {
                _ = time::timeout(recheck, changed.notified()) => {}
                Ok(()) = runtime.changed() => {}
            }
            time::sleep(SETTLE).await;
        }
    }

    /// Waits for a pass that is under way, and ends the repairs for good.
    pub async fn uninstall(&self) {
        let Some(installer) = self.installer.lock().await.take() else { return };
        if let Ok(Err(error)) = task::spawn_blocking(move || installer.uninstall().result).await {
            warn!("{error:#}");
        }
    }

    /// After an uninstall this never returns.
    async fn with_installer<T: Send + 'static>(&self, work: fn(&Installer) -> T) -> T {
        let installer = self.installer.clone().lock_owned().await;
        match task::spawn_blocking(move || installer.as_ref().map(work)).await {
            Ok(Some(result)) => result,
            Ok(None) | Err(_) => std::future::pending().await,
        }
    }

    fn report(&self, result: anyhow::Result<()>) {
        let result = result.map_err(|error| format!("the plugin is not installed: {error:#}"));
        self.metrics.installed.set(result.is_ok().into());
        if let Err(problem) = &result
            && *self.health.borrow() != result
        {
            warn!("{}", drain_api::text::Plain(problem));
        }
        self.health.send_modify(|health| *health = result);
    }
}

/// Each write makes the runtime reload, so a fight with the file's owner hurts the whole node.
#[derive(Default)]
struct Fight {
    recent_writes: VecDeque<Instant>,
}

impl Fight {
    const LATELY: Duration = Duration::from_secs(1800);
    const PEACEFUL_WRITES: usize = 4;

    fn is_on(&self, now: Instant) -> bool {
        let lately = self.recent_writes.iter().filter(|&&at| now - at < Self::LATELY);
        lately.count() >= Self::PEACEFUL_WRITES
    }

    /// How long to leave the file alone, once there have been too many writes lately.
    fn note_write(&mut self, now: Instant) -> Option<Duration> {
        const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

        self.recent_writes.retain(|&at| now - at < Self::LATELY);
        self.recent_writes.push_back(now);
        let rounds = self.recent_writes.len().checked_sub(Self::PEACEFUL_WRITES + 1)?;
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
