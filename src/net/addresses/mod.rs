//! Puts addresses on links and takes them off. [`put`] and [`remove`] write every such request.
//!
//! The three users differ in which copies of an address they may replace, and in when they build their requests.

mod prebuilt;
mod routed;
mod services;
mod subnets;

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
pub use self::services::{Refusal, ServiceAddresses, ServicesScope};
use super::netlink::{Batch, Netlink};
use super::placement::Copies;
use super::topology::{ADDRESS_MARK, Address};

/// An address as vipd puts it on a link: deprecated from the start, so that it is not chosen as a source. It is a
/// host prefix, unless it is to bring an IPv4 subnet.
#[derive(Clone, Copy)]
pub(super) struct Addition {
    pub address: IpAddr,
    pub prefix_len: u8,
    pub link: u32,
    pub lifetime: Duration,
    /// An address that is there already keeps the scope that it has.
    pub scope: AddressScope,
    /// The metric that marks a Service's address.
    pub service_metric: Option<u32>,
}

impl Addition {
    pub fn new(address: IpAddr, link: u32, lifetime: Duration) -> Self {
        let prefix_len = IpNet::from(address).prefix_len();
        Self { address, prefix_len, link, lifetime, scope: AddressScope::Universe, service_metric: None }
    }

    fn net(self) -> IpNet {
        IpNet::new(self.address, self.prefix_len).unwrap_or(self.address.into())
    }

    fn message(self) -> AddressMessage {
        let mut lifetimes = CacheInfo::default();
        // The largest value would mean for ever.
        lifetimes.ifa_valid = self.lifetime.as_secs().clamp(1, (u32::MAX - 1).into()) as u32;
        let mut message = message(self.link, self.net());
        message.header.scope = self.scope;
        message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        message.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(ADDRESS_MARK)));
        if self.address.is_ipv6() {
            message.attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        }
        let of_subnet = (self.net() != self.address.into()).then_some(subnets::METRIC);
        let metric = self.service_metric.or(of_subnet);
        message.attributes.extend(metric.map(AddressAttribute::RoutePriority));
        message
    }
}

/// Adds the address or renews its lifetime, in place of the `leftovers`.
pub(super) fn put(batch: &mut Batch, addition: Addition, leftovers: &[Copies]) {
    // IPv4 allows an address twice with two prefixes, so the new one goes on first and there is no gap. But if the node's
    // own address has joined a subnet that vipd brought, it must become the link's first address before that.
    let gives_way = |copies: &Copies| copies.leads_subnet && copies.addresses.iter().all(|copy| copy.marked);
    let removes_first = addition.address.is_ipv6() || leftovers.iter().any(gives_way);
    let (before, after) = leftovers.split_at(if removes_first { leftovers.len() } else { 0 });
    let is_replaced = |link, copy: &Address| (link, copy.net) == (addition.link, addition.net());
    remove_copies(batch, before, is_replaced);
    batch.push(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &addition.message());
    remove_copies(batch, after, is_replaced);
}

/// Removes an address that [`put`] added to this link.
pub(super) fn remove(batch: &mut Batch, address: IpAddr, link: u32) {
    remove_net(batch, address.into(), link);
}

fn remove_net(batch: &mut Batch, net: IpNet, link: u32) {
    batch.push(libc::RTM_DELADDR, 0, &message(link, net));
}

/// Removes the copies that an addition on the link `home` cannot replace: those elsewhere, with another prefix, or
/// stuck in duplicate address detection.
fn remove_leftovers(batch: &mut Batch, leftovers: &[Copies], home: Option<u32>) {
    remove_copies(batch, leftovers, |link, copy| Some(link) == home && copy.is_host_prefix());
}

fn remove_copies(batch: &mut Batch, leftovers: &[Copies], is_replaced: impl Fn(u32, &Address) -> bool) {
    for Copies { link, link_name, addresses, leads_subnet } in leftovers {
        if *leads_subnet {
            promote_secondaries(batch, *link, true);
        }
        for copy in addresses.iter().filter(|copy| !is_replaced(*link, copy) || !copy.is_usable()) {
            remove_net(batch, copy.net, *link);
        }
        let setting = || fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link_name}/promote_secondaries"));
        if *leads_subnet && setting().is_ok_and(|value| value.trim() == "0") {
            promote_secondaries(batch, *link, false);
        }
    }
}

/// Removing an address or a route that is already gone is no error.
pub(super) fn execute(netlink: &Netlink, batch: &Batch) -> io::Result<()> {
    netlink.execute_in_parts(batch, is_already_gone)
}

fn is_already_gone(request: u16, error: Errno) -> bool {
    // `ENXIO` means that IPv6 is disabled on the link.
    !matches!(request, libc::RTM_NEWADDR | libc::RTM_NEWROUTE)
        && matches!(error, Errno::ADDRNOTAVAIL | Errno::NODEV | Errno::NXIO | Errno::SRCH)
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

fn promote_secondaries(batch: &mut Batch, link: u32, on: bool) {
    const IPV4_DEVCONF_PROMOTE_SECONDARIES: u16 = 20;
    set_ipv4_option(batch, link, IPV4_DEVCONF_PROMOTE_SECONDARIES, on.into());
}

pub(super) const IFLA_INET_CONF: u16 = 1;

/// Sets one of a link's sysctls, through netlink as `/proc/sys` is read-only in a container.
pub(super) fn set_ipv4_option(batch: &mut Batch, link: u32, option: u16, value: u32) {
    let mut attributes = value.to_ne_bytes().to_vec();
    for kind in [option, IFLA_INET_CONF, libc::AF_INET as u16, libc::IFLA_AF_SPEC] {
        let len = 4 + attributes.len() as u16;
        attributes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &attributes].concat();
    }
    let header = [0, link, 0, 0].map(u32::to_ne_bytes);
    batch.push_bytes(libc::RTM_SETLINK, 0, &[header.as_flattened(), &attributes].concat());
}
