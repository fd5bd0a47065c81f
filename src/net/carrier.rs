//! Asks the kernel whether one link has carrier.

use std::io;

use rtnetlink::packet_core::DefaultNla;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use rustix::io::Errno;

use super::netlink::Netlink;

/// The message grows with a link's alternative names, which may take 64 KiB.
const MESSAGE_BYTES: usize = 72 << 10;

pub enum Carrier {
    Present,
    Absent,
    NoSuchLink,
}

pub fn of(name: &str) -> io::Result<Carrier> {
    let mut request = LinkMessage::default();
    if name.len() < libc::IFNAMSIZ {
        request.attributes.push(LinkAttribute::IfName(name.to_owned()));
    } else {
        let alternative_name = DefaultNla::new(libc::IFLA_ALT_IFNAME, [name.as_bytes(), &[0]].concat());
        request.attributes.push(LinkAttribute::Other(alternative_name));
    }
    let working = LinkFlags::Up | LinkFlags::Running | LinkFlags::LowerUp;
    match Netlink::route()?.get(libc::RTM_GETLINK, &request, &mut vec![0; MESSAGE_BYTES]) {
        Ok(link) if LinkHeader::parse(link).is_ok_and(|header| header.flags.contains(working)) => Ok(Carrier::Present),
        Ok(_) => Ok(Carrier::Absent),
        Err(Errno::NODEV) => Ok(Carrier::NoSuchLink),
        Err(error) => Err(error.into()),
    }
}
