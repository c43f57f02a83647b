//! Each client must read exactly what its server wrote, with one GOAWAY between two frames. Some answer with one of their own, and their
//! servers must read exactly what they wrote, but for that frame's type.

use std::{
    io::{BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use drain_tests::http2::{
    self, CONTINUATION, DATA, END_HEADERS, HEADERS, PING, PREFACE, SETTINGS, frame, read_frame,
};
use fastrand::Rng;

use super::{Dial, Ends, on_a_bad_network};

/// A connection is told when it is a second old. A busy one is so from a little before that.
const CALM: Duration = Duration::from_millis(900);

/// What a client says after each burst.
const MORE: u8 = 0;
const TOLD: u8 = 1;

/// What is the same at both ends of a connection.
struct Script {
    rng: Rng,
    has_tiny_window: bool,
    /// The server sends nothing until its client has been told.
    is_idle: bool,
    /// The client is like Node. It has one segment in flight until it is told, or it could get no GOAWAY.
    answers: bool,
}

impl Script {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            has_tiny_window: rng.u8(..5) == 0,
            is_idle: rng.u8(..6) == 0,
            answers: rng.bool(),
            rng,
        }
    }

    /// The frames of one burst. Their payload may look like a GOAWAY.
    fn burst(&mut self) -> Vec<Vec<u8>> {
        let rng = &mut self.rng;
        let longest = if self.has_tiny_window || rng.u8(..6) > 0 { 600 } else { 12_000 };
        let mut frames = Vec::new();
        for _ in 0..rng.u8(1..4) {
            let mut payload = vec![0; rng.usize(..longest)];
            rng.fill(&mut payload);
            match rng.u8(..6) {
                0 => frames.extend([
                    frame(HEADERS, 0, 1, &payload),
                    frame(CONTINUATION, 0, 1, &[]),
                    frame(CONTINUATION, END_HEADERS, 1, b"last"),
                ]),
                1 => frames.push(frame(DATA, 0, 1, &http2::goaway())),
                2 => frames.push(frame(0xf0, 0xff, 0, &payload)),
                _ => frames.push(frame(DATA, 0, 1, &payload)),
            }
        }
        frames
    }
}

/// What a client that answers says when it is told.
fn around(answer: Vec<u8>) -> Vec<u8> {
    let look_alike = frame(DATA, 0, 1, &http2::answer());
    [look_alike.clone(), answer, look_alike].concat()
}

/// It stays one burst ahead of a client that does not answer, and ends three bursts after that was told.
fn serve(mut stream: TcpStream, speaks_first: bool) {
    let (began, settings) = (Instant::now(), frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 100]));
    stream.write_all(if speaks_first { &settings } else { &[] }).unwrap();
    stream.read_exact(&mut [0; PREFACE.len()]).and_then(|()| read_frame(&mut stream)).unwrap();
    let seed = u64::from_be_bytes(*read_frame(&mut stream).unwrap().last_chunk().unwrap());
    stream.write_all(if speaks_first { &[] } else { &settings }).unwrap();

    let (mut script, mut rng) = (Script::new(seed), Rng::with_seed(!seed));
    let mut heard = Vec::new();
    let mut is_told = |mut stream: &TcpStream| loop {
        match read_frame(&mut stream).unwrap() {
            report if report[3] == PING => break report[9] == TOLD,
            other => heard.extend(other),
        }
    };
    let mut write_burst = |script: &mut Script| {
        // Some writes end with a frame, and some within one.
        let pieces = script.burst().into_iter().flat_map(|frame| {
            let (first, second) = frame.split_at(rng.usize(..3 * frame.len()).min(frame.len()));
            [first.to_vec(), second.to_vec()]
        });
        let pieces = Vec::from_iter(pieces.chain([frame(PING, 0, 0, b"its end!")]));
        for pieces in pieces.chunks(rng.usize(1..5)) {
            (&stream).write_all(&pieces.concat()).unwrap();
        }
    };
    if script.is_idle {
        assert!(is_told(&stream));
    }
    thread::sleep(CALM.saturating_sub(began.elapsed()));
    if !script.answers {
        write_burst(&mut script);
    }
    let mut bursts_left = 3;
    while bursts_left > 0 {
        write_burst(&mut script);
        bursts_left -= u8::from(is_told(&stream));
    }
    let expected = if script.answers { around(http2::hidden_answer()) } else { Vec::new() };
    assert_eq!(heard, expected, "seed {seed}");
    (&stream).write_all(&frame(SETTINGS, 1, 0, &[])).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    std::io::copy(&mut &stream, &mut std::io::sink()).unwrap();
}

fn call(dial: Dial<'_>, seed: u64) {
    let mut script = Script::new(seed);
    let stream = dial(script.has_tiny_window);
    let settings = [0, 3, 0, 0, 0, 0].repeat(if script.answers { 0 } else { 3 });
    let opening = [frame(SETTINGS, 0, 0, &settings), frame(PING, 0, 0, &seed.to_be_bytes())];
    (&stream).write_all(&[PREFACE, &opening.concat()].concat()).unwrap();
    let report = |state: u8| (&stream).write_all(&frame(PING, 0, 0, &[state; 8])).unwrap();
    let answer = if script.answers { around(http2::answer()) } else { Vec::new() };
    let piece = Rng::with_seed(seed).usize(3..40);
    let answer = || answer.chunks(piece).for_each(|bytes| (&stream).write_all(bytes).unwrap());

    let (mut reader, mut is_told) = (BufReader::new(&stream), false);
    let mut read =
        || read_frame(&mut reader).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    assert_eq!(read()[3], SETTINGS);
    if script.is_idle {
        assert_eq!(read(), http2::goaway(), "seed {seed}");
        answer();
        is_told = true;
        report(TOLD);
    }
    'bursts: loop {
        let burst = script.burst().into_iter().chain([frame(PING, 0, 0, b"its end!")]);
        for (index, expected) in burst.enumerate() {
            let mut received = read();
            if !is_told && received == http2::goaway() && expected[3] != CONTINUATION {
                answer();
                (is_told, received) = (true, read());
            }
            if is_told && index == 0 && received == frame(SETTINGS, 1, 0, &[]) {
                break 'bursts;
            }
            assert!(received == expected, "seed {seed}: got {}", received.escape_ascii());
        }
        report(if is_told { TOLD } else { MORE });
    }
    assert_eq!(reader.read(&mut [0]).unwrap(), 0, "seed {seed}");
}

#[test]
fn each_client_reads_its_servers_bytes_and_one_goaway_between_two_frames() {
    on_a_bad_network(Ends { serve, call });
}
