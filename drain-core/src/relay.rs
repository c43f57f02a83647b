//! The hops between an app and ztunnel, which runs outside the pod's containers. Pure.
//!
//! ztunnel outlives the app, and goes on passing to each client what the app has written. So what
//! waits in a hop is owed to a client, though neither of its sockets has a peer outside the pod.

use std::collections::HashSet;

use drain_api::{
    flow::{State, Verdict},
    mesh::Mesh,
    tcp::Flow,
};

use crate::attachment::Attachment;

pub struct Hops {
    /// By socket cookie.
    relays_ends: HashSet<u64>,
    apps_ends: HashSet<u64>,
}

impl Hops {
    pub fn has_relay(sockets: &[Flow]) -> bool {
        let listens =
            |port, socket: &Flow| socket.state == State::Listen && socket.local.port() == port;
        Mesh::of(|port| sockets.iter().any(|socket| listens(port, socket)))
            == Some(Mesh::IstioAmbient)
    }

    /// ztunnel dials the app from its client's address. It takes the app's own connections on a
    /// loopback address, while the app believes that its peer is the one that it dialled.
    pub fn among(sockets: &[Flow], attachment: &Attachment) -> Self {
        let is_to_the_pod = |socket: &&Flow| attachment.addresses.contains(&socket.peer.ip());
        let of_relay = sockets.iter().filter(is_to_the_pod);
        let far_ends = HashSet::<_>::from_iter(
            of_relay
                .clone()
                .map(|end| (end.peer, Some(end.local).filter(|local| !local.ip().is_loopback()))),
        );
        let is_a_far_end = |socket: &&Flow| {
            [Some(socket.peer), None].iter().any(|&peer| far_ends.contains(&(socket.local, peer)))
        };
        Self {
            relays_ends: of_relay.map(|end| end.cookie).collect(),
            apps_ends: sockets.iter().filter(is_a_far_end).map(|end| end.cookie).collect(),
        }
    }

    pub fn has(&self, socket: &Flow) -> bool {
        self.relays_ends.contains(&socket.cookie) || self.apps_ends.contains(&socket.cookie)
    }

    /// Why one of their sockets holds DEL, and the bytes that wait there. `None` if it does not.
    pub fn owed_by(&self, socket: &Flow) -> Option<(Verdict, u64)> {
        // Until the relay has read the app's FIN, it may have the last bytes in a buffer of its own.
        if self.relays_ends.contains(&socket.cookie) && !socket.is_orphan && socket.unread > 0 {
            let bytes = socket.unread - u32::from(socket.has_peer_closed());
            return Some((Verdict::ZeroWindow, bytes.into()));
        }
        let is_queued = self.apps_ends.contains(&socket.cookie) && socket.queued_bytes() > 0;
        is_queued.then(|| (Verdict::Unacknowledged, socket.queued_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_is_told_from_a_client_that_uses_the_same_port() {
        let sockets = [
            ("10.0.0.2:80", "192.0.2.1:40000", true),
            ("192.0.2.1:40000", "10.0.0.2:80", true),
            ("10.0.0.2:80", "192.0.2.1:40001", false),
            ("10.0.0.2:15008", "192.0.2.1:40000", false),
            ("10.0.0.2:50000", "10.96.0.7:443", true),
            ("127.0.0.1:15001", "10.0.0.2:50000", true),
            ("10.0.0.2:50001", "10.0.1.9:15008", false),
        ];
        let flows = Vec::from_iter((1..).zip(sockets).map(|(cookie, (local, peer, _))| {
            let (local, peer) = (local.parse().unwrap(), peer.parse().unwrap());
            Flow { cookie, local, peer, ..Flow::example() }
        }));
        let hops =
            Hops::among(&flows, &Attachment { addresses: vec![flows[0].local.ip()], is_up: true });
        for (flow, (.., is_hop)) in flows.iter().zip(sockets) {
            assert_eq!(hops.has(flow), is_hop, "{flow:?}");
        }
    }
}
