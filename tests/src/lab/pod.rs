//! A pod, and the CNI calls for it.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::Family;
use crate::{
    cni::Call,
    datapath::{self, Datapath},
    netns::Netns,
    traffic::Unplugged,
};

/// How a pod is made.
#[derive(Clone)]
pub struct Spec {
    pub version: &'static str,
    pub namespace: &'static str,
    /// cni-drain's keys.
    pub keys: Value,
    pub annotations: Value,
    /// False for a pod that is older than the install.
    pub gets_add: bool,
}

impl Default for Spec {
    /// The deadline is long, so that a slow machine cannot reach it.
    fn default() -> Self {
        let keys = json!({"deadline": "45s"});
        Self {
            version: "1.0.0",
            namespace: "default",
            keys,
            annotations: json!({}),
            gets_add: true,
        }
    }
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub netns: Netns,
    pub spec: Spec,
    pub(super) client: Netns,
    pub(super) result: Value,
    pub(super) is_behind_nat: bool,
    pub(super) datapath: Datapath,
    pub(super) has_mesh: bool,
    pub(super) unplugged: Unplugged,
}

impl Pod {
    pub fn client(&self) -> &Netns {
        &self.client
    }

    pub fn id(&self) -> String {
        format!("id-{}", self.name)
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        datapath::addresses(&self.result)[family as usize]
    }

    /// The node's end of the pod's veth.
    pub fn host_interface(&self) -> &str {
        datapath::host_interface(&self.result)
    }

    /// A call of cni-drain for this pod.
    pub fn call(&self, verb: &str) -> Call {
        let mut config = self.spec.keys.clone();
        config["type"] = "cni-drain".into();
        config["runtimeConfig"] =
            json!({"io.kubernetes.cri.pod-annotations": self.spec.annotations});
        self.chained_call(verb, config)
    }

    /// A call of any plugin that is chained after the main one.
    pub fn chained_call(&self, verb: &str, mut config: Value) -> Call {
        if verb == "ADD" || self.spec.version >= "0.4.0" {
            config["prevResult"] = self.result.clone();
        }
        self.any_call(verb, config)
    }

    pub(super) fn any_call(&self, verb: &str, mut config: Value) -> Call {
        (config["cniVersion"], config["name"]) = (self.spec.version.into(), "lab".into());
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={}",
            self.spec.namespace, self.name
        );
        let call =
            Call::new(verb, &config).set("CNI_CONTAINERID", &self.id()).set("CNI_IFNAME", "eth0");
        call.set("CNI_ARGS", &args).set_path("CNI_NETNS", self.netns.path())
    }
}
