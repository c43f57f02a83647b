//! One client, and the server's side of its exchanges.

use crate::{
    frames::{
        ACK, DATA, END_HEADERS, END_STREAM, HEADERS, PING, PREFACE, RST_STREAM, frame, settings,
    },
    kernel::{Cookie, Kernel},
    world::{Client, Ms, Protocol, Reuse, SECOND, Shape, World},
};

/// A client has this many ports, and each is busy for this long. That allows 100 connections a second.
const PORTS: usize = 1000;
const TIME_WAIT: Ms = 10 * SECOND;

const BETWEEN_LOOK_UPS: Ms = 30 * SECOND;

const PIECE: [u8; 100] = [b'x'; 100];
const CHUNK: &[u8] = b"5\r\nhello\r\n";
const TLS_RECORD: &[u8] = b"\x17\x03\x03\x00\x08\xc4\x0a\x91\x7f\x00\xe2\x5b\x10";

/// What became of one request that came to this pod. All others were served by another.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    /// Its place in the client's schedule.
    pub number: usize,
    pub began: Ms,
    /// When its connection was made, and when that carried its first byte.
    pub connected: Ms,
    pub first_used: Ms,
    /// When it was answered or failed.
    pub ended: Ms,
    pub failure: Option<Failure>,
    /// When it had made a connection for this request, which the server then closed unused.
    pub lost_connection: Option<Ms>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Refused,
    Cut,
    /// Its connection was closed between the challenge and the answer to that.
    NotAuthenticated,
    OutOfPorts,
    /// Its own end dropped it at a GOAWAY, or the server's did at the answer to that.
    Dropped,
    /// The Service's name did not resolve.
    NoAddress,
    /// It was refused here, because it had used up its look-up while DNS was stale.
    StaleAddress,
    /// A part of its session went to another pod.
    WrongPod,
}

#[derive(Clone, Copy)]
struct Connection {
    cookie: Cookie,
    made: Ms,
    first_used: Option<Ms>,
    must_close: bool,
}

pub struct Caller<'a> {
    world: &'a World,
    client: &'a Client,
    /// When it last asked DNS, if it does so rarely.
    looked_up: Option<Ms>,
    stream: u32,
    /// The request that is running or comes next.
    number: usize,
    connection: Option<Connection>,
    /// The pieces that are done, while a request runs.
    pieces: Option<Ms>,
    lost_connection: Option<Ms>,
    pub exchanges: Vec<Exchange>,
    /// When it connected to this pod, or tried to.
    pub dials: Vec<Ms>,
    pub was_told_to_close: bool,
}

impl<'a> Caller<'a> {
    pub fn new(world: &'a World, client: &'a Client) -> Self {
        let (exchanges, dials) = Default::default();
        Self {
            world,
            client,
            looked_up: None,
            stream: 0,
            number: 0,
            connection: None,
            pieces: None,
            lost_connection: None,
            exchanges,
            dials,
            was_told_to_close: false,
        }
    }

    /// When it next does something, which may be overdue.
    pub fn next_step(&self) -> Option<Ms> {
        let at = *self.client.schedule.get(self.number)?;
        Some(match (self.pieces, self.connection) {
            (Some(pieces), _) => at + (pieces + 1) * self.client.work.gap,
            (None, Some(_)) => at,
            (None, None) => at - self.client.connects_early_by,
        })
    }

    pub fn step(&mut self, kernel: &mut Kernel<'_>, is_listening: bool) {
        if self.notice_drop(kernel) {
            return;
        }
        self.heed_goaway(kernel, is_listening);
        match (self.pieces, self.connection) {
            (None, None) => self.connect(kernel, is_listening),
            (None, Some(_)) => self.ask(kernel),
            (Some(pieces), _) => self.go_on(kernel, pieces + 1, is_listening),
        }
    }

    /// At SIGTERM a server closes its idle connections, and at its exit the others.
    pub fn hang_up(&mut self, kernel: &mut Kernel<'_>, spares_requests: bool) {
        self.notice_drop(kernel);
        if self.pieces.is_some() && spares_requests {
            return;
        }
        kernel.close_by_server(self.cookie(), !spares_requests);
        if self.pieces.is_some() {
            self.finish(kernel.now, Some(Failure::Cut));
        } else if let Some(Connection { made, first_used: None, .. }) = self.connection {
            self.lost_connection = Some(made);
        }
        self.disconnect(kernel.now);
    }

    /// It leaves once it has no call running.
    pub fn heed_goaway(&mut self, kernel: &mut Kernel<'_>, is_listening: bool) {
        self.notice_drop(kernel);
        let reuse = self.client.reuse;
        if self.pieces.is_some()
            || reuse == Reuse::IgnoresClose
            || !kernel.has_goaway(self.cookie())
        {
            return;
        }
        kernel.close_by_client(self.cookie());
        self.disconnect(kernel.now);
        if reuse == Reuse::Reconnects && is_listening && kernel.now < self.hears_at() {
            self.connect(kernel, true);
        }
    }

    /// Says whether a running call has been lost with its connection.
    fn notice_drop(&mut self, kernel: &Kernel<'_>) -> bool {
        let Some(&at) = kernel.dropped.get(&self.cookie()) else { return false };
        let was_running = self.pieces.is_some();
        if was_running {
            self.finish(at, Some(Failure::Dropped));
        }
        self.disconnect(at);
        was_running
    }

    fn disconnect(&mut self, now: Ms) {
        let may_look_up = self.looked_up.is_none_or(|at| now >= at + BETWEEN_LOOK_UPS);
        if self.connection.take().is_some() && self.client.resolves_rarely && may_look_up {
            self.looked_up = Some(now);
        }
    }

    fn hears_at(&self) -> Ms {
        let usual = self.client.hears_at;
        self.looked_up.filter(|&at| at < usual).map_or(usual, |at| at + BETWEEN_LOOK_UPS)
    }

    fn connect(&mut self, kernel: &mut Kernel<'_>, is_listening: bool) {
        if let Some((cookie, made)) = is_listening.then(|| kernel.join(self.client)).flatten() {
            return self.connection =
                Some(Connection { cookie, made, first_used: Some(made), must_close: false });
        }
        if kernel.now >= self.hears_at() {
            if self.world.has_no_address(self.client, kernel.now) {
                return self.finish(kernel.now, Some(Failure::NoAddress));
            }
            if self.client.has_session {
                return self.finish(kernel.now, Some(Failure::WrongPod));
            }
            return self.number = self.client.schedule.len();
        }
        self.dials.push(kernel.now);
        let cookie = if self.client.protocol == Protocol::Udp {
            kernel.datagram(self.client);
            0
        } else if self.dials.iter().nth_back(PORTS).is_some_and(|&at| kernel.now < at + TIME_WAIT) {
            return self.finish(kernel.now, Some(Failure::OutOfPorts));
        } else {
            kernel.connect(self.client, !is_listening)
        };
        if !is_listening {
            let is_stale = kernel.now >= self.client.hears_at;
            let failure = if is_stale { Failure::StaleAddress } else { Failure::Refused };
            return self.finish(kernel.now, Some(failure));
        }
        let first_used = self.is_http2().then_some(kernel.now);
        self.connection =
            Some(Connection { cookie, made: kernel.now, first_used, must_close: false });
        if self.is_http2() {
            self.say(kernel, &[PREFACE, &settings(self.client.library)].concat());
            self.write(kernel, &settings(self.world.server.library));
        }
    }

    fn ask(&mut self, kernel: &mut Kernel<'_>) {
        let Client { work, head, reuse, .. } = *self.client;
        self.pieces = Some(0);
        self.connection.as_mut().unwrap().first_used.get_or_insert(kernel.now);
        let length = work.pieces as usize * PIECE.len();
        if self.is_http2() {
            self.stream = kernel.next_stream(self.cookie());
            self.say(kernel, &frame(HEADERS, END_HEADERS, self.stream, head.as_bytes()));
        } else if work.shape == Shape::Upload {
            self.say(kernel, format!("{head}Content-Length: {length}\r\n\r\n").as_bytes());
        } else {
            self.say(kernel, [head, "\r\n"].concat().as_bytes());
        }
        if reuse == Reuse::HalfCloses {
            kernel.shut_down_peer(self.cookie());
        }
        match work.shape {
            Shape::Paced { is_announced: true } | Shape::Backlog { is_announced: true } => {
                self.answer(kernel, 200, &format!("Content-Length: {length}"));
            }
            Shape::Paced { .. } | Shape::Backlog { .. } => {
                self.answer(kernel, 200, "Transfer-Encoding: chunked");
            }
            Shape::Think | Shape::Challenge(_) | Shape::Upload => {}
        }
        if matches!(work.shape, Shape::Backlog { .. }) {
            kernel.queue(self.cookie(), work.pieces as usize * self.piece().len());
        }
    }

    fn go_on(&mut self, kernel: &mut Kernel<'_>, pieces: Ms, is_listening: bool) {
        let Client { work, head, reuse, .. } = *self.client;
        self.pieces = Some(pieces);
        let is_last = pieces == work.pieces;
        match work.shape {
            Shape::Challenge(status) if !is_last => {
                self.answer(kernel, status, "Content-Length: 0");
                if self.connection.unwrap().must_close {
                    kernel.close_by_client(self.cookie());
                    self.finish(kernel.now, Some(Failure::NotAuthenticated));
                    return self.connection = None;
                }
                self.say(kernel, [head, "Authorization: NTLM TlRM\r\n\r\n"].concat().as_bytes());
            }
            Shape::Upload => self.say(kernel, &self.piece()),
            Shape::Paced { .. } | Shape::Backlog { .. } => self.write(kernel, &self.piece()),
            Shape::Think | Shape::Challenge(_) => {}
        }
        if !is_last {
            return;
        }
        match work.shape {
            _ if self.client.gives_up => {
                self.say(kernel, &frame(RST_STREAM, 0, self.stream, &[0; 4]))
            }
            _ if self.is_http2() => {
                self.say(kernel, &frame(PING, 0, 0, &[0; 8]));
                self.write(kernel, &frame(HEADERS, END_HEADERS | END_STREAM, self.stream, b"ok"));
                self.write(kernel, &frame(PING, ACK, 0, &[0; 8]));
            }
            Shape::Paced { is_announced } | Shape::Backlog { is_announced } if is_announced => {}
            Shape::Paced { .. } | Shape::Backlog { .. } => self.write(kernel, b"0\r\n\r\n"),
            _ => self.answer(kernel, 200, "Content-Length: 0"),
        }
        self.finish(kernel.now, None);
        let is_kept = match reuse {
            Reuse::Never | Reuse::HalfCloses => false,
            Reuse::UntilTold | Reuse::Reconnects => !self.connection.unwrap().must_close,
            Reuse::IgnoresClose => true,
        };
        if !is_kept || !is_listening {
            kernel.close_by_client(self.cookie());
            self.disconnect(kernel.now);
        }
        self.heed_goaway(kernel, is_listening);
    }

    fn finish(&mut self, ended: Ms, failure: Option<Failure>) {
        let (number, connection) = (self.number, self.connection);
        let began = if connection.is_some() { self.client.schedule[number] } else { ended };
        let connected = connection.map_or(began, |connection| connection.made);
        let first_used = connection.and_then(|connection| connection.first_used).unwrap_or(began);
        let lost_connection = self.lost_connection.take();
        self.exchanges.push(Exchange {
            number,
            began,
            connected,
            first_used,
            ended,
            failure,
            lost_connection,
        });
        (self.number, self.pieces) = (number + 1, None);
    }

    fn piece(&self) -> Vec<u8> {
        match self.client.work.shape {
            _ if self.is_http2() => frame(DATA, 0, self.stream, &PIECE),
            Shape::Paced { is_announced: false } | Shape::Backlog { is_announced: false } => {
                CHUNK.into()
            }
            _ => PIECE.into(),
        }
    }

    fn is_http2(&self) -> bool {
        self.client.protocol == Protocol::Http2
    }

    /// 0 if it has no socket.
    fn cookie(&self) -> Cookie {
        self.connection.map_or(0, |connection| connection.cookie)
    }

    fn say(&self, kernel: &mut Kernel<'_>, bytes: &[u8]) {
        match self.client.protocol {
            Protocol::Http1 | Protocol::Http2 => _ = kernel.receive(self.cookie(), bytes),
            Protocol::Tls => _ = kernel.receive(self.cookie(), TLS_RECORD),
            Protocol::Udp => {}
        }
    }

    fn answer(&mut self, kernel: &mut Kernel<'_>, status: u16, framing: &str) {
        if self.is_http2() {
            return self.write(kernel, &frame(HEADERS, END_HEADERS, self.stream, b"200"));
        }
        let date =
            if self.world.server.is_bare { "" } else { "Date: Fri, 25 Dec 2026 09:00:00 GMT\r\n" };
        let head = format!("HTTP/1.1 {status} X\r\n{date}{framing}\r\n\r\n");
        self.write(kernel, head.as_bytes());
    }

    fn write(&mut self, kernel: &mut Kernel<'_>, bytes: &[u8]) {
        let changed = match self.client.protocol {
            Protocol::Http1 | Protocol::Http2 => kernel.send(self.cookie(), bytes),
            Protocol::Tls => {
                kernel.send(self.cookie(), &TLS_RECORD.repeat(9)[..bytes.len().min(100)])
            }
            Protocol::Udp => None,
        };
        if let Some(changed) = changed {
            let text = String::from_utf8(changed).unwrap().replace(' ', "");
            assert!(text.contains("\r\nConnection:close\r\n"), "{text}");
            (self.connection.as_mut().unwrap().must_close, self.was_told_to_close) = (true, true);
        }
    }
}
