//! `drain-agent evacuator`.

use std::{net::SocketAddr, sync::Arc};

use super::service::{Stop, Tasks, block_on};
use crate::{
    journal::metrics,
    kube::{
        self,
        evacuator::{Health, Options},
    },
    serve::http::{self, Probes},
};

pub fn run(options: Options, listen: SocketAddr) -> anyhow::Result<()> {
    block_on(async {
        let (mut stop, mut tasks, health) =
            (Stop::listen()?, Tasks::default(), Arc::new(Health::new()));
        tasks.spawn("HTTP", http::serve(http::bind(listen)?, health.clone()));
        tokio::select! {
            result = kube::evacuator::run(kube::client().await?, options, health) => result,
            result = tasks.during(stop.requested()) => result,
        }
    })
}

impl Probes for Health {
    async fn metrics(&self) -> String {
        metrics::encode(&self.registry)
    }

    /// Its one loop runs on the thread that answers this, and gives each pass a time limit.
    async fn liveness(&self) -> Result<(), String> {
        Ok(())
    }

    async fn readiness(&self) -> Result<(), String> {
        if self.is_ready() { Ok(()) } else { Err("still listing nodes and pods".to_owned()) }
    }
}
