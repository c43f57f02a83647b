//! `cargo xtask bench`: each figure beside its rival, interleaved in one run.

mod baseline;
mod calls;
mod chart;
mod commands;
mod counting;
mod filters;
mod fleet;
mod gated;
mod inject;
mod load;
mod node;
mod report;
mod resets;
mod rollout;
mod stall;
mod stats;
mod teardown;

use std::{path::PathBuf, process::ExitCode};

use drain_tests::isolated_program;

const BENCHMARKS: [(&str, fn()); 21] = [
    ("teardown", teardown::run),
    ("calls", calls::idle),
    ("lag", calls::lag),
    ("ebpf", counting::time),
    ("traffic", counting::traffic),
    ("filters", filters::run),
    ("node", node::full_node),
    ("scale", node::scale),
    ("gated", gated::run),
    ("report", report::run),
    ("inject", inject::run),
    ("commands", commands::run),
    ("resets", resets::many_peers),
    ("starved", resets::with_little_cpu),
    ("crowded", resets::crowded_node),
    ("loss", resets::pauses_under_loss),
    ("stall", stall::run),
    ("rollout", rollout::http1),
    ("rollout-grpc", rollout::grpc),
    ("rollout-servers", rollout::servers),
    ("fleet", fleet::run),
];

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let names = BENCHMARKS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no benchmark {unknown:?}; there are {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let chosen = BENCHMARKS
        .into_iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name));
    let failures = chosen.filter(|&(name, benchmark)| {
        let titled = || {
            println!("\n## {name}\n");
            benchmark();
            if stats::has_failed() {
                std::process::exit(1);
            }
        };
        !isolated_program(titled, &[name.to_owned()])
    });
    let failures = Vec::from_iter(failures.map(|(name, _)| name));
    if failures.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("\nfailed, or passed a limit: {}", failures.join(", "));
    ExitCode::FAILURE
}

fn poller() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("poller")
}
