//! Each client must read exactly what its server wrote, with `Connection: close` after one status
//! line. It ignores that, so that more is sent on the shifted connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use fastrand::Rng;

use super::{Dial, Ends, on_a_bad_network};

const HEADER: &str = "Connection: close\r\n";
const GET: &str = "GET / HTTP/1.1\r\n\r\n";

/// A client that makes many new connections is left alone for a second at a time.
const PAUSE: Duration = Duration::from_millis(200);
const MOST_TURNS: usize = 1000;

/// What the client says, in one segment, and what the server then does.
struct Turn {
    request: &'static str,
    responses: Vec<Response>,
}

struct Response {
    status_line: String,
    /// It never begins as the header does.
    rest: Vec<u8>,
    may_close: bool,
}

impl Response {
    fn new(rng: &mut Rng, has_body: bool) -> Self {
        let reason = "r".repeat(rng.usize(..50));
        let padding = "p".repeat(if rng.u8(..4) == 0 { rng.usize(..2500) } else { 0 });
        let longest = if rng.u8(..6) == 0 { 12_000 } else { 600 };
        let mut body = b"HTTP/1.1 200 OK\r\n\r\n".to_vec();
        body.extend((0..rng.usize(..longest)).map(|_| rng.u8(..)));
        let framing = if rng.bool() {
            format!("Content-Length: {}", body.len())
        } else {
            let chunk =
                |it: &[u8]| [format!("{:x}\r\n", it.len()).as_bytes(), it, b"\r\n"].concat();
            body = body.chunks(rng.usize(50..3000)).chain([&[][..]]).flat_map(chunk).collect();
            "Transfer-Encoding: chunked".to_owned()
        };
        let mut rest = format!("X-Padding: {padding}\r\n{framing}\r\n\r\n").into_bytes();
        rest.extend(body.into_iter().filter(|_| has_body));
        Self { status_line: format!("HTTP/1.1 200 {reason}\r\n"), rest, may_close: true }
    }

    fn interim() -> Self {
        let status_line = "HTTP/1.1 100 Continue\r\n".to_owned();
        Self { status_line, rest: b"\r\n".to_vec(), may_close: false }
    }
}

fn turns(seed: u64) -> impl Iterator<Item = Turn> {
    let mut rng = Rng::with_seed(seed);
    let next = move || {
        let turn = |request, responses| Turn { request, responses };
        let (kind, mut response) = (rng.u8(..6), |has_body| Response::new(&mut rng, has_body));
        match kind {
            0 => vec![turn("HEAD / HTTP/1.1\r\n\r\n", vec![response(false)])],
            1 => vec![
                turn(
                    "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n",
                    vec![Response::interim()],
                ),
                turn("x", vec![response(true)]),
            ],
            2 => {
                let first = Response { may_close: false, ..response(true) };
                vec![turn(
                    "GET /1 HTTP/1.1\r\n\r\nGET /2 HTTP/1.1\r\n\r\n",
                    vec![first, response(true)],
                )]
            }
            _ => vec![turn(GET, vec![response(true)])],
        }
    };
    std::iter::repeat_with(next).flatten().take(MOST_TURNS)
}

/// The first request has the seed. Its answer closes nothing, and shows that a header may be needed.
fn serve(stream: TcpStream, _: bool) {
    let (mut reader, mut first) = (BufReader::new(&stream), String::new());
    (0..2).for_each(|_| _ = reader.read_line(&mut first).unwrap());
    let seed: u64 = first.split([' ', '/']).nth(2).unwrap().parse().unwrap();
    (&stream).write_all(b"HTTP/1.1 401 \r\nContent-Length: 0\r\n\r\n").unwrap();
    let mut rng = Rng::with_seed(!seed);
    for Turn { request, responses } in turns(seed) {
        if reader.fill_buf().unwrap().is_empty() {
            return;
        }
        reader.read_exact(&mut vec![0; request.len()]).unwrap();
        let whole = |it: Response| [it.status_line.into_bytes(), it.rest].concat();
        let bytes = Vec::from_iter(responses.into_iter().flat_map(whole));
        let (first, second) = bytes.split_at(rng.usize(..3 * bytes.len()).min(bytes.len()));
        (&stream).write_all(first).and_then(|()| (&stream).write_all(second)).unwrap();
    }
}

fn call(dial: Dial<'_>, seed: u64) {
    let stream = dial(Rng::with_seed(seed).u8(..5) == 0);
    let mut reader = BufReader::new(&stream);
    let expect = |reader: &mut BufReader<_>, expected: &[u8]| {
        let mut received = vec![0; expected.len()];
        reader.read_exact(&mut received).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(received == expected, "seed {seed}: got {}", received.escape_ascii());
    };
    (&stream).write_all(format!("GET /{seed} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    expect(&mut reader, b"HTTP/1.1 401 \r\nContent-Length: 0\r\n\r\n");

    let mut told_at = None;
    for (number, Turn { request, responses }) in turns(seed).enumerate() {
        match told_at {
            Some(at) if number > at + 2 => return,
            None if number > 0 => thread::sleep(PAUSE),
            _ => {}
        }
        (&stream).write_all(request.as_bytes()).unwrap();
        for Response { status_line, rest, may_close } in responses {
            expect(&mut reader, status_line.as_bytes());
            if may_close && told_at.is_none() && reader.fill_buf().unwrap().starts_with(b"C") {
                expect(&mut reader, HEADER.as_bytes());
                told_at = Some(number);
            }
            expect(&mut reader, &rest);
        }
    }
    panic!("seed {seed} was never told");
}

#[test]
fn each_client_reads_its_servers_bytes_and_one_header_after_a_status_line() {
    on_a_bad_network(Ends { serve, call });
}
