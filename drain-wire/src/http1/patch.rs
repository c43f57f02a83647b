//! How a response is made to say `Connection: close`.

use zerocopy::{FromBytes, IntoBytes};

use crate::shared::{Shared, opaque};

const NAME: [u8; 11] = *b"Connection:";
const VALUE: [u8; 5] = *b"close";

/// Where one response can be made to say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chance {
    Overwrite(Patch),
    /// It has no line to overwrite. Its status line ends after this many bytes of the segment.
    Insert {
        before: u32,
    },
}

/// A header line without its line ending, by sequence number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Patch {
    pub seq: u32,
    /// 0 for no line.
    pub length: u32,
}

impl Patch {
    pub(super) const NONE: Self = Self { seq: 0, length: 0 };
    /// No line is so short, so this length marks the end of a status line.
    pub(super) const PLACE: u32 = 1;
    pub const LONGEST: u32 = 48;

    #[inline(always)]
    pub(super) fn fits(length: u32) -> bool {
        ((NAME.len() + VALUE.len()) as u32..=Self::LONGEST).contains(&length)
    }

    /// The byte at `index` of a `Connection: close` that is as long as this line.
    #[inline(always)]
    pub fn closing_byte(self, index: u32) -> u8 {
        let in_value = index.wrapping_add(VALUE.len() as u32).wrapping_sub(self.length);
        // The verifier must see that what is checked is what is used.
        let (in_name, in_value) = (opaque(index as usize), opaque(in_value as usize));
        *NAME.get(in_name).or(VALUE.get(in_value)).unwrap_or(&b' ')
    }

    /// Has `write` put each of the line's bytes that a segment carries at its offset there. It
    /// stops at the first that fails.
    #[inline(always)]
    pub fn apply(
        self,
        seq: u32,
        length: u32,
        mut write: impl FnMut(u32, u8) -> Option<()>,
    ) -> Option<()> {
        // From the end, so that the kernel copies the payload once.
        for from_end in (1..Self::LONGEST + 1).take_while(|&count| count <= self.length) {
            let index = self.length - from_end;
            let offset = self.seq.wrapping_add(index).wrapping_sub(seq);
            if offset < length {
                write(offset, self.closing_byte(index))?;
            }
        }
        Some(())
    }
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub(super) struct SharedPatch {
    seq: Shared<u32>,
    length: Shared<u32>,
}

impl SharedPatch {
    #[inline(always)]
    pub fn get(&self) -> Patch {
        Patch { seq: self.seq.get(), length: self.length.get() }
    }

    #[inline(always)]
    pub fn set(&self, patch: Patch) {
        self.seq.set(patch.seq);
        self.length.set(patch.length);
    }
}
