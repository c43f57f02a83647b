//! The header of the PROXY protocol, by which a balancer names the client before it passes any byte on.
//!
//! Its sender must write it at once, so it begins and is known by a connection's first segment.

const TEXT_START: [u8; 6] = *b"PROXY ";
const LONGEST_TEXT: u32 = 107;

const BINARY_START: [u8; 12] = *b"\r\n\r\n\0\r\nQUIT\n";

/// A segment's first bytes, with zeros after the end of a shorter one.
pub type Start = [u8; 16];

/// The header's length, or 0 if there is none. `byte` reads the first segment, which begins with `start`.
#[inline(always)]
pub fn header_length(start: Start, byte: impl Fn(u32) -> Option<u8>) -> u32 {
    let [.., version, _, high, low] = start;
    if starts_with(start, BINARY_START) && version >> 4 == 2 {
        return size_of::<Start>() as u32 + u32::from(u16::from_be_bytes([high, low]));
    }
    if starts_with(start, TEXT_START) {
        for index in TEXT_START.len() as u32..LONGEST_TEXT {
            match byte(index) {
                Some(b'\n') => return index + 1,
                Some(_) => {}
                None => break,
            }
        }
    }
    0
}

/// eBPF has no `memcmp`.
#[inline(always)]
fn starts_with<const N: usize>(start: Start, text: [u8; N]) -> bool {
    (0..N).fold(0, |difference, index| difference | (start[index] ^ text[index])) == 0
}

/// The same, for a segment in memory.
pub fn header_length_in(segment: &[u8]) -> u32 {
    let byte = |index| segment.get(index as usize).copied();
    header_length(core::array::from_fn(|index| byte(index as u32).unwrap_or(0)), byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_of_either_version_is_measured_and_nothing_else_is_one() {
        let longest = *b"PROXY UNKNOWN ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff 65535 65535\r\n";
        let too_long = *b"PROXY UNKNOWN ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff 65535 655350\r\n";
        for (segment, expected) in [
            (&b"PROXY TCP4 192.0.2.1 10.0.0.2 1 80\r\nGET / HTTP/1.1\r\n"[..], 36),
            (b"PROXY UNKNOWN\r\n", 15),
            (&longest, 107),
            (&too_long, 0),
            (b"PROXY TCP4 192.0.2.1", 0),
            (b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0", 16),
            (b"\r\n\r\n\0\r\nQUIT\n\x21\x11\x01\x0c", 284),
            (b"\r\n\r\n\0\r\nQUIT\n\x31\x11\0\x0c", 0),
            (b"\r\n\r\nGET / HTTP/1.1\r\n", 0),
            (b"PROPFIND / HTTP/1.1\r\n", 0),
        ] {
            assert_eq!(header_length_in(segment), expected, "{}", segment.escape_ascii());
        }
    }
}
