//! Lines on stderr, which the runtime copies to its own log.

use std::{fmt::Display, io::Write};

use drain_api::{drain::Drain, record::label, text::Plain, value::Warning};
use drain_core::PLUGIN_NAME;

/// Unlike `eprintln!`, this survives a runtime that restarted and left the pipe closed.
pub fn line(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("{PLUGIN_NAME}: {}\n", Plain(message)).as_bytes());
}

pub fn warnings(warnings: &[Warning]) {
    // More warnings would only fill the pipe.
    for warning in warnings.iter().take(16) {
        line(format_args!("warning: {warning}"));
    }
}

pub fn drain(drain: &Drain) {
    let lost = drain.bytes_lost.map_or("unknown".to_owned(), |bytes| bytes.to_string());
    let reason =
        drain.reason.as_ref().map_or(String::new(), |reason| format!(" reason={reason:?}"));
    line(format_args!(
        "DEL pod={} id={} outcome={} waitedMs={} bytesQueued={} bytesLost={lost} flowsReset={} flowsNotReset={}{reason}",
        drain.name,
        drain.key.id,
        label(drain.outcome),
        drain.waited_ms,
        drain.bytes_queued,
        drain.flows_reset,
        drain.flows_not_reset,
    ));
}
