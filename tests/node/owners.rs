//! Other owners' files keep their names, and every copy of our entry says the same.

use std::{fs, path::Path};

use drain_tests::{
    agent::{self, Agent, CONF_DIR},
    isolated,
    lab::Family,
    shell::{eventually, fail, succeed},
    traffic::End,
};
use serde_json::json;

use crate::{
    hold::assert_rescues,
    install::{LIST, files_in, has_entry, json_of, only_config, run},
    on_node,
};

const THICK: &str = r#"{"cniVersion": "1.0.0", "name": "meta", "type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/10.conflist"}"#;
const OWNED: &str = r#"{"cniVersion": "1.0.0", "name": "sdn", "type": "sdn-agent"}"#;

#[test]
fn multus_can_come_and_go() {
    isolated(|| {
        let main = only_config("10.conflist", LIST);
        let multus = main.with_file_name("00-multus.conf");
        agent::provide_plugins("multus-shim");
        fs::write(&multus, THICK).unwrap();
        let running = Agent::start_with(&["--install"]);
        eventually("the entry", || has_entry(&main));
        assert_eq!(fs::read_to_string(&multus).unwrap(), THICK);

        fs::remove_file(&multus).unwrap();
        assert!(run("install").starts_with("already in"));
        running.stop();
        run("uninstall");
        assert_eq!(files_in(Path::new(CONF_DIR)), [main.as_path()]);
        assert_eq!(fs::read_to_string(main).unwrap(), LIST);
    });
}

#[test]
fn a_copy_that_multus_made_follows_a_change_and_goes_at_uninstall() {
    isolated(|| {
        let main = only_config("10.conflist", LIST);
        run("install");
        agent::provide_plugins("multus");
        let multus = main.with_file_name("00-multus.conf");
        let thin = json!({"cniVersion": "1.0.0", "name": "meta", "type": "multus", "delegates": [json_of(&main)]});
        fs::write(&multus, format!("{thin:#}")).unwrap();

        succeed(&mut agent::command(&["install", "--plugin-config", r#"{"mode": "observe"}"#]));
        assert_eq!(json_of(&main)["plugins"][1]["mode"], "observe");
        assert_eq!(json_of(&multus)["delegates"][0], json_of(&main));
        run("uninstall");
        assert_eq!(fs::read_to_string(&main).unwrap(), LIST);
        assert_eq!(json_of(&multus)["delegates"][0], json_of(&main));
    });
}

#[test]
fn a_daemons_single_config_is_converted_only_for_as_long_as_that_is_asked_for() {
    isolated(|| {
        let single = only_config("10.conf", OWNED);
        agent::provide_plugins("sdn-agent");
        let assert_refused = || {
            assert!(fail(&mut agent::command(&["install"])).contains("--convert-single-config"));
            assert_eq!(files_in(Path::new(CONF_DIR)), [single.as_path()]);
            assert_eq!(fs::read_to_string(&single).unwrap(), OWNED);
        };
        assert_refused();
        succeed(&mut agent::command(&["install", "--convert-single-config"]));
        assert!(!single.exists() && has_entry(&single.with_extension("conflist")));
        assert_refused();
    });
}

#[test]
fn a_running_agents_keys_win_over_those_that_the_runtime_cached() {
    on_node(|lab| {
        let observing = Agent::start_with(&["--plugin-config", r#"{"mode": "observe"}"#]);
        let pod = lab.pod_with("cached-enforce", json!({"deadline": 45}));
        let download = pod.download(Family::V4);
        assert_eq!(pod.del().finish().outcome(), "observed");
        download.read().assert_cut(End::Hung);
        observing.stop();
        assert_rescues(&lab.pod_with("no-agent", json!({"deadline": 45})), Family::V4);

        let _enforcing = Agent::start_with(&["--plugin-config", r#"{"deadline": 45}"#]);
        assert_rescues(&lab.pod_with("cached-observe", json!({"mode": "observe"})), Family::V4);
    });
}
