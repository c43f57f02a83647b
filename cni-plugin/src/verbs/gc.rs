//! GC: forget the sandboxes of this network that the runtime no longer lists.

use drain_core::store::RunDir;
use serde::Deserialize;

use crate::{agent::Agent, call::Invocation, log};

#[derive(Deserialize)]
struct Valid {
    #[serde(rename = "containerID")]
    id: String,
    ifname: String,
}

pub fn gc(call: &Invocation) {
    // The spec's text and libcni's code once named the key differently.
    let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
    let Some(key) = keys.into_iter().find(|key| call.config.raw(key).is_some()) else { return };
    let Some(valid) = call.config.get::<Option<Vec<Valid>>>(key) else {
        return log::line(format_args!("GC skipped: {key} is not a list of attachments"));
    };
    // Go writes an empty list as null.
    let valid = valid.unwrap_or_default();

    let run_dir = RunDir::new(call.config.entry().settings().0.run_dir);
    let mut agent = Agent::connect(&run_dir);
    let (records, network) = (run_dir.sandboxes(), call.config.network());
    for stem in records.stems() {
        let Some(Some(sandbox)) = agent.tolerate(records.get(&stem)) else { continue };
        let is_valid =
            valid.iter().any(|v| v.id == sandbox.key.id && v.ifname == sandbox.key.ifname);
        if sandbox.network == network && !is_valid {
            agent.forget(&sandbox.key);
        }
    }
}
