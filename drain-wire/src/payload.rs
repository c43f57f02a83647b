//! The payload of one TCP segment, which a program can read only by copying parts of it.

use crate::shared::Shared;

/// Where bytes are copied to, as words in little-endian order.
pub type Window<const WORDS: usize> = [Shared<u64>; WORDS];

pub trait Payload {
    /// The sequence number of its first byte.
    fn seq(&self) -> u32;

    fn length(&self) -> u32;

    /// Copies `length` bytes from `offset` to the window, from its byte `at` on. They fit, and
    /// there is at least one.
    fn copy<const WORDS: usize>(
        &self,
        offset: u32,
        length: u32,
        window: &Window<WORDS>,
        at: u32,
    ) -> bool;
}

/// A payload in memory.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub seq: u32,
    pub bytes: &'a [u8],
}

impl Payload for Slice<'_> {
    fn seq(&self) -> u32 {
        self.seq
    }

    fn length(&self) -> u32 {
        self.bytes.len() as u32
    }

    fn copy<const WORDS: usize>(
        &self,
        offset: u32,
        length: u32,
        window: &Window<WORDS>,
        at: u32,
    ) -> bool {
        let [offset, length, at] = [offset, length, at].map(|number| number as usize);
        let mut words = window.each_ref().map(|word| word.get().to_le_bytes());
        words.as_flattened_mut()[at..][..length].copy_from_slice(&self.bytes[offset..][..length]);
        window.iter().zip(words).for_each(|(word, bytes)| word.set(u64::from_le_bytes(bytes)));
        length > 0
    }
}
