//! A world's Service: where it sends a client that leaves, and what the agent hears of it.

use drain_pod::destination::{self, Backend, Destination};
use k8s_openapi::{
    api::{
        core::v1::{ServicePort, ServiceSpec},
        discovery::v1::Endpoint,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use crate::{
    manifest::Stored,
    world::{Cause, Client, Ms, NEVER, OwnHook, Port, SECOND, World},
};

/// The agent reads a small Service this often.
const POLL: Ms = SECOND;

/// How long before the end of its sleep a pod moves the clients that it moves late.
pub const LATE: Ms = 3 * SECOND;

/// CoreDNS's default.
pub const USUAL_TTL: Ms = 5 * SECOND;

/// It selects the pod, and targets its first port.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    pub kind: Kind,
    /// When another replica is ready. Often that is before the hook.
    pub other_ready_at: Ms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ClusterIp,
    SessionAffinity,
    /// DNS gives what was true so long before.
    Headless {
        stale_for: Ms,
    },
}

impl World {
    pub fn service_at(&self, port: Port) -> Option<Service> {
        let is_headless = |service: &Service| matches!(service.kind, Kind::Headless { .. });
        self.service.filter(|service| port == self.ports[0] || is_headless(service))
    }

    /// Whether a client that asks DNS now, and no longer hears of this pod, hears of no other either.
    pub fn has_no_address(&self, client: &Client, now: Ms) -> bool {
        self.service_at(client.port).is_some_and(|Service { kind, other_ready_at }| {
            matches!(kind, Kind::Headless { stale_for } if now - stale_for < other_ready_at)
        })
    }

    pub fn keeps_its_hooks(&self) -> bool {
        Stored::with_gate(self).mover.is_some()
    }

    /// From when the manual promises to move the clients of a port.
    pub fn moves_from(&self, port: Port) -> Ms {
        let is_kept = self.keeps_its_hooks();
        let longest = self.containers.iter().map(|one| one.hook.duration()).max().unwrap_or(0);
        let late = match self.containers[0].hook {
            _ if is_kept
                && self.containers.iter().any(|one| matches!(one.hook, OwnHook::Script(_))) =>
            {
                NEVER
            }
            _ if is_kept => longest - LATE,
            OwnHook::None if self.cause == Cause::Deletion => 0,
            _ if self.cause == Cause::Deletion => self.hook.sleep - LATE,
            // A grace period can cut the sleep short, and the gate knows that only of a deletion.
            own => self.hook.sleep.max(own.duration()) - LATE,
        };
        let Some(Service { kind, other_ready_at }) = self.service_at(port) else {
            return if self.api_latency == NEVER { NEVER } else { 0 };
        };
        let heard = if other_ready_at > 0 { other_ready_at + POLL + SECOND / 4 } else { 0 };
        match kind {
            _ if self.api_latency == NEVER => NEVER,
            Kind::ClusterIp => heard,
            Kind::SessionAffinity if is_kept => NEVER,
            Kind::SessionAffinity => heard.max(late),
            Kind::Headless { .. } if is_kept => late.max(heard + 30 * SECOND),
            Kind::Headless { .. } => late.max(heard + USUAL_TTL),
        }
    }

    /// What the agent knows now, if it first asked then.
    pub fn destination(&self, asked: Option<Ms>, now: Ms) -> Destination {
        let mut backend = Backend::default();
        backend.deployment = Some("web".to_owned());
        let Some(since_first) = asked.map(|at| now - at - self.api_latency).filter(|&ms| ms >= 0)
        else {
            return Destination::unknown(&backend);
        };
        let mut destination = Destination::default();
        if let Some(Service { kind, other_ready_at }) = self.service {
            let target_port = Some(IntOrString::Int(self.ports[0].number.into()));
            let spec = ServiceSpec {
                cluster_ip: matches!(kind, Kind::Headless { .. }).then(|| "None".to_owned()),
                session_affinity: (kind == Kind::SessionAffinity).then(|| "ClientIP".to_owned()),
                ports: Some(vec![ServicePort { target_port, ..ServicePort::default() }]),
                ..ServiceSpec::default()
            };
            let has_other = now - since_first % POLL >= other_ready_at;
            let endpoints = Vec::from_iter(has_other.then(Endpoint::default));
            let service = destination::Service { name: "web".to_owned(), spec };
            destination.add(&backend, &service, &endpoints);
        }
        destination.judge_successor(&backend, self.is_recreated);
        destination
    }
}
