//! What was written against version 0.2.0 still builds, and its fields are where its maps have them.

use drain_ebpf::{Arrivals, Notes, Payload, Span, Stage, Tally, WINDOW};

struct Segment(u32, &'static str);

impl Payload for Segment {
    fn seq(&self) -> u32 {
        self.0
    }

    fn length(&self) -> u32 {
        self.1.len() as u32
    }

    fn copy(&self, offset: u32, length: u32, window: &mut [u8; WINDOW as usize], at: u32) -> bool {
        let [offset, length, at] = [offset, length, at].map(|number| number as usize);
        window[at..][..length].copy_from_slice(&self.1.as_bytes()[offset..][..length]);
        true
    }
}

#[test]
fn notes_follow_an_exchange() {
    let mut notes = Notes::UNKNOWN;
    notes.begin(100, 200);
    while notes.read_request(&Segment(100, "GET / HTTP/1.1\r\n\r\n")) {}
    assert_eq!((notes.is_http, notes.asked, notes.answered), (1, 1, 0));
    assert_eq!((notes.requests.first, notes.requests.next, notes.responses.next), (100, 118, 200));
    assert!(notes.is_cut_at(200) && notes.begin_segment(200, 118));
    while notes.read_response(&Segment(200, "HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n")) {}
    assert_eq!(notes.line_to_rewrite(118), Some(Span { seq: 215, length: 22 }));
    assert_eq!((notes.stage(18, 41), notes.answered), (Some(Stage::Idle), 1));
    assert!(!notes.give_up() && notes.is_http == 0);
}

#[test]
fn a_tally_keeps_its_pauses() {
    let mut tally = Tally::default();
    [1_000_000, 8_000_000].into_iter().for_each(|at_ns| tally.note(at_ns));
    assert_eq!((tally.last_ns, tally.longest_pause_ms(9_000_000)), (8_000_000, 7));
    assert_eq!(size_of::<Arrivals>(), size_of::<drain_wire::arrivals::Arrivals>());
}
