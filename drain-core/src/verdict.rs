//! Which flows hold DEL, and why.

use std::time::Duration;

use drain_api::{
    flow::{State, Verdict},
    settings::{IdleAfter, Settings},
    tcp::{Flow, Silence},
};

use crate::attachment::Attachment;

/// The eBPF program has the same number.
pub const LARGE_TAIL: u64 = 16 << 10;

/// The lengths of one TLS alert, under the ciphers in use. The eBPF program has the same numbers.
pub const TLS_ALERTS: [u32; 3] = [23, 24, 31];

pub fn judge(
    flow: &Flow,
    attachment: &Attachment,
    silence: Silence,
    settings: &Settings,
) -> Verdict {
    if !flow.state.is_live() {
        return Verdict::NothingOwed;
    }
    if flow.is_internal() {
        return Verdict::Internal;
    }
    if !attachment.addresses.contains(&flow.local.ip()) {
        return Verdict::OtherInterface;
    }
    if !attachment.is_up {
        return Verdict::LinkDown;
    }
    let owes = flow.queued_bytes() > 0 || flow.state.owes_fin();
    if !owes && !is_active(flow, settings.idle_after) {
        Verdict::Idle
    } else if silence.exceeds(settings.silent_after) {
        Verdict::PeerSilent
    } else if !owes {
        Verdict::Active
    } else if flow.info.peer_window == 0 && flow.state != State::SynSent {
        Verdict::ZeroWindow
    } else {
        Verdict::Unacknowledged
    }
}

/// Whether the peer of a closed socket may still have unread data of ours. Some systems and
/// proxies discard that at an RST. A peer is given a second for each 16 KiB, if it got that much.
pub fn may_be_reading(bytes_sent: u64, since_last_sent: Duration) -> bool {
    bytes_sent >= LARGE_TAIL && since_last_sent.as_secs() < bytes_sent / LARGE_TAIL
}

/// What a peer misses of the last `unacknowledged` bytes. A `close_notify` often finds it gone.
pub fn less_an_alert(unacknowledged: u64) -> u64 {
    if TLS_ALERTS.map(u64::from).contains(&unacknowledged) { 0 } else { unacknowledged }
}

fn is_active(flow: &Flow, idle_after: IdleAfter) -> bool {
    match idle_after {
        IdleAfter::Never => true,
        IdleAfter::After(limit) => flow.sent_within(limit) || flow.received_within(limit),
    }
}
