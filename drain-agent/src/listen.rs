//! TCP listeners.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use socket2::{Domain, Socket, Type};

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
