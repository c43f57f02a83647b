//! CoreDNS as a cluster usually has it: an answer is kept for 5 s.

use std::{
    fs,
    net::{TcpStream, UdpSocket},
    process::{Child, Command},
    thread,
    time::Duration,
};

use super::{ADMIN_CONFIG, HTTP_PORT, NODE_IP};
use crate::{debian, shell::eventually};

const PORT: u16 = 53;

pub struct Dns(Child);

impl Dns {
    /// Debian's programs use it from now on.
    pub fn start() -> Self {
        let config = format!(
            ".:{PORT} {{\n kubernetes cluster.local {{\n kubeconfig {ADMIN_CONFIG}\n }}\n cache 5\n}}"
        );
        fs::write("/run/Corefile", config).unwrap();
        let dns = Command::new("coredns").args(["-quiet", "-conf", "/run/Corefile"]).spawn();
        eventually("CoreDNS", || TcpStream::connect((NODE_IP, PORT)).is_ok());
        debian::mount();
        fs::write(format!("{}/etc/resolv.conf", debian::ROOT), format!("nameserver {NODE_IP}\n"))
            .unwrap();
        Self(dns.unwrap())
    }

    /// Waits until the Service's name resolves, and gives it with the servers' port. From then on
    /// it is asked for all the time, as by other clients, so that each answer is from the cache.
    pub fn await_name(&self, service: &str) -> String {
        /// Longer than any test.
        const QUERIES: usize = 3000;

        let name = format!("{service}.default.svc.cluster.local");
        let labels =
            name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
        let query =
            [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &Vec::from_iter(labels)[..], &[0, 0, 1, 0, 1]]
                .concat();
        let socket = UdpSocket::bind((NODE_IP, 0)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let resolves = move || {
            thread::sleep(Duration::from_millis(100));
            let mut header = [0; 12];
            let answer =
                socket.send_to(&query, (NODE_IP, PORT)).and_then(|_| socket.recv(&mut header));
            answer.is_ok() && header[7] > 0
        };
        eventually(&name, &resolves);
        thread::spawn(move || (0..QUERIES).for_each(|_| _ = resolves()));
        format!("{name}:{HTTP_PORT}")
    }
}

impl Drop for Dns {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
