//! Shortens running holds when the runtime is about to stall behind them.
//!
//! A reload of its CNI config waits for the lock that each DEL holds, and every ADD then waits for the
//! reload. A new NRI plugin does the same with another lock.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use drain_api::time::Uptime;
use drain_core::protocol::Release;
use nix::sys::inotify::{AddWatchFlags as Events, InitFlags, Inotify};
use tokio::{
    sync::{Notify, watch},
    time,
};
use tracing::warn;

use super::{
    nri,
    runtime::{CniDir, Runtime},
};
use crate::readable::Readable;

/// With the time to notice and to reset the peers, a hold is over within 5 s.
const HOLD_AFTER_CHANGE: Duration = Duration::from_millis(3750);

/// How soon a directory that is new, or was made anew, is watched.
const REWATCH: Duration = Duration::from_secs(2);

pub struct Guard {
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    pub netns_dir: PathBuf,
    pub is_holding: watch::Receiver<bool>,
    /// The runtime's name and version. Empty while it is not known.
    pub runtime: watch::Receiver<String>,
    /// Notified of every change, for the installer.
    pub changed: Arc<Notify>,
}

impl Guard {
    /// Never returns.
    pub async fn run(self, release: impl Fn(Release)) {
        let end_holds = |reason| release(Release { at: Uptime::now() + HOLD_AFTER_CHANGE, reason });
        let plugins = nri::watch_plugins(self.netns_dir.clone(), self.is_holding.clone(), || {
            if Runtime::named(&self.runtime.borrow()) != Runtime::CriO {
                end_holds("an NRI plugin connected to the runtime".to_owned());
            }
        });
        tokio::join!(plugins, self.watch_directories(&end_holds));
    }

    async fn watch_directories(&self, end_holds: impl Fn(String)) {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let opened = inotify.map_err(io::Error::from).and_then(|fd| Ok((Readable::new(&fd)?, fd)));
        let (readable, inotify) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                warn!(
                    "cannot watch the CNI directories: {error}; raise fs.inotify.max_user_instances"
                );
                return std::future::pending().await;
            }
        };
        let wanted = Events::IN_MODIFY | Events::IN_MOVE | Events::IN_CREATE | Events::IN_DELETE;
        let mut has_warned = false;
        loop {
            // Adding a watch again does no harm.
            let [conf, bin] =
                [&self.conf_dir, &self.bin_dir].map(|dir| inotify.add_watch(dir, wanted));
            if [conf, bin].contains(&Err(nix::Error::ENOSPC)) && !has_warned {
                has_warned = true;
                warn!("cannot watch the CNI directories: raise fs.inotify.max_user_watches");
            }
            let _ = time::timeout(REWATCH, readable.wait()).await;

            let runtime = Runtime::named(&self.runtime.borrow());
            let mut stalled_by = None;
            for event in std::iter::from_fn(|| inotify.read_events().ok()).flatten() {
                let is_bin = bin == Ok(event.wd) && bin != conf;
                let dir = if is_bin { CniDir::Bin } else { CniDir::Conf };
                if runtime.stalls_on(dir, event.mask) {
                    stalled_by = Some(dir);
                }
                self.changed.notify_one();
            }
            if let Some(dir) = stalled_by {
                let name = if dir == CniDir::Bin { "binary" } else { "config" };
                end_holds(format!("the CNI {name} directory changed"));
            }
        }
    }
}
