//! `drain-agent flows`: the verdict that DEL would pass on each flow now.

use drain_core::{
    attachment::Attachment,
    diag::Diag,
    netns::{self, Netns},
    record::Sandbox,
    settings::{Policy, Settings},
    verdict::{Silence, judge},
};

use super::Shared;
use crate::views::{FlowStatus, Flows};

pub fn explain_flows(shared: &Shared, pod: &str) -> Result<Flows, String> {
    let mut node = shared.lock();
    let selected = node.caught_up().status().select(pod)?;
    let tracked = selected.iter().filter_map(|sandbox| node.sandboxes.get(&sandbox.key));
    let sandboxes: Vec<_> =
        tracked.map(|t| (t.record.clone(), node.settings(&t.record), node.policy(t))).collect();
    drop(node);

    let mut flows = Vec::new();
    for (record, settings, policy) in sandboxes {
        flows.extend(
            explain(&record, &settings, policy)
                .map_err(|error| format!("{}: {error}", record.netns.display()))?,
        );
    }
    flows.sort_by_key(|flow| std::cmp::Reverse((flow.holds, flow.bytes_queued)));
    Ok(Flows { flows })
}

fn explain(
    record: &Sandbox,
    settings: &Settings,
    policy: Policy,
) -> Result<Vec<FlowStatus>, netns::Error> {
    let ifname = &record.key.ifname;
    let netns = Netns::reopen(&record.netns, record.netns_cookie)?;
    let (flows, attachment) =
        netns.enter(|| Ok((Diag::open()?.snapshot(&[])?, Attachment::read(ifname)?)))?;
    let explained = flows.iter().map(|flow| {
        let why = judge(flow, &attachment, Silence::passive(flow), settings);
        FlowStatus {
            ifname: ifname.clone(),
            local: flow.local,
            peer: flow.peer,
            state: flow.state,
            bytes_queued: flow.queued_bytes(),
            holds: why.holds() && matches!(policy, Policy::Hold { .. }),
            why,
        }
    });
    Ok(explained.collect())
}
