//! Just enough of an HTTP/1.1 client to see exactly how a response ends.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use crate::shell::PATIENCE;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub closes: bool,
    pub body: String,
}

pub fn get(address: SocketAddr, path: &str) -> io::Result<Response> {
    exchange(&mut connect(address)?, path)
}

pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, Duration::from_secs(5))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// One request and its response, on a connection that can be used again.
pub fn exchange(stream: &mut TcpStream, path: &str) -> io::Result<Response> {
    send(stream, path)?;
    receive(stream)
}

pub fn send(stream: &mut TcpStream, path: &str) -> io::Result<()> {
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())
}

pub fn receive(stream: &mut TcpStream) -> io::Result<Response> {
    let head = read_head(stream)?.to_lowercase();
    let number =
        |after: &str| head.split_once(after)?.1.split_whitespace().next()?.parse::<usize>().ok();
    let mut body = vec![0; number("content-length:").unwrap_or(0)];
    stream.read_exact(&mut body)?;
    let status = number(" ").ok_or(io::ErrorKind::InvalidData)? as u16;
    Ok(Response {
        status,
        closes: head.replace(' ', "").contains("\nconnection:close\r"),
        body: String::from_utf8_lossy(&body).into_owned(),
    })
}

/// Reads up to the blank line, and not a byte more.
pub fn read_head(stream: &mut TcpStream) -> io::Result<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// The value of one series on a metrics page, named without the `cni_drain_`.
pub fn metric(page: &Response, series: &str) -> Option<f64> {
    page.body.lines().find_map(|line| {
        line.strip_prefix("cni_drain_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()
    })
}
