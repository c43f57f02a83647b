//! The attachments that have ended lately, so that a late or repeated message records none twice.

use std::collections::{HashMap, VecDeque};

use drain_api::{drain::Drain, time::Uptime};

use super::Cookie;

/// Far more than a node deletes while one message is on its way.
const KEPT: usize = 2000;

#[derive(Clone, Debug)]
pub struct End {
    pub id: String,
    pub at: Uptime,
    /// A DEL reported it. Otherwise the agent only found the attachment gone.
    pub was_seen: bool,
}

#[derive(Debug, Default)]
pub struct Ended {
    ends: HashMap<(Cookie, String), End>,
    oldest_first: VecDeque<(Cookie, String)>,
}

impl Ended {
    pub fn note(&mut self, drain: &Drain, was_seen: bool, now: Uptime) {
        // One from the future is from before a reboot, and its cookie may be another's now.
        if drain.ended > now {
            return;
        }
        let attachment = (drain.netns_cookie, drain.key.ifname.clone());
        let end = End { id: drain.key.id.clone(), at: drain.ended, was_seen };
        if self.ends.insert(attachment.clone(), end).is_none() {
            self.oldest_first.push_back(attachment);
        }
        if self.oldest_first.len() > KEPT {
            self.oldest_first.pop_front().map(|oldest| self.ends.remove(&oldest));
        }
    }

    pub fn get(&self, cookie: Cookie, ifname: &str) -> Option<End> {
        self.ends.get(&(cookie, ifname.to_owned())).cloned()
    }
}
