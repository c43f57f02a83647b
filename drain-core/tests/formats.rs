//! What one release wrote, every later one must read. Never edit the files in `format-1`.

use std::fs;

use drain_api::record::{Key, Outcome};
use drain_core::{
    protocol::{Directive, Fault, Reply, Request},
    store::{Error, RecordDir, RunDir},
};
use proptest::prelude::*;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Reads the sample, and checks that writing it again loses no field.
fn read_whole<T: Serialize + DeserializeOwned>(records: fn(&RunDir) -> RecordDir<T>) -> T {
    let scratch = tempfile::tempdir().unwrap();
    let (old, new) =
        (records(&RunDir::new("tests/format-1")), records(&RunDir::new(scratch.path())));
    let value = old.get("sample").unwrap().unwrap();
    new.put("sample", &value).unwrap();
    let [old, new] = [old, new].map(|records| {
        serde_json::from_slice::<Value>(&fs::read(records.path("sample")).unwrap()).unwrap()
    });
    for (key, field) in old.as_object().unwrap() {
        assert_eq!(&new[key], field, "{key}");
    }
    value
}

#[test]
fn format_1_opens_whole() {
    assert_eq!(read_whole(RunDir::sandboxes).entry.settings().0.deadline.as_secs(), 15);
    assert_eq!(read_whole(RunDir::clocks).outcome, Some(Outcome::PeerReset));
    assert_eq!(read_whole(RunDir::results).bytes_lost, Some(4096));
}

#[test]
fn a_newer_format_is_told_from_a_corrupt_file() {
    let dir = tempfile::tempdir().unwrap();
    let records = RunDir::new(dir.path()).sandboxes();
    fs::create_dir(dir.path().join("sandboxes")).unwrap();
    fs::write(records.path("newer"), r#"{"version": 2}"#).unwrap();
    fs::write(records.path("corrupt"), r#"{"version": 1}"#).unwrap();
    assert!(matches!(records.get("newer"), Err(Error::Newer { version: 2, .. })));
    assert!(matches!(records.get("corrupt"), Err(Error::Corrupt { .. })));
}

#[test]
fn what_a_newer_peer_adds_to_the_protocol_is_passed_over() {
    let reply: Reply<Directive> =
        serde_json::from_str(r#"{"ok": {"flows": 3, "mood": "calm"}}"#).unwrap();
    assert_eq!(reply, Reply::Ok(Directive { flows: Some(3), ..Directive::default() }));
    let request: Request =
        serde_json::from_str(r#"{"request": "fault", "fault": "novel", "detail": "", "more": 1}"#)
            .unwrap();
    assert_eq!(request, Request::Fault { fault: Fault::Other, detail: String::new() });
    assert_eq!(serde_json::from_str::<Outcome>(r#""novel""#).unwrap(), Outcome::Unknown);
}

proptest! {
    #![proptest_config(drain_core::seeded!())]

    #[test]
    fn each_key_has_a_file_name_of_its_own(parts in ["[./@%a \\x00]{0,4}", "[./@%a]{0,3}", "[./@%a \\x00]{0,4}", "[./@%a]{0,3}"]) {
        let [a, b, c, d] = parts;
        let (one, other) = (Key { id: a, ifname: b }, Key { id: c, ifname: d });
        prop_assert!(!one.file_stem().contains(['/', '\0']));
        prop_assert_eq!(one.file_stem() == other.file_stem(), one == other);
    }
}
