//! The follower of HTTP/2, fed by hand. The fuzz target covers how its frames may be split.

use std::{cell::Cell, collections::BTreeMap};

use drain_wire::{
    endings::Read,
    heard::Protocol,
    http1::Received,
    http2::{Http2State, Http2StateV1, Passage, Sent},
    payload::Slice,
};
use zerocopy::FromBytes;

const SECOND: u64 = 1_000_000_000;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;
/// END_HEADERS and END_STREAM.
const WHOLE: u8 = 5;

// The settings of real libraries.
const GRPC_CORE: &[(u16, u32)] = &[(2, 0), (3, 0), (4, 4_194_303), (5, 4_194_303), (6, 8192)];
const GO_SERVER: &[(u16, u32)] = &[(5, 1 << 20), (3, 250), (6, 1_048_896), (1, 4096)];
const PYTHON_H2: &[(u16, u32)] = &[(1, 4096), (2, 0), (4, 65_535), (5, 16_384), (8, 0), (3, 100)];
const TOMCAT: &[(u16, u32)] = &[(3, 100)];

fn answer(error: u8) -> Vec<u8> {
    frame(GOAWAY, 0, 0, &[0, 0, 0, 0, 0, 0, 0, error])
}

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
    fn new() -> Self {
        Self::between(&[], &[])
    }

    /// By the settings of its client and of its server.
    fn between(client: &[(u16, u32)], server: &[(u16, u32)]) -> Self {
        let mut new = Self { state: Http2State::default(), received: 0, sent: 0 };
        new.state.begin_client(0, 0);
        new.state.begin_server(0);
        let bytes =
            |(id, value): &(u16, u32)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat();
        let [client, server] =
            [client, server].map(|all| Vec::from_iter(all.iter().flat_map(bytes)));
        let opening = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, 0, 0, &client)[..]];
        opening.concat().chunks(5).for_each(|bytes| assert_eq!(new.receive(bytes), None));
        new.send(&frame(SETTINGS, 0, 0, &server));
        new
    }

    fn receive(&mut self, bytes: &[u8]) -> Option<Received> {
        let segment = Slice { seq: self.received, bytes };
        self.received += bytes.len() as u32;
        self.state.receive(|| while self.state.read_client(&segment) {})
    }

    /// The socket takes the segment if it is in order, and is not dropped.
    fn offer(&mut self, seq: u32, bytes: &[u8]) -> Passage {
        self.state.receive(|| while self.state.read_client(&Slice { seq, bytes }) {});
        let passage = self.state.passage(seq, bytes.len() as u32, false, || self.received);
        self.received += if seq == self.received { bytes.len() as u32 } else { 0 };
        passage
    }

    fn told(self) -> Self {
        assert!(self.is_told_at(SECOND));
        self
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
        Some(self.summary()?.0)
    }

    /// The open streams, and the oldest that has no answer.
    fn summary(&self) -> Option<(u32, Option<u32>)> {
        let open = self.state.streams(self.received.into(), self.sent.into())?;
        Some((open.count, open.oldest_asking))
    }
}

#[test]
fn a_turn_comes_after_a_second_and_until_the_client_has_acknowledged() {
    let connection = Connection::new();
    assert!(!connection.state.note_told(SECOND));
    let turns = [SECOND - 1, SECOND, SECOND + 1, 2 * SECOND];
    assert_eq!(turns.map(|at| connection.is_told_at(at)), [false, true, false, true]);
    assert!(connection.state.note_told(2 * SECOND) && !connection.state.note_told(2 * SECOND));
    assert!(!connection.is_told_at(3 * SECOND));
}

#[test]
fn bytes_of_the_servers_that_were_not_seen_rule_a_goaway_out() {
    for unseen in [9, 1 << 32] {
        assert!(!Connection::new().state.take_turn(9 + unseen, 0, SECOND));
    }
    let mut connection = Connection::new();
    connection.sent += 9;
    connection.send(&frame(DATA, 0, 1, &[]));
    assert!(!connection.state.awaits_goaway() && connection.open_streams().is_none());
}

#[test]
fn those_of_the_clients_do_not_and_its_calls_then_show_by_their_answers() {
    let mut connection = Connection::between(GRPC_CORE, &[]);
    connection.received += 9;
    assert_eq!(connection.receive(&frame(HEADERS, WHOLE, 3, &[])), None);
    assert_eq!(connection.send(&frame(HEADERS, 4, 3, &[])), Sent::ShowedAnArrival);
    assert_eq!(connection.send(&frame(HEADERS, WHOLE, 3, &[])), Sent::Passed);
    assert!(connection.open_streams().is_none() && connection.is_told_at(SECOND));
}

#[test]
fn a_gap_inside_a_frames_payload_loses_nothing() {
    let (mut connection, upload) = (Connection::new(), frame(DATA, 0, 1, &[0; 100]));
    connection.receive(&upload[..20]);
    connection.received += 30;
    let rest = [&upload[50..], &frame(HEADERS, WHOLE, 3, &[])].concat();
    assert_eq!(
        (connection.receive(&rest), connection.open_streams()),
        (Some(Received::Call), Some(1))
    );
}

#[test]
fn bytes_that_find_the_connection_busy_never_pass_a_goaway() {
    let Connection { state, sent, .. } = Connection::new();
    let beside = |numbers| state.send(sent, numbers, || unreachable!(), || unreachable!());
    state.send(
        sent,
        0,
        || assert_eq!([beside(0), beside(1)], [Sent::Passed, Sent::MustBeDropped]),
        || {},
    );
}

#[test]
fn peers_that_would_fail_their_calls_are_never_told() {
    for (client, server, expected) in [
        (&[][..], TOMCAT, true),
        (&[(4, 65_535)], &[][..], true),
        (GRPC_CORE, GO_SERVER, true),
        (PYTHON_H2, GO_SERVER, false),
        (GRPC_CORE, PYTHON_H2, false),
        // undici before 7.19, after it and with a window of its own; .NET, Go and nginx.
        (&[(2, 0)], GO_SERVER, false),
        (&[(2, 0), (4, 262_144)], GO_SERVER, false),
        (&[(2, 0), (4, 1 << 20)], GO_SERVER, false),
        (&[(2, 0), (4, 65_535)], GO_SERVER, true),
        (&[(2, 0), (4, 262_144), (6, 10 << 20)], GO_SERVER, true),
        (&[(1, 0), (2, 0), (4, u32::MAX >> 1)], GO_SERVER, true),
    ] {
        let connection = Connection::between(client, server);
        assert_eq!(connection.is_told_at(SECOND), expected, "{client:?} {server:?}");
        assert_eq!(connection.state.bears_goaway(), expected);
    }
    let connection = Connection::new();
    connection.state.spare();
    assert!(!connection.is_told_at(SECOND));
}

#[test]
fn a_client_that_may_answer_is_not_told_once_its_answer_could_not_be_found() {
    for (client, server, expected) in
        [(&[][..], TOMCAT, false), (&[], GO_SERVER, true), (GRPC_CORE, TOMCAT, true)]
    {
        let [mut queued, mut taken] = [(); 2].map(|()| Connection::between(client, server));
        assert_eq!(queued.offer(queued.received + 9, &[0; 9]), Passage::Unchanged);
        taken.received += 9;
        assert_eq!([queued, taken].map(|one| one.is_told_at(SECOND)), [expected; 2]);
    }
}

#[test]
fn the_first_answer_is_hidden_however_it_is_split_and_again_when_it_is_repeated() {
    let look_alike = frame(DATA, 0, 1, &answer(0));
    let (bytes, kind_at) = ([look_alike, answer(0), answer(0)].concat(), 29);
    for length in 1..=bytes.len() {
        let mut connection = Connection::new().told();
        let first = connection.received;
        for _copy in 0..2 {
            let pieces = (0..).step_by(length).zip(bytes.chunks(length));
            let hidden =
                pieces.filter_map(|(start, piece)| match connection.offer(first + start, piece) {
                    Passage::Hide(offset) => Some(start + offset),
                    passage => (passage == Passage::Drop).then(|| panic!("in pieces of {length}")),
                });
            assert_eq!(Vec::from_iter(hidden), [kind_at], "in pieces of {length}");
        }
        // Its sequence number comes round again.
        connection.offer(first + kind_at + (1 << 30) + 1, &[0]);
        assert_eq!(connection.offer(first, &bytes), Passage::Unchanged);
    }
    for (mut connection, error) in [(Connection::new(), 0), (Connection::new().told(), 1)] {
        assert_eq!(connection.offer(connection.received, &answer(error)), Passage::Unchanged);
    }
}

#[test]
fn a_segment_that_may_have_the_answer_is_dropped_until_it_can_be_read() {
    let (mut connection, ping) = (Connection::new().told(), frame(6, 0, 0, &[0; 8]));
    let first = connection.received;
    let passages = [(17, answer(0)), (0, ping.clone()), (17, answer(0)), (51, ping.clone())]
        .map(|(offset, bytes)| connection.offer(first + offset, &bytes));
    assert_eq!(passages, [Passage::Drop, Passage::Unchanged, Passage::Hide(3), Passage::Unchanged]);

    let drops = |mut connection: Connection, unseen: u32, ahead: u32| {
        connection.received += unseen;
        let seq = connection.received + ahead;
        (0..1000).filter(|_| connection.offer(seq, &ping) == Passage::Drop).count()
    };
    assert_eq!(drops(Connection::new().told(), 0, 17), 255);
    assert_eq!(drops(Connection::new().told(), 9, 0), 0);
    assert_eq!(drops(Connection::between(GRPC_CORE, TOMCAT).told(), 0, 17), 0);
}

#[test]
fn so_is_one_that_finds_another_cpu_reading() {
    let beside_another = |connection: &Connection| {
        connection.state.passage(connection.received, 17, true, || connection.received)
    };
    assert_eq!(beside_another(&Connection::new()), Passage::Unchanged);
    let mut connection = Connection::new().told();
    assert_eq!(beside_another(&connection), Passage::Drop);
    assert_eq!(connection.offer(connection.received, &answer(0)), Passage::Hide(3));
}

#[test]
fn a_close_within_a_second_of_the_goaway_drops_the_open_calls() {
    let mut connection = Connection::new();
    [1, 3]
        .into_iter()
        .for_each(|stream| _ = connection.receive(&frame(HEADERS, WHOLE, stream, &[])));
    assert_eq!(connection.state.calls_dropped(SECOND / 2), 0);
    let mut connection = connection.told();
    assert_eq!([2 * SECOND, 2 * SECOND + 1].map(|at| connection.state.calls_dropped(at)), [2, 0]);
    // It may have cancelled them unseen.
    connection.received += 9;
    connection.offer(connection.received, &[0; 9]);
    assert_eq!(connection.state.calls_dropped(SECOND), 0);
}

#[test]
fn long_calls_stay_known_while_many_short_ones_take_their_tags() {
    let (mut connection, mut random) = (Connection::new(), fastrand::Rng::with_seed(1));
    // The open streams, each with the number of the stream at which it ends.
    let mut open = BTreeMap::new();
    for stream in (1..200_000).step_by(2) {
        connection.receive(&frame(HEADERS, WHOLE, stream, &[]));
        let is_long = open.len() < 100 && stream < 150_000 && stream % 1009 == 1;
        open.insert(stream, stream + if is_long { random.u32(..90_000) } else { random.u32(..50) });
        for (ended, _) in open.extract_if(.., |_, &mut end| end <= stream) {
            match random.u8(..3) {
                0 => _ = connection.receive(&frame(RST_STREAM, 0, ended, &[0; 4])),
                1 => _ = connection.send(&frame(HEADERS, WHOLE, ended, &[])),
                _ => {
                    connection.send(
                        &[frame(HEADERS, 4, ended, &[]), frame(DATA, 1, ended, &[])].concat(),
                    );
                }
            }
        }
        assert_eq!(connection.open_streams(), Some(open.len() as u32), "at {stream}");
    }
}

#[test]
fn streams_that_cannot_be_told_apart_are_unknown_and_never_miscounted() {
    const SAME_TAG: u32 = 1 << 14;

    let after = |asked: &[u32], ended: &[u32]| {
        let mut connection = Connection::new();
        asked.iter().for_each(|&one| _ = connection.receive(&frame(HEADERS, WHOLE, one, &[])));
        ended.iter().for_each(|&one| _ = connection.send(&frame(HEADERS, WHOLE, one, &[])));
        connection.open_streams()
    };
    assert_eq!(after(&[1, 1 + SAME_TAG], &[1 + SAME_TAG, 1 + SAME_TAG]), Some(1));
    assert_eq!(after(&[1, 1 + SAME_TAG, 1 + 2 * SAME_TAG], &[]), None);
    assert_eq!(after(&[1, 1 + SAME_TAG], &[1, 1]), None);
    assert_eq!(after(&[1, 3 + SAME_TAG], &[1]), None);
    assert_eq!(after(&[2], &[]), None);
    let most = Vec::from_iter((1..).step_by(2).take(129));
    assert_eq!([after(&most[..128], &[]), after(&most, &[])], [Some(128), None]);
}

#[test]
fn each_frame_of_the_servers_has_its_effect_on_the_streams() {
    let goaway = |last: u8| frame(GOAWAY, 0, 0, &[0, 0, 0, last, 0, 0, 0, 0]);
    let continued = frame(HEADERS, 1, 1, &[]);
    // Whether a GOAWAY could follow, whether a response is under way, and the streams.
    for (sent, expected) in [
        (vec![], (true, false, Some((3, Some(1))))),
        (frame(HEADERS, 4, 1, &[]), (true, false, Some((3, Some(3))))),
        (frame(HEADERS, WHOLE, 3, &[]), (true, false, Some((2, Some(1))))),
        (frame(RST_STREAM, 0, 1, &[0; 4]), (true, false, Some((2, Some(3))))),
        (frame(DATA, 1, 1, &[0; 4])[..10].to_vec(), (false, true, Some((2, Some(3))))),
        (frame(DATA, 1, 1, &[])[..8].to_vec(), (false, false, Some((3, Some(1))))),
        (frame(6, 1, 1, &[]), (true, false, Some((3, Some(1))))),
        (frame(HEADERS, WHOLE, 2, &[]), (true, false, Some((3, Some(1))))),
        (continued.clone(), (false, true, Some((2, Some(3))))),
        (
            [continued.clone(), frame(CONTINUATION, 4, 1, &[])].concat(),
            (true, false, Some((2, Some(3)))),
        ),
        ([continued, frame(DATA, 0, 1, &[])].concat(), (false, false, None)),
        (frame(PUSH_PROMISE, 4, 1, &[0; 4]), (true, false, None)),
        (goaway(3), (false, false, Some((2, Some(1))))),
        (goaway(0), (false, false, Some((0, None)))),
        (goaway(9), (false, false, Some((3, Some(1))))),
        (frame(GOAWAY, 0, 0, &[0; 7]), (false, false, None)),
    ] {
        let mut connection = Connection::new();
        [1, 3, 5]
            .into_iter()
            .for_each(|stream| _ = connection.receive(&frame(HEADERS, WHOLE, stream, &[])));
        assert_eq!(connection.send(&sent), Sent::Passed);
        let found = (
            connection.is_told_at(SECOND),
            connection.state.is_in_response(),
            connection.summary(),
        );
        assert_eq!(found, expected, "{sent:?}");
    }
}

#[test]
fn an_opening_that_is_not_http2_is_never_followed() {
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let with_wrong_bytes = |places: &[usize]| {
        let mut bytes = [&preface[..], &frame(SETTINGS, 0, 0, &[])].concat();
        places.iter().for_each(|&place| bytes[place] ^= 1);
        bytes
    };
    for places in [&[0][..], &[8], &[16], &[0, 8], &[0, 16], &[26], &[27], &[28], &[32]] {
        let mut connection = Connection { state: Http2State::default(), received: 0, sent: 0 };
        connection.state.begin_client(0, 0);
        assert_eq!(
            connection.receive(&with_wrong_bytes(places)),
            Some(Received::Other),
            "{places:?}"
        );
        let expected = (places[0] >= preface.len()).then_some(Read::Unreadable(Protocol::Http2));
        assert_eq!(connection.state.read_at(0, 0), expected);
    }
}

#[test]
fn a_close_cuts_the_open_calls_unless_unsent_bytes_may_finish_them() {
    let (mut connection, protocol) = (Connection::new(), Protocol::Http2);
    let read = |Connection { state, received, sent }: &Connection| {
        [0, 1].map(|unsent| state.read_at(sent + unsent, (*received).into()).unwrap())
    };
    assert_eq!(read(&connection), [Read::Requests { protocol, cut: 0 }; 2]);
    connection.receive(&frame(HEADERS, WHOLE, 1, &[]));
    assert_eq!(
        read(&connection),
        [Read::Requests { protocol, cut: 1 }, Read::Unreadable(protocol)]
    );
    connection.receive(&[0; 3]);
    assert_eq!(connection.open_streams(), None);
    connection.state.give_up();
    assert_eq!(read(&connection), [Read::Unreadable(protocol); 2]);
}

#[test]
fn only_a_stream_that_comes_over_a_second_after_the_goaway_ignores_it() {
    let connection = Connection::new();
    assert!(connection.is_told_at(5 * SECOND) && connection.state.note_told(5 * SECOND));
    for (now_ns, expected) in [(6 * SECOND, false), (6 * SECOND + 1, true)] {
        connection.state.note_arrival(now_ns);
        assert_eq!(connection.state.has_ignored_goaway(), expected);
    }
}

#[test]
fn a_call_that_is_older_than_all_tags_is_still_the_oldest() {
    let mut connection = Connection::new();
    [5, 5 + (1 << 14), 7 + (1 << 14)]
        .into_iter()
        .for_each(|stream| _ = connection.receive(&frame(HEADERS, WHOLE, stream, &[])));
    assert_eq!(connection.summary(), Some((3, Some(1))));
    connection.send(&frame(HEADERS, 4, 5, &[]));
    assert_eq!(connection.summary(), Some((3, Some(5 + (1 << 14)))));
    connection.send(&frame(DATA, 1, 5, &[]));
    assert_eq!(connection.open_streams(), Some(2));
}

/// The offsets are those of version 0.3.0's layout.
#[test]
fn a_state_of_version_1_goes_on_with_its_streams() {
    const NEWEST: u32 = 20_001;

    let converted = |taken: u8| {
        let mut bytes = [0; size_of::<Http2StateV1>()];
        let mut put = |at: usize, word: u32| bytes[at..][..4].copy_from_slice(&word.to_ne_bytes());
        for (reader, position) in [(0, 500), (88, 700)] {
            put(reader + 64, position);
            put(reader + 84, u32::from_ne_bytes([3, taken, 0, 0]));
        }
        // An old call, one that has its answer, one that has ended, and two that are asking. The
        // slot of the last has a response of an earlier stream.
        for (stream, response) in
            [(7, 0), (19_901, 2 * 19_901), (19_903, 2 * 19_903 + 1), (19_905, 0), (NEWEST, 3)]
        {
            let slot = 224 + stream as usize / 2 % 128 * 8;
            put(slot, stream);
            put(slot + 4, response);
        }
        put(1248, NEWEST);
        put(1268, 1);
        let state = Http2State::default();
        state.take_over(&Http2StateV1::read_from_bytes(&bytes).unwrap());
        Connection { state, received: 500, sent: 700 }
    };
    let mut connection = converted(0);
    assert_eq!(connection.summary(), Some((4, Some(1))));
    for (stream, expected) in [
        (7, (3, Some(19_905))),
        (19_905, (2, Some(NEWEST))),
        (NEWEST, (1, None)),
        (19_901, (0, None)),
    ] {
        connection.send(&frame(HEADERS, WHOLE, stream, &[]));
        assert_eq!(connection.summary(), Some(expected), "{stream}");
    }
    assert_eq!([28, 29].map(|taken| converted(taken).state.awaits_goaway()), [true, false]);
}

#[test]
fn streams_before_the_newest_are_taken_to_have_come_evenly() {
    let mut connection = Connection::new();
    connection.state.began_ns.set(10 * SECOND);
    connection.receive(&frame(HEADERS, WHOLE, 1, &[]));
    connection.state.note_arrival(20 * SECOND);
    assert_eq!(connection.state.opened_ns(1), 20 * SECOND);
    connection.receive(&frame(HEADERS, WHOLE, 9, &[]));
    connection.state.note_arrival(50 * SECOND);
    assert_eq!([1, 3, 9].map(|stream| connection.state.opened_ns(stream) / SECOND), [10, 20, 50]);
}
