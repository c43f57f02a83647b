//! An upgrade mends what version 0.3.0 did to a node's other owners.

use std::{fs, path::Path};

use drain_tests::{
    agent::{self, Agent, CONF_DIR, PIN_DIR},
    cilium::{self, Cilium},
    cluster::{self, Cluster, kubectl},
    filters, isolated,
    lab::{Family, Lab},
    shell::{eventually, fail, sh, succeed},
    traffic::BODY_BYTES,
};

use crate::release;

const LIST: &str =
    r#"{"cniVersion": "0.3.1", "name": "cilium", "plugins": [{"type": "cilium-cni"}]}"#;

#[test]
fn cilium_starts_and_the_entry_moves_out_of_its_way() {
    isolated(|| {
        let list = Path::new(CONF_DIR).join("05-cilium.conflist");
        fs::create_dir(CONF_DIR).and_then(|()| fs::write(&list, LIST)).unwrap();
        agent::provide_plugins("cilium-cni");
        let flags = ["--install", "--runtime=containerd://2.1.4"];
        let entries = || sh(format!("grep -rl cni-drain {CONF_DIR} || true"));
        let await_ready =
            || eventually("readiness", || agent::get("/readyz").unwrap().status == 200);
        let old = Agent::spawn(release::command(&["run"]).args(flags));
        await_ready();
        cilium::start_datapath().unwrap_err();
        old.stop();

        let _new = Agent::start_with(&flags);
        await_ready();
        assert_eq!(entries(), format!("{}\n", list.display()));
        let _cilium = Cilium::start(&list, LIST);
        eventually("the drop-in", || entries() == format!("{CONF_DIR}/cilium/99-cni-drain.conf\n"));
    });
}

#[test]
fn a_shield_that_has_a_pinned_link_serves_to_the_end_and_its_pin_then_goes() {
    isolated(|| {
        let (lab, old) = (Lab::start(), release::agent());
        let pod = lab.pod("web");
        let (download, del) = (pod.download(Family::V4), pod.del());
        agent::await_status("web", "shielded", true);
        let (shield, has_pin) =
            (filters::shield(&pod.netns), || sh(format!("ls {PIN_DIR}")).contains("shield_link"));
        assert_eq!(has_pin(), filters::has_tcx());
        download.chatter(b"ping".to_vec(), std::time::Duration::from_millis(2));
        old.stop();
        let _new = Agent::start();
        agent::await_status("web", "shielded", true);
        assert_eq!(filters::shield(&pod.netns), shield);
        assert_eq!(download.read_in_background(4 << 20).join().bytes, BODY_BYTES);
        assert_eq!(del.finish().outcome(), "drained");
        eventually("the pin to go", || !has_pin());
    });
}

/// v1alpha1 and v1beta1 stand in for the v1beta1 of Kubernetes 1.34 and the v1 of 1.36.
#[test]
fn the_manual_has_the_way_out_of_a_rollback_to_a_revision_whose_api_has_gone() {
    isolated(|| {
        let cluster = Cluster::start();
        cluster.daemons.import(&release::path("image.tar"));
        cluster.daemons.serve_policies_as("v1alpha1");
        let helm = |words: &str| {
            let mut helm = cluster::tool("helm");
            helm.args(words.split(' ')).arg("--namespace=kube-system");
            helm
        };
        let chart = release::path("deploy/chart");
        succeed(helm("install cni-drain --set=image.tag=released,gate.inject=true").arg(chart));
        cluster.daemons.serve_policies_as("v1beta1");
        let policies = || kubectl("get mutatingadmissionpolicies --output=name");
        cluster::install_chart(&[]);
        assert_eq!(policies(), "");

        fail(&mut helm("rollback cni-drain 1"));
        succeed(&mut helm("rollback cni-drain 2"));
        succeed(&mut helm("rollback cni-drain 1 --no-hooks"));
        cluster::install_chart(&["gate.inject=true"]);
        succeed(&mut helm("uninstall cni-drain"));
        eventually("the policy to go", || policies().is_empty());
    });
}
