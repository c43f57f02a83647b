//! Connections between the client and a pod.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicU16, Ordering},
};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::{Family, Pod, dial};
use crate::{
    shell::{eventually, sh},
    traffic::{BODY, Download},
};

impl Pod {
    /// From now on clients come through DNAT and SNAT that drop invalid packets, as with a NodePort.
    pub fn put_behind_nat(&mut self) {
        self.is_behind_nat = true;
        sh(format!(
            "nft -f - <<END
            table inet lab {{
                chain pre {{ type nat hook prerouting priority dstnat; }}
                chain post {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
                chain filter {{ type filter hook forward priority 0; ct state invalid drop; }}
            }}
            flush chain inet lab pre
            add rule inet lab pre ip daddr 192.0.2.1 meta l4proto tcp dnat ip to {}
            add rule inet lab pre ip6 daddr fd00:c::1 meta l4proto tcp dnat ip6 to {}\nEND",
            self.ip(Family::V4),
            self.ip(Family::V6),
        ));
    }

    /// A dual-stack listener on a port of its own, and the address at which clients reach it.
    pub fn listen(&self, family: Family) -> (TcpListener, SocketAddr) {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(0);

        let port = 1024 + NEXT_PORT.fetch_add(1, Ordering::Relaxed) % 8000;
        let socket = self.netns.enter(|| Socket::new(Domain::IPV6, Type::STREAM, None)).unwrap();
        socket.bind(&SocketAddr::from(([0u16; 8], port)).into()).unwrap();
        socket.listen(4096).unwrap();
        // Room for the whole body, so that a server's `write` returns at once.
        setsockopt(&socket, sockopt::SndBufForce, &(8 << 20)).unwrap();
        let ip = match (self.is_behind_nat, family) {
            (false, _) => self.ip(family),
            (true, Family::V4) => "192.0.2.1".parse().unwrap(),
            (true, Family::V6) => "fd00:c::1".parse().unwrap(),
        };
        let outer_port = if self.has_mesh { port + 20_000 } else { port };
        if self.has_mesh {
            self.netns.sh(format!(
                "nft 'table inet mesh {{ chain inbound {{ type nat hook prerouting priority dstnat; tcp dport {outer_port} redirect to :{port}; }}; }}'"
            ));
        }
        (socket.into(), SocketAddr::new(ip, outer_port))
    }

    /// The pod's end of a new connection, and the client's.
    pub fn connect(&self, family: Family) -> (TcpStream, Download) {
        self.connect_many(family, 1).remove(0)
    }

    pub fn connect_many(&self, family: Family, count: usize) -> Vec<(TcpStream, Download)> {
        let (listener, address) = self.listen(family);
        let connect = |_| {
            let download = self.download_on(dial(&self.client, address));
            (listener.accept().unwrap().0, download)
        };
        (0..count).map(connect).collect()
    }

    pub fn download_on(&self, stream: TcpStream) -> Download {
        Download { stream, unplugged: self.unplugged.clone() }
    }

    /// A connection on which the pod has written the body and closed, as a server that exits does.
    pub fn download(&self, family: Family) -> Download {
        let (mut server, download) = self.connect(family);
        server.write_all(&BODY).unwrap();
        drop(server);
        download
    }

    /// As [`Self::download`], with only the first 200 kB of the body, so that many fit in memory.
    pub fn stalled_downloads(&self, count: usize) -> Vec<Download> {
        let write = |(mut server, download): (TcpStream, _)| {
            server.write_all(&BODY[..200_000]).map(|()| download).unwrap()
        };
        self.connect_many(Family::V4, count).into_iter().map(write).collect()
    }

    /// Waits until the client's window is shut and nothing is in flight, so that losses are exact.
    pub fn await_zero_window(&self) {
        eventually("a zero window", || self.netns.sh("ss -tnoH").contains("persist"));
    }

    /// The live flows that `ss` sees.
    pub fn flows_by_ss(&self) -> usize {
        let states = "state syn-sent state established state close-wait state fin-wait-1 state closing state last-ack";
        self.netns.sh(format!("ss -tnH {states}")).lines().count()
    }
}
