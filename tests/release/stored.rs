//! What versions 0.1.0 and 0.2.0 left on a node opens whole.
//!
//! Each folder in `stored/` has a run dir that the release wrote, what its `history --json` said of
//! that, the names of its pins, and its eBPF object. Never edit them.

use std::{
    fs::{self, File},
    io::Write,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::Path,
};

use aya::{
    Ebpf, EbpfLoader,
    maps::MapInfo,
    programs::{
        CgroupAttachMode, SchedClassifier, SockOps, TcAttachType,
        links::FdLink,
        tc::{self, NlOptions, TcAttachOptions, TcHandle},
    },
};
use drain_core::netns::current_cookie;
use drain_tests::{
    agent::{self, Agent, PIN_DIR, RUN_DIR},
    cgroup,
    filters::{self, Direction},
    gate::{self, ENDLESS, Hook},
    isolated,
    lab::{self, Family, Lab, Pod, Spec},
    shell::{eventually, project, sh},
    traffic::{BODY, Received},
};

use crate::{
    assert_whole, json_from,
    maps::{counts_of_filters, is_told},
};

/// A node on which a release's agent has just stopped. It has one pod, `web`.
struct Node {
    ebpf: Ebpf,
    pod: Pod,
    cookie: u64,
}

fn stored(version: &str, name: &str) -> String {
    format!("{}/release/stored/{version}/{name}", project("tests").display())
}

/// Makes an entry in a pinned map. The rest of its value is zeros.
fn insert(map: &str, key: &[u8], start: &[u8]) {
    let mut value = start.to_vec();
    value.resize(MapInfo::from_pin(format!("{PIN_DIR}/{map}")).unwrap().value_size() as usize, 0);
    let [key, value] =
        [key, &value].map(|bytes| String::from_iter(bytes.iter().map(|byte| format!("{byte} "))));
    sh(format!("bpftool map update pinned {PIN_DIR}/{map} key {key} value {value}"));
}

impl Node {
    fn left_by(version: &str, lab: &Lab) -> Self {
        let pod = lab.pod_from("web", Spec { gets_add: false, ..Spec::default() });
        let cookie = pod.netns.enter(current_cookie).unwrap();
        sh(format!(
            r#"mkdir -p {RUN_DIR} {PIN_DIR}; cp -r {}/. {RUN_DIR}
            sed -i -E 's/("netnsCookie": ?)[0-9]+/\1{cookie}/' {RUN_DIR}/sandboxes/*"#,
            stored(version, "run")
        ));
        let (mut loader, host) = (EbpfLoader::new(), current_cookie().unwrap());
        loader
            .map_max_entries("drain_flows", 262_144)
            .override_global("FLOWS_PER_SANDBOX", &65_536_u32, true)
            .override_global("HOST_NETNS", &host, true)
            .override_global("GATE_PORT", &9755_u16, false)
            .override_global("HAS_LOOP", &1_u8, false);
        let pins = fs::read_to_string(stored(version, "pins.txt")).unwrap();
        for name in pins.lines() {
            loader.map_pin_path(name, Path::new(PIN_DIR).join(name));
        }
        let mut ebpf = loader.load_file(stored(version, "drain.o")).unwrap();
        let cgroup = File::open(cgroup()).unwrap();
        let layout = [1, cgroup.metadata().unwrap().ino()].map(u64::to_ne_bytes);
        insert("drain_layout", &[0; 4], layout.as_flattened());
        insert("drain_counts", &cookie.to_ne_bytes(), &[]);

        let counter: &mut SockOps = ebpf.program_mut("drain_count").unwrap().try_into().unwrap();
        counter.load().unwrap();
        let id = counter.attach(cgroup, CgroupAttachMode::Single).unwrap();
        let link = FdLink::try_from(counter.take_link(id).unwrap()).unwrap();
        link.pin(format!("{PIN_DIR}/drain_count_link")).unwrap();
        counter.pin(format!("{PIN_DIR}/drain_count")).unwrap();
        Self { ebpf, pod, cookie }
    }

    /// Gives the pod the entries and the filters that 0.2.0 gave a pod with a hook.
    fn add_filters(&mut self) {
        let (cookie, IpAddr::V4(ip)) = (self.cookie.to_ne_bytes(), self.pod.ip(Family::V4)) else {
            unreachable!()
        };
        insert("drain_watches", &cookie, &[0, 0, 0, 0, 0, 1]);
        insert("drain_arrivals", &cookie, &[]);
        insert("drain_gated", &ip.to_ipv6_mapped().octets(), &cookie);
        for (name, direction, handle) in [
            ("drain_gate_out", TcAttachType::Egress, 9755),
            ("drain_gate_in", TcAttachType::Ingress, 9754),
        ] {
            let filter: &mut SchedClassifier =
                self.ebpf.program_mut(name).unwrap().try_into().unwrap();
            filter.load().unwrap();
            let place = NlOptions { priority: 7, handle: TcHandle::new(0, handle), classid: None };
            self.pod.netns.enter(|| {
                // The qdisc may be there already.
                let _ = tc::qdisc_add_clsact("eth0");
                let id =
                    filter.attach_with_options("eth0", direction, TcAttachOptions::Netlink(place));
                std::mem::forget(filter.take_link(id.unwrap()));
            });
        }
    }

    fn upgrade(&self) -> Agent {
        let ids = || filters::ids(&self.pod.netns, "eth0", Direction::Ingress);
        let (before, new) = (ids(), Agent::start());
        eventually("the new filters", || ids() != before);
        agent::await_status("web", "gate", "listening");
        new
    }
}

fn its_run_dir_and_pins_open_whole(version: &str) {
    isolated(|| {
        let lab = Lab::start();
        let node = Node::left_by(version, &lab);
        // A sample of 0.1.0's pods and gates is read by the agent's own tests.
        if version == "0.1.0" {
            gate::declare("web", ENDLESS);
        }
        let _flows = node.pod.connect_many(Family::V6, 3);
        let map_id = || sh(format!("bpftool map show pinned {PIN_DIR}/drain_flows | cut -d: -f1"));
        let flow_map = map_id();

        let new = node.upgrade();
        let counted = agent::sandbox("web").unwrap();
        assert_eq!(
            (&counted["flows"], &counted["correction"], map_id()),
            (&3.into(), &0.into(), flow_map)
        );
        // The DEL of `unread` came after the agent had stopped.
        let mut history = json_from(&mut agent::command(&["history"]));
        let drains = history["drains"].as_array_mut().unwrap();
        assert_eq!(drains.extract_if(.., |drain| drain["pod"] == "unread").count(), 1);
        let old = serde_json::from_slice(&fs::read(stored(version, "history.json")).unwrap());
        assert_whole(&old.unwrap(), &history);
        assert_eq!(Hook::start(&node.pod).release()["outcome"], "released");
        assert!(!new.log().contains("WARN"), "{}", new.log());
    });
}

#[test]
fn the_run_dir_and_pins_of_0_1_open_whole() {
    its_run_dir_and_pins_open_whole("0.1.0");
}

#[test]
fn the_run_dir_and_pins_of_0_2_open_whole() {
    its_run_dir_and_pins_open_whole("0.2.0");
}

#[test]
fn connections_that_0_2_followed_stay_known() {
    isolated(|| {
        let lab = Lab::start();
        let mut node = Node::left_by("0.2.0", &lab);
        node.add_filters();
        let (mut server, mut client) = node.pod.connect(Family::V4);
        assert!(!is_told(&mut server, &mut client.stream));

        let _new = node.upgrade();
        assert_eq!(counts_of_filters(&node.pod), [1, 1]);
        assert_eq!(
            sh(format!("ls {PIN_DIR} | grep -cxE 'drain_(notes|stand_ins|tails)' || true")),
            "0\n"
        );
        let hook = Hook::start(&node.pod);
        eventually("the old connection to be told", || is_told(&mut server, &mut client.stream));
        assert_eq!(hook.release()["notMoved"]["openStreams"], 1);
    });
}

#[test]
fn the_tails_of_0_2_are_migrated() {
    isolated(|| {
        let lab = Lab::start();
        let node = Node::left_by("0.2.0", &lab);
        let pod = &node.pod;
        // One peer may still be reading, and the other, the control, was sent too little for that.
        let [reading, _idle] = [BODY.len(), 1].map(|bytes| {
            let (listener, address) = pod.listen(Family::V4);
            let download = pod.download_on(lab::dial_with_buffer(&lab.client, address, 8 << 20));
            listener.accept().unwrap().0.write_all(&BODY[..bytes]).map(|()| download).unwrap()
        });
        eventually("FIN_WAIT2", || pod.netns.sh("ss -tanH").matches("FIN-WAIT-2").count() == 2);
        let _new = node.upgrade();
        assert_eq!(pod.del().finish().number("flowsReset"), 1);
        assert_eq!(reading.read(), Received::WHOLE);
    });
}

#[test]
fn filters_of_0_2_that_both_landed_on_an_ingress_qdisc_are_taken_off_it() {
    isolated(|| {
        let lab = Lab::start();
        let mut node = Node::left_by("0.2.0", &lab);
        node.pod.netns.sh("tc qdisc add dev eth0 ingress");
        node.add_filters();
        let on_qdisc = || {
            node.pod.netns.sh("tc filter show dev eth0 ingress").matches("name drain_gate").count()
        };
        assert_eq!(on_qdisc(), 2);
        let _new = node.upgrade();
        if filters::has_tcx() {
            eventually("the new ones", || {
                on_qdisc() == 0 && counts_of_filters(&node.pod) == [1, 1]
            });
        } else {
            eventually("the report", || agent::finding(&["web"], "gate").contains("ingress qdisc"));
        }
    });
}
