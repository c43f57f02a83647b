//! Attaches the gate's filters, and puts them back where something has removed or bypassed them.

use anyhow::bail;
use drain_core::protocol::Fault;
use tokio::sync::oneshot;
use tracing::warn;

use super::{
    Node,
    effects::open,
    message::{Mended, Message},
};
use crate::{
    ebpf::{self, Found, IfPresent},
    journal::Notice,
    model::{Cookie, Input, Part, Target},
};

impl Node {
    pub(super) fn attach_filters(&self, target: Target, ifname: String) {
        let (Some(worker), handle) = (&self.filter_worker, self.handle.clone()) else { return };
        let (cookie, qdisc_user) = (target.cookie, self.model.qdisc_user(target.cookie));
        // The filters on `lo` come when the mesh has taken the pod on, and see only hops of TCP.
        let is_in_time = ifname == "lo" && self.counts.is_unused(cookie);
        let was_watched = self.gate.maps().has_clients(cookie) && !is_in_time;
        worker.run(move |filters| {
            let result = open(&target)
                .and_then(|netns| filters.attach(&netns, &ifname, IfPresent::Replace, qdisc_user));
            handle.tell(Message::FiltersAttached { cookie, ifname, was_watched, result });
        });
    }

    pub(super) fn on_filters_attached(
        &mut self,
        cookie: Cookie,
        ifname: String,
        was_watched: bool,
        result: anyhow::Result<Found>,
    ) {
        if was_watched && matches!(result, Ok(Found::Missing)) {
            self.gate.maps().note_unwatched(cookie);
        }
        let result = result
            .map(drop)
            .map_err(|error| format!("cannot attach the gate's filters to {ifname}: {error:#}"));
        self.apply(Input::Tried { cookie, part: Part::Filters { ifname }, result });
    }

    /// `reply` is dropped if nothing can be inserted into the pod's connections.
    pub(super) fn attach_shifter(&self, cookie: Cookie, reply: oneshot::Sender<()>) {
        let Some(worker) = &self.filter_worker else { return };
        let Some(target) = self.model.target(cookie) else { return };
        let Some(pod) = self.model.pod_in(cookie).map(|(_, pod)| pod.name.clone()) else { return };
        let interfaces = self.model.filtered_interfaces(cookie);
        let qdisc_user = self.model.qdisc_user(cookie);
        // On the filters' thread, so that nothing moves a filter while the shifter goes beside it.
        worker.run(move |_| {
            let attached = open(&target).and_then(|netns| match &interfaces[..] {
                [ifname] if ifname != "lo" => ebpf::attach_shifter(&netns, ifname, qdisc_user),
                // On `lo` conntrack would see both numberings.
                _ => bail!("its segments may take more than one way: {}", interfaces.join(", ")),
            });
            match attached {
                Ok(()) => drop(reply.send(())),
                Err(error) => {
                    warn!("{pod}: its clients get no GOAWAY, and no header inserted: {error:#}")
                }
            }
        });
    }

    pub(super) fn put_filters_back(&self, cookie: Cookie) -> Mended {
        self.mend_filters(IfPresent::Keep, cookie)
    }

    /// A call to the gate's port has come past the filters unseen.
    pub(super) fn note_missed_call(&self, cookie: Cookie) -> Option<Mended> {
        self.model.has_filters(cookie).then(|| {
            self.gate.maps().note_unwatched(cookie);
            self.mend_filters(IfPresent::Move, cookie)
        })
    }

    fn mend_filters(&self, if_present: IfPresent, cookie: Cookie) -> Mended {
        let ((done, is_done), handle) = (oneshot::channel(), self.handle.clone());
        let (interfaces, qdisc_user) =
            (self.model.filtered_interfaces(cookie), self.model.qdisc_user(cookie));
        let work = self.filter_worker.as_ref().zip(self.model.target(cookie));
        if let Some((worker, target)) = work.filter(|_| !interfaces.is_empty()) {
            worker.run(move |filters| {
                for ifname in interfaces {
                    let found = open(&target)
                        .and_then(|netns| filters.attach(&netns, &ifname, if_present, qdisc_user));
                    if matches!(found, Ok(Found::Missing)) {
                        handle.tell(Message::FiltersPutBack(cookie, ifname));
                    }
                }
                let _ = done.send(());
            });
        }
        is_done
    }

    pub(super) fn note_put_back(&mut self, cookie: Cookie, ifname: &str) {
        self.gate.maps().note_unwatched(cookie);
        let Some(pod) = self.model.pod_in(cookie).map(|(_, pod)| pod.name.clone()) else { return };
        let problem = format!(
            "something removed or bypassed the gate's filters on {ifname}; they are back, and for a minute the gate is a sleep"
        );
        self.metrics.fault(Fault::Gate, format_args!("{pod}: {problem}"));
        if self.had_filters_put_back.insert(cookie) {
            self.journal.notify(Notice::GateFailed { pod, problem });
        }
    }
}
