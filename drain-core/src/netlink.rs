//! Blocking netlink requests. A DEL is too short to start an async runtime for them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, parse_i32,
};
use netlink_sys::Socket;
pub use netlink_sys::protocols::{NETLINK_ROUTE, NETLINK_SOCK_DIAG};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};

/// The kernel fills no dump message past this.
const DATAGRAM_BYTES: usize = 32 << 10;

/// A netlink socket in the netns where it was opened.
pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM_BYTES) })
    }

    /// Joins multicast groups, with room for `backlog_bytes` of their messages.
    pub fn subscribe(&self, groups: &[u32], backlog_bytes: usize) -> io::Result<()> {
        setsockopt(&self.socket, sockopt::RcvBufForce, &backlog_bytes)?;
        groups.iter().try_for_each(|&group| self.socket.add_membership(group))
    }

    /// Passes the payload of each answer to `each`.
    pub fn dump(
        &mut self,
        request: impl NetlinkSerializable,
        mut each: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.send(request, NLM_F_DUMP)?;
        while !self.receive(0, &mut each)? {}
        Ok(())
    }

    pub fn execute(&mut self, request: impl NetlinkSerializable) -> io::Result<()> {
        self.send(request, NLM_F_ACK)?;
        while !self.receive(0, &mut |_| Ok(()))? {}
        Ok(())
    }

    /// Passes the multicast messages that are waiting to `each`.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        loop {
            match self.receive(libc::MSG_DONTWAIT, &mut each) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    fn send(&self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes, 0).map(drop)
    }

    /// Reads one datagram, and says whether it ended the answer.
    fn receive(
        &mut self,
        flags: libc::c_int,
        each: &mut impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<bool> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, flags)?;
        let mut rest = self.buffer.as_slice();
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return match message.payload().get(..4).map(parse_i32) {
                    Some(Ok(code)) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                    _ => Ok(true),
                };
            }
            each(message.payload())?;
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(false)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
