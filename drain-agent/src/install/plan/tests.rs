use proptest::prelude::*;
use serde_json::json;

use super::*;

const DIR: &str = "/etc/cni/net.d";
const OURS: &str = r#"{"type":"cni-drain","mode":"observe"}"#;
const STALE: &str = r#"{"type":"cni-drain","mode":"enforce"}"#;

fn dir(files: &[(&str, &str)]) -> Configs {
    let files = files.iter().map(|(name, text)| (Path::new(DIR).join(name), Ok(text.to_string())));
    Configs { dir: DIR.into(), files: files.collect(), ..Configs::default() }
}

fn list(plugins: &[&str]) -> String {
    format!(r#"{{"cniVersion":"1.0.0","name":"pods","plugins":[{}]}}"#, plugins.join(","))
}

fn single(kind: &str) -> String {
    format!(r#"{{"cniVersion":"1.0.0","name":"pods","type":"{kind}"}}"#)
}

fn thin(delegates: &[&str]) -> String {
    let delegates = delegates.join(",");
    format!(r#"{{"cniVersion":"1.0.0","name":"m","type":"multus","delegates":[{delegates}]}}"#)
}

fn thick(network: &str) -> String {
    json!({"cniVersion": "1.0.0", "name": "m", "type": "multus-shim", "clusterNetwork": network})
        .to_string()
}

/// What the first release made of a single config, whoever owned it.
fn renamed(single: &str, name: &str) -> String {
    let list = conflist::wrap(single, name).unwrap() + "\n";
    Conflist::parse(&list).unwrap().with_entry(&STALE.parse().unwrap()).unwrap()
}

fn wanted() -> Wanted<'static> {
    Wanted {
        entry: OURS.parse().unwrap(),
        keeps_keys: false,
        converts_any_single: false,
        reads_drop_ins: Some(true),
        is_list_restored: false,
        bin_dir: Path::new("/opt/cni/bin"),
        is_in_bin_dir: &|kind| kind != "absent",
    }
}

#[track_caller]
fn installed(before: &Configs) -> Configs {
    let plan = install(before, &wanted());
    plan.chain.unwrap();
    plan.configs
}

#[track_caller]
fn refused(before: &Configs, cause: &str) -> Configs {
    let plan = install(before, &wanted());
    let problem = format!("{:#}", plan.chain.unwrap_err());
    assert!(problem.contains(cause), "{problem}");
    plan.configs
}

#[test]
fn a_wrong_bin_dir_takes_every_entry_out() {
    let (main, absent) = (single("ptp"), single("absent"));
    let before = dir(&[
        ("1.conflist", &list(&[&main, &absent, OURS])),
        ("2.conflist", &list(&[&main, OURS])),
    ]);
    let after = dir(&[("1.conflist", &list(&[&main, &absent])), ("2.conflist", &list(&[&main]))]);
    assert_eq!(refused(&before, "\"absent\" is not in /opt/cni/bin"), after);
    refused(&dir(&[("0.conf", &thin(&[&list(&[&absent])]))]), "\"absent\"");
}

#[test]
fn only_a_reference_plugins_single_config_is_converted_unasked() {
    for kind in ["ovn-k8s-cni-overlay", "loopback"] {
        let before = dir(&[("1.conf", &single(kind))]);
        assert_eq!(refused(&before, "--convert-single-config"), before);
        let asked = install(&before, &Wanted { converts_any_single: true, ..wanted() });
        assert!(asked.chain.unwrap().path.ends_with("1.conflist"));
    }
    let after = installed(&dir(&[("1.conf", &single("bridge"))]));
    assert_eq!(Chain::find(&after).unwrap().types, ["bridge", "cni-drain"]);
}

#[test]
fn under_multus_the_entry_goes_into_the_delegate() {
    let (bare, ours) = (list(&[&single("flannel")]), list(&[&single("flannel"), OURS]));
    let by_path = thick("/host/etc/cni/net.d/2.conflist");
    let with_main = |multus: &str, main: &str| {
        dir(&[("0.conf", multus), ("1.conflist", &bare), ("2.conflist", main)])
    };
    assert_eq!(installed(&with_main(&by_path, &bare)), with_main(&by_path, &ours));
    assert_eq!(
        installed(&with_main(&thin(&[&bare, &bare]), &bare)),
        with_main(&thin(&[&ours, &bare]), &bare)
    );
    assert_eq!(
        installed(&dir(&[("0.conflist", &list(&[&thin(&[&bare]), STALE]))])),
        dir(&[("0.conflist", &list(&[&thin(&[&ours])]))])
    );
}

#[test]
fn a_delegate_that_cannot_be_reached_is_named() {
    for (network, cause) in [
        ("calico", "network \"calico\""),
        ("/run/multus/1.conf", "not a file in /etc/cni/net.d"),
        ("/host/etc/cni/net.d/gone.conflist", "does not exist"),
        ("/host/etc/cni/net.d/1.conf", "would not find it under another name"),
    ] {
        let before = dir(&[("0.conf", &thick(network)), ("1.conf", &single("ptp"))]);
        assert_eq!(refused(&before, cause), before);
    }
    let in_a_list = |plugins: &[&str]| dir(&[("0.conflist", &list(plugins))]);
    assert_eq!(installed(&in_a_list(&[&thick("calico")])), in_a_list(&[&thick("calico"), OURS]));
}

#[test]
fn an_upgrade_gives_back_what_the_first_release_renamed() {
    let ovn = single("ovn-k8s-cni-overlay");
    let (copy, original) = (("1.conflist", &*renamed(&ovn, "1.conf")), ("1.conf", &*ovn));
    assert_eq!(refused(&dir(&[copy]), "single config"), dir(&[original]));
    assert_eq!(refused(&dir(&[copy, original]), "single config"), dir(&[original]));

    let multus = |plugins: &[&str]| thin(&[&list(plugins)]);
    let before = dir(&[("0.conflist", &renamed(&multus(&[&ovn]), "0.conf"))]);
    assert_eq!(installed(&before), dir(&[("0.conf", &multus(&[&ovn, OURS]))]));
}

#[test]
fn a_list_of_ours_that_multus_has_come_to_name_keeps_its_name() {
    let multus = thick("/host/etc/cni/net.d/1.conflist");
    let before = dir(&[("0.conf", &multus), ("1.conflist", &renamed(&single("ptp"), "1.conf"))]);
    assert_eq!(Chain::find(&uninstall(&before)).unwrap().types, ["ptp"]);
}

#[test]
fn with_no_keys_given_the_copies_follow_the_entry_in_use() {
    let with = |entry| list(&[&single("ptp"), entry]);
    let before = dir(&[("1.conflist", &with(STALE)), ("2.conflist", &with(OURS))]);
    assert_eq!(
        install(&before, &Wanted { keeps_keys: true, ..wanted() }).configs,
        dir(&[("1.conflist", &with(STALE)), ("2.conflist", &with(STALE))])
    );
}

#[test]
fn plugins_that_cut_the_path_are_found_wherever_they_run_before_us() {
    let [main, cilium, istio, portmap] = ["ptp", "cilium-cni", "istio-cni", "portmap"].map(single);
    let cutting = |text: &str, drop_ins: &[(&str, &str)]| {
        Chain::find(&with_drop_ins(text, drop_ins)).unwrap().cutting_before_us()
    };
    assert_eq!(cutting(&list(&[&main, &portmap, OURS, &istio, &cilium]), &[]), ["cilium-cni"]);
    assert_eq!(cutting(&list(&[&thin(&[&list(&[&main, OURS])]), &portmap]), &[]), ["portmap"]);
    assert_eq!(cutting(&list(&[&main, OURS]), &[("pods/1.conf", &portmap)]), ["portmap"]);
    let around_ours = [("pods/1.conf", &*portmap), ("pods/2.conf", OURS), ("pods/3.conf", &cilium)];
    assert_eq!(cutting(&list(&[&main]), &around_ours), ["cilium-cni"]);
}

fn with_drop_ins(list: &str, drop_ins: &[(&str, &str)]) -> Configs {
    let drop_ins =
        drop_ins.iter().map(|(name, text)| (Path::new(DIR).join(name), text.to_string()));
    Configs { drop_ins: drop_ins.collect(), ..dir(&[("0.conflist", list)]) }
}

#[test]
fn the_entry_is_a_drop_in_only_where_that_is_read_and_is_never_there_twice() {
    let main = single("ptp");
    let (bare, line) = (list(&[&main]), format!("{OURS}\n"));
    let (other, ours) = (("pods/1.conf", &*main), ("pods/99-cni-drain.conf", &*line));
    let in_list = with_drop_ins(&list(&[&main, OURS]), &[other]);
    let dropped_in = with_drop_ins(&bare, &[other, ours]);
    let both = with_drop_ins(&list(&[&main, STALE]), &[other, ours, ("old/1.conf", STALE)]);
    for (before, reads_drop_ins, is_list_restored, after) in [
        (&with_drop_ins(&bare, &[other]), Some(true), false, &in_list),
        (&in_list, Some(true), true, &dropped_in),
        (&in_list, Some(false), true, &in_list),
        (&in_list, None, true, &in_list),
        (&dropped_in, Some(true), false, &dropped_in),
        (&dropped_in, Some(false), false, &in_list),
        (&dropped_in, None, false, &dropped_in),
        (&both, Some(true), false, &dropped_in),
        (&both, Some(false), false, &in_list),
    ] {
        let plan = install(before, &Wanted { reads_drop_ins, is_list_restored, ..wanted() });
        assert_eq!(&plan.configs, after);
        assert_eq!(plan.chain.is_ok(), reads_drop_ins.is_some() || after == &in_list);
        assert_eq!(uninstall(after), with_drop_ins(&bare, &[other]));
    }
    for (before, after) in [(&in_list, &dropped_in), (&dropped_in, &in_list)] {
        let edits = before.edits_to(after);
        let has_entry = edits.iter().map(|edit| edit.text.as_deref().is_some_and(mentions_us));
        assert_eq!(Vec::from_iter(has_entry), [false, true]);
    }
}

#[test]
fn a_list_that_takes_no_drop_in_keeps_the_entry() {
    let bare = list(&[&single("ptp")]);
    let inlined_only = bare.replacen('{', r#"{"loadOnlyInlinedPlugins":"True","#, 1);
    for text in [inlined_only, list(&[&thin(&[&bare])])] {
        let before = with_drop_ins(&text, &[("pods/by-hand.conf", OURS)]);
        let after = install(&before, &Wanted { is_list_restored: true, ..wanted() }).configs;
        assert!(after.drop_ins.is_empty() && after.readable().all(|(_, text)| text.contains(OURS)));
    }
}

#[test]
fn a_config_that_cilium_has_renamed_loses_its_entry() {
    let (main, path) = (single("ptp"), Path::new(DIR).join("1.conflist.cilium_bak"));
    let backups = [(path.clone(), list(&[&main, STALE]))].into();
    let before = Configs { backups, ..dir(&[("0.conflist", &list(&[&main]))]) };
    for after in [installed(&before), uninstall(&before)] {
        assert_eq!(after.backups[&path], list(&[&main]));
        assert!(before.edits_to(&after).iter().any(|edit| edit.path == path));
    }
}

/// A file's extension, its text with no entry, and its text with stale ones.
fn any_config() -> impl Strategy<Value = (&'static str, String, String)> {
    let kind = prop::sample::select(vec!["ptp", "flannel", "absent"]);
    (kind, 0..6, any::<bool>()).prop_map(|(kind, shape, has_copy)| {
        let main = single(kind);
        let bare = list(&[&main]);
        let copy = if has_copy { list(&[&main, STALE]) } else { bare.clone() };
        let by_path = thick("/etc/cni/net.d/1.conflist");
        match shape {
            0 => ("conf", main.clone(), main),
            1 => ("conflist", bare, copy),
            2 => ("conf", thin(&[&bare, &bare]), thin(&[&copy, &copy])),
            3 => ("conflist", list(&[&thin(&[&bare])]), list(&[&thin(&[&copy]), STALE])),
            4 => ("conf", thin(&[&main]), thin(&[&main])),
            _ => ("conf", by_path.clone(), by_path),
        }
    })
}

proptest! {
    #![proptest_config(drain_core::seeded!())]

    #[test]
    fn one_pass_settles_any_directory_and_uninstall_gives_it_back(
        files in prop::collection::vec(any_config(), 1..4),
        converts_any_single: bool,
    ) {
        let (mut clean, mut before) = (dir(&[]), dir(&[]));
        for (index, (extension, bare, stale)) in files.into_iter().enumerate() {
            let path = Path::new(DIR).join(format!("{index}.{extension}"));
            clean.set(&path, bare);
            before.set(&path, stale);
        }
        let wanted = Wanted { converts_any_single, ..wanted() };
        let plan = install(&before, &wanted);
        prop_assert!(plan.configs.readable().all(|(_, text)| !text.contains(STALE)));
        if let Ok(chain) = &plan.chain {
            prop_assert!(chain.text(&plan.configs).unwrap().contains(OURS));
        }
        prop_assert_eq!(&install(&plan.configs, &wanted).configs, &plan.configs);
        prop_assert_eq!(uninstall(&plan.configs), clean);
    }
}
