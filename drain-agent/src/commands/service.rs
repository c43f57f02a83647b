//! What the two long-running commands share: the log, the runtime and the signals.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::cli::{Log, LogFormat};

pub fn start_logging(options: &Log) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match options.log_format {
        LogFormat::Text => lines.with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    // `drain` is the eBPF object. The client's own errors come to us as results.
    let levels = Targets::new()
        .with_default(options.log_level.min(LevelFilter::WARN))
        .with_target("drain", options.log_level)
        .with_target("kube", LevelFilter::OFF);
    tracing_subscriber::registry().with(lines).with(levels).init();
    // With one task dead the agent would be half alive. Restarted, it loses nothing.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::exit(101);
    }));
}

pub fn block_on(service: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let result = runtime.block_on(service);
    runtime.shutdown_background();
    result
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
