//! `drain-agent run` and `drain-agent evacuator`: start the parts, wait for SIGTERM, wind down.

use std::{io, os::fd::AsFd, sync::Arc, time::Duration};

use aya::maps::{MapData, RingBuf};
use drain_core::hook::Parameters;
use drain_ebpf::Event;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tracing::{info, warn};

use super::service::{Stop, block_on, start_logging};
use crate::{
    cli::{Evacuator, Run},
    ebpf::{self, Loaded, Pins},
    gate, host,
    http::{self, Probes},
    install::{guard::Guard, keeper},
    kube,
    metrics::METRICS,
    node::{Parts, Shared, janitor},
    readable::Readable,
    socket,
    views::Info,
};

const MAX_ERRANDS: usize = 1024;

struct AgentProbes {
    node: Shared,
    installation: Option<watch::Receiver<keeper::Health>>,
}

pub fn agent(options: Run) -> anyhow::Result<()> {
    start_logging(&options.log);
    host::capabilities()?;
    let _run_dir_lock = socket::lock(&options.cni.run_dir.get())?;
    let cgroup = host::cgroup(options.kernel.cgroup.as_deref())?;
    host::sock_diag()?;
    // Each hold and each gate takes a descriptor.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    block_on(serve(options, cgroup))
}

async fn serve(options: Run, cgroup: std::path::PathBuf) -> anyhow::Result<()> {
    let Run { kernel, cni, cluster, .. } = &options;
    let run_dir = cni.run_dir.get();
    let has_bpffs = host::bpffs(&kernel.pin_dir).inspect_err(|cost| warn!("{cost}")).is_ok();
    let pins = has_bpffs.then(|| Pins::new(&kernel.pin_dir));
    let mut stop = Stop::listen()?;
    let (defaults, gate_warnings) = Parameters::default().with_query(&cluster.gate_defaults);
    for warning in gate_warnings
        .into_iter()
        .chain(cni.plugin_config.iter().flat_map(|entry| entry.settings().1))
    {
        warn!("{warning}");
    }
    let web = http::bind(options.listen)?;
    let Loaded { programs, events, logger, shield } =
        ebpf::load(pins.as_ref(), &cgroup, options.max_flows)?;
    let api = match &cluster.node_name {
        Some(name) => Some((kube::client().await?, name.clone())),
        None => None,
    };

    let (set_runtime, runtime) = watch::channel(options.runtime.clone().unwrap_or_default());
    let info = Info {
        is_pinned: pins.is_some(),
        has_shield: shield.is_some(),
        watches_pods: api.is_some(),
        runtime: String::new(),
    };

    // Bound before the records are read, so that no ADD falls between the two.
    let plugin_socket = socket::bind(&run_dir)?;
    let (errands, errand_queue) = mpsc::channel(MAX_ERRANDS);
    let node = Shared::restore(Parts {
        run_dir: run_dir.clone(),
        maps: programs.maps()?,
        shield,
        entry: cni.plugin_config.clone(),
        gate_config: gate::Config { port: cluster.gate_port, defaults },
        errands: api.is_some().then_some(errands),
    });
    janitor::spawn(&node, programs.maps()?, cluster.netns_dir.clone())?;
    let events_node = node.clone();
    tokio::spawn(on_readable(events, move |ring| forward_events(ring, &events_node)));
    tokio::spawn(on_readable(logger, aya_log::EbpfLogger::flush));
    let known_runtime = runtime.clone();
    let info = move || Info { runtime: known_runtime.borrow().clone(), ..info.clone() };
    tokio::spawn(socket::serve(plugin_socket, node.clone(), info));
    if let Some((client, name)) = api.clone().filter(|_| options.runtime.is_none()) {
        tokio::spawn(kube::follow_runtime(client, name, set_runtime));
    }
    let installation = api.clone().zip(cluster.daemon_set.clone()).map(|((client, node), name)| {
        let (installation, follow) = kube::Installation::follow(client, name, node);
        tokio::spawn(follow);
        installation
    });
    if let Some((client, name)) = api.clone() {
        tokio::spawn(kube::follow_node(
            client,
            name,
            cluster.clone(),
            node.clone(),
            run_dir.clone(),
            errand_queue,
        ));
    }

    let conf_changed = Arc::new(Notify::new());
    let guard = Guard {
        conf_dir: cni.cni_conf_dir.clone(),
        bin_dir: cni.cni_bin_dir.clone(),
        runtime,
        changed: conf_changed.clone(),
    };
    let guarded = node.clone();
    tokio::spawn(guard.run(move |end| guarded.lock().end_all_holds(end.at, &end.reason)));
    let (health, installed) = watch::channel(Err("the plugin is not installed yet".to_owned()));
    let (stop_keeper, keeper_stopped) = oneshot::channel::<()>();
    let keeper = options.install.then(|| {
        tokio::spawn(keeper::keep_installed(cni.installer(), conf_changed, health, keeper_stopped))
    });
    let probes = Arc::new(AgentProbes {
        node: node.clone(),
        installation: options.install.then_some(installed),
    });
    tokio::spawn(http::serve(web, probes));
    info!(version = env!("CARGO_PKG_VERSION"), ?cgroup, "counting");

    stop.requested().await;
    // Asked first, while an uninstall may still have left us the right to.
    let is_uninstall = match installation {
        Some(installation) => installation.has_ended().await,
        None => false,
    };
    info!(is_uninstall, gates = node.lock().running_gates(), "stopping");
    if is_uninstall && let Some(keeper) = keeper {
        drop(stop_keeper);
        keeper.await?;
        let installer = cni.installer();
        if let Err(error) =
            tokio::task::spawn_blocking(move || installer.uninstall().result).await?
        {
            warn!("{error:#}");
        }
    }
    tokio::select! {
        () = finish_gates(&node) => {}
        () = stop.requested() => {}
    }
    if let Some(pins) = pins.filter(|_| is_uninstall) {
        pins.remove_all()?;
    }
    let _ = std::fs::remove_file(run_dir.socket());
    Ok(())
}

pub fn evacuator(options: Evacuator) -> anyhow::Result<()> {
    start_logging(&options.log);
    block_on(async {
        let mut stop = Stop::listen()?;
        let health = Arc::new(kube::evacuator::Health::new());
        tokio::spawn(http::serve(http::bind(options.listen)?, health.clone()));
        tokio::select! {
            result = kube::evacuator::run(kube::client().await?, options, health) => result,
            () = stop.requested() => Ok(()),
        }
    })
}

/// kubelet never retries a hook, so one that we hung up on would mean SIGTERM at once.
/// Holds need no such care: they go on without us.
async fn finish_gates(node: &Shared) {
    while node.lock().running_gates() > 0 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn on_readable<T: AsFd>(mut source: T, mut read: impl FnMut(&mut T)) -> io::Result<()> {
    let readable = Readable::new(&source)?;
    loop {
        read(&mut source);
        readable.wait().await?;
    }
}

fn forward_events(ring: &mut RingBuf<MapData>, node: &Shared) {
    let mut events = Vec::new();
    while let Some(bytes) = ring.next() {
        events.extend(Event::from_bytes(&bytes));
    }
    node.lock().on_events(&events);
}

impl Probes for AgentProbes {
    fn metrics(&self) -> String {
        let status = self.node.lock().status();
        METRICS.scrape(&status)
    }

    fn readiness(&self) -> Result<(), String> {
        self.installation.as_ref().map_or(Ok(()), |health| health.borrow().clone())
    }
}
