//! `drain-agent flows`: the verdict that DEL would pass on each flow now.

use anyhow::Context;
use drain_api::status::{FlowStatus, Flows};
use drain_core::{
    attachment::Attachment,
    diag::Diag,
    flow::State,
    netns::{self, Netns},
    record::Sandbox,
    relay::Hops,
    settings::{Policy, Settings},
    verdict::{Silence, Verdict, judge},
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
    let (flows, attachment) = netns
        .enter(|| Ok((Diag::open()?.snapshot(&[State::Listen])?, Attachment::read(ifname)?)))?;
    let hops = Hops::has_relay(&flows).then(|| Hops::among(&flows, &attachment));
    let explained = flows.iter().filter(|flow| flow.state.is_live()).map(|flow| {
        let why = match hops.as_ref().filter(|hops| hops.has(flow)) {
            Some(hops) => hops.owed_by(flow).map_or(Verdict::Internal, |(why, _)| why),
            None => judge(flow, &attachment, Silence::passive(flow), settings),
        };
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
