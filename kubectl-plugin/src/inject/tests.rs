use super::*;

const WEB: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  template:
    spec:
      containers:
        - name: app
          lifecycle: {preStop: {sleep: {seconds: 15}}}
";

const GATE: &str = "/cni-drain?sleep=15&replaces=sleep";

fn run(mode: Option<Mode>, input: impl Into<Vec<u8>>) -> Result<String, String> {
    let policy = LabelRules {
        gate_port: 9755,
        sleep_seconds: 15,
        runtime_classes: Vec::new(),
        node_selector: [].into(),
    };
    let output = Injector::new(policy, mode).run(input.into());
    output.map(|bytes| String::from_utf8(bytes).unwrap()).map_err(|error| format!("{error:#}"))
}

fn inject(input: impl Into<Vec<u8>>) -> String {
    run(Some(Mode::ReplaceSleep), input).unwrap()
}

fn values(text: &str) -> Vec<Value> {
    let mut all = Vec::new();
    let collect = |root: &mut Node| {
        all.push(root.to_value());
        Ok(false)
    };
    manifest::edit(text, collect).unwrap();
    all
}

#[test]
fn only_the_hook_changes_and_undo_gives_it_back() {
    let other = "# as typed\nkind:   ConfigMap\ndata: {a: 010,  'b': \"no\"}   # and so on\n";
    let input = format!("{other}--- # web\n# Source: web.yaml\n{WEB}\n# next\n---\n{other}");
    let expected = format!(
        "{other}--- # web
# Source: web.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  template:
    spec:
      containers:
        - name: app
          lifecycle:
            preStop:
              httpGet:
                path: \"{GATE}\"
                port: 9755
    metadata:
      annotations:
        cni-drain/gate-injected: \"replaced sleep 15 in app\"
        cni-drain/gate-original-hooks: \"app=sleep|15\"

# next
---
{other}"
    );
    assert_eq!(inject(input.as_str()), expected);
    assert_eq!(inject(expected.as_str()), expected);
    let spec = |text: &str| values(text)[1]["spec"]["template"]["spec"].take();
    assert_eq!(spec(&run(None, expected).unwrap()), spec(&input));
}

#[test]
fn a_pod_that_keeps_its_hook_gets_the_label_and_undo_takes_only_that_one() {
    let template =
        |mode, text: &str| values(&run(mode, text).unwrap()).remove(0)["spec"]["template"].take();
    let script = WEB.replace("sleep: {seconds: 15}", "exec: {command: [stop]}");
    for (mode, input) in [(Mode::Enabled, WEB), (Mode::ReplaceSleep, &script)] {
        let (before, after) = (template(None, input), template(Some(mode), input));
        assert_eq!(after["spec"], before["spec"]);
        assert_eq!(after["metadata"]["labels"], json!({KEY: "enabled"}));
        let labelled = run(Some(mode), input).unwrap();
        assert_eq!(run(Some(mode), labelled.as_str()).unwrap(), labelled);
        assert!(!run(None, labelled).unwrap().contains("cni-drain"));
    }
    let own = WEB.replace(
        "  template:\n",
        "  template:\n    metadata: {labels: {cni-drain/gate: enabled}}\n",
    );
    assert_eq!(
        [Some(Mode::Enabled), None].map(|mode| run(mode, own.as_str()).unwrap()),
        [own.clone(), own]
    );
    assert!(inject(run(Some(Mode::Enabled), WEB).unwrap()).contains(GATE));
}

#[test]
fn every_kind_with_a_pod_template_is_found_in_every_container() {
    let template = values(WEB).remove(0)["spec"]["template"].take();
    let objects = crate::workload::KINDS.map(|kind| {
        let mut object =
            kind.template.iter().rev().fold(template.clone(), |inner, key| json!({*key: inner}));
        object["apiVersion"] =
            format!("{}/{}", kind.group, kind.version).trim_start_matches('/').into();
        object["kind"] = kind.name.into();
        object
    });
    let texts = objects.each_ref().map(Value::to_string);
    let list = |kind| json!({"apiVersion": "v1", "kind": kind, "items": objects});
    for input in [
        texts.join("\n"),
        texts.join("\n---\n"),
        list("List").to_string(),
        format!("{:#}\n", list("ResourceList")),
    ] {
        let output = inject(input);
        assert_eq!(output.matches(GATE).count(), 10, "{output}");
        assert_eq!(inject(output.as_str()), output);
    }
    let typed = json!({"apiVersion": "apps/v1", "kind": "DeploymentList", "items": [{"spec": {"template": template}}]});
    assert!(inject(typed.to_string()).contains(GATE));
    let meshed =
        "kind: Namespace\nmetadata: {name: shop, labels: {istio-injection: enabled}}\n---\n";
    for left_alone in [
        WEB.replace("apps/v1", "apps.kruise.io/v1"),
        meshed.to_owned() + &WEB.replace("{name: web}", "{namespace: shop}"),
        WEB.replace(
            "  template:\n",
            "  template:\n    metadata: {labels: {cni-drain/gate: 'off'}}\n",
        ),
    ] {
        assert_eq!(inject(left_alone.as_str()), left_alone);
    }
}

#[test]
fn files_as_windows_saves_them_give_the_same() {
    let utf16 = "\u{feff}".encode_utf16().chain(WEB.encode_utf16()).flat_map(u16::to_le_bytes);
    assert_eq!(inject(Vec::from_iter(utf16)), inject(WEB));
    assert_eq!(inject(format!("\u{feff}{WEB}")), inject(WEB));
    assert_eq!(inject(WEB.replace('\n', "\r\n")), inject(WEB).replace('\n', "\r\n"));
}

#[test]
fn an_alias_shares_no_change() {
    let input = WEB.replace("lifecycle: {", "lifecycle: &shared {")
        + "      initContainers: []\nstatus: {<<: *shared, more: 1}\n";
    let output = values(&inject(input)).remove(0);
    assert_eq!(output["status"], json!({"preStop": {"sleep": {"seconds": 15}}, "more": 1}));
}

#[test]
fn bad_input_is_named_by_document_and_line() {
    let bomb = (1..30).fold("a0: &a0 [x]\n".to_owned(), |text, n| {
        text + &format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)
    });
    for (second, expected) in [
        (
            WEB.replace("seconds: 15", "seconds: soon"),
            "document 2, line 19: spec.containers[0].lifecycle.preStop.sleep.seconds: invalid type",
        ),
        ("a: 1\n b: 2\n".to_owned(), "document 2, line 12: "),
        ("a: {{ .Values.a }}\n".to_owned(), "document 2, line 11: a key is a list or a map"),
        ("- kind: Pod\n".to_owned(), "document 2, line 11: this is not a Kubernetes object"),
        (
            format!("a: {}{}", "[".repeat(200), "]".repeat(200)),
            "document 2, line 11: it is nested more than 100 deep",
        ),
        (bomb, "the aliases stand for more than 64 MiB"),
    ] {
        let error = run(Some(Mode::Enabled), format!("{WEB}---\n{second}")).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(run(None, b"a: 1\nb: caf\xe9\n").unwrap_err(), "line 2 is not UTF-8");
    assert_eq!(
        run(None, vec![b' '; LONGEST_INPUT as usize + 1]).unwrap_err(),
        "it is larger than 64 MiB"
    );
}
