//! `drain-agent flows`: the verdict that DEL would pass on each flow now.

use anyhow::Context;
use drain_api::status::{FlowStatus, Flows};
use drain_core::{
    attachment::Attachment,
    diag::Diag,
    netns::{self, Netns},
    record::Sandbox,
    settings::{Policy, Settings},
    verdict::{Silence, judge},
};

pub fn flows(sandboxes: &[(Sandbox, Settings, Policy)]) -> anyhow::Result<Flows> {
    let mut flows = Vec::new();
    for (record, settings, policy) in sandboxes {
        let explained = explain(record, settings, *policy);
        flows.extend(explained.with_context(|| format!("cannot read {}", record.netns.display()))?);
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
