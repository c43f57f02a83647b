//! `drain-agent flows`: the verdict that DEL would pass on each flow now.

use anyhow::Context;
use drain_api::{
    flow::{State, Verdict},
    record::Sandbox,
    settings::{HoldPolicy, Settings},
    status::{FlowStatus, Flows, SelectError},
    tcp::Silence,
};
use drain_core::{
    attachment::Attachment,
    diag::Diag,
    netns::{self, Netns},
    relay::Hops,
    verdict::judge,
};
use tokio::task;

use super::{Handle, Message, Node, message::HoldRules};

impl Handle {
    pub async fn flows(&self, pod: String) -> anyhow::Result<Flows> {
        let rules = self.ask(|reply| Message::HoldRules(pod, reply)).await?;
        task::spawn_blocking(move || flows(&rules)).await?
    }
}

impl Node {
    pub(super) fn hold_rules(&self, pod: &str) -> Result<Vec<HoldRules>, SelectError> {
        Ok(self.status().select(pod)?.iter().filter_map(|one| self.model.rules(&one.key)).collect())
    }
}

fn flows(sandboxes: &[HoldRules]) -> anyhow::Result<Flows> {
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
    policy: HoldPolicy,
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
            holds: why.holds() && matches!(policy, HoldPolicy::Hold { .. }),
            why,
        }
    });
    Ok(explained.collect())
}
