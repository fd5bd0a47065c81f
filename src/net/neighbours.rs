//! Keeps the kernel from spending ARP frames on peers and clients whose MACs vipd knows, and on peers that are absent (P9).

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rtnetlink::packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourHeader, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage};
use rustix::io::Errno;

use super::netlink::{Batch, Netlink, attribute, ip_address, number};
use super::topology::Link;
use crate::base::{BootTime, Mac};
use crate::election::{MAX_PEERS, Node};
use crate::net::sys;
use crate::wire::frame;

/// A peer that was heard this recently is reachable, whatever the kernel has seen.
const HEARD_LATELY: Duration = Duration::from_secs(3);
/// The kernel's entry is read again after this long, as it may have been dropped or changed.
const CHECK_LASTS: Duration = Duration::from_secs(3);
const NEIGHBOUR_HEADER_LEN: usize = 12;
const ROUTE_HEADER_LEN: usize = 12;
/// The kernel asks three times, a second apart.
const LOOKUP_LASTS: Duration = Duration::from_secs(3);
/// Longer than the election leaves between its datagrams to an absent peer.
const KEEPS_PLACE: Duration = Duration::from_secs(6);

/// How a packet may go to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It may tell the kernel that the peer is reachable.
    Confirmed,
    Unconfirmed,
    /// The peer has no address, or it is absent and it is another's turn to be looked for.
    NotNow,
}

/// The peers on one link, of all groups.
#[derive(Default)]
pub struct Neighbours {
    lookups: Lookups,
    peers: Vec<Neighbour>,
}

struct Neighbour {
    address: IpAddr,
    heard: BootTime,
    /// The MAC that the peer last gave as its own, and when.
    mac: Option<(Mac, BootTime)>,
    /// What the kernel's entry allowed when it was last compared with that MAC, and when.
    checked: Option<(Reach, BootTime)>,
}

impl Neighbours {
    /// The kernel empties its table when a link changes.
    pub fn recheck(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.checked = None);
    }

    /// An echo's reply gives no `mac`.
    pub fn heard(&mut self, address: IpAddr, mac: Option<Mac>, now: BootTime) {
        let fresh = Neighbour { address, heard: now, mac: mac.map(|mac| (mac, now)), checked: None };
        if let Some(peer) = self.peers.iter_mut().find(|peer| peer.address == address) {
            if mac.is_some() && mac != peer.mac.map(|(known, _)| known) {
                peer.checked = None;
            }
            (peer.heard, peer.mac) = (now, fresh.mac.or(peer.mac));
        } else if self.peers.len() < 2 * MAX_PEERS {
            self.peers.push(fresh);
        } else if let Some(oldest) = self.peers.iter_mut().min_by_key(|peer| peer.heard) {
            *oldest = fresh;
        }
    }

    /// Call before sending to a peer.
    pub fn prepare(&mut self, netlink: &Netlink, link: &Link, address: IpAddr, now: BootTime) -> Reach {
        let heard_lately = |peer: &&mut Neighbour| peer.address == address && now - peer.heard < HEARD_LATELY;
        let Some(peer) = self.peers.iter_mut().find(heard_lately) else {
            let must_wait = costs_a_lookup(netlink, link, address) && !self.lookups.admit(address, now);
            return if must_wait { Reach::NotNow } else { Reach::Unconfirmed };
        };
        // Only replies to echoes have been heard, and they prove that the kernel's entry works.
        let Some((mac, _)) = peer.mac.filter(|(_, heard)| now - *heard < HEARD_LATELY) else { return Reach::Confirmed };
        peer.checked.take_if(|(_, checked)| now - *checked >= CHECK_LASTS);
        peer.checked.get_or_insert_with(|| (align_entry(netlink, link.index, address, mac), now)).0
    }
}

/// Whether a packet for this address would set the kernel asking for its MAC by ARP.
fn costs_a_lookup(netlink: &Netlink, link: &Link, address: IpAddr) -> bool {
    if address.is_ipv6() || !link.addresses.iter().any(|own| own.net.contains(&address)) {
        return false;
    }
    match netlink.get(libc::RTM_GETNEIGH, &entry(link.index, address), &mut [0; 512]) {
        Ok(entry) => NeighbourHeader::parse(entry).is_ok_and(|header| header.state == NeighbourState::Failed),
        Err(error) => error == Errno::NOENT,
    }
}

/// Gives the kernel's entry this MAC, unless it is an operator's. Confirming one with another MAC would keep it for ever.
fn align_entry(netlink: &Netlink, link: u32, address: IpAddr, mac: Mac) -> Reach {
    let flags = match netlink.get(libc::RTM_GETNEIGH, &entry(link, address), &mut [0; 512]) {
        Ok(found) if mac_in(found) == Some(mac) => return Reach::Confirmed,
        Ok(found) if is_static(found) => return Reach::Unconfirmed,
        Ok(_) => NLM_F_REPLACE,
        Err(_) => NLM_F_EXCL,
    };
    // If this fails, the kernel asks for the MAC as usual.
    write_entry(netlink, link, address, mac, flags).map_or(Reach::Unconfirmed, |()| Reach::Confirmed)
}

/// Gives the kernel the MAC of a host on one of its links, unless it has an entry. If the MAC is wrong, or this fails,
/// the kernel asks as usual.
pub fn add_if_missing(netlink: &Netlink, address: IpAddr, mac: Mac) {
    if let Some(link) = link_of(netlink, address).filter(|_| frame::is_unicast(mac)) {
        let _ = write_entry(netlink, link, address, mac, NLM_F_EXCL);
    }
}

/// The link on which a host is reached without a gateway.
fn link_of(netlink: &Netlink, address: IpAddr) -> Option<u32> {
    let (mut request, mut buffer) = (RouteMessage::default(), [0; 1024]);
    request.header.address_family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    request.attributes = vec![RouteAttribute::Destination(address.into())];
    let route = netlink.get(libc::RTM_GETROUTE, &request, &mut buffer).ok()?;
    let (header, attributes) = route.split_first_chunk::<ROUTE_HEADER_LEN>()?;
    let is_direct = header[7] == libc::RTN_UNICAST && attribute(attributes, libc::RTA_GATEWAY).is_none();
    attribute(attributes, libc::RTA_OIF).and_then(number).filter(|_| is_direct)
}

/// The MACs that the kernel knows, on all links.
pub fn macs() -> io::Result<HashMap<IpAddr, Mac>> {
    let mut macs = HashMap::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let mut request = [0; NEIGHBOUR_HEADER_LEN];
        request[0] = family as u8;
        Netlink::route()?.dump(libc::RTM_GETNEIGH, &request, |message| {
            let address = message.payload.get(NEIGHBOUR_HEADER_LEN..).and_then(|it| attribute(it, libc::NDA_DST));
            macs.extend(address.and_then(ip_address).zip(mac_in(message.payload).filter(|mac| mac.0 != [0; 6])));
        })?;
    }
    Ok(macs)
}

/// Some of the hosts whose MACs the kernel knows on one link. Those that it has confirmed lately come first.
pub fn hosts_on(link: u32, ipv6: bool) -> io::Result<Vec<Node>> {
    const MAX_READ: usize = 256;
    let mut filter = NeighbourMessage::default();
    filter.header.family = if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
    filter.attributes = vec![NeighbourAttribute::IfIndex(link)];
    let mut request = vec![0; filter.buffer_len()];
    filter.emit(&mut request);
    let host_in = |entry: &[u8]| {
        let header = NeighbourHeader::parse(entry).ok().filter(|it| it.ifindex == link && !is_static(entry))?;
        let address = ip_address(attribute(entry.get(NEIGHBOUR_HEADER_LEN..)?, libc::NDA_DST)?)?;
        Some((header.state != NeighbourState::Reachable, Node { address, mac: mac_in(entry)? }))
    };
    // Only closing its socket ends a list early.
    let (netlink, mut hosts) = (Netlink::route()?, Vec::new());
    let _ = sys::filter_netlink_dumps(&netlink);
    netlink.dump_while(libc::RTM_GETNEIGH, &request, |message| {
        hosts.extend(host_in(message.payload));
        hosts.len() < MAX_READ
    })?;
    hosts.sort_by_key(|(is_stale, _)| *is_stale);
    Ok(hosts.into_iter().map(|(_, host)| host).collect())
}

fn write_entry(netlink: &Netlink, link: u32, address: IpAddr, mac: Mac, flags: u16) -> io::Result<()> {
    let mut entry = entry(link, address);
    entry.header.state = NeighbourState::Stale;
    entry.attributes.push(NeighbourAttribute::LinkLayerAddress(mac.0.to_vec()));
    let mut batch = Batch::default();
    batch.push(libc::RTM_NEWNEIGH, NLM_F_CREATE | flags, &entry);
    netlink.execute(&batch, |_, _| false)
}

fn mac_in(entry: &[u8]) -> Option<Mac> {
    attribute(entry.get(NEIGHBOUR_HEADER_LEN..)?, libc::NDA_LLADDR)?.try_into().ok().map(Mac)
}

fn is_static(entry: &[u8]) -> bool {
    NeighbourHeader::parse(entry)
        .is_ok_and(|header| u16::from(header.state) & (libc::NUD_PERMANENT | libc::NUD_NOARP) != 0)
}

fn entry(link: u32, address: IpAddr) -> NeighbourMessage {
    let (family, destination) = match address {
        IpAddr::V4(v4) => (AddressFamily::Inet, NeighbourAddress::Inet(v4)),
        IpAddr::V6(v6) => (AddressFamily::Inet6, NeighbourAddress::Inet6(v6)),
    };
    let mut message = NeighbourMessage::default();
    message.header.family = family;
    message.header.ifindex = link;
    message.attributes = vec![NeighbourAttribute::Destination(destination)];
    message
}

/// Lets the kernel look for one absent peer at a time, in turn, so that they cost a frame a second between them.
/// A peer whose daemon runs does not wait here: its own frames are heard.
#[derive(Default)]
struct Lookups {
    busy_until: BootTime,
    /// Each with the time when it last asked.
    queue: Vec<(IpAddr, BootTime)>,
}

impl Lookups {
    fn admit(&mut self, address: IpAddr, now: BootTime) -> bool {
        self.queue.retain(|(_, asked)| now - *asked < KEEPS_PLACE);
        match self.queue.iter_mut().find(|(waiting, _)| *waiting == address) {
            Some((_, asked)) => *asked = now,
            None => self.queue.push((address, now)),
        }
        let admitted = now >= self.busy_until && self.queue[0].0 == address;
        if admitted {
            self.queue.remove(0);
            self.busy_until = now + LOOKUP_LASTS;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absent_peers_are_looked_for_one_at_a_time_and_each_has_its_turn() {
        let mut lookups = Lookups::default();
        let mut round = |second| {
            let now = BootTime::default() + Duration::from_secs(second);
            (1..=3).filter(|host| lookups.admit([192, 0, 2, *host].into(), now)).collect::<Vec<u8>>()
        };
        assert_eq!([0, 1, 5, 10, 15].map(&mut round), [vec![1], vec![], vec![2], vec![3], vec![1]]);
    }
}
