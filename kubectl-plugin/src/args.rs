//! The command line, with kubectl's habits.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use drain_api::value;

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
    pub access: Access,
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
    /// The live flows of each pod.
    Status,
    /// The health of each node's agent.
    Doctor,
    /// Print a shell's completion script.
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct ReportOptions {
    /// Only this workload, such as deployment/web.
    #[arg(value_name = "KIND/NAME")]
    pub subject: Option<Subject>,
    /// Only terminations as recent as this, such as 30m or 2d [default: all that the agents keep]
    #[arg(long, value_name = "DURATION", value_parser = value::age)]
    pub since: Option<Duration>,
    /// Exit with 1 if requests failed or bytes were lost, and with 3 if nothing was measured.
    #[arg(long)]
    pub check: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Reaching the agents")]
pub struct Access {
    /// The kubeconfig file to use.
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use.
    #[arg(long, global = true)]
    pub context: Option<String>,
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
    /// How long to wait for each answer.
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s", value_parser = value::duration)]
    pub request_timeout: Duration,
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
    fn subcommands_and_their_options_are_completed() {
        let complete = |words: &[&str]| {
            completions(&Vec::from_iter(words.iter().map(|word| word.to_string())))
        };
        assert_eq!(complete(&["re"]), ["report", ":4"]);
        assert_eq!(complete(&["-A", "report", "--si"]), ["--since", ":4"]);
        assert_eq!(complete(&["status", "--con"]), ["--context", "--concurrency", ":4"]);
    }
}
