//! Turns received frames into the election's events, and its requests into frames.

use std::io;
use std::net::IpAddr;

use super::links::Links;
use crate::base::Mac;
use crate::election::{Ask, Event, Message, Node, VipIndex};
use crate::net::Network;
use crate::net::listener::Interest;
use crate::net::placement::Site;
use crate::net::topology::Topology;
use crate::net::udp::LocalEndpoint;
use crate::wire::frame::{self, Kind, Parsed};
use crate::wire::marker::{GroupId, Marker};

impl Links {
    /// Asks for the group's frames from each link and family in use.
    pub(super) fn listen(&mut self, has_carrier: bool, network: &mut Network) -> io::Result<()> {
        let mut interests: Vec<Interest> = Vec::new();
        for (index, placement) in self.placements.iter().enumerate() {
            let (vip, lead) = (placement.vip, index == 0);
            let Some(site) = &placement.site else { continue };
            match interests.iter_mut().find(|other| other.is_for(site.index, vip.is_ipv6())) {
                Some(interest) => interest.vips.push(vip),
                None => interests.push(Interest {
                    link: site.index,
                    ipv6: vip.is_ipv6(),
                    vips: vec![vip],
                    group: lead.then(|| GroupId::of(vip)),
                    gateway: site.gateway.filter(|_| lead),
                    everything: lead && has_carrier && !self.host_heard,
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
            self.postponed = frame.heard.and_then(|heard| self.interpret(heard, interest, topology));
            // A frame that is read with no carrier may be from before it was lost.
            if interest.everything && self.has_carrier() {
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

    fn site(&self, vip: VipIndex) -> Option<&Site> {
        self.placements.get(usize::from(vip.0))?.site.as_ref()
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
        let mac = sender.mac;
        match kind {
            Kind::Question { about, marker: Some(marker), .. } => {
                let asks = index_of(about);
                let ours = Some(marker.group) == interest.group && (asks.is_some() || about == sender.address);
                ours.then_some(Event::Marked { from: sender, message: marker.message, asks })
            }
            Kind::Question { about, claims, .. } => {
                index_of(about).filter(|_| claims).map(|vip| Event::Solicited { mac, vip })
            }
            Kind::Beacon(_) => None,
            Kind::Announcement => Some(Event::Announcement { mac, vip: index_of(sender.address)? }),
            Kind::Answer { to } if !topology.owns(to) => None,
            Kind::Answer { .. } if Some(sender.address) == interest.gateway => Some(Event::GatewayAnswered(mac)),
            Kind::Answer { .. } => Some(Event::Answer { mac, vip: index_of(sender.address)? }),
        }
    }

    /// Carries out [`Action::EchoVip`](crate::election::Action::EchoVip). With no address to send from, it does nothing.
    pub fn send_echo(&self, mac: Mac, vip: VipIndex, network: &mut Network) -> io::Result<()> {
        let from = self.site(vip).and_then(|site| Some(LocalEndpoint { me: site.node()?, link: site.index }));
        let to = Node { address: self.settings.vips[usize::from(vip.0)].address, mac };
        from.map_or(Ok(()), |from| network.echoes.send(from, to, &self.waker, &network.sender))
    }

    fn next_echo_reply(&self, network: &mut Network) -> Option<Event> {
        let address = network.echoes.next_reply(&self.waker)?;
        self.settings
            .vips
            .iter()
            .position(|vip| vip.address == address)
            .map(|index| Event::VipEchoed(VipIndex(index as u16)))
    }

    /// Carries out [`Action::Frame`](crate::election::Action::Frame). With no address to send from, it does nothing.
    pub fn send_frame(&mut self, to: Option<Mac>, ask: Ask, message: Message, network: &Network) -> io::Result<()> {
        let vip = if let Ask::Vip(vip) = ask { vip } else { VipIndex::LEAD };
        let (Some(lead), Some(site)) = (self.site(VipIndex::LEAD), self.site(vip)) else { return Ok(()) };
        let Some(me) = site.node() else { return Ok(()) };
        let marker = Marker { group: GroupId::of(self.settings.vips[0].address), message };
        let frame = match ask {
            Ask::Nothing => frame::probe(me, to, me.address, Some(marker)),
            Ask::Gateway => site.gateway.and_then(|gateway| frame::lookup(me, to, gateway)),
            Ask::Vip(vip) => {
                let about = self.settings.vips[usize::from(vip.0)].address;
                // A marked frame names its sender, so it must come from the address that the node goes by.
                match lead.node().filter(|me| site.index == lead.index && me.address.is_ipv6() == about.is_ipv6()) {
                    Some(me) => frame::probe(me, to, about, Some(marker)),
                    None => frame::probe(me, to, about, None),
                }
            }
        };
        self.frames_sent += network.sender.send(frame.iter().map(|frame| (site.index, frame)))? as u64;
        Ok(())
    }
}
