//! From Services and their endpoints to what stands in the way of a move.

use drain_api::obstacle::ObstacleKind::{self, *};
use drain_pod::destination::{Backend, Destination, Service, Successor};
use k8s_openapi::api::{core::v1::Pod, discovery::v1::Endpoint};
use serde_json::{Value, from_value, json};

fn backend() -> Backend {
    let pod: Pod = from_value(json!({
        "metadata": {"name": "web-0", "labels": {"app": "web", "tier": "front"}},
        "spec": {
            "nodeName": "node1", "hostname": "web-0", "subdomain": "peers",
            "containers": [{"name": "main", "ports": [{"name": "http", "containerPort": 8080}]}],
        },
    }))
    .unwrap();
    Backend::of(&pod.metadata, &pod.spec.unwrap())
}

fn endpoint(name: &str, conditions: Value) -> Endpoint {
    let pod = json!({"name": name});
    from_value(
        json!({"addresses": [], "nodeName": "node2", "targetRef": pod, "conditions": conditions}),
    )
    .unwrap()
}

fn add(destination: &mut Destination, name: &str, mut spec: Value, other: Option<Value>) {
    let usual = json!([{"port": 80, "targetPort": "http"}]);
    spec.as_object_mut().unwrap().entry("ports").or_insert(usual);
    let mut endpoints = vec![endpoint("web-0", json!({"ready": true}))];
    endpoints.extend(other.map(|conditions| endpoint("web-1", conditions)));
    let service = Service { name: name.to_owned(), spec: from_value(spec).unwrap() };
    destination.add(&backend(), &service, &endpoints);
}

/// At the port that the Service targets, and at another.
fn kinds(destination: &Destination) -> [Option<ObstacleKind>; 2] {
    [8080, 9090].map(|port| Some(destination.obstacle(port)?.why))
}

#[test]
fn each_kind_of_service_has_its_obstacle_at_its_ports() {
    let (ready, alone) = (Some(json!({"ready": true})), Some(NoOtherEndpoint));
    let published = json!({"clusterIP": "None", "publishNotReadyAddresses": true});
    let ports = json!({"ports": [{"port": 9090}, {"port": 8080, "protocol": "UDP"}]});
    for (name, spec, other, expected) in [
        ("web", json!({}), ready.clone(), [None, None]),
        ("web", json!({}), Some(json!({})), [None, None]),
        ("web", json!({}), None, [alone, None]),
        ("web", json!({}), Some(json!({"ready": false})), [alone, None]),
        ("web", ports, None, [None, alone]),
        ("web", json!({"ports": [{"port": 80, "targetPort": 9090}]}), None, [None, alone]),
        ("web", json!({"ports": [{"port": 8080, "targetPort": "grpc"}]}), None, [None, None]),
        ("web", json!({"internalTrafficPolicy": "Local"}), ready.clone(), [alone, None]),
        ("web", json!({"sessionAffinity": "None"}), ready.clone(), [None, None]),
        (
            "web",
            json!({"sessionAffinity": "ClientIP"}),
            ready.clone(),
            [Some(SessionAffinity), None],
        ),
        ("web", json!({"clusterIP": "None"}), ready.clone(), [Some(Headless); 2]),
        ("web", json!({"clusterIP": "None", "ports": []}), None, [alone; 2]),
        ("peers", json!({"clusterIP": "None"}), ready.clone(), [Some(OwnName); 2]),
        ("peers", published.clone(), ready, [Some(Headless); 2]),
        ("web", published.clone(), Some(json!({"ready": true, "serving": false})), [alone; 2]),
        ("web", published, Some(json!({"ready": true, "terminating": true})), [alone; 2]),
    ] {
        let (mut destination, case) = (Destination::default(), format!("{name} {spec} {other:?}"));
        add(&mut destination, name, spec, other);
        assert_eq!(kinds(&destination), expected, "{case}");
        assert_eq!(destination.lacks_an_endpoint(), expected.contains(&alone), "{case}");
    }
    assert_eq!(kinds(&Destination::unknown(&backend())), [Some(Unknown); 2]);
}

#[test]
fn of_several_services_the_one_that_delays_most_is_named() {
    let mut destination = Destination::default();
    add(&mut destination, "canary", json!({}), None);
    add(&mut destination, "dns", json!({"clusterIP": "None"}), Some(json!({})));
    assert_eq!(
        [8080, 9090].map(|port| destination.obstacle(port).unwrap().to_string()),
        ["the Service canary had no other ready endpoint", "the Service dns is headless"]
    );
}

#[test]
fn a_service_selects_the_pod_by_all_of_its_labels() {
    for (spec, expected) in [
        (json!({"selector": {"app": "web"}}), true),
        (json!({"selector": {"app": "web", "tier": "back"}}), false),
        (json!({"selector": {"app": "web", "track": ""}}), false),
        (json!({"selector": {"app": "web"}, "type": "ExternalName"}), false),
        (json!({"selector": {}}), false),
        (json!({}), false),
    ] {
        assert_eq!(
            backend().is_selected_by(&from_value(spec.clone()).unwrap()),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn a_replacement_may_wait_under_recreate_or_for_what_the_last_endpoint_holds() {
    use Successor::{Independent, MayWait};

    let claim = json!({"containers": [], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    let host_port =
        json!({"containers": [{"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}]});
    // With no Service, as its last endpoint, beside another, with no answer, and under `Recreate`.
    for (spec, expected) in [
        (json!({"containers": []}), [Independent, Independent, Independent, Independent, MayWait]),
        (claim, [MayWait, MayWait, Independent, MayWait, MayWait]),
        (host_port, [MayWait, MayWait, Independent, MayWait, MayWait]),
    ] {
        let pod = Backend::of(&Default::default(), &from_value(spec).unwrap());
        let [none, mut last, mut beside] = [(); 3].map(|()| Destination::default());
        add(&mut last, "web", json!({}), None);
        add(&mut beside, "web", json!({}), Some(json!({})));
        let cases = [
            (none, false),
            (last, false),
            (beside.clone(), false),
            (Destination::unknown(&pod), false),
            (beside, true),
        ];
        let judge = |(mut destination, is_recreated): (Destination, bool)| {
            destination.judge_successor(&pod, is_recreated);
            destination.successor
        };
        assert_eq!(cases.map(judge), expected);
    }
}
