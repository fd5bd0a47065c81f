//! Which of a group's links can carry its VIPs and its election now, and which address the node goes by.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::{BootTime, Family, Mac};
use crate::election::{Layout, LinkIndex, LinkState, Node};
use crate::net::Settings;
use crate::net::placement::{Candidates, Identity, IdentityKind, Placement, Site, has_any_address};
use crate::net::topology::Topology;

/// At the start, a link without an address gets this long to be given one.
const FIRST_ADDRESS_WAIT: Duration = Duration::from_secs(2);
/// The wait is this long if the node has no address anywhere, or the link has lost the one that it had.
const LONG_ADDRESS_WAIT: Duration = Duration::from_secs(5);

/// The VIPs of one link and family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    name: Option<String>,
    pub first_vip: IpAddr,
    vips: u16,
    pub site: Option<Site>,
    /// Links with one MAC, such as the VLANs of a trunk, share a switch port. Its frame budget has room for an election
    /// on two links, so all VLANs after the first count as one.
    pub link: Option<LinkIndex>,
    /// Its VIPs can be put on the link.
    is_usable: bool,
    /// The link's count of carrier changes when it last had an address.
    last_addressed: Option<u32>,
    /// Since when it has had carrier and no address.
    unaddressed_since: Option<BootTime>,
}

impl Segment {
    fn new(placement: &Placement, previous: &Paths, topology: &Topology, now: BootTime) -> Self {
        let (site, before) = (placement.site.clone(), previous.segment_of(placement));
        let last_addressed = before.and_then(|before| before.last_addressed);
        // A network manager has put the address back. Its routes work, and so do the VIPs.
        let is_back = |site: &Site| site.has_tentative_address && last_addressed == Some(site.carrier_changes);
        let addressed = site.as_ref().filter(|site| site.own.is_some() || is_back(site)).map(|it| it.carrier_changes);
        let has_address = addressed.is_some();
        let has_family = |site: &Site| has_address || placement.vip.is_ipv4() || topology.has_ipv6(site.index);
        let is_usable = site.as_ref().is_some_and(|site| site.carrier && has_family(site));
        let since = before.and_then(|before| before.unaddressed_since).unwrap_or(now);
        Self {
            name: placement.choice.as_ref().map(|choice| choice.name.clone()),
            first_vip: placement.vip,
            vips: 1,
            site,
            link: None,
            is_usable,
            last_addressed: addressed.or(last_addressed),
            unaddressed_since: (is_usable && !has_address).then_some(since),
        }
    }

    fn contains(&self, placement: &Placement) -> bool {
        let name = placement.choice.as_ref().map(|choice| &choice.name);
        (self.name.as_ref(), self.first_vip.is_ipv6()) == (name, placement.vip.is_ipv6())
    }

    pub fn is_at(&self, index: u32, ipv6: bool) -> bool {
        self.first_vip.is_ipv6() == ipv6 && self.site.as_ref().is_some_and(|site| site.index == index)
    }

    pub fn usable_site(&self) -> Option<&Site> {
        self.site.as_ref().filter(|_| self.is_usable)
    }

    fn has_lost_address(&self) -> bool {
        self.last_addressed.is_some() && self.unaddressed_since.is_some()
    }

    fn shares_port_with(&self, other: &Self) -> bool {
        let mac = |segment: &Self| segment.site.as_ref().map(|site| site.mac);
        mac(self).is_some() && mac(self) == mac(other)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    /// In the order of their first VIPs.
    pub segments: Vec<Segment>,
    pub identity: Option<Identity>,
    /// The MAC that the lead VIP's link has, or last had.
    pub mac: Option<Mac>,
    /// Borrowed addresses that another node goes by too, as on a container bridge or behind a hypervisor's NAT.
    pub ambiguous: Vec<IpAddr>,
    pub state: LinkState,
    pub layout: Layout,
    /// The node takes no part until then, unless it is given an address first.
    pub waits_until: Option<BootTime>,
    has_been_up: bool,
}

impl Paths {
    /// The paths that follow these, once the placements or the topology have changed, or time has passed.
    pub fn next(&self, placements: &[Placement], settings: &Settings, topology: &Topology, now: BootTime) -> Self {
        let mut next = Self { segments: self.next_segments(placements, topology, now), ..self.clone() };
        let sites = || next.segments.iter().filter_map(|segment| segment.site.as_ref());
        let lead = &next.segments[0];
        next.mac = lead.site.as_ref().map(|site| site.mac).or(self.mac).or(sites().next().map(|site| site.mac));
        next.identity = next.mac.map(|mac| {
            let candidates = Candidates {
                topology,
                ipv6: lead.first_vip.is_ipv6(),
                mac,
                lead: lead.site.as_ref(),
                lead_had_address: lead.last_addressed.is_some(),
                vip_links: &Vec::from_iter(sites().map(|site| site.index)),
                listed: &settings.peers,
                is_excluded: &|address| {
                    self.ambiguous.contains(&address) || placements.iter().any(|it| it.vip == address)
                },
                previous: self.identity,
            };
            candidates.choose()
        });
        let is_configured = sites().any(|site| site.own.is_some()) || has_any_address(topology);
        // A VIP that is on the link already shows that the instance before this one has done the waiting.
        next.has_been_up |= placements.iter().any(Placement::is_present);
        next.waits_until = next.end_of_wait(is_configured).filter(|end| now < *end);
        next.state = next.link_state(placements);
        next.has_been_up |= matches!(next.state, LinkState::Up { .. });
        next.layout = next.lay_out(is_configured);
        next.layout.has_remote_peers = settings.peers.iter().any(|peer| next.is_remote(*peer, topology));
        next.layout.has_routed_peers = settings.peers.iter().any(|peer| topology.is_behind_router(*peer));
        next
    }

    fn next_segments(&self, placements: &[Placement], topology: &Topology, now: BootTime) -> Vec<Segment> {
        let (mut segments, mut free) = (Vec::<Segment>::new(), LinkIndex::all());
        for placement in placements {
            if let Some(segment) = segments.iter_mut().find(|segment| segment.contains(placement)) {
                segment.vips += 1;
                continue;
            }
            let segment = Segment::new(placement, self, topology, now);
            let same_link = segments.iter().find(|other| other.name == segment.name);
            let mut on_port = segments.iter().filter(|other| other.shares_port_with(&segment));
            let second_vlan = on_port.next().and_then(|first| on_port.find(|other| other.link != first.link));
            let link = match same_link.or(second_vlan) {
                Some(other) => other.link,
                None if segment.name.is_none() && !segments.is_empty() => None,
                None => free.next(),
            };
            segments.push(Segment { link, ..segment });
        }
        segments
    }

    fn usable(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_usable)
    }

    fn end_of_wait(&self, is_configured: bool) -> Option<BootTime> {
        let since = self.usable().filter_map(|segment| segment.unaddressed_since).max()?;
        let has_lost_all = self.usable().all(Segment::has_lost_address);
        match (self.has_been_up, has_lost_all || !is_configured) {
            (false, false) => Some(since + FIRST_ADDRESS_WAIT),
            (false, true) => Some(since + LONG_ADDRESS_WAIT),
            (true, _) => has_lost_all.then(|| since + LONG_ADDRESS_WAIT),
        }
    }

    fn link_state(&self, placements: &[Placement]) -> LinkState {
        let is_forbidden = placements.iter().filter_map(|it| it.site.as_ref()).any(|site| site.forbidden);
        let has_carrier = self.segments.iter().filter_map(|it| it.site.as_ref()).any(|site| site.carrier);
        match self.me() {
            _ if !has_carrier => LinkState::NoCarrier,
            Some(me) if self.usable().next().is_some() && !is_forbidden && self.waits_until.is_none() => {
                LinkState::Up { me, gateway: self.segments[0].usable_site().is_some_and(|site| site.gateway.is_some()) }
            }
            _ => LinkState::NoAddress,
        }
    }

    fn lay_out(&self, is_configured: bool) -> Layout {
        let has_other_link = self.segments.iter().any(|it| it.link.is_some_and(|link| link != LinkIndex::LEAD));
        let is_watched = has_other_link || self.goes_by_another_link();
        let mut layout = Layout::default();
        layout.shortfall.unconfigured = !is_configured || self.segments.iter().any(Segment::has_lost_address);
        for segment in &self.segments {
            layout.has_trunk |= self.segments.iter().any(|it| it.link != segment.link && it.shares_port_with(segment));
            layout.shortfall.vips += if segment.is_usable { 0 } else { segment.vips };
            match segment.link.filter(|_| is_watched) {
                Some(link) if segment.is_usable => layout.watched[link.position()] += segment.vips,
                Some(link) if self.path(link).is_none() => layout.down.insert(link),
                _ => {}
            }
        }
        layout
    }

    fn is_remote(&self, peer: IpAddr, topology: &Topology) -> bool {
        let lead = self.segments[0].site.as_ref().and_then(|site| topology.links.get(&site.index));
        !lead.is_some_and(|link| link.sample_of_addresses().iter().any(|own| own.net.contains(&peer)))
    }

    pub fn me(&self) -> Option<Node> {
        Some(Node { address: self.identity?.address, mac: self.mac? })
    }

    /// Whether the node's datagrams use another link than the lead VIP's.
    pub fn goes_by_another_link(&self) -> bool {
        self.identity.is_some_and(|it| matches!(it.kind, IdentityKind::Listed | IdentityKind::Borrowed))
    }

    /// The segment that carries the election on this link. A port may drop the frames of one that has lost its address.
    pub fn path(&self, link: LinkIndex) -> Option<&Segment> {
        self.usable().filter(|segment| segment.link == Some(link)).min_by_key(|segment| segment.has_lost_address())
    }

    pub fn segment_of(&self, placement: &Placement) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.contains(placement))
    }

    pub fn serves(&self, placement: &Placement) -> bool {
        self.segment_of(placement).is_some_and(|segment| segment.is_usable)
    }

    /// Whether some VIPs can be put on a link that was not usable all along since `before`.
    pub fn has_new_link(&self, before: &Self) -> bool {
        let key = |segment: &Segment| segment.site.as_ref().map(|site| (site.index, site.carrier_changes));
        let is_same = |now: &Segment, then: &Segment| (now.first_vip, key(now)) == (then.first_vip, key(then));
        !self.usable().all(|now| before.usable().any(|then| is_same(now, then)))
    }

    /// What is wrong with a link that has carrier, in words.
    pub fn obstacle(&self) -> Option<String> {
        self.segments.iter().find_map(|segment| {
            let (name, family) = (segment.name.as_ref()?, Family::of(segment.first_vip));
            let site = segment.site.as_ref().filter(|site| site.own.is_none())?;
            Some(match site.carrier && !segment.is_usable {
                true => format!("IPv6 is disabled on {name}"),
                false => format!("{name} has no {family} address of its own, and gets a few seconds to be given one"),
            })
        })
    }
}
