//! The pod's netns: its sockets as sock_diag would show them, and the programs' calls of `drain-wire`.

use std::{
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    net::Ipv4Addr,
    time::Duration,
};

use drain_api::{
    flow::State,
    tcp::{Flow, TcpInfo},
    time::Uptime,
};
use drain_gate::{Http, Http2, Moves, Reading};
use drain_wire::{
    Address,
    arrivals::{Arrivals, Source},
    clients::{Clients, Crowd},
    endings::{Close, Ending, Endings},
    heard::{Heard, Protocol},
    http1::{Chance, Http1State, ScrapePath},
    http2::{Http2State, Passage},
    payload::Slice,
    pod::Tables,
    proxy,
    shift::Text,
};
use zerocopy::FromZeros;

use crate::{
    frames::{GOAWAY, frame},
    world::{APP_PORT, Client, Filters, Library, Ms, Port, Role, SCRAPE_PATH, World},
};

pub const KUBELET_CGROUP: u64 = 77;

/// The numbers of both directions wrap soon.
const FIRST_SEQ: [u32; 2] = [u32::MAX - 100, u32::MAX - 300];

const PROXY_HEADER: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\n\n\n\n\n\n\n\n\n\n\n\n";

pub type Cookie = u64;

pub struct Kernel<'a> {
    world: &'a World,
    pub now: Ms,
    arrivals: Arrivals,
    clients: Clients,
    /// Only for a world with many clients, as it is large.
    crowd: Option<Box<Crowd>>,
    pub endings: Endings,
    scrape_path: Option<ScrapePath>,
    sockets: BTreeMap<Cookie, Socket>,
    last_cookie: Cookie,
    pub moves: Moves,
    pub goaways: Cell<u32>,
    pub has_inserted_header: bool,
    /// The connections that one end has dropped because of a GOAWAY, and when.
    pub dropped: BTreeMap<Cookie, Ms>,
}

struct Socket {
    cookie: Cookie,
    channel: Option<usize>,
    library: Library,
    /// The clients that use it. With none, it goes when the pod has heard of that.
    users: usize,
    left_at: Ms,
    delay: Ms,
    made: Ms,
    streams: u32,
    /// When the client has the GOAWAY, and the pod its acknowledgement.
    told_at: Cell<Option<Ms>>,
    source: Source,
    peer: Address,
    state: Http1State,
    http2: Option<Box<Http2State>>,
    received: u32,
    sent: u32,
    acknowledged: u32,
    /// When each acknowledgement that is on its way arrives, and for how many bytes.
    acknowledgements: VecDeque<(Ms, u32)>,
    /// Written, and not yet sent.
    queued: u32,
    last_received: Ms,
    last_sent: Ms,
    has_peer_closed: bool,
    has_peer_spoken_last: bool,
    heard: Heard,
}

impl<'a> Kernel<'a> {
    pub fn new(world: &'a World) -> Self {
        let kernel = Self {
            world,
            now: 0,
            arrivals: Arrivals::default(),
            clients: Clients::default(),
            crowd: world.is_crowded().then(|| Crowd::new_box_zeroed().unwrap()),
            endings: Endings::default(),
            scrape_path: ScrapePath::new(SCRAPE_PATH),
            sockets: BTreeMap::new(),
            last_cookie: 0,
            moves: Moves::default(),
            goaways: Cell::default(),
            has_inserted_header: false,
            dropped: BTreeMap::new(),
        };
        if let Filters::Since(found) = world.filters {
            kernel.arrivals.unwatched_until_ns.set(kernel.uptime(found).as_nanos());
        }
        // A proxy checks its app's health.
        if world.has_proxy {
            kernel.clients.inner.note(APP_PORT, true);
        }
        kernel
    }

    pub fn uptime(&self, at: Ms) -> Uptime {
        Uptime::default() + duration(self.world.uptime + at)
    }

    pub fn tables(&self) -> Tables<'_> {
        let crowd = self.crowd.as_deref().map(|crowd| (crowd, 1));
        Tables { arrivals: &self.arrivals, clients: Some(&self.clients), crowd }
    }

    /// Moves the clock on, and delivers what has been on its way to the pod.
    pub fn advance_to(&mut self, now: Ms) {
        self.now = now;
        self.sockets.retain(|_, socket| socket.users > 0 || now < socket.left_at + socket.delay);
        for socket in self.sockets.values_mut() {
            while let Some((_, bytes)) = socket.acknowledgements.pop_front_if(|(at, _)| *at <= now)
            {
                socket.acknowledged = socket.acknowledged.max(bytes);
            }
        }
        let is_news = |socket: &&Socket| {
            self.has_goaway(socket.cookie)
                && socket.http2.as_ref().is_some_and(|state| state.note_told(self.now_ns()))
        };
        for cookie in Vec::from_iter(self.sockets.values().filter(is_news).map(|one| one.cookie)) {
            self.tables().note_told(self.sockets[&cookie].source);
            if self.is_dropped_at_goaway(cookie) {
                self.sockets.remove(&cookie);
                self.dropped.insert(cookie, now);
            }
        }
    }

    /// Has the client's library react to its GOAWAY, and the server's to that.
    fn is_dropped_at_goaway(&mut self, cookie: Cookie) -> bool {
        let Socket { library, source, peer, http2, .. } = &self.sockets[&cookie];
        match library {
            Library::Tolerant | Library::Tomcat => false,
            Library::Node => {
                let passage = self.receive(cookie, &frame(GOAWAY, 0, 0, &[0; 8]));
                let is_heard = passage == Passage::Unchanged;
                let server = self.world.server.library;
                server == Library::PythonH2 || (server == Library::Tomcat && is_heard)
            }
            Library::PythonH2 | Library::Undici | Library::TunedUndici => {
                let calls = http2.as_ref().unwrap().calls_dropped(self.now_ns());
                if calls > 0 {
                    self.tables().note_dropped(*source, peer, calls, self.now_ns());
                }
                true
            }
        }
    }

    /// The connection that the client's channel has open, and when that was made.
    pub fn join(&mut self, client: &Client) -> Option<(Cookie, Ms)> {
        let is_usable = |socket: &&Socket| {
            socket.channel == client.channel && socket.users > 0 && !self.has_goaway(socket.cookie)
        };
        let cookie = client.channel.and_then(|_| self.sockets.values().find(is_usable))?.cookie;
        let socket = self.socket(cookie);
        socket.users += 1;
        Some((cookie, socket.made))
    }

    pub fn connect(&mut self, client: &Client, is_refused: bool) -> Cookie {
        let (source, peer) = ends(client);
        if !matches!(self.world.filters, Filters::Since(found) if self.now < found) {
            self.tables().note_connection(source, &peer, is_refused, self.now_ns());
        }
        if is_refused {
            return 0;
        }
        self.last_cookie += 1;
        let socket = Socket {
            cookie: self.last_cookie,
            channel: client.channel,
            library: client.library,
            users: 1,
            left_at: 0,
            delay: client.delay,
            made: self.now,
            streams: 0,
            told_at: Cell::default(),
            source,
            peer,
            state: Http1State::default(),
            http2: None,
            received: 0,
            sent: 0,
            acknowledged: 0,
            acknowledgements: VecDeque::new(),
            queued: 0,
            last_received: self.now,
            last_sent: self.now,
            has_peer_closed: false,
            has_peer_spoken_last: false,
            heard: Heard::default(),
        };
        self.sockets.insert(socket.cookie, socket);
        self.last_cookie
    }

    pub fn next_stream(&mut self, cookie: Cookie) -> u32 {
        let socket = self.socket(cookie);
        socket.streams += 1;
        2 * socket.streams - 1
    }

    pub fn datagram(&self, client: &Client) {
        if self.has_filters() {
            self.tables().note_datagram(client.port.number, &ends(client).1, self.now_ns());
        }
    }

    pub fn receive(&mut self, cookie: Cookie, bytes: &[u8]) -> Passage {
        let mut passage = Passage::Unchanged;
        let is_first = self.sockets[&cookie].received == 0;
        let header = if is_first && self.world.has_proxy_headers { PROXY_HEADER } else { &[] };
        let bytes = &[header, bytes].concat()[..];
        if self.has_filters() && is_first {
            self.begin(cookie, bytes);
        }
        let Socket { state, http2, source, peer, received, .. } = &self.sockets[&cookie];
        if self.has_filters() {
            let segment = Slice { seq: FIRST_SEQ[0].wrapping_add(*received), bytes };
            let begun = match http2 {
                Some(state) => state.receive(|| while state.read_client(&segment) {}),
                None => state.receive(|| {
                    state.skip_proxy_header(segment.seq, || proxy::header_length_in(bytes));
                    while state.read_request(&segment, || self.scrape_path.as_ref()) {}
                }),
            };
            let must_be_spared = begun
                .is_some_and(|it| self.tables().note_received(*source, peer, it, self.now_ns()));
            if let Some(state) = http2 {
                begun.inspect(|_| state.note_arrival(self.now_ns()));
                must_be_spared.then(|| state.spare());
                passage = state.passage(segment.seq, bytes.len() as u32, false, || segment.seq);
            }
        }
        self.hear(&self.sockets[&cookie], bytes);
        let now = self.now;
        let socket = self.socket(cookie);
        // Only on HTTP/2 does a client speak before it has the answer so far.
        if socket.http2.is_none() {
            socket.acknowledged = socket.sent;
        }
        socket.has_peer_spoken_last = true;
        (socket.received, socket.last_received) = (socket.received + bytes.len() as u32, now);
        passage
    }

    /// Gives the bytes as the client gets them, if they were changed.
    pub fn send(&mut self, cookie: Cookie, bytes: &[u8]) -> Option<Vec<u8>> {
        let socket @ Socket { state, source, peer, received, sent, .. } = &self.sockets[&cookie];
        let (ack, seq) = (FIRST_SEQ[0].wrapping_add(*received), FIRST_SEQ[1].wrapping_add(*sent));
        let mut changed = None;
        if self.has_filters() {
            self.send_frames(socket, bytes);
            state.forget_acknowledged(FIRST_SEQ[1].wrapping_add(socket.acknowledged));
            let chance =
                state.send(seq, ack, || while state.read_response(&Slice { seq, bytes }) {});
            let is_taken = |&chance: &Chance| {
                let Moves { close_ports, header_ports, .. } = &self.moves;
                let ports =
                    if let Chance::Overwrite(_) = chance { close_ports } else { header_ports };
                ports.contains(&source.port)
                    && self.tables().offer_close(*source, peer, state, chance, self.now_ns())
            };
            if let Some(Chance::Insert { before }) = chance.filter(is_taken) {
                let (status_line, rest) = bytes.split_at(before as usize);
                changed = Some([status_line, Text::Header.bytes(), rest].concat());
                state.note_told().then(|| self.tables().note_told(*source));
                self.has_inserted_header = true;
            }
            state.patch().apply(seq, bytes.len() as u32, |offset, byte| {
                changed.get_or_insert_with(|| bytes.to_vec())[offset as usize] = byte;
                Some(())
            });
        }
        let (now, length) = (self.now, bytes.len() as u32);
        let socket = self.socket(cookie);
        (socket.sent, socket.last_sent) = (socket.sent + length, now);
        socket.acknowledgements.push_back((now + socket.delay, socket.sent));
        socket.has_peer_spoken_last = false;
        socket.queued = socket.queued.saturating_sub(length);
        changed
    }

    /// Has each socket that the gate names send an acknowledgement.
    pub fn poke(&self) {
        let is_named = |socket: &&Socket| {
            self.moves.pokes.iter().any(|poke| poke.ends == self.flow(socket).connection())
        };
        for socket in self.sockets.values().filter(is_named).filter(|_| self.has_filters()) {
            self.send_frames(socket, &[]);
        }
    }

    pub fn has_goaway(&self, cookie: Cookie) -> bool {
        self.sockets
            .get(&cookie)
            .and_then(|socket| socket.told_at.get())
            .is_some_and(|at| at <= self.now)
    }

    pub fn queue(&mut self, cookie: Cookie, bytes: usize) {
        self.socket(cookie).queued += bytes as u32;
    }

    pub fn shut_down_peer(&mut self, cookie: Cookie) {
        self.socket(cookie).has_peer_closed = true;
    }

    pub fn close_by_client(&mut self, cookie: Cookie) {
        let now = self.now;
        if let Some(socket) = self.sockets.get_mut(&cookie) {
            (socket.users, socket.left_at) = (socket.users - 1, now);
        }
    }

    /// A connection stays open for as long as another client has a call on it.
    pub fn close_by_server(&mut self, cookie: Cookie, is_abrupt: bool) {
        if self.sockets.get(&cookie).is_some_and(|socket| socket.users > 1) {
            return self.close_by_client(cookie);
        }
        let Some(socket) = self.sockets.remove(&cookie).filter(|socket| !socket.has_peer_closed)
        else {
            return;
        };
        // A server that is cut off has not written all of its response.
        let (written, source) = (FIRST_SEQ[1].wrapping_add(socket.sent), socket.source);
        let close = Close {
            is_by_peer: false,
            is_abrupt,
            written,
            has_unsent: socket.queued > 0,
            has_peer_spoken_last: socket.has_peer_spoken_last,
            last_sent_ns: if socket.sent > 0 {
                self.uptime(socket.last_sent).as_nanos()
            } else {
                0
            },
            now_ns: self.now_ns(),
        };
        let of_http2 =
            socket.http2.and_then(|state| state.read_at(written, socket.received.into()));
        let read =
            of_http2.unwrap_or_else(|| socket.state.read_at(written, socket.received.into()));
        let ending =
            Ending::of(&close, read, &socket.heard, self.endings.is_http1_port(source.port));
        self.tables().note_end(&self.endings, source, 0, ending);
    }

    pub fn read<T>(&self, judge: impl FnOnce(Reading<'_>) -> T) -> T {
        let (udp, tcp): (Vec<_>, Vec<_>) = self.world.ports.iter().partition(|port| port.is_udp);
        let listener =
            |port: &Port| Flow { cookie: 0, state: State::Listen, ..flow_to(port.number) };
        let mut sockets = Vec::from_iter(self.sockets.values().map(|socket| self.flow(socket)));
        let of_http =
            |(flow, socket): (&Flow, &Socket)| Some((flow.cookie, Http::of(flow, &socket.state)?));
        let http = sockets.iter().zip(self.sockets.values()).filter_map(of_http).collect();
        let of_http2 = |(flow, socket): (&Flow, &Socket)| {
            Some((flow.cookie, Http2::of(flow, socket.http2.as_ref()?)?))
        };
        let http2 = sockets.iter().zip(self.sockets.values()).filter_map(of_http2).collect();
        sockets.extend(tcp.into_iter().map(listener).chain(self.other_flows()));
        let origin_of =
            &|cookie| self.sockets.get(&cookie).map_or(0, |socket| socket.source.cgroup.into());
        let udp_ports = udp.into_iter().map(|port| port.number).collect();
        let tables = self.tables();
        judge(Reading {
            sockets,
            http,
            http2,
            upgraded: Default::default(),
            origin_of,
            udp_ports,
            client_ports: 32768..=60999,
            tables,
        })
    }

    /// The sockets that are no client's: the app's behind a proxy, and the pod's to its database.
    fn other_flows(&self) -> Vec<Flow> {
        let info = TcpInfo { bytes_sent: 1, bytes_received: 1, ..TcpInfo::default() };
        let busy = Flow { cookie: Cookie::MAX, info, ..flow_to(40_000) };
        let [local, peer] = [APP_PORT, 40_001].map(|port| (Ipv4Addr::LOCALHOST, port).into());
        let has_hop = self.sockets.values().any(|socket| self.is_proxied(socket.source.port));
        let all = [
            (self.world.has_proxy, Flow { local, state: State::Listen, ..busy.clone() }),
            (has_hop, Flow { local, peer, ..busy.clone() }),
            (self.world.calls_out, busy),
        ];
        all.into_iter().filter_map(|(exists, flow)| exists.then_some(flow)).collect()
    }

    fn is_proxied(&self, port: u16) -> bool {
        self.world.has_proxy && port == self.world.ports[0].number
    }

    /// The program of a terminating pod does this.
    fn hear(&self, socket: &Socket, bytes: &[u8]) {
        let start = bytes.first_chunk().copied().unwrap_or_default();
        let ack = FIRST_SEQ[1].wrapping_add(socket.sent);
        if self.now >= 0 && socket.heard.note(start, ack, self.now_ns()) == Protocol::Http1 {
            self.endings.note_http1_port(socket.source.port);
        }
    }

    fn begin(&mut self, cookie: Cookie, first_bytes: &[u8]) {
        let now_ns = self.now_ns();
        let socket = self.socket(cookie);
        let proxy_header = proxy::header_length_in(first_bytes);
        if first_bytes[proxy_header as usize..].starts_with(b"PRI ") {
            let state = socket.http2.insert(Box::default());
            state.began_ns.set(now_ns);
            state.begin_client(FIRST_SEQ[0], proxy_header);
            state.begin_server(FIRST_SEQ[1]);
        } else {
            socket.state.netns_cookie.set(1);
            socket.state.begin(FIRST_SEQ[0], FIRST_SEQ[1]);
        }
    }

    fn send_frames(&self, socket: &Socket, bytes: &[u8]) {
        let Socket { http2: Some(state), source, sent, received, .. } = socket else { return };
        let segment = Slice { seq: FIRST_SEQ[1].wrapping_add(*sent), bytes };
        let offer = || {
            if self.moves.goaway_ports.contains(&source.port)
                && state.take_turn((*sent).into(), (*received).into(), self.now_ns())
            {
                socket.told_at.update(|at| at.or(Some(self.now + socket.delay)));
                self.goaways.update(|count| count + 1);
            }
        };
        state.send(segment.seq, bytes.len() as u32, offer, || while state.read_server(&segment) {});
    }

    fn flow(&self, socket: &Socket) -> Flow {
        Flow {
            cookie: socket.cookie,
            peer: (Ipv4Addr::new(10, 9, 0, 1), socket.cookie as u16).into(),
            state: if socket.has_peer_closed { State::CloseWait } else { State::Established },
            unacknowledged: socket.queued + socket.sent - socket.acknowledged,
            info: TcpInfo {
                since_data_sent: duration(self.now - socket.last_sent),
                since_data_received: duration(self.now - socket.last_received),
                bytes_acked: socket.acknowledged.into(),
                bytes_sent: socket.sent.into(),
                bytes_received: u64::from(socket.received) + u64::from(socket.has_peer_closed),
                not_sent: socket.queued,
                ..TcpInfo::default()
            },
            ..flow_to(socket.source.port)
        }
    }

    fn socket(&mut self, cookie: Cookie) -> &mut Socket {
        self.sockets.get_mut(&cookie).unwrap()
    }

    fn has_filters(&self) -> bool {
        self.world.filters.see_packets_at(self.now)
    }

    fn now_ns(&self) -> u64 {
        self.uptime(self.now).as_nanos()
    }
}

pub fn duration(millis: Ms) -> Duration {
    Duration::from_millis(millis.try_into().unwrap())
}

fn flow_to(port: u16) -> Flow {
    Flow { local: (Ipv4Addr::new(10, 0, 0, 2), port).into(), ..Flow::example() }
}

fn ends(client: &Client) -> (Source, Address) {
    let cgroup = if client.role == Role::Kubelet { KUBELET_CGROUP } else { 0 };
    let address = [0, 0, 0xffff, 0x0a09_0000 + client.address].map(u32::to_be);
    (Source::tcp(cgroup, client.port.number), address)
}
