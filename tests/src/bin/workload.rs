//! The program inside the test pods. It stops at SIGTERM, with no grace.
//!
//! - `serve [ADDRESS]` answers HTTP, by default on port 8080: `/think/SECONDS` after that long, anything
//!   else at once.
//! - `job` sends the body to one client on that port, and exits.
//! - `pause` waits. `body` prints the body.

use std::{
    io::{self, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use drain_tests::{http::read_head, traffic::BODY};
use nix::sys::signal::{SigSet, Signal};

fn main() -> io::Result<()> {
    // PID 1 gets no default action for a signal.
    let terminate = SigSet::from(Signal::SIGTERM);
    terminate.thread_block()?;
    let waiter = thread::spawn(move || terminate.wait().map(|_| std::process::exit(0)));

    let args: Vec<_> = std::env::args().skip(1).collect();
    match args[0].as_str() {
        "body" => io::stdout().write_all(&BODY),
        "pause" => Ok(waiter.join().unwrap()?),
        "job" => {
            let (mut stream, _) = TcpListener::bind("0.0.0.0:8080")?.accept()?;
            read_head(&mut stream)?;
            stream.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n", &BODY[..]].concat())
        }
        _ => {
            let address = args.get(1).map_or("0.0.0.0:8080", String::as_str);
            for stream in TcpListener::bind(address)?.incoming().flatten() {
                thread::spawn(move || serve(stream));
            }
            Ok(())
        }
    }
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    loop {
        let head = read_head(&mut stream)?;
        let seconds =
            head.strip_prefix("GET /think/").and_then(|rest| rest.split(' ').next()?.parse().ok());
        thread::sleep(Duration::from_secs_f64(seconds.unwrap_or(0.0)));
        stream.write_all(
            b"HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 3\r\n\r\nok\n",
        )?;
    }
}
