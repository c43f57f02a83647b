//! More connections than one process may have descriptors for.

use std::{
    io::Write,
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
    netns::Netns,
    traffic::{BODY, End, end_of},
};

const PER_THREAD: usize = 5000;

/// Each of its threads has a descriptor table of its own.
pub struct Crowd(Vec<(mpsc::Sender<()>, JoinHandle<usize>)>);

impl Crowd {
    /// Connects `count` clients to `ip`. With `bytes` over 0, the pod writes that much to each and
    /// closes, and the clients read nothing. Otherwise both ends stay open.
    pub fn connect(pod: &Netns, outside: &Netns, ip: IpAddr, count: usize, bytes: usize) -> Self {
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
                    (first..count.min(first + PER_THREAD)).map(|_| pair(&listener, bytes)).collect()
                });
                // A gate takes a flow for inbound only while its port has a listener.
                let _listener = (bytes == 0).then_some(listener);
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

fn pair(listener: &TcpListener, bytes: usize) -> (TcpStream, Option<TcpStream>) {
    let address = listener.local_addr().unwrap();
    let client = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    client.set_recv_buffer_size(1).unwrap();
    client.connect(&address.into()).unwrap();
    let mut server = listener.accept().unwrap().0;
    server.write_all(&BODY[..bytes]).unwrap();
    (client.into(), (bytes == 0).then_some(server))
}
