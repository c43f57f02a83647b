//! Waits for a workload's newest rollout, and knows which terminations were its old pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use anyhow::Context;
use drain_api::{termination::Termination, text::Plain};
use drain_pod::owner;
use indicatif::ProgressBar;
use k8s_openapi::{
    api::core::v1::Pod,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ManagedFieldsEntry, ObjectMeta},
};
use serde::Deserialize;
use tokio::time::{self, Instant};

use crate::{
    cluster::{Cluster, path},
    subject::Subject,
};

/// Those for which `kubectl rollout status` works.
const KINDS: [&str; 3] = ["deployment", "statefulset", "daemonset"];

const POLL: Duration = Duration::from_secs(1);

/// An agent has a pod's record before the pod goes, but its Event comes later.
const RECORDS_LAG: Duration = Duration::from_secs(5);

/// The API server's times are rounded down to seconds, and a node's clock may differ a little.
const CLOCK_SLACK_MS: u64 = 1000;

#[derive(Deserialize)]
struct Controller {
    metadata: ObjectMeta,
    spec: ControllerSpec,
}

#[derive(Deserialize)]
struct ControllerSpec {
    selector: LabelSelector,
}

#[derive(Default)]
pub struct Rollout {
    /// When its template was last changed, in Unix time.
    began_at_ms: u64,
    /// It replaced nothing, because the workload was new.
    pub is_the_first: bool,
    /// The pods that were there at the last look, by UID.
    present: BTreeMap<String, Member>,
    /// The pods that were seen to go, and those of them whose records have been found.
    gone: BTreeMap<String, Member>,
    recorded: BTreeSet<String>,
    /// Why it is not complete.
    problem: Option<String>,
    paused: Duration,
}

/// One of the workload's pods.
struct Member {
    name: String,
    revision: Option<String>,
    is_terminating: bool,
    has_network: bool,
}

impl Rollout {
    /// A `timeout` of 0 is none.
    pub async fn await_end(
        cluster: &Cluster,
        namespace: &str,
        subject: &Subject,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let kind = KINDS.into_iter().find(|kind| subject.has_kind(kind));
        let kind = kind.context("--wait takes a Deployment, a StatefulSet or a DaemonSet")?;
        let name = String::from_iter(form_urlencoded::byte_serialize(subject.name.as_bytes()));
        let object = path("apis/apps/v1", Some(namespace), &format!("{kind}s/{name}"));
        let Controller { metadata, spec } = cluster
            .get(&object)
            .await
            .with_context(|| format!("cannot get {subject} in {namespace}"))?;
        let labels = spec.selector.match_labels.iter().flatten();
        let selector =
            Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(",");
        let (pods, workload) = (path("api/v1", Some(namespace), "pods"), format!("{kind}/{name}"));

        let mut rollout = Self::of(&metadata);
        let (progress, began) = (ProgressBar::new_spinner(), Instant::now());
        let (mut status, mut is_rolled_out) =
            (pin!(cluster.await_rollout(namespace, &workload)), false);
        loop {
            let listed = cluster.list(&pods, &[("labelSelector", &selector)]).await;
            let mut listed: Vec<Pod> = listed.context("cannot list its pods")?;
            listed.retain(|pod| subject.is(&owner::workload(&pod.metadata)));
            rollout.see(&listed);
            let (ended, ending) = (rollout.gone.len(), rollout.ending());
            if is_rolled_out && ending == 0 {
                break;
            }
            if !timeout.is_zero() && began.elapsed() >= timeout {
                rollout.problem =
                    Some(format!("the rollout did not end within {timeout:?}: raise --timeout"));
                break;
            }
            progress.set_message(format!(
                "waiting for {}: {ended} old pods have gone, and {ending} are ending",
                Plain(subject)
            ));
            tokio::select! {
                result = &mut status, if !is_rolled_out => {
                    is_rolled_out = true;
                    rollout.problem = result.err().map(|error| format!("the rollout did not complete: {error:#}"));
                }
                () = time::sleep(POLL) => {}
            }
        }
        progress.finish_and_clear();
        Ok(rollout)
    }

    fn of(workload: &ObjectMeta) -> Self {
        let sets_template = |entry: &&ManagedFieldsEntry| {
            entry.fields_v1.as_ref().is_some_and(|it| it.0["f:spec"].get("f:template").is_some())
        };
        let entries = workload.managed_fields.iter().flatten().filter(sets_template);
        let changed = entries.filter_map(|entry| entry.time.as_ref()).max();
        let revision = workload
            .annotations
            .as_ref()
            .and_then(|all| all.get("deployment.kubernetes.io/revision"));
        Self {
            began_at_ms: changed.and_then(|at| at.0.as_millisecond().try_into().ok()).unwrap_or(0),
            is_the_first: workload.generation == Some(1)
                && revision.is_none_or(|number| number == "1"),
            ..Self::default()
        }
    }

    fn see(&mut self, pods: &[Pod]) {
        let member = |Pod { metadata, status, .. }: &Pod| {
            let (uid, before) = metadata.uid.as_ref().map(|uid| (uid, self.present.get(uid)))?;
            let has_address = status.as_ref().is_some_and(|status| status.pod_ip.is_some());
            let member = Member {
                name: metadata.name.clone()?,
                revision: owner::revision(metadata).map(str::to_owned),
                is_terminating: metadata.deletion_timestamp.is_some(),
                has_network: has_address || before.is_some_and(|it| it.has_network),
            };
            Some((uid.clone(), member))
        };
        let now = BTreeMap::from_iter(pods.iter().filter_map(member));
        let before = std::mem::replace(&mut self.present, now);
        let gone = before
            .into_iter()
            .filter(|(uid, pod)| pod.has_network && !self.present.contains_key(uid));
        self.gone.extend(gone);
    }

    fn ending(&self) -> usize {
        self.present.values().filter(|pod| pod.is_terminating).count()
    }

    /// Whether a termination of the workload was one of the old pods. Those that went before the
    /// first look are known by their time.
    pub fn claims(&mut self, termination: &Termination) -> bool {
        let (uid, was_seen) =
            (&termination.name.uid, self.gone.contains_key(&termination.name.uid));
        self.recorded.extend(was_seen.then(|| uid.clone()));
        let ended_at_ms =
            termination.cost.timeline.deleted_at_ms.unwrap_or(termination.ended_at_ms);
        let revision = &termination.cost.template.revision;
        // The rollout before may have ended in the same second. Its old pods were of another revision.
        let is_of_old_pods =
            self.gone.is_empty() || self.gone.values().any(|pod| pod.revision == *revision);
        let is_recent = ended_at_ms >= self.began_at_ms + CLOCK_SLACK_MS
            || (ended_at_ms + CLOCK_SLACK_MS >= self.began_at_ms && is_of_old_pods);
        // A rollout that is partitioned, or not complete, leaves pods of several revisions.
        let is_new = revision.is_some()
            && self.problem.is_none()
            && !self.present.is_empty()
            && self.present.values().all(|pod| pod.revision == *revision);
        (was_seen || is_recent) && !is_new
    }

    pub fn may_get_more_records(&self) -> bool {
        self.recorded.len() < self.gone.len() && self.paused < RECORDS_LAG
    }

    pub async fn pause(&mut self) {
        self.paused += POLL;
        time::sleep(POLL).await;
    }

    /// Why the records that were claimed may not be all.
    pub fn gaps(&self) -> Vec<String> {
        let unrecorded = self.gone.iter().find(|(uid, _)| !self.recorded.contains(*uid));
        let missing = unrecorded.map(|(_, Member { name, .. })| {
            let count = self.gone.len() - self.recorded.len();
            format!("{count} old pods left no record, among them {name}: `kubectl cni-drain doctor` names nodes with no agent")
        });
        self.problem.iter().cloned().chain(missing).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_the_newest_rollouts_old_pods_are_judged_and_each_needs_a_record() {
        let entry = |time, fields| json!({"time": format!("1970-01-01T00:{time}:00Z"), "fieldsV1": {"f:spec": fields}});
        let fields =
            [entry("10", json!({"f:template": {}})), entry("20", json!({"f:replicas": {}}))];
        let mut rollout = Rollout::of(&from_value(json!({"managedFields": fields})).unwrap());
        let pod = |uid, hash| {
            let metadata = json!({"uid": uid, "name": uid, "labels": {"pod-template-hash": hash}});
            from_value(json!({"metadata": metadata, "status": {"podIP": "192.0.2.1"}})).unwrap()
        };
        rollout.see(&[pod("seen", "old"), pod("lost", "old")]);
        rollout.see(&[pod("next", "new")]);
        for (uid, revision, minute, expected) in [
            ("seen", "old", 11, true),
            ("early", "old", 10, true),
            ("of-the-rollout-before", "older", 10, false),
            ("evicted", "old", 9, false),
            ("scaled-down", "new", 12, false),
        ] {
            let record = json!({
                "uid": uid, "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": minute * 60_000,
                "template": {"revision": revision},
            });
            assert_eq!(rollout.claims(&from_value(record).unwrap()), expected, "{uid}");
        }
        assert!(rollout.gaps()[0].starts_with("1 old pods left no record, among them lost"));
    }
}
