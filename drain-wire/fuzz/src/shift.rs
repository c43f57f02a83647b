//! Whatever a socket sends, in any order and with any loss, each byte that its peer gets is in its
//! place, and the socket never hears of more than the peer has. TCP's retransmissions then bring the rest.
//!
//! An input is the first sequence number, the text's place, and three bytes for each segment: its
//! start, its length, and which of it, its lead and its acknowledgement are lost. It is played with each text.

use drain_wire::shift::{Change, Outgoing, Shift, Text};

/// What the socket has to send. Its FIN comes after that.
const LENGTH: usize = 256;

/// What takes up one sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unit {
    /// Each of the socket's has its own offset as its value.
    Byte(u8),
    Fin,
}

struct Link {
    shift: Shift,
    first: u32,
    at: usize,
    /// The stream as the peer must get it, and which parts it has.
    expected: Vec<Unit>,
    received: Vec<bool>,
}

pub fn check(input: &[u8]) {
    [Text::Goaway, Text::Header].into_iter().for_each(|text| play(text, input));
}

fn play(text: Text, input: &[u8]) {
    let Some((&[a, b, c, d, at], segments)) = input.split_first_chunk() else { return };
    let (first, at) = (u32::from_be_bytes([a, b, c, d]), usize::from(at));
    let mut expected = Vec::from_iter((0..=u8::MAX).map(Unit::Byte).chain([Unit::Fin]));
    expected.splice(at..at, text.bytes().iter().copied().map(Unit::Byte));
    let (shift, received) =
        (Shift::new(text, first.wrapping_add(at as u32)), vec![false; expected.len()]);
    let mut link = Link { shift, first, at, expected, received };

    for &[start, length, losses] in segments.as_chunks().0 {
        let (start, is_lost) = (usize::from(start), |bit: u8| losses >> bit & 1 != 0);
        link.send(start, LENGTH.min(start + usize::from(length)), is_lost(0), is_lost(1));
        if !is_lost(2) {
            link.acknowledged();
        }
        // An acknowledgement that nobody sent does no lasting harm.
        if is_lost(3) {
            link.shift.acknowledge(first.wrapping_add(losses.into()));
        }
    }
    // One that spans the place is trimmed, so it takes two.
    for _ in 0..2 {
        let start = link.acknowledged();
        if start <= LENGTH {
            link.send(start, LENGTH, false, false);
        }
    }
    assert_eq!(link.acknowledged(), LENGTH + 1);
    assert!(link.received.iter().all(|&has| has));
}

impl Link {
    /// A segment that ends with the last byte has the FIN too.
    fn send(&mut self, start: usize, end: usize, is_lost: bool, is_lead_lost: bool) {
        let (seq, is_fin) = (self.first.wrapping_add(start as u32), end == LENGTH);
        let mut units = Vec::from_iter(
            (start..end).map(|offset| Unit::Byte(offset as u8)).chain(is_fin.then_some(Unit::Fin)),
        );
        let segment = Outgoing { seq, length: (end - start) as u32, is_fin, is_reset: false };
        let on_the_wire = match self.shift.send(segment) {
            Change::Keep => seq,
            Change::Trim(length) => {
                units.truncate(length as usize);
                seq
            }
            Change::Renumber(new) => new,
            Change::Lead { seq: new, before } => {
                assert_eq!(self.shift.bytes_before(seq), Some(before));
                let text = self.shift.text();
                let own =
                    |index| Some(start + index as usize).filter(|&it| it < end).map(|it| it as u8);
                let unit = |index| Unit::Byte(text.wire_byte(index, before, own).unwrap());
                self.deliver(seq, &Vec::from_iter((0..text.length()).map(unit)), is_lead_lost);
                (0..before).for_each(|index| units[index as usize] = unit(text.length() + index));
                new
            }
        };
        self.deliver(on_the_wire, &units, is_lost);
    }

    fn deliver(&mut self, seq: u32, units: &[Unit], is_lost: bool) {
        let start = seq.wrapping_sub(self.first) as usize;
        assert_eq!(&self.expected[start..][..units.len()], units);
        self.received[start..][..units.len()].iter_mut().for_each(|has| *has |= !is_lost);
    }

    /// How much the socket takes to have arrived in a row. Each SACK block is checked on the way.
    fn acknowledged(&self) -> usize {
        let on_the_wire = |offset: usize| self.first.wrapping_add(offset as u32);
        let has = |offset: usize| {
            self.received
                [offset + if offset < self.at { 0 } else { self.shift.text().bytes().len() }]
        };
        let mut start = 0;
        for run in self.received.chunk_by(|one, next| one == next) {
            let [from, to] = [start, start + run.len()].map(|edge| {
                self.shift.unshift(on_the_wire(edge)).wrapping_sub(self.first) as usize
            });
            assert!(!run[0] || (from..to).all(has));
            start += run.len();
        }
        let in_a_row = self.received.iter().take_while(|&&has| has).count();
        let heard = self.shift.acknowledge(on_the_wire(in_a_row)).wrapping_sub(self.first) as usize;
        assert!((0..heard).all(has));
        heard
    }
}
