//! A group's links: which one each VIP belongs on, their state, and the VIPs on them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::{io, mem};

use super::paths::Paths;
use super::witnesses::Witnesses;
use crate::base::{BootTime, Mac};
use crate::driver::effects::{Effect, Request, Step};
use crate::driver::peer_macs::PeerMacs;
use crate::election::{ADDRESS_LIFETIME, Event, Forms, LinkState, MAX_LINKS, MAX_PEERS, VipIndex, VipSet};
use crate::net::addresses::PrebuiltAddresses;
use crate::net::listener::Interest;
use crate::net::placement::{self, Placement};
use crate::net::poller::Waker;
use crate::net::sys::boot_time;
use crate::net::topology::{Change, Topology, prefixes_of};
use crate::net::{Error, Network, Reach, Settings};
use crate::wire::frame::{self, Frame};

/// In each turn, call [`Self::next_change`] and then [`Self::next_frame`], each until it returns `None`.
pub struct Links {
    pub(super) settings: Settings,
    pub(super) waker: Waker,
    pub(super) placements: Vec<Placement>,
    pub(super) paths: Paths,
    pub(super) peer_macs: PeerMacs,
    pub(super) witnesses: [Witnesses; MAX_LINKS],
    /// The topology has changed since the placements were made.
    is_outdated: bool,
    state: LinkState,
    events: VecDeque<Event>,
    /// Placements that come into force once the election has let go of the links before them.
    moving_to: Option<Vec<Placement>>,
    /// Where the VIPs were last seen, unless vipd has removed them since.
    seen: Presence,
    addresses: PrebuiltAddresses,
    /// While only some VIPs can be served, the requests for those. The others are left to expire.
    served: Option<PrebuiltAddresses>,
    announcements: Vec<Announcement>,
    /// For the next [`Step::Announce`].
    pub forms: Forms,
    pub(super) interests: Vec<Interest>,
    /// Why the node cannot receive frames. It must not take part then.
    listen_error: Option<io::Error>,
    /// Some other host's frame has arrived since the link got carrier.
    pub(super) host_heard: bool,
    /// A frame's own event, which waits while the frame is reported as [`Event::HostSeen`].
    pub(super) postponed: Option<Event>,
    pub(super) detour: Option<super::frames::Detour>,
    pub frames_sent: u64,
}

/// A frame that is built before it is needed.
struct Announcement {
    vip: IpAddr,
    link: u32,
    /// It is the first of the VIP's frames, and so not a gratuitous reply.
    is_first: bool,
    frame: Frame,
}

#[derive(Clone, Copy, Default)]
struct Presence {
    on_its_link: VipSet,
    on_any_link: VipSet,
}

impl Links {
    pub fn open(settings: Settings, waker: Waker, network: &mut Network) -> Result<Self, Error> {
        placement::verify(&settings, &network.monitor.topology)?;
        let mut links = Self {
            settings,
            waker,
            placements: Vec::new(),
            paths: Paths::default(),
            peer_macs: PeerMacs::new(MAX_PEERS),
            witnesses: Default::default(),
            is_outdated: false,
            state: LinkState::NoCarrier,
            events: VecDeque::new(),
            moving_to: None,
            seen: Presence::default(),
            addresses: PrebuiltAddresses::default(),
            served: None,
            announcements: Vec::new(),
            forms: Forms::Both,
            interests: Vec::new(),
            listen_error: None,
            host_heard: false,
            postponed: None,
            detour: None,
            frames_sent: 0,
        };
        links.adopt(links.place(network), network);
        links.events = [Event::Layout(links.paths.layout), Event::Link(links.state)].into();
        Ok(links)
    }

    /// Returns whether the changes may concern this group. Another group's VIPs do not.
    pub fn note_changes(&mut self, changes: &[Change]) -> bool {
        self.is_outdated |= changes.iter().any(|change| change.may_concern(&self.settings.vips));
        self.is_outdated
    }

    /// The next event about the links, or about the VIPs on them.
    pub fn next_change(&mut self, network: &mut Network) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            if let Some(placements) = self.moving_to.take() {
                self.adopt(placements, network);
                continue;
            }
            if !mem::take(&mut self.is_outdated) {
                return None;
            }
            let placements = self.place(network);
            if self.has_carrier() && !has_lasting_link(&self.placements, &placements) {
                self.set_state(LinkState::NoCarrier, network);
                self.moving_to = Some(placements);
            } else if placements != self.placements || self.next_paths(&placements, network) != self.paths {
                self.adopt(placements, network);
            } else {
                self.check_presence();
            }
        }
    }

    /// Tries again whatever has failed. Call it now and then.
    pub fn repair(&mut self, network: &mut Network) {
        if self.listen_error.is_some() {
            self.adopt(self.place(network), network);
        }
        if self.paths.waits_until.is_some_and(|end| end <= boot_time()) {
            self.place_again();
        }
    }

    pub(super) fn place_again(&mut self) {
        self.is_outdated = true;
        self.waker.wake();
    }

    fn next_paths(&self, placements: &[Placement], network: &Network) -> Paths {
        self.paths.next(placements, &self.settings, &network.monitor.topology, boot_time())
    }

    fn served_among(&self, placements: &[Placement]) -> Vec<Placement> {
        placements.iter().filter(|placement| self.paths.serves(placement)).cloned().collect()
    }

    fn place(&self, network: &Network) -> Vec<Placement> {
        let topology = &network.monitor.topology;
        let place = |(index, vip)| Placement::new(vip, &self.settings, topology, self.placements.get(index));
        self.settings.vips.iter().enumerate().map(place).collect()
    }

    fn adopt(&mut self, placements: Vec<Placement>, network: &mut Network) {
        let paths = self.next_paths(&placements, network);
        let (before, served) = (mem::replace(&mut self.paths, paths), self.served_among(&placements));
        self.addresses = PrebuiltAddresses::new(&placements, ADDRESS_LIFETIME);
        self.served = (served.len() < placements.len()).then(|| PrebuiltAddresses::new(&served, ADDRESS_LIFETIME));
        self.announcements.clear();
        for (vip, site) in served.iter().filter_map(|placement| Some((placement.vip, placement.site.as_ref()?))) {
            let frames = frame::announcements(site.mac, vip, site.is_router);
            self.announcements.extend(frames.enumerate().map(|(nth, frame)| Announcement {
                vip,
                link: site.index,
                is_first: nth == 0,
                frame,
            }));
        }
        self.events.extend(has_new_mac(&self.placements, &placements).then_some(Event::Rewired));
        self.placements = placements;
        let (was_up, state) = (self.is_up(), self.paths.state);
        self.events.extend((self.paths.layout != before.layout).then_some(Event::Layout(self.paths.layout)));
        self.host_heard &= state != LinkState::NoCarrier;
        self.listen_error = self.listen(state != LinkState::NoCarrier, network).err();
        self.set_state(if self.listen_error.is_some() { LinkState::NoCarrier } else { state }, network);
        if was_up && self.is_up() && self.paths.has_new_link(&before) {
            self.events.push_back(Event::LinkReturned);
            self.seen = Presence::default();
        }
        self.check_presence();
    }

    fn check_presence(&mut self) {
        // The monitor has read every message, so a VIP that is missing is not one that vipd removed and put back.
        let now = Presence { on_its_link: self.vips_where(Placement::is_on_its_link), on_any_link: self.present() };
        let before = mem::replace(&mut self.seen, now);
        let is_wanted = |vip: VipIndex| !self.is_up() || self.paths.serves(&self.placements[usize::from(vip.0)]);
        let has_lost = |before: VipSet, now: VipSet| before.iter().any(|vip| !now.contains(vip) && is_wanted(vip));
        if has_lost(before.on_its_link, now.on_its_link) || has_lost(before.on_any_link, now.on_any_link) {
            self.events.push_back(Event::AddressGone);
        }
    }

    fn set_state(&mut self, state: LinkState, network: &mut Network) {
        if mem::replace(&mut self.state, state) != state {
            self.host_heard &= state != LinkState::NoCarrier;
            self.lead_index()
                .and_then(|link| network.neighbours.get_mut(&link))
                .into_iter()
                .for_each(|it| it.recheck());
            self.events.push_back(Event::Link(state));
        }
    }

    fn is_up(&self) -> bool {
        matches!(self.state, LinkState::Up { .. })
    }

    pub(super) fn has_carrier(&self) -> bool {
        self.state != LinkState::NoCarrier
    }

    /// The VIPs that are on the node, on any link, and that a release would remove.
    pub fn present(&self) -> VipSet {
        self.vips_where(Placement::is_present)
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

    /// The lead VIP's link, unless datagrams to this peer leave by another. There its MAC is not the one that it reports.
    pub fn link_to(&self, peer: IpAddr, topology: &Topology) -> Option<u32> {
        let lead = self.lead_index().filter(|_| !self.paths.goes_by_another_link())?;
        let mut links = prefixes_of(peer).flat_map(|subnet| topology.links_in(subnet)).peekable();
        (links.peek().is_none() || links.any(|link| link.index == lead)).then_some(lead)
    }

    pub fn heard_peer(&self, peer: IpAddr, mac: Option<Mac>, now: BootTime, network: &mut Network) {
        if let Some(link) = self.link_to(peer, &network.monitor.topology) {
            network.neighbours.entry(link).or_default().heard(peer, mac, now);
        }
    }

    /// Call before sending a packet to a peer.
    pub fn prepare_to_reach(&self, peer: IpAddr, now: BootTime, network: &mut Network) -> Reach {
        if placement::is_made_up(peer) {
            return Reach::NotNow;
        }
        let Network { monitor, neighbours, netlink, .. } = network;
        let link = self.link_to(peer, &monitor.topology).and_then(|index| monitor.topology.links.get(&index));
        link.map_or(Reach::Unconfirmed, |link| {
            neighbours.entry(link.index).or_default().prepare(netlink, link, peer, now)
        })
    }

    pub fn lead_index(&self) -> Option<u32> {
        Some(self.placements.first()?.site.as_ref()?.index)
    }

    pub fn lead_mac(&self) -> Option<Mac> {
        Some(self.placements.first()?.site.as_ref()?.mac)
    }

    pub fn lead_name(&self) -> Option<&str> {
        Some(&self.placements.first()?.choice.as_ref()?.name)
    }

    /// The node's own address beside each VIP, the lead VIP's first, and the one that it goes by.
    pub fn own_addresses(&self) -> Vec<IpAddr> {
        let mut own: Vec<_> = self.placements.iter().filter_map(|placement| placement.site.as_ref()?.own).collect();
        own.dedup();
        own.extend(self.paths.me().map(|me| me.address).filter(|me| !own.contains(me)));
        own
    }

    /// Why the state is not [`LinkState::Up`], in words.
    pub fn obstacle(&self) -> String {
        let placements = self.moving_to.as_ref().unwrap_or(&self.placements);
        (placements.iter().find_map(Placement::obstacle))
            .or_else(|| self.paths.obstacle().filter(|_| self.state == LinkState::NoAddress))
            .or_else(|| self.listen_error.as_ref().map(|error| format!("cannot listen for ARP or NDP: {error}")))
            .unwrap_or_else(|| "the link changed, or lost carrier for a moment".to_owned())
    }
}

/// A group's VIPs come and go together, by requests that are built before they are needed.
impl Effect for Links {
    fn apply(&mut self, Request { step, addresses, network, .. }: &mut Request) -> io::Result<()> {
        match *step {
            Step::Take => self.served.as_ref().unwrap_or(&self.addresses).take(&network.netlink),
            Step::Announce => {
                let announcements = self.announcements.iter().filter(|it| it.is_first || self.forms == Forms::Both);
                let announcements = announcements.filter(|it| addresses.binary_search(&it.vip).is_ok());
                self.frames_sent += network.sender.send(announcements.map(|it| (it.link, &it.frame)))? as u64;
                Ok(())
            }
            Step::Refresh => self.served.as_ref().unwrap_or(&self.addresses).refresh(&network.netlink),
            Step::Linger(lifetime) => {
                PrebuiltAddresses::new(&self.served_among(&self.placements), lifetime).refresh(&network.netlink)
            }
            Step::Release => {
                self.seen = Presence::default();
                self.addresses.release(&network.netlink)
            }
            // Neighbours cannot be told to forget a MAC. The next holder's announcement replaces it.
            Step::Withdraw | Step::Depart => Ok(()),
        }
    }
}

/// Whether some VIP's link has another MAC than before.
fn has_new_mac(before: &[Placement], after: &[Placement]) -> bool {
    let mut sites =
        before.iter().zip(after).filter_map(|(before, after)| before.site.as_ref().zip(after.site.as_ref()));
    sites.any(|(before, after)| before.index == after.index && before.mac != after.mac)
}

/// Whether some VIP has the same link as before, with carrier all along.
fn has_lasting_link(before: &[Placement], after: &[Placement]) -> bool {
    let link = |placement: &Placement| {
        placement.site.as_ref().filter(|site| site.carrier).map(|site| (site.index, site.carrier_changes))
    };
    before.iter().map(link).zip(after.iter().map(link)).any(|(before, after)| before.is_some() && before == after)
}
