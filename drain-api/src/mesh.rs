//! The service meshes that put a proxy into a pod's netns, known by the ports on which that listens.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where ztunnel accepts the pod's own connections, its clients' plain ones, and tunnels.
pub const AMBIENT_PORTS: [u16; 3] = [15001, 15006, 15008];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mesh {
    /// Its proxy, ztunnel, runs outside the pod's containers, and outlives them.
    IstioAmbient,
    IstioSidecar,
    Linkerd,
    /// Another that is built on Envoy, as Kuma is.
    OtherSidecar,
}

impl Mesh {
    pub fn of(listens_on: impl Fn(u16) -> bool) -> Option<Self> {
        let has = |ports: &[u16]| ports.iter().all(|&port| listens_on(port));
        let redirects = has(&[15001, 15006]);
        if redirects && (has(&[15021]) || has(&[15090])) {
            Some(Self::IstioSidecar)
        } else if redirects && has(&[15008]) {
            Some(Self::IstioAmbient)
        } else if redirects {
            Some(Self::OtherSidecar)
        } else {
            has(&[4143, 4191]).then_some(Self::Linkerd)
        }
    }

    pub fn is_sidecar(self) -> bool {
        self != Self::IstioAmbient
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::IstioAmbient => "Istio in ambient mode",
            Self::IstioSidecar => "Istio's sidecar",
            Self::Linkerd => "Linkerd's sidecar",
            Self::OtherSidecar => "a sidecar such as Kuma's",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_that_also_accepts_tunnels_is_not_ambient() {
        for (ports, mesh) in [
            (&[15001, 15006, 15008][..], Some(Mesh::IstioAmbient)),
            (&[15001, 15006, 15008, 15021], Some(Mesh::IstioSidecar)),
            (&[15001, 15006], Some(Mesh::OtherSidecar)),
            (&[4140, 4143, 4191], Some(Mesh::Linkerd)),
            (&[8080, 15008, 4143], None),
        ] {
            assert_eq!(Mesh::of(|port| ports.contains(&port)), mesh, "{ports:?}");
        }
    }
}
