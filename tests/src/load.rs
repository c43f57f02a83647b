//! Steady HTTP traffic whose failures are counted.

use std::{
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use crate::{http, netns::Netns};

/// A client gives up on a request after this.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Load {
    pub clients: usize,
    /// From the start of one request of a client's to that of its next.
    pub interval: Duration,
    pub path: &'static str,
    pub keeps_alive: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let add = |sum: Self, one: Self| Self {
            sent: sum.sent + one.sent,
            failed: sum.failed + one.failed,
        };
        tallies.fold(Self::default(), add)
    }
}

/// Runs `work` while `count` threads run `task`, which must end once its flag is set.
pub fn beside<T, R: Send>(
    count: usize,
    task: impl Fn(&AtomicBool) -> R + Sync,
    work: impl FnOnce() -> T,
) -> (T, Vec<R>) {
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let (threads, stop) =
            (Vec::from_iter((0..count).map(|_| scope.spawn(|| task(&is_over)))), Stop(&is_over));
        let result = work();
        drop(stop);
        (result, threads.into_iter().map(|thread| thread.join().unwrap()).collect())
    })
}

impl Load {
    /// Runs for as long as `work` does.
    pub fn during<T>(self, from: &Netns, to: SocketAddr, work: impl FnOnce() -> T) -> (T, Tally) {
        let (result, tallies) =
            beside(self.clients, |is_over| from.enter(|| self.client(|| to, is_over)), work);
        (result, tallies.into_iter().sum())
    }

    /// One client. `address` is where its next connection goes.
    pub fn client(self, address: impl Fn() -> SocketAddr, is_over: &AtomicBool) -> Tally {
        let (mut kept, mut tally) = (None, Tally::default());
        while !is_over.load(Ordering::Relaxed) {
            let next = Instant::now() + self.interval;
            let stream =
                kept.take().map_or_else(|| TcpStream::connect_timeout(&address(), TIMEOUT), Ok);
            let status = stream.and_then(|mut stream| {
                stream.set_read_timeout(Some(TIMEOUT))?;
                let response = http::exchange(&mut stream, self.path)?;
                kept = (self.keeps_alive && !response.closes).then_some(stream);
                Ok(response.status)
            });
            tally.sent += 1;
            if !matches!(status, Ok(200)) {
                tally.failed += 1;
                if tally.failed == 1 {
                    eprintln!("a client's first failure is its request {}: {status:?}", tally.sent);
                }
            }
            sleep(next.saturating_duration_since(Instant::now()));
        }
        tally
    }
}
