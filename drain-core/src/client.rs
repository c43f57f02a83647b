//! A connection to the agent that never blocks for longer than its caller allows.

use std::{
    io::{self, Read},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use drain_api::time::Uptime;
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{
    protocol::{Reply, Request},
    store::RunDir,
};

pub struct Client {
    socket: Socket,
    received: Vec<u8>,
}

impl Client {
    /// Fails at once if the agent is dead, or so frozen that its backlog is full.
    pub fn connect(run_dir: &RunDir) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(run_dir.socket())?)?;
        Ok(Self { socket, received: Vec::new() })
    }

    /// After an error the connection is of no more use.
    pub fn send(&mut self, request: &Request) -> io::Result<()> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        if self.socket.send_with_flags(&line, libc::MSG_NOSIGNAL)? < line.len() {
            return Err(io::Error::other("the agent is not reading"));
        }
        Ok(())
    }

    /// The next reply, or `None` if none comes within `patience`.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        patience: Duration,
    ) -> io::Result<Option<Reply<T>>> {
        let limit = Uptime::now() + patience;
        let mut searched = 0;
        loop {
            if let Some(at) = self.received[searched..].iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=searched + at).collect();
                return Ok(Some(serde_json::from_slice(&line)?));
            }
            searched = self.received.len();
            if !wait_readable([self.as_fd()], limit)? {
                return Ok(None);
            }
            let mut chunk = [0; 16 << 10];
            match self.socket.read(&mut chunk)? {
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the agent hung up")),
                length => self.received.extend(&chunk[..length]),
            }
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Whether any of `sources` became readable before `limit`.
pub fn wait_readable<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Uptime,
) -> io::Result<bool> {
    let mut sources: Vec<_> =
        sources.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    loop {
        // Rounded up, or the last millisecond would be a busy loop.
        let millis = limit.remaining().as_micros().div_ceil(1000);
        match poll(&mut sources, PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)) {
            Err(nix::Error::EINTR) => {}
            result => return Ok(result? > 0),
        }
    }
}
