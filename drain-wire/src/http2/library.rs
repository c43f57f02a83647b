//! Knows the libraries that a GOAWAY can harm by their first SETTINGS.

const HEADER_TABLE_SIZE: u16 = 1;
const ENABLE_PUSH: u16 = 2;
const INITIAL_WINDOW_SIZE: u16 = 4;
const MAX_FRAME_SIZE: u16 = 5;

/// What one end of a connection is built on. Not an enum, because its byte comes from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library(pub u8);

impl Library {
    /// Node's `http2` and grpc-js answer a GOAWAY with one of their own, at which some servers drop
    /// their running calls. They send at most two settings, and so do some others.
    pub const MAYBE_NODE: Self = Self(0);
    /// It drops its running calls at any GOAWAY, as undici does before 8.2.
    pub const DROPS_CALLS: Self = Self(1);
    /// Python's `h2`. As a client it fails a call at any GOAWAY, even one that came while it was idle.
    /// As a server it can fail them at the client's, hidden or not.
    pub const PYTHON_H2: Self = Self(2);
    /// Both of Go's servers, which finish their calls whatever the client answers.
    pub const GO_SERVER: Self = Self(3);
    pub const OTHER: Self = Self(4);

    /// From the number of settings, the first four identifiers and the second value. Whatever lies
    /// past that number may be anything.
    #[inline(always)]
    pub fn of(count: u32, identifiers: [u16; 4], second_value: u32) -> Self {
        /// .NET sends the same two settings as undici does from 7.19 on, but with the protocol's default.
        const WINDOW_OF_DOT_NET: u32 = 65_535;

        match (count, identifiers, second_value) {
            (2, [ENABLE_PUSH, INITIAL_WINDOW_SIZE, ..], WINDOW_OF_DOT_NET) => Self::MAYBE_NODE,
            (1, [ENABLE_PUSH, ..], _) | (2, [ENABLE_PUSH, INITIAL_WINDOW_SIZE, ..], _) => {
                Self::DROPS_CALLS
            }
            (4.., [HEADER_TABLE_SIZE, ENABLE_PUSH, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE], _) => {
                Self::PYTHON_H2
            }
            (1.., [MAX_FRAME_SIZE, ..], _) => Self::GO_SERVER,
            (..3, ..) => Self::MAYBE_NODE,
            _ => Self::OTHER,
        }
    }
}
