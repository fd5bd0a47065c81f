//! The address that a node goes by: in the election, in its datagrams and in the Lease's mark.

use std::net::{IpAddr, Ipv6Addr};

use super::{Site, View};
use crate::base::Mac;
use crate::net::topology::{Link, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub address: IpAddr,
    pub kind: IdentityKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdentityKind {
    /// It is on the lead VIP's link.
    OnLeadLink,
    /// It is on another link, and `--peers` names it.
    Listed,
    /// It is on another link, as the lead VIP's has none.
    Borrowed,
    /// The node has no address in the lead VIP's family, so it can exchange no datagrams.
    MadeUp,
}

/// What the choice of an [`Identity`] depends on. Its address is in the lead VIP's family.
pub struct Candidates<'a> {
    pub topology: &'a Topology,
    pub ipv6: bool,
    /// The MAC of the lead VIP's link.
    pub mac: Mac,
    pub lead: Option<&'a Site>,
    /// The lead VIP's link has had an address, which is likely to return.
    pub lead_had_address: bool,
    pub vip_links: &'a [u32],
    /// `--peers`.
    pub listed: &'a [IpAddr],
    /// The group's VIPs, and the addresses that another node was heard to go by.
    pub is_excluded: &'a dyn Fn(IpAddr) -> bool,
    pub previous: Option<Identity>,
}

impl Candidates<'_> {
    /// Prefers a listed address, then one on the lead VIP's link, then one on another link.
    pub fn choose(&self) -> Identity {
        let on_lead_link = |address| Identity { address, kind: IdentityKind::OnLeadLink };
        let own = self.lead.and_then(|site| site.own).map(on_lead_link);
        let is_listed = |identity: &Identity| self.listed.contains(&identity.address);
        (own.filter(is_listed))
            .or_else(|| self.listed_elsewhere())
            .or(self.previous.filter(is_listed))
            .or(own)
            .or(self.previous.filter(|_| self.lead_had_address))
            .or_else(|| self.link_local().map(on_lead_link))
            .or_else(|| self.borrow())
            .unwrap_or(Identity { address: made_up(self.mac, self.ipv6), kind: IdentityKind::MadeUp })
    }

    fn has(&self, address: IpAddr) -> bool {
        self.topology.copies(address).any(|(_, copy)| copy.is_usable() && !copy.is_vipds())
    }

    fn listed_elsewhere(&self) -> Option<Identity> {
        let address = self.listed.iter().copied().find(|address| self.has(*address))?;
        Some(Identity { address, kind: IdentityKind::Listed })
    }

    fn link_local(&self) -> Option<IpAddr> {
        let link = self.topology.links.get(&self.lead.filter(|_| self.ipv6)?.index)?;
        let usable = link.sample_of_addresses().iter().filter(|it| it.is_usable()).map(|it| it.net.addr());
        let is_link_local = |address| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        usable.filter(|address| !(self.is_excluded)(*address)).find(|address| is_link_local(*address))
    }

    /// The peers most likely share the group's other links, and after those the default route's.
    fn borrow(&self) -> Option<Identity> {
        let (topology, view) = (self.topology, View::of_family(self.ipv6, self.topology));
        let by_route = topology.default_routes.iter().filter(|it| it.is_ipv6() == self.ipv6).map(|it| &it.link);
        let preferred = self.vip_links.iter().chain(by_route).filter_map(|index| topology.links.get(index));
        let others = topology.links.values().filter(|link| link.has_carrier());
        let addresses = (preferred.chain(others).filter(|link| link.has_neighbours()))
            .flat_map(|link| view.own_addresses(link).filter(|it| it.is_usable()).map(|it| it.net.addr()));
        let previous = self.previous.map(|it| it.address).filter(|address| self.has(*address));
        let address = previous.into_iter().chain(addresses).find(|address| !(self.is_excluded)(*address))?;
        Some(Identity { address, kind: IdentityKind::Borrowed })
    }
}

/// Whether anything has given the node an address, in either family.
pub fn has_any_address(topology: &Topology) -> bool {
    let has_address =
        |link: &Link| [false, true].iter().any(|ipv6| View::of_family(*ipv6, topology).has_own_address(link));
    topology.links.values().any(has_address)
}

/// An IPv4 address is made in 0.0.0.0/8, which no host uses. It differs for any two MACs of one vendor.
fn made_up(mac: Mac, ipv6: bool) -> IpAddr {
    let [a, b, c, d, e, f] = mac.0;
    if ipv6 { link_local_of(mac).into() } else { [0, a ^ d, b ^ e, c ^ f].into() }
}

/// Whether a node that goes by this address has none at which it can be reached.
pub fn is_made_up(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(v4) if v4.octets()[0] == 0)
}

/// The link-local address that RFC 4291 derives from a MAC.
pub(super) fn link_local_of(mac: Mac) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.0;
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}
