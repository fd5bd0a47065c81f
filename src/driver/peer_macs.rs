//! The MACs that belong to each peer. The election knows a peer by one MAC, which is that of the link where they elect.

use crate::base::Mac;
use crate::election::{LinkIndex, MAX_LINKS, MAX_PEERS};
use crate::net::topology::Topology;
use crate::wire::datagram::OtherMacs;

pub struct PeerMacs {
    /// The one that has changed last comes last.
    peers: Vec<Peer>,
    limit: usize,
}

struct Peer {
    mac: Mac,
    /// Where its frames came from, on each of the group's links.
    on_link: [Option<Mac>; MAX_LINKS],
    /// What its datagrams list. A bond's ports and a second NIC on the same LAN answer probes with these.
    listed: OtherMacs,
}

impl Peer {
    fn others(&self) -> impl Iterator<Item = Mac> {
        self.on_link.iter().chain(&self.listed.0).flatten().copied().filter(|other| *other != self.mac)
    }
}

impl PeerMacs {
    /// It allocates only for more peers than a group can have.
    pub fn new(limit: usize) -> Self {
        Self { peers: Vec::with_capacity(MAX_PEERS), limit }
    }

    fn get(&self, mac: Mac) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.mac == mac)
    }

    fn update(&mut self, mac: Mac, change: impl FnOnce(&mut Peer)) {
        let known = self.peers.iter().position(|peer| peer.mac == mac).map(|position| self.peers.remove(position));
        if self.peers.len() == self.limit {
            self.peers.remove(0);
        }
        let mut peer = known.unwrap_or(Peer { mac, on_link: [None; MAX_LINKS], listed: OtherMacs::default() });
        change(&mut peer);
        self.peers.push(peer);
    }

    pub fn record_frame(&mut self, peer: Mac, link: LinkIndex, source: Mac) {
        self.update(peer, |peer| peer.on_link[link.position()] = Some(source));
    }

    pub fn record_datagram(&mut self, peer: Mac, listed: OtherMacs) {
        if self.get(peer).is_none_or(|known| known.listed != listed) {
            self.update(peer, |peer| peer.listed = listed);
        }
    }

    /// The MAC by which the election knows the host with this one.
    pub fn resolve(&self, mac: Mac) -> Mac {
        let owner = || self.peers.iter().rfind(|peer| peer.others().any(|other| other == mac));
        self.get(mac).or_else(owner).map_or(mac, |peer| peer.mac)
    }

    pub fn is_a_peers(&self, mac: Mac) -> bool {
        self.get(self.resolve(mac)).is_some()
    }

    /// The MAC that a peer has on this link, if a frame of its has come from there.
    pub fn on_link(&self, peer: Mac, link: LinkIndex) -> Option<Mac> {
        self.get(peer)?.on_link[link.position()]
    }

    /// Each peer's MAC, with its others.
    pub fn list(&self) -> Vec<(Mac, Vec<Mac>)> {
        let others = |peer: &Peer| Vec::from_iter(std::collections::BTreeSet::from_iter(peer.others()));
        self.peers.iter().map(|peer| (peer.mac, others(peer))).collect()
    }
}

/// This node's MACs besides `mac`. NICs have the lowest indexes, so they come before the links of containers.
pub fn own_macs_besides(mac: Mac, topology: &Topology) -> OtherMacs {
    let mut listed = OtherMacs::default();
    let working = topology.links.values().filter(|link| link.has_neighbours() && link.has_carrier());
    for other in working.filter_map(|link| link.mac).filter(|other| *other != mac) {
        let Some(place) = listed.0.iter_mut().find(|place| place.is_none_or(|known| known == other)) else { break };
        *place = Some(other);
    }
    listed
}
