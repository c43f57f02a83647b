//! Finds the ports that a pod's spec suggests are only for metrics or health checks.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{ContainerPort, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, Serialize};

use crate::{
    network::{has_cloud_balancer, is_ambient},
    spec::{containers, entry},
};

const SCRAPE_ANNOTATION: &str = "prometheus.io/port";

const PURPOSES: &str = "health healthcheck healthz liveness metric metrics monitoring probe probes prom prometheus readiness telemetry";

/// Words of a port's name that say nothing of its purpose.
const FILLERS: &str = "check envoy http https port tcp";

/// What a pod's spec suggests of its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortHints {
    /// The ports that are named for metrics or health checks.
    pub side_ports: Vec<u16>,
    /// The port that Prometheus is told to scrape.
    pub scraped_port: Option<u16>,
    /// Whether it declares any port that is not in `side_ports`.
    pub has_other_port: bool,
    /// Istio has enrolled it in ambient mode.
    pub is_ambient: bool,
    pub has_cloud_balancer: bool,
}

impl PortHints {
    /// Names are hints, and traffic is evidence. So a port is left out only if no client's request
    /// was ever read there, and the pod serves another.
    pub fn left_out(
        &self,
        mut served: impl Iterator<Item = u16>,
        with_requests: Option<&BTreeSet<u16>>,
    ) -> Vec<u16> {
        let hinted = self.side_ports.iter().copied().chain(self.scraped_port);
        let serves_another = served.any(|port| hinted.clone().all(|other| other != port));
        let with_requests = with_requests.filter(|_| serves_another);
        hinted.filter(|port| with_requests.is_some_and(|ports| !ports.contains(port))).collect()
    }
}

/// The ports that are named so, and the one that Prometheus is told to scrape, unless that has a name
/// of another kind or is the only one declared.
pub fn hints(pod: &ObjectMeta, spec: &PodSpec) -> PortHints {
    let declared: Vec<&ContainerPort> =
        containers(spec).flat_map(|container| container.ports.iter().flatten()).collect();
    let names_of = |number| {
        let same = declared.iter().filter(move |port| port.container_port == i32::from(number));
        same.map(|port| port.name.as_deref())
    };
    let numbers = declared.iter().filter_map(|port| u16::try_from(port.container_port).ok());
    let named =
        numbers.filter(|&number| names_of(number).all(|name| name.is_some_and(is_for_monitoring)));
    let scraped =
        entry(&pod.annotations, SCRAPE_ANNOTATION).and_then(|text| text.trim().parse().ok());
    let scraped = scraped.filter(|&number| {
        let is_only_one = !declared.is_empty() && names_of(number).count() == declared.len();
        !is_only_one && names_of(number).flatten().all(is_for_monitoring)
    });
    let side_ports = Vec::from_iter(named);
    PortHints {
        has_other_port: declared.len() > side_ports.len(),
        side_ports,
        scraped_port: scraped,
        is_ambient: is_ambient(pod),
        has_cloud_balancer: has_cloud_balancer(spec),
    }
}

fn is_for_monitoring(name: &str) -> bool {
    let is_in = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
    let mut words = name.split('-').filter(|word| !is_in(FILLERS, word)).peekable();
    words.peek().is_some() && words.all(|word| is_in(PURPOSES, word))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_port_is_left_out_only_if_nothing_says_that_it_has_another_use() {
        for (ports, annotation, expected) in [
            (&[("http", 80), ("http-metrics", 90), ("healthz", 91)][..], "", (vec![90, 91], None)),
            (&[("metrics-api", 80), ("http", 81), ("https", 82)], "", (vec![], None)),
            (&[("web", 80), ("metrics", 80)], "80", (vec![], None)),
            (&[("web", 80), ("", 90)], " 90", (vec![], Some(90))),
            (&[("web", 80), ("admin", 90)], "80", (vec![], None)),
            (&[("", 80)], "80", (vec![], None)),
            (&[], "90", (vec![], Some(90))),
        ] {
            let port = |&(name, number): &(&str, u16)| json!({"name": (!name.is_empty()).then_some(name), "containerPort": number});
            let spec = json!({"containers": [{"name": "web", "ports": Vec::from_iter(ports.iter().map(port))}]});
            let annotations = [(SCRAPE_ANNOTATION.to_owned(), annotation.to_owned())].into();
            let pod = ObjectMeta { annotations: Some(annotations), ..ObjectMeta::default() };
            let found = hints(&pod, &serde_json::from_value(spec).unwrap());
            assert_eq!((found.side_ports, found.scraped_port), expected, "{ports:?}");
            assert_eq!(found.has_other_port, !ports.is_empty());
        }
    }
}
