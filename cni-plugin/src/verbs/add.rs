//! ADD: pass the result on, and have the sandbox counted.

use std::collections::BTreeMap;

use drain_api::time::Uptime;
use drain_core::{netns::Netns, store::RunDir};
use serde_json::value::{RawValue, to_raw_value};

use crate::{
    agent::Agent,
    call::{self, CniError, Config, Invocation},
    fail_open, log,
};

pub fn add(call: &Invocation) -> Result<(), CniError> {
    call::answer(previous_result(&call.config))?;
    // The pod has its answer. Nothing below may fail it or keep it waiting.
    fail_open::install();
    fail_open::watchdog(Uptime::now());

    let (settings, warnings) = call.config.entry().settings();
    log::warnings(&warnings);
    let Some(path) = &call.netns else { return Ok(()) };
    let sandbox = match Netns::open(path) {
        Ok(netns) => call.sandbox(&netns),
        Err(error) => {
            log::line(format_args!(
                "ADD pod={} is not counted: netns {}: {error}",
                call.name,
                path.display()
            ));
            return Ok(());
        }
    };
    log::warnings(&settings.policy(&call.name.namespace, &sandbox.annotations).1);

    let run_dir = RunDir::new(settings.run_dir);
    let mut agent = Agent::connect(&run_dir);
    let stem = call.key.file_stem();
    run_dir.clocks().remove(&stem);
    agent.tolerate(run_dir.sandboxes().put(&stem, &sandbox));
    agent.add(sandbox);
    Ok(())
}

/// `prevResult` byte for byte, unless it lacks the `cniVersion` that a result must have.
fn previous_result(config: &Config) -> String {
    let mut fields: BTreeMap<String, Box<RawValue>> = config.get("prevResult").unwrap_or_default();
    match config.raw("prevResult") {
        Some(raw) if fields.contains_key("cniVersion") => raw.get().to_owned(),
        _ => {
            fields.extend(
                to_raw_value(&config.cni_version())
                    .map(|version| ("cniVersion".to_owned(), version)),
            );
            serde_json::to_string(&fields).unwrap_or_default()
        }
    }
}
