//! `kubectl cni-drain inject` on a very large manifest, beside kubectl's own reading of it.

use std::{fs, process::Command};

use drain_tests::shell::{project, succeed};

use crate::stats::{Samples, in_turn, target};

const DOCUMENTS: usize = 10_000;
const FILE: &str = "/run/large.yaml";

pub fn run() {
    let one = fs::read_to_string(project("tests/fixtures/shop-chart/templates/web.yaml")).unwrap();
    let named = |number| one.replace("{{ .Release.Name }}", &format!("web-{number}"));
    fs::write(FILE, Vec::from_iter((0..DOCUMENTS).map(named)).join("---\n")).unwrap();
    let mut times: [Samples; 2] = Default::default();
    for which in in_turn::<2>(3) {
        let words = ["cni-drain inject --mode=replace-sleep", "label --local --output=yaml a=b"]
            [which]
            .split(' ');
        let mut output = String::new();
        times[which]
            .time_ms(|| output = succeed(Command::new("kubectl").args(words).args(["-f", FILE])));
        assert_eq!(output.matches(["replaces=sleep", "a: b"][which]).count(), DOCUMENTS);
    }
    println!("inject: {:.0} ms; kubectl label --local: {:.0} ms", times[0], times[1]);
    let seconds = times[0].median() / 1000.0;
    target(format_args!("{DOCUMENTS} Deployments take {seconds:.1} s, at most 5"), seconds <= 5.0);
}
