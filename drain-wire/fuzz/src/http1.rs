//! The reader of HTTP/1 may give up. Until it does, its messages end where `httparse` has them end,
//! however the stream is split, and only a `Date` or `Connection` line of a final head is changed.
//! A header is inserted only after a final status line, in a head that has no `Connection`.
//!
//! An input is the requests, `~`, the responses, `~`, and the lengths of some segments.

use drain_wire::{
    http1::{Chance, Http1State, Patch, ScrapePath},
    payload::Slice,
};

use crate::reference::{self, Message};

/// Both wrap within the stream.
const FIRST: [u32; 2] = [u32::MAX - 20, u32::MAX - 40];

struct Stream<'a> {
    bytes: &'a [u8],
    messages: Vec<Message>,
}

pub fn check(input: &[u8]) {
    let mut parts = input.splitn(3, |&byte| byte == b'~');
    let [requests, responses, lengths] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let requests = Stream { bytes: requests, messages: reference::requests(requests) };
    let responses =
        Stream { bytes: responses, messages: reference::responses(responses, &requests.messages) };

    // Byte by byte, in two at each place, and in whichever way the fuzzer has chosen.
    let longest = requests.bytes.len().max(responses.bytes.len());
    let chosen = lengths.iter().scan(0, |end, &length| {
        *end += usize::from(length);
        Some(*end)
    });
    let whole = follow(&requests, &responses, &[]);
    let in_two = (1..longest).map(|cut| vec![cut]);
    for cuts in [(1..longest).collect(), chosen.collect()].into_iter().chain(in_two) {
        assert_eq!(follow(&requests, &responses, &cuts), whole, "cut at {cuts:?}");
    }
}

/// Gives the requests and responses that were counted, unless the reader gave up.
fn follow(requests: &Stream<'_>, responses: &Stream<'_>, cuts: &[usize]) -> Option<(u32, u32)> {
    let (state, scrape_path) = (Http1State::default(), ScrapePath::new("/stats"));
    state.begin(FIRST[0], FIRST[1]);
    for (end, segment) in requests.segments(FIRST[0], cuts) {
        state.receive(|| while state.read_request(&segment, || scrape_path.as_ref()) {});
        if state.is_http() && end <= reference::end_of(&requests.messages) {
            let mut begun = requests.messages.iter().filter(|one| one.first_line_end <= end);
            assert_eq!(state.asked() as usize, begun.clone().count(), "at {end}");
            if let Some(last) = begun.next_back().filter(|last| end <= last.end) {
                assert_eq!(state.is_between_requests(), end == last.end, "at {end}");
            }
        }
    }
    let (ack, mut on_the_wire) = (FIRST[0].wrapping_add(requests.bytes.len() as u32), Vec::new());
    for (end, segment) in responses.segments(FIRST[1], cuts) {
        on_the_wire.extend(responses.send(&state, segment, ack));
        if state.is_http() && end <= reference::end_of(&responses.messages) {
            let ended = responses.messages.iter().filter(|one| !one.is_interim && one.end <= end);
            assert_eq!(state.answered() as usize, ended.count(), "at {end}");
        }
    }
    let again = responses.send(&state, Slice { seq: FIRST[1], bytes: responses.bytes }, ack);
    assert!(again == on_the_wire, "a retransmission differs");
    responses.assert_is_a_header_line(state.patch());
    state.is_http().then(|| (state.asked(), state.answered()))
}

impl Stream<'_> {
    /// As it leaves the filter of a pod whose gate runs.
    fn send(&self, state: &Http1State, segment: Slice<'_>, ack: u32) -> Vec<u8> {
        match state.send(segment.seq, ack, || while state.read_response(&segment) {}) {
            Some(Chance::Overwrite(line)) => _ = state.overwrite(line),
            Some(Chance::Insert { before }) => {
                assert!(before as usize <= segment.bytes.len());
                self.assert_follows_a_status_line(segment.seq.wrapping_add(before));
            }
            None => {}
        }
        let mut bytes = segment.bytes.to_vec();
        state.patch().apply(segment.seq, bytes.len() as u32, |offset, byte| {
            bytes[offset as usize] = byte;
            Some(())
        });
        bytes
    }

    fn assert_follows_a_status_line(&self, seq: u32) {
        let place = seq.wrapping_sub(FIRST[1]) as usize;
        assert_eq!(self.bytes[place - 1], b'\n');
        if let Some(message) = self.messages.iter().find(|message| place <= message.end) {
            assert!(!message.is_interim && place == message.first_line_end);
            let mut lines = self.bytes[place..message.head_end].split(|&byte| byte == b'\n');
            assert!(!lines.any(|line| line.to_ascii_lowercase().starts_with(b"connection:")));
        }
    }

    /// Each with the offset at which it ends.
    fn segments(&self, first: u32, cuts: &[usize]) -> impl Iterator<Item = (usize, Slice<'_>)> {
        let ends =
            cuts.iter().copied().filter(|&cut| cut < self.bytes.len()).chain([self.bytes.len()]);
        let ranges = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end));
        ranges.filter(|range| !range.is_empty()).map(move |range| {
            (
                range.end,
                Slice { seq: first.wrapping_add(range.start as u32), bytes: &self.bytes[range] },
            )
        })
    }

    fn assert_is_a_header_line(&self, patch: Patch) {
        if patch.length == 0 {
            return;
        }
        let start = patch.seq.wrapping_sub(FIRST[1]) as usize;
        let (before, rest) = self.bytes.split_at(start);
        let (line, after) = rest.split_at(patch.length as usize);
        let line = line.to_ascii_lowercase();
        assert!(line.starts_with(b"date:") || line.starts_with(b"connection:"));
        assert!(before.ends_with(b"\n") && !line.contains(&b'\n'));
        assert!(after.starts_with(b"\r\n") || after.starts_with(b"\n"));
        if let Some(message) = self.messages.iter().find(|message| start < message.end) {
            assert!(
                !message.is_interim && (message.first_line_end..message.head_end).contains(&start)
            );
        }
    }
}
