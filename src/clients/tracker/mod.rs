//! One election's connections: this node's list, the copies of the other nodes' lists, and whom to wake when.
//!
//! It has no I/O and no clock. Give it what has happened, call [`Tracker::advance`], and carry out its actions.

#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::replication::{List, Replica, Sender};
use crate::base::{BootTime, Connection};
use crate::election::MAX_PEERS;
use crate::wire::clients::{Change, Datagram, MAX_ADDRESSES, Position};

/// A node wakes the clients in another's list only for this long after it has taken and announced their address.
/// So a list alone, which may be forged, makes it send nothing.
const WAKES_FOR: Duration = Duration::from_secs(5);
/// How long the old holder waits for the new one to say that it wakes the clients, before it does so itself.
const WAITS_FOR_SUCCESSOR: Duration = Duration::from_millis(30);
/// How long connections are remembered for a next holder, once their node is silent or has released their address.
const REMEMBERED_FOR: Duration = Duration::from_secs(120);

/// What has happened to an address on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Taken,
    /// The first announcement after it was taken has been sent.
    Announced,
    /// It was on the node already, as after a restart in place.
    Kept,
    Released,
    /// It has gone for good.
    Departed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Send(SocketAddr, Datagram),
    Wake(Vec<Connection>),
    /// Another node wakes the clients of these addresses.
    StopWaking(BTreeSet<IpAddr>),
}

struct Released {
    forget_at: BootTime,
    waking: Waking,
}

/// Who wakes the clients of an address that this node has released. The new holder is preferred, as some switches
/// drop a packet from an address that is on another port, or take it for a move.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Waking {
    Undecided,
    ThisNodeAt(BootTime),
    Decided,
}

struct Peer {
    replica: Replica,
    port: u16,
    heard: BootTime,
}

#[derive(Default)]
pub struct Tracker {
    /// Each with the time until which its clients are woken.
    held: BTreeMap<IpAddr, BootTime>,
    released: BTreeMap<IpAddr, Released>,
    /// Since the last call of `advance`.
    announced: BTreeSet<IpAddr>,
    /// Those that this node has again, after it closed their sockets. Their clients may still be waiting.
    taken_back: BTreeSet<IpAddr>,
    /// The connections to both held and released addresses.
    list: List,
    senders: BTreeMap<IpAddr, Sender>,
    replicas: BTreeMap<IpAddr, Peer>,
    /// No other node is known, so nobody would answer a client that this one woke after a release.
    pub is_alone: bool,
    pub dropped: u64,
}

impl Tracker {
    pub fn address_changed(&mut self, now: BootTime, address: IpAddr, event: Event) {
        match event {
            Event::Taken | Event::Kept => {
                let has_departed = self.released.remove(&address).is_some_and(|it| it.waking != Waking::Undecided);
                self.taken_back.extend(has_departed.then_some(address));
                self.held.insert(address, BootTime::default());
            }
            Event::Announced => {
                self.held.insert(address, now + WAKES_FOR);
                self.announced.insert(address);
            }
            Event::Released => {
                self.held.remove(&address);
                self.announced.remove(&address);
                self.taken_back.remove(&address);
                self.released.insert(address, Released { forget_at: now + REMEMBERED_FOR, waking: Waking::Undecided });
            }
            Event::Departed => {
                let undecided = self.released.get_mut(&address).filter(|it| it.waking == Waking::Undecided);
                undecided.into_iter().for_each(|it| it.waking = Waking::ThisNodeAt(now + WAITS_FOR_SUCCESSOR));
            }
        }
    }

    pub fn set_peers(&mut self, peers: &[IpAddr], ports: &RangeInclusive<u16>, mut new_stream: impl FnMut() -> u32) {
        let peers = &peers[..peers.len().min(MAX_PEERS)];
        self.senders.retain(|peer, _| peers.contains(peer));
        for peer in peers {
            self.senders.entry(*peer).or_insert_with(|| Sender::new(new_stream(), ports.clone()));
        }
    }

    /// Takes the connections that a scan found. Those of a released address stay listed, although their sockets close.
    pub fn set_connections(&mut self, mut connections: Vec<Connection>) {
        connections.retain(|it| self.held.contains_key(&it.server.ip()) || self.released.contains_key(&it.server.ip()));
        connections.extend(self.list.iter().filter(|connection| self.released.contains_key(&connection.server.ip())));
        connections.sort();
        connections.dedup_by_key(|connection| (connection.server, connection.client));
        if connections != *self.list {
            self.list = connections.into();
        }
    }

    pub fn forget_connections(&mut self) {
        (self.list, self.released, self.announced, self.replicas) = Default::default();
    }

    /// An update may add at most `room` connections to the replicas.
    pub fn receive(&mut self, now: BootTime, from: SocketAddr, datagram: Datagram, room: usize, out: &mut Vec<Action>) {
        let sender = self.senders.get_mut(&from.ip());
        match datagram {
            Datagram::Update(position, changes) => self.update(now, from, position, changes, room, out),
            Datagram::Ack(position) => sender.into_iter().for_each(|it| it.acknowledged(position, from.port())),
            Datagram::Restart(position) => sender.into_iter().for_each(|it| it.restart(position, from.port())),
            Datagram::Waking(_) if sender.is_none() => {}
            Datagram::Waking(addresses) => {
                let leave_to_peer = |address: &IpAddr| {
                    let decided = Released { forget_at: now + WAKES_FOR, waking: Waking::Decided };
                    self.released.get_mut(address).map(|released| *released = decided).is_some()
                };
                out.push(Action::StopWaking(addresses.into_iter().filter(leave_to_peer).collect()));
            }
        }
    }

    fn update(
        &mut self,
        now: BootTime,
        from: SocketAddr,
        position: Position,
        changes: Vec<Change>,
        room: usize,
        out: &mut Vec<Action>,
    ) {
        let is_admitted = self.senders.contains_key(&from.ip()) && self.replicas.len() < 2 * MAX_PEERS;
        if !is_admitted && !self.replicas.contains_key(&from.ip()) {
            return;
        }
        let replica = self.replicas.remove(&from.ip()).map(|peer| peer.replica).unwrap_or_default();
        let peer = self.replicas.entry(from.ip()).or_insert(Peer { replica, port: from.port(), heard: now });
        let Some(mut applied) = peer.replica.apply(position, changes, room) else {
            return out.push(Action::Send(from, Datagram::Restart(position)));
        };
        out.push(Action::Send(from, Datagram::Ack(position)));
        self.dropped += applied.dropped as u64;
        applied.opened.retain(|connection| self.held.get(&connection.server.ip()).is_some_and(|until| now < *until));
        wake_for_peer(from, applied.opened, out);
    }

    pub fn advance(&mut self, now: BootTime, out: &mut Vec<Action>) {
        self.replicas.retain(|_, peer| now < peer.heard + REMEMBERED_FOR);
        let mut to_wake = mem::take(&mut self.announced);
        for (address, peer) in self.replicas.iter().filter(|_| !to_wake.is_empty()) {
            wake_for_peer(SocketAddr::new(*address, peer.port), to(&to_wake, &peer.replica.connections), out);
        }
        to_wake.retain(|address| self.taken_back.remove(address));
        for (address, released) in &mut self.released {
            if matches!(released.waking, Waking::ThisNodeAt(at) if at <= now) {
                released.waking = Waking::Decided;
                to_wake.extend((!self.is_alone).then_some(*address));
            }
        }
        out.extend(Some(to(&to_wake, &*self.list)).filter(|own| !own.is_empty()).map(Action::Wake));

        let forgotten = self.released.extract_if(.., |_, released| released.forget_at <= now);
        let forgotten = BTreeSet::from_iter(forgotten.map(|(address, _)| address));
        if !forgotten.is_empty() {
            self.list = self.list.iter().copied().filter(|it| !forgotten.contains(&it.server.ip())).collect();
        }
        for (address, sender) in &mut self.senders {
            let update = sender.poll(now, &self.list);
            out.extend(update.map(|update| Action::Send(SocketAddr::new(*address, sender.port), update)));
        }
    }

    pub fn deadline(&self) -> Option<BootTime> {
        let released = self.released.values().map(|released| match released.waking {
            Waking::ThisNodeAt(at) => at,
            Waking::Undecided | Waking::Decided => released.forget_at,
        });
        let replicas = self.replicas.values().map(|peer| peer.heard + REMEMBERED_FOR);
        released.chain(replicas).chain(self.senders.values().filter_map(Sender::deadline)).min()
    }

    /// Whether nothing remains to be done for the clients of the addresses that have departed.
    pub fn has_handed_over(&self) -> bool {
        let is_waiting = self.released.values().any(|released| matches!(released.waking, Waking::ThisNodeAt(_)));
        self.released.is_empty() || self.list.is_empty() || !is_waiting && !self.senders.values().any(Sender::is_busy)
    }

    pub fn held(&self) -> impl Iterator<Item = IpAddr> {
        self.held.keys().copied()
    }

    pub fn local_count(&self) -> usize {
        self.list.iter().filter(|connection| self.held.contains_key(&connection.server.ip())).count()
    }

    pub fn replicated_count(&self) -> usize {
        self.replicas.values().map(|peer| peer.replica.connections.len()).sum()
    }
}

/// The connections to these addresses.
fn to<'a>(addresses: &BTreeSet<IpAddr>, connections: impl IntoIterator<Item = &'a Connection>) -> Vec<Connection> {
    let candidates = connections.into_iter().take_while(|_| !addresses.is_empty());
    candidates.copied().filter(|connection| addresses.contains(&connection.server.ip())).collect()
}

/// Wakes connections from a peer's list, and tells the peer.
fn wake_for_peer(peer: SocketAddr, mut connections: Vec<Connection>, out: &mut Vec<Action>) {
    connections.retain(Connection::has_remote_client);
    let mut addresses = Vec::from_iter(connections.iter().map(|connection| connection.server.ip()));
    addresses.dedup();
    out.extend(addresses.chunks(MAX_ADDRESSES).map(|some| Action::Send(peer, Datagram::Waking(some.to_vec()))));
    out.extend((!connections.is_empty()).then_some(Action::Wake(connections)));
}
