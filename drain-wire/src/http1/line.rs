//! One line of an HTTP/1 head, put together from the segments that carry it.
//!
//! It works on whole words, because it runs for each line of each request.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    payload::{Payload, Window},
    shared::{Shared, opaque},
};

/// The most bytes of a line that are copied at once.
pub const WINDOW: u32 = 64;

/// A line of up to [`WINDOW`] bytes, its line feed included, is kept whole. Of a longer one, this
/// many bytes of its start are kept.
const KEPT: u32 = 32;

const EACH_BYTE: u64 = u64::MAX / 0xff;

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Line {
    window: Window<{ WINDOW as usize / 8 }>,
    /// The bytes so far, before the line feed.
    taken: Shared<u32>,
    length: Shared<u32>,
}

impl Line {
    /// Takes bytes from `offset` on, as far as the line's end. Says how many, and whether that
    /// completed it.
    ///
    /// A copy takes a call into the kernel, so one serves for all the lines that it holds. `rest` is the
    /// index in the window of the byte at `offset`, or 0 if that has not been copied.
    #[inline(always)]
    pub fn take(
        &self,
        payload: &impl Payload,
        offset: u32,
        rest: &Shared<u8>,
    ) -> Option<(u32, bool)> {
        let taken = self.taken();
        let at = if taken < WINDOW { taken } else { KEPT };
        let available = (payload.length() - offset).min(WINDOW - at);
        let mut end = WINDOW;
        if rest.get() != 0 {
            self.discard(rest.get().into());
            end = self.find(*b"\n", 0);
        }
        if end >= available {
            if !payload.copy(offset, available, &self.window, at) {
                return None;
            }
            end = self.find(*b"\n", 0);
        }
        rest.set(if end + 1 < at + available { end as u8 + 1 } else { 0 });
        if end >= at + available {
            self.taken.set(taken.saturating_add(available));
            return Some((available, false));
        }
        let taken = taken.saturating_add(end - at);
        let has_return = taken > 0 && self.byte(end.wrapping_sub(1)) == b'\r';
        self.taken.set(taken);
        self.length.set(taken - u32::from(has_return));
        Some((end - at + 1, true))
    }

    /// Drops the window's first bytes, and fills it up with zeros.
    #[inline(always)]
    fn discard(&self, bytes: u32) {
        let (words, shift) = (bytes / 8, bytes % 8 * 8);
        let mut low = self.word(words);
        for (index, place) in (words + 1..).zip(&self.window) {
            // The compiler would work out all eight addresses first, and keep them on the small stack.
            let index = opaque(index);
            let high = self.word(index) & u64::from(index / 8).wrapping_sub(1);
            place.set(low >> shift | high << 1 << (63 - shift));
            low = high;
        }
    }

    /// Makes room for the next line. Until that is taken, this one can still be looked at.
    #[inline(always)]
    pub fn clear(&self) {
        self.taken.set(0);
    }

    #[inline(always)]
    pub fn taken(&self) -> u32 {
        self.taken.get()
    }

    /// Once it is complete, its length without the line ending.
    #[inline(always)]
    pub fn length(&self) -> u32 {
        self.length.get()
    }

    #[inline(always)]
    pub fn byte(&self, index: u32) -> u8 {
        (self.word(index / 8) >> (index % 8 * 8)) as u8
    }

    #[inline(always)]
    pub fn starts_with<const N: usize>(&self, text: &[u8; N]) -> bool {
        self.matches(text, false)
    }

    /// `text` is in lower case, and the line may be in any.
    #[inline(always)]
    pub fn starts_like<const N: usize>(&self, text: &[u8; N]) -> bool {
        self.matches(text, true)
    }

    #[inline(always)]
    pub fn is_like<const N: usize>(&self, text: &[u8; N]) -> bool {
        self.length() == N as u32 && self.starts_like(text)
    }

    /// For the first line of a GET: the index after its path, if all of that was kept.
    #[inline(always)]
    pub fn end_of_path(&self) -> Option<u32> {
        let (end, length) = (self.find(*b" ?", 4), self.length());
        (end < if length <= WINDOW - 2 { length } else { KEPT }).then_some(end)
    }

    /// Whether `text` ends just before the index `end`.
    #[inline(always)]
    pub fn has_before(&self, end: u32, text: &[u8; 8]) -> bool {
        let start = end.wrapping_sub(8);
        let shift = start % 8 * 8;
        let found = self.word(start / 8) >> shift | self.word(start / 8 + 1) << 1 << (63 - shift);
        end >= 8 && found == u64::from_le_bytes(*text)
    }

    /// The decimal number that fills the line from `from` on.
    #[inline(always)]
    pub fn decimal(&self, from: u32) -> Option<u64> {
        let from = from + u32::from(self.byte(from) == b' ');
        let (number, end) = self.number(from, 10);
        (end > from && end == self.length()).then_some(number)
    }

    /// The size that begins a chunk. Servers differ on whether a bare line feed ends such a line.
    #[inline(always)]
    pub fn chunk_size(&self) -> Option<u64> {
        let (size, end) = self.number(0, 16);
        let has_return = self.taken() != self.length();
        (has_return && end > 0 && (end == self.length() || self.byte(end) == b';')).then_some(size)
    }

    /// Also gives the index after its last digit. It reads 15 at most, so that nothing overflows.
    #[inline(always)]
    fn number(&self, from: u32, radix: u8) -> (u64, u32) {
        // A bit for each digit, counted from `0`. The verifier would follow a branch between numerals
        // and letters both ways for each of the 15.
        let digits: u64 = if radix == 16 { 0x007e_0000_007e_03ff } else { 0x3ff };
        let (mut number, mut end) = (0, from);
        for _ in 0..15 {
            let byte = self.byte(end);
            let place = byte.wrapping_sub(b'0');
            if place >= 64 || digits >> place & 1 == 0 {
                break;
            }
            let digit = (byte & 0xf) + 9 * (byte >> 6);
            (number, end) = (number * u64::from(radix) + u64::from(digit), end + 1);
        }
        (number, end)
    }

    /// What follows the line in the window cannot match, because no `text` has a line feed.
    #[inline(always)]
    fn matches<const N: usize>(&self, text: &[u8; N], in_any_case: bool) -> bool {
        const { assert!(N <= KEPT as usize) };
        let mut difference = 0;
        for (index, part) in text.chunks(8).enumerate() {
            let (mut wanted, mut mask) = (0, 0);
            for (place, byte) in part.iter().enumerate() {
                let bits: u64 = if in_any_case && byte.is_ascii_lowercase() { 0xdf } else { 0xff };
                wanted |= u64::from(*byte) << (8 * place);
                mask |= bits << (8 * place);
            }
            difference |= (self.word(index as u32) ^ wanted) & mask;
        }
        difference == 0
    }

    /// The index of the first of these bytes in the window, or `WINDOW` if it has none. The first
    /// `skipped` do not count, and are fewer than 8.
    #[inline(always)]
    fn find<const N: usize>(&self, bytes: [u8; N], skipped: u32) -> u32 {
        for index in 0..WINDOW / 8 {
            let hidden = if index == 0 { (1 << (8 * skipped)) - 1 } else { 0 };
            let (word, mut flags) = (self.word(index) | hidden, 0);
            for byte in bytes {
                let zeroed = word ^ (EACH_BYTE * u64::from(byte));
                flags |= zeroed.wrapping_sub(EACH_BYTE) & !zeroed & (EACH_BYTE << 7);
            }
            if flags != 0 {
                // eBPF cannot count trailing zeros. The lowest flag shifts its own place to the top.
                let lowest = (flags & flags.wrapping_neg()) >> 7;
                return 8 * index + (lowest.wrapping_mul(0x0001_0203_0405_0607) >> 56) as u32;
            }
        }
        WINDOW
    }

    #[inline(always)]
    pub fn word(&self, index: u32) -> u64 {
        self.window[index as usize % self.window.len()].get()
    }
}
