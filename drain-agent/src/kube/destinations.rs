//! Asks the API server where the clients of terminating pods could go.
//!
//! It makes one request at a time, and the hooks that are due together share each answer. It watches
//! nothing: in a large rollout every change to an EndpointSlice would go to every terminating pod's node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use drain_core::protocol::Fault;
use drain_pod::destination::{Destination, Endpoints, Service, Successor};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{self, ServiceSpec},
        discovery::v1::{Endpoint, EndpointSlice},
    },
    apimachinery::pkg::apis::meta::v1::ListMeta,
};
use kube::{Api, Client, Resource, api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use crate::{gate::DestinationQuery, journal::metrics::Metrics};

/// For one request. To give up on a busy server and ask again would only add to its work.
const PATIENCE: Duration = Duration::from_secs(10);

const AFTER_FAILURE: Duration = Duration::from_secs(3);

/// A Service is read again after this long for each other ready endpoint that it has. So a large one,
/// whose answer is long and hardly changes, is read once.
const PAUSE_PER_ENDPOINT: Duration = Duration::from_millis(100);
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// While an answer does not show the pod's deletion yet, the pause starts at this and doubles.
const FIRST_STALE_PAUSE: Duration = Duration::from_millis(100);

/// A page is in memory whole.
const SERVICES_PER_PAGE: u32 = 500;

// Only what is needed of each answer. The metadata of a whole object takes many times as much memory.

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Vec<T>,
}

#[derive(Deserialize)]
struct ServiceItem {
    metadata: Named,
    spec: ServiceSpec,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct SliceItem {
    endpoints: Option<Vec<Endpoint>>,
}

struct Asker {
    query: DestinationQuery,
    /// Those that select its pod. `None` until they have been listed.
    services: Option<Vec<Service>>,
    /// Whether its pod's Deployment has the strategy `Recreate`. `None` until that has been read.
    is_recreated: Option<bool>,
    stale_pause: Duration,
    due: Instant,
}

impl Asker {
    /// Another may have found the same pod's Services.
    fn new(query: DestinationQuery, others: &[Self], due: Instant) -> Self {
        let must_read = query.asks_for_successor && query.backend.deployment.is_some();
        let mut of_same_pod = others.iter().filter(|other| other.query.is_of_same_pod(&query));
        Self {
            services: of_same_pod.find_map(|other| other.services.clone()),
            query,
            is_recreated: (!must_read).then_some(false),
            stale_pause: FIRST_STALE_PAUSE,
            due,
        }
    }

    /// What could not be read is taken to stand in the way.
    fn fail(&mut self, again: Instant) {
        self.due = again;
        self.publish_successor();
    }

    fn publish_successor(&self) {
        let DestinationQuery { backend, answers, .. } = &self.query;
        answers.send_modify(|last| {
            if last.successor == Successor::Unknown {
                last.judge_successor(backend, self.is_recreated.unwrap_or(true));
            }
        });
    }
}

/// Returns only when no hook can ask any more.
pub async fn answer_destinations(
    client: Client,
    metrics: Arc<Metrics>,
    mut queries: mpsc::UnboundedReceiver<DestinationQuery>,
) {
    let mut askers: Vec<Asker> = Vec::new();
    loop {
        let (next, mut new) = (askers.iter().map(|asker| asker.due).min(), Vec::new());
        tokio::select! {
            count = queries.recv_many(&mut new, usize::MAX) => if count == 0 { return },
            () = time::sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
        let now = Instant::now();
        for query in new {
            // From now on, all who ask about one pod share each answer.
            let of_same_pod = askers.iter_mut().filter(|other| other.query.is_of_same_pod(&query));
            of_same_pod.for_each(|other| other.due = now);
            askers.push(Asker::new(query, &askers, now));
        }
        askers.retain(|asker| !asker.query.answers.is_closed());

        let mut by_namespace: BTreeMap<String, Vec<&mut Asker>> = BTreeMap::new();
        for asker in askers.iter_mut().filter(|asker| asker.due <= now) {
            by_namespace.entry(asker.query.namespace.clone()).or_default().push(asker);
        }
        for (namespace, mut due) in by_namespace {
            // Each keeps the last answer that it had.
            if let Err(error) = answer(&client, &namespace, &mut due).await {
                let problem =
                    format_args!("cannot tell where clients in {namespace} could go: {error:#}");
                metrics.fault(Fault::Api, problem);
                let again = Instant::now() + AFTER_FAILURE;
                due.into_iter().for_each(|asker| asker.fail(again));
            }
        }
    }
}

async fn answer(client: &Client, namespace: &str, askers: &mut [&mut Asker]) -> anyhow::Result<()> {
    read_strategies(client, namespace, askers).await?;
    find_services(client, namespace, askers).await?;
    let services = askers.iter().flat_map(|asker| asker.services.iter().flatten());
    let mut endpoints = BTreeMap::new();
    for name in BTreeSet::from_iter(services.map(|service| service.name.clone())) {
        let found = list_endpoints(client, namespace, &name).await?;
        endpoints.insert(name, found);
    }
    let now = Instant::now();
    for asker in askers {
        let Asker { query, services, is_recreated, stale_pause, due } = &mut **asker;
        let DestinationQuery { backend, answers, .. } = query;
        let (mut destination, mut fewest) = (Destination::default(), u32::MAX);
        for service in services.iter().flatten() {
            let endpoints = &endpoints[&service.name];
            destination.add(backend, service, endpoints);
            fewest = fewest.min(backend.count_others(&service.spec, endpoints) as u32);
        }
        destination.judge_successor(backend, *is_recreated == Some(true));
        let mut pause = (PAUSE_PER_ENDPOINT * fewest.min(1000)).max(LEAST_PAUSE);
        if destination.endpoints == Endpoints::Unknown {
            pause = pause.min(*stale_pause);
            *stale_pause = pause * 2;
        }
        answers.send_if_modified(|last| std::mem::replace(last, destination) != *last);
        *due = now + pause;
    }
    Ok(())
}

/// It comes first, because it is quick and can end a wait.
async fn read_strategies(
    client: &Client,
    namespace: &str,
    askers: &mut [&mut Asker],
) -> anyhow::Result<()> {
    let (deployments, mut read) =
        (Api::<Deployment>::namespaced(client.clone(), namespace), BTreeMap::new());
    for asker in askers.iter_mut().filter(|asker| asker.is_recreated.is_none()) {
        let name = asker.query.backend.deployment.clone().unwrap_or_default();
        if !read.contains_key(&name) {
            let found =
                patiently(deployments.get_opt(&name)).await.context("cannot get a Deployment")?;
            let strategy = found.and_then(|deployment| deployment.spec?.strategy?.type_);
            read.insert(name.clone(), strategy.as_deref() == Some("Recreate"));
        }
        asker.is_recreated = Some(read[&name]);
        if read[&name] || !asker.query.backend.has_exclusive_claim() {
            asker.publish_successor();
        }
    }
    Ok(())
}

/// No selector finds the Services of a pod, so all in its namespace are read, once for each pod.
async fn find_services(
    client: &Client,
    namespace: &str,
    askers: &mut [&mut Asker],
) -> anyhow::Result<()> {
    let new = askers.iter_mut().filter(|asker| asker.services.is_none());
    let mut found = Vec::from_iter(new.map(|asker| (asker, Vec::new())));
    let mut next = (!found.is_empty()).then(|| ListParams::default().limit(SERVICES_PER_PAGE));
    while let Some(params) = next {
        let page = list::<v1::Service, ServiceItem>(client, namespace, &params).await?;
        for (asker, services) in &mut found {
            let selecting =
                page.items.iter().filter(|it| asker.query.backend.is_selected_by(&it.spec));
            services.extend(
                selecting
                    .map(|it| Service { name: it.metadata.name.clone(), spec: it.spec.clone() }),
            );
        }
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        next = token.map(|token| params.continue_token(&token));
    }
    found.into_iter().for_each(|(asker, services)| asker.services = Some(services));
    Ok(())
}

/// From the API server's cache.
async fn list_endpoints(
    client: &Client,
    namespace: &str,
    service: &str,
) -> anyhow::Result<Vec<Endpoint>> {
    let params =
        ListParams::default().labels(&format!("kubernetes.io/service-name={service}")).match_any();
    let slices = list::<EndpointSlice, SliceItem>(client, namespace, &params).await?.items;
    Ok(slices.into_iter().flat_map(|slice| slice.endpoints).flatten().collect())
}

async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
    client: &Client,
    namespace: &str,
    params: &ListParams,
) -> anyhow::Result<Page<T>> {
    let request = Request::new(K::url_path(&(), Some(namespace))).list(params)?;
    patiently(client.request(request))
        .await
        .with_context(|| format!("cannot list {}", K::plural(&())))
}

async fn patiently<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(time::timeout(PATIENCE, request).await??)
}
