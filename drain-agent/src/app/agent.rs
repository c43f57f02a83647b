//! `drain-agent run`: start the parts, wait for SIGTERM, wind down.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use aya_log::EbpfLogger;
use drain_api::status::Info;
use drain_pod::{label::LabelRules, parameters::Parameters};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

use super::{
    probes::AgentProbes,
    service::{Stop, Tasks, block_on},
};
use crate::{
    ebpf::{self, Loaded, Pins},
    gate::Questions,
    heap, host,
    install::{Installer, guard::Guard, keeper::Keeper},
    journal::metrics::Metrics,
    kube::{self, DuePods, EvacuateAfter, Installation, ObjectName, PodWatch},
    kubelet::Kubelet,
    memory::Memory,
    model::Input,
    node::{self, Handle, Message},
    readable::Readable,
    serve::{http, socket},
};

/// How far the cluster may fall behind before what is meant for it is dropped.
const CLUSTER_BACKLOG: usize = 1024;

pub struct Options {
    pub installer: Installer,
    pub installs: bool,
    pub pin_dir: PathBuf,
    pub cgroup: Option<PathBuf>,
    pub max_flows: u32,
    pub may_use_bpf_loop: bool,
    pub listen: SocketAddr,
    pub runtime: Option<String>,
    pub netns_dir: PathBuf,
    pub rules: LabelRules,
    pub gate_defaults: String,
    pub follow_namespaces: Vec<String>,
    /// With none, the API server is not used, and neither are the two fields below.
    pub node_name: Option<String>,
    pub evacuate_after: Option<EvacuateAfter>,
    pub daemon_set: Option<ObjectName>,
}

struct Running {
    tasks: Tasks,
    node: Handle,
    keeper: Option<Keeper>,
    installation: Option<Installation>,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    heap::share_between_threads();
    host::capabilities()?;
    let run_dir = &options.installer.run_dir;
    let _run_dir_lock = socket::lock(run_dir)?;
    let cgroup = host::cgroup(options.cgroup.as_deref())?;
    host::sock_diag()?;
    let has_bpffs = host::bpffs(&options.pin_dir).inspect_err(|cost| warn!("{cost}")).is_ok();
    let pins = has_bpffs.then(|| Pins::new(&options.pin_dir));
    // Each hold and each gate takes a descriptor.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));

    block_on(async {
        let mut stop = Stop::listen()?;
        let mut running = start(&options, pins.as_ref(), cgroup).await?;
        running.tasks.during(stop.requested()).await?;
        if wind_down(running, &mut stop).await? {
            pins.iter().try_for_each(Pins::remove_all)?;
        }
        let _ = std::fs::remove_file(run_dir.socket());
        Ok(())
    })
}

async fn start(options: &Options, pins: Option<&Pins>, cgroup: PathBuf) -> anyhow::Result<Running> {
    let Options { installer, rules, evacuate_after, daemon_set, .. } = options;
    let (gate_defaults, gate_warnings) = Parameters::default().with_query(&options.gate_defaults);
    let key_warnings = installer.entry.iter().flat_map(|entry| entry.settings().1);
    gate_warnings.into_iter().chain(key_warnings).for_each(|warning| warn!("{warning}"));

    let web = http::bind(options.listen)?;
    let has_loop = options.may_use_bpf_loop && ebpf::has_loop();
    let (memory, max_flows) = (Memory::find(&cgroup), options.max_flows);
    let allowance = memory.allowance();
    let setup = ebpf::Setup { pins, max_flows, gate_port: rules.gate_port, has_loop, allowance };
    let Loaded { programs, events, logger, attachable, filter_problem } =
        ebpf::load(setup, &cgroup)?;
    let cluster = match &options.node_name {
        Some(node_name) => Some((kube::client().await?, node_name)),
        None => None,
    };
    let info = Info {
        is_pinned: pins.is_some(),
        has_shield: attachable.shield.is_some(),
        filter_problem,
        watches_pods: cluster.is_some(),
        runtime: String::new(),
    };

    // Bound before the records are read, so that no ADD falls between the two.
    let plugin_socket = socket::bind(&installer.run_dir)?;
    let (notices, notice_queue) = mpsc::channel(CLUSTER_BACKLOG);
    let (deletions, check_queue) = mpsc::channel(CLUSTER_BACKLOG);
    let (destinations, destination_queue) = mpsc::unbounded_channel();
    let (kubelet, metrics) = (Arc::new(Kubelet::default()), Arc::new(Metrics::default()));
    let (set_holding, is_holding) = watch::channel(false);
    let config = node::Config {
        is_holding: set_holding,
        kubelet: kubelet.clone(),
        metrics: metrics.clone(),
        run_dir: installer.run_dir.clone(),
        pins: pins.cloned(),
        memory,
        netns_dir: options.netns_dir.clone(),
        entry: installer.entry.clone(),
        gate_port: rules.gate_port,
        gate_defaults: gate_defaults.clone(),
        runtime_classes: rules.runtime_classes.clone(),
        follow_namespaces: options.follow_namespaces.clone(),
        notices: cluster.is_some().then(|| notices.clone()),
        cluster: cluster.is_some().then_some(Questions { deletions, destinations }),
    };
    let (node, node_task) = node::start(config, &programs, attachable, events)?;
    let mut tasks = Tasks::default();
    tasks.spawn("the node", node_task);
    tasks.spawn("eBPF's log", async move {
        // Programs that are not pinned must stay open.
        let _programs = programs;
        forward_log(logger).await
    });

    let (set_runtime, runtime) = watch::channel(options.runtime.clone().unwrap_or_default());
    let (mut readiness, mut installation) = (Vec::new(), None);
    if let Some((client, node_name)) = cluster {
        let (set_access, access) = watch::channel(Err("waiting for the API server".to_owned()));
        readiness.push(access);
        let pods = PodWatch {
            client: client.clone(),
            node_name: node_name.clone(),
            rules: rules.clone(),
            gate_defaults,
            due: evacuate_after
                .map(|after| DuePods::new(after, &installer.run_dir, metrics.clone())),
            node: node.clone(),
            metrics: metrics.clone(),
            notices,
            readiness: set_access,
        };
        tasks.spawn("the pod watch", pods.run(check_queue));
        tasks.spawn(
            "the destinations",
            kube::answer_destinations(client.clone(), metrics.clone(), destination_queue),
        );
        tasks.spawn(
            "the namespaces",
            kube::follow_namespaces(client.clone(), node.clone(), metrics.clone()),
        );
        tasks.spawn("Events", kube::send_events(client.clone(), node_name.clone(), notice_queue));
        if options.runtime.is_none() {
            tasks.spawn(
                "the runtime",
                kube::follow_runtime(client.clone(), node_name.clone(), set_runtime),
            );
        }
        if let Some(name) = daemon_set {
            let (watched, watch) = Installation::follow(client, name.clone(), node_name.clone());
            tasks.spawn("the uninstall watch", watch);
            installation = Some(watched);
        }
    }

    let changed = Arc::new(Notify::new());
    let (conf_dir, bin_dir) = (installer.conf_dir.clone(), installer.bin_dir.clone());
    let guard = Guard {
        conf_dir,
        bin_dir,
        netns_dir: options.netns_dir.clone(),
        is_holding,
        runtime: runtime.clone(),
        changed: changed.clone(),
    };
    let guarded = node.clone();
    tasks.spawn(
        "the guard",
        guard.run(move |release| guarded.send(Input::ReleaseHolds { cookie: None, release })),
    );
    let keeper = options.installs.then(|| Keeper::new(installer.clone(), metrics.clone()));
    if let Some(keeper) = &keeper {
        readiness.push(keeper.readiness());
        tasks.spawn("the installer", keeper.clone().run(changed, runtime.clone()));
    }

    let info = move || Info { runtime: runtime.borrow().clone(), ..info.clone() };
    tasks.spawn("the socket", socket::serve(plugin_socket, node.clone(), metrics, info.clone()));
    tasks.spawn(
        "HTTP",
        http::serve(web, Arc::new(AgentProbes { node: node.clone(), readiness, kubelet, info })),
    );
    info!(version = env!("CARGO_PKG_VERSION"), ?cgroup, "counting");
    Ok(Running { tasks, node, keeper, installation })
}

/// Says whether this is an uninstall.
async fn wind_down(running: Running, stop: &mut Stop) -> anyhow::Result<bool> {
    let Running { mut tasks, node, keeper, installation } = running;
    node.tell(Message::LeaveNewHooks);
    let steps = async {
        // Asked first, while an uninstall may still have left us the right to.
        let is_uninstall = match installation {
            Some(installation) => installation.has_ended().await,
            None => false,
        };
        let gates = node.ask(Message::RunningHooks).await;
        info!(is_uninstall, gates, "stopping");
        if let Some(keeper) = keeper.filter(|_| is_uninstall) {
            keeper.uninstall().await;
        }
        tokio::select! {
            () = finish_hooks(&node) => {}
            () = stop.requested() => {}
        }
        is_uninstall
    };
    tasks.during(steps).await
}

/// kubelet never retries a hook, so one that we hung up on would be only a sleep.
/// Holds need no such care: they go on without us.
async fn finish_hooks(node: &Handle) {
    const TIME_FOR_EVENTS: Duration = Duration::from_millis(500);

    if node.ask(Message::RunningHooks).await == 0 {
        return;
    }
    while node.ask(Message::RunningHooks).await > 0 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    tokio::time::sleep(TIME_FOR_EVENTS).await;
}

async fn forward_log(mut logger: EbpfLogger<&'static dyn log::Log>) -> io::Result<()> {
    let readable = Readable::new(&logger)?;
    loop {
        logger.flush();
        readable.wait().await?;
    }
}
