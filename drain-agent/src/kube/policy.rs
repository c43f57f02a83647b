//! Removes the label's policy, where the chart has made it by a hook.

use anyhow::Context;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::refusal;

/// Any of them may be the one that the cluster serves by now, or none.
const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];

pub async fn remove_policy(name: &str) -> anyhow::Result<()> {
    let client = super::client().await?;
    let objects = [
        ("MutatingAdmissionPolicyBinding", format!("{name}-namespaces")),
        ("MutatingAdmissionPolicyBinding", format!("{name}-pods")),
        ("MutatingAdmissionPolicy", name.to_owned()),
    ];
    for (kind, name) in objects {
        for version in VERSIONS {
            let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", version, kind);
            let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
            match api.delete(&name, &Default::default()).await {
                Err(error) if refusal(&error) == Some(404) => {}
                deleted => drop(deleted.with_context(|| format!("cannot delete {name}"))?),
            }
        }
    }
    Ok(())
}
