//! From a pod's sockets and tables to the moves and the record.

mod label;

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::Duration,
};

use drain_api::{
    doubt::Doubt,
    flow::{Connection, State},
    gate::{GateOutcome, GateRun, HeldBy, HeldOn, NotMoved, PeerKind, Route, Unproved},
    obstacle::ObstacleKind,
    tcp::{Flow, TcpInfo},
    termination::Protocol,
    time::Uptime,
};
use drain_gate::{Failures, HookCall, HookFacts, Http, Http2, Next, Reading, Scope, Shifter, Wait};
use drain_pod::{
    destination::{Backend, Destination, Service},
    parameters::Parameters,
    ports::PortHints,
};
use drain_wire::{
    arrivals::{Arrivals, Source},
    clients::Clients,
    endings::{Ending, Endings},
    heard,
    http1::{Http1State, Received},
    http2::Http2State,
    payload::Slice,
    pod::Tables,
};

use k8s_openapi::api::{
    core::v1::{ServicePort, ServiceSpec},
    discovery::v1::Endpoint,
};

type Prepare = fn(&mut Pod);

const KUBELET: u64 = 77;
const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const DATED: &str = "HTTP/1.1 204 \r\nDate: Fri, 25 Dec 2026 09:00:00 GMT\r\n\r\n";
const BARE: &str = "HTTP/1.1 204 \r\n\r\n";

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PING: u8 = 6;
const END_HEADERS: u8 = 4;
const WHOLE: u8 = 5;

/// The hook starts at second 0.
fn at(second: i64) -> Uptime {
    Uptime::default() + Duration::from_secs((10_000 + second).cast_unsigned())
}

fn frame(kind: u8, flags: u8, stream: u8, length: u8) -> Vec<u8> {
    [&[0, 0, length, kind, flags, 0, 0, 0, stream][..], &vec![0; length.into()]].concat()
}

fn deleted() -> HookFacts {
    HookFacts { is_terminating: true, has_filters: true, grace_seconds: 90, ..HookFacts::default() }
}

fn call(query: &str) -> HookCall {
    HookCall {
        parameters: Parameters::default().with_query(query).0,
        started: at(0),
        kubelet_cgroup: KUBELET,
        gate_port: 9755,
        was_seen_by_filters: true,
        ..HookCall::default()
    }
}

#[derive(Default)]
struct Pod {
    arrivals: Arrivals,
    clients: Clients,
    sockets: Vec<Flow>,
    http: HashMap<u64, Http1State>,
    http2: HashMap<u64, Http2State>,
    origins: HashMap<u64, u64>,
    udp_ports: BTreeSet<u16>,
}

impl Pod {
    fn listening(ports: &[u16]) -> Self {
        let mut pod = Self::default();
        ports.iter().for_each(|&port| pod.socket(port).state = State::Listen);
        pod
    }

    fn tables(&self) -> Tables<'_> {
        Tables { arrivals: &self.arrivals, clients: Some(&self.clients), crowd: None }
    }

    fn arrive(&self, source: Source, is_refused: bool, second: i64) {
        self.tables().note_connection(source, &[1; 4], is_refused, at(second).as_nanos());
    }

    /// A connection that is in use, and cannot be read.
    fn socket(&mut self, port: u16) -> &mut Flow {
        let info = TcpInfo { bytes_received: 1, ..TcpInfo::default() };
        let mut flow = Flow { cookie: self.sockets.len() as u64 + 1, info, ..Flow::example() };
        flow.local.set_port(port);
        self.sockets.push_mut(flow)
    }

    fn hop(&mut self, address: &str) {
        let (local, flow): (SocketAddr, _) = (address.parse().unwrap(), self.socket(0));
        (flow.local, flow.peer) = (local, (local.ip(), 40_000).into());
    }

    fn http1(&mut self, request: &str, response: &str, is_told: bool) -> &mut Flow {
        let (state, asked) = (Http1State::default(), request.len() as u32);
        state.begin(0, 0);
        let [request, response] =
            [request, response].map(|text| Slice { seq: 0, bytes: text.as_bytes() });
        state.receive(|| while state.read_request(&request, || None) {});
        if let Some(line) =
            state.send(0, asked, || while state.read_response(&response) {}).filter(|_| is_told)
        {
            self.tables().offer_close(Source::tcp(0, 80), &[1; 4], &state, line, at(1).as_nanos());
        }
        self.http.insert(self.sockets.len() as u64 + 1, state);
        self.carrying(request.bytes, response.bytes)
    }

    /// It was made at second 0.
    fn http2(&mut self, from_client: &[u8], from_server: &[u8]) -> &Http2State {
        let (state, settings) = (Http2State::default(), frame(4, 0, 0, 0));
        let received = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &settings[..], from_client].concat();
        let sent = [&settings, from_server].concat();
        state.began_ns.set(at(0).as_nanos());
        state.begin_client(1000, 0);
        state.begin_server(0);
        state.receive(|| while state.read_client(&Slice { seq: 1000, bytes: &received }) {});
        state.send(0, 1, || {}, || while state.read_server(&Slice { seq: 0, bytes: &sent }) {});
        let cookie = self.carrying(&received, &sent).cookie;
        self.http2.entry(cookie).or_insert(state)
    }

    fn carrying(&mut self, received: &[u8], sent: &[u8]) -> &mut Flow {
        let (flow, sent) = (self.socket(80), sent.len() as u64);
        (flow.info.bytes_received, flow.info.bytes_sent, flow.info.bytes_acked) =
            (received.len() as u64, sent, sent);
        flow
    }

    /// The last connection's last bytes have not been acknowledged.
    fn in_flight(&mut self, bytes: u32) {
        let flow = self.sockets.last_mut().unwrap();
        (flow.unacknowledged, flow.info.bytes_acked) =
            (bytes, flow.info.bytes_acked - u64::from(bytes));
    }

    fn look(&self, wait: &mut Wait, facts: &HookFacts, second: i64) -> Next {
        let flows = || self.sockets.iter().map(|flow| (flow.cookie, flow));
        let reading = Reading {
            sockets: self.sockets.clone(),
            http: flows()
                .filter_map(|(key, flow)| Some((key, Http::of(flow, self.http.get(&key)?)?)))
                .collect(),
            http2: flows()
                .filter_map(|(key, flow)| Some((key, Http2::of(flow, self.http2.get(&key)?)?)))
                .collect(),
            upgraded: self.http.iter().filter(|(_, it)| it.is_upgraded()).map(|it| *it.0).collect(),
            origin_of: &|cookie| self.origins.get(&cookie).copied().unwrap_or(0),
            udp_ports: self.udp_ports.clone(),
            client_ports: 32768..=60999,
            tables: self.tables(),
        };
        wait.look(reading, facts, at(second))
    }

    /// The record after one look.
    fn run(&self, query: &str, second: i64) -> GateRun {
        let mut wait = Wait::new(call(query));
        self.look(&mut wait, &deleted(), second);
        wait.record(GateRun::default()).run
    }
}

#[test]
fn a_response_is_settled_only_once_it_is_finished_and_acknowledged() {
    let (ask, answer) = (frame(HEADERS, WHOLE, 1, 0), frame(HEADERS, WHOLE, 1, 5));
    let with_ping = [&answer[..], &frame(PING, 0, 0, 8)].concat();
    let last_data = [frame(HEADERS, END_HEADERS, 1, 0), frame(DATA, 1, 1, 50)].concat();
    for (sent, in_flight, expected) in [
        (&answer[..], 0, None),
        (&answer, 1, Some(Unproved::Request)),
        (&with_ping, 17, None),
        (&last_data[..9], 0, Some(Unproved::Stream)),
        (&last_data[..30], 0, Some(Unproved::Request)),
    ] {
        let mut pod = Pod::default();
        pod.http2(&ask, sent).spare();
        pod.in_flight(in_flight);
        assert_eq!(pod.run("", 3).unproved.first().copied(), expected, "{sent:?} {in_flight}");
    }
    for (in_flight, expected) in [(0, None), (1, Some(Unproved::Request))] {
        let mut pod = Pod::default();
        pod.http1(GET, DATED, false);
        pod.in_flight(in_flight);
        assert_eq!(pod.run("", 3).unproved.first().copied(), expected);
    }
}

#[test]
fn a_reader_has_stalled_when_it_acknowledges_nothing_for_two_thirds_of_the_sleep() {
    for (acknowledges, second, expected) in [
        (false, 9, Unproved::Download),
        (false, 10, Unproved::StalledReader),
        (true, 10, Unproved::Download),
    ] {
        let (mut pod, mut wait) = (Pod::default(), Wait::new(call("")));
        let flow = pod.socket(80);
        (flow.unacknowledged, flow.info.not_sent) = (900, 800);
        pod.look(&mut wait, &deleted(), 0);
        pod.sockets[0].info.bytes_acked += u64::from(acknowledges);
        pod.look(&mut wait, &deleted(), second);
        assert_eq!(wait.record(GateRun::default()).run.unproved, [expected]);
    }
}

#[test]
fn past_the_sleep_only_the_streams_of_the_next_2_s_are_awaited_and_the_oldest_is_not_forgotten() {
    let frames = |streams: &[u8]| {
        streams.iter().flat_map(|&one| frame(HEADERS, WHOLE, one, 0)).collect::<Vec<_>>()
    };
    for (second, asked, answered, is_awaited) in [
        (16, &[1, 3, 5][..], &[1, 3][..], true),
        (17, &[1, 3, 5], &[1, 3], false),
        (17, &[1, 3, 5, 7], &[3], true),
    ] {
        let (mut wait, mut before, mut after) =
            (Wait::new(call("timeout=60")), Pod::default(), Pod::default());
        before.http2(&frames(&[1]), &[]);
        after.http2(&frames(asked), &frames(answered));
        assert_ne!(before.look(&mut wait, &deleted(), 15), Next::Answer);
        assert_eq!(
            after.look(&mut wait, &deleted(), second) != Next::Answer,
            is_awaited,
            "{second} {asked:?}"
        );
    }
}

#[test]
fn the_record_names_what_was_busy_and_where() {
    let mut pod = Pod::listening(&[80]);
    (0..Connection::LISTED + 2).for_each(|_| _ = pod.socket(80));
    pod.socket(40_000);
    pod.socket(81).state = State::SynSent;
    let held_on = HeldOn {
        port: 80,
        is_udp: false,
        peer: PeerKind::Network,
        why: Unproved::UnknownProtocol,
        has_other_port: false,
        other_port: None,
    };
    let run = pod.run("", 3);
    assert_eq!(
        (run.busy_connections, run.busy.len()),
        (Connection::LISTED + 2, Connection::LISTED)
    );
    assert_eq!(
        (run.held_by, run.held_by_flow, run.held_on),
        (Some(HeldBy::Connection), Some(run.busy[0]), Some(held_on))
    );

    pod.origins.insert(2, 5);
    pod.udp_ports.insert(53);
    assert_eq!(
        pod.run("", 3).held_on,
        Some(HeldOn {
            peer: PeerKind::Node,
            has_other_port: true,
            other_port: Some(53),
            ..held_on
        })
    );

    let pod = Pod { udp_ports: [53].into(), ..Pod::default() };
    [-2, 2]
        .into_iter()
        .for_each(|second| pod.tables().note_datagram(53, &[1; 4], at(second).as_nanos()));
    for (second, why) in [(3, Unproved::Arrivals), (5, Unproved::SparseArrivals)] {
        let run = pod.run("", second);
        assert_eq!(
            (run.held_by, run.held_on),
            (Some(HeldBy::Arrivals), Some(HeldOn { port: 53, is_udp: true, why, ..held_on }))
        );
    }
    assert_eq!(Pod::default().run("min=5", 3).held_by, Some(HeldBy::Min));
}

#[test]
fn the_record_says_how_the_hook_came_and_what_it_could_not_use() {
    let (pod, facts) = (Pod::listening(&[80]), HookFacts { is_forced: true, ..deleted() });
    let mut wait =
        Wait::new(HookCall { is_from_pod: true, route: Route::Dropped, ..call("ports=80,81") });
    pod.look(&mut wait, &facts, 3);
    let run = wait.record(GateRun { waited_ms: 4000, ..GateRun::default() }).run;
    assert_eq!(
        (run.is_from_pod, run.route, run.was_forced, run.unserved_ports),
        (true, Route::Dropped, true, vec![81])
    );
    assert_eq!((run.waited_ms, run.time.grace_taken_ms), (4000, 4000));

    let mut wait = Wait::new(HookCall { route: Route::Proxied, ..call("ports=81") });
    assert_eq!(
        [14, 15].map(|second| wait.sleep(&facts, at(second))),
        [Next::LookAgainBy(at(15)), Next::Answer]
    );
    assert_eq!(wait.record(GateRun::default()).run.unserved_ports, [0; 0]);
}

#[test]
fn a_netns_that_cannot_be_read_gets_the_sleep() {
    let (wait, released) =
        (Wait::new(call("timeout=60")), HookFacts { release: Some(String::new()), ..deleted() });
    let looks = [(deleted(), 14), (deleted(), 15), (released, 0)];
    let expected = [Next::LookAgainBy(at(15)), Next::Answer, Next::Answer];
    assert_eq!(looks.map(|(facts, second)| wait.after_failed_look(&facts, at(second))), expected);
}

#[test]
fn connections_are_counted_as_served_moved_or_late() {
    let (mut pod, mut wait, web) = (Pod::listening(&[80]), Wait::new(call("")), Source::tcp(0, 80));
    pod.arrive(web, false, -9);
    pod.tables().note_told(web);
    pod.socket(80).info.since_data_received = Duration::from_secs(9);
    pod.look(&mut wait, &deleted(), 0);
    [false, false, true].into_iter().for_each(|is_refused| pod.arrive(web, is_refused, 1));
    (0..4).for_each(|_| _ = pod.http1(GET, DATED, true));
    pod.sockets.truncate(3);
    pod.look(&mut wait, &deleted(), 2);
    let answered = wait.record(GateRun::default());
    let GateRun { connections_served, connections_moved, connections_not_moved, .. } = answered.run;
    assert_eq!((connections_served, connections_moved, connections_not_moved), (3, 3, 1));

    assert!(answered.clone().with_late(pod.tables()).is_none());
    [web, web, Source::tcp(KUBELET, 80), Source::tcp(0, 9755)]
        .into_iter()
        .for_each(|source| pod.arrive(source, true, 3));
    assert_eq!(answered.clone().with_late(pod.tables()).unwrap().late_connections, 2);
    let mut proxied = answered;
    proxied.run.route = Route::Proxied;
    assert!(proxied.with_late(pod.tables()).is_none());
}

#[test]
fn each_client_that_stays_is_counted_by_why() {
    fn tell(state: &Http2State) -> &Http2State {
        assert!(state.take_turn(9, 0, at(1).as_nanos()) && state.note_told(at(1).as_nanos()));
        state
    }
    let none = NotMoved::default;
    let cases: [(&str, Prepare, _); 16] = [
        ("", |pod| _ = pod.socket(80), NotMoved { unknown_protocol: 1, ..none() }),
        ("keepAlive=leave", |pod| _ = pod.socket(80), none()),
        ("", |pod| pod.socket(80).state = State::CloseWait, none()),
        ("", |pod| _ = pod.http1(GET, DATED, true), NotMoved { open_streams: 1, ..none() }),
        (
            "",
            |pod| {
                pod.http1(GET, DATED, true);
                let (state, again) =
                    (&pod.http[&1], Slice { seq: GET.len() as u32, bytes: GET.as_bytes() });
                state.receive(|| while state.read_request(&again, || None) {});
            },
            NotMoved { ignored: 1, ..none() },
        ),
        ("", |pod| _ = pod.http1(GET, DATED, false), NotMoved { in_doubt: 1, ..none() }),
        (
            "keepAlive=http1",
            |pod| _ = pod.http1(GET, BARE, true),
            NotMoved { no_header: 1, ..none() },
        ),
        ("", |pod| _ = pod.http1(GET, BARE, true), NotMoved { in_doubt: 1, ..none() }),
        ("", |pod| _ = pod.http2(&[], &[]), NotMoved { in_doubt: 1, ..none() }),
        ("keepAlive=http1", |pod| _ = pod.http2(&[], &[]), NotMoved { no_goaway: 1, ..none() }),
        ("", |pod| _ = tell(pod.http2(&[], &[])), none()),
        ("", |pod| tell(pod.http2(&[], &[])).give_up(), NotMoved { in_doubt: 1, ..none() }),
        ("", |pod| pod.http2(&[], &[]).spare(), NotMoved { harmful_goaway: 1, ..none() }),
        (
            "",
            |pod| {
                pod.http2(&[], &[]);
                pod.sockets[0].info.since_data_received = Duration::from_secs(99);
            },
            NotMoved { in_doubt: 1, ..none() },
        ),
        (
            "",
            |pod| _ = tell(pod.http2(&frame(HEADERS, WHOLE, 1, 0), &[])),
            NotMoved { open_streams: 1, ..none() },
        ),
        (
            "",
            |pod| tell(pod.http2(&[], &[])).note_arrival(at(3).as_nanos()),
            NotMoved { ignored: 1, ..none() },
        ),
    ];
    for (number, (query, connect, expected)) in cases.into_iter().enumerate() {
        let mut pod = Pod::default();
        connect(&mut pod);
        assert_eq!(pod.run(query, 3).not_moved, expected, "case {number}");
    }
}

#[test]
fn only_a_deleted_pod_whose_filters_work_sends_goaways_and_only_to_old_connections() {
    let mut pod = Pod::listening(&[80, 9755]);
    pod.http2(&[], &[]);
    let moves = |call, facts, second| {
        let mut wait = Wait::new(call);
        wait.set_shifter(Shifter::Attached);
        pod.look(&mut wait, &facts, second);
        let moves = wait.moves().clone();
        wait.set_shifter(Shifter::Refused);
        pod.look(&mut wait, &facts, second);
        assert!(wait.moves().goaway_ports.is_empty());
        let pokes = Vec::from_iter(moves.pokes.iter().map(|poke| poke.next_received));
        (Vec::from_iter(moves.close_ports), Vec::from_iter(moves.goaway_ports), pokes)
    };
    let (lives_on, only_http1) =
        (HookFacts { is_terminating: false, ..deleted() }, (vec![80], vec![], vec![]));
    assert_eq!(moves(call(""), deleted(), 0), (vec![80], vec![80], vec![]));
    assert_eq!(moves(call(""), deleted(), 1), (vec![80], vec![80], vec![1033]));
    assert_eq!(moves(call(""), lives_on.clone(), 1), only_http1);
    assert_eq!(
        moves(HookCall { was_seen_by_filters: false, ..call("") }, deleted(), 1),
        only_http1
    );
    assert_eq!(moves(HookCall { is_from_pod: true, ..call("") }, deleted(), 0).0, [80]);
    assert_eq!(moves(HookCall { is_from_pod: true, ..call("") }, lives_on, 1), Default::default());
}

#[test]
fn only_a_deleted_pod_whose_responses_have_nothing_to_overwrite_gets_headers_inserted() {
    let lives_on = HookFacts { is_terminating: false, ..deleted() };
    for (query, facts, response, expected) in [
        ("", deleted(), BARE, true),
        ("", deleted(), DATED, false),
        ("", deleted(), "HTTP/1.1 100 \r\n\r\n", false),
        ("", deleted(), "HTTP/1.1 204 \r\n", false),
        ("", deleted(), "HTTP/1.0 204 \r\n\r\n", false),
        ("", deleted(), "HTTP/1.1 200 \r\n\r\n", false),
        ("", lives_on, BARE, false),
        ("keepAlive=http1", deleted(), BARE, false),
    ] {
        let (mut pod, mut wait) = (Pod::listening(&[80]), Wait::new(call(query)));
        pod.http1(GET, response, false);
        pod.look(&mut wait, &facts, 0);
        assert!(wait.moves().header_ports.is_empty());
        assert_eq!(wait.moves().wants_shifter, expected, "{query} {response}");
        // An earlier hook may have had it attached.
        wait.set_shifter(Shifter::Attached);
        pod.look(&mut wait, &facts, 1);
        assert_eq!(
            wait.moves().header_ports.contains(&80),
            query.is_empty() && facts.is_terminating
        );
    }
}

#[test]
fn an_idle_client_holds_the_gate_until_it_could_have_had_its_goaway() {
    let (mut pod, mut wait) = (Pod::listening(&[80]), Wait::new(call("")));
    pod.http2(&[], &[]);
    assert_ne!(pod.look(&mut wait, &deleted(), 8), Next::Answer);
    assert!(wait.moves().wants_shifter && wait.moves().pokes.is_empty());
    assert_eq!(wait.record(GateRun::default()).run.unproved, [Unproved::AwaitedGoaway]);
    wait.set_shifter(Shifter::Attached);
    let is_answered =
        [9, 9, 10].map(|second| pod.look(&mut wait, &deleted(), second) == Next::Answer);
    assert_eq!(is_answered, [false, false, true]);
    assert_eq!(wait.record(GateRun::default()).run.not_moved.in_doubt, 1);
}

/// At port 80.
fn behind(kind: ObstacleKind) -> Destination {
    use ObstacleKind::*;

    let spec = ServiceSpec {
        cluster_ip: matches!(kind, Headless | OwnName).then(|| "None".to_owned()),
        session_affinity: (kind == SessionAffinity).then(|| "ClientIP".to_owned()),
        ports: Some(vec![ServicePort { port: 80, ..ServicePort::default() }]),
        ..ServiceSpec::default()
    };
    let own_name = (kind == OwnName).then(|| "web".to_owned());
    let pod = k8s_openapi::api::core::v1::PodSpec {
        hostname: own_name.clone(),
        subdomain: own_name,
        ..Default::default()
    };
    let others = Vec::from_iter((kind != NoOtherEndpoint).then(Endpoint::default));
    let mut destination = Destination::default();
    destination.add(
        &Backend::of(&Default::default(), &pod),
        &Service { name: "web".to_owned(), spec },
        &others,
    );
    if kind == Unknown { Destination::unknown(&Backend::default()) } else { destination }
}

#[test]
fn clients_are_moved_at_once_late_or_not_yet() {
    use ObstacleKind::*;

    const NO_HOOK: &str = "replaces=nothing";
    // The Service has no other endpoint before the second given, and then this obstacle.
    for (query, alone_until, kind, expected) in [
        ("", 0, None, Some(0)),
        ("", 8, None, Some(8)),
        ("", 0, Some(SessionAffinity), Some(12)),
        ("sleep=4", 0, Some(SessionAffinity), Some(1)),
        ("", 0, Some(Headless), Some(12)),
        ("", 10, Some(Headless), Some(14)),
        ("", 12, Some(Headless), None),
        ("sleep=7", 0, Some(Headless), Some(5)),
        ("sleep=4", 0, Some(Headless), None),
        ("", 0, Some(OwnName), None),
        ("", 0, Some(Unknown), None),
        ("", 99, None, None),
        ("timeout=60", 99, None, Some(15)),
        (NO_HOOK, 0, Some(SessionAffinity), Some(0)),
        (NO_HOOK, 0, Some(Headless), Some(0)),
        (NO_HOOK, 0, Some(OwnName), Some(0)),
        (NO_HOOK, 0, Some(Unknown), Some(1)),
        (NO_HOOK, 4, Some(Headless), Some(8)),
        (NO_HOOK, 99, None, None),
    ] {
        let (mut pod, mut wait) = (Pod::listening(&[80]), Wait::new(call(query)));
        pod.http2(&frame(HEADERS, WHOLE, 1, 0), &[]);
        wait.set_shifter(Shifter::Attached);
        let moved_at = (0..20).find(|&second| {
            let kind = if second < alone_until { Some(NoOtherEndpoint) } else { kind };
            wait.set_destination(kind.map(behind).unwrap_or_default());
            pod.look(&mut wait, &deleted(), second);
            assert_eq!(wait.moves().close_ports, wait.moves().goaway_ports);
            wait.moves().close_ports.contains(&80)
        });
        assert_eq!(moved_at, expected, "{query} {alone_until} {kind:?}");
    }
}

#[test]
fn an_idle_client_with_nowhere_to_go_keeps_the_sleep_and_the_record_says_why() {
    let play = |query, port, kind| {
        let (mut pod, mut wait) = (Pod::listening(&[80]), Wait::new(call(query)));
        let flow = pod.http1(GET, DATED, false);
        flow.local.set_port(port);
        flow.info.since_data_sent = Duration::from_secs(9);
        flow.info.since_data_received = Duration::from_secs(99);
        wait.set_destination(behind(kind));
        let waited = (0..).find(|&second| pod.look(&mut wait, &deleted(), second) == Next::Answer);
        (waited.unwrap(), wait.record(GateRun::default()).run)
    };
    for (query, port, expected) in [
        ("", 80, (15, GateOutcome::Slept)),
        ("keepAlive=leave", 80, (15, GateOutcome::Slept)),
        ("until=quiet", 80, (15, GateOutcome::Slept)),
        ("replaces=nothing", 80, (2, GateOutcome::Drained)),
        ("", 81, (2, GateOutcome::Drained)),
    ] {
        let (waited, run) = play(query, port, ObstacleKind::NoOtherEndpoint);
        assert_eq!((waited, run.outcome), expected, "{query} {port}");
    }
    let run = play("", 80, ObstacleKind::OwnName).1;
    assert_eq!((run.unproved, run.not_moved.no_destination), (vec![Unproved::NoDestination], 1));
    assert_eq!(run.not_moved.obstacle.unwrap().service, "web");
    assert_eq!(
        run.held_on.map(|held_on| (held_on.port, held_on.why)),
        Some((80, Unproved::NoDestination))
    );
}

#[test]
fn the_api_server_is_named_only_if_it_was_slow_to_answer() {
    for (answers_at, expected) in [(1, None), (2, Some(ObstacleKind::Unknown))] {
        let (mut pod, mut wait) = (Pod::listening(&[80]), Wait::new(call("")));
        pod.socket(80);
        for second in 0..3 {
            let unknown = (second < answers_at).then(|| behind(ObstacleKind::Unknown));
            wait.set_destination(unknown.unwrap_or_default());
            pod.look(&mut wait, &deleted(), second);
        }
        let obstacle = wait.record(GateRun::default()).run.not_moved.obstacle;
        assert_eq!(obstacle.map(|it| it.why), expected);
    }
}

#[test]
fn only_a_stopping_pod_with_a_client_has_the_api_server_asked() {
    let asks = |has_client: bool, is_from_pod, is_terminating| {
        let (mut pod, mut wait) =
            (Pod::listening(&[80]), Wait::new(HookCall { is_from_pod, ..call("") }));
        has_client.then(|| pod.socket(80));
        pod.look(&mut wait, &HookFacts { is_terminating, ..deleted() }, 0);
        wait.moves().wants_destination
    };
    let found = [
        asks(true, true, true),
        asks(true, false, false),
        asks(false, false, true),
        asks(true, true, false),
    ];
    assert_eq!(found, [true, true, false, false]);
}

#[test]
fn all_ports_count_where_a_proxy_may_serve_the_named_one() {
    let cases: [(&[u16], Prepare, bool); 7] = [
        (&[], |_| {}, false),
        (&[4143, 4191], |_| {}, true),
        (&[], |pod| pod.clients.inner.note(8080, true), true),
        (&[], |pod| pod.hop("127.0.0.1:8080"), true),
        (&[], |pod| pod.hop("127.0.0.1:443"), false),
        (&[], |pod| pod.socket(8080).info.since_data_received = Duration::MAX, false),
        (&[15001, 15006, 15008], |_| {}, false),
    ];
    for (number, (ports, prepare, is_forwarded)) in cases.into_iter().enumerate() {
        let mut pod = Pod::listening(&[&[443, 8080], ports].concat());
        prepare(&mut pod);
        pod.socket(443);
        let run = pod.run("ports=8080", 3);
        let counts_443 = run.busy.iter().any(|flow| flow.local.port() == 443);
        assert_eq!(
            (counts_443, run.forwarded_ports == [8080]),
            (is_forwarded, is_forwarded),
            "case {number}"
        );
    }
}

#[test]
fn ztunnels_ports_are_left_out_only_while_each_client_shows_at_the_app() {
    let cases: [(Prepare, usize); 6] = [
        (|_| {}, 0),
        (|pod| pod.hop("127.0.0.1:8080"), 0),
        (|pod| pod.hop("10.0.0.2:9755"), 0),
        (|pod| pod.hop("10.0.0.2:8080"), 1),
        (|pod| pod.clients.inner.note(8080, false), 1),
        (|pod| pod.socket(15021).state = State::Listen, 1),
    ];
    for (number, (prepare, busy)) in cases.into_iter().enumerate() {
        let mut pod = Pod::listening(&[8080, 9755, 15001, 15006, 15008]);
        prepare(&mut pod);
        pod.socket(15008);
        assert_eq!(pod.run("", 3).busy_connections, busy, "case {number}");
    }
}

#[test]
fn a_server_that_has_closed_its_listener_keeps_its_clients() {
    let mut pod = Pod::default();
    pod.socket(40_000);
    assert_eq!(pod.run("", 0).outcome, GateOutcome::Drained);
    pod.arrive(Source::tcp(0, 40_000), false, -9);
    assert_eq!(pod.run("", 3).busy_connections, 1);
}

#[test]
fn datagrams_hold_a_gate_only_at_the_ports_that_count() {
    let pod = Pod { udp_ports: [53, 40_000].into(), ..Pod::default() };
    pod.tables().note_datagram(40_000, &[1; 4], at(3).as_nanos());
    let holds = |query| pod.run(query, 3).unproved == [Unproved::Arrivals];
    assert_eq!(["", "ports=40000", "ports=53"].map(holds), [true, true, false]);
}

#[test]
fn a_replaced_sleep_ends_early_only_if_clients_were_coming_steadily() {
    for (arrivals, outcome) in [
        (&[-2, -1][..], GateOutcome::Drained),
        (&[-1], GateOutcome::Unknown),
        (&[0, 1], GateOutcome::Unknown),
        (&[-4, -3], GateOutcome::Unknown),
    ] {
        let pod = Pod::listening(&[80]);
        arrivals.iter().for_each(|&second| pod.arrive(Source::tcp(0, 80), false, second));
        assert_eq!(pod.run("sleep=15&replaces=sleep", 9).outcome, outcome, "{arrivals:?}");
    }
}

#[test]
fn only_the_labels_hooks_end_one_another_and_a_restart_only_on_evidence() {
    let ends_twins = |query, second, is_terminating| {
        let (mut wait, facts) = (Wait::new(call(query)), HookFacts { is_terminating, ..deleted() });
        Pod::default().look(&mut wait, &facts, second);
        wait.record(GateRun::default()).ends_twins(is_terminating)
    };
    assert!(ends_twins("replaces=nothing", 0, true) && !ends_twins("", 0, true));
    assert!(ends_twins("replaces=sleep", 15, true) && !ends_twins("replaces=sleep", 15, false));
    let (pod, twin_ended) =
        (Pod::listening(&[80]), HookFacts { has_twin_ended: true, ..deleted() });
    let is_answered = |query| pod.look(&mut Wait::new(call(query)), &twin_ended, 0) == Next::Answer;
    assert_eq!(["replaces=sleep", ""].map(is_answered), [true, false]);
}

#[test]
fn the_failures_are_those_of_clients() {
    let (pod, endings) = (Pod::default(), Endings::default());
    let end = |source, last_ns, ending| pod.tables().note_end(&endings, source, last_ns, ending);
    // Each source has refused a number of connections that tells it from the others.
    let sources = [(0, 80), (KUBELET, 80), (5, 80), (0, 9090), (0, 81), (0, 15008), (0, 9755)];
    for (number, (cgroup, port)) in sources.into_iter().enumerate() {
        (0..1 << number).for_each(|_| pod.arrive(Source::tcp(cgroup, port), true, 1));
    }
    let known = Scope { kubelet_cgroup: KUBELET, gate_port: 9755, ..Scope::default() };
    let failures = |scope: Scope| Failures::of(pod.tables(), &endings, &scope, at(100));
    let refused =
        |scope| Some(failures(scope)).map_or(0, |it| it.connections_refused + it.refusals_in_doubt);
    let hinted = |hints| Scope { hints, ..known.clone() };
    let named = || Scope { hook_ports: vec![80], ..known.clone() };
    assert_eq!(refused(known.clone()), 0b11_1101);
    assert_eq!(refused(Scope { kubelet_cgroup: 0, ..known.clone() }), 0b11_1001);
    assert_eq!(refused(hinted(PortHints { is_ambient: true, ..PortHints::default() })), 0b1_1101);
    let metrics = || {
        hinted(PortHints { side_ports: vec![9090], scraped_port: Some(81), ..PortHints::default() })
    };
    assert_eq!(refused(metrics()), 0b11_0101);
    pod.tables().note_received(Source::tcp(0, 9090), &[1; 4], Received::Request, at(1).as_nanos());
    assert_eq!((refused(metrics()), refused(named())), (0b11_1101, 0b101));

    let (tls, http2) = (Some(heard::Protocol::Tls), Some(heard::Protocol::Http2));
    end(
        Source::tcp(0, 9090),
        at(7).as_nanos(),
        Ending { protocol: Some(heard::Protocol::Http1), ..Ending::default() },
    );
    end(Source::tcp(0, 81), 0, Ending { requests_cut: 3, protocol: http2, ..Ending::default() });
    end(
        Source::tcp(0, 15008),
        0,
        Ending { requests_cut: 0, is_connection_cut: true, is_unread: true, protocol: tls },
    );
    pod.tables().note_datagram(53, &[1; 4], at(1).as_nanos());
    let expected = Failures {
        requests_dropped: 0,
        requests_cut: 3,
        connections_refused: 0b1000,
        refusals_in_doubt: 0b11_0101,
        doubts: vec![Doubt::Refusals, Doubt::Unreadable],
        connections_cut: 1,
        protocols: vec![Protocol::Http1, Protocol::Http2, Protocol::Tls, Protocol::Udp],
        cut_protocols: vec![Protocol::Http2, Protocol::Tls],
        last_used: Some(at(7)),
    };
    assert_eq!(failures(named()), expected);
    // A client of gRPC may have dialled again for no call.
    pod.tables().note_received(Source::tcp(0, 9090), &[1; 4], Received::Call, at(1).as_nanos());
    assert_eq!(failures(named()).connections_refused, 0);
    pod.tables().note_refused_datagram(53);
    assert_eq!(failures(named()).cut_protocols.last(), Some(&Protocol::Udp));
}
