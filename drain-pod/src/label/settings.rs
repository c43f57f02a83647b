//! The annotations in which a pod's owner gives settings.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::spec::entry;

/// Annotate a pod with parameters for the gate that the label or `inject` gives it, as a query or one on
/// each line.
pub const PARAMETERS: &str = "cni-drain/gate-parameters";

/// Annotate a pod with `true` to have its requests read, for exact counts. It gets no hook.
pub const FOLLOW: &str = "cni-drain/follow";

/// Annotate a pod with the containers to gate, such as `web, nginx`, if its hooks differ and their order
/// does not matter.
pub const CONTAINERS: &str = "cni-drain/gate-containers";

/// A longer query is left out.
pub const LONGEST_QUERY: usize = 512;

/// The pod's own parameters as a query. `None` for one that kubelet could not send.
pub fn typed_query(pod: &ObjectMeta) -> Option<String> {
    let typed = entry(&pod.annotations, PARAMETERS).unwrap_or_default().trim();
    let lines = typed.replace('\r', "").replace('\n', "&");
    let query = lines.strip_prefix('?').unwrap_or(&lines);
    let can_be_sent = query.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'#');
    (can_be_sent && query.len() <= LONGEST_QUERY).then(|| query.to_owned())
}

/// The containers that the pod's owner has named. Empty for none.
pub fn named_containers(pod: &ObjectMeta) -> Vec<&str> {
    let typed = entry(&pod.annotations, CONTAINERS).unwrap_or_default();
    let names = typed.split(|c: char| c == ',' || c == ';' || c.is_ascii_whitespace());
    names.filter(|name| !name.is_empty()).collect()
}
