//! Makes and removes the label's policy, where its API is one that a Helm release must not name.

use std::{fs, path::Path};

use anyhow::{Context, bail};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams},
};
use serde::Deserialize;

use super::refusal;

/// Any of them may be the one that the cluster serves by now, or none.
const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];

/// The policy or a binding, as the chart writes it. Its spec is the same in every version.
#[derive(Deserialize)]
struct Unversioned {
    kind: String,
    metadata: ObjectMeta,
    spec: serde_json::Value,
}

/// The ClusterRole `owner` is part of the release. The garbage collector removes the objects with it.
pub async fn apply_policy(owner: &str, file: &Path) -> anyhow::Result<()> {
    let read = || anyhow::Ok(serde_json::from_slice::<Vec<Unversioned>>(&fs::read(file)?)?);
    let objects = read().with_context(|| format!("cannot read {}", file.display()))?;
    let client = super::client().await?;
    let role = Api::<ClusterRole>::all(client.clone()).get(owner).await;
    let role = role.with_context(|| format!("cannot get the ClusterRole {owner}"))?;
    for mut object in objects {
        object.metadata.owner_references = Some(role.owner_ref(&()).into_iter().collect());
        let name = object.metadata.name.clone().unwrap_or_default();
        apply(&client, &name, object).await.with_context(|| format!("cannot apply {name}"))?;
    }
    Ok(())
}

async fn apply(client: &Client, name: &str, object: Unversioned) -> anyhow::Result<()> {
    for (resource, api) in apis(client, &object.kind) {
        let mut typed = DynamicObject::new(name, &resource);
        typed.metadata = object.metadata.clone();
        typed.data = serde_json::json!({"spec": object.spec});
        match api.patch(name, &PatchParams::apply("cni-drain").force(), &Patch::Apply(typed)).await
        {
            Err(error) if refusal(&error) == Some(404) => {}
            applied => return Ok(applied.map(drop)?),
        }
    }
    bail!("the cluster serves no {}: turn gate.inject off", object.kind)
}

pub async fn remove_policy(name: &str) -> anyhow::Result<()> {
    let client = super::client().await?;
    let objects = [
        ("MutatingAdmissionPolicyBinding", format!("{name}-namespaces")),
        ("MutatingAdmissionPolicyBinding", format!("{name}-pods")),
        ("MutatingAdmissionPolicy", name.to_owned()),
    ];
    for (kind, name) in objects {
        for (_, api) in apis(&client, kind) {
            match api.delete(&name, &Default::default()).await {
                Err(error) if refusal(&error) == Some(404) => {}
                deleted => drop(deleted.with_context(|| format!("cannot delete {name}"))?),
            }
        }
    }
    Ok(())
}

fn apis(client: &Client, kind: &str) -> [(ApiResource, Api<DynamicObject>); 3] {
    VERSIONS.map(|version| {
        let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", version, kind);
        let resource = ApiResource::from_gvk(&kind);
        let api = Api::all_with(client.clone(), &resource);
        (resource, api)
    })
}
