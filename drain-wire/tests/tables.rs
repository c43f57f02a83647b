//! What each event does to a pod's tables.

use drain_wire::{
    Address,
    arrivals::{Arrivals, Source},
    clients::{Clients, Crowd},
    endings::{Close, Ending, Endings, Read},
    heard::{Heard, Protocol},
    http1::{Http1State, Received},
    inner::InnerConnections,
    payload::Slice,
    pod::Tables,
};
use zerocopy::FromZeros;

const MS: u64 = 1_000_000;
const START: u64 = 1_000_000 * MS;
const WEB: Source = Source { cgroup: 0, port: 80, is_udp: false };

#[derive(Default)]
struct Pod(Arrivals, Clients);

impl Pod {
    fn tables(&self) -> Tables<'_> {
        Tables { arrivals: &self.0, clients: Some(&self.1), crowd: None }
    }

    fn ask(&self, address: Address, millis: u64) {
        self.tables().note_received(WEB, &address, Received::Request, START + millis * MS);
    }

    /// Answers one more request on the connection, and says whether it has been told to close.
    fn answer(&self, state: &Http1State, millis: u64) -> bool {
        let request = b"GET / HTTP/1.1\r\n\r\n";
        let response = b"HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n";
        let [asked, answered] =
            [request.len(), response.len()].map(|length| length as u32 * state.asked());
        state.receive(
            || while state.read_request(&Slice { seq: asked, bytes: request }, || None) {},
        );
        let read = || while state.read_response(&Slice { seq: answered, bytes: response }) {};
        let chance = state.send(answered, asked + request.len() as u32, read).unwrap();
        self.tables().offer_close(WEB, &[1; 4], state, chance, START + millis * MS);
        state.was_sent_close()
    }
}

fn connection() -> Http1State {
    let state = Http1State::default();
    state.begin(0, 0);
    state
}

#[test]
fn each_source_has_a_tally_until_only_the_shared_one_is_left() {
    let pod = Pod::default();
    let tcp = (1..=13).map(|port| Source::tcp(0, port));
    let sources =
        Vec::from_iter([Source::udp(40_000), Source::tcp(7 << 32 | 9, 1)].into_iter().chain(tcp));
    for &source in sources.iter().chain(&sources).chain(&[WEB, Source::udp(1), Source::tcp(1, 1)]) {
        pod.tables().note_connection(source, &[1; 4], false, START);
    }
    assert_eq!(Vec::from_iter(pod.0.tallies.iter().filter_map(|tally| tally.source())), sources);
    assert_eq!(
        (sources[0].port, sources[1].cgroup, pod.0.tallies[15].connections.get()),
        (32_768, 9, 3)
    );
    assert_eq!(Vec::from_iter(pod.0.tcp_ports())[..3], [1, 1, 2]);
}

#[test]
fn a_monitors_connections_are_no_arrivals_and_count_only_once_it_is_a_client_too() {
    let (pod, from) = (Pod::default(), [1; 4]);
    let connect = |millis: u64| {
        pod.tables().note_connection(WEB, &from, true, START + millis * MS);
        let tally = &pod.0.tallies[0];
        (tally.connections.get(), tally.refused.get(), (tally.last_ns.get() - START) / MS)
    };
    assert_eq!(connect(1), (1, 1, 1));
    pod.tables().note_received(WEB, &from, Received::Monitoring, START + 2 * MS);
    assert_eq!(connect(3), (1, 1, 1));
    pod.tables().note_received(WEB, &from, Received::Other, START + 4 * MS);
    assert_eq!((connect(5), pod.1.requests[0].is_empty()), ((2, 2, 4), true));
    pod.ask(from, 6);
    assert!(pod.1.requests[0].is_only_http1());
}

#[test]
fn traffic_begins_anew_after_a_minute_of_silence_which_is_no_pause() {
    for (millis, began, pause) in [(59_999, 0, 59_999), (60_000, 60_000, 0)] {
        let pod = Pod::default();
        [0, millis].into_iter().for_each(|at| pod.ask([1; 4], at));
        let (tally, now) = (&pod.0.tallies[0], START + millis * MS);
        assert_eq!(
            (pod.1.traffic_began_ns[0].get(), tally.pauses.longest_ms(now)),
            (START + began * MS, pause)
        );
    }
}

#[test]
fn clients_are_told_apart_by_each_part_of_their_address_until_the_table_is_full() {
    for part in 0..4 {
        let pod = Pod::default();
        let crowd = |numbers: std::ops::Range<u32>, millis| {
            for number in numbers {
                pod.ask(
                    std::array::from_fn(|index| if index == part { number } else { u32::MAX }),
                    millis,
                );
            }
            let is_recent = |last_ns| last_ns == START + millis * MS;
            (
                pod.1.peers.iter().filter(|peer| is_recent(peer.last_ns.get())).count(),
                pod.1.full_ns.get(),
            )
        };
        assert_eq!([crowd(0..80, 0), crowd(0..80, 1)], [(80, 0); 2]);
        assert_eq!(crowd(0..2000, 2), (128, START + 2 * MS));
        assert_eq!(crowd(3000..3001, 60_001), (0, START + 60_001 * MS));
        assert_eq!(crowd(3000..3080, 60_002), (80, START + 60_001 * MS));
    }
}

#[test]
fn a_client_that_keeps_coming_back_has_each_new_connection_spared_for_a_second() {
    let pod = Pod::default();
    let told = |count, millis| (0..count).filter(|_| pod.answer(&connection(), millis)).count();
    assert_eq!([told(60, 0), told(60, 1000), told(60, 1999)], [60, 60, 3]);
    assert_eq!([told(1, 3998), told(1, 5997), told(1, 7997), told(70, 7998)], [0, 0, 1, 62]);
    let spared = connection();
    assert_eq!([8000, 8900, 9300].map(|millis| pod.answer(&spared, millis)), [false, false, true]);
    assert_eq!(pod.0.tallies[0].sent_close.get(), 187);
}

#[test]
fn inner_connections_are_known_by_port() {
    let inner = InnerConnections::default();
    [8080, 126].into_iter().for_each(|port| inner.note(port, true));
    assert_eq!(
        [8080, 8081, 8001, 125, 126].map(|port| inner.may_have_gone_to(port)),
        [true, false, false, false, true]
    );
    assert!(!inner.has_used_pod_address.get());
    inner.note(1, false);
    assert!(inner.has_used_pod_address.get());
}

#[test]
fn early_endings_count_only_if_they_are_the_last_burst_and_reach_the_deletion() {
    const SECOND: u64 = 1_000_000_000;

    let cut_since = |since_ns| {
        let (pod, endings) = (Pod::default(), Endings::default());
        for (at_ns, requests_cut) in
            [(5 * SECOND, 1), (8 * SECOND, 2), (9 * SECOND, 4), (20 * SECOND, 0)]
        {
            let ending =
                Ending { requests_cut, protocol: Some(Protocol::Http2), ..Ending::default() };
            pod.tables().note_early_end(&endings, WEB, ending, at_ns);
        }
        endings.count_early(&pod.0, since_ns);
        (pod.0.tallies[0].cut.get(), endings.tallies[0].cut.has(Protocol::Http2))
    };
    assert_eq!([0, 9 * SECOND, 9 * SECOND + 1].map(cut_since), [(6, true), (6, true), (0, false)]);
}

#[test]
fn each_tally_keeps_the_protocols_that_were_used_and_cut() {
    use Protocol::*;

    let (pod, endings, all) =
        (Pod::default(), Endings::default(), [Http1, Http2, Tls, Stream, Other]);
    pod.tables().note_told(Source::udp(1));
    for (protocol, requests_cut, is_connection_cut) in
        [(Http1, 0, false), (Http2, 2, false), (Other, 0, true)]
    {
        pod.tables().note_end(
            &endings,
            WEB,
            9 - u64::from(requests_cut),
            Ending {
                requests_cut,
                is_connection_cut,
                is_unread: is_connection_cut,
                protocol: Some(protocol),
            },
        );
    }
    let (tally, end) = (&pod.0.tallies[1], &endings.tallies[1]);
    assert_eq!(
        all.map(|one| (end.used.has(one), end.cut.has(one))),
        [(true, false), (true, true), (false, false), (false, false), (true, true)]
    );
    assert_eq!((tally.cut.get(), tally.last_sent_ns.get(), end.connections_cut.get()), (2, 9, 1));
    for read in all
        .into_iter()
        .flat_map(|protocol| [Read::Unreadable(protocol), Read::Requests { protocol, cut: 3 }])
    {
        assert_eq!(Read::unpack(read.pack()), read);
    }
    [80, 81].into_iter().for_each(|port| endings.note_http1_port(port));
    assert_eq!([80, 81, 96].map(|port| endings.is_http1_port(port)), [true, true, false]);
}

#[test]
fn each_method_and_each_start_of_http2_is_heard() {
    for (start, expected) in [
        (b"PUT /a HT", Protocol::Http1),
        (b"HEAD /a H", Protocol::Http1),
        (b"PATCH /a ", Protocol::Http1),
        (b"DELETE /a", Protocol::Http1),
        (b"OPTIONS /", Protocol::Http1),
        (b"PRI * HTT", Protocol::Http2),
        (b"\0\0\x20\x01\x01\0\0\0\x07", Protocol::Other),
        (b"\0\0\x20\x01\x04\0\0\0\x02", Protocol::Other),
    ] {
        assert_eq!(Heard::default().note(*start, 0, 1), expected, "{start:?}");
    }
}

#[test]
fn a_guess_has_its_limits_in_time_and_names_what_was_heard() {
    let (get, tls, other) = (*b"GET / HTT", *b"\x17\x03\x03 body.", [1; 9]);
    let cut =
        |protocol| Ending { requests_cut: 0, is_connection_cut: true, is_unread: true, protocol };
    let clean = |protocol| Ending { protocol: Some(protocol), ..Ending::default() };
    let goodbye = Ending { is_unread: true, ..clean(Protocol::Other) };
    // The milliseconds since the client spoke, and since the pod did if it has answered.
    for (start, read, heard_ago, sent_ago, expected) in [
        (other, Read::Nothing, 249, None, goodbye),
        (other, Read::Nothing, 250, None, cut(Some(Protocol::Other))),
        (other, Read::Nothing, 900, Some(24), goodbye),
        (other, Read::Nothing, 900, Some(25), cut(Some(Protocol::Other))),
        (get, Read::Nothing, 900, Some(700), clean(Protocol::Http1)),
        (get, Read::Nothing, 900, Some(699), cut(None)),
        (tls, Read::Unreadable(Protocol::Other), 900, None, cut(Some(Protocol::Tls))),
        (get, Read::Unreadable(Protocol::Stream), 900, Some(90), cut(Some(Protocol::Stream))),
        (
            get,
            Read::Requests { protocol: Protocol::Http1, cut: 0 },
            900,
            None,
            clean(Protocol::Http1),
        ),
    ] {
        let heard = Heard::default();
        heard.note(start, 0, START - heard_ago * MS);
        let (written, last_sent_ns) = sent_ago.map_or((0, 0), |ago| (1, START - ago * MS));
        let close = Close { written, last_sent_ns, now_ns: START, ..Close::default() };
        assert_eq!(
            Ending::of(&close, read, &heard, false),
            expected,
            "{start:?} {heard_ago} {sent_ago:?}"
        );
        let by_peer = Ending::of(&Close { is_by_peer: true, ..close }, read, &heard, false);
        assert_eq!(by_peer, Ending { is_unread: start == tls, ..clean(heard.protocol().unwrap()) });
    }
    let close = Close { has_unsent: true, is_abrupt: true, now_ns: START, ..Close::default() };
    assert_eq!(Ending::of(&close, Read::Nothing, &Heard::default(), false), cut(None));
    assert_eq!(
        Ending::of(
            &close,
            Read::Requests { protocol: Protocol::Http1, cut: 0 },
            &Heard::default(),
            false
        ),
        Ending::default()
    );
}

#[test]
fn the_crowd_keeps_the_pauses_of_five_pods_with_5000_clients_each_and_says_when_it_is_full() {
    let (crowd, pods) = (Crowd::new_box_zeroed().unwrap(), [(); 6].map(|()| Pod::default()));
    let ask = |number: usize, client: u32, millis: u64| {
        let tables = Tables { crowd: Some((&crowd, number as u64)), ..pods[number].tables() };
        let address = [0, 0, 0xffff, 0x0a00_0000 + client].map(u32::to_be);
        tables.note_received(WEB, &address, Received::Request, START + millis * MS);
    };
    let expected_ms = |pod: &Pod| pod.1.sums[0].crowd_expected_ns.get().saturating_sub(START) / MS;
    (0..5).for_each(|number| (0..5000).for_each(|client| ask(number, client, 0)));
    // It comes again when its pod's own table has room, and the other pods' clients are not it.
    ask(0, 4999, 50_000);
    ask(0, 4999, 61_000);
    assert_eq!([&pods[0], &pods[1]].map(expected_ms), [121_000, 0]);
    assert!(pods.iter().all(|pod| pod.1.full_ns.get() == 0));
    (0..70_000).for_each(|client| ask(5, client, 62_000));
    assert_eq!(pods[5].1.full_ns.get(), START + 62_000 * MS);
}
