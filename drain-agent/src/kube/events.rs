//! Leaves Events on pods.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use drain_api::{record::label, termination::Termination};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, Client};
use tokio::sync::mpsc;
use tracing::{debug, warn};

use super::{
    rate::Rate,
    wording::{PodEvent, Reason},
};
use crate::journal::Notice;

const COMPONENT: &str = "cni-drain";
const INTERVAL: Duration = Duration::from_secs(2);
const BURST: u32 = 50;
const PATIENCE: Duration = Duration::from_secs(10);

/// Hooks that are answered at once do not overlap, and yet belong to one stop of their pod.
const SAME_STOP: Duration = Duration::from_secs(2);

/// Returns only when nobody can send a notice any more.
pub async fn send_events(client: Client, host: String, mut notices: mpsc::Receiver<Notice>) {
    let mut recorder = Recorder::new(client, Some(host));
    let mut lately: HashMap<_, Instant> = HashMap::new();
    while let Some(notice) = notices.recv().await {
        let is_of_hooks = matches!(notice, Notice::GateOpened(_));
        // With no UID it is no pod of the cluster's.
        let Some(event) = PodEvent::of(notice).filter(|event| !event.pod.uid.is_empty()) else {
            continue;
        };
        lately.retain(|_, at| at.elapsed() < SAME_STOP);
        let key = (event.pod.uid.clone(), event.reason);
        if !is_of_hooks || lately.insert(key, Instant::now()).is_none() {
            recorder.record(event);
        }
    }
}

pub struct Recorder {
    client: Client,
    host: Option<String>,
    /// Apart, so that a flood of good news cannot crowd out a warning.
    normal: Rate,
    warnings: Rate,
    terminations: Rate,
}

impl Recorder {
    pub fn new(client: Client, host: Option<String>) -> Self {
        Self {
            client,
            host,
            normal: Rate::new(INTERVAL, BURST),
            warnings: Rate::new(INTERVAL, BURST),
            terminations: Rate::new(INTERVAL, BURST),
        }
    }

    /// Sends the Event in the background, or drops it if there have been too many.
    fn record(&mut self, event: PodEvent) {
        let rate = match event.reason {
            Reason::Terminated => &mut self.terminations,
            _ if event.is_warning => &mut self.warnings,
            _ => &mut self.normal,
        };
        if rate.take() {
            tokio::spawn(self.send(event));
        } else {
            debug!(pod = %event.pod, "dropped an Event over the rate limit");
        }
    }

    pub fn send(
        &self,
        PodEvent { pod, is_warning, reason, message, record }: PodEvent,
    ) -> impl Future<Output = ()> + use<> {
        let api: Api<Event> = Api::namespaced(self.client.clone(), &pod.namespace);
        let now = Time(Timestamp::now());
        let json = record.and_then(|record| serde_json::to_string(&record).ok());
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{COMPONENT}-")),
                annotations: json.map(|json| [(Termination::ANNOTATION.to_owned(), json)].into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".to_owned()),
                kind: Some("Pod".to_owned()),
                namespace: Some(pod.namespace.clone()),
                name: Some(pod.pod.clone()),
                uid: Some(pod.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some(if is_warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(label(reason)),
            message: Some(message),
            source: Some(EventSource {
                component: Some(COMPONENT.to_owned()),
                host: self.host.clone(),
            }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Event::default()
        };
        async move {
            match tokio::time::timeout(PATIENCE, api.create(&Default::default(), &event)).await {
                Ok(Ok(_)) => {}
                // A namespace that is being deleted takes no Events, and has nobody to read them.
                Ok(Err(error)) if error.to_string().contains("being terminated") => {}
                Ok(Err(error)) => warn!(%pod, "cannot leave an Event: {error}"),
                Err(_) => warn!(%pod, "cannot leave an Event: the API server does not answer"),
            }
        }
    }
}
