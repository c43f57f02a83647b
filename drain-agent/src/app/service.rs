//! What the two long-running commands share: the log, the runtime, its tasks and the signals.

use std::{fmt::Debug, io};

use anyhow::anyhow;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::JoinSet,
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

pub fn start_logging(is_json: bool, level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = if is_json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.with_target(false).boxed()
    };
    // `drain` is the eBPF object. The client's own errors come to us as results.
    let levels = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("drain", level)
        .with_target("kube", LevelFilter::OFF);
    tracing_subscriber::registry().with(lines).with(levels).init();
    // A panic on any thread ends the process. Restarted, the agent loses nothing.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::exit(101);
    }));
}

pub fn block_on<T>(service: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(crate::blocking::THREADS)
        .build()?;
    let result = runtime.block_on(service);
    runtime.shutdown_background();
    result
}

/// Tasks that must run for as long as the process does. With one gone it would be half alive.
#[derive(Default)]
pub struct Tasks(JoinSet<anyhow::Error>);

impl Tasks {
    pub fn spawn<T: Debug>(
        &mut self,
        name: &'static str,
        task: impl Future<Output = T> + Send + 'static,
    ) {
        self.0.spawn(async move {
            let result = task.await;
            anyhow!("the task of {name} has ended: {result:?}")
        });
    }

    /// Runs `work`, unless a task ends first.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            result = work => Ok(result),
            Some(ended) = self.0.join_next() => Err(ended?),
        }
    }
}

pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_ends_is_fatal() {
        let mut tasks = Tasks::default();
        tasks.spawn("the socket", std::future::pending::<()>());
        assert_eq!(tasks.during(async { 7 }).await.unwrap(), 7);
        tasks.spawn("the watch", async {});
        let ended = tasks.during(std::future::pending::<()>()).await.unwrap_err();
        assert!(ended.to_string().contains("the watch"));
    }
}
