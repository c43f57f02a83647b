//! `doctor` and `install` say so when a node is not protected.

use std::{fs, path::Path};

use drain_tests::{
    agent::{self, Agent, CONF_DIR, RUN_DIR, finding},
    isolated,
    lab::Family,
    shell::{eventually, fail, printed, project, sh, succeed},
    traffic::BODY_BYTES,
};

use crate::{
    install::{LIST, has_entry, only_config, run},
    on_node,
};

#[test]
fn doctor_gives_a_remedy_for_each_failure_until_there_is_none() {
    isolated(|| {
        let report = fail(&mut agent::command(&["doctor"]));
        for (check, remedy) in [
            ("programs", "drain-agent run"),
            ("agent", "drain-agent run"),
            ("binary", "drain-agent install"),
            ("chain entry", "main CNI"),
        ] {
            assert!(
                report.lines().any(
                    |line| line.starts_with(&format!("FAIL  {check}")) && line.contains(remedy)
                ),
                "{report}"
            );
        }
        sh(format!(
            "mkdir {CONF_DIR}; cp {} {CONF_DIR}",
            project("tests").join("fixtures/conflists/10-tabs.conflist").display()
        ));
        agent::provide_plugins("bridge portmap");
        let running = Agent::start_with(&["--install"]);
        eventually("readiness", || agent::get("/readyz").unwrap().status == 200);
        assert_eq!(
            succeed(&mut agent::command(&["doctor"]))
                .lines()
                .filter(|line| line.starts_with("ok"))
                .count(),
            12
        );

        let uninstall = || agent::command(&["uninstall", "--pin-dir", agent::PIN_DIR]);
        assert!(fail(&mut uninstall()).contains("stop it first"));
        running.stop();
        succeed(&mut uninstall());
        let report = fail(&mut agent::command(&["doctor"]));
        assert!(
            report.contains("FAIL  programs")
                && report.contains("FAIL  chain entry")
                && report.contains("ok    binary"),
            "{report}"
        );
    });
}

#[test]
fn a_plugin_that_cuts_the_path_before_our_del_is_named() {
    isolated(|| {
        let order = || finding(&[], "chain order");
        agent::provide_plugins("cilium-cni istio-cni");
        let with = |last: &str| {
            LIST.replace("}]", &format!(r#"}}, {{"type": "cni-drain"}}, {{"type": "{last}"}}]"#))
        };
        only_config("10.conflist", with("cilium-cni"));
        assert!(
            order().starts_with("warn") && order().contains("the DEL of cilium-cni runs before")
        );
        only_config("10.conflist", with("istio-cni"));
        assert!(order().starts_with("ok"));
        sh(format!(r#"mkdir {CONF_DIR}/lab; echo '{{"type": "portmap"}}' >{CONF_DIR}/lab/1.conf"#));
        assert!(order().contains("the DEL of portmap"));
    });
}

#[test]
fn a_pod_that_will_get_no_del_is_named() {
    on_node(|lab| {
        only_config("10.conflist", LIST);
        run("install");
        let (_new, old) = (lab.pod("new"), lab.pod("old"));
        // The agent records a pod that is older than the install under its UID.
        let record = Path::new(RUN_DIR).join(format!("sandboxes/{}@eth0.json", old.id()));
        let text = fs::read_to_string(&record).unwrap();
        fs::write(record, text.replace(r#""uid":"""#, r#""uid":"id-old""#)).unwrap();

        for (runtime, for_old_pod, for_node) in [
            ("containerd://2.1.4", "ok", "ok"),
            ("cri-o://1.34.1", "FAIL", "warn"),
            ("other", "warn", "warn"),
        ] {
            let _agent = Agent::start_with(&["--runtime", runtime]);
            agent::await_status("old", "adopted", true);
            assert!(finding(&["old"], "DEL").starts_with(for_old_pod), "{runtime}");
            assert!(finding(&[], "DEL").starts_with(for_node), "{runtime}");
            assert!(succeed(&mut agent::command(&["doctor", "new"])).contains("ok    gate"));
            assert!(finding(&["unseen"], "pod").contains("host's network"));
        }
    });
}

#[test]
fn with_no_bpffs_the_agent_counts_and_shields_and_says_what_that_costs() {
    on_node(|lab| {
        sh("umount /sys/fs/bpf");
        let running = Agent::start();
        assert!(running.log().contains("while the agent restarts, nothing counts"));
        assert!(
            finding(&[], "bpffs").starts_with("warn") && finding(&[], "programs").starts_with("ok")
        );
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        crate::count::await_count(&pod, 1, 0);

        drop(running);
        let _next = Agent::start();
        crate::count::await_count(&pod, 1, 1);
        let del = pod.del();
        agent::await_status("web", "shielded", true);
        download.chatter(b"ping".to_vec(), std::time::Duration::from_millis(30));
        assert_eq!(download.read_in_background(4 << 20).join().bytes, BODY_BYTES);
        assert_eq!(del.finish().outcome(), "drained");
        assert_eq!(agent::drain("web")["flowsShielded"], 1);
    });
}

/// strace makes one system call fail as it does on such a kernel.
#[test]
fn what_an_older_or_smaller_kernel_lacks_is_named() {
    isolated(|| {
        let failing = |call: &str, args: &[&str]| {
            let inject = format!("--inject={call}");
            printed(
                &agent::through(&["strace", "--output=/dev/null", &inject], args).output().unwrap(),
            )
        };
        let path = only_config("10.conflist", LIST);
        assert!(failing("getsockopt:error=ENOPROTOOPT", &["install"]).contains("Linux 5.14"));
        assert!(failing("sendto:error=EOPNOTSUPP", &["install"]).contains("CONFIG_INET_DIAG"));
        assert!(!has_entry(&path));
        // The first request lists sockets, and the second tries to destroy one.
        let report = failing("sendto:error=EOPNOTSUPP:when=2", &["doctor"]);
        assert!(
            report.contains("warn  sock_destroy the kernel lacks CONFIG_INET_DIAG_DESTROY"),
            "{report}"
        );
    });
}

#[test]
#[ignore = "the kernels layer runs it, before it loads any module"]
fn a_kernel_without_tcp_diag_gets_no_entry() {
    isolated(|| {
        let path = only_config("10.conflist", LIST);
        assert!(fail(&mut agent::command(&["install"])).contains("modprobe tcp_diag"));
        assert!(!has_entry(&path));
        assert!(finding(&[], "sock_diag").starts_with("FAIL"));
    });
}

#[test]
fn a_kernel_with_an_old_number_is_judged_by_what_it_has_loaded() {
    isolated(|| {
        // aya reads the number from here on Debian's kernels, and otherwise asks `uname`.
        sh("echo '#1 SMP' >/run/version; mount --bind /run/version /proc/sys/kernel/version");
        let kernel = || {
            let doctor = agent::through(&["setarch", "--uname-2.6"], &["doctor"]).output().unwrap();
            String::from_utf8(doctor.stdout).unwrap().lines().next().unwrap().to_owned()
        };
        assert!(kernel().starts_with("FAIL  kernel") && kernel().contains("Linux 2.6."));
        let _agent = Agent::start();
        assert!(kernel().starts_with("ok    kernel       Linux 2.6."), "{}", kernel());
    });
}
