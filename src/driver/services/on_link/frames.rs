//! Turns received frames into the events of the Services' election, and its requests into frames.

use std::io;
use std::net::IpAddr;

use super::link::ServiceLink;
use crate::base::Mac;
use crate::config::vips::is_link_local;
use crate::election::Node;
use crate::election::assign::{Event, Probe};
use crate::net::Network;
use crate::net::listener::{MAX_FRAME_LEN, ServiceReceiver, Topic};
use crate::net::sys::boot_time;
use crate::net::topology::{Topology, prefixes_of};
use crate::net::udp::LocalEndpoint;
use crate::wire::assign::BeaconPayload;
use crate::wire::frame::{self, Frame, Kind, Parsed};

/// The most frames read from one socket in one turn. It is more than a socket holds.
const BUDGET: usize = 8192;

impl ServiceLink {
    /// Reads the frames that wait. Returns the beacons among them, each with the address of its sender.
    pub fn read_frames(&mut self, topology: &Topology, events: &mut Vec<Event>) -> Vec<(IpAddr, BeaconPayload)> {
        let (mut buffer, mut beacons) = ([0; MAX_FRAME_LEN], Vec::new());
        for receiver in 0..self.receivers.len() {
            for _ in 0..BUDGET {
                let Some(bytes) = self.receivers[receiver].socket.receive(&mut buffer) else { break };
                let source = bytes.get(6..).and_then(<[u8]>::first_chunk).map(|mac| Mac(*mac));
                if source.is_none_or(|source| self.ignores(source, topology)) {
                    continue;
                }
                if self.receivers[receiver].topic == Topic::Anything {
                    // If the filter cannot be narrowed, it only lets more frames through.
                    let _ = self.receivers[receiver].set_topic(Topic::Beacons);
                    events.push(Event::HostHeard);
                }
                match frame::parse(bytes).filter(|heard| !self.ignores(heard.sender.mac, topology)) {
                    Some(heard) if self.receivers[receiver].topic == Topic::Addresses => {
                        events.extend(self.interpret(heard, topology))
                    }
                    Some(Parsed { sender, kind: Kind::Beacon(payload), .. })
                        if self.is_for_this_election(sender.address, payload, topology) =>
                    {
                        self.identity.heard_beacon(sender.address, boot_time());
                        if self.me().is_some_and(|me| me.address.is_ipv6() == sender.address.is_ipv6()) {
                            beacons.push((sender.address, payload));
                            events.push(Event::Beacon { from: sender, beacon: payload.beacon });
                        }
                    }
                    _ => {}
                }
            }
        }
        beacons
    }

    fn ignores(&self, mac: Mac, topology: &Topology) -> bool {
        self.settings.ignore_macs.contains(&mac) || topology.owns(mac)
    }

    /// Two links on one LAN hear each other's elections. The subnet of a beacon's sender, and its channel, tell them apart.
    fn is_for_this_election(&self, sender: IpAddr, payload: BeaconPayload, topology: &Topology) -> bool {
        let mut links = prefixes_of(sender).flat_map(|subnet| topology.links_in(subnet)).peekable();
        let is_in_no_subnet = links.peek().is_none() || is_link_local(sender);
        let needs_channel = self.identity.shares_subnet || !links.any(|link| link.index == self.index);
        payload.realm == self.settings.realm && (is_in_no_subnet || needs_channel == (payload.channel != 0))
    }

    fn interpret(&self, Parsed { sender, kind, .. }: Parsed, topology: &Topology) -> Option<Event> {
        let (address, mac) = (sender.address, self.peer_macs.resolve(sender.mac));
        match kind {
            Kind::Question { about, marker: None, claims: true } => {
                self.writer.held().contains_key(&about).then_some(Event::Solicited(about))
            }
            Kind::Question { .. } | Kind::Beacon(_) => None,
            Kind::Answer { to } if !topology.owns(to) => None,
            Kind::Answer { .. } if self.gateway() == Some(address) => Some(Event::GatewayAnswered(mac)),
            Kind::Answer { .. } => Some(Event::Answer { mac, address }),
            Kind::Announcement => Some(Event::Announcement { mac, address }),
        }
    }

    fn gateway(&self) -> Option<IpAddr> {
        self.site_for(self.me()?.address)?.gateway
    }

    /// Where a question about this address comes from.
    fn source_for(&self, address: IpAddr) -> Option<Node> {
        Some(self.site_for(address)?.source(address.is_ipv6()))
    }

    pub(super) fn announce(&mut self, addresses: &[IpAddr], network: &Network) {
        let sites = addresses.iter().filter_map(|address| Some((*address, self.site_for(*address)?)));
        let frames = sites.flat_map(|(address, site)| frame::announcements(site.mac, address, site.is_router));
        self.send(&Vec::from_iter(frames), network);
    }

    pub fn probe(&mut self, probes: &[Probe], network: &Network, events: &mut Vec<Event>) {
        let mut frames = Vec::new();
        for &Probe { address, to } in probes {
            let Some(me) = self.source_for(address) else { return };
            match self.writer.has_foreign_copy(address, network.topology()) {
                Ok(has_copy) => events.extend(has_copy.then_some(Event::Answer { mac: me.mac, address })),
                Err(_) => events.push(Event::Occupied(address)),
            }
            match self.listen(address.is_ipv6()) {
                Ok(()) => frames.extend(frame::probe(me, to, address, None)),
                // A member that cannot be asked is not silent, and keeps its share until the lifetimes have ended (P2).
                Err(_) => events.extend(to.map(|mac| Event::Answer { mac, address })),
            }
        }
        self.send(&frames, network);
    }

    /// An echo that cannot be sent goes unanswered, and the probes then find the expiry a little later.
    pub fn echo(&mut self, to: Node, network: &mut Network) {
        if let Some(me) = self.site_for(to.address).and_then(|site| site.node()) {
            let _ = network.echoes.send(LocalEndpoint { me, link: self.index }, to, &self.waker, &network.sender);
        }
    }

    pub fn beacon(&mut self, payload: BeaconPayload, network: &Network) {
        self.send(self.me().map(|me| frame::beacon(me, payload)).as_slice(), network);
    }

    /// Only ARP needs it, as NDP is answered on no other link than the address's own.
    pub fn send_empty_beacon(&mut self, network: &Network) {
        self.send(self.me().filter(|me| me.address.is_ipv4()).map(frame::empty_beacon).as_slice(), network);
    }

    /// Any other host's frame shows as well as the gateway's answer that this node can hear, so the next is reported.
    pub fn ask_gateway(&mut self, network: &Network) {
        for receiver in self.receivers.iter_mut().filter(|receiver| receiver.topic == Topic::Beacons) {
            // If the filter cannot be widened, the gateway's answer and other nodes' beacons still count.
            let _ = receiver.set_topic(Topic::Anything);
        }
        let lookup = self.gateway().and_then(|gateway| frame::lookup(self.source_for(gateway)?, None, gateway));
        self.send(lookup.as_slice(), network);
    }

    /// A frame that cannot be sent is as good as lost, which the election expects.
    fn send(&mut self, mut frames: &[Frame], network: &Network) {
        while !frames.is_empty() {
            let sent = network.sender.send(frames.iter().map(|frame| (self.index, frame))).unwrap_or(0);
            self.frames_sent += sent as u64;
            frames = &frames[sent.max(1)..];
        }
    }

    /// Opens the receiver for the addresses of one family, when it is first needed.
    pub(super) fn listen(&mut self, ipv6: bool) -> io::Result<()> {
        if !self.receivers.iter().any(|receiver| (receiver.ipv6, receiver.topic) == (ipv6, Topic::Addresses)) {
            self.receivers.push(ServiceReceiver::open(self.index, ipv6, Topic::Addresses, &self.waker)?);
        }
        Ok(())
    }
}
