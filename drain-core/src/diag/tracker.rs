//! Follows a netns's flows at a cost that depends on the pod, and not on the node.

use std::{io, time::Duration};

use drain_api::{flow::State, tcp::Flow, time::Uptime};

use super::{
    Diag,
    counters::{Snmp, TcpCounters},
};
use crate::netns::Netns;

/// What asking for one socket takes.
const COST_OF_ONE: Duration = Duration::from_micros(6);

pub struct Tracker<'a> {
    netns: &'a Netns,
    /// Opened when it is needed, and again after an error.
    diag: Option<Diag>,
    snmp: Option<Snmp>,
    /// The live flows that were last seen.
    known: Vec<Flow>,
    /// From just before the last dump, and what that took.
    dumped: Option<(TcpCounters, Duration)>,
    at_start: Option<TcpCounters>,
}

impl<'a> Tracker<'a> {
    pub fn new(netns: &'a Netns) -> Self {
        Self { netns, diag: None, snmp: None, known: Vec::new(), dumped: None, at_start: None }
    }

    /// As [`Self::snapshot`] and far cheaper, for a netns that has no connection. Otherwise `None`.
    pub fn snapshot_if_idle(&mut self, also: &[State]) -> io::Result<Option<Vec<Flow>>> {
        self.with_diag(|diag| diag.snapshot_without_walk(also))
    }

    /// The live sockets. Those in the states `also` are sure to be there only the first time, and
    /// once more for a flow that has just left a live state for one of them.
    pub fn snapshot(&mut self, also: &[State]) -> io::Result<Vec<Flow>> {
        self.open_snmp()?;
        let totals = self.totals();
        self.at_start = self.at_start.or(totals);
        let cost_by_tuple = COST_OF_ONE * self.known.len() as u32;
        let is_dump_needless = |(then, cost): (TcpCounters, Duration)| {
            totals.is_some_and(|now| now.opened == then.opened) && cost_by_tuple <= cost
        };
        let flows = if self.dumped.is_some_and(is_dump_needless) {
            let known = std::mem::take(&mut self.known);
            let refreshed = self.with_diag(|diag| diag.refresh(&known));
            self.known = known;
            refreshed?
        } else {
            let began = Uptime::now();
            let flows = self.with_diag(|diag| diag.walk(also))?;
            self.dumped = totals.map(|totals| (totals, began.elapsed()));
            flows
        };
        self.known = flows.iter().filter(|flow| flow.is_live()).cloned().collect();
        Ok(flows)
    }

    /// Whether a connection may have been made since the last snapshot.
    pub fn has_new_flows(&mut self) -> bool {
        match self.dumped {
            Some((then, _)) => self.totals().is_none_or(|now| now.opened != then.opened),
            None => !matches!(self.snapshot_if_idle(&[State::Listen]), Ok(Some(_))),
        }
    }

    /// Whether a connection may have been aborted since the first snapshot.
    pub fn has_seen_an_abort(&self) -> bool {
        self.totals().zip(self.at_start).is_none_or(|(now, then)| now.aborted != then.aborted)
    }

    /// How many connections the netns has ever accepted.
    pub fn accepted(&mut self) -> Option<u64> {
        self.open_snmp().ok()?;
        Some(self.totals()?.accepted)
    }

    /// Runs `work` on a sock_diag socket that has no answers left over from a failure.
    pub fn with_diag<T>(&mut self, work: impl FnOnce(&mut Diag) -> io::Result<T>) -> io::Result<T> {
        let mut diag = self.diag.take().map_or_else(|| self.netns.enter(Diag::open), Ok)?;
        let result = work(&mut diag)?;
        self.diag = Some(diag);
        Ok(result)
    }

    fn open_snmp(&mut self) -> io::Result<()> {
        if self.snmp.is_none() {
            self.snmp = Some(self.netns.enter(|| Ok(Snmp::open()))?);
        }
        Ok(())
    }

    fn totals(&self) -> Option<TcpCounters> {
        self.snmp.as_ref()?.read()
    }
}
