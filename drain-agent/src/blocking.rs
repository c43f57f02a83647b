//! Shares the runtime's few blocking threads, so that a DEL's request always finds one.

use std::{io, sync::Arc};

use tokio::{sync::Semaphore, task};

/// Two for running hooks, one for the installer, one for `drain-agent flows` and one for DELs.
pub const THREADS: usize = 5;

/// Some of those threads. Work that finds them busy waits here, and not in front of everyone else's.
pub struct Share(Arc<Semaphore>);

impl Share {
    pub fn for_hooks() -> Self {
        Self(Arc::new(Semaphore::new(2)))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let permit = self.0.clone().acquire_owned().await;
        // The thread stays busy even if the caller gives up.
        let with_permit = move || (work(), permit).0;
        Ok(task::spawn_blocking(with_permit).await?)
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::RwLock, time::Duration};

    use futures_util::{FutureExt, future::join_all};

    use super::*;

    #[test]
    fn hooks_whose_looks_never_end_leave_a_thread_for_a_del() {
        static STUCK: RwLock<()> = RwLock::new(());

        let _stuck = STUCK.write().unwrap();
        let look = || drop(STUCK.read());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .max_blocking_threads(THREADS)
            .build()
            .unwrap();
        runtime.block_on(async {
            let del = |seconds| {
                tokio::time::timeout(Duration::from_secs(seconds), task::spawn_blocking(|| ()))
            };
            let share = Share::for_hooks();
            assert!(join_all((0..20).map(|_| share.run(look))).now_or_never().is_none());
            assert!(del(60).await.is_ok());
            // The control: the same looks, straight on the pool.
            (0..20).for_each(|_| drop(task::spawn_blocking(look)));
            assert!(del(1).await.is_err());
        });
        runtime.shutdown_background();
    }
}
