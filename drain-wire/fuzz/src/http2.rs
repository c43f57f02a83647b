//! However the streams are split, the follower of HTTP/2 offers a GOAWAY exactly where one may go,
//! and knows the streams that a plain reading of all the frames leaves open. The only byte of the
//! client's that it ever hides is the type of a GOAWAY.
//!
//! An input is the client's frames, `~`, the server's, `~`, and the lengths of some segments. Both
//! ends' first SETTINGS and the preface are supplied.

use std::{cell::Cell, collections::BTreeMap};

use drain_wire::{
    http2::{Http2State, LEAST_AGE_NS, MOST_STREAMS, OpenStreams, Passage},
    payload::Slice,
};

/// Both wrap within the stream.
const FIRST: [u32; 2] = [u32::MAX - 40, u32::MAX - 20];

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const PUSH_PROMISE: u8 = 5;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;

struct Frame {
    kind: u8,
    ends_stream: bool,
    is_continued: bool,
    stream: u32,
    /// It may lie past the stream's end.
    end: usize,
}

pub fn check(input: &[u8]) {
    let mut parts = input.splitn(3, |&byte| byte == b'~');
    let [client, server, lengths] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let (client, server) = ([PREFACE, SETTINGS, client].concat(), [SETTINGS, server].concat());
    let (asked, answered) = (frames(&client, PREFACE.len()), frames(&server, 0));
    let before_goaway = answered.0.iter().take_while(|frame| frame.kind != GOAWAY);
    let places = before_goaway.filter(|frame| !frame.is_continued).map(|frame| frame.end);
    let places = Vec::from_iter(places.filter(|&end| end <= server.len()));
    let is_valid = asked.1 && answered.1;
    let open = open_streams(&asked.0, &answered.0).filter(|_| is_valid);

    let has_high_numbers = asked.0.iter().any(|frame| frame.stream >= 1 << 14);

    let longest = client.len().max(server.len());
    let chosen = lengths.iter().scan(0, |end, &length| {
        *end += usize::from(length);
        Some(*end)
    });
    for cuts in [Vec::new(), (1..longest).collect(), chosen.collect()] {
        let state = Http2State::default();
        state.begin_client(FIRST[0], 0);
        state.begin_server(FIRST[1]);
        // Each comes twice, as if it had been lost.
        for (_, segment) in segments(&client, FIRST[0], &cuts).flat_map(|one| [one; 2]) {
            state.receive(|| while state.read_client(&segment) {});
            state.take_turn(0, 0, LEAST_AGE_NS);
            let passage =
                state.passage(segment.seq, segment.bytes.len() as u32, false, || segment.seq);
            assert_ne!(passage, Passage::Drop, "it is in order");
            if let Passage::Hide(offset) = passage {
                let at = (segment.seq.wrapping_sub(FIRST[0]) + offset) as usize;
                assert!(client[at] == GOAWAY && asked.0.iter().any(|frame| frame.end + 3 == at));
            }
        }
        for (end, segment) in segments(&server, FIRST[1], &cuts) {
            send(&state, segment);
            assert!(!send(&state, segment), "a retransmission is offered");
            let ack = Slice { seq: FIRST[1].wrapping_add(end as u32), bytes: &[] };
            assert_eq!(send(&state, ack), places.contains(&end), "at {end}, cut at {cuts:?}");
        }
        let found = state.streams(client.len() as u64, server.len() as u64);
        // Beyond the numbers that a slot holds, the streams may be unknown, and their order is rough.
        let count = |streams: Option<OpenStreams>| streams.map(|streams| streams.count);
        let is_rough = has_high_numbers && (found.is_none() || count(found) == count(open));
        assert!(found == open || is_rough || !answered.1, "{found:?}, not {open:?}");
    }
}

/// Says whether a GOAWAY was offered in front of it.
fn send(state: &Http2State, segment: Slice<'_>) -> bool {
    let is_offered = Cell::new(false);
    let read = || while state.read_server(&segment) {};
    state.send(segment.seq, segment.bytes.len() as u32, || is_offered.set(true), read);
    is_offered.get()
}

/// Each with the offset at which it ends.
fn segments<'a>(
    bytes: &'a [u8],
    first: u32,
    cuts: &[usize],
) -> impl Iterator<Item = (usize, Slice<'a>)> {
    let ends = cuts.iter().copied().filter(|&cut| cut < bytes.len()).chain([bytes.len()]);
    let ranges = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end));
    ranges.filter(|range| !range.is_empty()).map(move |range| {
        (range.end, Slice { seq: first.wrapping_add(range.start as u32), bytes: &bytes[range] })
    })
}

/// Those before the first whose header is unfinished or out of place, and whether there is none such.
fn frames(bytes: &[u8], mut at: usize) -> (Vec<Frame>, bool) {
    let number = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut frames: Vec<Frame> = Vec::new();
    while at < bytes.len() {
        let Some(&[_, _, _, kind, flags, ..]) = bytes[at..].first_chunk::<9>() else {
            return (frames, false);
        };
        let length = number(at).unwrap_or(0) as usize >> 8;
        let is_expected = frames.last().is_some_and(|last| last.is_continued);
        let stream = match kind {
            _ if is_expected != (kind == CONTINUATION) => None,
            GOAWAY => number(at + 13).and(number(at + 9)).filter(|_| length >= 8),
            _ => number(at + 5),
        };
        let Some(stream) = stream else { return (frames, false) };
        at += 9 + length;
        frames.push(Frame {
            kind,
            ends_stream: kind == RST_STREAM || (matches!(kind, DATA | HEADERS) && flags & 1 != 0),
            is_continued: matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION) && flags & 4 == 0,
            stream: stream & 0x7fff_ffff,
            end: at,
        });
    }
    (frames, true)
}

/// `None` if the follower need not know them.
fn open_streams(asked: &[Frame], answered: &[Frame]) -> Option<OpenStreams> {
    // For each, whether its response has begun.
    let (mut open, mut newest, mut last) = (BTreeMap::new(), 0, u32::MAX);
    for frame in asked {
        if frame.kind == HEADERS && frame.stream > newest {
            newest = Some(frame.stream).filter(|stream| stream % 2 == 1)?;
            open.insert(frame.stream, false);
        } else if frame.kind == RST_STREAM {
            open.remove(&frame.stream);
        }
        if open.len() > MOST_STREAMS as usize {
            return None;
        }
    }
    for frame in answered {
        match frame.kind {
            PUSH_PROMISE => return None,
            GOAWAY => last = frame.stream,
            _ if frame.ends_stream => drop(open.remove(&frame.stream)),
            HEADERS => drop(open.entry(frame.stream).and_modify(|has_begun| *has_begun = true)),
            _ => {}
        }
    }
    open.retain(|&stream, _| stream <= last);
    let oldest_asking = open.iter().find(|(_, has_begun)| !**has_begun).map(|(&stream, _)| stream);
    Some(OpenStreams {
        count: open.len() as u32,
        oldest_asking,
        youngest: open.keys().copied().max(),
    })
}
