//! Checks eBPF's count against sock_diag, which sees what `sock_ops` cannot: sockets older than
//! their sandbox's registration, flows that found the map full, and flows whose callbacks another
//! program switched off.

use std::io;

use drain_core::{diag::Diag, netns::Netns};

use super::counts::Due;
use crate::{ebpf::Maps, model::Target};

pub struct Finding {
    pub unseen: u32,
    pub evicted: u32,
}

impl Due {
    /// `None` if the netns cannot be read, which is reported elsewhere.
    pub fn reconcile(&self, target: &Target, maps: &mut Maps) -> Option<Finding> {
        let netns = Netns::reopen(&target.path, target.cookie).ok()?;
        netns.enter(Diag::open).and_then(|mut diag| self.compare(&mut diag, maps)).ok()
    }

    /// Flows come and go meanwhile, so a flow counts as wrong only if a later snapshot agrees.
    fn compare(&self, diag: &mut Diag, maps: &mut Maps) -> io::Result<Finding> {
        let before = maps.counts(self.cookie);
        let first = diag.live_cookies()?;
        let entries = |counted: i64| counted - i64::from(self.evicted);
        if maps.counts(self.cookie) == before && entries(before.live) == first.len() as i64 {
            return Ok(Finding { unseen: 0, evicted: 0 });
        }

        let unknown: Vec<u64> =
            first.iter().copied().filter(|&socket| maps.flow(socket).is_none()).collect();
        let after = maps.counts(self.cookie);
        let explained = (first.len() - unknown.len()) as i64
            + after.opened.wrapping_sub(before.opened).cast_signed();
        let suspects = if entries(after.live) > explained {
            maps.flows_where(|netns| netns == self.cookie)
                .into_iter()
                .map(|(socket, _)| socket)
                .collect()
        } else {
            Vec::new()
        };
        if unknown.is_empty() && suspects.is_empty() {
            return Ok(Finding { unseen: 0, evicted: 0 });
        }
        let second = diag.live_cookies()?;
        Ok(Finding {
            unseen: unknown.iter().filter(|socket| second.contains(socket)).count() as u32,
            evicted: maps.evict(suspects.into_iter().filter(|socket| !second.contains(socket)))
                as u32,
        })
    }
}
