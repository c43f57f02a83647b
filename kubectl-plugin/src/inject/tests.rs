use super::*;
use crate::manifest::{self, LONGEST_INPUT, Node};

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
    let input = input.into();
    let output = Injector::new(policy, mode).run(&input);
    output
        .map(|bytes| String::from_utf8(bytes.into()).unwrap())
        .map_err(|error| format!("{error:#}"))
}

fn inject(input: impl Into<Vec<u8>>) -> String {
    run(Some(Mode::ReplaceSleep), input).unwrap()
}

fn values(text: &str) -> Vec<Value> {
    let mut all = Vec::new();
    let collect = |root: Node<'_>| {
        all.push(root.read()?);
        Ok(None)
    };
    manifest::edit(text.as_bytes(), collect).unwrap();
    all
}

#[test]
fn every_byte_that_need_not_change_stays() {
    let manifest = |annotations: &str, hook: &str| {
        format!(
            "\
kind:   ConfigMap   # as typed
--- # web
apiVersion: apps/v1
kind: Deployment
spec:
  template:
    metadata:
      labels: {{app: 'web',  mode: 010}}   # labels
      annotations:{annotations}

    # The pod
    spec:
      containers:
      - name: app
        args: [cat, -]
        lifecycle:
          preStop:
            # for the balancer
{hook}
        image: \"web\"
"
        )
        .replace("mode: 010", "mode: \"010\"")
    };
    let sleep = "            exec:  # a shell\n              command: [sh, -c, 'sleep 15']  # 15 s";
    let annotations = "
        cni-drain/gate-injected: \"replaced sleep 15 in app\"
        cni-drain/gate-original-hooks: \"app=exec|sh|-c|sleep 15\"";
    let gate = format!(
        "            # a shell
            exec: null  # 15 s
            httpGet:
              path: \"{GATE}\"
              port: 9755
              scheme: HTTP"
    );
    let (before, after) = (manifest("", sleep), manifest(annotations, &gate));
    assert_eq!(inject(before.as_str()), after);
    assert_eq!(inject(after.as_str()), after);
    let undone = run(None, after).unwrap();
    assert!(undone.contains("httpGet: null") && values(&undone) == values(&before), "{undone}");
}

/// Each has a place where the pod's hook, its annotations or its grace period must go.
#[test]
fn a_change_has_the_same_result_however_the_manifest_is_laid_out() {
    const HOOKS: [&str; 10] = [
        "- name: app\n",
        "- name: app\n  lifecycle:\n",
        "- lifecycle: ~ # none\n  name: app\n",
        "- {name: app}\n",
        "- {name: app, lifecycle: {}, }\n",
        "- {name: app, lifecycle}\n",
        "[name: app]\n",
        "- name: app\n  lifecycle:\n    preStop:\n      exec:\n        command:\n        - sh\n        - -c\n        - |+\n          sleep 15\n\n",
        "- &first\n  name: app\n  lifecycle: &hook {preStop: {sleep: {seconds: 15}}}\n- <<: *first\n  name: twin\n- {name: third, lifecycle: *hook}\n",
        "- ? name\n  : app\n  args:\n  - >\n    folded\n  -\n",
    ];
    const METADATA: [&str; 7] = [
        "",
        "metadata:\n",
        "metadata: {}\n",
        "metadata:\n  annotations: *shared\n",
        "metadata:\n  annotations:\n    <<: *shared\n",
        "metadata: {\n  annotations: {\n    a: \"it\\'s\",\n    b: c:}\n}\n",
        "metadata:\n  annotations: &own\n    a: |\n      text\n  labels: *own\n",
    ];
    for (hook, metadata) in HOOKS.iter().flat_map(|hook| METADATA.map(|metadata| (hook, metadata)))
    {
        let indented = |text: &str, by: &str| {
            String::from_iter(text.lines().map(|line| format!("{by}{line}\n")))
        };
        let (start, containers) = (
            "apiVersion: v1\nkind: PodTemplate\nx: &shared {a: b}\ntemplate:\n",
            indented(hook, "      "),
        );
        let yaml =
            format!("{start}{}  spec:\n    containers:\n{containers}", indented(metadata, "  "));
        let json = &values(&yaml)[0];
        let expected = values(&inject(json.to_string()));
        assert!(expected[0].to_string().contains("/cni-drain?"));
        for input in [
            yaml.replace('\n', "\r\n"),
            yaml.strip_suffix('\n').unwrap().to_owned(),
            yaml,
            format!("{json:#}"),
        ] {
            let output = inject(input.as_str());
            let undone = run(None, output.as_str()).unwrap();
            assert_eq!(values(&output).len(), 1, "{output}");
            assert_eq!(values(&output), values(&inject(values(&input)[0].to_string())), "{output}");
            assert_eq!(values(&inject(undone.as_str())), values(&output), "{undone}");
            assert!(!undone.contains("cni-drain") && inject(output.as_str()) == output, "{undone}");
        }
    }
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
    for start in ["\u{feff}", "a: 1\n---\n\u{feff}"] {
        assert_eq!(inject(format!("{start}{WEB}")), start.to_owned() + &inject(WEB));
    }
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
