//! What the label would do to the workloads of a cluster or a manifest. It only reads.

mod row;

use std::collections::BTreeMap;

use anyhow::Context;
use drain_api::termination::Workload;
use drain_pod::{
    label::{Label, Mode},
    owner::controller,
};
use k8s_openapi::{
    api::{
        batch::v1::JobTemplateSpec,
        core::v1::{Pod, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, de::IgnoredAny};

use self::row::{Replacement, Surroundings};
pub use self::row::{Row, draw};
use crate::{
    args::PreviewOptions,
    cluster::{Cluster, Object, Refusal, path},
    templates::{self, Found},
    workload::{KINDS, Kind, labelled},
};

/// Any of the kinds that make pods.
#[derive(Deserialize)]
struct Controller {
    metadata: ObjectMeta,
    spec: ControllerSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ControllerSpec {
    template: Option<PodTemplateSpec>,
    job_template: Option<JobTemplateSpec>,
    #[serde(flatten)]
    replacement: Replacement,
}

/// The rows so far, by namespace and workload.
struct Preview<'a> {
    options: &'a PreviewOptions,
    rows: BTreeMap<(String, Workload), Row>,
}

impl Preview<'_> {
    /// With no `--mode`, a namespace that has the label keeps its own.
    fn add(
        &mut self,
        namespace: ObjectMeta,
        workload: Workload,
        pod: &Pod,
        replacement: &Replacement,
    ) {
        let PreviewOptions { subject, rules, .. } = self.options;
        if subject.as_ref().is_some_and(|subject| !subject.is(&workload)) {
            return;
        }
        let own = Label::on(&ObjectMeta::default(), &namespace).filter(Label::is_on);
        let mode = rules.mode.or(own.and_then(|label| label.mode())).unwrap_or(Mode::Enabled);
        let key = (namespace.name.clone().unwrap_or_default(), workload.clone());
        let (policy, namespace) = (&rules.policy(), &labelled(namespace, mode));
        let surroundings = Surroundings { policy, namespace, replacement };
        self.rows.entry(key).or_insert_with(|| Row::new(workload, pod, &surroundings));
    }
}

/// `namespace` is for the workloads that name none.
pub fn of_manifest(
    input: &[u8],
    namespace: &str,
    options: &PreviewOptions,
) -> anyhow::Result<Vec<Row>> {
    let mut preview = Preview { options, rows: BTreeMap::new() };
    templates::edit(input, |Found { kind, name, namespace: mut own, object, pod }| {
        own.name = own.name.filter(|name| !name.is_empty()).or_else(|| Some(namespace.to_owned()));
        let mut replacement: Replacement =
            object.get("spec").and_then(|spec| spec.read().ok()).unwrap_or_default();
        if matches!(kind.name, "Deployment" | "StatefulSet" | "Rollout" | "ReplicaSet") {
            replacement.replicas.get_or_insert(1);
        }
        preview.add(own, workload(kind.name, &Some(name.to_owned())), &pod, &replacement);
        Ok(None)
    })?;
    Ok(preview.rows.into_values().collect())
}

/// `namespace` is `None` for all.
pub async fn of_cluster(
    cluster: &Cluster,
    namespace: Option<&str>,
    options: &PreviewOptions,
) -> anyhow::Result<Vec<Row>> {
    let namespaces = namespaces(cluster, namespace).await?;
    let mut preview = Preview { options, rows: BTreeMap::new() };
    let mut add =
        |object: &ObjectMeta, workload: Workload, pod: &Pod, replacement: &Replacement| {
            let known = object.namespace.as_ref().and_then(|name| namespaces.get(name));
            let own =
                ObjectMeta { name: object.namespace.clone(), ..known.cloned().unwrap_or_default() };
            preview.add(own, workload, pod, replacement);
        };
    for kind in KINDS.iter().filter(|kind| kind.template.first() == Some(&"spec")) {
        let take = |Controller { metadata, spec }| {
            let template =
                spec.template.or_else(|| spec.job_template?.spec.map(|job| job.template));
            if let Some(template) = template.filter(|_| !has_listed_owner(&metadata)) {
                let workload = workload(kind.name, &metadata.name);
                add(&metadata, workload, &kind.pod(template), &spec.replacement);
            }
        };
        let api =
            if kind.group.is_empty() { "api".to_owned() } else { format!("apis/{}", kind.group) };
        let resource = kind.name.to_lowercase() + "s";
        let objects = path(&format!("{api}/{}", kind.version), namespace, &resource);
        match cluster.for_each(&objects, &[], take).await {
            // Argo's kind may not be installed, and then no role grants it.
            Err(error) if kind.name == "Rollout" && is_absent(cluster, &api, &error).await => {}
            listed => listed.with_context(|| format!("cannot list the {resource}"))?,
        }
    }
    let take = |pod: Pod| {
        if !has_listed_owner(&pod.metadata) {
            let of_owner = controller(&pod.metadata)
                .map(|owner| workload(&owner.kind, &Some(owner.name.clone())));
            let workload = of_owner.unwrap_or_else(|| workload("Pod", &pod.metadata.name));
            add(&pod.metadata, workload, &pod, &Replacement::default());
        }
    };
    cluster
        .for_each(&path("api/v1", namespace, "pods"), &[], take)
        .await
        .context("cannot list the pods")?;
    Ok(preview.rows.into_values().collect())
}

async fn namespaces(
    cluster: &Cluster,
    only: Option<&str>,
) -> anyhow::Result<BTreeMap<String, ObjectMeta>> {
    let found: Vec<Object> = match only {
        Some(name) => match cluster.get(path("api/v1", only, "").trim_end_matches('/')).await {
            Err(error) if Refusal::is_forbidden(&error) => {
                eprintln!(
                    "warning: you may not get the namespace {name}, so a mesh that it asks for is not seen"
                );
                Vec::new()
            }
            object => vec![object?],
        },
        None => {
            cluster.list("/api/v1/namespaces", &[]).await.context("cannot list the namespaces")?
        }
    };
    Ok(found
        .into_iter()
        .map(|one| (one.metadata.name.clone().unwrap_or_default(), one.metadata))
        .collect())
}

async fn is_absent(cluster: &Cluster, api: &str, error: &anyhow::Error) -> bool {
    let group = format!("/{api}");
    Refusal::is_not_found(error)
        || cluster.get::<IgnoredAny>(&group).await.is_err_and(|error| Refusal::is_not_found(&error))
}

fn workload(kind: &str, name: &Option<String>) -> Workload {
    Workload { kind: kind.to_owned(), name: name.clone().unwrap_or_default() }
}

/// Then its owner has the row.
fn has_listed_owner(object: &ObjectMeta) -> bool {
    controller(object).is_some_and(|owner| Kind::find(&owner.api_version, &owner.kind).is_some())
}
