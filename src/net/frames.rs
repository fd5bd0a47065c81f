//! Turns received frames into the election's events, and its requests into frames.

use std::io;
use std::net::IpAddr;

use super::Links;
use super::listener::{Interest, Listener};
use super::placement::Site;
use crate::base::Mac;
use crate::election::{Ask, Event, Message, VipIndex};
use crate::wire::frame::{self, Heard, Kind};
use crate::wire::marker::Marker;

/// Longer frames are cut short, and then fail to parse. A marked one is 118 bytes at most.
pub const MAX_FRAME_LEN: usize = 512;

impl Links {
    /// Opens, adjusts and closes listeners until there is one for each link and family in use.
    pub(super) fn listen(&mut self) -> io::Result<()> {
        let mut interests: Vec<Interest> = Vec::new();
        for (index, placement) in self.placements.iter().enumerate() {
            let (vip, lead) = (placement.vip, index == 0);
            let Some(site) = &placement.site else { continue };
            match interests.iter_mut().find(|other| (other.link, other.ipv6) == (site.index, vip.is_ipv6())) {
                Some(interest) => interest.vips.push(vip),
                None => interests.push(Interest {
                    link: site.index,
                    ipv6: vip.is_ipv6(),
                    vips: vec![vip],
                    group: lead.then_some(self.group),
                    gateway: site.gateway.filter(|_| lead),
                    everything: lead && !self.host_heard,
                }),
            }
        }
        self.listeners.retain(|listener| interests.iter().any(|interest| listener.can_serve(interest)));
        for interest in interests {
            match self.listeners.iter_mut().find(|listener| listener.can_serve(&interest)) {
                Some(listener) => listener.set_interest(interest)?,
                None => {
                    let listener = Listener::open(interest)?;
                    self.poller.watch(&listener)?;
                    self.listeners.push(listener);
                }
            }
        }
        Ok(())
    }

    pub fn listener_count(&self) -> usize {
        self.listeners.len()
    }

    /// The next event from one listener's frames. Each frame read is taken off `budget`.
    pub fn next_frame(&mut self, listener: usize, budget: &mut usize) -> Option<Event> {
        let mut buffer = [0; MAX_FRAME_LEN];
        loop {
            if let Some(event) = self.heard_next.take() {
                return Some(event);
            }
            *budget = budget.checked_sub(1)?;
            let listener = self.listeners.get(listener)?;
            let bytes = listener.receive(&mut buffer)?;
            let event = frame::parse(bytes).and_then(|heard| self.interpret(heard, listener.interest()));
            let source = bytes.get(6..).and_then(<[u8]>::first_chunk).map(|mac| Mac(*mac));
            self.heard_next = event;
            // A frame that is read with no carrier may be from before it was lost.
            if listener.interest().everything && self.has_carrier() && source.is_some_and(|mac| !self.ignores(mac)) {
                self.host_heard = true;
                // If the filter cannot be narrowed, it only lets more frames through.
                let _ = self.listen();
                return Some(Event::HostHeard);
            }
        }
    }

    fn ignores(&self, mac: Mac) -> bool {
        self.settings.ignore_macs.contains(&mac) || self.watch.topology.owns(mac)
    }

    fn site(&self, vip: VipIndex) -> Option<&Site> {
        self.placements.get(usize::from(vip.0))?.site.as_ref()
    }

    fn interpret(&self, Heard { source, sender, kind }: Heard, interest: &Interest) -> Option<Event> {
        if self.ignores(source) || self.ignores(sender.mac) {
            return None;
        }
        let index_of = |address: IpAddr| {
            let position = self.settings.vips.iter().position(|vip| *vip == address && interest.vips.contains(vip))?;
            Some(VipIndex(position as u8))
        };
        let mac = sender.mac;
        match kind {
            Kind::Question { about, marker: Some(marker), .. } => {
                let asks = index_of(about);
                let ours = Some(marker.group) == interest.group && (asks.is_some() || about == sender.address);
                ours.then_some(Event::Marked { from: sender, message: marker.message, asks })
            }
            Kind::Question { about, claims, .. } => {
                index_of(about).filter(|_| claims).map(|_| Event::Solicited { mac })
            }
            Kind::Beacon(_) => None,
            Kind::Announcement => Some(Event::Announcement { mac, vip: index_of(sender.address)? }),
            Kind::Answer { to } if !self.watch.topology.owns(to) => None,
            Kind::Answer { .. } if Some(sender.address) == interest.gateway => Some(Event::GatewayAnswered(mac)),
            Kind::Answer { .. } => Some(Event::Answer { mac, vip: index_of(sender.address)? }),
        }
    }

    /// Carries out [`Action::Frame`](crate::election::Action::Frame). With no address to send from, it does nothing.
    pub fn send_frame(&mut self, to: Option<Mac>, ask: Ask, message: Message) -> io::Result<()> {
        let vip = if let Ask::Vip(vip) = ask { vip } else { VipIndex::LEAD };
        let (Some(lead), Some(site)) = (self.site(VipIndex::LEAD), self.site(vip)) else { return Ok(()) };
        let Some(me) = site.node() else { return Ok(()) };
        let marker = Marker { group: self.group, message };
        let frame = match ask {
            Ask::Nothing => frame::probe(me, to, me.address, Some(marker)),
            Ask::Gateway => site.gateway.and_then(|gateway| frame::lookup(me, to, gateway)),
            Ask::Vip(vip) => {
                let about = self.settings.vips[usize::from(vip.0)];
                // A marked frame names its sender, so it must come from the address that the node goes by.
                match lead.node().filter(|me| site.index == lead.index && me.address.is_ipv6() == about.is_ipv6()) {
                    Some(me) => frame::probe(me, to, about, Some(marker)),
                    None => frame::probe(me, to, about, None),
                }
            }
        };
        let link = site.index;
        frame.map_or(Ok(()), |frame| self.announcer.send(link, &frame))
    }
}
