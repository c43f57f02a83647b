//! The reader of HTTP/1, fed by hand. The node layer feeds it through the kernel.

use drain_wire::{
    endings::Read,
    heard::Protocol,
    http1::{Chance, Http1State, Patch, Received, ScrapePath, Stage},
    payload::Slice,
    proxy,
};

const GET: &str = "GET / HTTP/1.1\r\nHost: shop\r\n\r\n";
const DATE: &str = "Date: Fri, 25 Dec 2026 09:00:00 GMT";
const OPEN_ENDED: Stage = Stage::Answering { is_open_ended: true };

/// Both wrap within each conversation.
const FIRST: [u32; 2] = [u32::MAX - 20, u32::MAX - 40];

fn receive(state: &Http1State, seq: u32, bytes: &[u8]) -> Option<Received> {
    let own_path = ScrapePath::new(" stats/all?format=text\n");
    state.receive(|| {
        state.skip_proxy_header(seq, || proxy::header_length_in(bytes));
        while state.read_request(&Slice { seq, bytes }, || own_path.as_ref()) {}
    })
}

/// The client speaks first, and then they take turns. Each segment comes twice, as if it had been
/// lost. Gives the stage at the end, and the lines that may be overwritten.
fn follow(turns: &[&str], segment_size: usize) -> (Option<Stage>, Vec<String>) {
    let (state, sent, lines) = converse(turns, segment_size);
    (state.stage(sent[0].into(), sent[1].into()), lines)
}

/// Also gives the bytes that each side has sent.
fn converse(turns: &[&str], segment_size: usize) -> (Http1State, [u32; 2], Vec<String>) {
    let (state, mut sent, mut lines) = (Http1State::default(), [0; 2], Vec::new());
    state.begin(FIRST[0], FIRST[1]);
    for (turn, text) in turns.iter().enumerate() {
        for bytes in text.as_bytes().chunks(segment_size) {
            let [ack, seq] = [0, 1].map(|side| FIRST[side].wrapping_add(sent[side]));
            for _ in 0..2 {
                let read = || while state.read_response(&Slice { seq, bytes }) {};
                if turn % 2 == 0 {
                    receive(&state, ack, bytes);
                } else if let Some(Chance::Overwrite(line)) = state.send(seq, ack, read) {
                    let found = &bytes[line.seq.wrapping_sub(seq) as usize..];
                    lines.push(String::from_utf8_lossy(&found[..line.length as usize]).into());
                }
            }
            sent[turn % 2] += bytes.len() as u32;
        }
    }
    (state, sent, lines)
}

fn head(status: u16, headers: &[&str]) -> String {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    format!("HTTP/1.1 {status} Reason\r\n{headers}\r\n")
}

#[test]
fn the_stage_is_the_same_however_the_bytes_are_split() {
    let empty = head(200, &["Content-Length: 0"]);
    let sized = head(200, &[&format!("Set-Cookie: {}", "x".repeat(200)), "content-LENGTH:3"]);
    let chunked =
        head(200, &["Transfer-Encoding: Chunked"]) + "A;name=value\r\n\r\n0\r\n\r\nabc\r\n";
    let upload = "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    let (idle, asking) = (Some(Stage::Idle), Some(Stage::Asking));
    for (turns, expected) in [
        (&[GET][..], asking),
        (&["GE"], None),
        (&[GET, &empty], idle),
        (&[GET, &empty, GET], asking),
        (&[&GET.repeat(2), &empty], asking),
        (&[&GET.repeat(2), &empty.repeat(2)], idle),
        (&[&GET.repeat(65)], None),
        (&[GET, &sized], Some(Stage::Answering { is_open_ended: false })),
        (&[GET, &(sized.clone() + "abc")], idle),
        (&[GET, &(sized.clone() + "abcd")], None),
        (&["HEAD / HTTP/1.1\r\n\r\n", &sized], idle),
        (&[GET, &head(304, &["Content-Length: 9"])], idle),
        (&[GET, &chunked], Some(OPEN_ENDED)),
        (&[GET, &chunked, "", "0\r\nTrailer: 1\r\n\r\n"], idle),
        (&[GET, &(head(200, &[]) + &empty)], Some(OPEN_ENDED)),
        (&[upload, &head(100, &[])], asking),
        (&[upload, &head(100, &[]), "body"], asking),
        (&[upload, &empty, "bo"], asking),
        (&[upload, &head(100, &[]), "body\r\n", &empty], idle),
        (&["GET / HTTP/1.0\n\n", "HTTP/1.0 204 \n\n"], idle),
        (&[GET, &head(101, &[])], None),
        (&["CONNECT shop:80 HTTP/1.1\r\n\r\n", &head(200, &[])], None),
        (&["PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"], None),
        (&["GET key\r\n", "$3\r\nabc\r\n"], None),
        (&["", &empty], None),
        (&[GET, "HTTP/1.1 20: \r\n\r\n"], None),
        (&[GET, "HTTP/1.1 2:0 \r\n\r\n"], None),
        (&[GET, "HTTP/1.1 099 \r\n\r\n"], None),
        (&[GET, &head(299, &["Content-Length: 0"])], idle),
        (&[GET, &head(200, &["Content-Length:"])], None),
        (&[GET, &head(200, &["Content-Length: 1a"])], None),
        (&[GET, &(head(200, &["Transfer-Encoding: chunked"]) + "1\nx")], None),
        (&[GET, &(head(200, &["Transfer-Encoding: chunked"]) + ";\r\n")], None),
        (&[GET, &(head(200, &["Transfer-Encoding: chunked"]) + "1\r\nxy\r\n")], None),
        (&[&format!("GET / HTTP/1.0\n\nGET /{} HTTP/1.0\r\n\n", "x".repeat(48))], asking),
        (&[GET, &empty, "PROXY TCP4\r\n"], None),
        (&["DELETE / HTTP/1.1\r\n\r\nPATCH / HTTP/1.1\r\n\r\nOPTIONS * HTTP/1.1\r\n\r\n"], asking),
        (
            &[
                &[GET, "HEAD / HTTP/1.1\r\n\r\n", GET].concat(),
                &[&sized, "abc", &sized, &sized, "abc"].concat(),
            ],
            idle,
        ),
        (
            &[
                "HEAD / HTTP/1.1\r\n\r\n",
                &sized,
                &GET.repeat(64),
                &(sized.clone() + "abc").repeat(64),
            ],
            idle,
        ),
        (&[GET, &head(200, &["Content-Length: 0", "Transfer-Encoding: chunked"])], None),
        (&[GET, &head(200, &["Content-Length: 0, 0"])], None),
        (&[GET, &head(200, &["Transfer-Encoding: gzip, chunked"])], None),
    ] {
        for size in (1..=80).chain([10_000]) {
            assert_eq!(follow(turns, size).0, expected, "{turns:?} in segments of {size}");
        }
    }
}

#[test]
fn a_line_is_offered_only_when_there_is_no_doubt() {
    const KEEP: &str = "connection: Keep-Alive";

    let bare = |headers: &[&str]| head(204, headers);
    let inner = bare(&[KEEP]);
    let wrapped = head(200, &[&format!("Content-Length: {}", inner.len())]);
    let upload = "POST / HTTP/1.1\r\nContent-Length: 4\r\n\r\n";
    for (turns, expected) in [
        (&[GET, &bare(&[DATE])][..], &[DATE][..]),
        (&[GET, &bare(&[DATE, KEEP])], &[KEEP]),
        (&[GET, &bare(&[KEEP, DATE])], &[KEEP]),
        (&[GET, &(head(103, &[KEEP]) + &bare(&[DATE]))], &[DATE]),
        (&[&GET.repeat(2), &(bare(&[KEEP]) + &bare(&[DATE]))], &[DATE]),
        (&[GET, &bare(&[])], &[]),
        (&[GET, &bare(&["Date: 0"])], &[]),
        (&[GET, &bare(&["Date: 0123456789"])], &["Date: 0123456789"]),
        (&[GET, &bare(&["Date: 012345678"])], &[]),
        (&[GET, &bare(&["Connection:keep-alive"])], &["Connection:keep-alive"]),
        (&[GET, &bare(&[DATE, "Connection: close"])], &[]),
        (&[GET, &bare(&[DATE, "Connection: keep-alive, Upgrade"])], &[]),
        (&[GET, &bare(&[KEEP, KEEP])], &[]),
        (&[GET, &bare(&[DATE, " folded"])], &[]),
        (&[GET, &bare(&[DATE]).replace("1.1", "1.0")], &[]),
        (&[GET, &format!("HTTP/1.1 204 \r\n{DATE}\r\n"), "", "\r\n"], &[]),
        (&[GET, "HTTP/1.1 204 \r\nDa", "", &format!("{}\r\n\r\n", &DATE[2..])], &[]),
        (&[GET, &head(101, &[DATE]), GET, &inner], &[]),
        (&[&GET.repeat(2), &wrapped, "", &inner], &[]),
        (&[upload, &bare(&[DATE])], &[]),
        (&[GET, &head(401, &[DATE, "Content-Length: 0"]), GET, &bare(&[KEEP])], &[KEEP]),
        (&[GET, &head(407, &[KEEP, "Content-Length: 0"])], &[]),
        (&["GET /metrics HTTP/1.1\r\n\r\n", &bare(&[DATE]), GET, &bare(&[KEEP])], &[KEEP]),
    ] {
        assert_eq!(follow(turns, 10_000).1, expected, "{turns:?}");
    }
}

#[test]
fn bytes_that_were_not_seen_make_the_connection_unknown() {
    let read = GET.len() as u32;
    let asked = || {
        let state = Http1State::default();
        state.begin(0, 0);
        receive(&state, 0, GET.as_bytes());
        receive(&state, read + 1, GET.as_bytes());
        state
    };
    assert_eq!(asked().stage(read.into(), 0), Some(Stage::Asking));
    assert_eq!([asked().stage((read + 1).into(), 0), asked().stage(read.into(), 1)], [None; 2]);
    assert!(asked().begin_segment(0, read));
    assert!(!asked().begin_segment(1, read) && !asked().begin_segment(0, read + 2));
}

#[test]
fn a_segment_that_finds_its_direction_busy_is_never_changed_later() {
    let state = Http1State::default();
    state.begin(0, 0);
    state.receive(|| assert_eq!(receive(&state, 0, GET.as_bytes()), None));
    assert_eq!(state.asked(), 0);
    state.send(0, 0, || assert_eq!(state.send(0, 0, || unreachable!()), None));
    assert!(!state.is_http());
}

#[test]
fn monitoring_is_known_by_its_bytes() {
    let get = |target: &str| format!("GET {target} HTTP/1.1\r\nHost: pod\r\n\r\n");
    let from = |method: &str, agent: &str| format!("{method} / HTTP/1.1\r\n{agent}\r\n\r\n");
    let long = "x".repeat(80);
    let monitoring = [
        get("/metrics"),
        get("/q/metrics?name[]=up"),
        get(&format!("/metrics?{long}")),
        get("/actuator/prometheus"),
        get(&format!("/{}/metrics", &long[..40])),
        get("/stats/all"),
        from("GET", "User-Agent: Prometheus/3.1.0"),
        from("GET", &format!("user-agent: ELB-HealthChecker/2.0 {long}")),
        get("/metrics") + &from("GET", "User-Agent: kube-probe/1.34"),
    ];
    let clients = [
        get("/"),
        get("/metrics/job/backup"),
        get("/biometrics"),
        get("/?next=/metrics"),
        get("/stats/allergies"),
        get("/stats/al"),
        // Its path was not kept whole.
        get(&format!("/{}/metrics", &long[..55])),
        get("/metrics").replace("GET", "PUT"),
        from("POST", "User-Agent: Prometheus/3.1.0"),
        from("GET", "User-Agent: Mozilla/5.0 Prometheus/3.1.0"),
        get("/") + &get("/metrics"),
        "GET /ready HTTP/1.1\r\n".to_owned(),
    ];
    let others = ["\x16\x03\x01".to_owned(), "GET /metr".to_owned()];
    for (texts, expected) in [
        (&monitoring[..], Received::Monitoring),
        (&clients, Received::Request),
        (&others, Received::Other),
    ] {
        for text in texts {
            let state = Http1State::default();
            state.begin(0, 0);
            assert_eq!(receive(&state, 0, text.as_bytes()), Some(expected), "{text}");
            assert_eq!(receive(&state, 0, text.as_bytes()), None, "{text}");
            assert_eq!(state.is_monitor(), expected == Received::Monitoring);
        }
    }
    assert_eq!(["/", " ", &long].map(ScrapePath::new), [None; 3]);
}

#[test]
fn a_close_cuts_a_request_only_on_evidence() {
    use Protocol::{Http1, Other, Stream};

    let cut = |protocol, cut| Read::Requests { protocol, cut };
    let (sized, chunked) =
        (head(200, &["Content-Length: 3"]), head(200, &["Transfer-Encoding: chunked"]));
    // With the bytes that the pod has written and not sent, and those that it has got unseen.
    for (turns, unsent, unseen, expected) in [
        (&[GET][..], 0, 0, cut(Http1, 1)),
        (&[GET], 1, 0, Read::Unreadable(Http1)),
        (&[GET], 0, 1, Read::Unreadable(Other)),
        (&[GET, &head(100, &[])], 0, 0, cut(Http1, 1)),
        (&[GET, &sized], 0, 0, cut(Http1, 1)),
        (&[GET, &(sized.clone() + "abc")], 1, 0, cut(Http1, 0)),
        (&[GET, &chunked], 0, 0, cut(Stream, 1)),
        (&[GET, &head(200, &[])], 0, 0, Read::Unreadable(Stream)),
        (&["GET /metrics HTTP/1.1\r\n\r\n"], 0, 0, cut(Http1, 0)),
        (&["hello\r\n"], 0, 0, Read::Unreadable(Other)),
    ] {
        let (state, [received, sent], _) = converse(turns, 10_000);
        state.netns_cookie.set(1);
        let read = state.read_at(FIRST[1].wrapping_add(sent + unsent), (received + unseen).into());
        assert_eq!(read, expected, "{turns:?}");
    }
    assert_eq!(Http1State::default().read_at(0, 0), Read::Nothing);
}

#[test]
fn a_changed_line_stays_changed_until_it_is_acknowledged() {
    let (state, line) = (converse(&[GET], 10_000).0, Patch { seq: u32::MAX - 3, length: 18 });
    assert!(
        state.began_at(FIRST[0], FIRST[1])
            && !state.began_at(0, FIRST[1])
            && !state.began_at(FIRST[0], 0)
    );
    assert_eq!(
        [state.overwrite(line), state.overwrite(line), state.note_told()],
        [true, false, false]
    );
    let changed = |seq, length: usize| {
        let mut bytes = vec![b'.'; length];
        let write = |offset, byte| bytes.get_mut(offset as usize).map(|place| *place = byte);
        state.patch().apply(seq, length as u32, write).unwrap();
        String::from_utf8(bytes).unwrap()
    };
    state.forget_acknowledged(13);
    assert_eq!([changed(u32::MAX - 4, 20), changed(0, 10)], [".Connection:  close.", "ection:  c"]);
    state.forget_acknowledged(14);
    assert_eq!(changed(0, 3), "...");
}

#[test]
fn a_response_says_whether_it_had_a_line_to_change() {
    for (headers, lacks_line) in [
        (&[][..], true),
        (&[DATE], false),
        (&["Connection: close"], false),
        (&["Connection: Upgrade"], true),
    ] {
        let state = converse(&[GET, &head(204, headers)], 10_000).0;
        assert_eq!((state.lacks_line(), state.answered()), (lacks_line, 1), "{headers:?}");
    }
}

#[test]
fn a_bodys_segments_may_come_in_any_order_but_none_from_beyond_it() {
    let upload = "POST / HTTP/1.1\r\nContent-Length: 10\r\n\r\n";
    for (gap, is_read) in [(6, true), (10, true), (11, false)] {
        let (state, [received, _], _) = converse(&[upload], 10_000);
        receive(&state, FIRST[0].wrapping_add(received + gap), b"\r\n\r\n");
        assert_eq!(state.is_between_requests(), is_read, "{gap}");
    }
}

#[test]
fn a_header_is_inserted_only_where_nothing_can_be_overwritten_and_nothing_is_in_doubt() {
    let (bare, interim) = (head(204, &["Server: x"]), head(100, &[]));
    let insert = |before| Some(Chance::Insert { before });
    let long_reason = |length| bare.replace("Reason", &"x".repeat(length));
    for (requests, segments, expected) in [
        (GET, vec![bare.clone()], insert(21)),
        (GET, vec![interim.clone() + &bare], insert(44)),
        (GET, vec![interim.clone(), bare.clone()], insert(21)),
        (GET, vec![bare[..5].into(), bare[5..].into()], insert(16)),
        (GET, vec![long_reason(49)], insert(64)),
        (GET, vec![head(204, &[&format!("{DATE}{:20}", "")])], insert(21)),
        (GET, vec![long_reason(50)], None),
        (GET, vec![interim], None),
        (GET, vec![bare[..21].into(), bare[21..].into()], None),
        (GET, vec![bare.clone(), String::new()], None),
        (GET, vec![bare.replace("1.1", "1.0")], None),
        (GET, vec![head(401, &[])], None),
        (GET, vec![head(204, &["Connection: close"])], None),
        (GET, vec![head(204, &["Connection: Upgrade"])], None),
        (&GET.repeat(2), vec![bare.clone()], None),
        ("GET /metrics HTTP/1.1\r\n\r\n", vec![bare.clone()], None),
    ] {
        let (state, [received, _], _) = converse(&[requests], 10_000);
        let (mut seq, ack, mut last) = (FIRST[1], FIRST[0].wrapping_add(received), None);
        for bytes in segments.iter().map(String::as_bytes) {
            last = state.send(seq, ack, || while state.read_response(&Slice { seq, bytes }) {});
            seq = seq.wrapping_add(bytes.len() as u32);
        }
        assert_eq!(last, expected, "{segments:?}");
    }
}

#[test]
fn a_proxy_header_is_no_arrival_and_what_follows_it_is_read_as_ever() {
    for header in
        ["PROXY TCP4 192.0.2.1 10.0.0.2 1 80\r\n", "\r\n\r\n\0\r\nQUIT\n!\x11\0\x04\n\n\n\n"]
    {
        let (length, answer) = (header.len() as u32, head(204, &[DATE]));
        for turns in [&[&[header, GET].concat(), &*answer][..], &[header, "", GET, &answer]] {
            assert_eq!(follow(turns, 10_000), (Some(Stage::Idle), vec![DATE.to_owned()]));
        }
        assert_eq!(follow(&[GET, &answer, &[header, GET].concat()], 10_000).0, None);
        assert_eq!(follow(&[header], 10_000).0, None);
        for (next, expected) in [(GET, Received::Request), ("\x16\x03\x01", Received::Other)] {
            let state = Http1State::default();
            state.begin(0, 0);
            assert_eq!(receive(&state, 0, header.as_bytes()), None);
            assert_eq!([0, length].map(|seq| state.proxy_header_before(seq)), [None, Some(length)]);
            assert_eq!(receive(&state, length, next.as_bytes()), Some(expected));
        }
    }
}
