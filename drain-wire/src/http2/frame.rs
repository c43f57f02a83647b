//! The header of one frame, by RFC 9113.

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const STREAM_BITS: u32 = u32::MAX >> 1;

/// Not an enum, because frames of unknown kinds are allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(u8);

impl Kind {
    pub const DATA: Self = Self(0);
    pub const HEADERS: Self = Self(1);
    pub const RST_STREAM: Self = Self(3);
    pub const SETTINGS: Self = Self(4);
    pub const PUSH_PROMISE: Self = Self(5);
    pub const GOAWAY: Self = Self(7);
    pub const CONTINUATION: Self = Self(9);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Of its payload.
    pub length: u32,
    pub kind: Kind,
    flags: u8,
    /// For a GOAWAY, the last stream that its sender will serve.
    pub stream: u32,
}

impl Frame {
    pub const HEADER: u32 = 9;
    /// Where in it the frame's type is.
    pub const KIND_AT: u32 = 3;
    /// A GOAWAY's last stream and error code.
    pub const GOAWAY_READ: u32 = 8;
    /// Up to the identifier of the fourth setting.
    pub const SETTINGS_READ: u32 = 20;

    /// From its first sixteen bytes, as words in little-endian order.
    #[inline(always)]
    pub fn parse(first: u64, second: u64) -> Self {
        let (first, second) = (first.swap_bytes(), second.swap_bytes());
        let kind = Kind((first >> 32) as u8);
        let stream = if kind == Kind::GOAWAY { second >> 24 } else { first << 8 | second >> 56 };
        Self {
            length: (first >> 40) as u32,
            kind,
            flags: (first >> 24) as u8,
            stream: stream as u32 & STREAM_BITS,
        }
    }

    /// How much of its payload is read with its header. Only a first SETTINGS matters.
    #[inline(always)]
    pub fn payload_read(self, is_first: bool) -> u32 {
        match self.kind {
            Kind::GOAWAY => Self::GOAWAY_READ,
            Kind::SETTINGS if is_first => self.length.min(Self::SETTINGS_READ),
            _ => 0,
        }
    }

    /// Whether it can be the first that an end sends.
    #[inline(always)]
    pub fn is_first_settings(self) -> bool {
        self.kind == Kind::SETTINGS
            && self.flags == 0
            && self.stream == 0
            && self.length.is_multiple_of(6)
    }

    /// Whether nothing but a CONTINUATION may follow.
    #[inline(always)]
    pub fn is_continued(self) -> bool {
        matches!(self.kind, Kind::HEADERS | Kind::PUSH_PROMISE | Kind::CONTINUATION)
            && self.flags & END_HEADERS == 0
    }

    /// Whether its sender has no more to say on the stream.
    #[inline(always)]
    pub fn ends_stream(self) -> bool {
        self.kind == Kind::RST_STREAM
            || (matches!(self.kind, Kind::DATA | Kind::HEADERS) && self.flags & END_STREAM != 0)
    }
}
