//! One line of an HTTP/1 head, put together from the segments that carry it.
//!
//! It works on whole words, because it runs for each line of each request.

/// A line of up to this many bytes, its line feed included, is kept whole.
pub const WINDOW: u32 = 64;

/// Of a longer one, this many bytes of its start are kept.
const KEPT: u32 = 32;

const EACH_BYTE: u64 = u64::MAX / 0xff;

/// The payload of one TCP segment.
pub trait Payload {
    /// The sequence number of its first byte.
    fn seq(&self) -> u32;

    fn length(&self) -> u32;

    /// Copies `length` bytes from `offset` to `window[at..]`. They fit, and there is at least one.
    fn copy(&self, offset: u32, length: u32, window: &mut [u8; WINDOW as usize], at: u32) -> bool;
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug)]
pub struct Line {
    window: [u8; WINDOW as usize],
    /// The bytes so far, before the line feed.
    pub taken: u32,
    /// Once it is complete, its length without the line ending.
    pub length: u32,
}

impl Line {
    pub const EMPTY: Self = Self { window: [0; WINDOW as usize], taken: 0, length: 0 };

    /// Takes bytes from `offset` on, as far as the line's end. Says how many, and whether that
    /// completed it.
    #[inline(always)]
    pub fn take(&mut self, payload: &impl Payload, offset: u32) -> Option<(u32, bool)> {
        let at = if self.taken < WINDOW { self.taken } else { KEPT };
        let available = (payload.length() - offset).min(WINDOW - at);
        if !payload.copy(offset, available, &mut self.window, at) {
            return None;
        }
        let end = self.first_line_feed();
        if end >= at + available {
            self.taken = self.taken.saturating_add(available);
            return Some((available, false));
        }
        self.taken = self.taken.saturating_add(end - at);
        let has_return = self.taken > 0 && self.byte(end.wrapping_sub(1)) == b'\r';
        self.length = self.taken - u32::from(has_return);
        Some((end - at + 1, true))
    }

    #[inline(always)]
    pub fn byte(&self, index: u32) -> u8 {
        self.window[(index % WINDOW) as usize]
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
        self.length == N as u32 && self.starts_like(text)
    }

    /// The decimal number that fills the line from `from` on.
    #[inline(always)]
    pub fn decimal(&self, from: u32) -> Option<u64> {
        let from = from + u32::from(self.byte(from) == b' ');
        let (number, end) = self.number(from, 10);
        (end > from && end == self.length).then_some(number)
    }

    /// The size that begins a chunk.
    #[inline(always)]
    pub fn chunk_size(&self) -> Option<u64> {
        let (size, end) = self.number(0, 16);
        (end > 0 && (end == self.length || self.byte(end) == b';')).then_some(size)
    }

    /// Also gives the index after its last digit. It reads 15 at most, so that nothing overflows.
    #[inline(always)]
    fn number(&self, from: u32, radix: u8) -> (u64, u32) {
        let (mut number, mut end) = (0, from);
        for _ in 0..15 {
            let digit = match self.byte(end) {
                byte @ b'0'..=b'9' => byte - b'0',
                byte if radix == 16 && matches!(byte | 0x20, b'a'..=b'f') => (byte & 0xf) + 9,
                _ => break,
            };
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
            difference |= (self.word(index) ^ wanted) & mask;
        }
        difference == 0
    }

    /// `WINDOW` if there is none.
    #[inline(always)]
    fn first_line_feed(&self) -> u32 {
        for index in 0..WINDOW / 8 {
            let zeroed = self.word(index as usize) ^ (EACH_BYTE * u64::from(b'\n'));
            let flags = zeroed.wrapping_sub(EACH_BYTE) & !zeroed & (EACH_BYTE << 7);
            if flags != 0 {
                // eBPF cannot count trailing zeros. The lowest flag shifts its own place to the top.
                let lowest = (flags & flags.wrapping_neg()) >> 7;
                return 8 * index + (lowest.wrapping_mul(0x0001_0203_0405_0607) >> 56) as u32;
            }
        }
        WINDOW
    }

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.window.as_chunks().0[index % 8])
    }
}
