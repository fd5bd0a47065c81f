//! Which API servers there are, and how each is. Start at [`Servers::start`].

mod cache;
mod check;
mod discover;
mod members;
mod search;
mod seeds;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::base::{Registry, Task};
use crate::config::{KubeAccess, Seed};

/// Where to look for API servers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Search {
    pub access: KubeAccess,
    /// The credential's own server is a seed too.
    pub seeds: Vec<Seed>,
    /// The directory in which the servers are remembered.
    pub cache: Option<PathBuf>,
    /// Where this node's proxy listens. A kubeconfig may name it, and it is no server.
    pub proxy: Option<SocketAddr>,
}

/// What a server's checks have shown, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ready,
    /// It will not tell vipd whether it is ready. A starting server answers so, too.
    Unsure,
    Unready,
    #[default]
    Unchecked,
    ShuttingDown,
    /// Its certificate is not this cluster's, so the address may have gone to another.
    Untrusted,
    Unreachable,
    /// It has been unreachable for so long that its connections are not worth keeping.
    Dead,
}

/// How a server came to be known, from the most to the least trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The endpoints of the Service `default/kubernetes` list it.
    Cluster,
    /// It is the API's port on the loopback address. That stands in until the cluster lists an address of this node.
    Loopback,
    /// The cluster listed it earlier, perhaps before a reboot.
    Cache,
    /// It may be a VIP or a balancer, and so any of the servers.
    #[default]
    Seed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub address: SocketAddr,
    /// It runs on this node.
    pub local: bool,
    pub source: Source,
    pub health: Health,
    /// The reason for its health. It reads as a sentence after the address.
    pub why: String,
}

impl Server {
    /// The lowest is the best to use.
    pub fn rank(&self) -> impl Ord + Copy + use<> {
        (self.health, !self.local, self.source)
    }

    /// Whether a connection made to `address` leads to this server. The local one may have been known by another.
    pub fn is_at(&self, address: SocketAddr) -> bool {
        self.address == address || (self.local && address.ip().is_loopback() && address.port() == self.address.port())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub servers: Vec<Server>,
    /// Why the cluster's list of servers cannot be read.
    pub discovery_error: Option<String>,
    pub cache_error: Option<String>,
}

/// Keeps looking for servers and checking them, until it is dropped.
pub struct Servers {
    view: View,
    search: watch::Sender<Search>,
    _task: Task,
}

impl Servers {
    pub fn start(search: Search) -> Self {
        let (found, recheck) = (watch::Sender::<Found>::default(), watch::Sender::default());
        let view = View { found: found.subscribe(), recheck: recheck.clone() };
        let search = watch::Sender::new(search);
        let task = Task::spawn(search::run(search.subscribe(), found, recheck));
        Self { view, search, _task: task }
    }

    /// One for all callers that have the same settings. None of them may [change](Self::change) it.
    pub fn shared(search: &Search) -> Arc<Self> {
        static RUNNING: Registry<Search, Servers> = Registry::new();
        RUNNING.get_or_create(search, || Self::start(search.clone()))
    }

    /// What has been learnt so far is kept.
    pub fn change(&self, search: Search) {
        self.search.send_if_modified(|current| std::mem::replace(current, search.clone()) != search);
    }

    pub fn view(&self) -> View {
        self.view.clone()
    }
}

/// What [`Servers`] has found, for any thread.
#[derive(Clone)]
pub struct View {
    pub found: watch::Receiver<Found>,
    recheck: watch::Sender<()>,
}

impl View {
    /// Has every server checked now, as there is reason to doubt one.
    pub fn recheck(&self) {
        self.recheck.send_replace(());
    }

    /// A view of whatever a test puts in `found`.
    #[cfg(test)]
    pub fn of(found: &watch::Sender<Found>) -> Self {
        Self { found: found.subscribe(), recheck: watch::Sender::default() }
    }
}
