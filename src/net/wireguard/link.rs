//! A tunnel's link.

use std::io;

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rustix::io::Errno;

use super::Error;
use crate::net::addresses::{IFLA_INET_CONF, set_ipv4_option};
use crate::net::attributes::Attributes;
use crate::net::netlink::{BUFFER_LEN, Batch, Netlink, attribute, number};

/// The link group that marks a link as vipd's. Unlike an alias, it is set in the request that creates the link.
const GROUP: u32 = 7446;
const KIND: &str = "wireguard";
const HEADER_LEN: usize = 16;
const IPV4_DEVCONF_RP_FILTER: u16 = 8;
/// Clients' addresses are routed by another link, so a strict filter would drop their packets. The kernel uses the
/// higher of a link's value and the node's, and 2 is the loose filter.
const LOOSE: u32 = 2;

pub struct Link {
    pub index: u32,
    is_wireguard: bool,
    is_vipds: bool,
    is_up: bool,
    mtu: Option<u32>,
    rp_filter: Option<u32>,
}

impl Link {
    pub fn find_or_create(name: &str, replaces_foreign: bool, netlink: &Netlink) -> Result<Self, Error> {
        match Self::find(name, netlink)? {
            Some(link) if link.is_wireguard && link.is_vipds => return Ok(link),
            Some(link) if link.is_wireguard && replaces_foreign => delete(link.index, netlink)?,
            Some(_) => return Err(Error::ForeignLink),
            None => {}
        }
        let attributes = Attributes::new()
            .text(libc::IFLA_IFNAME, name)
            .bytes(libc::IFLA_GROUP, &GROUP.to_ne_bytes())
            .nested(libc::IFLA_LINKINFO, Attributes::new().text(libc::IFLA_INFO_KIND, KIND));
        let mut batch = Batch::default();
        batch.push_bytes(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &message(0, 0, attributes));
        match netlink.execute(&batch, |_, error| error == Errno::EXIST) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => return Err(Error::NoModule),
            outcome => outcome?,
        }
        Self::find(name, netlink)?.filter(|link| link.is_vipds).ok_or(Error::ForeignLink)
    }

    fn find(name: &str, netlink: &Netlink) -> io::Result<Option<Self>> {
        let (request, mut buffer) =
            (message(0, 0, Attributes::new().text(libc::IFLA_IFNAME, name)), vec![0; BUFFER_LEN]);
        match netlink.get_bytes(libc::RTM_GETLINK, &request, &mut buffer) {
            Err(Errno::NODEV) => Ok(None),
            reply => Ok(Self::parse(reply?)),
        }
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = message.split_at_checked(HEADER_LEN)?;
        let nested = |path: &[u16]| path.iter().try_fold(attributes, |outer, kind| attribute(outer, *kind));
        let kind = nested(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).and_then(|kind| kind.strip_suffix(&[0]));
        let options = nested(&[libc::IFLA_AF_SPEC, libc::AF_INET as u16, IFLA_INET_CONF]).unwrap_or_default();
        Some(Self {
            index: number(&header[4..8])?,
            is_wireguard: kind == Some(KIND.as_bytes()),
            is_vipds: nested(&[libc::IFLA_GROUP]).and_then(number) == Some(GROUP),
            is_up: number(&header[8..12])? & libc::IFF_UP as u32 != 0,
            mtu: nested(&[libc::IFLA_MTU]).and_then(number),
            rp_filter: options.chunks(4).nth(usize::from(IPV4_DEVCONF_RP_FILTER) - 1).and_then(number),
        })
    }

    /// Changes only what differs, as each change wakes every program that watches the links.
    pub fn configure(&self, mtu: u16, netlink: &Netlink) -> io::Result<()> {
        let (mut batch, mtu) = (Batch::default(), u32::from(mtu));
        if self.rp_filter != Some(LOOSE) {
            set_ipv4_option(&mut batch, self.index, IPV4_DEVCONF_RP_FILTER, LOOSE);
        }
        if !self.is_up || self.mtu != Some(mtu) {
            let attributes = Attributes::new().bytes(libc::IFLA_MTU, &mtu.to_ne_bytes());
            batch.push_bytes(libc::RTM_SETLINK, 0, &message(self.index, libc::IFF_UP as u32, attributes));
        }
        netlink.execute(&batch, |_, _| false)
    }
}

pub fn delete(index: u32, netlink: &Netlink) -> io::Result<()> {
    let mut batch = Batch::default();
    batch.push_bytes(libc::RTM_DELLINK, 0, &message(index, 0, Attributes::new()));
    netlink.execute(&batch, |_, error| error == Errno::NODEV)
}

fn message(index: u32, flags_to_set: u32, attributes: Attributes) -> Vec<u8> {
    [[0, index, flags_to_set, flags_to_set].map(u32::to_ne_bytes).as_flattened(), attributes.as_bytes()].concat()
}
