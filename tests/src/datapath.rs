//! The ways in which a pod's packets get to the node. Those that are not a reference plugin's are
//! rebuilt from what the real product does, and are not that product.

use std::net::IpAddr;

use aya::{
    maps::HashMap,
    programs::{SchedClassifier, TcAttachType},
};
use nix::net::if_::if_nametoindex;
use serde_json::{Value, json};

use crate::{cni::Call, instruments::Instruments, netns::Netns, shell::sh};

const POD_LINKS: &str = "/sys/fs/bpf/pod_links";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Datapath {
    #[default]
    Ptp,
    Bridge,
    /// As Calico's: a /32 and proxy ARP, INVALID dropped, and a policy that denies by default.
    Routed,
    /// As Cilium's host routing: IPv4 goes from the uplink straight into the pod.
    RedirectPeer,
    /// `ptp`, and the `bandwidth` plugin after it.
    Bandwidth,
    /// As `Routed`, over a netkit pair in L3 mode. It takes Linux 6.7.
    Netkit,
    Ipvlan,
}

/// Makes a call of a plugin for the pod, from its verb and config.
pub type Caller<'a> = &'a dyn Fn(&str, Value) -> Call;

impl Datapath {
    /// Once, before the node's first pod.
    pub fn prepare_node(self) {
        match self {
            Self::Ptp | Self::Bridge | Self::Bandwidth => {}
            Self::Routed | Self::Netkit => drop(sh("nft 'table inet deny { chain forward {
                type filter hook forward priority 0; policy drop
                ct state established,related accept; ct state invalid drop
                iifname uplink tcp flags & (syn | ack) == syn accept; }; }'")),
            Self::RedirectPeer => redirect_from_uplink(),
            Self::Ipvlan => drop(sh("ip link add parent type veth peer name gateway
                ip address add 10.244.0.1/16 dev gateway; ip address add fd00:10::1/64 dev gateway
                ip link set parent up; ip link set gateway up")),
        }
    }

    /// Gives the result that the next plugin of the chain gets.
    pub fn add(self, netns: &Netns, call: Caller<'_>) -> Value {
        let result = call("ADD", self.main_config()).result();
        match self {
            Self::Ptp | Self::Bridge | Self::Ipvlan => result,
            Self::Bandwidth => call("ADD", bandwidth(&result)).result(),
            Self::Routed => route(netns, "veth", result),
            Self::Netkit => route(netns, "netkit", result),
            Self::RedirectPeer => {
                let map = aya::maps::MapData::from_pin(POD_LINKS).unwrap();
                let mut links =
                    HashMap::<_, [u8; 4], u32>::try_from(aya::maps::Map::HashMap(map)).unwrap();
                let IpAddr::V4(address) = addresses(&result)[0] else { unreachable!() };
                let index = if_nametoindex(host_interface(&result)).unwrap();
                links.insert(address.octets(), index, 0).unwrap();
                result
            }
        }
    }

    pub fn del(self, netns: &Netns, result: &Value, call: Caller<'_>) {
        match self {
            Self::Bandwidth => drop(call("DEL", bandwidth(result)).result()),
            Self::Routed | Self::Netkit => drop(netns.sh("ip link delete eth0")),
            _ => {}
        }
        call("DEL", self.main_config()).result();
    }

    fn main_config(self) -> Value {
        let plugin = match self {
            Self::Ptp | Self::RedirectPeer | Self::Bandwidth => "ptp",
            Self::Bridge => "bridge",
            Self::Routed | Self::Netkit => "host-local",
            Self::Ipvlan => "ipvlan",
        };
        let ranges = json!([[{"subnet": "10.244.0.0/16"}], [{"subnet": "fd00:10::/64"}]]);
        let ipam = json!({"type": "host-local", "dataDir": "/run/ipam", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
        json!({"type": plugin, "isGateway": true, "master": "parent", "ipam": ipam})
    }
}

/// The IPv4 address, and the IPv6 one.
pub fn addresses(result: &Value) -> [IpAddr; 2] {
    let address =
        |index: usize| result["ips"][index]["address"].as_str()?.split('/').next()?.parse().ok();
    [0, 1].map(|index| address(index).unwrap())
}

/// The node's end of the pod's veth.
pub fn host_interface(result: &Value) -> &str {
    let interfaces = result["interfaces"].as_array().unwrap().iter();
    let mut names = interfaces.filter_map(|interface| interface["name"].as_str());
    names.find(|name| name.starts_with("veth")).unwrap()
}

fn bandwidth(result: &Value) -> Value {
    let (rate, burst) = (200_000_000, 2_000_000);
    json!({"type": "bandwidth", "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst, "prevResult": result})
}

/// The pod's gateway is an address that nothing has. The node answers for it.
fn route(netns: &Netns, kind: &str, result: Value) -> Value {
    let ([v4, v6], pod) = (addresses(&result), netns.path().display());
    let host = format!("pod{}", v4.to_string().rsplit('.').next().unwrap());
    sh(format!(
        "ip link add {host} type {kind}
        peer=$(ip -brief link show dev {host} | sed 's/.*@//; s/ .*//')
        ip link set $peer netns {pod} name eth0
        echo 1 >/proc/sys/net/ipv4/conf/{host}/proxy_arp; echo 0 >/proc/sys/net/ipv4/neigh/{host}/proxy_delay
        ip link set {host} up; ip address add fe80::1/64 dev {host}
        ip route add {v4} dev {host}; ip route add {v6} dev {host}"
    ));
    netns.sh(format!(
        "ip link set eth0 up; ip address add {v4}/32 dev eth0; ip address add {v6}/128 dev eth0
        ip route add 192.0.2.254 dev eth0; ip route add default via 192.0.2.254
        ip -6 route add default via fe80::1 dev eth0"
    ));
    result
}

fn redirect_from_uplink() {
    let mut instruments = Instruments::load();
    instruments.0.map("pod_links").unwrap().pin(POD_LINKS).unwrap();
    let program: &mut SchedClassifier =
        instruments.0.program_mut("redirect_to_pod").unwrap().try_into().unwrap();
    sh("tc qdisc add dev uplink clsact");
    program.load().and_then(|()| program.attach("uplink", TcAttachType::Ingress)).unwrap();
    std::mem::forget(instruments);
}
