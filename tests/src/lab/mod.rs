//! A node with no Kubernetes: pods wired by the reference plugins, and a client outside.
//!
//! ```text
//! client 192.0.2.2 ---- 192.0.2.1 node 10.244.0.1 ---- pods
//! ```

mod connections;
mod network;
mod pod;
mod teardown;

use serde_json::Value;

pub use self::{
    network::{dial, dial_with_buffer, drop_forwarded, outside, stop_dropping},
    pod::{Pod, Spec},
    teardown::Del,
};
use crate::{datapath::Datapath, netns::Netns, traffic::Unplugged};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub struct Lab {
    pub client: Netns,
    datapath: Datapath,
    has_mesh: bool,
}

impl Lab {
    pub fn start() -> Self {
        Self::beside(outside())
    }

    /// On a machine that has its client already.
    pub fn beside(client: Netns) -> Self {
        Self { client, datapath: Datapath::default(), has_mesh: false }
    }

    /// The same node, whose pods are wired in another way.
    pub fn on(&self, datapath: Datapath) -> Self {
        datapath.prepare_node();
        Self { client: self.client.clone(), datapath, ..*self }
    }

    /// The same node, whose pods send what comes in to another port, as a sidecar's REDIRECT does.
    pub fn with_mesh(&self) -> Self {
        Self { client: self.client.clone(), has_mesh: true, ..*self }
    }

    pub fn pod(&self, name: &str) -> Pod {
        self.pod_from(name, Spec::default())
    }

    /// A pod with these keys in place of the default ones.
    pub fn pod_with(&self, name: &str, keys: Value) -> Pod {
        self.pod_from(name, Spec { keys, ..Spec::default() })
    }

    pub fn pod_from(&self, name: &str, spec: Spec) -> Pod {
        let mut pod = Pod {
            name: name.to_owned(),
            netns: Netns::create(name),
            client: self.client.clone(),
            spec,
            result: Value::Null,
            is_behind_nat: false,
            datapath: self.datapath,
            has_mesh: self.has_mesh,
            unplugged: Unplugged::default(),
        };
        pod.result = self.datapath.add(&pod.netns, &|verb, config| pod.any_call(verb, config));
        if pod.spec.gets_add {
            assert_eq!(pod.call("ADD").result(), pod.result);
        }
        pod
    }
}
