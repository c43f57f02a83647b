//! Finds the pod templates in a manifest. Pure.

use std::{borrow::Cow, collections::HashMap};

use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::{
    manifest::{self, Change, Node, Problem},
    workload::Kind,
};

/// One workload of the manifest.
pub struct Found<'a> {
    pub kind: &'static Kind,
    pub name: &'a str,
    /// It has only a name, unless the manifest has defined it before. Then it may ask for a mesh.
    pub namespace: ObjectMeta,
    pub object: Node<'a>,
    /// As admission would be shown it.
    pub pod: Pod,
}

type Visited = Result<Option<Change>, Problem>;

/// Gives `input` with the change that `visit` asks for in each template.
pub fn edit(
    input: &[u8],
    visit: impl FnMut(Found<'_>) -> Visited,
) -> anyhow::Result<Cow<'_, [u8]>> {
    let mut walk = Walk { namespaces: HashMap::new(), visit };
    manifest::edit(input, |root| walk.object(root, ("", "")))
}

struct Walk<F> {
    namespaces: HashMap<String, ObjectMeta>,
    visit: F,
}

impl<F: FnMut(Found<'_>) -> Visited> Walk<F> {
    /// The items of a list such as a DeploymentList have their version and kind from that.
    fn object(&mut self, object: Node<'_>, implied: (&str, &str)) -> Visited {
        let api_version = object.text("apiVersion").unwrap_or(implied.0);
        let kind = object.text("kind").unwrap_or(implied.1);
        let metadata = object.get("metadata");
        let [name, namespace] = ["name", "namespace"]
            .map(|key| metadata.and_then(|node| node.text(key)).unwrap_or_default());
        if let Some(metadata) = metadata.filter(|_| kind == "Namespace") {
            self.namespaces.extend(metadata.read().map(|read| (name.to_owned(), read)));
            return Ok(None);
        }
        if let Some((of_items, items)) = kind.strip_suffix("List").zip(object.get("items")) {
            let mut changes = Vec::new();
            for (index, item) in items.items().enumerate() {
                changes.extend(
                    self.object(item, (api_version, of_items))?.map(|change| (index, change)),
                );
            }
            return Ok((!changes.is_empty()).then(|| Change::Items(changes).under("items")));
        }
        let Some(kind) = Kind::find(api_version, kind) else { return Ok(None) };
        // A Rollout may borrow a Deployment's template, and a patch may have none.
        let template = kind.template.iter().try_fold(object, |node, key| node.get(key));
        let Some(template) = template.filter(|node| node.get("spec").is_some_and(Node::is_map))
        else {
            return Ok(None);
        };
        let pod = kind.pod(template.read::<PodTemplateSpec>()?);
        let known = self.namespaces.get(namespace).cloned().unwrap_or_default();
        let namespace = ObjectMeta { name: Some(namespace.to_owned()), ..known };
        let change = (self.visit)(Found { kind, name, namespace, object, pod })?;
        Ok(change
            .map(|change| kind.template.iter().rev().fold(change, |inner, key| inner.under(key))))
    }
}
