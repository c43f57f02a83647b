//! The HTTP/2 frames that the worlds use.

use crate::world::Library;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;

pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// As the real library sends them.
pub fn settings(library: Library) -> Vec<u8> {
    let settings: &[(u16, u32)] = match library {
        Library::Tolerant => &[(2, 0), (3, 0), (4, 4_194_303), (5, 4_194_303), (6, 8192)],
        Library::Node => &[],
        Library::Tomcat => &[(3, 100)],
        Library::PythonH2 => &[(1, 4096), (2, 0), (4, 65_535), (5, 16_384), (8, 0), (3, 100)],
        Library::Undici => &[(2, 0), (4, 262_144)],
        Library::TunedUndici => &[(2, 0), (4, 65_535)],
    };
    let bytes = |(id, value): &(u16, u32)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat();
    frame(SETTINGS, 0, 0, &Vec::from_iter(settings.iter().flat_map(bytes)))
}
