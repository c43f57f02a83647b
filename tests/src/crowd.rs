//! More connections than one process may have descriptors for.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::{
        atomic::{AtomicU16, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, Socket, Type};

use crate::{
    http2::{END_HEADERS, END_STREAM, HEADERS, PREFACE, SETTINGS, frame},
    netns::Netns,
    traffic::{BODY, End, end_of},
};

const PER_THREAD: usize = 5000;

/// Each of its threads has a descriptor table of its own.
pub struct Crowd(Vec<(mpsc::Sender<()>, JoinHandle<usize>)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exchange {
    Download(usize),
    Http2,
}

impl Exchange {
    fn stays_open(self) -> bool {
        matches!(self, Self::Download(0) | Self::Http2)
    }
}

impl Crowd {
    /// Connects `count` clients to `ip`. With `bytes` over 0, the pod writes that much to each and
    /// closes, and the clients read nothing. Otherwise both ends stay open.
    pub fn connect(pod: &Netns, outside: &Netns, ip: IpAddr, count: usize, bytes: usize) -> Self {
        Self::exchange(pod, outside, ip, count, Exchange::Download(bytes))
    }

    /// Open connections, on each of which one HTTP/2 call has been answered.
    pub fn of_http2(pod: &Netns, outside: &Netns, ip: IpAddr, count: usize) -> Self {
        Self::exchange(pod, outside, ip, count, Exchange::Http2)
    }

    fn exchange(
        pod: &Netns,
        outside: &Netns,
        ip: IpAddr,
        count: usize,
        exchange: Exchange,
    ) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);

        let group = |first: usize| {
            let (pod, outside) = (pod.clone(), outside.clone());
            let address = SocketAddr::new(ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed));
            let ((ready, is_ready), (finish, is_finished)) = (mpsc::channel(), mpsc::channel());
            let thread = thread::spawn(move || {
                own_descriptor_table();
                let listener = pod.enter(|| TcpListener::bind(address)).unwrap();
                setsockopt(&listener, sockopt::SndBufForce, &(1 << 20)).unwrap();
                let pairs: Vec<_> = outside.enter(|| {
                    (first..count.min(first + PER_THREAD))
                        .map(|_| pair(&listener, exchange))
                        .collect()
                });
                // A gate takes a flow for inbound only while its port has a listener.
                let _listener = exchange.stays_open().then_some(listener);
                ready.send(()).unwrap();
                let _ = is_finished.recv();
                pairs.iter().filter(|(client, _)| end_of(client) == End::Hung).count()
            });
            is_ready.recv().unwrap();
            (finish, thread)
        };
        Self((0..count).step_by(PER_THREAD).map(group).collect())
    }

    /// The clients that were told nothing. For use after the link has gone.
    pub fn count_hung(self) -> usize {
        let finish = |(finish, thread): (_, JoinHandle<usize>)| {
            drop(finish);
            thread.join().unwrap()
        };
        self.0.into_iter().map(finish).sum()
    }
}

/// The copies of other threads' descriptors would keep their sockets open.
fn own_descriptor_table() {
    unshare(CloneFlags::CLONE_FILES).unwrap();
    // SAFETY: this thread has no value that owns or borrows one of these descriptors.
    unsafe { nix::libc::syscall(nix::libc::SYS_close_range, 3, u32::MAX, 0) };
}

fn pair(listener: &TcpListener, exchange: Exchange) -> (TcpStream, Option<TcpStream>) {
    let address = listener.local_addr().unwrap();
    let client = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    client.set_recv_buffer_size(1).unwrap();
    client.connect(&address.into()).unwrap();
    let mut server = listener.accept().unwrap().0;
    let mut client = TcpStream::from(client);
    match exchange {
        Exchange::Download(bytes) => server.write_all(&BODY[..bytes]).unwrap(),
        Exchange::Http2 => {
            let call =
                [frame(SETTINGS, 0, 0, &[]), frame(HEADERS, END_HEADERS | END_STREAM, 1, &[])]
                    .concat();
            let pass = |from: &mut TcpStream, to: &mut TcpStream, mut bytes: Vec<u8>| {
                from.write_all(&bytes).and_then(|()| to.read_exact(&mut bytes)).unwrap();
            };
            pass(&mut client, &mut server, [PREFACE, &call].concat());
            pass(&mut server, &mut client, call);
        }
    }
    (client, exchange.stays_open().then_some(server))
}
