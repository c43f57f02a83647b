//! The traffic with which a running pod's cost is measured.

use std::{
    io::{BufReader, Read, Write},
    net::TcpStream,
};

use drain_tests::{
    http2::{self, DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, SETTINGS, frame},
    lab::{Family, Lab, Pod},
    netns::sysctl,
};

pub const CONNECTIONS: usize = 2000;
pub const BULK_BYTES: usize = 64 << 20;
pub const REQUESTS: usize = 200;

/// The pod's end of a connection and the client's. One thread drives both, which takes the
/// scheduler out of the figure.
fn pair(lab: &Lab, pod: &Pod) -> (TcpStream, TcpStream) {
    let (listener, address) = pod.listen(Family::V4);
    let client = lab.client.enter(|| TcpStream::connect(address)).unwrap();
    let (server, _) = listener.accept().unwrap();
    socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
    (server, client)
}

fn pass(from: &mut TcpStream, to: &mut TcpStream, bytes: &[u8], buffer: &mut [u8]) {
    from.write_all(bytes).and_then(|()| to.read_exact(&mut buffer[..bytes.len()])).unwrap();
}

pub const REQUEST: &[u8] = b"GET /cart/items HTTP/1.1\r\nHost: shop.example\r\nUser-Agent: curl/8.14.1\r\nAccept: */*\r\n\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nDate: Fri, 25 Dec 2026 09:00:00 GMT\r\nConnection: keep-alive\r\nContent-Length: 3\r\n\r\nok\n";

pub fn bulk(lab: &Lab, pod: &Pod) {
    let ((mut server, mut client), chunk) = (pair(lab, pod), vec![0; 256 << 10]);
    let mut buffer = chunk.clone();
    pass(&mut client, &mut server, REQUEST, &mut buffer);
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {BULK_BYTES}\r\n\r\n");
    pass(&mut server, &mut client, head.as_bytes(), &mut buffer);
    (0..BULK_BYTES / chunk.len()).for_each(|_| pass(&mut server, &mut client, &chunk, &mut buffer));
}

pub fn ping_pong(lab: &Lab, pod: &Pod) {
    let ((mut server, mut client), mut buffer) = (pair(lab, pod), [0; 256]);
    for _ in 0..REQUESTS {
        pass(&mut client, &mut server, REQUEST, &mut buffer);
        pass(&mut server, &mut client, RESPONSE, &mut buffer);
    }
}

/// `GET /` to the host `pod`, from HPACK's static table.
pub fn get(id: u32) -> Vec<u8> {
    frame(HEADERS, END_HEADERS | END_STREAM, id, b"\x82\x86\x84\x01\x03pod")
}

/// A call whose answer is the message that it sends.
pub fn echo(id: u32) -> Vec<u8> {
    const BLOCK: &[u8] =
        b"\x83\x86\x04\x08/Test/Up\x01\x03pod\x0f\x10\x10application/grpc\0\x02te\x08trailers";

    [frame(HEADERS, END_HEADERS, id, BLOCK), frame(DATA, END_STREAM, id, b"\0\0\0\0\x02ok")]
        .concat()
}

pub fn http2_calls(lab: &Lab, pod: &Pod, port: u16, request: fn(u32) -> Vec<u8>) {
    let stream = lab.client.enter(|| TcpStream::connect((pod.ip(Family::V4), port))).unwrap();
    let (mut writer, mut reader) = (&stream, BufReader::new(&stream));
    stream.set_nodelay(true).unwrap();
    writer.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()).unwrap();
    for id in (1..).step_by(2).take(REQUESTS) {
        writer.write_all(&request(id)).unwrap();
        let mut is_answered = false;
        loop {
            let frame = http2::read_frame(&mut reader).unwrap();
            is_answered |= frame[3] == DATA && frame.ends_with(b"ok");
            if matches!(frame[3], DATA | HEADERS) && frame[4] & END_STREAM != 0 {
                break;
            }
        }
        assert!(is_answered);
    }
}

/// Opens and closes connections from the client to the pod, one after another.
pub fn connections(lab: &Lab, pod: &Pod) {
    let (listener, address) = pod.listen(Family::V4);
    lab.client.enter(|| {
        sysctl("ipv4/tcp_max_tw_buckets", "0");
        for _ in 0..CONNECTIONS {
            drop((TcpStream::connect(address).unwrap(), listener.accept().unwrap()));
        }
    });
}
