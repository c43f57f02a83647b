//! The one interface that a DEL removes.

use std::{
    io,
    net::IpAddr,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

use nix::{errno::Errno, ifaddrs::getifaddrs, libc, net::if_::InterfaceFlags};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    pub addresses: Vec<IpAddr>,
    /// Up, and with a carrier.
    pub is_up: bool,
}

impl Attachment {
    /// Reads the interface in this thread's netns. One that does not exist has no addresses.
    pub fn read(ifname: &str) -> io::Result<Self> {
        let mut attachment = Self::default();
        for address in addresses()?.into_iter().filter(|address| address.ifname == ifname) {
            attachment.addresses.push(address.ip);
            attachment.is_up = address.is_up;
        }
        Ok(attachment)
    }
}

/// Whether an interface of this thread's netns is there, up, and has a carrier. For one that is
/// running, or down, this takes no lock.
pub fn is_up(ifname: &str) -> io::Result<bool> {
    let mut request =
        libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: 0 } };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(ifname.bytes()) {
        *place = byte as libc::c_char;
    }
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the call takes an `ifreq`, and on success has written its flags.
    let flags = unsafe {
        Errno::result(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &raw mut request))
            .map(|_| libc::c_int::from(request.ifr_ifru.ifru_flags))
    };
    match flags {
        Err(Errno::ENODEV) => Ok(false),
        Err(error) => Err(error.into()),
        Ok(flags) if flags & libc::IFF_RUNNING != 0 => Ok(true),
        // The kernel sets that flag up to a second after the carrier comes, and the ioctl has no other.
        Ok(flags) => Ok(flags & libc::IFF_UP != 0 && Attachment::read(ifname)?.is_up),
    }
}

#[derive(Clone, Debug)]
pub struct InterfaceAddress {
    pub ifname: String,
    pub ip: IpAddr,
    pub is_up: bool,
}

/// Every IP address in this thread's netns.
pub fn addresses() -> io::Result<Vec<InterfaceAddress>> {
    let usable = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOWER_UP;
    let found = getifaddrs()?.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        let ip = v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))?;
        // An IPv4 address may carry a label such as `eth0:1`.
        let ifname = entry.interface_name.split(':').next()?.to_owned();
        Some(InterfaceAddress { ifname, ip, is_up: entry.flags.contains(usable) })
    });
    Ok(found.collect())
}
