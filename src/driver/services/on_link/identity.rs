//! The address that this node goes by in one link's election. It is chosen as a group's is, but in either family.
//!
//! Nodes that elect in different families would not hear each other. So all use IPv4 as soon as one of them does.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::BootTime;
use crate::config::vips::is_link_local;
use crate::net::placement::{Candidates, Identity, IdentityKind, Site, is_made_up};
use crate::net::topology::Topology;

/// It is longer than the link is without beacons while its leader is replaced.
const IPV4_REMEMBERED_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct OwnIdentity {
    current: Option<Identity>,
    /// Whether the node has ever had an IPv4 and an IPv6 address on the link.
    had_address: [bool; 2],
    /// The link has lost the address that the node goes by.
    is_lost: bool,
    /// Another node still has its address, so this one must not go by one that it has lost.
    is_worse_off: bool,
    ipv4_heard_until: BootTime,
    /// Borrowed addresses that another node goes by too, as on a container bridge.
    ambiguous: Vec<IpAddr>,
    /// Another of the node's links has the same subnet, and may have an election too.
    pub shares_subnet: bool,
}

impl OwnIdentity {
    /// `sites` are those of a link with carrier.
    pub fn choose(&mut self, sites: &[Site; 2], topology: &Topology, now: BootTime) -> IpAddr {
        for (had_address, site) in self.had_address.iter_mut().zip(sites) {
            *had_address |= site.own.is_some();
        }
        let [v4, v6] = [false, true].map(|ipv6| self.best_in_family(&sites[usize::from(ipv6)], ipv6, topology));
        let was_borrowed = self.current.is_some_and(|it| it.kind == IdentityKind::Borrowed);
        let chosen = match v4.kind {
            IdentityKind::OnLeadLink => v4,
            IdentityKind::Borrowed if was_borrowed || self.had_address != [false, true] => v4,
            _ if now < self.ipv4_heard_until || v6.kind != IdentityKind::OnLeadLink => v4,
            _ => v6,
        };
        self.current = Some(chosen);
        let has_address = sites[usize::from(chosen.address.is_ipv6())].own.is_some();
        self.is_lost = !has_address && !self.is_borrowed();
        self.is_worse_off &= !has_address;
        chosen.address
    }

    fn best_in_family(&self, site: &Site, ipv6: bool, topology: &Topology) -> Identity {
        let previous = self.current.filter(|it| it.address.is_ipv6() == ipv6);
        let candidates = Candidates {
            topology,
            ipv6,
            mac: site.mac,
            lead: Some(site),
            lead_had_address: previous.is_some() && !self.is_borrowed() && !self.is_worse_off,
            vip_links: &[],
            listed: &[],
            is_excluded: &|address| self.ambiguous.contains(&address),
            previous,
        };
        candidates.choose()
    }

    /// Whether the node must take no part, as it has no IPv4 address and another has. As their leader it could reach none.
    pub fn must_stand_aside(&self, now: BootTime) -> bool {
        now < self.ipv4_heard_until && self.current.is_some_and(|it| it.kind == IdentityKind::MadeUp)
    }

    pub fn lose_carrier(&mut self) {
        (self.current, self.is_lost) = (None, false);
    }

    /// Whether the address fails to tell this link from the node's others.
    pub fn needs_channel(&self) -> bool {
        self.is_borrowed() || self.shares_subnet
    }

    /// Whether the node's other links may go by the same address.
    pub fn is_borrowed(&self) -> bool {
        self.current.is_some_and(|it| it.kind != IdentityKind::OnLeadLink || is_link_local(it.address))
    }

    /// Whether the node goes by an address that it no longer has. It does so until another node is known to be better
    /// off, because a change of address would take the other family's addresses down too.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn had_address(&self, ipv6: bool) -> bool {
        self.had_address[usize::from(ipv6)]
    }

    /// Another node has answered for its own address.
    pub fn heard_answer(&mut self) {
        self.is_worse_off |= self.is_lost;
    }

    /// Another node goes by this address.
    pub fn heard_beacon(&mut self, sender: IpAddr, now: BootTime) {
        if sender.is_ipv4() && !is_made_up(sender) {
            self.ipv4_heard_until = now + IPV4_REMEMBERED_FOR;
        }
        let is_mine = self.is_borrowed() && self.current.is_some_and(|it| it.address == sender);
        if is_mine && !self.ambiguous.contains(&sender) {
            self.ambiguous.push(sender);
        }
    }
}
