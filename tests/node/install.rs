//! The installer edits only what it must, and can give every file back.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use drain_tests::{
    agent::{self, Agent, BIN_DIR, CONF_DIR},
    isolated,
    lab::Family,
    shell::{eventually, fail, product, project, sh, succeed},
    traffic::Received,
};
use serde_json::{Value, json};

use crate::on_node;

pub const LIST: &str = r#"{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp"}]}"#;
pub const SINGLE: &str = r#"{"cniVersion": "0.3.1", "name": "lab", "type": "ptp"}"#;

pub fn run(verb: &str) -> String {
    succeed(&mut agent::command(&[verb]))
}

/// Empties the config directory and puts one file in it.
pub fn only_config(name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    agent::provide_plugins("ptp");
    sh(format!("rm -rf {CONF_DIR}; mkdir {CONF_DIR}"));
    let path = Path::new(CONF_DIR).join(name);
    fs::write(&path, content).unwrap();
    path
}

pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn json_of(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn has_entry(path: &Path) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.contains(r#""type":"cni-drain""#))
}

/// Every `type` in a config, at any depth.
fn types_in(json: &Value) -> Vec<String> {
    let inner: Vec<_> = match json {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => return Vec::new(),
    };
    let own = json.get("type").and_then(Value::as_str).map(str::to_owned);
    own.into_iter().chain(inner.into_iter().flat_map(types_in)).collect()
}

/// `CNI_DRAIN_CONFLISTS` names a directory of more samples, in a folder for each product.
#[test]
fn every_sample_gets_the_entry_and_comes_back_byte_for_byte() {
    isolated(|| {
        let mut samples = files_in(&project("tests").join("fixtures/conflists"));
        if let Some(more) = std::env::var_os("CNI_DRAIN_CONFLISTS") {
            let folders = files_in(Path::new(&more)).into_iter().filter(|path| path.is_dir());
            let more: Vec<_> = folders.flat_map(|folder| files_in(&folder)).collect();
            assert!(!more.is_empty());
            samples.extend(more);
        }
        for sample in &samples {
            let (original, before) = (fs::read(sample).unwrap(), json_of(sample));
            let path = only_config(sample.file_name().unwrap().to_str().unwrap(), &original);
            fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
            agent::provide_plugins(&types_in(&before).join(" "));
            // Multus's own file stays, and the list that it names by path is the one to change.
            let named = before["clusterNetwork"].as_str().map(|network| {
                let named = path.with_file_name(Path::new(network).file_name().unwrap());
                fs::write(&named, LIST).unwrap();
                named
            });
            let files = files_in(Path::new(CONF_DIR));
            let install = || succeed(&mut agent::command(&["install", "--convert-single-config"]));
            let list = PathBuf::from(install().trim().rsplit_once("installed in ").unwrap().1);

            let (mut after, metadata) = (json_of(&list), fs::metadata(&list).unwrap());
            let chain = ["/delegates/0/plugins", "/plugins/0/delegates/0/plugins", "/plugins"]
                .into_iter()
                .find(|chain| {
                    after
                        .pointer(chain)
                        .is_some_and(|found| found.to_string().contains("cni-drain"))
                });
            let ours = after.pointer_mut(chain.unwrap()).unwrap().as_array_mut().unwrap().pop();
            assert_eq!(
                ours.unwrap(),
                json!({"type": "cni-drain", "capabilities": {"io.kubernetes.cri.pod-annotations": true}})
            );
            let is_multus = types_in(&before).iter().any(|kind| kind.starts_with("multus"));
            if let Some(named) = &named {
                assert_eq!((&list, fs::read(&path).unwrap()), (named, original.clone()));
            } else if is_multus || before["plugins"].is_array() {
                assert_eq!((&list, &after), (&path, &before));
                assert_eq!(is_multus, chain.unwrap().contains("delegates"));
            } else {
                assert_eq!(files_in(Path::new(CONF_DIR)), [path.with_extension("conflist")]);
                assert_eq!(
                    [&after["name"], &after["cniVersion"], &after["plugins"]],
                    [&before["name"], &before["cniVersion"], &json!([before])]
                );
            }
            assert!(install().starts_with("already in"));
            assert_eq!(fs::metadata(&list).unwrap().ino(), metadata.ino());
            assert!(named.is_some() || metadata.mode() & 0o777 == 0o640);

            run("uninstall");
            assert_eq!(files_in(Path::new(CONF_DIR)), files);
            assert_eq!(
                (fs::read(&path).unwrap(), fs::metadata(&path).unwrap().mode() & 0o777),
                (original, 0o640)
            );
        }
        println!("{} samples", samples.len());
        assert_eq!(
            fs::read(Path::new(BIN_DIR).join("cni-drain")).unwrap(),
            fs::read(product("cni-drain")).unwrap()
        );
    });
}

#[test]
fn a_file_that_cannot_be_edited_safely_is_left_alone_with_the_cause() {
    isolated(|| {
        for (name, content, cause) in [
            ("10.conflist", &LIST[..30], "half-written"),
            ("10.conflist", "", "half-written"),
            ("10.conflist", "// a comment\n{}", "not a JSON object"),
            ("10.conflist", &LIST.replace("1.0.0", "0.2.0"), "spec version is \"0.2.0\""),
            ("10.conflist", &LIST.replace("1.0.0", "2.0.0"), "spec version is \"2.0.0\""),
            ("10.conflist", SINGLE, "no `plugins`"),
            ("10.conflist", &format!("\u{feff}{LIST}"), "byte-order mark"),
            ("10.conflist", &LIST.replace("name", "nom"), "no `name`"),
            ("10.conflist", &LIST.replace("type", "kind"), "no `type`"),
            ("10.conf", LIST, "no `type`"),
            ("10.conf", &SINGLE.replace("name", "nom"), "no `name`"),
        ] {
            let path = only_config(name, content);
            let later = Path::new(CONF_DIR).join("20.conflist");
            fs::write(&later, LIST).unwrap();
            let message = fail(&mut agent::command(&["install"]));
            assert!(message.contains(name) && message.contains(cause), "{message}");
            assert_eq!(
                [&path, &later].map(|path| fs::read_to_string(path).unwrap()),
                [content, LIST]
            );
        }
        let single = only_config("10.conf", SINGLE);
        fs::write(single.with_extension("conflist"), LIST).unwrap();
        assert!(fail(&mut agent::command(&["install"])).contains("would overwrite"));
    });
}

#[test]
fn a_symlink_stays_a_symlink() {
    isolated(|| {
        let link = only_config("10.conflist", "");
        fs::write("/run/real", LIST).unwrap();
        fs::remove_file(&link).and_then(|()| symlink("../real", &link)).unwrap();
        run("install");
        assert!(link.is_symlink() && has_entry(Path::new("/run/real")));
        run("uninstall");
        assert_eq!(
            (fs::read_link(&link).unwrap(), fs::read_to_string(&link).unwrap()),
            ("../real".into(), LIST.to_owned())
        );
        fs::remove_file("/run/real").unwrap();
        assert!(fail(&mut agent::command(&["install"])).contains("symlink to ../real"));
    });
}

#[test]
fn keys_in_the_conflist_are_kept_unless_others_are_given() {
    isolated(|| {
        let path = only_config("10.conflist", LIST);
        let deadline = || json_of(&path)["plugins"][1]["deadline"].clone();
        succeed(&mut agent::command(&["install", "--plugin-config", r#"{"deadline": "15s"}"#]));
        run("install");
        assert_eq!(deadline(), "15s");
        succeed(&mut agent::command(&["install", "--plugin-config", "{}"]));
        assert_eq!(deadline(), Value::Null);
    });
}

#[test]
fn the_agent_waits_for_the_main_cni_repairs_the_entry_and_backs_off_from_a_fight() {
    isolated(|| {
        let running = Agent::start_with(&["--install"]);
        let readiness = || agent::get("/readyz").unwrap();
        eventually("the reason", || readiness().body.contains("no CNI config yet"));
        assert!(Path::new(BIN_DIR).join("cni-drain").exists() && !Path::new(CONF_DIR).exists());

        let single = only_config("10.conf", SINGLE);
        for _ in 0..5 {
            eventually("the repair", || {
                !single.exists() && has_entry(&single.with_extension("conflist"))
            });
            eventually("readiness", || readiness().status == 200);
            fs::write(&single, SINGLE).unwrap();
        }
        eventually("the back-off", || running.log().contains("the next repair waits"));
        eventually("a repair after it", || !single.exists());
    });
}

#[test]
fn our_own_write_waits_for_running_holds_up_to_max_deadline() {
    on_node(|lab| {
        let path = only_config("10.conflist", LIST);
        run("install");
        let pod = lab.pod("web");
        let (download, del) = (pod.download(Family::V4), pod.del_and_hold());
        let mut patient =
            agent::command(&["uninstall", "--plugin-config", r#"{"maxDeadline": 45}"#])
                .spawn()
                .unwrap();
        succeed(&mut agent::command(&["install", "--plugin-config", r#"{"maxDeadline": 1}"#]));
        assert!(!del.is_finished() && patient.try_wait().unwrap().is_none());
        assert_eq!(json_of(&path)["plugins"][1]["maxDeadline"], 1);

        assert_eq!(download.read(), Received::WHOLE);
        assert!(patient.wait().unwrap().success() && !has_entry(&path));
    });
}

#[test]
fn there_is_an_entry_only_while_the_chains_other_plugins_are_in_the_bin_dir() {
    isolated(|| {
        let path = only_config("10.conflist", LIST);
        let elsewhere = |more: &[&str]| {
            let mut install = agent::command(&["install", "--cni-bin-dir", "/run/elsewhere"]);
            install.args(more);
            install
        };
        run("install");
        let message = fail(&mut elsewhere(&[]));
        for part in [r#""ptp" is not in /run/elsewhere"#, "cni.binDir", "/home/kubernetes/bin"] {
            assert!(message.contains(part), "{message}");
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), LIST);
        assert!(!Path::new("/run/elsewhere").exists());

        succeed(&mut elsewhere(&["--trust-bin-dir"]));
        assert!(has_entry(&path));
        fail(elsewhere(&[]).env("CNI_DRAIN_TRUST_BIN_DIR", "False"));
        symlink("/not/mounted/here", "/run/elsewhere/ptp").unwrap();
        succeed(&mut elsewhere(&[]));
        assert!(has_entry(&path));
    });
}

#[test]
fn a_binary_that_cannot_be_written_gets_no_entry_and_a_remedy() {
    isolated(|| {
        let path = only_config("10.conflist", LIST);
        run("install");
        sh(format!("rm {BIN_DIR}/cni-drain; chown 1001 {BIN_DIR}"));
        let message =
            fail(&mut agent::through(&["setpriv", "--bounding-set=-dac_override"], &["install"]));
        assert!(message.contains("user 1001") && message.contains("CAP_DAC_OVERRIDE"), "{message}");
        assert!(!has_entry(&path));

        // The unit's own capabilities are enough.
        let unit = fs::read_to_string(project("deploy").join("drain-agent.service")).unwrap();
        let granted =
            unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
        let granted = granted.to_lowercase().replace("cap_", "+").replace(' ', ",");
        succeed(&mut agent::through(
            &["setpriv", &format!("--bounding-set=-all,{granted}")],
            &["install"],
        ));
        assert!(has_entry(&path));
    });
}
