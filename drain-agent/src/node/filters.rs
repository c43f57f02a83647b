//! Attaches the gate's filters, and puts them back where something has removed them.

use drain_api::status::{FilterCheck, SelectError};
use drain_core::protocol::Fault;
use tokio::sync::oneshot;

use super::{Handle, Node, effects::open};
use crate::{
    ebpf::Found,
    gate,
    journal::{Notice, metrics::METRICS},
    model::{Cookie, Input, Part, Target},
};

impl Node {
    pub(super) fn attach_filters(&self, target: Target, ifname: String) {
        let (Some(worker), handle) = (&self.filter_worker, self.handle.clone()) else { return };
        let (cookie, was_watched) = (target.cookie, self.gate.maps().has_clients(target.cookie));
        worker.run(move |filters| {
            let result = open(&target).and_then(|netns| filters.attach(&netns, &ifname));
            handle.tell(move |node| {
                if was_watched && matches!(result, Ok(Found::Missing)) {
                    node.gate.maps().note_unwatched(cookie);
                }
                let result = result.map(drop).map_err(|error| {
                    format!("cannot attach the gate's filters to {ifname}: {error:#}")
                });
                node.apply(Input::Tried { cookie, part: Part::Filters { ifname }, result });
            });
        });
    }

    /// The receiver wakes when that is done.
    pub(super) fn put_filters_back(&self, cookie: Cookie) -> oneshot::Receiver<()> {
        let ((done, is_done), handle) = (oneshot::channel(), self.handle.clone());
        let interfaces = self.model.filtered_interfaces(cookie);
        let job = self.filter_worker.as_ref().zip(self.model.target(cookie));
        if let Some((worker, target)) = job.filter(|_| !interfaces.is_empty()) {
            worker.run(move |filters| {
                for ifname in interfaces {
                    let found = open(&target).and_then(|netns| filters.put_back(&netns, &ifname));
                    if matches!(found, Ok(Found::Missing)) {
                        handle.tell(move |node| node.note_put_back(cookie, &ifname));
                    }
                }
                let _ = done.send(());
            });
        }
        is_done
    }

    /// A call to the gate's port has come past the filters unseen.
    pub(super) fn note_missed_call(&self, cookie: Cookie) {
        if self.model.has_filters(cookie) {
            self.gate.maps().note_unwatched(cookie);
            self.put_filters_back(cookie);
        }
    }

    fn note_put_back(&mut self, cookie: Cookie, ifname: &str) {
        self.gate.maps().note_unwatched(cookie);
        let Some(pod) = self.model.pod_in(cookie).map(|(_, pod)| pod.name.clone()) else { return };
        let problem = format!(
            "something removed the gate's filters from {ifname}; they are back, and for a minute the gate is a sleep"
        );
        METRICS.fault(Fault::Gate, format_args!("{pod}: {problem}"));
        if self.had_filters_put_back.insert(cookie) {
            self.journal.notify(Notice::GateFailed { pod, problem });
        }
    }
}

impl Handle {
    /// For `doctor`. `None` for a pod that has no filters to check.
    pub async fn check_filters(&self, pod: String) -> Result<Option<FilterCheck>, SelectError> {
        let begun = self.ask(move |node| {
            let cookies = node.status().select(&pod)?.into_iter().map(|one| one.netns_cookie);
            let mut filtered = cookies.filter(|&cookie| node.model.has_filters(cookie));
            let site = filtered.find_map(|cookie| Some(node.listeners.get(&cookie)?.site));
            Ok(site.map(|site| (site, node.put_filters_back(site.cookie), node.gate.clone())))
        });
        let Some((site, is_done, context)) = begun.await? else { return Ok(None) };
        let _ = is_done.await;
        let is_seen = gate::filters_see_a_call(site, &context).await;
        let check = self.ask(move |node| match is_seen {
            None => FilterCheck::Unreachable,
            Some(false) => FilterCheck::Bypassed,
            Some(true) if node.had_filters_put_back.contains(&site.cookie) => FilterCheck::PutBack,
            Some(true) => FilterCheck::Working,
        });
        Ok(Some(check.await))
    }
}
