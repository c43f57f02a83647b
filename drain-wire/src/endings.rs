//! What it means for its client that a terminating pod closes a connection.
//!
//! A request counts as cut only on evidence. Where requests cannot be seen, a connection that ends
//! in use counts as cut instead, which is a guess.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    arrivals::{Arrivals, MEMORY_NS, TALLIES},
    heard::{Heard, Protocol},
    shared::{Counter, Flag, Shared, opaque},
};

const MILLISECOND: u64 = 1_000_000;

/// A close is part of a goodbye if it comes this soon after the pod's last words, or the client's.
/// The client's get longer, because the server must first be woken to read them.
const AFTER_OWN_WORDS_NS: u64 = 25 * MILLISECOND;
const AFTER_CLIENTS_WORDS_NS: u64 = 250 * MILLISECOND;

/// A response that was still being sent this long after its request may be a stream.
const SHORT_RESPONSE_NS: u64 = 200 * MILLISECOND;

/// Early endings are kept for so long after the first, and then start afresh.
const EARLY_SPAN_NS: u64 = 1000 * MILLISECOND;

/// The lengths of one TLS alert, such as `close_notify`: under TLS 1.2 with ChaCha20, under TLS 1.3,
/// and under TLS 1.2 with AES-GCM.
pub const TLS_ALERTS: [u32; 3] = [23, 24, 31];

#[inline(always)]
pub fn is_tls_alert(bytes: u32) -> bool {
    let [first, second, third] = TLS_ALERTS;
    bytes == first || bytes == second || bytes == third
}

/// The socket, as it leaves ESTABLISHED.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, IntoBytes)]
pub struct Close {
    pub is_by_peer: bool,
    /// By a reset, or because its process has exited.
    pub is_abrupt: bool,
    pub has_unsent: bool,
    /// The peer's last segment carried data, and the pod has written nothing since.
    pub has_peer_spoken_last: bool,
    /// The sequence number after all that was written.
    pub written: u32,
    /// 0 if the pod has sent nothing.
    pub last_sent_ns: u64,
    pub now_ns: u64,
}

/// What the filters have made of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// They have not followed it from its start.
    Nothing,
    /// They have, and cannot tell what a close does to its requests.
    Unreadable(Protocol),
    Requests {
        protocol: Protocol,
        cut: u32,
    },
}

impl Read {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        match self {
            Self::Nothing => 0,
            Self::Unreadable(protocol) => (protocol as u64) << 1,
            Self::Requests { protocol, cut } => u64::from(cut) << 32 | (protocol as u64) << 1 | 1,
        }
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        match Protocol::from_number(word as u32 >> 1) {
            None => Self::Nothing,
            Some(protocol) if word & 1 == 0 => Self::Unreadable(protocol),
            Some(protocol) => Self::Requests { protocol, cut: (word >> 32) as u32 },
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ending {
    pub requests_cut: u32,
    pub is_connection_cut: bool,
    /// It ended in use, with a goodbye or not, and its requests could not be seen.
    pub is_unread: bool,
    pub protocol: Option<Protocol>,
}

impl Ending {
    /// `is_http1_port` says that an HTTP/1 request was heard on some connection to the same port.
    #[inline(always)]
    pub fn of(close: &Close, read: Read, heard: &Heard, is_http1_port: bool) -> Self {
        let of_requests = |protocol, requests_cut| Self {
            requests_cut,
            protocol: Some(protocol),
            ..Self::default()
        };
        let guess = |protocol| Self {
            requests_cut: 0,
            is_connection_cut: close.is_in_use(heard) && !close.is_goodbye(heard),
            is_unread: close.is_in_use(heard),
            protocol,
        };
        match (read, heard.protocol()) {
            // The peer's FIN may only answer the pod's `close_notify`, or the like.
            (_, protocol) if close.is_by_peer => {
                let is_opaque =
                    read == Read::Unreadable(Protocol::Other) || protocol == Some(Protocol::Tls);
                Self { is_unread: is_opaque && close.is_in_use(heard), protocol, ..Self::default() }
            }
            (Read::Requests { cut: 0, .. }, None) => Self::default(),
            (Read::Requests { protocol, cut }, _) => of_requests(protocol, cut),
            (_, Some(Protocol::Http1)) if heard.is_unanswered_at(close.written) => {
                of_requests(Protocol::Http1, 1)
            }
            (Read::Unreadable(Protocol::Other), Some(Protocol::Tls)) => guess(Some(Protocol::Tls)),
            (Read::Unreadable(protocol), _) => guess(Some(protocol)),
            (Read::Nothing, None) if is_http1_port && close.has_peer_spoken_last => {
                of_requests(Protocol::Http1, 1)
            }
            (Read::Nothing, Some(Protocol::Http1)) => {
                let is_long = close.last_sent_ns > heard.at_ns() + SHORT_RESPONSE_NS;
                if is_long || close.is_abrupt {
                    guess(None)
                } else {
                    of_requests(Protocol::Http1, 0)
                }
            }
            (Read::Nothing, protocol) => guess(protocol),
        }
    }
}

impl Close {
    #[inline(always)]
    fn is_in_use(&self, heard: &Heard) -> bool {
        let last_ns = self.last_sent_ns.max(heard.at_ns());
        self.has_peer_spoken_last || self.has_unsent || self.is_within(last_ns, MEMORY_NS)
    }

    #[inline(always)]
    fn is_goodbye(&self, heard: &Heard) -> bool {
        // Every orderly close of TLS comes after an alert, also over a running call.
        let is_only_an_alert = heard.protocol() == Some(Protocol::Tls)
            && is_tls_alert(heard.written_since(self.written));
        let answers_client = (is_only_an_alert || heard.is_unanswered_at(self.written))
            && self.is_within(heard.at_ns(), AFTER_CLIENTS_WORDS_NS);
        let ends_own_words = !is_only_an_alert
            && (self.has_unsent || self.is_within(self.last_sent_ns, AFTER_OWN_WORDS_NS));
        !self.is_abrupt && (answers_client || ends_own_words)
    }

    #[inline(always)]
    fn is_within(&self, of_ns: u64, span_ns: u64) -> bool {
        of_ns != 0 && self.now_ns < of_ns + span_ns
    }
}

/// How a terminating pod's connections have ended. Its cut requests are in its tallies.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Endings {
    /// In the order of the pod's tallies.
    pub tallies: [EndTally; TALLIES],
    early: [Early; TALLIES],
    /// A port can push another out, which loses evidence and invents none.
    http1_ports: [Shared<u16>; 16],
}

/// The latest harmful endings before the agent heard of a deletion. SIGTERM can come first.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
struct Early {
    first_ns: Shared<u64>,
    last_ns: Shared<u64>,
    requests_cut: Counter,
    tally: EndTally,
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct EndTally {
    pub connections_cut: Counter,
    pub used: Protocols,
    /// Of the requests and the connections that were cut.
    pub cut: Protocols,
}

impl EndTally {
    /// Whether a connection has ended in use whose requests could not be seen.
    #[inline(always)]
    pub fn has_closed_unread(&self) -> &Flag {
        // No protocol has this number.
        &self.cut.0[0]
    }

    #[inline(always)]
    fn note(&self, ending: Ending) {
        self.connections_cut.add(ending.is_connection_cut.into());
        if ending.is_unread {
            self.has_closed_unread().set(true);
        }
        if let Some(protocol) = ending.protocol {
            self.used.flag(protocol).set(true);
            if ending.is_connection_cut || ending.requests_cut > 0 {
                self.cut.flag(protocol).set(true);
            }
        }
    }

    #[inline(always)]
    fn flags(&self) -> impl Iterator<Item = &Flag> {
        self.used.0.iter().chain(&self.cut.0)
    }
}

/// A set. Each has a byte of its own, so that two CPUs at once lose nothing.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Protocols([Flag; 8]);

impl Protocols {
    pub fn has(&self, protocol: Protocol) -> bool {
        self.flag(protocol).get()
    }

    #[inline(always)]
    fn flag(&self, protocol: Protocol) -> &Flag {
        // The compiler would leave the bound out, and Linux 6.1 forgets it for a value on the stack.
        &self.0[opaque(protocol as usize) % 8]
    }
}

impl Endings {
    #[inline(always)]
    pub fn note_http1_port(&self, port: u16) {
        self.http1_ports[usize::from(port) % 16].set(port);
    }

    #[inline(always)]
    pub fn is_http1_port(&self, port: u16) -> bool {
        self.http1_ports[usize::from(port) % 16].get() == port
    }

    #[inline(always)]
    pub(crate) fn note(&self, tally: usize, ending: Ending) {
        self.tallies[tally % TALLIES].note(ending);
    }

    #[inline(always)]
    pub(crate) fn note_early(&self, tally: usize, ending: Ending, now_ns: u64) {
        let early = &self.early[tally % TALLIES];
        if now_ns > early.first_ns.get() + EARLY_SPAN_NS {
            early.first_ns.set(now_ns);
            early.requests_cut.reset();
            early.tally.connections_cut.reset();
            early.tally.flags().for_each(|flag| flag.set(false));
        }
        early.last_ns.set(now_ns);
        early.requests_cut.add(ending.requests_cut.into());
        early.tally.note(ending);
    }

    /// Adds the early endings that went on until `since_ns` or later. It is for the agent's copies.
    pub fn count_early(&self, arrivals: &Arrivals, since_ns: u64) {
        for ((early, end), tally) in self.early.iter().zip(&self.tallies).zip(&arrivals.tallies) {
            if early.last_ns.get() >= since_ns {
                tally.cut.add(early.requests_cut.get());
                tally.last_sent_ns.set(tally.last_sent_ns.get().max(early.last_ns.get()));
                end.connections_cut.add(early.tally.connections_cut.get());
                for (flag, was_set) in end.flags().zip(early.tally.flags()) {
                    flag.set(flag.get() || was_set.get());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 100_000 * MILLISECOND;
    const WRITTEN: u32 = 500;

    fn ago(millis: u64) -> u64 {
        NOW - millis * MILLISECOND
    }

    fn heard(start: &[u8; 9], millis_ago: u64, was_answered: bool) -> Heard {
        let heard = Heard::default();
        heard.note(*start, WRITTEN - u32::from(was_answered), ago(millis_ago));
        heard
    }

    #[test]
    fn a_peers_close_proves_nothing_where_requests_cannot_be_read() {
        let (record, get) = (b"\x17\x03\x03\0\x40abcd", b"GET / HTT");
        let opaque = Read::Unreadable(Protocol::Other);
        for (read, start, millis_ago, is_unread) in [
            (opaque, record, 1, true),
            (opaque, b"*1\r\n$4\r\nP", 1, true),
            (Read::Nothing, record, 1, true),
            (opaque, record, 61_000, false),
            (Read::Nothing, get, 1, false),
            (Read::Requests { protocol: Protocol::Http1, cut: 0 }, get, 1, false),
        ] {
            let close =
                Close { is_by_peer: true, written: WRITTEN, now_ns: NOW, ..Close::default() };
            let ending = Ending::of(&close, read, &heard(start, millis_ago, false), false);
            assert_eq!(
                (ending.is_unread, ending.is_connection_cut),
                (is_unread, false),
                "{read:?}"
            );
        }
    }

    #[test]
    fn requests_are_cut_on_evidence_and_connections_by_a_guess() {
        let sent = |millis_ago| Close {
            written: WRITTEN,
            last_sent_ns: ago(millis_ago),
            now_ns: NOW,
            ..Close::default()
        };
        let killed = |millis_ago| Close { is_abrupt: true, ..sent(millis_ago) };
        let asked = |close| Close { has_peer_spoken_last: true, ..close };
        let (get, frame, unheard) = (b"GET / HTT", b"\x88\x82mask\x03\xe8\0", Heard::default);
        let (unread, upgraded) = (Read::Nothing, Read::Unreadable(Protocol::Other));
        let [alerted, answered] =
            [24, 224].map(|more| Close { written: WRITTEN + more, ..sent(1) });
        let record = b"\x17\x03\x03\0\x40abcd";
        let calls = |cut| Read::Requests { protocol: Protocol::Http2, cut };
        for (case, close, read, heard, is_http1_port, expected) in [
            ("a request", killed(900), unread, heard(get, 5, false), true, (1, false)),
            ("an older one", asked(killed(900)), unread, unheard(), true, (1, false)),
            ("on an unknown port", asked(killed(900)), unread, unheard(), false, (0, true)),
            ("a pool", sent(890), unread, heard(get, 900, true), true, (0, false)),
            ("a slow stream", killed(890), unread, heard(get, 900, true), true, (0, true)),
            ("a stream", sent(90), unread, heard(get, 900, true), true, (0, true)),
            ("an older stream", killed(5), unread, unheard(), true, (0, true)),
            ("a long silence", killed(61_000), unread, unheard(), true, (0, false)),
            (
                "never used",
                Close { last_sent_ns: 0, ..killed(0) },
                unread,
                unheard(),
                true,
                (0, false),
            ),
            (
                "a client's goodbye",
                asked(sent(900)),
                unread,
                heard(frame, 90, false),
                true,
                (0, false),
            ),
            ("the pod's goodbye", sent(4), upgraded, unheard(), true, (0, false)),
            ("an alert over a call", alerted, unread, heard(record, 900, false), false, (0, true)),
            (
                "an alert for the client's",
                alerted,
                unread,
                heard(record, 9, false),
                false,
                (0, false),
            ),
            (
                "a response and an alert",
                answered,
                unread,
                heard(record, 900, false),
                false,
                (0, false),
            ),
            ("no goodbye", sent(90), upgraded, heard(frame, 95, true), true, (0, true)),
            ("an exit", asked(killed(4)), unread, heard(frame, 1, false), true, (0, true)),
            ("a dropped upgrade", asked(killed(900)), upgraded, unheard(), true, (0, true)),
            ("calls", killed(5), calls(87), unheard(), false, (87, false)),
            (
                "the peer's",
                Close { is_by_peer: true, ..killed(5) },
                calls(87),
                unheard(),
                false,
                (0, false),
            ),
            ("no calls", asked(killed(5)), calls(0), heard(frame, 1, false), true, (0, false)),
        ] {
            assert_eq!(Read::unpack(read.pack()), read);
            let ending = Ending::of(&close, read, &heard, is_http1_port);
            assert_eq!((ending.requests_cut, ending.is_connection_cut), expected, "{case}");
        }
    }
}
