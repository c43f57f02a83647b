//! The command line. Directories can come from the environment too, so that in the agent's pod
//! every subcommand finds them with no flags.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum, builder::PossibleValue};
use drain_api::{
    settings::{DEFAULT_RUN_DIR, Entry},
    value,
};
use drain_core::store::RunDir;
use drain_pod::label::LabelRules;
use tracing::level_filters::LevelFilter;

use crate::{
    app,
    install::{Installer, Runtime},
    kube::{EvacuateAfter, ObjectName},
};

/// Counts each pod's TCP flows, so that CNI DEL can wait for them.
#[derive(Parser)]
#[command(name = "drain-agent", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load the eBPF programs and serve the plugin.
    Run(Box<Run>),
    /// List the sandboxes and their live flows.
    Status(Report),
    /// List finished holds and gates, newest first.
    History {
        /// Only this pod's: NAME, NAMESPACE/NAME, or the start of a sandbox id.
        pod: Option<String>,
        #[command(flatten)]
        report: Report,
    },
    /// List a pod's open flows, and why each would hold DEL.
    Flows {
        /// NAME, NAMESPACE/NAME, or the start of a sandbox id.
        pod: String,
        #[command(flatten)]
        report: Report,
    },
    /// End running holds and gates now.
    Release {
        /// NAME, NAMESPACE/NAME, or the start of a sandbox id.
        #[arg(required_unless_present = "all")]
        pod: Option<String>,
        /// Release every pod on the node.
        #[arg(long, conflicts_with = "pod")]
        all: bool,
        #[command(flatten)]
        run_dir: RunDirArg,
    },
    /// Put the plugin in place and append it to the node's conflist.
    Install(Cni),
    /// Take the plugin out of the conflists. Its binary stays.
    Uninstall {
        #[command(flatten)]
        cni: Cni,
        /// Also detach the eBPF programs that are pinned here. The agent must be stopped.
        #[arg(long, value_name = "DIR")]
        pin_dir: Option<PathBuf>,
    },
    /// Check the node, and one pod if it is named, and say how to mend what is wrong.
    Doctor {
        /// NAME, NAMESPACE/NAME, or the start of a sandbox id.
        pod: Option<String>,
        #[command(flatten)]
        kernel: Kernel,
        #[command(flatten)]
        cni: Cni,
        #[command(flatten)]
        injection: Injection,
    },
    /// Force-delete labelled pods from nodes with a NoExecute taint.
    Evacuator(Evacuator),
    /// Make the label's admission policy and its bindings. The chart runs this.
    ApplyPolicy {
        /// The ClusterRole with which they are deleted.
        owner: String,
        /// A JSON list of the objects, with no apiVersion.
        file: PathBuf,
    },
    /// Delete the label's admission policy and its bindings. The chart runs this.
    RemovePolicy { name: String },
    /// Print a shell's completion script.
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct RunDirArg {
    /// The agent's socket and the sandbox records. It must be the plugin's runDir.
    #[arg(long, env = "CNI_DRAIN_RUN_DIR", value_name = "DIR", default_value = DEFAULT_RUN_DIR)]
    run_dir: PathBuf,
}

impl RunDirArg {
    pub fn get(&self) -> RunDir {
        RunDir::new(&self.run_dir)
    }
}

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub run_dir: RunDirArg,
    /// Print JSON instead of a table.
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Kernel {
    /// Where the programs and maps are pinned, on a bpffs. With none, they are not pinned.
    #[arg(
        long,
        env = "CNI_DRAIN_PIN_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/cni-drain"
    )]
    pub pin_dir: PathBuf,
    /// The cgroup v2 that holds the pods and kubelet [default: the host's root]
    #[arg(long, env = "CNI_DRAIN_CGROUP", value_name = "DIR")]
    pub cgroup: Option<PathBuf>,
}

#[derive(Args)]
pub struct Cni {
    /// Where the runtime reads its conflist.
    #[arg(
        long,
        env = "CNI_DRAIN_CNI_CONF_DIR",
        value_name = "DIR",
        default_value = "/etc/cni/net.d"
    )]
    pub cni_conf_dir: PathBuf,
    /// Where the runtime finds its plugins.
    #[arg(long, env = "CNI_DRAIN_CNI_BIN_DIR", value_name = "DIR", default_value = "/opt/cni/bin")]
    pub cni_bin_dir: PathBuf,
    /// The plugin's keys, as a JSON object [default: keep those in the conflist]
    #[arg(long, env = "CNI_DRAIN_PLUGIN_CONFIG", value_name = "JSON", value_parser = entry)]
    pub plugin_config: Option<Entry>,
    /// The runtime searches --cni-bin-dir, though the chain's other plugins are not all in it.
    #[arg(long, env = "CNI_DRAIN_TRUST_BIN_DIR", value_parser = value::boolean)]
    pub trust_bin_dir: bool,
    /// Replace a single .conf by a .conflist, whichever plugin it is for.
    #[arg(long, env = "CNI_DRAIN_CONVERT_SINGLE_CONFIG", value_parser = value::boolean)]
    pub convert_single_config: bool,
    /// The container runtime, such as containerd://2.1.4 [default: what the agent's Node object says]
    #[arg(long, value_name = "NAME://VERSION")]
    pub runtime: Option<String>,
    #[command(flatten)]
    pub run_dir: RunDirArg,
}

impl Cni {
    pub fn installer(&self) -> Installer {
        Installer {
            conf_dir: self.cni_conf_dir.clone(),
            bin_dir: self.cni_bin_dir.clone(),
            run_dir: self.run_dir.get(),
            entry: self.plugin_config.clone(),
            trusts_bin_dir: self.trust_bin_dir,
            converts_any_single: self.convert_single_config,
            runtime: Runtime::named(self.runtime.as_deref().unwrap_or_default()),
            is_list_restored: false,
        }
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub kernel: Kernel,
    #[command(flatten)]
    pub cni: Cni,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9754")]
    pub listen: SocketAddr,
    /// Flows that eBPF can count on the node. One sandbox may have a quarter of them.
    #[arg(long, value_name = "N", default_value_t = 262_144, value_parser = clap::value_parser!(u32).range(4..))]
    pub max_flows: u32,
    /// Load the programs as for a kernel before 5.17. For tests.
    #[arg(long, hide = true)]
    pub without_bpf_loop: bool,
    /// Install the plugin, and keep it installed.
    #[arg(long)]
    pub install: bool,
    #[command(flatten)]
    pub log: Log,
    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Kubernetes")]
pub struct Cluster {
    /// Watch this node's pods. Without it the agent does not use the API server.
    #[arg(long, env = "CNI_DRAIN_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// Where to look for the netns of a pod that is older than the install.
    #[arg(long, value_name = "DIR", default_value = "/var/run/netns")]
    pub netns_dir: PathBuf,
    #[command(flatten)]
    pub rules: Rules,
    /// Defaults for every gate, written like a hook's query: quiet=3s&min=5s
    #[arg(long, value_name = "QUERY", default_value = "", hide_default_value = true)]
    pub gate_defaults: String,
    /// Read the requests of these namespaces' pods, for exact counts. That changes no byte.
    #[arg(
        long,
        env = "CNI_DRAIN_FOLLOW_NAMESPACES",
        value_name = "NAMES",
        default_value = "",
        hide_default_value = true
    )]
    pub follow_namespaces: String,
    /// Stop waiting for labelled pods when this node has a NoExecute taint.
    #[arg(long, value_name = "WHEN", ignore_case = true, requires = "node_name")]
    pub evacuate_after: Option<EvacuateAfter>,
    /// Uninstall on stopping, if this DaemonSet is gone or no longer selects the node.
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "node_name", value_parser = object_name)]
    pub daemon_set: Option<ObjectName>,
}

/// What `doctor` needs to say why a pod has the hook or not.
#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Injection {
    /// This node. Without it the API server is not asked about the pod.
    #[arg(long, env = "CNI_DRAIN_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// The chart's gate.inject.
    #[arg(long, env = "CNI_DRAIN_GATE_INJECT")]
    pub gate_inject: bool,
    #[command(flatten)]
    pub rules: Rules,
}

/// Which pods the gate can serve. The chart sets the variables.
#[derive(Args, Clone)]
pub struct Rules {
    /// The port on which the preStop gate listens inside a pod.
    #[arg(long, env = "CNI_DRAIN_GATE_PORT", value_name = "PORT", default_value_t = 9755, value_parser = clap::value_parser!(u16).range(1..))]
    gate_port: u16,
    /// The runtime classes whose pods are ordinary containers, and not as Kata's are.
    #[arg(
        long,
        env = "CNI_DRAIN_GATE_RUNTIME_CLASSES",
        value_name = "NAMES",
        value_delimiter = ','
    )]
    gate_runtime_classes: Vec<String>,
    /// The chart's nodeSelector, as a JSON object.
    #[arg(long, env = "CNI_DRAIN_NODE_SELECTOR", value_name = "JSON", value_parser = labels)]
    node_selector: Option<Labels>,
}

impl From<Rules> for LabelRules {
    fn from(Rules { gate_port, gate_runtime_classes, node_selector }: Rules) -> Self {
        // The agent asks only whether the label changes a pod, and not by how much.
        let (sleep_seconds, node_selector) = (0, node_selector.unwrap_or_default());
        Self { gate_port, sleep_seconds, runtime_classes: gate_runtime_classes, node_selector }
    }
}

#[derive(Args)]
pub struct Evacuator {
    /// When a tainted node's pods are due.
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "halfToleration")]
    pub after: EvacuateAfter,
    /// The ConfigMap in which to remember when a taint with no timeAdded was first seen.
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = object_name)]
    pub state: Option<ObjectName>,
    /// The most pods to delete in a minute.
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    pub deletions_per_minute: u32,
    /// Report what would be deleted, and delete nothing.
    #[arg(long)]
    pub dry_run: bool,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9756")]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub log: Log,
}

#[derive(Args)]
pub struct Log {
    /// How to write the log, which goes to stderr.
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info or debug.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Log {
    pub fn start(&self) {
        app::start_logging(matches!(self.log_format, LogFormat::Json), self.log_level);
    }
}

impl ValueEnum for EvacuateAfter {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::HalfToleration, Self::Immediately]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::HalfToleration => "halfToleration",
            Self::Immediately => "immediately",
        }))
    }
}

fn object_name(text: &str) -> Result<ObjectName, &'static str> {
    let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
    Ok(ObjectName { namespace: namespace.to_owned(), name: name.to_owned() })
}

type Labels = BTreeMap<String, String>;

fn labels(text: &str) -> Result<Labels, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("expected a JSON object of strings: {error}"))
}

fn entry(text: &str) -> Result<Entry, String> {
    serde_json::from_str(text)
        .map(Entry::new)
        .map_err(|error| format!("expected a JSON object: {error}"))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_reference_has_each_flag() {
        let mut cli = Cli::command().disable_help_subcommand(true);
        cli.build();
        let section = |command: &clap::Command| {
            let help = command.clone().render_long_help();
            format!("\n## {}\n\n```text\n{help}```\n", command.get_name())
        };
        let subcommands = String::from_iter(cli.get_subcommands().map(section));
        let page =
            format!("# drain-agent\n\n```text\n{}```\n{subcommands}", cli.render_long_help());
        let trimmed = String::from_iter(page.lines().flat_map(|line| [line.trim_end(), "\n"]));
        expect_test::expect_file!["../../../docs/reference/agent.md"].assert_eq(&trimmed);
    }
}
