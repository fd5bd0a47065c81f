//! Turns received frames into the events of the Services' election, and its requests into frames.

use std::net::IpAddr;

use super::links::ServiceLinks;
use crate::base::Mac;
use crate::election::Node;
use crate::election::assign::{Event, Probe};
use crate::net::Network;
use crate::net::listener::{MAX_FRAME_LEN, ServiceReceiver, Topic};
use crate::net::placement::Site;
use crate::net::topology::Topology;
use crate::net::udp::LocalEndpoint;
use crate::wire::assign::BeaconPayload;
use crate::wire::frame::{self, Frame, Kind, Parsed};

/// The most frames read from one socket in one turn. It is more than a socket holds.
const BUDGET: usize = 8192;

impl ServiceLinks {
    /// Reads the frames that wait. `met` is told where each beacon's sender receives datagrams.
    pub fn read_frames(&mut self, topology: &Topology, events: &mut Vec<Event>, mut met: impl FnMut(IpAddr, u16)) {
        let mut buffer = [0; MAX_FRAME_LEN];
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
                        events.extend(self.interpret(receiver, heard, topology))
                    }
                    Some(Parsed { sender, kind: Kind::Beacon(payload), .. }) if payload.realm == self.realm => {
                        met(sender.address, payload.port);
                        events.push(Event::Beacon { from: sender, beacon: payload.beacon });
                    }
                    _ => {}
                }
            }
        }
    }

    fn ignores(&self, mac: Mac, topology: &Topology) -> bool {
        self.settings.ignore_macs.contains(&mac) || topology.owns(mac)
    }

    fn interpret(
        &mut self,
        receiver: usize,
        Parsed { sender: Node { address, mac }, kind, .. }: Parsed,
        topology: &Topology,
    ) -> Option<Event> {
        let link = self.receivers[receiver].link;
        let event = match kind {
            Kind::Question { about, marker: None, claims: true } => {
                return (self.writer.held().get(&about) == Some(&link)).then_some(Event::Solicited(about));
            }
            Kind::Question { .. } | Kind::Beacon(_) => return None,
            Kind::Answer { to } if !topology.owns(to) => return None,
            Kind::Answer { .. } if self.election_site.as_ref().is_some_and(|site| site.gateway == Some(address)) => {
                return Some(Event::GatewayAnswered(mac));
            }
            Kind::Answer { .. } => Event::Answer { mac, address },
            Kind::Announcement => Event::Announcement { mac, address },
        };
        self.receivers[receiver].note(mac);
        Some(event)
    }

    /// Announces those of the addresses that this node holds.
    pub fn announce(&mut self, addresses: &[IpAddr], network: &Network) {
        let places = addresses.iter().filter_map(|address| {
            let link = network.topology().links.get(self.writer.held().get(address)?)?;
            Some((*address, link, link.mac?))
        });
        let frames = places.flat_map(|(address, link, mac)| {
            frame::announcements(mac, address, link.forwards_ipv6).map(move |it| (link.index, it))
        });
        self.send(&Vec::from_iter(frames), network);
    }

    pub fn probe(&mut self, probes: &[Probe], network: &Network, events: &mut Vec<Event>) {
        let mut frames = Vec::new();
        for &Probe { address, to } in probes {
            let Some(election_site) = self.election_site.clone() else { return };
            match self.writer.has_foreign_copy(address, network.topology()) {
                Ok(has_copy) => events.extend(has_copy.then_some(Event::Answer { mac: election_site.mac, address })),
                Err(_) => events.push(Event::Occupied(address)),
            }
            let site = self.site_for(address).ok();
            let Some((receiver, (link, me))) =
                site.and_then(|site| Some((self.listen(site.0, address.is_ipv6()).ok()?, site)))
            else {
                // A member that cannot be asked is not silent, and keeps its share until the lifetimes have ended (P2).
                events.extend(to.map(|mac| Event::Answer { mac, address }));
                continue;
            };
            // A member goes by its MAC on the link where the nodes elect, which means nothing elsewhere.
            let to = to.filter(|mac| link == election_site.index || receiver.has_heard(*mac));
            frames.extend(frame::probe(me, to, address, None).map(|frame| (link, frame)));
        }
        self.send(&frames, network);
    }

    /// An echo that cannot be sent goes unanswered, and the probes then find the expiry a little later.
    pub fn echo(&mut self, to: Node, network: &mut Network) {
        if let Ok((link, me)) = self.site_for(to.address) {
            let _ = network.echoes.send(LocalEndpoint { me, link }, to, &self.waker, &network.sender);
        }
    }

    pub fn beacon(&mut self, payload: BeaconPayload, network: &Network) {
        self.send_on_election_link(network, |me, _| Some(frame::beacon(me, payload)));
    }

    /// Any other host's frame shows as well as the gateway's answer that this node can hear, so the next is reported.
    pub fn ask_gateway(&mut self, network: &Network) {
        for receiver in self.receivers.iter_mut().filter(|receiver| receiver.topic == Topic::Beacons) {
            // If the filter cannot be widened, the gateway's answer and other nodes' beacons still count.
            let _ = receiver.set_topic(Topic::Anything);
        }
        self.send_on_election_link(network, |me, site| frame::lookup(me, None, site.gateway?));
    }

    fn send_on_election_link(&mut self, network: &Network, frame: impl FnOnce(Node, &Site) -> Option<Frame>) {
        let frame = self.election_site.as_ref().and_then(|site| Some((site.index, frame(site.node()?, site)?)));
        self.send(frame.as_slice(), network);
    }

    /// A frame that cannot be sent is as good as lost, which the election expects.
    fn send(&mut self, mut frames: &[(u32, Frame)], network: &Network) {
        while !frames.is_empty() {
            let sent = network.sender.send(frames.iter().map(|(link, frame)| (*link, frame))).unwrap_or(0);
            self.frames_sent += sent as u64;
            frames = &frames[sent.max(1)..];
        }
    }

    /// The receiver for the addresses of one link and family. It is opened when it is first needed.
    pub(super) fn listen(&mut self, link: u32, ipv6: bool) -> std::io::Result<&ServiceReceiver> {
        let known = self
            .receivers
            .iter()
            .position(|receiver| (receiver.link, receiver.ipv6, receiver.topic) == (link, ipv6, Topic::Addresses));
        if known.is_none() {
            self.receivers.push(ServiceReceiver::open(link, ipv6, Topic::Addresses, &self.waker)?);
        }
        Ok(&self.receivers[known.unwrap_or(self.receivers.len() - 1)])
    }
}
