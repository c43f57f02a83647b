//! A second node: mount, host name and network namespaces of its own, and VXLAN to the first.
//!
//! ```text
//! client ---- node1 198.51.100.1 ---- 198.51.100.2 node2
//! ```

use std::{
    fs::{self, File},
    path::Path,
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};

use super::node::{Daemons, FIRST, NodeSpec, Runtime, SECOND, STATE};
use crate::{
    netns::{Netns, sysctl},
    shell::sh,
};

pub struct SecondNode {
    namespaces: [File; 3],
}

impl SecondNode {
    /// Call this before the first node has mounts, which the second would keep alive.
    pub fn create() -> Self {
        let netns = Netns::create(SECOND.name);
        sh(format!(
            "ip link add lan mtu 1600 up type veth peer name uplink mtu 1600 netns {}
            ip address add 198.51.100.1/24 dev lan
            {}",
            SECOND.name,
            overlay(FIRST, SECOND)
        ));
        let make = || {
            sysctl("ipv4/ip_forward", "1");
            sh(format!(
                "ip link set lo up; ip link set uplink up; ip address add {}/24 dev uplink
                ip route add 192.0.2.0/24 via 198.51.100.1
                {}",
                SECOND.ip,
                overlay(SECOND, FIRST)
            ));
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS).unwrap();
            sh("umount -l /run; mount -t tmpfs tmpfs /run; mount -t bpf bpf /sys/fs/bpf");
            ["mnt", "uts", "net"]
                .map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap())
        };
        let inside = || {
            setns(File::open(netns.path()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            make()
        };
        Self { namespaces: thread::scope(|scope| scope.spawn(inside).join()).unwrap() }
    }

    pub fn join(&self, runtime: Runtime) -> Daemons {
        let credentials = ["ca.crt", "admin.conf", &format!("{}.conf", SECOND.name)].map(|name| {
            let path = Path::new(STATE).join(name);
            (path.clone(), fs::read(path).unwrap())
        });
        self.enter(|| Daemons::join(runtime, &credentials))
    }

    /// Runs `work` on this node, so that the `agent` module speaks to this node's agent.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            unshare(CloneFlags::CLONE_FS).unwrap();
            self.namespaces.iter().for_each(|file| setns(file, CloneFlags::empty()).unwrap());
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap()
    }
}

/// Routes to the other node's pods, as flannel does.
fn overlay(here: NodeSpec, there: NodeSpec) -> String {
    format!(
        "ip link add overlay mtu 1500 up type vxlan id 1 dstport 4789 local {} remote {}
        ip address add {}/32 dev overlay; ip route add {3}/22 via {3} dev overlay onlink",
        here.ip, there.ip, here.pods, there.pods
    )
}
