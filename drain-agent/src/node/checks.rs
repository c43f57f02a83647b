//! The tests that `doctor` has the agent make on one pod.

use anyhow::Context;
use drain_api::{
    mesh::Mesh,
    status::{FilterCheck, NetworkCheck, Reach, SelectError},
};
use drain_core::{diag::Diag, flow::State};
use tokio::task;

use super::{Handle, effects::open};
use crate::{
    gate,
    model::{Pod, Target},
};

impl Handle {
    /// `None` for a pod that has no filters to check.
    pub async fn check_filters(&self, pod: String) -> Result<Option<FilterCheck>, SelectError> {
        let begun = self.ask(move |node| {
            let cookies = node.status().select(&pod)?.into_iter().map(|one| one.netns_cookie);
            let mut filtered = cookies.filter(|&cookie| node.model.has_filters(cookie));
            let site = filtered.find_map(|cookie| Some(node.listeners.get(&cookie)?.site));
            Ok(site.map(|site| (site, node.put_filters_back(site.cookie), node.gate.clone())))
        });
        let Some((site, is_done, context)) = begun.await? else { return Ok(None) };
        let _ = is_done.await;
        let mut is_seen = gate::filters_see_a_call(site.address, &context).await;
        if is_seen == Some(false)
            && let Some(is_done) = self.ask(move |node| node.note_missed_call(site.cookie)).await
        {
            let _ = is_done.await;
            is_seen = gate::filters_see_a_call(site.address, &context).await;
        }
        let check = self.ask(move |node| match is_seen {
            None => FilterCheck::Unreachable,
            Some(false) => FilterCheck::Bypassed,
            Some(true) if node.had_filters_put_back.contains(&site.cookie) => FilterCheck::PutBack,
            Some(true) => FilterCheck::Working,
        });
        Ok(Some(check.await))
    }

    pub async fn check_network(&self, pod: String) -> anyhow::Result<NetworkCheck> {
        let known = self.ask(move |node| {
            let mut cookies = node.status().select(&pod)?.into_iter().map(|one| one.netns_cookie);
            let target = cookies.find_map(|cookie| node.model.target(cookie));
            let target = target.context("its sandbox has gone")?;
            let address = node.listeners.get(&target.cookie).and_then(|one| one.site.address);
            let facts = node.model.pod_in(target.cookie).map(|(_, pod)| pod.clone());
            anyhow::Ok((target, address, facts, node.gate.clone()))
        });
        let (target, address, facts, context) = known.await?;
        let is = |fact: fn(&Pod) -> bool| facts.as_ref().is_some_and(fact);
        let reach = match address {
            // kubelet does not call the gate's port then, so a call to that would show nothing.
            Some(_) if is(|pod| pod.has_rewritten_hooks) => Some(Reach::Proxied),
            Some(address) => Some(gate::reach(address, &context).await),
            None => None,
        };
        Ok(NetworkCheck {
            mesh: task::spawn_blocking(move || mesh_in(&target)).await??,
            reach,
            gate_port: context.port,
            has_no_grace: is(|pod| pod.grace_seconds == 0 && !pod.is_forced),
        })
    }
}

fn mesh_in(target: &Target) -> anyhow::Result<Option<Mesh>> {
    let mut listeners = open(target)?.enter(Diag::open)?.snapshot(&[State::Listen])?;
    listeners.retain(|socket| socket.state == State::Listen);
    Ok(Mesh::of(|port| listeners.iter().any(|listener| listener.local.port() == port)))
}
