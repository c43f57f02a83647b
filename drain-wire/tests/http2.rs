//! The follower of HTTP/2, fed by hand. The fuzz target covers how its frames may be split.

use std::cell::Cell;

use drain_wire::{
    http1::Received,
    http2::{Http2State, Sent},
    payload::Slice,
};

const SECOND: u64 = 1_000_000_000;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
/// END_HEADERS and END_STREAM.
const WHOLE: u8 = 5;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Sequence numbers begin at 0, and so does time.
struct Connection {
    state: Http2State,
    received: u32,
    sent: u32,
}

impl Connection {
    fn new(settings: &[u8]) -> Self {
        let mut new = Self { state: Http2State::default(), received: 0, sent: 0 };
        new.state.begin_client(0);
        new.state.begin_server(0);
        let settings = Vec::from_iter(settings.iter().flat_map(|&id| [0, id, 0, 0, 0, 1]));
        let opening = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, 0, 0, &settings)[..]];
        opening.concat().chunks(5).for_each(|bytes| assert_eq!(new.receive(bytes), None));
        new.send(&frame(SETTINGS, 0, 0, &settings));
        new
    }

    fn receive(&mut self, bytes: &[u8]) -> Option<Received> {
        let segment = Slice { seq: self.received, bytes };
        self.received += bytes.len() as u32;
        self.state.receive(|| while self.state.read_client(&segment) {})
    }

    fn send(&mut self, bytes: &[u8]) -> Sent {
        let (segment, length) = (Slice { seq: self.sent, bytes }, bytes.len() as u32);
        self.sent += length;
        self.state.send(segment.seq, length, || {}, || while self.state.read_server(&segment) {})
    }

    fn is_told_at(&self, now_ns: u64) -> bool {
        let is_told = Cell::new(false);
        let offer =
            || is_told.set(self.state.take_turn(self.sent.into(), self.received.into(), now_ns));
        self.state.send(self.sent, 0, offer, || {});
        is_told.get()
    }

    fn open_streams(&self) -> Option<u32> {
        Some(self.state.streams(self.received.into(), self.sent.into())?.count)
    }
}

#[test]
fn a_turn_comes_after_a_second_and_until_the_client_has_acknowledged() {
    let connection = Connection::new(&[]);
    assert!(!connection.state.note_told(SECOND));
    let turns = [SECOND - 1, SECOND, SECOND + 1, 2 * SECOND];
    assert_eq!(turns.map(|at| connection.is_told_at(at)), [false, true, false, true]);
    assert!(connection.state.note_told(2 * SECOND) && !connection.state.note_told(2 * SECOND));
    assert!(!connection.is_told_at(3 * SECOND));
}

#[test]
fn bytes_of_the_servers_that_were_not_seen_rule_a_goaway_out() {
    for unseen in [9, 1 << 32] {
        assert!(!Connection::new(&[]).state.take_turn(9 + unseen, 0, SECOND));
    }
    let mut connection = Connection::new(&[]);
    connection.sent += 9;
    connection.send(&frame(DATA, 0, 1, &[]));
    assert!(!connection.state.awaits_goaway() && connection.open_streams().is_none());
}

#[test]
fn those_of_the_clients_do_not_and_its_calls_then_show_by_their_answers() {
    let mut connection = Connection::new(&[]);
    connection.received += 9;
    assert_eq!(connection.receive(&frame(HEADERS, WHOLE, 3, &[])), None);
    assert_eq!(connection.send(&frame(HEADERS, 4, 3, &[])), Sent::ShowedAnArrival);
    assert_eq!(connection.send(&frame(HEADERS, WHOLE, 3, &[])), Sent::Passed);
    assert!(connection.open_streams().is_none() && connection.is_told_at(SECOND));
}

#[test]
fn a_gap_inside_a_frames_payload_loses_nothing() {
    let (mut connection, upload) = (Connection::new(&[]), frame(DATA, 0, 1, &[0; 100]));
    connection.receive(&upload[..20]);
    connection.received += 30;
    let rest = [&upload[50..], &frame(HEADERS, WHOLE, 3, &[])].concat();
    assert_eq!(
        (connection.receive(&rest), connection.open_streams()),
        (Some(Received::Request), Some(1))
    );
}

#[test]
fn bytes_that_find_the_connection_busy_never_pass_a_goaway() {
    let Connection { state, sent, .. } = Connection::new(&[]);
    let beside = |numbers| state.send(sent, numbers, || unreachable!(), || unreachable!());
    state.send(
        sent,
        0,
        || assert_eq!([beside(0), beside(1)], [Sent::Passed, Sent::MustBeDropped]),
        || {},
    );
}

#[test]
fn a_client_that_would_fail_its_calls_is_told_only_while_it_stays_idle() {
    // Those of Python's h2, and of gRPC's own library.
    for (settings, expected) in
        [(&[1, 2, 4, 5, 8, 3, 6][..], [false, false, false, true]), (&[2, 3, 4, 5, 6], [true; 4])]
    {
        let mut connection = Connection::new(settings);
        connection.receive(&frame(HEADERS, WHOLE, 1, &[]));
        let in_a_call = connection.is_told_at(SECOND);
        connection.send(&frame(HEADERS, WHOLE, 1, &[]));
        let after_it = connection.is_told_at(2 * SECOND);
        connection.receive(&frame(HEADERS, WHOLE, 3, &[]));
        connection.send(&frame(HEADERS, WHOLE, 3, &[]));
        let [after_another, later] = [3, 4].map(|second| connection.is_told_at(second * SECOND));
        assert_eq!([in_a_call, after_it, after_another, later], expected);
    }
}
