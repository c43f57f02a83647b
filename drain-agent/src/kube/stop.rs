//! Reads from a Pod object how it is stopped: by what hook, since when, and whether by force.

use drain_api::termination::PreStop;
use drain_core::{time::millis, value};
use k8s_openapi::api::core::v1::{LifecycleHandler, Pod as PodObject, PodSpec};

use super::hooks;

const KILLED: i32 = 137;

/// The kind of its hooks, and the longest of those that are only a sleep.
pub fn pre_stop(spec: &PodSpec) -> (PreStop, Option<u64>) {
    let handlers = spec.containers.iter().filter_map(hooks::pre_stop);
    let sleep_ms = handlers.clone().filter_map(only_sleep_ms).max();
    let kind =
        if spec.containers.iter().any(|container| hooks::is_meant_for_us(spec, &container.name)) {
            PreStop::Gate
        } else if sleep_ms.is_some() {
            PreStop::Sleep
        } else if handlers.count() > 0 {
            PreStop::Script
        } else {
            PreStop::None
        };
    (kind, sleep_ms)
}

/// A native sidecar counts if it has a hook.
pub fn do_hooks_differ(spec: &PodSpec) -> bool {
    let mut own = spec.containers.iter().map(|one| hooks::pre_stop(one).map(only_sleep_ms));
    let first = own.next().flatten();
    let mut sidecars = spec.init_containers.iter().flatten();
    own.any(|other| other != first) || sidecars.any(|one| hooks::pre_stop(one).is_some())
}

fn only_sleep_ms(handler: &LifecycleHandler) -> Option<u64> {
    if let Some(sleep) = &handler.sleep {
        return u64::try_from(sleep.seconds).ok()?.checked_mul(1000);
    }
    let is = |path: &str, name: &str| path.rsplit('/').next() == Some(name);
    let words = match handler.exec.as_ref()?.command.as_deref()? {
        [shell, option, script] if (is(shell, "sh") || is(shell, "bash")) && option == "-c" => {
            Vec::from_iter(script.split_whitespace())
        }
        words => words.iter().map(String::as_str).collect(),
    };
    match words[..] {
        [program, time] if is(program, "sleep") => value::duration(time).ok().map(millis),
        _ => None,
    }
}

/// The API has the deletion's time to the second. If the news is fresh, `now_ms` is more exact.
pub fn deleted_at_ms(object: &PodObject, now_ms: u64) -> Option<u64> {
    let metadata = &object.metadata;
    let due = metadata.deletion_timestamp.as_ref()?.0.as_second();
    let second =
        u64::try_from(due.checked_sub(metadata.deletion_grace_period_seconds.unwrap_or(0))?)
            .ok()?;
    Some(if now_ms / 1000 > second + 1 { second * 1000 } else { now_ms })
}

/// `None` until all its containers have ended.
pub fn was_killed(object: &PodObject) -> Option<bool> {
    let statuses = object.status.as_ref()?.container_statuses.as_ref()?;
    let ends: Option<Vec<_>> =
        statuses.iter().map(|status| status.state.as_ref()?.terminated.as_ref()).collect();
    // A container that ran out of memory has the same code, and another reason.
    Some(ends?.iter().any(|end| end.exit_code == KILLED && end.reason.as_deref() == Some("Error")))
}

pub fn has_crashed(object: &PodObject) -> bool {
    let Some(status) = &object.status else { return false };
    let all = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut states = all.flat_map(|status| [&status.state, &status.last_state]).flatten();
    states.any(|state| state.terminated.as_ref().is_some_and(|end| end.exit_code != 0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sleep_is_told_from_a_script_that_has_one() {
        let exec = |words: &[&str]| json!({"exec": {"command": words}});
        for (handler, expected) in [
            (json!({"sleep": {"seconds": 5}}), Some(5000)),
            (exec(&["/bin/sleep", "0.5"]), Some(500)),
            (exec(&["bash", "-c", "sleep 15s\n"]), Some(15_000)),
            (exec(&["sh", "-c", "sleep 5 && stop"]), None),
            (exec(&["sleep", "$DELAY"]), None),
        ] {
            assert_eq!(only_sleep_ms(&serde_json::from_value(handler).unwrap()), expected);
        }
    }
}
