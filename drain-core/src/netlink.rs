//! Blocking netlink requests. A DEL is too short to start an async runtime for them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST,
    NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable, NlasIterator, parse_i32,
};
use netlink_sys::Socket;
pub use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_SOCK_DIAG};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};

/// The kernel fills no dump message past this.
const DATAGRAM_BYTES: usize = 32 << 10;

/// Requests sent at once. Their answers fit the socket's buffer.
const BATCH: usize = 32;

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
        self.send([request], NLM_F_DUMP)?;
        self.await_end(&mut each)
    }

    pub fn execute(&mut self, request: impl NetlinkSerializable) -> io::Result<()> {
        self.send([request], NLM_F_ACK)?;
        self.await_end(&mut |_| Ok(()))
    }

    pub fn create(&mut self, request: impl NetlinkSerializable) -> io::Result<()> {
        self.send([request], NLM_F_ACK | NLM_F_CREATE)?;
        self.await_end(&mut |_| Ok(()))
    }

    /// The payload of the answer to one request. `None` if the kernel answers with an error.
    pub fn ask(&mut self, request: impl NetlinkSerializable) -> io::Result<Option<Vec<u8>>> {
        let mut payload = None;
        self.ask_each([request], |answer| {
            payload = answer.ok().map(<[u8]>::to_vec);
            Ok(())
        })?;
        Ok(payload)
    }

    /// Sends requests that each get one answer, and passes those to `each` in the same order.
    pub fn ask_each<R: NetlinkSerializable>(
        &mut self,
        requests: impl IntoIterator<Item = R>,
        mut each: impl FnMut(io::Result<&[u8]>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut requests = requests.into_iter().peekable();
        while requests.peek().is_some() {
            let mut unanswered = self.send(requests.by_ref().take(BATCH), 0)?;
            while unanswered > 0 {
                self.receive(0, &mut |message| {
                    unanswered = unanswered.saturating_sub(1);
                    each(message.map(Option::unwrap_or_default))
                })?;
            }
        }
        Ok(())
    }

    /// Passes the multicast messages that are waiting to `each`. It reads on after an overflow.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut on_message = |message: Message<'_>| message?.map_or(Ok(()), &mut each);
        loop {
            match self.receive(libc::MSG_DONTWAIT, &mut on_message) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                received => received?,
            }
        }
    }

    /// Gives the number of requests.
    fn send<R: NetlinkSerializable>(
        &self,
        requests: impl IntoIterator<Item = R>,
        flags: u16,
    ) -> io::Result<usize> {
        let (mut bytes, mut count) = (Vec::new(), 0);
        for request in requests {
            let mut header = NetlinkHeader::default();
            header.flags = NLM_F_REQUEST | flags;
            let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
            message.finalize();
            let start = bytes.len();
            bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut bytes[start..]);
            count += 1;
        }
        self.socket.send(&bytes, 0).map(|_| count)
    }

    fn await_end(&mut self, each: &mut impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut has_ended = false;
        while !has_ended {
            self.receive(0, &mut |message| {
                has_ended |= matches!(message, Ok(None));
                message?.map_or(Ok(()), &mut *each)
            })?;
        }
        Ok(())
    }

    /// Reads one datagram.
    fn receive(
        &mut self,
        flags: libc::c_int,
        each: &mut impl FnMut(Message<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, flags)?;
        let mut rest = self.buffer.as_slice();
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            let is_end = matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR);
            each(match message.payload().get(..4).map(parse_i32) {
                _ if !is_end => Ok(Some(message.payload())),
                Some(Ok(code)) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                _ => Ok(None),
            })?;
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(())
    }
}

/// A payload, the kernel's error, or `None` for the end of a request that succeeded.
type Message<'a> = io::Result<Option<&'a [u8]>>;

/// A request for which no crate has a type.
pub struct RawRequest {
    pub kind: u16,
    pub payload: Vec<u8>,
}

impl NetlinkSerializable for RawRequest {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

/// One attribute, with its header and padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

/// The value of the attribute at the end of a path through nested ones.
pub fn find_attribute<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |within, &kind| values_of(within, kind).next())
}

/// The value of each attribute of this kind.
pub fn values_of(attributes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let all = NlasIterator::new(attributes).map_while(Result::ok);
    all.filter(move |one| one.kind() == kind).filter_map(|found| {
        let length = usize::from(found.length());
        found.into_inner().get(NLA_HEADER_SIZE..length)
    })
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
