//! Stand-ins for service meshes: each one's own redirection rules and ports, with HAProxy as the proxy.

use std::{fs, net::IpAddr, process::Child};

use crate::{
    debian,
    netns::Netns,
    shell::{eventually, sh},
};

/// Where Istio points the hook of the container `main`.
pub const ISTIO_HOOK: (u16, &str) = (15020, "/app-lifecycle/main/prestopz");

/// Where ztunnel takes its HTTP/2 tunnels.
pub const TUNNEL_PORT: u16 = 15008;

/// What the node's own connections to an ambient pod seem to come from.
const PROBE_SOURCE: &str = "192.0.2.127";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mesh {
    Linkerd,
    IstioSidecar,
    /// Its proxy goes on when the app has gone, and reads no HTTP.
    IstioAmbient,
}

/// Dropping it kills the proxy.
pub struct Proxy(Child);

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Mesh {
    /// A sidecar leaves connections to the ports `excluded` alone.
    pub fn enrol(self, netns: &Netns, ip: IpAddr, excluded: &[u16]) -> Proxy {
        self.redirect(netns, ip, excluded);
        let (file, inbound_port) = (format!("/tmp/mesh-{ip}.cfg"), self.inbound_port());
        let defaults = "global\n maxconn 200\n nbthread 1\ndefaults\n mode http\n retries 0\n timeout connect 20s\n timeout client 10m\n timeout server 10m\n";
        debian::mount();
        fs::write(format!("{}{file}", debian::ROOT), format!("{defaults}{}\n", self.config()))
            .unwrap();
        let proxy = netns.enter(|| debian::command(&format!("haproxy -db -f {file}")).spawn());
        eventually("the proxy", || !netns.sh(format!("ss -tlH sport {inbound_port}")).is_empty());
        Proxy(proxy.unwrap())
    }

    fn inbound_port(self) -> u16 {
        if self == Self::Linkerd { 4143 } else { 15006 }
    }

    /// Only the rules, for IPv4.
    pub fn redirect(self, netns: &Netns, ip: IpAddr, excluded: &[u16]) {
        let excluded = String::from_iter(excluded.iter().map(|port| format!(", {port}")));
        let (inbound, outbound, marks) = match self {
            Self::Linkerd => (
                format!("tcp dport != {{ 4190, 4191{excluded} }} redirect to :4143"),
                "meta skuid 2102 accept; oif lo accept; meta l4proto tcp redirect to :4140".to_owned(),
                "",
            ),
            Self::IstioSidecar => (
                format!("tcp dport != {{ 15008, 15020, 15021, 15090{excluded} }} redirect to :15006"),
                "oif lo ip saddr 127.0.0.6 accept; oif lo ip daddr != 127.0.0.1 meta skuid 1337 meta l4proto tcp redirect to :15006
                oif lo accept; meta skuid 1337 accept; meta l4proto tcp redirect to :15001".to_owned(),
                "",
            ),
            Self::IstioAmbient => (
                format!("ip saddr {PROBE_SOURCE} accept; tcp dport != 15008 meta mark & 0xfff != 0x539 redirect to :15006"),
                format!("ip daddr {PROBE_SOURCE} accept; meta mark & 0xfff == 0x111 accept; oif lo accept
                meta l4proto tcp meta mark & 0xfff != 0x539 redirect to :15001"),
                "chain mark_in { type filter hook prerouting priority mangle; meta mark & 0xfff == 0x539 ct mark set 0x111; }
                chain mark_out { type route hook output priority mangle; ct mark & 0xfff == 0x111 meta mark set ct mark; }",
            ),
        };
        netns.sh(format!(
            "ip link set lo up; nft 'table ip mesh {{
                chain inbound {{ type nat hook prerouting priority dstnat; {inbound}; }}
                chain outbound {{ type nat hook output priority -100; {outbound}; }}
                {marks}
            }}'"
        ));
        if self == Self::IstioAmbient {
            netns.sh("ip rule add fwmark 0x111/0xfff pref 32764 lookup 100; ip route add local default dev lo table 100");
            sh(format!(
                "nft 'table ip ambient {{ chain probes {{ type nat hook postrouting priority 99; ip daddr {ip} meta skuid 0 meta l4proto tcp snat to {PROBE_SOURCE}; }}; }}'"
            ));
        }
    }

    /// A server at 0.0.0.0 is the address that the client dialled.
    fn config(self) -> String {
        match self {
            Self::Linkerd => "global\n uid 2102
                frontend others\n bind :4140,:4191
                listen inbound\n bind :4143\n server app 0.0.0.0".to_owned(),
            Self::IstioSidecar => format!("global\n uid 1337
                frontend others\n bind :15001,:15021,:15090
                listen pilot\n bind :{}\n http-request set-path /cni-drain\n server hook 0.0.0.0:9755 source 127.0.0.6
                listen inbound\n bind :15006\n server app 0.0.0.0 source 127.0.0.6", ISTIO_HOOK.0),
            Self::IstioAmbient => format!("frontend others\n bind :15001\n bind :{TUNNEL_PORT} proto h2
                listen inbound\n mode tcp\n bind :15006\n tcp-request content set-bc-mark 0x539
                server app 0.0.0.0 source 0.0.0.0 usesrc clientip"),
        }
    }
}
