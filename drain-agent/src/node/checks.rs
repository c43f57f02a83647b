//! The tests that `doctor` has the agent make on one pod.

use anyhow::Context;
use drain_api::{
    flow::State,
    mesh::Mesh,
    status::{FilterCheck, NetworkCheck, Reach, SelectError},
};
use drain_core::diag::Diag;
use tokio::task;

use super::{
    Handle, Node,
    effects::open,
    message::{Mended, Message, Network},
};
use crate::{
    gate::{self, Site},
    model::{Pod, Target},
};

impl Handle {
    /// `None` for a pod that has no filters to check.
    pub async fn check_filters(&self, pod: String) -> Result<Option<FilterCheck>, SelectError> {
        let mending = self.ask(|reply| Message::MendFilters(pod, reply)).await?;
        let Some((Site { cookie, address }, mended)) = mending else { return Ok(None) };
        let _ = mended.await;
        let mut is_seen = gate::filters_see_a_call(address, &self.gate).await;
        if is_seen == Some(false)
            && let Some(mended) = self.ask(|reply| Message::MissedCall(cookie, reply)).await
        {
            let _ = mended.await;
            is_seen = gate::filters_see_a_call(address, &self.gate).await;
        }
        let were_put_back = self.ask(|reply| Message::WereFiltersPutBack(cookie, reply)).await;
        Ok(Some(match is_seen {
            None => FilterCheck::Unreachable,
            Some(false) => FilterCheck::Bypassed,
            Some(true) if were_put_back => FilterCheck::PutBack,
            Some(true) => FilterCheck::Working,
        }))
    }

    pub async fn check_network(&self, pod: String) -> anyhow::Result<NetworkCheck> {
        let Network { target, gate_address, pod } =
            self.ask(|reply| Message::Network(pod, reply)).await?;
        let is = |fact: fn(&Pod) -> bool| pod.as_ref().is_some_and(fact);
        let reach = match gate_address {
            // kubelet does not call the gate's port then, so a call to that would show nothing.
            Some(_) if is(|pod| pod.has_rewritten_hooks) => Some(Reach::Proxied),
            Some(address) => Some(gate::reach(address, &self.gate).await),
            None => None,
        };
        let copy = self.gate.maps().tables(target.cookie);
        let missed_some = copy.is_some_and(|it| {
            it.tables().clients.is_some_and(|it| it.unwatched_until_ns.get() != 0)
        });
        Ok(NetworkCheck {
            was_followed_late: missed_some && is(Pod::is_labelled),
            mesh: task::spawn_blocking(move || mesh_in(&target)).await??,
            reach,
            gate_port: self.gate.port,
            has_no_grace: is(|pod| pod.grace_seconds == 0 && !pod.is_forced),
        })
    }
}

impl Node {
    pub(super) fn mend_filters_of(&self, pod: &str) -> Result<Option<(Site, Mended)>, SelectError> {
        let cookies = self.status().select(pod)?.into_iter().map(|one| one.netns_cookie);
        let mut filtered = cookies.filter(|&cookie| self.model.has_filters(cookie));
        let site = filtered.find_map(|cookie| Some(self.listeners.get(&cookie)?.site));
        Ok(site.map(|site| (site, self.put_filters_back(site.cookie))))
    }

    pub(super) fn network(&self, pod: &str) -> anyhow::Result<Network> {
        let mut cookies = self.status().select(pod)?.into_iter().map(|one| one.netns_cookie);
        let target =
            cookies.find_map(|cookie| self.model.target(cookie)).context("its sandbox has gone")?;
        let gate_address = self.listeners.get(&target.cookie).and_then(|one| one.site.address);
        let pod = self.model.pod_in(target.cookie).map(|(_, pod)| pod.clone());
        Ok(Network { target, gate_address, pod })
    }
}

fn mesh_in(target: &Target) -> anyhow::Result<Option<Mesh>> {
    let mut listeners = open(target)?.enter(Diag::open)?.snapshot(&[State::Listen])?;
    listeners.retain(|socket| socket.state == State::Listen);
    Ok(Mesh::of(|port| listeners.iter().any(|listener| listener.local.port() == port)))
}
