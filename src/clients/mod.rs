//! Wakes the idle TCP clients of an address that has moved, as `docs/reference/idle-clients.md` describes.
//!
//! ```text
//!  holder                                     standby
//!  kernel ──▶ scanner ──▶ tracker ── list ──▶ tracker ── after it takes the address ──▶ schedule ──▶ clients
//! ```
//!
//! All of it runs on one thread of its own ([`worker`]). An election only posts what happens to its addresses,
//! through its [`Registration`]. [`tracker`], [`replication`] and [`schedule`] have no I/O.

mod election;
mod replication;
mod scanner;
mod schedule;
mod tickles;
mod tracker;
mod worker;

use std::net::IpAddr;
use std::ops::{Add, RangeInclusive};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::{io, thread};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::Span;

pub use self::tracker::Event;
use self::worker::Worker;
use crate::base::lock;
use crate::net::poller::{Poller, Waker};
use crate::net::udp::{LocalEndpoint, Port};

/// The most connections that a process lists as its own, keeps for other nodes, or wakes at one time.
const MAX_CONNECTIONS: usize = 65_536;
/// Posting allocates only if more notices than this are waiting.
const NOTICES: usize = 2048;

/// One election's connections, for `vipd status` and the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Connections to the addresses that this node holds.
    pub local: u64,
    /// Connections that other nodes have listed.
    pub replicated: u64,
    pub woken_total: u64,
    /// Connections that were left out because a limit was reached.
    pub dropped_total: u64,
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            local: self.local + other.local,
            replicated: self.replicated + other.replicated,
            woken_total: self.woken_total + other.woken_total,
            dropped_total: self.dropped_total + other.dropped_total,
        }
    }
}

/// The other nodes of an election, and how to reach them.
#[derive(Clone)]
pub struct Membership {
    pub channel: Channel,
    pub local: LocalEndpoint,
    /// Those that run, and that datagrams reach.
    pub peers: Vec<IpAddr>,
    /// No other node is known, not even by ARP or NDP.
    pub is_alone: bool,
}

#[derive(Clone)]
pub struct Channel {
    pub port: Arc<Port>,
    /// The ports that a peer may be using.
    pub peer_ports: RangeInclusive<u16>,
    /// The lead VIP, or what stands for it.
    pub election: IpAddr,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ElectionId(u64);

enum Notice {
    Started(ElectionId, Arc<Mutex<Counts>>, Span),
    Members(ElectionId, Box<Membership>),
    Address(ElectionId, IpAddr, Event),
    Stopped(ElectionId),
    Enabled(bool),
    WaitFor(Progress, oneshot::Sender<()>),
}

/// What a caller can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// The elections that have stopped have sent their last lists and let go of the peer port, and the local sockets
    /// of addresses that have left are closed.
    CleanedUp,
    /// Besides, the clients that this node is waking have had two chances to answer. The process may exit.
    Woken,
}

/// The way to the thread.
#[derive(Clone)]
pub struct Clients {
    /// The thread owns the queue, so nothing piles up or waits if it has died.
    notices: Weak<Mutex<Vec<Notice>>>,
    waker: Waker,
}

impl Clients {
    pub fn spawn() -> io::Result<Self> {
        let (poller, notices) = (Poller::new()?, Arc::new(Mutex::new(Vec::with_capacity(NOTICES))));
        let clients = Self { notices: Arc::downgrade(&notices), waker: poller.waker() };
        let waker = clients.waker.clone();
        thread::Builder::new().name("clients".into()).spawn(move || Worker::new(waker).run(poller, &notices))?;
        Ok(clients)
    }

    /// While it is off, nothing is listed and nobody is woken. Local sockets are still closed.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.post([Notice::Enabled(is_enabled)]);
    }

    /// For an election that is starting. What concerns it is logged in the caller's span.
    pub fn register(&self) -> Registration {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, counts) = (ElectionId(NEXT_ID.fetch_add(1, Ordering::Relaxed)), Arc::<Mutex<Counts>>::default());
        self.post([Notice::Started(id, counts.clone(), Span::current())]);
        Registration { clients: self.clone(), id, counts, members: None }
    }

    pub async fn wait_for(&self, progress: Progress) {
        let (reply, answer) = oneshot::channel();
        self.post([Notice::WaitFor(progress, reply)]);
        let _ = answer.await;
    }

    fn post(&self, notices: impl IntoIterator<Item = Notice>) {
        if self.queue(notices) {
            self.waker.wake();
        }
    }

    /// Returns whether any notice is waiting.
    fn queue(&self, notices: impl IntoIterator<Item = Notice>) -> bool {
        self.notices.upgrade().is_some_and(|queue| {
            let mut queue = lock(&queue);
            queue.extend(notices);
            !queue.is_empty()
        })
    }
}

/// One election's use of the thread, until it is dropped. No method waits for the thread.
pub struct Registration {
    clients: Clients,
    id: ElectionId,
    counts: Arc<Mutex<Counts>>,
    members: Option<Membership>,
}

impl Registration {
    pub fn report(&self, event: Event, addresses: impl Iterator<Item = IpAddr>) {
        let notices = addresses.map(|address| Notice::Address(self.id, address, event));
        // Waking the thread is a system call, which must not come before the announcement or the "go" that follows.
        match event {
            Event::Taken | Event::Released => _ = self.clients.queue(notices),
            Event::Announced | Event::Kept | Event::Departed => self.clients.post(notices),
        }
    }

    /// Call it now and then. It does nothing unless the members have changed.
    pub fn set_members(&mut self, new: Membership) {
        let is_same = |old: &Membership| {
            (old.local, &old.peers, old.is_alone) == (new.local, &new.peers, new.is_alone)
                && old.channel.election == new.channel.election
                && Arc::ptr_eq(&old.channel.port, &new.channel.port)
        };
        if !self.members.as_ref().is_some_and(is_same) {
            self.clients.post([Notice::Members(self.id, Box::new(self.members.insert(new).clone()))]);
        }
    }

    pub fn counts(&self) -> Counts {
        *lock(&self.counts)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.clients.post([Notice::Stopped(self.id)]);
    }
}
