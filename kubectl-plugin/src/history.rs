//! Gathers terminations: from each agent that answers, and for all other nodes from the Events.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use drain_api::{
    termination::{Selection, Termination, Terminations},
    text::Plain,
    time::unix_millis,
};
use drain_pod::report::Labels;
use k8s_openapi::api::core::v1::Event;

use crate::{
    agents::{Agents, Unanswered},
    args::ClusterOptions,
    cluster::{Cluster, Refusal, path},
};

const LIMITS_OF_EVENTS: &str = "Events last an hour by default, and leave out pods that had no hook and no client, and some of a large burst";

pub struct History<'a> {
    cluster: &'a Cluster,
    /// Or why they may not be asked.
    agents: Result<Agents<'a>, String>,
}

/// How complete an answer is.
#[derive(Default)]
pub struct Coverage {
    pub unanswered: Vec<Unanswered>,
    /// The nodes that are known only from their Events.
    pub from_events: BTreeSet<String>,
    /// Why no agent was asked.
    denial: Option<String>,
}

impl<'a> History<'a> {
    pub async fn find(cluster: &'a Cluster, access: &ClusterOptions) -> anyhow::Result<Self> {
        let agents = match Agents::find(cluster, access).await {
            Err(error) if Refusal::is_forbidden(&error) => Err(format!("{error:#}")),
            found => Ok(found?),
        };
        Ok(Self { cluster, agents })
    }

    /// `None` where the agents cannot say whether there is a policy.
    pub async fn labels(&self) -> Option<Labels> {
        Some(self.agents.as_ref().ok()?.labels().await)
    }

    pub async fn for_each(
        &self,
        selection: &Selection,
        mut take: impl FnMut(&str, Termination),
    ) -> anyhow::Result<Coverage> {
        let (mut coverage, mut answered) = (Coverage::default(), BTreeSet::new());
        match &self.agents {
            Ok(agents) => {
                let add = |node: &str, answer: Terminations| {
                    answered.insert(node.to_owned());
                    answer.terminations.into_iter().for_each(|one| take(node, one));
                };
                coverage.unanswered = agents.ask_all(&selection.to_target(), add).await;
            }
            Err(denial) => coverage.denial = Some(denial.clone()),
        }
        if answered.is_empty() && coverage.unanswered.iter().all(|one| one.is_forbidden) {
            let denial = coverage.unanswered.drain(..).next().map(|one| one.problem);
            coverage.denial = coverage.denial.or(denial);
        }
        let recorded = match (self.in_events(selection, &answered).await, &coverage.denial) {
            (Err(error), Some(denial)) => {
                return Err(error).context(format!("{denial}; and cannot list Events instead"));
            }
            (recorded, _) => recorded.unwrap_or_default(),
        };
        for (node, termination) in recorded {
            take(&node, termination);
            coverage.from_events.insert(node);
        }
        if answered.is_empty() && coverage.denial.is_none() && coverage.from_events.is_empty() {
            coverage.warn();
            ensure!(coverage.unanswered.is_empty(), "no node has answered");
        }
        Ok(coverage)
    }

    /// Each with its node.
    async fn in_events(
        &self,
        selection: &Selection,
        answered: &BTreeSet<String>,
    ) -> anyhow::Result<Vec<(String, Termination)>> {
        let events = path("api/v1", selection.namespace.as_deref(), "events");
        let now_ms = unix_millis();
        let mut found: BTreeMap<_, (String, Termination)> = BTreeMap::new();
        let add = |event: Event| {
            let Some((node, one)) = record_in(&event).filter(|(node, _)| !answered.contains(node))
            else {
                return;
            };
            // Several Events may carry one record, and the last has all of it.
            let key = (one.name.clone(), one.ended_at_ms, one.cost.is_partial);
            let has_ended = |one: &Termination| one.cost.timeline.sigkill.is_some();
            if selection.includes(&one.name, now_ms.saturating_sub(one.ended_at_ms))
                && !found.get(&key).is_some_and(|(_, known)| has_ended(known))
            {
                found.insert(key, (node, one));
            }
        };
        self.cluster.for_each(&events, &[("fieldSelector", "source=cni-drain")], add).await?;
        Ok(found.into_values().collect())
    }
}

/// Whoever may create Events can write one, so it counts only for its own namespace.
fn record_in(event: &Event) -> Option<(String, Termination)> {
    let record: Termination =
        serde_json::from_str(event.metadata.annotations.as_ref()?.get(Termination::ANNOTATION)?)
            .ok()?;
    let node = event.source.as_ref()?.host.clone()?;
    (*event.metadata.namespace.as_ref()? == record.name.namespace).then_some((node, record))
}

impl Coverage {
    /// Why terminations may be missing.
    pub fn gap(&self) -> Option<String> {
        (!self.unanswered.is_empty())
            .then(|| "not every node has answered: `kubectl cni-drain doctor` says why".to_owned())
    }

    /// Whether some terminations are known only from Events, which leave some out.
    pub fn rests_on_events(&self) -> bool {
        self.denial.is_some() || !self.from_events.is_empty()
    }

    pub fn warn(&self) {
        for Unanswered { node, problem, .. } in &self.unanswered {
            let how = if self.from_events.contains(node) {
                "known only from its Events"
            } else {
                "left out"
            };
            eprintln!("warning: node {} is {how}: {}", Plain(node), Plain(problem));
        }
        if self.denial.is_some() {
            eprintln!(
                "note: this is from Events alone, as you may not ask the agents. {LIMITS_OF_EVENTS}."
            );
        } else if !self.from_events.is_empty() {
            let nodes = Vec::from_iter(self.from_events.iter().map(String::as_str)).join(", ");
            eprintln!("note: for {}, this is from Events. {LIMITS_OF_EVENTS}.", Plain(nodes));
        }
    }
}
