//! The sockets that all elections on one thread share, so that their cost does not grow with the groups.

use std::collections::BTreeMap;

use super::addresses::ServicesScope;
use super::listener::Listeners;
use super::monitor::Monitor;
use super::neighbours::Neighbours;
use super::netlink::Netlink;
use super::poller::{Poller, Token};
use super::sender::FrameSender;
use super::topology::{Change, Topology};
use super::twins::Twins;
use super::{Echoes, Error, udp};

pub struct Network {
    pub monitor: Monitor,
    /// For requests.
    pub netlink: Netlink,
    pub sender: FrameSender,
    pub listeners: Listeners,
    pub echoes: Echoes,
    pub udp: udp::Readers,
    /// By the index of their link.
    pub neighbours: BTreeMap<u32, Neighbours>,
    pub services: ServicesScope,
    twins: Twins,
    monitor_token: Token,
}

impl Network {
    /// Opens the sockets in the calling thread's network namespace.
    pub fn open(poller: &Poller) -> Result<Self, Error> {
        super::check_capabilities()?;
        let (mut monitor, waker) = (Monitor::open().map_err(Error::during("watch the node's links"))?, poller.waker());
        waker.watch(&monitor).map_err(Error::during("watch the node's links"))?;
        Ok(Self {
            netlink: Netlink::route().map_err(Error::during("open a netlink socket"))?,
            sender: FrameSender::open(&monitor.topology).map_err(Error::during("open a packet socket"))?,
            listeners: Listeners::new(poller.waker()),
            echoes: Echoes::new(poller.waker()),
            udp: udp::Readers::new(poller.waker()),
            neighbours: BTreeMap::new(),
            services: ServicesScope::default(),
            twins: Twins::new(poller.waker(), &mut monitor.topology),
            monitor,
            monitor_token: waker.token(),
        })
    }

    pub fn topology(&self) -> &Topology {
        &self.monitor.topology
    }

    /// The topology with the changes that were made in this very turn.
    pub fn current_topology(&mut self) -> &Topology {
        self.monitor.read();
        &self.monitor.topology
    }

    /// Whether [`Self::read`] has something to report although no socket is ready.
    pub fn has_unreported_changes(&self) -> bool {
        !self.monitor.changes.is_empty()
    }

    /// Reads the sockets that are `ready`. It queues each frame and datagram for its election and wakes that, and
    /// adds what has changed on the links to `changes`.
    pub fn read(&mut self, ready: &[Token], changes: &mut Vec<Change>) {
        if ready.contains(&self.monitor_token) || self.monitor.is_stale() {
            self.monitor.read();
        }
        changes.append(&mut self.monitor.changes);
        self.twins.read(ready, &mut self.monitor.topology, changes);
        if changes.iter().any(|change| matches!(change, Change::Link(_) | Change::Unknown)) {
            self.sender.follow(&self.monitor.topology);
        }
        if !changes.is_empty() {
            let links = &self.monitor.topology.links;
            self.listeners.close_unless(|link| links.contains_key(&link));
            self.neighbours.retain(|link, _| links.contains_key(link));
        }
        self.listeners.read(ready);
        self.echoes.read(ready);
        self.udp.read(ready);
    }
}
