//! One function for each subcommand.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::CommandFactory;
use drain_api::{
    label::Label,
    record::label,
    report::{Labels, Report, Row},
    status::{NodeStatus, SandboxStatus},
    tables::{seconds, table, yes_no},
    termination::{Selection, Termination, Terminations},
    text::Plain,
    time::millis,
};
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use crate::{
    agents::{Agents, Unanswered},
    args::{BINARY, Cli, Command, Output},
    health::{Health, Level},
    timeline,
};

struct View {
    agents: Agents,
    /// `None` means all.
    namespace: Option<String>,
    output: Output,
}

#[derive(Serialize)]
struct OnNode<T> {
    node: String,
    #[serde(flatten)]
    item: T,
}

pub async fn run(cli: Cli) -> anyhow::Result<()> {
    let view = async || {
        let (agents, default) = Agents::find(&cli.access).await?;
        let namespace = (!cli.all_namespaces).then(|| cli.namespace.clone().unwrap_or(default));
        anyhow::Ok(View { agents, namespace, output: cli.output })
    };
    match &cli.command {
        Command::Report { since } => view().await?.report(*since).await,
        Command::Explain { pod } => view().await?.explain(pod.trim()).await,
        Command::Status => view().await?.status().await,
        Command::Doctor => view().await?.doctor().await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), BINARY, &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl View {
    async fn report(self, since: Option<Duration>) -> anyhow::Result<()> {
        let selection =
            Selection { namespace: self.namespace.clone(), pod: None, since_ms: since.map(millis) };
        let mut report = Report::default();
        let add = |_: &str, answer: Terminations| {
            answer.terminations.into_iter().for_each(|one| report.add(one))
        };
        let unanswered = self.agents.ask_all(&selection.to_target(), add).await;
        let columns = [
            "NAMESPACE",
            "WORKLOAD",
            "TERMINATIONS",
            "FAILED",
            "BYTES LOST",
            "BYTES SAVED",
            "MEAN TIME",
            "TIME SAVED",
            "ADVICE",
        ];
        self.show(
            "workloads",
            &report.rows_with(&self.agents.labels().await),
            unanswered,
            &columns,
            |Row { namespace, workload, totals, advice }| {
                let failed = if totals.measured > 0 {
                    totals.failed_requests().to_string()
                } else {
                    "?".to_owned()
                };
                vec![
                    namespace.clone(),
                    format!("{}/{}", workload.kind.to_lowercase(), workload.name),
                    totals.terminations.to_string(),
                    failed,
                    HumanBytes(totals.bytes_lost).to_string(),
                    HumanBytes(totals.bytes_saved).to_string(),
                    totals.mean_ms().map(seconds).unwrap_or_default(),
                    seconds(totals.saved_ms),
                    advice.clone().unwrap_or_default(),
                ]
            },
        )
    }

    async fn explain(self, wanted: &str) -> anyhow::Result<()> {
        let (namespace, pod) = match wanted.split_once('/') {
            Some(("pod" | "pods" | "po", pod)) => (self.namespace.clone(), pod),
            Some((namespace, pod)) => (Some(namespace.to_owned()), pod),
            None => (self.namespace.clone(), wanted),
        };
        let selection = Selection { namespace, pod: Some(pod.to_owned()), since_ms: None };
        let mut found = Vec::new();
        let add = |node: &str, answer: Terminations| {
            let whole = answer.terminations.into_iter().filter(|one| !one.cost.is_partial);
            found.extend(whole.map(|item| OnNode { node: node.to_owned(), item }));
        };
        let unanswered = self.agents.ask_all(&selection.to_target(), add).await;
        self.warn(&unanswered)?;
        found.sort_by_key(|one: &OnNode<Termination>| std::cmp::Reverse(one.item.ended_at_ms));
        let place = selection
            .namespace
            .map_or("any namespace".to_owned(), |name| format!("the namespace {name}"));
        let newest = found.first().with_context(|| {
            format!("no agent remembers a termination of {pod:?} in {place}: it may still be running, or need -n")
        })?;
        match self.output {
            Output::Json => print(format_args!(
                "{:#}",
                json!({"terminations": found, "unanswered": unanswered})
            )),
            Output::Table => print(timeline::draw(&newest.node, &newest.item)),
        }
    }

    async fn status(self) -> anyhow::Result<()> {
        let mut pods: Vec<OnNode<SandboxStatus>> = Vec::new();
        let add = |node: &str, answer: NodeStatus| {
            let is_wanted = |one: &SandboxStatus| {
                self.namespace.as_ref().is_none_or(|name| *name == one.name.namespace)
            };
            pods.extend(
                answer
                    .sandboxes
                    .into_iter()
                    .filter(is_wanted)
                    .map(|item| OnNode { node: node.to_owned(), item }),
            );
        };
        let unanswered = self.agents.ask_all(NodeStatus::ROUTE, add).await;
        pods.sort_by(|a, b| a.item.name.cmp(&b.item.name));
        // The count is the netns's, whichever interface is asked about.
        pods.dedup_by(|a, b| (&a.node, a.item.netns_cookie) == (&b.node, b.item.netns_cookie));
        let columns = ["NAMESPACE", "POD", "NODE", "FLOWS", "HELD", "GATE"];
        self.show("pods", &pods, unanswered, &columns, |OnNode { node, item }| {
            let name = item.name.clone();
            vec![
                name.namespace,
                name.pod,
                node.clone(),
                item.flows.to_string(),
                yes_no(item.held),
                label(item.gate),
            ]
        })
    }

    async fn doctor(self) -> anyhow::Result<()> {
        let mut nodes = Vec::new();
        let unanswered = self
            .agents
            .ask_all(NodeStatus::ROUTE, |node, status| nodes.push(Health::of(node, &status)))
            .await;
        nodes.extend(
            unanswered.into_iter().map(|one| Health::unseen(one.node, Level::Fail, one.problem)),
        );
        let uncovered = self.agents.nodes_without_agent().await.into_iter();
        nodes.extend(
            uncovered
                .map(|node| Health::unseen(node, Level::Warn, "it has no agent pod".to_owned())),
        );
        nodes.sort_by(|a, b| (b.health, &a.node).cmp(&(a.health, &b.node)));
        self.show(
            "nodes",
            &nodes,
            Vec::new(),
            &["NODE", "HEALTH", "VERSION", "SANDBOXES", "PROBLEMS"],
            |one| {
                let sandboxes = one.sandboxes.map(|count| count.to_string()).unwrap_or_default();
                vec![
                    one.node.clone(),
                    label(one.health),
                    one.version.clone(),
                    sandboxes,
                    one.problems.join("; "),
                ]
            },
        )?;
        let Labels { has_policy, namespaces } = self.agents.labels().await;
        for (name, value) in namespaces {
            let mistake = Label { value, is_the_pods: false }.mistake(has_policy);
            mistake.inspect(|text| {
                eprintln!("warning: a pod in {} gets no gate, as {}", Plain(name), Plain(text))
            });
        }
        let failed = nodes.iter().filter(|one| one.health == Level::Fail).count();
        ensure!(
            failed == 0,
            "{failed} of {} nodes failed: `drain-agent doctor` in the agent's pod says more",
            nodes.len()
        );
        Ok(())
    }

    fn show<T: Serialize>(
        &self,
        key: &str,
        items: &[T],
        unanswered: Vec<Unanswered>,
        columns: &[&str],
        cells: impl Fn(&T) -> Vec<String>,
    ) -> anyhow::Result<()> {
        self.warn(&unanswered)?;
        match (self.output, &self.namespace) {
            (Output::Json, _) => {
                return print(format_args!("{:#}", json!({key: items, "unanswered": unanswered})));
            }
            (Output::Table, _) if !items.is_empty() => {
                return print(table(columns, items.iter().map(cells)));
            }
            (Output::Table, Some(name)) => {
                eprintln!("Nothing found in the namespace {}. -A shows all.", Plain(name))
            }
            (Output::Table, None) => eprintln!("Nothing found."),
        }
        Ok(())
    }

    /// It is an error only if no node has answered.
    fn warn(&self, unanswered: &[Unanswered]) -> anyhow::Result<()> {
        for Unanswered { node, problem } in unanswered {
            eprintln!("warning: node {} is left out: {}", Plain(node), Plain(problem));
        }
        ensure!(unanswered.len() < self.agents.count(), "no node has answered");
        Ok(())
    }
}
