//! One link's use of the peer port.
//!
//! The elections of a node's links share that port, and are told apart by the address that a datagram is for. A
//! borrowed address may serve several links, so a leader that has one names a channel, which its members use too.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use tracing::info;

use crate::base::BootTime;
use crate::clients::{Channel, Membership};
use crate::driver::services::Problem;
use crate::election::Node;
use crate::election::assign::{Beacon, Datagram, MAX_MEMBERS};
use crate::election::timing::PRESENCE_OVERDUE;
use crate::net::Network;
use crate::net::poller::Waker;
use crate::net::sys::boot_time;
use crate::net::udp::{self, LocalEndpoint, Peers, Port, Traffic};
use crate::wire::assign::{BeaconPayload, Realm};
use crate::wire::datagram::OtherMacs;

/// The port that all the links use.
#[derive(Clone)]
pub struct SharedPort {
    configured: Arc<Port>,
    /// That port or the next, from when a link was first up. The lists of connections may be keeping it open.
    in_use: Arc<OnceLock<Arc<Port>>>,
}

impl SharedPort {
    pub fn new(configured: Arc<Port>) -> Self {
        Self { configured, in_use: Arc::default() }
    }

    fn choose(&self, ipv6: bool) -> Arc<Port> {
        let choose = || {
            let (port, configured) = (self.configured.or_next(ipv6), self.configured.number);
            if port.number != configured {
                info!("another process has UDP port {configured}, so the Services use {}", port.number);
            }
            port
        };
        self.in_use.get_or_init(choose).clone()
    }

    fn number(&self) -> u16 {
        self.in_use.get().unwrap_or(&self.configured).number
    }
}

/// What is known of another node.
#[derive(Clone, Copy, Default)]
struct Contact {
    port: u16,
    /// The channel in its last beacon, and when that came.
    channel: u16,
    beacon_at: BootTime,
}

pub struct Datagrams {
    realm: Realm,
    port: SharedPort,
    waker: Waker,
    /// Both are present while the link is up.
    local: Option<LocalEndpoint>,
    peers: Option<Peers<Datagram>>,
    pub needs_channel: bool,
    /// The channel for a borrowed address. It is random, until a leader names another.
    channel: u16,
    leader: Option<IpAddr>,
    contacts: HashMap<IpAddr, Contact>,
    pub other_macs: OtherMacs,
}

impl Datagrams {
    pub fn new(realm: Realm, port: SharedPort, waker: Waker) -> Self {
        let (local, peers, needs_channel, leader, contacts, other_macs) = Default::default();
        let channel = (udp::random() as u16).max(1);
        Self { realm, port, waker, local, peers, needs_channel, channel, leader, contacts, other_macs }
    }

    pub fn me(&self) -> Option<Node> {
        self.local.map(|local| local.me)
    }

    /// Returns whether the node has a new address, or none.
    pub fn set_local(&mut self, local: Option<LocalEndpoint>, network: &mut Network) -> bool {
        let address = local.map(|local| local.me.address);
        let is_new = address.is_none() || address != self.me().map(|me| me.address);
        self.local = local;
        if is_new {
            (self.peers, self.leader) = (None, None);
        }
        self.open(network);
        is_new
    }

    /// `None` if this node is the leader.
    pub fn follow(&mut self, leader: Option<IpAddr>, network: &mut Network) {
        self.leader = leader;
        self.open(network);
    }

    pub fn heard_beacon(&mut self, sender: IpAddr, payload: BeaconPayload, network: &mut Network) {
        *self.contact(sender) = Contact { port: payload.port, channel: payload.channel, beacon_at: boot_time() };
        if self.leader == Some(sender) {
            self.open(network);
        }
    }

    fn contact(&mut self, node: IpAddr) -> &mut Contact {
        if self.contacts.len() > 2 * MAX_MEMBERS {
            self.contacts.retain(|node, _| self.leader == Some(*node));
        }
        self.contacts.entry(node).or_default()
    }

    fn leaders_contact(&self) -> Option<&Contact> {
        self.contacts.get(&self.leader?)
    }

    /// Opens the port for the channel in use, unless it is open. Call it now and then.
    pub fn open(&mut self, network: &mut Network) {
        let Some(Node { address, .. }) = self.me() else { return };
        let leaders = self.leaders_contact().map(|leader| leader.channel).filter(|channel| *channel != 0);
        self.channel = leaders.unwrap_or(self.channel);
        let group = self.realm.on_channel(leaders.unwrap_or(self.own_channel())).group();
        self.peers.take_if(|peers| peers.group() != group);
        let peers = self.peers.get_or_insert_with(|| {
            let peers = Peers::new(self.port.choose(address.is_ipv6()), self.waker.clone(), group, "", &[]);
            peers.receive_only_at(address);
            peers
        });
        peers.open_port(address.is_ipv6(), &mut network.udp);
    }

    fn own_channel(&self) -> u16 {
        if self.needs_channel { self.channel } else { 0 }
    }

    pub fn payload(&self, beacon: Beacon) -> BeaconPayload {
        BeaconPayload { realm: self.realm, port: self.port.number(), channel: self.own_channel(), beacon }
    }

    pub fn send(&mut self, to: IpAddr, datagram: Datagram) {
        let (Some(local), Some(peers)) = (self.local, &mut self.peers) else { return };
        // Only the leader needs the MACs, and a report with corrections may have no room for them.
        let has_room = matches!(&datagram, Datagram::Report(report) if report.corrections.is_empty());
        peers.set_other_macs(if has_room { self.other_macs } else { OtherMacs::default() });
        let port = self.contacts.get(&to).map_or(self.port.configured.number, |contact| contact.port);
        peers.send_to(local, SocketAddr::new(to, port), datagram, false, boot_time());
    }

    pub fn next(&mut self) -> Option<(Node, Datagram)> {
        loop {
            let (from, port, datagram) = self.peers.as_mut()?.next(self.local)?;
            self.contact(from.address).port = port;
            if self.leader != Some(from.address) || self.hears_leader_on_the_link() {
                return Some((from, datagram));
            }
        }
    }

    /// A datagram from a borrowed address comes by another link, so it does not show that this one works.
    fn hears_leader_on_the_link(&self) -> bool {
        self.leaders_contact().is_none_or(|it| it.channel == 0 || boot_time() - it.beacon_at < PRESENCE_OVERDUE)
    }

    pub fn other_macs_of(&self, node: IpAddr) -> Option<OtherMacs> {
        Some(self.peers.as_ref()?.other_macs_of(node)).filter(|macs| *macs != OtherMacs::default())
    }

    /// How the lists of connections reach these members.
    pub fn membership(&self, members: Vec<IpAddr>) -> Option<Membership> {
        let peers = self.peers.as_ref()?;
        let peer_ports = self.port.configured.up_to_highest(self.contacts.values().map(|contact| contact.port));
        let channel = Channel { port: peers.port().clone(), peer_ports, election: peers.group() };
        // Nodes that datagrams do not reach are no members, and one of them may still take over.
        Some(Membership { channel, local: self.local?, peers: members, is_alone: false })
    }

    /// The nodes whose beacons or datagrams have come.
    pub fn contacts(&self) -> impl Iterator<Item = IpAddr> {
        self.contacts.keys().copied()
    }

    pub fn traffic(&self) -> Traffic {
        self.peers.as_ref().map(|peers| peers.traffic).unwrap_or_default()
    }

    pub fn refuses(&self, node: IpAddr) -> bool {
        self.peers.iter().flat_map(|peers| peers.rejections(boot_time())).any(|(sender, _)| sender == node)
    }

    pub fn problems(&self) -> Vec<Problem> {
        let Some(peers) = &self.peers else { return Vec::new() };
        let port = peers.port_error().map(|error| Problem { kind: "peer_port".into(), message: error.to_owned() });
        let rejections = peers.rejections(boot_time()).into_iter().map(|(sender, error)| Problem {
            kind: error.name().into(),
            message: format!("refusing datagrams from {sender}: {error}"),
        });
        port.into_iter().chain(rejections).collect()
    }
}
