//! Beside a stand-in for Cilium, which owns the root cgroup's socket hooks and its conflist.

use std::{
    fs::{self, File},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use aya::programs::loaded_programs;
use drain_tests::{
    agent::{self, Agent, CONF_DIR},
    bpf, cgroup,
    cilium::{self, Cilium},
    isolated,
    shell::{eventually, fail, succeed, wait_for},
};

use crate::{
    install::{LIST, files_in, has_entry, json_of, only_config, run},
    with_gates,
};

const READS_DROP_INS: &str = "--runtime=containerd://2.1.4";

fn drop_in() -> PathBuf {
    Path::new(CONF_DIR).join("lab/99-cni-drain.conf")
}

fn await_ready() {
    eventually("readiness", || agent::get("/readyz").unwrap().status == 200);
}

#[test]
fn its_datapath_starts_while_the_agent_runs() {
    const BIND4: u32 = 8;

    with_gates(&[("web", "")], |lab, _agent| {
        drain_tests::enter_cgroup("pods");
        let _pod = lab.gated_pod("web");
        cilium::start_datapath().unwrap();
        let [root, pods] = [cgroup(), cgroup().join("pods")].map(|dir| File::open(dir).unwrap());
        let [id] = bpf::attached(pods.as_fd(), BIND4).unwrap()[..] else {
            panic!("no drain_bind4")
        };

        // The control: the same program on the root.
        let program = loaded_programs().flatten().find(|one| one.id() == id).unwrap().fd().unwrap();
        let [program, root] =
            [program.as_fd(), root.as_fd()].map(|fd| fd.as_raw_fd().cast_unsigned());
        bpf::command(bpf::LINK_CREATE, &mut [program, root, BIND4]).unwrap();
        cilium::start_datapath().unwrap_err();
    });
}

#[test]
fn the_entry_becomes_a_drop_in_whichever_starts_first_and_outlasts_restarts() {
    isolated(|| {
        for is_cilium_first in [true, false] {
            let list = only_config("05-cilium.conflist", LIST);
            let mut cilium = is_cilium_first.then(|| Cilium::start(&list, LIST));
            let running = Agent::start_with(&["--install", READS_DROP_INS]);
            await_ready();
            assert_eq!((drop_in().exists(), has_entry(&list)), (is_cilium_first, !is_cilium_first));
            let restores = cilium.get_or_insert_with(|| Cilium::start(&list, LIST)).restores();
            eventually("the drop-in", || drop_in().exists());
            assert!(restores <= 1);

            drop((cilium, running));
            let cilium = Cilium::start(&list, LIST);
            let keys = r#"--plugin-config={"mode": "observe"}"#;
            let running = Agent::start_with(&["--install", READS_DROP_INS, keys]);
            await_ready();
            assert_eq!(json_of(&drop_in())["mode"], "observe");
            assert!(agent::finding(&[], "chain entry").ends_with("lab/99-cni-drain.conf"));
            assert!(run("install").starts_with("already in"));
            running.stop();
            assert!(run("uninstall").contains("removed"));
            assert_eq!((files_in(Path::new(CONF_DIR)), cilium.restores()), (vec![list], 0));
        }
    });
}

#[test]
fn where_no_drop_in_is_read_the_install_never_looks_healthy() {
    isolated(|| {
        let list = only_config("05-cilium.conflist", LIST);
        let cilium = Cilium::start(&list, LIST);
        for runtime in ["--runtime=containerd://2.0.5", "--runtime=cri-o://1.34.1", "--runtime="] {
            let refusal = fail(&mut agent::command(&["install", runtime]));
            assert!(refusal.contains("no pod is held") && refusal.contains("2.1"), "{refusal}");
        }
        let running = Agent::start_with(&["--install", "--runtime=containerd://1.7.27"]);
        let page = wait_for("the fight's end", || {
            let page = agent::get("/readyz").unwrap();
            assert_eq!(page.status, 503);
            running.log().contains("next repair waits 10s").then_some(page)
        });
        assert!(page.body.contains("cni.exclusive=false"), "{}", page.body);
        assert!(agent::finding(&[], "chain entry").starts_with("FAIL") && !drop_in().exists());

        // The control: Cilium leaves its file alone.
        drop(cilium);
        await_ready();
    });
}

#[test]
fn the_entry_follows_a_change_of_the_runtime() {
    isolated(|| {
        let list = only_config("05-cilium.conflist", LIST);
        let cilium = Cilium::start(&list, LIST);
        let install = |runtime| agent::command(&["install", runtime]);
        assert!(succeed(&mut install(READS_DROP_INS)).ends_with("lab/99-cni-drain.conf\n"));
        assert!(fail(&mut install("--runtime=")).contains("the runtime is not known"));
        assert!(drop_in().exists() && cilium.restores() == 1);

        drop(cilium);
        succeed(&mut install("--runtime=cri-o://1.34.1"));
        assert!(has_entry(&list) && !drop_in().exists());
        succeed(&mut install(READS_DROP_INS));
        assert!(has_entry(&list) && !drop_in().exists());

        // As someone may have added it by hand.
        let by_hand = drop_in().with_file_name("drain.conf");
        fs::create_dir(by_hand.parent().unwrap()).unwrap();
        fs::write(&by_hand, r#"{"type": "cni-drain"}"#).unwrap();
        succeed(&mut install(READS_DROP_INS));
        assert!(!has_entry(&list) && by_hand.exists() && !drop_in().exists());
    });
}
