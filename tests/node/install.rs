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
    traffic::{End, Received},
};
use serde_json::{Value, json};

use crate::on_node;

const LIST: &str = r#"{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp"}]}"#;
const SINGLE: &str = r#"{"cniVersion": "0.3.1", "name": "lab", "type": "ptp"}"#;

fn run(verb: &str) -> String {
    succeed(&mut agent::command(&[verb]))
}

/// Empties the config directory and puts one file in it.
fn only_config(name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    sh(format!("rm -rf {CONF_DIR}; mkdir {CONF_DIR}"));
    let path = Path::new(CONF_DIR).join(name);
    fs::write(&path, content).unwrap();
    path
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn json_of(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn has_entry(path: &Path) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.contains(r#""type":"cni-drain""#))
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
            run("install");

            let list = path.with_extension("conflist");
            assert_eq!(files_in(Path::new(CONF_DIR)), [list.as_path()]);
            let (mut after, metadata) = (json_of(&list), fs::metadata(&list).unwrap());
            let ours = after["plugins"].as_array_mut().unwrap().pop().unwrap();
            assert_eq!(
                ours,
                json!({"type": "cni-drain", "capabilities": {"io.kubernetes.cri.pod-annotations": true}})
            );
            if list == path {
                assert_eq!(after, before);
            } else {
                assert_eq!(
                    [&after["name"], &after["cniVersion"], &after["plugins"]],
                    [&before["name"], &before["cniVersion"], &json!([before])]
                );
            }
            assert!(run("install").starts_with("already in"));
            assert_eq!(
                (fs::metadata(&list).unwrap().ino(), metadata.mode() & 0o777),
                (metadata.ino(), 0o640)
            );

            run("uninstall");
            assert_eq!(files_in(Path::new(CONF_DIR)), [path.as_path()]);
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
        eventually("the truce", || running.log().contains("cni.exclusive=false"));
        eventually("a repair after it", || !single.exists());
    });
}

#[test]
fn a_change_in_the_config_directory_ends_running_holds() {
    on_node(|lab| {
        only_config("10.conflist", LIST);
        let _agent = Agent::start();
        let pod = lab.pod("web");
        let (download, del) = (pod.download(Family::V4), pod.del());
        agent::await_status("web", "held", true);
        fs::write(Path::new(CONF_DIR).join("calico-kubeconfig"), "a new token").unwrap();
        assert_eq!(del.finish().outcome(), "released");
        assert_eq!(agent::drain("web")["reason"], "the CNI config directory changed");
        download.read().assert_cut(End::Reset);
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
