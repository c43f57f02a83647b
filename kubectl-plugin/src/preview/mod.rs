//! What the label would do to the workloads of a cluster. It only reads.

mod row;

use std::collections::BTreeMap;

use anyhow::Context;
use drain_api::termination::Workload;
use drain_pod::{
    label::{Label, LabelRules, Mode},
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
    cluster::{Cluster, Object, Refusal, path},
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

/// `namespace` is `None` for all. With no `mode`, each namespace that has the label keeps its own.
pub async fn rows(
    cluster: &Cluster,
    namespace: Option<&str>,
    mode: Option<Mode>,
    policy: &LabelRules,
) -> anyhow::Result<Vec<Row>> {
    let namespaces = namespaces(cluster, namespace).await?;
    let mut rows = BTreeMap::new();
    let mut add =
        |object: &ObjectMeta, workload: Workload, pod: &Pod, replacement: &Replacement| {
            let name = object.namespace.clone().unwrap_or_default();
            let own = namespaces.get(&name).cloned().unwrap_or_default();
            let own_mode = Label::on(&ObjectMeta::default(), &own)
                .filter(Label::is_on)
                .and_then(|label| label.mode());
            let namespace = labelled(
                ObjectMeta { name: Some(name.clone()), ..own },
                mode.or(own_mode).unwrap_or(Mode::Enabled),
            );
            let surroundings = Surroundings { policy, namespace: &namespace, replacement };
            rows.entry((name, workload.clone()))
                .or_insert_with(|| Row::new(workload, pod, &surroundings));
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
    Ok(rows.into_values().collect())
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
