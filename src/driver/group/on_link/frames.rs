//! Turns received frames into the election's events, and its requests into frames.

use std::net::IpAddr;
use std::{io, mem};

use super::links::Links;
use super::paths::Segment;
use crate::base::{BootTime, Mac};
use crate::election::timing::PEER_LIVES_FOR;
use crate::election::{Ask, Event, LinkIndex, LinkReport, Message, Node, Role, VipIndex};
use crate::net::Network;
use crate::net::listener::Interest;
use crate::net::placement::{IdentityKind, Placement};
use crate::net::sys::boot_time;
use crate::net::topology::Topology;
use crate::net::udp::LocalEndpoint;
use crate::wire::frame::{self, Frame, Kind, Parsed};
use crate::wire::marker::{Extension, GroupId, Marker};

impl Links {
    /// Asks for the group's frames from each link and family in use.
    pub(super) fn listen(&mut self, has_carrier: bool, network: &mut Network) -> io::Result<()> {
        let mut interests: Vec<Interest> = Vec::new();
        let mut awaits_host = has_carrier && !self.host_heard;
        let group = GroupId::of(self.placements[0].vip);
        for (index, placement) in self.placements.iter().enumerate() {
            let (vip, lead) = (placement.vip, index == 0);
            let Some(site) = &placement.site else { continue };
            let link = self.paths.segment_of(placement).and_then(|segment| segment.link);
            let witness = link.and_then(|link| self.witnesses[link.position()].asked);
            match interests.iter_mut().find(|other| other.is_for(site.index, vip.is_ipv6())) {
                Some(interest) => interest.vips.push(vip),
                None => interests.push(Interest {
                    link: site.index,
                    ipv6: vip.is_ipv6(),
                    vips: vec![vip],
                    group: link.map(|_| group),
                    gateway: site.gateway.filter(|_| lead).or(witness.filter(|it| it.is_ipv6() == vip.is_ipv6())),
                    everything: site.carrier && mem::take(&mut awaits_host),
                }),
            }
        }
        self.interests = interests;
        network.listeners.subscribe(&self.waker, &self.interests)
    }

    /// The event of the next frame that means something to the election.
    pub fn next_frame(&mut self, network: &mut Network) -> Option<Event> {
        loop {
            if let Some(event) = self.postponed.take() {
                return Some(event);
            }
            let Some(frame) = network.listeners.next(&self.waker) else { return self.next_echo_reply(network) };
            let topology = &network.monitor.topology;
            let Some(interest) = self.interests.iter().find(|it| it.is_for(frame.link, frame.ipv6)) else { continue };
            if self.ignores(frame.source, topology) {
                continue;
            }
            let is_first_host = interest.everything;
            self.postponed = frame.heard.and_then(|heard| self.interpret(heard, interest, topology));
            if let Some((heard, event)) = frame.heard.zip(self.postponed) {
                self.learn_from(heard, event, frame.link);
                // A switch checks only the frame's own sender, so the kernel must learn no other from it.
                if matches!(event, Event::Marked { from, link: LinkIndex::LEAD, .. } if from == heard.sender) {
                    self.heard_peer(heard.sender.address, Some(heard.sender.mac), boot_time(), network);
                }
            }
            // A frame that is read with no carrier may be from before it was lost.
            if is_first_host && self.has_carrier() {
                self.host_heard = true;
                // If the filter cannot be narrowed, it only lets more frames through.
                let _ = self.listen(true, network);
                return Some(Event::HostSeen);
            }
        }
    }

    fn ignores(&self, mac: Mac, topology: &Topology) -> bool {
        self.settings.ignore_macs.contains(&mac) || topology.owns(mac)
    }

    fn interpret(
        &self,
        Parsed { sender, kind, .. }: Parsed,
        interest: &Interest,
        topology: &Topology,
    ) -> Option<Event> {
        if self.ignores(sender.mac, topology) {
            return None;
        }
        let index_of = |address: IpAddr| {
            let first = self.placements.partition_point(|it| it.vip < address);
            let mut alike = self.placements[first..].iter().take_while(|it| it.vip == address);
            Some(VipIndex((first + alike.position(|it| it.is_at(interest.link))?) as u16))
        };
        let mac = self.peer_macs.resolve(sender.mac);
        let segment = self.paths.segments.iter().position(|it| it.is_at(interest.link, interest.ipv6))?;
        let Segment { link, ref site, .. } = self.paths.segments[segment];
        match kind {
            Kind::Question { about, marker: Some(marker), .. } => {
                let asks = index_of(about);
                let ours = Some(marker.group) == interest.group && (asks.is_some() || about == sender.address);
                let from = marker.extension.map_or(sender, |extension| extension.sender);
                let is_a_node =
                    from.address.is_ipv6() == self.placements[0].vip.is_ipv6() && frame::is_unicast(from.mac);
                (ours && is_a_node).then_some(Event::Marked { from, message: marker.message, asks, link: link? })
            }
            Kind::Question { about, claims, .. } => {
                index_of(about).filter(|_| claims).map(|vip| Event::Solicited { mac, vip })
            }
            Kind::Beacon(_) => None,
            Kind::Announcement => Some(Event::Announcement { mac, vip: index_of(sender.address)? }),
            Kind::Answer { to } if !topology.owns(to) => None,
            Kind::Answer { .. } if Some(sender.address) == interest.gateway => {
                let is_lead_gateway = segment == 0 && site.as_ref()?.gateway.is_some();
                Some(if is_lead_gateway { Event::GatewayAnswered(mac) } else { Event::WitnessAnswered(link?) })
            }
            Kind::Answer { .. } => Some(Event::Answer { mac, vip: index_of(sender.address)? }),
        }
    }

    /// Carries out [`Action::EchoVip`](crate::election::Action::EchoVip). With no address to send from, it does nothing.
    pub fn send_echo(&self, mac: Mac, vip: VipIndex, network: &mut Network) -> io::Result<()> {
        let placement = &self.placements[usize::from(vip.0)];
        let from = placement.site.as_ref().and_then(|site| Some(LocalEndpoint { me: site.node()?, link: site.index }));
        let to = Node { address: placement.vip, mac: self.mac_beside(placement, mac) };
        from.map_or(Ok(()), |from| network.echoes.send(from, to, &self.waker, &network.sender))
    }

    fn next_echo_reply(&self, network: &mut Network) -> Option<Event> {
        let address = network.echoes.next_reply(&self.waker)?;
        let (vip, _) = (0..).map(VipIndex).zip(&self.placements).find(|(_, placement)| placement.vip == address)?;
        Some(Event::VipEchoed(vip))
    }

    /// The MAC that a host has on this VIP's link, as far as is known.
    fn mac_beside(&self, placement: &Placement, mac: Mac) -> Mac {
        let link = self.paths.segment_of(placement).and_then(|segment| segment.link);
        link.and_then(|link| self.peer_macs.on_link(mac, link)).unwrap_or(mac)
    }

    /// Notes what a frame shows besides its event.
    fn learn_from(&mut self, Parsed { sender, kind, .. }: Parsed, event: Event, index: u32) {
        match (event, kind) {
            (Event::Marked { from, link, .. }, Kind::Question { marker: Some(marker), .. }) => {
                self.peer_macs.record_frame(from.mac, link, sender.mac);
                if self.paths.path(link).and_then(origin).is_some_and(|(usual, _)| usual != index) {
                    self.detour = Some(Detour { link, index, until: boot_time() + PEER_LIVES_FOR });
                }
                if let Some(witness) = marker.extension.and_then(|it| it.witness).filter(|it| !self.is_vip(*it)) {
                    self.witnesses[link.position()].add(witness);
                }
                let is_shared = self
                    .paths
                    .identity
                    .is_some_and(|it| (it.address, it.kind) == (from.address, IdentityKind::Borrowed));
                if is_shared && !self.paths.ambiguous.contains(&from.address) {
                    self.paths.ambiguous.push(from.address);
                    self.place_again();
                }
            }
            (Event::WitnessAnswered(link), _) => self.witnesses[link.position()].answered(sender.address),
            _ => {}
        }
    }

    /// Carries out [`Action::Frame`](crate::election::Action::Frame). A frame that cannot be sent is as good as lost.
    pub fn send_frame(&mut self, to: Option<Mac>, ask: Ask, message: Message, network: &mut Network) {
        match ask {
            Ask::Nothing | Ask::Vip(VipIndex::LEAD) => {
                for link in LinkIndex::all() {
                    self.send(self.paths.path(link).and_then(|path| self.copy_for(path, to, ask, message)), network);
                }
                self.send(self.detour().and_then(|path| self.copy_for(path, to, ask, message)), network);
            }
            Ask::FirstVipOn(link) => {
                self.send(self.paths.path(link).and_then(|path| self.copy_for(path, to, ask, message)), network);
            }
            Ask::Vip(vip) => self.send(self.probe(vip, to, message), network),
            Ask::Gateway => {
                let lead = &self.paths.segments[0];
                self.send(lead.usable_site().and_then(|site| lookup(lead, site.gateway?)), network);
            }
            Ask::Witness(link) => self.ask_witness(link, network),
        }
    }

    fn send(&mut self, frame: Option<Outgoing>, network: &Network) {
        let sent = frame.and_then(|Outgoing { index, frame }| network.sender.send([(index, &frame)]).ok());
        self.frames_sent += sent.unwrap_or(0) as u64;
    }

    fn detour(&self) -> Option<&Segment> {
        let Detour { link, index, .. } = self.detour.filter(|detour| boot_time() < detour.until)?;
        self.paths.segments.iter().find(|it| it.link == Some(link) && origin(it).is_some_and(|(at, _)| at == index))
    }

    fn is_vip(&self, address: IpAddr) -> bool {
        self.placements.binary_search_by_key(&address, |placement| placement.vip).is_ok()
    }

    /// One link's copy of a beacon, or of a probe for the lead VIP.
    fn copy_for(&self, segment: &Segment, to: Option<Mac>, ask: Ask, message: Message) -> Option<Outgoing> {
        let link = segment.link?;
        let to = match to {
            Some(peer) if link != LinkIndex::LEAD => Some(self.peer_macs.on_link(peer, link)?),
            to => to,
        };
        let (index, source) = origin(segment)?;
        let about = if ask == Ask::Nothing { source.address } else { segment.first_vip };
        Some(Outgoing { index, frame: frame::probe(source, to, about, Some(self.marker(segment, source, message)?))? })
    }

    fn probe(&self, vip: VipIndex, to: Option<Mac>, message: Message) -> Option<Outgoing> {
        let placement = self.placements.get(usize::from(vip.0))?;
        let segment = self.paths.segment_of(placement)?;
        let (index, source) = origin(segment)?;
        let to = to.map(|mac| self.mac_beside(placement, mac));
        let marker = self.marker(segment, source, message).filter(|_| segment.first_vip == self.placements[0].vip);
        Some(Outgoing { index, frame: frame::probe(source, to, placement.vip, marker)? })
    }

    fn marker(&self, segment: &Segment, source: Node, message: Message) -> Option<Marker> {
        let (sender, report) = (self.paths.me()?, message.report);
        let witness = report.links.round.filter(|_| report.role == Role::Holder).and_then(|round| {
            segment.site.as_ref()?.gateway.or(self.witnesses[segment.link?.position()].in_turn(round))
        });
        let is_extended = sender != source || report.links != LinkReport::default();
        let extension = is_extended.then_some(Extension { sender, witness });
        Some(Marker { group: GroupId::of(self.placements[0].vip), message, extension })
    }

    fn ask_witness(&mut self, link: LinkIndex, network: &mut Network) {
        let (Some(segment), witnesses) = (self.paths.path(link), &mut self.witnesses[link.position()]) else { return };
        match segment.site.as_ref().and_then(|site| site.gateway) {
            Some(gateway) => witnesses.asked = Some(gateway),
            None => _ = witnesses.ask_next(),
        }
        let frame = witnesses.asked.and_then(|witness| lookup(segment, witness));
        if self.listen(true, network).is_ok() {
            self.send(frame, network);
        }
    }
}

/// A peer has lost the first of the VLANs that count as one link and sends on another, so it must be answered there too.
#[derive(Clone, Copy)]
pub struct Detour {
    link: LinkIndex,
    /// That VLAN's index in the kernel.
    index: u32,
    until: BootTime,
}

struct Outgoing {
    /// The link's index in the kernel.
    index: u32,
    frame: Frame,
}

/// The index of a usable segment's link, and the source of the frames there.
fn origin(segment: &Segment) -> Option<(u32, Node)> {
    segment.usable_site().map(|site| (site.index, site.source(segment.first_vip.is_ipv6())))
}

fn lookup(segment: &Segment, host: IpAddr) -> Option<Outgoing> {
    let (index, source) = origin(segment)?;
    Some(Outgoing { index, frame: frame::lookup(source, None, host)? })
}
