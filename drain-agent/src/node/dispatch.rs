//! What the node's task does with each message.

use drain_api::time::unix_millis;

use super::{
    Node,
    message::{Message, Reply},
};
use crate::model::Input;

impl Node {
    pub(super) fn dispatch(&mut self, message: Message) {
        match message {
            Message::Apply(input) => self.apply(input),
            Message::Settle(reply) => answer(reply, ()),

            Message::Add(record, reply) => {
                self.add(record);
                answer(reply, ());
            }
            Message::BeginDel(record, reply) => answer(reply, self.begin_del(record)),
            Message::BeginHold(id, record, started, directives) => {
                self.holds.insert(id, directives);
                self.is_holding.send_replace(true);
                self.apply(Input::HoldBegan { id, record, started });
            }
            Message::EndHold(id, cookie) => {
                self.holds.remove(&id);
                self.is_holding.send_replace(!self.holds.is_empty());
                self.apply(Input::HoldEnded { id, cookie });
            }
            Message::FinishDel(Some(drain)) => self.finish_del(drain),
            Message::FinishDel(None) => self.take_results(),
            Message::Forget(key) => {
                self.take_results();
                self.apply(Input::Dropped { key, at: unix_millis() });
            }

            Message::Status(reply) => answer(reply, self.status()),
            Message::History(reply) => answer(reply, self.journal.history()),
            Message::Terminations(wanted, reply) => {
                answer(reply, self.journal.terminations(&wanted))
            }
            Message::Metrics(reply) => answer(reply, self.journal.scrape(&self.status())),
            Message::HoldRules(pod, reply) => answer(reply, self.hold_rules(&pod)),
            Message::Release(pod, reply) => answer(reply, self.release(pod.as_deref())),
            Message::MendFilters(pod, reply) => answer(reply, self.mend_filters_of(&pod)),
            Message::MissedCall(cookie, reply) => answer(reply, self.note_missed_call(cookie)),
            Message::WereFiltersPutBack(cookie, reply) => {
                answer(reply, self.had_filters_put_back.contains(&cookie));
            }
            Message::Network(pod, reply) => answer(reply, self.network(&pod)),

            Message::PodUids(reply) => answer(reply, self.model.pod_uids()),
            Message::LeaveNewHooks => self.leave_new_hooks(),
            Message::RunningHooks(reply) => answer(reply, self.model.running_hooks()),
            Message::JanitorSilence(reply) => answer(reply, self.janitor_seen.elapsed()),
            Message::ExpectsCall { cookie, state, is_kubelets, reply } => {
                answer(reply, self.expects_call(cookie, state, is_kubelets));
            }
            Message::AdmitAll(cookie, route, reply) => answer(reply, self.admit_all(cookie, route)),

            Message::Probed(cookie, presence) => self.on_probed(cookie, presence),
            Message::Bound(cookie, bound) => self.on_bound(cookie, bound),
            Message::AddressesRead(cookie, addresses) => self.on_addresses(cookie, addresses),
            Message::StartMeter(cookie) => self.start_meter(cookie),
            Message::FiltersAttached { cookie, ifname, was_watched, result } => {
                self.on_filters_attached(cookie, ifname, was_watched, result);
            }
            Message::FiltersPutBack(cookie, ifname) => self.note_put_back(cookie, &ifname),

            Message::Survey(batch, reply) => answer(reply, self.survey(batch)),
            Message::ReadRunDir(reply) => {
                self.read_run_dir();
                answer(reply, self.model.targets().collect());
            }
            Message::Tidy(reply) => answer(reply, self.tidy()),
            Message::NextDue(reply) => {
                let due = self.counts.next_due();
                answer(reply, due.and_then(|due| Some((self.model.target(due.cookie)?, due))));
            }
            Message::Reconciled(cookie, unseen) => self.counts.note_reconciled(cookie, unseen),
            Message::Evicted(cookie, flows) => self.counts.note_evicted(cookie, flows),
            Message::Gone(cookie) => self.note_gone(cookie),
        }
    }
}

/// Whoever asked may have gone.
fn answer<T>(reply: Reply<T>, value: T) {
    let _ = reply.send(value);
}
