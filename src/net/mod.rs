//! The VIPs' links: their state, the addresses on them, and ARP and NDP. [`Links`] is the way in.

mod addresses;
mod announcer;
pub mod bpf;
mod connections;
mod error;
mod frames;
mod inquiry;
mod inspect;
mod listener;
mod neighbours;
pub mod netlink;
mod nftables;
pub mod ping;
mod placement;
pub mod poller;
mod port_filter;
mod redirect;
mod routed;
#[cfg(test)]
pub mod sandbox;
mod services;
mod survey;
pub mod sys;
mod table;
mod topology;
pub mod udp;
mod watch;

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rustix::thread::CapabilitySet;

use self::addresses::Addresses;
pub use self::announcer::Announcer;
use self::announcer::LinkAnnouncer;
pub use self::connections::reset_connections;
pub use self::error::Error;
pub use self::inquiry::Inquiry;
pub use self::inspect::{Home, Inspection, Stray};
use self::listener::Listener;
use self::neighbours::Neighbours;
pub use self::neighbours::Reach;
use self::placement::Placement;
pub use self::port_filter::{HeldAddresses, OpenPorts, Port, PortFilter};
pub use self::redirect::{Keepalive, Redirect};
pub use self::routed::{RoutedAddresses, lasting_addresses_beside};
pub use self::services::{Hand, Leftovers, Refusal, ServiceLinks, ServiceSettings};
pub use self::survey::Survey;
pub use self::table::Table;
use self::topology::Topology;
use self::watch::Watch;
use crate::base::{BootTime, Mac};
use crate::election::{Event, LinkState, VipIndex, VipSet};
use crate::net::poller::Poller;
use crate::wire::marker::GroupId;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The first is the lead VIP.
    pub vips: Vec<IpAddr>,
    pub interface: Option<String>,
    /// If the node has one of these addresses, it is the one that the node goes by.
    pub peers: Vec<IpAddr>,
    pub ignore_macs: Vec<Mac>,
}

/// Checks the privileges, the choice of links, and that no VIP is the node's own address. It changes nothing.
pub fn verify(settings: &Settings) -> Result<(), Error> {
    check_capabilities()?;
    placement::verify(settings, &Topology::read().map_err(Error::during("list the node's links"))?)
}

/// The link that a VIP goes on.
pub struct Location {
    pub vip: IpAddr,
    pub link: String,
    pub mac: Mac,
    pub own: Option<IpAddr>,
    /// The node has the VIP now.
    pub held: bool,
}

/// It needs no privileges. The error says why some VIP has no link.
pub fn locate(settings: &Settings) -> Result<Vec<Location>, String> {
    let topology = Topology::read().map_err(|error| format!("cannot list the node's links: {error}"))?;
    let locate = |&vip: &IpAddr| {
        let placement = Placement::new(vip, settings, &topology, None);
        let (choice, site) =
            placement.choice.as_ref().zip(placement.site.as_ref()).ok_or_else(|| placement.obstacle())?;
        Ok(Location { vip, link: choice.name.clone(), mac: site.mac, own: site.own, held: placement.is_present() })
    };
    settings.vips.iter().map(locate).collect::<Result<_, _>>().map_err(Option::unwrap_or_default)
}

pub fn check_capabilities() -> Result<(), Error> {
    let held = rustix::thread::capabilities(None).map_err(io::Error::from);
    let held = held.map_err(Error::during("read vipd's capabilities"))?.effective;
    let needed = [(CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"), (CapabilitySet::NET_RAW, "CAP_NET_RAW")];
    let missing: Vec<_> = needed.into_iter().filter(|(set, _)| !held.contains(*set)).map(|(_, name)| name).collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::Capabilities { missing: missing.join(" and ") }) }
}

/// One group's side of the kernel. No method waits for the network.
///
/// Whenever the poller wakes, call [`Self::next_change`] and then [`Self::next_frame`], each until it returns `None`.
pub struct Links {
    settings: Settings,
    group: GroupId,
    poller: Poller,
    watch: Watch,
    placements: Vec<Placement>,
    state: LinkState,
    changes: VecDeque<Event>,
    /// Placements that come into force once the election has let go of the links before them.
    moving_to: Option<Vec<Placement>>,
    /// The VIPs that were seen on their links, and on any link, since vipd last added or removed them.
    seen: [VipSet; 2],
    addresses: Addresses,
    announcer: LinkAnnouncer,
    listeners: Vec<Listener>,
    /// Why a listener is missing. A node that cannot hear must not take part.
    deaf: Option<io::Error>,
    host_heard: bool,
    /// A frame's own event, which waits while the frame is reported as [`Event::HostHeard`].
    heard_next: Option<Event>,
    neighbours: Neighbours,
}

impl Links {
    pub fn open(settings: Settings, poller: Poller) -> Result<Self, Error> {
        check_capabilities()?;
        let watch = Watch::open().map_err(Error::during("watch the node's links"))?;
        placement::verify(&settings, &watch.topology)?;
        let mut links = Self {
            group: GroupId::of(settings.vips[0]),
            settings,
            placements: Vec::new(),
            state: LinkState::NoCarrier,
            changes: VecDeque::new(),
            moving_to: None,
            seen: Default::default(),
            addresses: Addresses::open().map_err(Error::during("open a netlink socket"))?,
            announcer: LinkAnnouncer::open().map_err(Error::during("open a packet socket"))?,
            listeners: Vec::new(),
            deaf: None,
            host_heard: false,
            heard_next: None,
            neighbours: Neighbours::open().map_err(Error::during("open a netlink socket"))?,
            watch,
            poller,
        };
        links.poller.watch(&links.watch).map_err(Error::during("watch the node's links"))?;
        links.adopt(links.place());
        links.changes = [Event::Link(links.state)].into();
        links.seen = links.sighting();
        Ok(links)
    }

    /// The next [`Event::Link`] or [`Event::AddressGone`]. Each message read from the kernel is taken off `budget`.
    pub fn next_change(&mut self, budget: &mut usize) -> Option<Event> {
        loop {
            if let Some(change) = self.changes.pop_front() {
                return Some(change);
            }
            if let Some(placements) = self.moving_to.take() {
                self.adopt(placements);
                continue;
            }
            *budget = budget.checked_sub(1)?;
            if !self.watch.advance() {
                // With every message read, a VIP that is missing is not one that vipd removed and put back.
                let (before, now) = (self.seen, self.sighting());
                self.seen = now;
                let gone = before.iter().zip(now).any(|(before, now)| before.iter().any(|vip| !now.contains(vip)));
                return gone.then_some(Event::AddressGone);
            }
            let placements = self.place();
            if self.has_carrier() && !same_attachment(&self.placements, &placements) {
                self.set_state(LinkState::NoCarrier);
                self.moving_to = Some(placements);
            } else if placements != self.placements {
                self.adopt(placements);
            }
        }
    }

    /// Tries again whatever has failed. Call it now and then.
    pub fn repair(&mut self) {
        if self.deaf.is_some() {
            self.adopt(self.place());
        }
    }

    fn place(&self) -> Vec<Placement> {
        let place =
            |(index, &vip)| Placement::new(vip, &self.settings, &self.watch.topology, self.placements.get(index));
        self.settings.vips.iter().enumerate().map(place).collect()
    }

    fn adopt(&mut self, placements: Vec<Placement>) {
        self.addresses.prepare(&placements);
        self.announcer.prepare(&placements);
        self.placements = placements;
        let state = placement::state(&self.placements);
        self.host_heard &= state != LinkState::NoCarrier;
        self.deaf = self.listen().err();
        self.set_state(if self.deaf.is_some() { LinkState::NoCarrier } else { state });
    }

    fn set_state(&mut self, state: LinkState) {
        if state != self.state {
            self.state = state;
            self.host_heard &= state != LinkState::NoCarrier;
            self.neighbours.forget();
            self.changes.push_back(Event::Link(state));
        }
    }

    fn has_carrier(&self) -> bool {
        self.state != LinkState::NoCarrier
    }

    /// The VIPs that are on the node, on any link, and that a release would remove.
    pub fn present(&self) -> VipSet {
        self.vips_where(Placement::is_present)
    }

    fn sighting(&self) -> [VipSet; 2] {
        [self.vips_where(Placement::is_on_its_link), self.present()]
    }

    fn vips_where(&self, test: fn(&Placement) -> bool) -> VipSet {
        let mut vips = VipSet::default();
        let placements = (0..).map(VipIndex).zip(&self.placements);
        placements.filter(|(_, placement)| test(placement)).for_each(|(vip, _)| vips.insert(vip));
        vips
    }

    /// Each VIP that somebody else keeps on another link, with that link's name.
    pub fn foreign_copies(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        self.placements.iter().flat_map(|placement| placement.foreign.iter().map(|link| (placement.vip, link.as_str())))
    }

    pub fn take(&mut self) -> io::Result<()> {
        self.seen = Default::default();
        self.addresses.take()
    }

    pub fn refresh(&mut self) -> io::Result<()> {
        self.addresses.refresh()
    }

    pub fn release(&mut self) -> io::Result<()> {
        self.seen = Default::default();
        self.addresses.release()
    }

    pub fn linger(&mut self, lifetime: Duration) -> io::Result<()> {
        self.addresses.linger(&self.placements, lifetime)
    }

    pub fn announcer(&mut self) -> &mut impl Announcer {
        &mut self.announcer
    }

    pub fn frames_sent(&self) -> u64 {
        self.announcer.frames_sent
    }

    pub fn heard_peer(&mut self, peer: IpAddr, mac: Option<Mac>, now: BootTime) {
        self.neighbours.heard(peer, mac, now);
    }

    /// Call before sending a packet to a peer.
    pub fn prepare_to_reach(&mut self, peer: IpAddr, now: BootTime) -> Reach {
        let link = self.lead_index().and_then(|index| self.watch.topology.links.get(&index));
        link.map_or(Reach::Unconfirmed, |link| self.neighbours.prepare(link, peer, now))
    }

    pub fn lead_index(&self) -> Option<u32> {
        Some(self.placements.first()?.site.as_ref()?.index)
    }

    pub fn lead_name(&self) -> Option<&str> {
        Some(&self.placements.first()?.choice.as_ref()?.name)
    }

    /// The node's own address beside each VIP, the lead VIP's first.
    pub fn own_addresses(&self) -> Vec<IpAddr> {
        let mut own: Vec<_> = self.placements.iter().filter_map(|placement| placement.site.as_ref()?.own).collect();
        own.dedup();
        own
    }

    /// Why the state is not [`LinkState::Up`], in words.
    pub fn obstacle(&self) -> String {
        let placements = self.moving_to.as_ref().unwrap_or(&self.placements);
        (placements.iter().find_map(Placement::obstacle))
            .or_else(|| self.deaf.as_ref().map(|error| format!("cannot listen for ARP or NDP: {error}")))
            .unwrap_or_else(|| "the link changed, or lost carrier for a moment".to_owned())
    }
}

/// Whether each VIP has the same link as before, with carrier all along.
fn same_attachment(before: &[Placement], after: &[Placement]) -> bool {
    let attachment = |placement: &Placement| placement.site.as_ref().map(|site| (site.index, site.carrier_changes));
    before.iter().map(attachment).eq(after.iter().map(attachment))
}
