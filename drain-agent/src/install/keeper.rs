//! Watches the CNI config directory: it shortens holds when that changes, and repairs our entry.

use std::{collections::VecDeque, io, path::PathBuf, sync::Arc, time::Duration};

use drain_core::time::Uptime;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{self, Instant},
};
use tracing::{info, warn};

use super::Installer;
use crate::{metrics::METRICS, node::Shared, readable::Readable};

/// With the time to reset the peers, a hold is over within 5 s.
const HOLD_AFTER_CHANGE: Duration = Duration::from_secs(4);

/// For what inotify cannot see: a symlink's target, the binary, a directory that is not there yet.
const RECHECK: Duration = Duration::from_secs(30);
const RECHECK_UNTIL_INSTALLED: Duration = Duration::from_secs(2);

/// Lets an owner that writes in place finish.
const SETTLE: Duration = Duration::from_millis(100);

/// Why the entry is not in place, if it is not.
pub type Health = Result<(), String>;

/// From containerd 2.0.1, a change here during a hold blocks every ADD until the hold ends.
pub async fn watch_conf_dir(dir: PathBuf, node: Shared, changed: Arc<Notify>) {
    let opened =
        Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).map_err(io::Error::from);
    let (readable, inotify) =
        match opened.and_then(|inotify| Ok((Readable::new(&inotify)?, inotify))) {
            Ok(opened) => opened,
            Err(error) => {
                return warn!(
                    "cannot watch {}: {error}; raise fs.inotify.max_user_instances",
                    dir.display()
                );
            }
        };
    let events = AddWatchFlags::IN_MODIFY
        | AddWatchFlags::IN_MOVE
        | AddWatchFlags::IN_CREATE
        | AddWatchFlags::IN_DELETE;
    let mut has_warned = false;
    loop {
        // Adding a watch again does no harm, and covers a directory that was made anew.
        if inotify.add_watch(&dir, events) == Err(nix::Error::ENOSPC)
            && !std::mem::replace(&mut has_warned, true)
        {
            warn!("cannot watch {}: raise fs.inotify.max_user_watches", dir.display());
        }
        let _ = time::timeout(RECHECK_UNTIL_INSTALLED, readable.wait()).await;
        if std::iter::from_fn(|| inotify.read_events().ok()).count() > 0 {
            node.lock().end_all_holds(
                Uptime::now() + HOLD_AFTER_CHANGE,
                "the CNI config directory changed",
            );
            changed.notify_one();
        }
    }
}

/// Installs until `stop`'s sender is dropped. It never stops in the middle of a pass.
pub async fn keep_installed(
    installer: Installer,
    changed: Arc<Notify>,
    health: watch::Sender<Health>,
    mut stop: oneshot::Receiver<()>,
) {
    let mut fight = Fight::default();
    loop {
        let pass = installer.clone();
        let Ok(result) = tokio::task::spawn_blocking(move || pass.install()).await else { return };
        let mut pause = SETTLE;
        if let Some(installed) = result.as_ref().ok().filter(|installed| installed.was_written) {
            info!(conflist = ?installed.conflist, "wrote our entry");
            METRICS.config_writes.inc();
            if let Some(truce) = fight.note_write(Instant::now()) {
                warn!(
                    "something keeps taking our entry out of {}, so the next repair waits {truce:?}; with Cilium, set cni.exclusive=false",
                    installed.conflist.display()
                );
                pause = truce;
            }
        }
        let recheck = if result.is_ok() { RECHECK } else { RECHECK_UNTIL_INSTALLED };
        report(&health, result.map(drop));

        let wait = async {
            let truce_ends = Instant::now() + pause;
            loop {
                let _ = time::timeout(recheck, changed.notified()).await;
                time::sleep(SETTLE).await;
                if Instant::now() >= truce_ends {
                    break;
                }
                let check = installer.check_entry().map(drop);
                let is_missing = check.is_err();
                report(&health, check.map_err(|_| anyhow::anyhow!("backing off from a fight over the conflist; with Cilium, set cni.exclusive=false")));
                if is_missing {
                    break time::sleep_until(truce_ends).await;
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
        const LONGEST_TRUCE: Duration = Duration::from_secs(300);

        self.recent_writes.retain(|&at| now - at < LATELY);
        self.recent_writes.push_back(now);
        let rounds = self.recent_writes.len().checked_sub(PEACEFUL_WRITES + 1)?;
        Some(Duration::from_secs(5 << rounds.min(8)).min(LONGEST_TRUCE))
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
