//! A body that can be checked, and a client that reads it and says how the connection ended.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use sha2::{Digest, Sha256};

pub const BODY_BYTES: usize = 2 << 20;

pub static BODY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut body = vec![0; BODY_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut body);
    body
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Eof,
    Reset,
    /// The pod's link has gone and the client was told nothing, so nothing can ever come.
    Hung,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    pub bytes: usize,
    pub end: End,
}

impl Received {
    pub const WHOLE: Self = Self { bytes: BODY_BYTES, end: End::Eof };

    pub fn lost(self) -> usize {
        BODY_BYTES - self.bytes
    }

    /// That the body was cut short, and the client left like this.
    #[track_caller]
    pub fn assert_cut(self, end: End) {
        assert!(self.lost() > 0 && self.end == end, "expected a loss and {end:?}, got {self:?}");
    }
}

/// Set once a pod's link has gone.
#[derive(Clone, Default)]
pub struct Unplugged(Arc<AtomicBool>);

impl Unplugged {
    pub fn set(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    fn is_set(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

/// The client's end of a connection on which the body is coming. It reads nothing until told to.
pub struct Download {
    pub stream: TcpStream,
    pub unplugged: Unplugged,
}

impl Download {
    /// Reads to the end, as fast as it can.
    pub fn read(self) -> Received {
        self.read_in_background(usize::MAX).join()
    }

    pub fn read_in_background(self, bytes_per_second: usize) -> Reader {
        let progress = Arc::new(Progress { bytes: 0.into(), pace: bytes_per_second.into() });
        let shared = progress.clone();
        Reader { thread: thread::spawn(move || self.read_paced(&shared)), progress }
    }

    /// Writes `message` every `interval` until the connection fails, as a talkative client does.
    pub fn chatter(&self, message: Vec<u8>, interval: Duration) {
        let (mut stream, unplugged) = (self.stream.try_clone().unwrap(), self.unplugged.clone());
        stream.set_nodelay(true).unwrap();
        stream.write_all(&message).unwrap();
        thread::spawn(move || {
            while !unplugged.is_set() && stream.write_all(&message).is_ok() {
                thread::sleep(interval);
            }
        });
    }

    fn read_paced(mut self, progress: &Progress) -> Received {
        self.stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        let (mut buffer, mut hash, mut bytes) = (vec![0; 16 << 10], Sha256::new(), 0);
        let mut due = Instant::now();
        let end = loop {
            let was_unplugged = self.unplugged.is_set();
            match self.stream.read(&mut buffer) {
                Ok(0) => break End::Eof,
                Ok(length) => {
                    hash.update(&buffer[..length]);
                    bytes += length;
                    progress.bytes.store(bytes, Ordering::Relaxed);
                    due += Duration::from_secs_f64(
                        length as f64 / progress.pace.load(Ordering::Relaxed) as f64,
                    );
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && was_unplugged => {
                    break End::Hung;
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(_) => break End::Reset,
            }
        };
        assert_eq!(hash.finalize(), Sha256::digest(&BODY[..bytes]), "the body is damaged");
        Received { bytes, end }
    }
}

struct Progress {
    bytes: AtomicUsize,
    pace: AtomicUsize,
}

pub struct Reader {
    thread: JoinHandle<Received>,
    progress: Arc<Progress>,
}

impl Reader {
    pub fn bytes(&self) -> usize {
        self.progress.bytes.load(Ordering::Relaxed)
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Drops the pace, and reads the rest.
    pub fn hurry(self) -> Received {
        self.progress.pace.store(usize::MAX, Ordering::Relaxed);
        self.join()
    }

    pub fn join(self) -> Received {
        self.thread.join().unwrap()
    }
}

/// How a connection stands now, once what has arrived is read. For use after the link has gone.
pub fn end_of(mut stream: &TcpStream) -> End {
    stream.set_nonblocking(true).unwrap();
    match std::io::copy(&mut stream, &mut std::io::sink()) {
        Ok(_) => End::Eof,
        Err(error) if error.kind() == ErrorKind::WouldBlock => End::Hung,
        Err(_) => End::Reset,
    }
}

/// Whether an RST has come for a connection, even one that has had its EOF.
pub fn was_reset(stream: &TcpStream) -> bool {
    stream.peer_addr().is_err()
}
