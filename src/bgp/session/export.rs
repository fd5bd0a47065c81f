//! Which routes a session can carry, with which next hop, and the messages that bring the router up to date.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::base::Family;
use crate::bgp::decode::Open;
use crate::bgp::encode::{self, Path};
use crate::config::{Attributes, BgpPeer};

/// Host routes. Those of one group share their attributes.
pub type Routes = BTreeMap<IpAddr, Arc<Attributes>>;

/// This node's end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalAddresses {
    pub address: IpAddr,
    /// The node's own addresses on the same link, as next hops for the other family.
    pub link_v4: Option<Ipv4Addr>,
    pub link_v6: Option<Ipv6Addr>,
}

impl LocalAddresses {
    /// An IPv4 address of the node's, or else its IPv6 address folded into 10.0.0.0/8, since some routers insist that
    /// an ID looks like a unicast address.
    pub(super) fn router_id(&self) -> Ipv4Addr {
        match (self.address, self.link_v4) {
            (IpAddr::V4(address), _) | (_, Some(address)) => address,
            (IpAddr::V6(address), None) => {
                let folded = address.octets().into_iter().fold(0, |id, byte| (id * 257 + u64::from(byte)) % 0xff_fffd);
                Ipv4Addr::from_bits(10 << 24 | folded as u32)
            }
        }
    }
}

/// Why a session carries no routes of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Withheld {
    #[error("the router has not enabled {0} on this session")]
    NotEnabled(Family),
    #[error("this node has no {0} address on the session's link to give as the next hop: set --bgp-next-hop")]
    NoNextHop(Family),
}

impl Withheld {
    pub fn concerns(self, vip: IpAddr) -> bool {
        let (Self::NotEnabled(family) | Self::NoNextHop(family)) = self;
        family == Family::of(vip)
    }
}

pub(super) struct Export([Result<Path, Withheld>; 2]);

impl Export {
    pub fn new(local_as: u32, peer: &BgpPeer, local: &LocalAddresses, open: &Open) -> Self {
        Self(Family::BOTH.map(|family| {
            if !open.families.contains(&family) {
                return Err(Withheld::NotEnabled(family));
            }
            let (chosen, on_link) = match family {
                Family::V4 => (peer.next_hop_v4.map(IpAddr::V4), local.link_v4.map(IpAddr::V4)),
                Family::V6 => (peer.next_hop_v6.map(IpAddr::V6), local.link_v6.map(IpAddr::V6)),
            };
            let can_use_own = Family::of(local.address) == family || (family == Family::V4 && open.extended_next_hop);
            let next_hop = chosen.or(can_use_own.then_some(local.address)).or(on_link);
            Ok(Path {
                family,
                next_hop: next_hop.ok_or(Withheld::NoNextHop(family))?,
                local_as,
                internal: open.asn == local_as,
                four_octet_as: open.four_octet_as,
            })
        }))
    }

    pub fn withheld(&self) -> Vec<Withheld> {
        self.0.iter().filter_map(|path| path.err()).collect()
    }

    /// Announces every route, for a new session.
    pub fn first(&self, routes: &Routes, out: &mut Vec<u8>) {
        Family::BOTH.into_iter().for_each(|family| self.refresh(family, routes, out));
    }

    /// Has the router drop the routes that it kept from the last session and has not been sent again.
    pub fn end_of_rib(&self, out: &mut Vec<u8>) {
        for (family, path) in Family::BOTH.into_iter().zip(&self.0) {
            if !matches!(path, Err(Withheld::NotEnabled(_))) {
                encode::end_of_rib(family, out);
            }
        }
    }

    pub fn refresh(&self, family: Family, routes: &Routes, out: &mut Vec<u8>) {
        for path in self.0.iter().flatten().filter(|path| path.family == family) {
            announce(path, routes.iter(), out);
        }
    }

    pub fn changes(&self, old: &Routes, new: &Routes, out: &mut Vec<u8>) {
        for path in self.0.iter().flatten() {
            let gone = old.keys().copied().filter(|vip| Family::of(*vip) == path.family && !new.contains_key(vip));
            encode::withdraw(path.family, &Vec::from_iter(gone), out);
            announce(path, new.iter().filter(|(vip, attributes)| old.get(vip) != Some(attributes)), out);
        }
    }
}

/// Neighbouring routes with the same attributes share messages.
fn announce<'a>(path: &Path, routes: impl Iterator<Item = (&'a IpAddr, &'a Arc<Attributes>)>, out: &mut Vec<u8>) {
    let routes = Vec::from_iter(routes.filter(|(vip, _)| Family::of(**vip) == path.family));
    for alike in routes.chunk_by(|(_, one), (_, other)| one == other) {
        encode::announce(path, alike[0].1, &Vec::from_iter(alike.iter().map(|(vip, _)| **vip)), out);
    }
}
