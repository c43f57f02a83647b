//! The end of a hold: which flows are reset, in what order, and in how much time.

use drain_api::{flow::State, tcp::Flow, time::Uptime};
use drain_core::{diag::Diag, protocol::Fault};

use super::HoldLoop;
use crate::{fail_open, half_closed, peers, schedule};

/// For connections that come while the others are being reset.
const MOST_PASSES: usize = 4;

impl HoldLoop<'_> {
    /// Resets the flows that do not hold, while the others go on. A flow gets only one try, so those
    /// for which there is no time by `until` are left for the end.
    pub(super) fn reset_bystanders(&mut self, until: Uptime) {
        let most = self.pace.flows_within(until.remaining());
        if most > 0 && self.ledger.open() > self.ledger.holding() {
            let mut flows = self.ledger.left_open(false);
            flows.truncate(most);
            self.reset(&flows, until + schedule::SENDING_AFTER_DEADLINE);
        }
    }

    pub(super) fn reset_all(&mut self, deadline: Uptime) {
        let has_listener = self.has_listener_of_another();
        let mut half_closed = self.half_closed();
        let is_due =
            self.ledger.open() > 0 || !half_closed.is_empty() || self.begun.has_inherited();
        if !is_due && !has_listener {
            return;
        }
        // Only a retry can begin after the deadline, and it has not waited.
        let deadline = if self.has_waited { deadline } else { deadline.max(Uptime::now()) };
        let limit = deadline + schedule::AFTER_DEADLINE;
        fail_open::watchdog(deadline);

        // A connection that it accepted after our exit would lose its link with no reset.
        if has_listener
            && let Err(error) =
                self.netns.enter(|| peers::drop_new_connections(&self.sandbox.key.ifname))
        {
            self.agent.fault(Fault::Reset, format!("cannot keep new connections out: {error}"));
        }
        if let Err(error) = self.netns.enter(|| peers::remove_queue(&self.sandbox.key.ifname)) {
            self.agent.fault(Fault::Reset, format!("cannot remove the pod's qdisc: {error}"));
        }
        for pass in 0..MOST_PASSES {
            if self.sockets.has_new_flows() {
                self.look(true);
            }
            let mut flows = self.ledger.left_open(true);
            // After the look, so that one which completes meanwhile is not listed twice.
            if has_listener && pass == 0 {
                flows.extend(self.handshakes());
            }
            flows.append(&mut half_closed);
            let is_due = !flows.is_empty() || self.begun.has_inherited();
            if Uptime::now() >= limit || !(is_due || self.sockets.has_new_flows()) {
                break;
            }
            if is_due {
                self.reset(&flows, limit);
            }
        }
    }

    fn reset(&mut self, flows: &[Flow], limit: Uptime) {
        let (report, before) = (self.report, &self.resets);
        // They are in the report too, as not reset.
        let others = self.ledger.open().saturating_sub(flows.len());
        let progress = |reset: usize| {
            report.revise(|drain| {
                drain.flows_reset = before.reset + reset;
                drain.flows_not_reset =
                    before.not_reset + others + flows.len().saturating_sub(reset);
            });
        };
        let (tally, problem) =
            peers::reset(self.netns, &mut self.sockets, flows, &mut self.begun, limit, &progress);
        if let Some(problem) = problem.filter(|_| tally.not_reset > 0) {
            self.agent.fault(
                Fault::Reset,
                format!("{} flows got no reset: {problem:#}", tally.not_reset),
            );
        }
        self.resets.add(tally);
        self.ledger.note_cut(flows);
        self.read_freed();
    }

    /// Whether a process outside the containers, other than our agent, can still accept connections.
    fn has_listener_of_another(&self) -> bool {
        let gate_port = self.agent.directive().gate_port;
        let is_anothers =
            |flow: &Flow| !flow.local.ip().is_loopback() && Some(flow.local.port()) != gate_port;
        self.not_live.iter().any(|flow| flow.state == State::Listen && is_anothers(flow))
    }

    /// The connections that had begun when new ones were shut out.
    fn handshakes(&mut self) -> Vec<Flow> {
        let found = self.sockets.with_diag(Diag::handshakes).and_then(|flows| {
            if !flows.is_empty() {
                self.read_link()?;
            }
            Ok(flows)
        });
        let mut flows = found.unwrap_or_else(|error| {
            self.agent.fault(Fault::Reset, format!("cannot read the pod's handshakes: {error}"));
            Vec::new()
        });
        flows.retain(|flow| self.is_on_our_link(flow));
        flows
    }

    fn is_on_our_link(&self, flow: &Flow) -> bool {
        !flow.is_internal()
            && self.attachment.is_up
            && self.attachment.addresses.contains(&flow.local.ip())
    }

    /// The sockets in FIN_WAIT2 that are due a reset, as they are now.
    fn half_closed(&mut self) -> Vec<Flow> {
        let is_ours = |flow: &&Flow| flow.state == State::FinWait2 && self.is_on_our_link(flow);
        let older: Vec<_> = self.not_live.iter().filter(is_ours).cloned().collect();
        let stubs: Vec<_> = older
            .iter()
            .filter(|flow| half_closed::is_stub(flow))
            .map(|flow| flow.cookie)
            .collect();
        let tails = if stubs.is_empty() { None } else { self.agent.tails(&stubs) };
        let now = Uptime::now();
        let mut due = half_closed::due_for_reset(older, self.first_snapshot_at, tails, now);
        due.extend(self.ledger.closed_with_nothing_unread(now));
        if due.is_empty() {
            return due;
        }
        // Most have had their peer's FIN by now.
        let mut current = self.sockets.with_diag(|diag| diag.refresh(&due)).unwrap_or_default();
        current.retain(|flow| flow.state == State::FinWait2);
        current
    }
}
