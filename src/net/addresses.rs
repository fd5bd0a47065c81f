//! Puts the VIPs on their links and takes them off, with requests that are built before they are needed.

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

use super::netlink::{Batch, Netlink};
use super::placement::{Copies, Placement};
use super::topology::{ADDRESS_MARK, SERVICE_METRIC};
use crate::election::ADDRESS_LIFETIME;

#[derive(Default)]
pub struct Addresses {
    take: Batch,
    refresh: Batch,
    release: Batch,
}

impl Addresses {
    /// Builds the requests again. They name no address but the placements' VIPs.
    pub fn prepare(&mut self, placements: &[Placement]) {
        (self.take, self.release) = Default::default();
        self.refresh = additions(placements, ADDRESS_LIFETIME);
        for placement in placements {
            let home = placement.link();
            if let Some(link) = home {
                // IPv4 allows the VIP twice with two prefixes, so the new one goes on first and there is no gap.
                if placement.vip.is_ipv6() {
                    remove_misfits(&mut self.take, placement, home);
                }
                add(&mut self.take, link, placement.vip, ADDRESS_LIFETIME);
                if placement.vip.is_ipv4() {
                    remove_misfits(&mut self.take, placement, home);
                }
                self.release.push(libc::RTM_DELADDR, 0, &message(link, placement.vip.into()));
            }
            remove_misfits(&mut self.release, placement, home);
        }
    }

    pub fn take(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.take)
    }

    pub fn refresh(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.refresh)
    }

    pub fn release(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.release)
    }

    pub fn linger(&self, netlink: &Netlink, placements: &[Placement], lifetime: Duration) -> io::Result<()> {
        execute(netlink, &additions(placements, lifetime))
    }
}

/// Removing an address that is already gone is no error.
pub fn execute(netlink: &Netlink, batch: &Batch) -> io::Result<()> {
    netlink.execute(batch, is_already_gone)
}

pub fn is_already_gone(request: u16, error: Errno) -> bool {
    // `ENXIO` means that IPv6 is disabled on the link.
    request != libc::RTM_NEWADDR && matches!(error, Errno::ADDRNOTAVAIL | Errno::NODEV | Errno::NXIO)
}

fn additions(placements: &[Placement], lifetime: Duration) -> Batch {
    let mut batch = Batch::default();
    for (link, vip) in placements.iter().filter_map(|placement| Some((placement.link()?, placement.vip))) {
        add(&mut batch, link, vip, lifetime);
    }
    batch
}

/// With both of its attributes, a removal matches only an address with this very prefix.
pub fn message(link: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = if net.addr().is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    message.header.prefix_len = net.prefix_len();
    message.header.index = link;
    message.attributes = vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}

pub fn add(batch: &mut Batch, link: u32, vip: IpAddr, lifetime: Duration) {
    add_in_scope(batch, link, vip, lifetime, AddressScope::Universe);
}

/// An address that is there already keeps the scope that it has.
pub fn add_in_scope(batch: &mut Batch, link: u32, vip: IpAddr, lifetime: Duration, scope: AddressScope) {
    batch.push(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &addition(link, vip, lifetime, scope));
}

pub fn add_for_service(batch: &mut Batch, link: u32, address: IpAddr, lifetime: Duration, scope: AddressScope) {
    let mut message = addition(link, address, lifetime, scope);
    message.attributes.push(AddressAttribute::RoutePriority(SERVICE_METRIC));
    batch.push(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &message);
}

/// A host prefix that is deprecated from the start, so that it brings no route and is not chosen as a source.
fn addition(link: u32, vip: IpAddr, lifetime: Duration, scope: AddressScope) -> AddressMessage {
    let mut lifetimes = CacheInfo::default();
    // The largest value would mean for ever.
    lifetimes.ifa_valid = lifetime.as_secs().clamp(1, (u32::MAX - 1).into()) as u32;
    let mut message = message(link, vip.into());
    message.header.scope = scope;
    message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
    message.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(ADDRESS_MARK)));
    if vip.is_ipv6() {
        message.attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
    }
    message
}

/// Removes the copies that an addition at `home` cannot replace: those elsewhere, with another prefix, or stuck in DAD.
pub fn remove_misfits(batch: &mut Batch, placement: &Placement, home: Option<u32>) {
    for Copies { link, link_name, addresses, leads_subnet } in &placement.copies {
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
