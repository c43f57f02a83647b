//! TCP listeners.

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::sync::oneshot;

/// How long to back off when `accept` fails, as it does with no descriptors left.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listens in this thread's netns. `0.0.0.0` and `[::]` both mean every address of each family
/// that the kernel has, because a cluster may use either.
pub fn bind(mut address: SocketAddr) -> io::Result<TcpListener> {
    let open =
        |address| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    let socket = if address.ip().is_unspecified() {
        address.set_ip(Ipv6Addr::UNSPECIFIED.into());
        open(address).and_then(|socket| socket.set_only_v6(false).map(|()| socket)).or_else(
            |_| {
                address.set_ip(Ipv4Addr::UNSPECIFIED.into());
                open(address)
            },
        )?
    } else {
        open(address)?
    };
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    Ok(socket.into())
}

/// Bounds the connections that a server keeps. When it is full the oldest goes, and not the newest,
/// so that nobody keeps others out by connecting first and saying nothing.
pub struct Backlog {
    limit: usize,
    oldest_first: VecDeque<oneshot::Sender<()>>,
}

/// A connection's place in a [`Backlog`].
pub struct Ticket(oneshot::Receiver<()>);

impl Backlog {
    pub fn new(limit: usize) -> Self {
        Self { limit, oldest_first: VecDeque::new() }
    }

    pub async fn admit(&mut self) -> Ticket {
        // Connections that have spoken get their turn first, also in a burst of new ones.
        tokio::task::yield_now().await;
        self.oldest_first.retain(|ticket| !ticket.is_closed());
        if self.oldest_first.len() >= self.limit {
            self.oldest_first.pop_front();
        }
        let (sender, ticket) = oneshot::channel();
        self.oldest_first.push_back(sender);
        Ticket(ticket)
    }
}

impl Ticket {
    /// `None` if a newer connection takes the place first.
    pub async fn during<T>(self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = self.0 => None,
        }
    }
}
