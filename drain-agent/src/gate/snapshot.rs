//! What one look at a gated netns shows a hook. Pure.

use std::collections::{BTreeSet, HashMap};

use drain_api::gate::NotMoved;
use drain_core::{
    flow::{Flow, State},
    time::Uptime,
};
use drain_wire::http1::{Http1State, Stage};

use crate::model::Traffic;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The live inbound flows that count for the hook.
    pub inbound: Vec<Flow>,
    /// For those that are plain HTTP/1, by socket cookie.
    pub http: HashMap<u64, Http>,
    /// The ports that count, and have a listener or an inbound flow.
    pub tcp_ports: BTreeSet<u16>,
    pub udp_ports: BTreeSet<u16>,
    pub traffic: Traffic,
    /// Until when traffic may have come unseen, for a pod that was found running.
    pub unwatched_until: Option<Uptime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Http {
    pub stage: Stage,
    pub asked: u32,
    pub answered: u32,
    pub was_sent_close: bool,
    pub lacks_line: bool,
}

impl Http {
    /// `None` for a connection of unknown kind.
    pub fn of(flow: &Flow, state: &Http1State) -> Option<Self> {
        // A subflow carries only a part of its connection.
        if flow.mptcp_token.is_some() {
            return None;
        }
        Some(Self {
            stage: state.stage(payload_received(flow), flow.info.bytes_acked)?,
            asked: state.asked(),
            answered: state.answered(),
            was_sent_close: state.was_sent_close(),
            lacks_line: state.lacks_line(),
        })
    }
}

pub fn has_peer_closed(flow: &Flow) -> bool {
    matches!(flow.state, State::CloseWait | State::LastAck | State::Closing)
}

/// The kernel counts the peer's FIN as a byte.
pub fn payload_received(flow: &Flow) -> u64 {
    flow.info.bytes_received.saturating_sub(has_peer_closed(flow).into())
}

impl Snapshot {
    pub fn serves(&self, port: u16) -> bool {
        self.tcp_ports.contains(&port) || self.udp_ports.contains(&port)
    }

    pub fn serves_nothing(&self) -> bool {
        self.tcp_ports.is_empty() && self.udp_ports.is_empty()
    }

    /// The open connections whose client has sent something in the last `waited`.
    pub fn not_moved(&self, waited: std::time::Duration) -> NotMoved {
        let mut counts = NotMoved::default();
        for flow in self.inbound.iter().filter(|flow| flow.state == State::Established) {
            let was_used = flow.info.bytes_received > 0 && flow.info.since_data_received < waited;
            match self.http.get(&flow.cookie) {
                Some(http) if http.was_sent_close => counts.ignored += 1,
                _ if !was_used => {}
                Some(http) if http.lacks_line => counts.no_header += 1,
                Some(_) => counts.in_doubt += 1,
                None => counts.unknown_protocol += 1,
            }
        }
        counts
    }
}
