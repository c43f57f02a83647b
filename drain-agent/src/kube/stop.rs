//! Reads from a Pod object how it was stopped: since when, and whether by force.

use k8s_openapi::api::core::v1::Pod as PodObject;

const KILLED: i32 = 137;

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
