//! Just enough of HTTP/2 to see each byte that a client gets. Nothing here reads a header block.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

use crate::{
    gate::Hook,
    http,
    lab::{Family, Pod},
    shell::{PATIENCE, eventually},
    traffic::Download,
};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// With no error, for all streams up to `last`.
pub fn goaway_after(last: u32) -> Vec<u8> {
    frame(7, 0, 0, &[last.to_be_bytes(), [0; 4]].concat())
}

/// The one that the gate inserts.
pub fn goaway() -> Vec<u8> {
    goaway_after(u32::MAX >> 1)
}

/// The one with which Node answers that.
pub fn answer() -> Vec<u8> {
    goaway_after(0)
}

/// What the server gets in its place.
pub fn hidden_answer() -> Vec<u8> {
    frame(0xf7, 0, 0, &[0; 8])
}

/// With its header.
pub fn read_frame(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 9];
    from.read_exact(&mut frame)?;
    frame.resize(9 + u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize, 0);
    from.read_exact(&mut frame[9..]).map(|()| frame)
}

/// Both ends of a connection whose handshake is done.
pub struct Connection {
    pub server: TcpStream,
    pub client: Download,
}

impl Connection {
    pub fn open(pod: &Pod, family: Family) -> Self {
        Self::begin(pod.connect(family))
    }

    /// On one that has carried nothing yet.
    pub fn begin((server, client): (TcpStream, Download)) -> Self {
        for stream in [&server, &client.stream] {
            stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE))).unwrap();
        }
        let (mut connection, settings) = (Self { server, client }, frame(SETTINGS, 0, 0, &[]));
        connection.say(&[PREFACE, &settings].concat());
        assert!(!connection.is_told_before(&settings));
        connection
    }

    /// One that has had its GOAWAY, from a gate that has ended since.
    pub fn shifted(pod: &Pod, family: Family) -> Self {
        let (mut connection, hook) = (Self::open(pod, family), Hook::start(pod));
        connection.await_goaway();
        hook.release();
        connection
    }

    /// One of HTTP/1 that has had a header inserted, from a gate that has ended since.
    pub fn with_header(pod: &Pod, family: Family) -> Self {
        let ((server, client), hook) = (pod.connect(family), Hook::start(pod));
        let mut connection = Self { server, client };
        eventually("the header", || connection.is_bare_response_told());
        // The shift is complete once the client has acknowledged it.
        assert!(!connection.is_bare_response_told());
        hook.release();
        connection
    }

    /// Has an HTTP/1 request answered with no line that could be overwritten.
    pub fn is_bare_response_told(&mut self) -> bool {
        const BARE: &str = "HTTP/1.1 204 No Content\r\n\r\n";

        self.say(b"GET / HTTP/1.1\r\n\r\n");
        self.server.write_all(BARE.as_bytes()).unwrap();
        let head = http::read_head(&mut self.client.stream).unwrap();
        assert!(
            [BARE, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"].contains(&&*head),
            "{head}"
        );
        head != BARE
    }

    /// From the client to the server.
    pub fn say(&mut self, bytes: &[u8]) {
        let mut received = vec![0; bytes.len()];
        self.client
            .stream
            .write_all(bytes)
            .and_then(|()| self.server.read_exact(&mut received))
            .unwrap();
        assert_eq!(received, bytes);
    }

    pub fn ask(&mut self, stream: u32) {
        self.say(&frame(HEADERS, END_HEADERS | END_STREAM, stream, b"request"));
    }

    /// Begins the response, and with `END_STREAM` ends it too.
    pub fn answer(&mut self, stream: u32, flags: u8) {
        self.write(&frame(HEADERS, END_HEADERS | flags, stream, b"response"));
    }

    /// From the server to the client.
    pub fn write(&mut self, frame: &[u8]) {
        self.is_told_before(frame);
    }

    /// Has the server send a frame, and says whether the client got a GOAWAY in front of it.
    #[track_caller]
    fn is_told_before(&mut self, frame: &[u8]) -> bool {
        self.server.write_all(frame).unwrap();
        let mut received = read_frame(&mut self.client.stream).unwrap();
        let is_told = received != frame;
        if is_told {
            assert_eq!(received, goaway());
            received = read_frame(&mut self.client.stream).unwrap();
        }
        assert_eq!(received, frame);
        is_told
    }

    #[track_caller]
    pub fn is_told(&mut self) -> bool {
        self.is_told_before(&frame(PING, 0, 0, b"any news"))
    }

    /// The server sends nothing meanwhile.
    #[track_caller]
    pub fn await_goaway(&mut self) {
        assert_eq!(read_frame(&mut self.client.stream).unwrap(), goaway());
    }
}
