//! Connects one election's tracker to its peers and to the schedule.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tracing::{Span, info, warn};

use super::schedule::Schedule;
use super::tracker::{Action, Tracker};
use super::{Counts, MAX_CONNECTIONS, Membership};
use crate::base::{BootTime, Connection, lock};
use crate::net::poller::Waker;
use crate::net::udp::{self, LocalEndpoint, Peers};
use crate::wire::clients::{self, Datagram};

pub struct Election {
    pub tracker: Tracker,
    pub has_stopped: bool,
    pub span: Span,
    link: Option<Link>,
    actions: Vec<Action>,
    counts: Counts,
    published: Arc<Mutex<Counts>>,
    /// How many connections the last scan found no room for.
    unlisted: usize,
}

struct Link {
    peers: Peers<Datagram>,
    local: LocalEndpoint,
}

impl Election {
    pub fn new(published: Arc<Mutex<Counts>>, span: Span) -> Self {
        let (tracker, has_stopped, link, actions, counts, unlisted) = Default::default();
        Self { tracker, has_stopped, span, link, actions, counts, published, unlisted }
    }

    pub fn set_members(&mut self, Membership { channel, local, peers, is_alone }: Membership, waker: &Waker) {
        self.tracker.is_alone = is_alone;
        self.tracker.set_peers(&peers, &channel.peer_ports, || udp::random() as u32);
        let group = clients::group(channel.election);
        let is_same = |peers: &Peers<Datagram>| Arc::ptr_eq(peers.port(), &channel.port) && peers.group() == group;
        let kept = self.link.take().map(|link| link.peers).filter(is_same);
        let mut peers = kept.unwrap_or_else(|| Peers::new(channel.port, waker.clone(), group, "", &[]));
        peers.receive_only_at(local.me.address);
        peers.share_port(local.me.address.is_ipv6());
        self.link = Some(Link { peers, local });
    }

    /// Takes the connections that a scan found, and how many more there were.
    pub fn set_connections(&mut self, connections: Vec<Connection>, unlisted: usize) {
        if unlisted > 0 && self.unlisted == 0 {
            warn!(parent: &self.span, "this node has over {MAX_CONNECTIONS} connections, so some would not learn of a move");
        }
        self.counts.dropped_total += unlisted.saturating_sub(self.unlisted) as u64;
        self.unlisted = unlisted;
        self.tracker.set_connections(connections);
        self.counts.local = self.tracker.local_count() as u64;
    }

    /// Reads the datagrams that have arrived, and does what is due. The replicas may grow by `room`.
    pub fn turn(&mut self, now: BootTime, room: &mut usize, schedule: &mut Schedule) {
        if let Some(Link { peers, local }) = &mut self.link {
            // The election's thread no longer reads the port for it.
            if self.has_stopped {
                peers.read_port();
            }
            while let Some((from, port, datagram)) = peers.next(Some(*local)) {
                let allowed = *room + self.tracker.replicated_count();
                self.tracker.receive(now, SocketAddr::new(from.address, port), datagram, *room, &mut self.actions);
                *room = allowed - self.tracker.replicated_count();
            }
        }
        self.tracker.advance(now, &mut self.actions);
        for action in std::mem::take(&mut self.actions) {
            match (action, &mut self.link) {
                (Action::Send(to, datagram), Some(link)) => link.peers.send_to(link.local, to, datagram, false, now),
                (Action::Send(..), None) => {}
                (Action::Wake(connections), _) => self.wake(now, connections, schedule),
                (Action::StopWaking(addresses), _) => schedule.cancel(|it| addresses.contains(&it.server.ip())),
            }
        }
        self.publish();
    }

    /// Takes the place of a turn while waking is off. The peers get no answer, so they wake their own clients.
    pub fn forget_connections(&mut self) {
        self.link.iter_mut().for_each(|link| _ = link.peers.next(None));
        self.tracker.forget_connections();
        self.counts.local = 0;
        self.publish();
    }

    fn publish(&self) {
        let replicated = self.tracker.replicated_count() as u64;
        let dropped_total = self.counts.dropped_total + self.tracker.dropped;
        *lock(&self.published) = Counts { replicated, dropped_total, ..self.counts };
    }

    pub fn wake(&mut self, now: BootTime, connections: Vec<Connection>, schedule: &mut Schedule) {
        let (count, is_first) = (connections.len(), schedule.deadline().is_none());
        let on_link = |connection: Connection| match &self.link {
            Some(link) => {
                Connection { client: link.local.reach(connection.client.ip(), connection.client.port()), ..connection }
            }
            None => connection,
        };
        let added = schedule.add(now, connections.into_iter().map(on_link));
        self.counts.woken_total += added as u64;
        self.counts.dropped_total += (count - added) as u64;
        // The rest of a long list may arrive in many parts, which get no lines of their own.
        if is_first && added > 0 {
            info!(parent: &self.span, "waking the clients of {added} TCP connections that the move has broken");
        }
    }
}
