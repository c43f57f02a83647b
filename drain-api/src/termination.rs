//! What one pod's termination cost. Nothing here names a peer, so it may be served over HTTP.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    doubt::Doubt,
    gate::{GateOutcome, HeldOn, NotMoved, TimeUse},
    obstacle::Obstacle,
    record::{Outcome, PodName},
};

/// What a pod belongs to. Both are empty if the agent never saw the pod's API object.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// A ReplicaSet's Deployment and a Job's CronJob are worked out from their names.
    pub kind: String,
    #[serde(rename = "workload")]
    pub name: String,
}

/// As kubectl writes it, such as `deployment/web`.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.to_lowercase(), self.name)
    }
}

/// The preStop hook that a pod has. Of several, the last in this list counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PreStop {
    /// It has no hook.
    #[default]
    None,
    /// It has a hook of its own that is more than a sleep.
    Script,
    /// Its hook is only a sleep.
    Sleep,
    /// Its hook calls the gate.
    Gate,
}

/// What a terminating pod's connections were seen to carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    Http1,
    Http2,
    Tls,
    /// An HTTP/1 response of unknown length.
    Stream,
    Udp,
    #[serde(other)]
    Other,
}

/// The agent adds this to the plugin's record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cost {
    #[serde(flatten)]
    pub workload: Workload,
    /// The pod has another attachment, whose record has the rest of this.
    #[serde(rename = "partial")]
    pub is_partial: bool,
    /// The requests that it was seen to cut. Like the other counts, it is `None` if it was not measured.
    pub requests_cut: Option<u64>,
    /// The connections and datagrams of clients that it was seen to refuse.
    pub connections_refused: Option<u64>,
    /// Refused connections that may have been a monitor's, or a harmless redial.
    pub refusals_in_doubt: u64,
    /// The cut requests that their clients dropped at our GOAWAY.
    pub requests_dropped: u64,
    /// A guess: connections that ended in use, and whose requests could not be seen.
    pub connections_cut: Option<u64>,
    /// What its connections were seen to carry.
    pub protocols: Vec<Protocol>,
    /// What the requests and connections that it cut were in.
    pub cut_protocols: Vec<Protocol>,
    /// It had the filters, which read HTTP.
    #[serde(rename = "followed")]
    pub was_followed: bool,
    /// The deletion allowed less time than the pod's spec asks for.
    #[serde(rename = "forced")]
    pub was_forced: bool,
    pub timeline: Timeline,
    pub pre_stop: PreStop,
    /// Its containers' hooks are not all alike.
    #[serde(rename = "hooksDiffer")]
    pub do_hooks_differ: bool,
    /// Why the label would leave it alone, whatever its hooks are.
    pub left_alone_because: Option<String>,
    /// The grace period that the pod's spec asks for.
    pub grace_seconds: Option<u64>,
    /// Where its node's gates listen.
    pub gate_port: Option<u16>,
    /// The value of the pod's own label `cni-drain/gate`.
    pub label: Option<String>,
    /// For a hook that is only a sleep.
    pub sleep: Option<SleepUse>,
    /// For a hook that is the gate.
    pub gate: Option<GateUse>,
    /// For a labelled pod that kept its own hook.
    pub moved: Option<Moved>,
    /// Why it may have failed more clients. It is empty if the counts are exact, and `None` in the records
    /// of releases before 0.4.0.
    pub doubts: Option<Vec<Doubt>>,
    pub template: Template,
}

/// What it takes to tell which rollout a pod was of, and to write a patch for its workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    /// The hash by which its controller knows its template.
    pub revision: Option<String>,
    /// Only sleeps and gates.
    pub hooks: Vec<ContainerHook>,
    /// Its annotation `cni-drain/gate-parameters`, as a query.
    pub gate_parameters: String,
    /// It has its gate from the label or from `inject`.
    #[serde(rename = "injected")]
    pub is_injected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerHook {
    pub container: String,
    /// The gate's path, or a sleep such as `sleep|15` or `exec|sleep|15`.
    pub pre_stop: String,
}

/// What became of a labelled pod's clients while its own hook ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Moved {
    pub connections_moved: u64,
    pub not_moved: NotMoved,
}

/// In Unix time. Each is `None` if it did not happen, or was not seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Timeline {
    pub deleted_at_ms: Option<u64>,
    /// When a connection, request or datagram last came, or data last passed on a client's connection.
    pub last_arrival_at_ms: Option<u64>,
    pub hook_answered_at_ms: Option<u64>,
    /// When DEL began, which follows the containers' end at once.
    pub containers_ended_at_ms: Option<u64>,
    /// Whether it took a SIGKILL to stop a container.
    pub sigkill: Option<bool>,
    pub hold_ended_at_ms: Option<u64>,
    /// When the pod left the API.
    pub gone_at_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SleepUse {
    pub sleep_ms: u64,
    /// How long it slept after its last arrival.
    pub idle_ms: u64,
    /// Traffic went on to the end of the sleep.
    pub outlasted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GateUse {
    pub outcome: GateOutcome,
    pub connections_served: u64,
    /// How much sooner it answered than the sleep that the pod had before.
    pub saved_ms: u64,
    #[serde(flatten)]
    pub time: TimeUse,
    pub held_on: Option<HeldOn>,
    /// Why its clients were not moved at once.
    pub obstacle: Option<Obstacle>,
    /// The HTTP connections that were in use, and that it had no means to move.
    pub unmovable: u64,
}

impl Cost {
    pub fn failed_requests(&self) -> u64 {
        self.requests_cut.unwrap_or(0).saturating_add(self.connections_refused.unwrap_or(0))
    }

    /// The worst first.
    pub fn doubts(&self) -> &[Doubt] {
        match &self.doubts {
            Some(doubts) => doubts,
            None if self.is_partial => &[],
            None => &[Doubt::NotMeasured],
        }
    }

    /// Why its clients were not moved at once, by the gate or beside its own hook.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        let of_gate = self.gate.as_ref().and_then(|gate| gate.obstacle.as_ref());
        of_gate.or(self.moved.as_ref().and_then(|moved| moved.not_moved.obstacle.as_ref()))
    }

    /// The HTTP connections that there was no means to move, by the gate or beside its own hook.
    pub fn unmovable(&self) -> u64 {
        let beside_hook = self.moved.as_ref().map_or(0, |moved| moved.not_moved.unmovable());
        self.gate.as_ref().map_or(beside_hook, |gate| gate.unmovable)
    }

    /// In words, to follow "it".
    pub fn failures(&self) -> String {
        let known = |count: Option<u64>| count.map_or("?".to_owned(), |count| count.to_string());
        let Some(cut) = self.requests_cut else { return "was not watched for failures".to_owned() };
        let seen = format!(
            "was seen to cut {cut} requests and refuse {} connections",
            known(self.connections_refused)
        );
        match self.doubts.iter().flatten().next() {
            None => seen,
            Some(doubt) => format!("{seen}, and may have failed more, as {doubt}"),
        }
    }
}

impl Timeline {
    /// From the deletion to the end of the hold.
    pub fn duration_ms(&self) -> Option<u64> {
        Some(self.hold_ended_at_ms?.saturating_sub(self.deleted_at_ms?))
    }

    pub fn hold_ms(&self) -> Option<u64> {
        Some(self.hold_ended_at_ms?.saturating_sub(self.containers_ended_at_ms?))
    }
}

impl SleepUse {
    /// The sleep starts a little after the deletion, so its last second is in doubt.
    const MARGIN_MS: u64 = 1000;

    pub fn new(sleep_ms: u64, last_arrival_after_ms: u64) -> Self {
        let idle_ms = sleep_ms.saturating_sub(last_arrival_after_ms);
        Self {
            sleep_ms,
            idle_ms,
            outlasted: last_arrival_after_ms > 0 && idle_ms < Self::MARGIN_MS,
        }
    }
}

/// The part of a [`Drain`](crate::drain::Drain) that anyone who can reach the agent may read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Termination {
    #[serde(flatten)]
    pub name: PodName,
    pub outcome: Outcome,
    /// What it wrote and its peers never acknowledged, at DEL or just before.
    pub bytes_lost: u64,
    /// What its peers acknowledged during the hold.
    pub bytes_saved: u64,
    /// DEL did not count the bytes lost and saved.
    #[serde(default, rename = "bytesUnknown")]
    pub are_bytes_unknown: bool,
    pub ended_at_ms: u64,
    #[serde(flatten)]
    pub cost: Cost,
}

impl Termination {
    /// The agent puts this annotation on an Event. It has the pod's record as JSON, for those who cannot ask an
    /// agent.
    pub const ANNOTATION: &str = "cni-drain/termination";

    /// A pod whose API object the agent never saw is its own.
    pub fn workload(&self) -> Workload {
        if self.cost.workload.name.is_empty() {
            return Workload { kind: "Pod".to_owned(), name: self.name.pod.clone() };
        }
        self.cost.workload.clone()
    }
}

/// The answer of [`Selection::ROUTE`], newest first.
#[derive(Serialize, Deserialize)]
pub struct Terminations {
    pub terminations: Vec<Termination>,
}

/// Which terminations a client asks for. `None` means any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// By the node's own clock, which may differ from the client's.
    pub since_ms: Option<u64>,
}

impl Selection {
    pub const ROUTE: &str = "/v1/terminations";

    pub fn to_target(&self) -> String {
        let since = self.since_ms.map(|millis| millis.to_string());
        let all = [("namespace", &self.namespace), ("pod", &self.pod), ("sinceMs", &since)];
        let given = all.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        format!("{}?{query}", Self::ROUTE)
    }

    pub fn from_query(query: &str) -> Result<Self, &'static str> {
        let mut selection = Self::default();
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*key {
                "namespace" => selection.namespace = Some(value.into_owned()),
                "pod" => selection.pod = Some(value.into_owned()),
                "sinceMs" => {
                    selection.since_ms =
                        Some(value.parse().map_err(|_| "sinceMs must be a whole number")?)
                }
                // It may be a newer client's.
                _ => {}
            }
        }
        Ok(selection)
    }

    pub fn includes(&self, name: &PodName, age_ms: u64) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| *namespace == name.namespace)
            && self.pod.as_ref().is_none_or(|pod| *pod == name.pod)
            && self.since_ms.is_none_or(|most| age_ms <= most)
    }
}
