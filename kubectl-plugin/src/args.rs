//! The command line, with kubectl's habits.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use drain_api::{gate::DEFAULT_PORT, value};
use drain_pod::label::{LabelRules, Mode};

use crate::subject::Subject;

pub const BINARY: &str = "kubectl-cni_drain";

/// Shows what pod termination costs each workload, and what cni-drain saved.
#[derive(Parser)]
#[command(name = BINARY, bin_name = "kubectl cni-drain", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The namespace of the workloads [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// Show every namespace.
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    #[arg(short, long, global = true, ignore_case = true, default_value = "table")]
    pub output: Output,
    #[command(flatten)]
    pub access: ClusterOptions,
}

#[derive(Subcommand)]
pub enum Command {
    /// One row for each workload, worst first.
    Report(ReportOptions),
    /// The timeline of a pod's termination, also after the pod has gone.
    Explain {
        /// A pod as NAME or NAMESPACE/NAME, or a workload such as deployment/web, for its last pod.
        #[arg(value_name = "NAME")]
        wanted: String,
    },
    /// What the label cni-drain/gate would do to each workload. It changes nothing.
    Preview(PreviewOptions),
    /// Give the workloads in a manifest the gate, as the label would. It needs no cluster.
    Inject(InjectOptions),
    /// The live flows of each pod.
    Status,
    /// The health of each node's agent.
    Doctor,
    /// Print a shell's completion script.
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn needs_cluster(&self) -> bool {
        match self {
            Self::Inject(_) | Self::Completions { .. } => false,
            Self::Preview(options) => options.filename.is_none(),
            _ => true,
        }
    }
}

#[derive(Args)]
pub struct ReportOptions {
    /// Only this workload, such as deployment/web.
    #[arg(value_name = "KIND/NAME")]
    pub subject: Option<Subject>,
    /// Only terminations as recent as this, such as 30m or 2d [default: all that the agents keep]
    #[arg(long, value_name = "DURATION", value_parser = value::age)]
    pub since: Option<Duration>,
    /// Exit with 0 if no client can have failed, with 1 if some were seen to, and with 3 if that is not known.
    #[arg(long)]
    pub check: bool,
    /// Wait for the workload's rollout and its old pods, and report only on those.
    #[arg(long, requires = "subject", conflicts_with_all = ["since", "all_namespaces"])]
    pub wait: bool,
    /// How long --wait may take. 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = value::age, requires = "wait")]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct PreviewOptions {
    /// Only this workload, such as deployment/web.
    #[arg(value_name = "KIND/NAME")]
    pub subject: Option<Subject>,
    /// Read the workloads from YAML or JSON, or with - from standard input. That needs no cluster.
    #[arg(short, long, value_name = "FILE")]
    pub filename: Option<PathBuf>,
    #[command(flatten)]
    pub rules: Rules,
}

#[derive(Args)]
pub struct InjectOptions {
    /// YAML or JSON, or - for standard input.
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub filename: PathBuf,
    /// Give the original hooks back.
    #[arg(long, conflicts_with = "mode")]
    pub undo: bool,
    #[command(flatten)]
    pub rules: Rules,
}

#[derive(Args)]
pub struct Rules {
    /// The label's value: enabled, which keeps every hook, or replace-sleep [default: enabled]
    ///
    /// replace-sleep also ends a sleep early. Choose it only for pods that do no work after a response
    /// and have no sessions that pause: no traffic shows those.
    #[arg(long, value_parser = mode)]
    pub mode: Option<Mode>,
    /// The chart's gate.port.
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    gate_port: u16,
    /// The chart's gate.sleep.
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = value::duration)]
    gate_sleep: Duration,
    /// The chart's gate.runtimeClasses.
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    runtime_classes: Vec<String>,
    /// The chart's nodeSelector.
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    node_selector: Vec<(String, String)>,
}

impl Rules {
    pub fn policy(&self) -> LabelRules {
        LabelRules {
            gate_port: self.gate_port,
            sleep_seconds: self.gate_sleep.as_secs_f64().ceil() as u64,
            runtime_classes: self.runtime_classes.clone(),
            node_selector: self.node_selector.iter().cloned().collect(),
        }
    }
}

fn mode(text: &str) -> Result<Mode, &'static str> {
    Mode::of(text).filter(|&mode| mode != Mode::Off).ok_or("expected enabled or replace-sleep")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    /// A table with all its columns.
    Wide,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Reaching the agents")]
pub struct ClusterOptions {
    /// The namespace in which the chart is installed.
    #[arg(
        long,
        global = true,
        env = "CNI_DRAIN_NAMESPACE",
        value_name = "NAMESPACE",
        default_value = "kube-system"
    )]
    pub agent_namespace: String,
    /// How many nodes to ask at once.
    #[arg(long, global = true, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,
    /// How long to wait for each answer [default: 10s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = value::duration)]
    pub request_timeout: Option<Duration>,
    #[command(flatten)]
    pub kubectl: KubectlFlags,
}

/// Declares the flags that take one value, and are passed on to kubectl as they are.
macro_rules! kubectl_flags {
    ($($field:ident: $flag:literal),* $(,)?) => {
        #[derive(Args)]
        #[command(next_help_heading = "As for kubectl")]
        pub struct KubectlFlags {
            #[arg(long, global = true, value_name = "FILE")]
            kubeconfig: Option<OsString>,
            $(#[arg(long = $flag, global = true)] pub $field: Option<String>,)*
            #[arg(long, short, global = true, value_name = "URL")]
            server: Option<OsString>,
            #[arg(long, global = true, value_name = "GROUP")]
            as_group: Vec<OsString>,
            #[arg(long, global = true, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
            insecure_skip_tls_verify: Option<OsString>,
        }

        impl KubectlFlags {
            pub fn to_args(&self) -> Vec<OsString> {
                let single = [
                    ("kubeconfig", self.kubeconfig.clone()),
                    ("server", self.server.clone()),
                    ("insecure-skip-tls-verify", self.insecure_skip_tls_verify.clone()),
                    $(($flag, self.$field.clone().map(OsString::from)),)*
                ];
                let groups = self.as_group.iter().map(|group| ("as-group", Some(group.clone())));
                let arg = |(flag, value): (&str, Option<_>)| Some(OsString::from_iter([format!("--{flag}=").into(), value?]));
                single.into_iter().chain(groups).filter_map(arg).collect()
            }
        }
    };
}

kubectl_flags! {
    context: "context",
    cluster: "cluster",
    user: "user",
    token: "token",
    as_user: "as",
    as_uid: "as-uid",
    certificate_authority: "certificate-authority",
    client_certificate: "client-certificate",
    client_key: "client-key",
    tls_server_name: "tls-server-name",
    cache_dir: "cache-dir",
}

/// The words so far, if this was run by the name under which kubectl asks a plugin for completions.
pub fn asked_to_complete() -> Option<Vec<String>> {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let name = words.next()?;
    (Path::new(&name).file_stem()? == "kubectl_complete-cni_drain").then(|| words.collect())
}

/// The last line tells kubectl to offer no file names.
pub fn completions(words: &[String]) -> Vec<String> {
    let mut cli = Cli::command();
    cli.build();
    let (typed, before) =
        words.split_last().map_or(("", words), |(last, before)| (last.as_str(), before));
    let command = before.iter().find_map(|word| cli.find_subcommand(word)).unwrap_or(&cli);
    let options =
        command.get_arguments().filter_map(|argument| Some(format!("--{}", argument.get_long()?)));
    let subcommands = command.get_subcommands().map(|subcommand| subcommand.get_name().to_owned());
    let all = subcommands.chain(options.filter(|_| typed.starts_with('-')));
    all.filter(|word| word.starts_with(typed)).chain([":4".to_owned()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_has_each_flag() {
        let mut cli = Cli::command().disable_help_subcommand(true);
        cli.build();
        let section = |command: &clap::Command| {
            let shown =
                |flag: clap::Arg| flag.clone().hide(flag.is_hide_set() || flag.is_global_set());
            let help = command.clone().mut_args(shown).render_long_help();
            format!("\n## {}\n\n```text\n{help}```\n", command.get_name())
        };
        let subcommands = String::from_iter(cli.get_subcommands().map(section));
        let page =
            format!("# kubectl cni-drain\n\n```text\n{}```\n{subcommands}", cli.render_long_help());
        let trimmed = String::from_iter(page.lines().flat_map(|line| [line.trim_end(), "\n"]));
        expect_test::expect_file!["../../docs/reference/kubectl-plugin.md"].assert_eq(&trimmed);
    }

    #[test]
    fn subcommands_and_their_options_are_completed() {
        let complete = |words: &[&str]| {
            completions(&Vec::from_iter(words.iter().map(|word| word.to_string())))
        };
        assert_eq!(complete(&["re"]), ["report", ":4"]);
        assert_eq!(complete(&["-A", "report", "--si"]), ["--since", ":4"]);
        assert_eq!(complete(&["status", "--con"]), ["--concurrency", "--context", ":4"]);
    }
}
