//! Puts addresses on links and takes them off. [`put`] and [`remove`] write every such request.
//!
//! The three users differ in which copies of an address they may replace, and in when they build their requests.

mod prebuilt;
mod routed;
mod services;

use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io};

use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, AddressScope, CacheInfo,
};
use rustix::io::Errno;

pub use self::prebuilt::PrebuiltAddresses;
pub use self::routed::{RoutedAddresses, lasting_addresses_beside, named_or_loopback, routed_link};
pub use self::services::{Refusal, ServiceAddresses};
use super::netlink::{Batch, Netlink};
use super::placement::Copies;
use super::topology::{ADDRESS_MARK, SERVICE_METRIC};

/// An address as vipd puts it on a link: a host prefix that is deprecated from the start, so that it brings no route
/// and is not chosen as a source.
#[derive(Clone, Copy)]
pub(super) struct Addition {
    pub address: IpAddr,
    pub link: u32,
    pub lifetime: Duration,
    /// An address that is there already keeps the scope that it has.
    pub scope: AddressScope,
    pub for_service: bool,
}

impl Addition {
    pub fn new(address: IpAddr, link: u32, lifetime: Duration) -> Self {
        Self { address, link, lifetime, scope: AddressScope::Universe, for_service: false }
    }

    fn message(self) -> AddressMessage {
        let mut lifetimes = CacheInfo::default();
        // The largest value would mean for ever.
        lifetimes.ifa_valid = self.lifetime.as_secs().clamp(1, (u32::MAX - 1).into()) as u32;
        let mut message = message(self.link, self.address.into());
        message.header.scope = self.scope;
        message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        message.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(ADDRESS_MARK)));
        if self.address.is_ipv6() {
            message.attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        }
        message.attributes.extend(self.for_service.then_some(AddressAttribute::RoutePriority(SERVICE_METRIC)));
        message
    }
}

/// Adds the address or renews its lifetime, in place of the `leftovers`.
pub(super) fn put(batch: &mut Batch, addition: Addition, leftovers: &[Copies]) {
    // IPv4 allows an address twice with two prefixes, so the new one goes on first and there is no gap.
    let (before, after) = leftovers.split_at(if addition.address.is_ipv6() { leftovers.len() } else { 0 });
    remove_leftovers(batch, before, Some(addition.link));
    batch.push(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &addition.message());
    remove_leftovers(batch, after, Some(addition.link));
}

/// Removes an address that [`put`] added to this link.
fn remove(batch: &mut Batch, address: IpAddr, link: u32) {
    batch.push(libc::RTM_DELADDR, 0, &message(link, address.into()));
}

/// Removes the copies that an addition on the link `home` cannot replace: those elsewhere, with another prefix, or
/// stuck in duplicate address detection.
fn remove_leftovers(batch: &mut Batch, leftovers: &[Copies], home: Option<u32>) {
    for Copies { link, link_name, addresses, leads_subnet } in leftovers {
        if *leads_subnet {
            promote_secondaries(batch, *link, true);
        }
        for copy in addresses.iter().filter(|copy| Some(*link) != home || !copy.is_host_prefix() || !copy.is_usable()) {
            batch.push(libc::RTM_DELADDR, 0, &message(*link, copy.net));
        }
        let setting = || fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link_name}/promote_secondaries"));
        if *leads_subnet && setting().is_ok_and(|value| value.trim() == "0") {
            promote_secondaries(batch, *link, false);
        }
    }
}

/// Removing an address that is already gone is no error.
fn execute(netlink: &Netlink, batch: &Batch) -> io::Result<()> {
    netlink.execute(batch, is_already_gone)
}

fn is_already_gone(request: u16, error: Errno) -> bool {
    // `ENXIO` means that IPv6 is disabled on the link.
    request != libc::RTM_NEWADDR && matches!(error, Errno::ADDRNOTAVAIL | Errno::NODEV | Errno::NXIO)
}

/// With both of its attributes, a removal matches only an address with this very prefix.
fn message(link: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = if net.addr().is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    message.header.prefix_len = net.prefix_len();
    message.header.index = link;
    message.attributes = vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}

/// Sets the sysctl of that name, through netlink as `/proc/sys` is read-only in a container.
fn promote_secondaries(batch: &mut Batch, link: u32, on: bool) {
    const IFLA_INET_CONF: u16 = 1;
    const IPV4_DEVCONF_PROMOTE_SECONDARIES: u16 = 20;
    let mut attributes = u32::from(on).to_ne_bytes().to_vec();
    for kind in [IPV4_DEVCONF_PROMOTE_SECONDARIES, IFLA_INET_CONF, libc::AF_INET as u16, libc::IFLA_AF_SPEC] {
        let len = 4 + attributes.len() as u16;
        attributes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &attributes].concat();
    }
    let header = [0, link, 0, 0].map(u32::to_ne_bytes);
    batch.push_bytes(libc::RTM_SETLINK, 0, &[header.as_flattened(), &attributes].concat());
}
