//! One function for each subcommand.

use std::{
    cmp::Reverse,
    fmt::Display,
    fs::File,
    io::{self, Read, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, bail, ensure};
use clap::CommandFactory;
use drain_api::{
    record::label,
    status::{NodeStatus, SandboxStatus},
    tables::{Column, table_of, yes_no},
    termination::{Selection, Termination},
    text::Plain,
    time::millis,
};
use drain_pod::{
    label::{Label, Mode},
    report::{Labels, Report},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    agents::{Agents, Unanswered},
    args::{
        BINARY, Cli, ClusterOptions, Command, InjectOptions, Output, PreviewOptions, ReportOptions,
    },
    cluster::Cluster,
    health::{Health, Level},
    history::{Coverage, History},
    inject::Injector,
    manifest::LONGEST_INPUT,
    preview, report,
    rollout::Rollout,
    subject::Subject,
    timeline,
};

struct View<'a> {
    cluster: Cluster,
    access: &'a ClusterOptions,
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

pub async fn run(cli: &Cli) -> anyhow::Result<ExitCode> {
    let view = async || {
        let cluster = Cluster::connect(&cli.access).await?;
        let namespace = cli.namespace.clone().unwrap_or_else(|| cluster.namespace.clone());
        let namespace = (!cli.all_namespaces).then_some(namespace);
        anyhow::Ok(View { cluster, access: &cli.access, namespace, output: cli.output })
    };
    match &cli.command {
        Command::Report(options) => return view().await?.report(options).await,
        Command::Explain { wanted } => view().await?.explain(wanted.trim()).await?,
        Command::Preview(options) => match &options.filename {
            Some(file) => preview_file(file, options, cli)?,
            None => view().await?.preview(options).await?,
        },
        Command::Inject(options) => inject(options)?,
        Command::Status => view().await?.status().await?,
        Command::Doctor => view().await?.doctor().await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), BINARY, &mut script);
            write(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Gives its name for people, and its bytes up to one more than may be used.
fn read(file: &Path) -> anyhow::Result<(String, Vec<u8>)> {
    let name = if file == "-" { "the input".to_owned() } else { file.display().to_string() };
    let mut input = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(LONGEST_INPUT + 1).read_to_end(&mut input);
    let was_read = if file == "-" {
        read(&mut io::stdin())
    } else {
        File::open(file).and_then(|mut file| read(&mut file))
    };
    was_read.with_context(|| format!("cannot read {name}"))?;
    Ok((name, input))
}

/// Nothing is printed unless all of it could be read.
fn inject(options: &InjectOptions) -> anyhow::Result<()> {
    let (name, input) = read(&options.filename)?;
    let mode = (!options.undo).then(|| options.rules.mode.unwrap_or(Mode::Enabled));
    let mut injector = Injector::new(options.rules.policy(), mode);
    let output = injector.run(&input).context(name)?;
    for note in &injector.notes {
        eprintln!("{}", Plain(note));
    }
    write(&output)
}

fn preview_file(file: &Path, options: &PreviewOptions, cli: &Cli) -> anyhow::Result<()> {
    let (name, input) = read(file)?;
    let namespace = cli.namespace.as_deref().unwrap_or_default();
    let rows = preview::of_manifest(&input, namespace, options).context(name.clone())?;
    ensure!(!rows.is_empty(), "{name} has no such workload as the label could change");
    match cli.output {
        Output::Json => print(format_args!("{:#}", json!({"workloads": rows}))),
        Output::Table | Output::Wide => print(preview::draw(&rows)),
    }
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    write(format!("{text}\n").as_bytes())
}

/// A reader that has had enough, as `head` has, is no error and changes no verdict.
fn write(bytes: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

impl View<'_> {
    async fn report(self, options: &ReportOptions) -> anyhow::Result<ExitCode> {
        let history = History::find(&self.cluster, self.access).await?;
        let mut rollout = None;
        if let Some((subject, namespace)) = options.subject.as_ref().zip(self.namespace.as_ref())
            && options.wait
        {
            rollout =
                Some(Rollout::await_end(&self.cluster, namespace, subject, options.timeout).await?);
        }
        // An agent may have been replaced meanwhile.
        let history = match rollout {
            Some(_) => History::find(&self.cluster, self.access).await?,
            None => history,
        };
        let selection = Selection {
            namespace: self.namespace.clone(),
            pod: None,
            since_ms: options.since.map(millis),
        };
        let (report, coverage) = loop {
            let mut report = Report::default();
            let add = |_: &str, one: Termination| {
                if options.subject.as_ref().is_none_or(|subject| subject.includes(&one))
                    && rollout.as_mut().is_none_or(|rollout| rollout.claims(&one))
                {
                    report.add(one);
                }
            };
            let coverage = history.for_each(&selection, add).await?;
            match &mut rollout {
                Some(rollout) if rollout.may_get_more_records() => rollout.pause().await,
                _ => break (report, coverage),
            }
        };
        coverage.warn();
        let rows = report.rows(history.labels().await.as_ref());
        let mut gaps = rollout.as_ref().map(Rollout::gaps).unwrap_or_default();
        gaps.extend(coverage.gap());
        let is_one_pod = options.subject.as_ref().is_some_and(Subject::is_pod);
        if coverage.rests_on_events() && rollout.is_none() && !is_one_pod {
            gaps.push(
                "Events may leave terminations out: with --wait, each old pod is accounted for"
                    .to_owned(),
            );
        }
        if rows.is_empty() && rollout.is_none_or(|rollout| !rollout.is_the_first) {
            gaps.push("no termination was recorded".to_owned());
        }
        let (check, message) = report::verdict(&rows, &gaps);
        let json = json!({"workloads": rows, "check": check, "unanswered": coverage.unanswered, "fromEvents": coverage.from_events});
        let layout = report::Layout {
            is_wide: self.output == Output::Wide,
            has_namespaces: self.namespace.is_none(),
        };
        self.show(&json, (!rows.is_empty()).then(|| report::draw(&rows, layout)))?;
        if !options.check {
            return Ok(ExitCode::SUCCESS);
        }
        eprintln!("{}", crate::text::paragraph("check: ", &message));
        Ok(report::exit_code(check).into())
    }

    async fn explain(self, wanted: &str) -> anyhow::Result<()> {
        let history = History::find(&self.cluster, self.access).await?;
        let subject = wanted.parse().unwrap_or_else(|_| Subject::pod(wanted));
        let (mut found, mut coverage) = find(&history, self.namespace.clone(), &subject).await?;
        if let Some((namespace, pod)) = wanted.split_once('/').filter(|_| found.is_empty())
            && let Ok(of_pod) = find(&history, Some(namespace.to_owned()), &Subject::pod(pod)).await
        {
            (found, coverage) = of_pod;
        }
        coverage.warn();
        let place = (self.namespace.as_ref())
            .map_or("any namespace".to_owned(), |name| format!("the namespace {name}"));
        let newest = found.first().with_context(|| {
            format!("no agent remembers a termination of {wanted:?} in {place}: it may still be running, or need -n")
        })?;
        let json = json!({"terminations": found, "unanswered": coverage.unanswered, "fromEvents": coverage.from_events});
        self.show(&json, Some(timeline::draw(&newest.node, &newest.item)))
    }

    async fn preview(self, options: &PreviewOptions) -> anyhow::Result<()> {
        let rows = preview::of_cluster(&self.cluster, self.namespace.as_deref(), options).await?;
        if let Some(subject) = options.subject.as_ref().filter(|_| rows.is_empty()) {
            bail!("there is no {subject} that makes pods: it may need -n");
        }
        self.show(&json!({"workloads": rows}), (!rows.is_empty()).then(|| preview::draw(&rows)))
    }

    async fn status(self) -> anyhow::Result<()> {
        let agents = Agents::find(&self.cluster, self.access).await?;
        let mut pods: Vec<OnNode<SandboxStatus>> = Vec::new();
        let add = |node: &str, answer: NodeStatus| {
            for item in answer.sandboxes {
                if self.namespace.as_ref().is_none_or(|name| *name == item.name.namespace) {
                    pods.push(OnNode { node: node.to_owned(), item });
                }
            }
        };
        let unanswered = agents.ask_all(NodeStatus::ROUTE, add).await;
        for Unanswered { node, problem, .. } in &unanswered {
            eprintln!("warning: node {} is left out: {}", Plain(node), Plain(problem));
        }
        ensure!(unanswered.len() < agents.count(), "no node has answered");
        pods.sort_by(|a, b| a.item.name.cmp(&b.item.name));
        // The count is the netns's, whichever interface is asked about.
        pods.dedup_by(|a, b| (&a.node, a.item.netns_cookie) == (&b.node, b.item.netns_cookie));
        let columns: &[Column<'_, OnNode<SandboxStatus>>] = &[
            ("NAMESPACE", &|pod| pod.item.name.namespace.clone()),
            ("POD", &|pod| pod.item.name.pod.clone()),
            ("NODE", &|pod| pod.node.clone()),
            ("FLOWS", &|pod| pod.item.flows.to_string()),
            ("HELD", &|pod| yes_no(pod.item.held)),
            ("GATE", &|pod| label(pod.item.gate)),
        ];
        let text = (!pods.is_empty()).then(|| table_of(columns, &pods));
        self.show(&json!({"pods": pods, "unanswered": unanswered}), text)
    }

    async fn doctor(self) -> anyhow::Result<()> {
        let (agents, mut nodes) = (Agents::find(&self.cluster, self.access).await?, Vec::new());
        let unanswered = agents
            .ask_all(NodeStatus::ROUTE, |node, status| nodes.push(Health::of(node, &status)))
            .await;
        for Unanswered { node, problem, .. } in unanswered {
            nodes.push(Health::unseen(node, Level::Fail, problem));
        }
        for node in agents.nodes_without_agent().await {
            nodes.push(Health::unseen(node, Level::Warn, "it has no agent pod".to_owned()));
        }
        nodes.sort_by(|a, b| (b.health, &a.node).cmp(&(a.health, &b.node)));
        let columns: &[Column<'_, Health>] = &[
            ("NODE", &|one| one.node.clone()),
            ("HEALTH", &|one| label(one.health)),
            ("VERSION", &|one| one.version.clone()),
            ("SANDBOXES", &|one| one.sandboxes.map(|count| count.to_string()).unwrap_or_default()),
            ("PROBLEMS", &|one| one.problems.join("; ")),
        ];
        let text = table_of(columns, &nodes);
        self.show(&json!({"nodes": nodes, "unanswered": []}), Some(text))?;
        let Labels { has_policy, namespaces, .. } = agents.labels().await;
        for (name, value) in namespaces {
            let mistake = Label { value, is_the_pods: false }.mistake(has_policy);
            mistake.inspect(|text| {
                eprintln!("warning: for a pod in {}, {}", Plain(name), Plain(text))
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

    /// `text` is `None` if nothing was found.
    fn show(&self, json: &Value, text: Option<String>) -> anyhow::Result<()> {
        match (self.output, text, &self.namespace) {
            (Output::Json, ..) => return print(format_args!("{json:#}")),
            (_, Some(text), _) => return print(text),
            (_, None, Some(name)) => {
                eprintln!("Nothing found in the namespace {}. -A shows all.", Plain(name))
            }
            (_, None, None) => eprintln!("Nothing found."),
        }
        Ok(())
    }
}

/// Newest first.
async fn find(
    history: &History<'_>,
    namespace: Option<String>,
    subject: &Subject,
) -> anyhow::Result<(Vec<OnNode<Termination>>, Coverage)> {
    let pod = subject.is_pod().then(|| subject.name.clone());
    let mut found = Vec::new();
    let add = |node: &str, item: Termination| {
        if !item.cost.is_partial && subject.includes(&item) {
            found.push(OnNode { node: node.to_owned(), item });
        }
    };
    let coverage = history.for_each(&Selection { namespace, pod, since_ms: None }, add).await?;
    found.sort_by_key(|one| Reverse(one.item.ended_at_ms));
    Ok((found, coverage))
}
