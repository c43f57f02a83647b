//! The chained CNI plugin. To follow a DEL, read `verbs/del.rs`, `hold/` and `ledger/`.

mod agent;
mod call;
mod clock;
mod fail_open;
mod half_closed;
mod hold;
mod ledger;
mod log;
mod outcome;
mod peers;
mod report;
mod schedule;
mod verbs;

use std::{io::Write, process::ExitCode};

use drain_api::{text::Plain, value::is_word};
use drain_core::{PLUGIN_NAME, SPEC_VERSIONS};
use serde_json::json;

use crate::call::{CniError, Invocation, variable};

fn main() -> ExitCode {
    if let Some((cause, draft)) = fail_open::interrupted_draft() {
        report::Report::finish_interrupted(&cause, &draft);
        return ExitCode::SUCCESS;
    }
    let verb = variable("CNI_COMMAND");
    let result = match verb.to_uppercase().as_str() {
        "ADD" => Invocation::read().and_then(|call| verbs::add(&call)),
        "DEL" => best_effort(&verb, verbs::del),
        "GC" => best_effort(&verb, verbs::gc),
        // Nothing of ours can be broken in a way that should cost a pod or a node its readiness.
        "CHECK" | "STATUS" => best_effort(&verb, |_| {}),
        "VERSION" => verbs::version(),
        "" => about(),
        _ => Err(CniError::bad_environment(format!(
            "CNI_COMMAND={} is not a CNI verb",
            Plain(&verb)
        ))),
    };
    let Err(CniError { code, message }) = result else { return ExitCode::SUCCESS };
    let _ = call::answer(json!({"cniVersion": call::NEWEST_VERSION, "code": code, "msg": message}));
    ExitCode::FAILURE
}

/// Runs a verb that succeeds whatever happens. An error from our DEL would skip the main plugin's.
fn best_effort(verb: &str, run: fn(&Invocation)) -> Result<(), CniError> {
    fail_open::install();
    match Invocation::read() {
        Ok(call) => run(&call),
        Err(error) => log::line(format_args!("{verb} skipped: {}", error.message)),
    }
    Ok(())
}

fn about() -> Result<(), CniError> {
    let name = format!("{PLUGIN_NAME} {}", env!("CARGO_PKG_VERSION"));
    let _ = if std::env::args_os()
        .nth(1)
        .is_some_and(|arg| is_word(&arg.to_string_lossy(), "--version"))
    {
        writeln!(std::io::stdout(), "{name}")
    } else {
        let versions = SPEC_VERSIONS.join(", ");
        writeln!(
            std::io::stderr(),
            "{name}: a CNI plugin for spec {versions}. The container runtime runs it."
        )
    };
    Ok(())
}
