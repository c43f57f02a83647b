//! Which pods with no hook the label adds a wait to, and how much time that takes.

use drain_api::value;
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::{mode::Label, reason::Reason};
use crate::network::has_cloud_balancer;

/// These start a pod's replacement as soon as it is deleted. Other owners may wait until it has gone.
const PROMPT_OWNERS: [&str; 2] = ["ReplicaSet", "ReplicationController"];

/// AWS's network load balancer, the slowest, hears after two minutes.
const CLOUD_BALANCER_SECONDS: u64 = 150;

/// A wait only lengthens the outage of a pod whose replacement waits for it.
pub fn check_owners(metadata: &ObjectMeta, label: &Label) -> Result<(), Reason> {
    let mut owners = metadata.owner_references.iter().flatten();
    match owners.find(|owner| !PROMPT_OWNERS.contains(&owner.kind.as_str())) {
        Some(owner) if !label.is_the_pods => Err(Reason::ReplacementWaits(owner.kind.clone())),
        _ => Ok(()),
    }
}

/// The wait's parameters, of which the pod's own come last and so win.
pub fn query(spec: &PodSpec, typed: &str, default_sleep_seconds: u64) -> String {
    if !has_cloud_balancer(spec) {
        return typed.to_owned();
    }
    let separator = if typed.is_empty() { "" } else { "&" };
    format!("sleep={}{separator}{typed}", default_sleep_seconds.max(CLOUD_BALANCER_SECONDS))
}

/// The longest that the query lets the gate wait, rounded up. The grace period is raised by that.
pub fn longest_seconds(query: &str, default_sleep_seconds: u64) -> u64 {
    let query = query.replace(' ', "").to_ascii_lowercase();
    let last =
        |key| query.split('&').filter_map(|pair| seconds(pair.strip_prefix(key)?)).next_back();
    let others = ["min=", "timeout=", "quiet="].into_iter().filter_map(last);
    others.fold(last("sleep=").unwrap_or(default_sleep_seconds), u64::max)
}

/// Only of the forms that CEL reads alike.
fn seconds(text: &str) -> Option<u64> {
    let has_digits = |part: &str, most| {
        (1..=most).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit())
    };
    let is_number = |number: &str| {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
        has_digits(whole, 5) && has_digits(fraction, 3)
    };
    let mut numbers = text.split(['m', 's', 'h']).filter(|part| !part.is_empty());
    let time = value::duration(text).ok().filter(|_| text.len() <= 20 && numbers.all(is_number))?;
    Some(time.as_secs() + u64::from(time.subsec_nanos() > 0))
}
