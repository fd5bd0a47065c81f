//! What a kind of store must provide. The driver chooses the server, orders the calls and gives each a deadline.

use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::stream::BoxStream;

use crate::election::{Owner, Record};

pub trait Backend: Send + 'static {
    type Server: Server;

    /// The name of the Lease or election.
    fn name(&self) -> String;

    /// The servers to try, best first, or why there is none. A server compares equal to its earlier self for as
    /// long as it is still good to use.
    fn servers(&mut self) -> Result<Vec<Self::Server>, String>;

    /// Called with every record and the server that gave it, for background work such as the node label.
    fn observe(&mut self, _server: &Self::Server, _record: &Record) {}
}

/// A cheap handle that connects when used. It displays as its address.
pub trait Server: Clone + PartialEq + Display + Send + Sync + 'static {
    /// What a write needs to know of the entry that it replaces.
    type Basis: Clone + Default + Send + Sync + 'static;

    /// It runs on this node, and so is worth returning to.
    fn is_local(&self) -> bool {
        false
    }

    /// Forgets connections that may be dead.
    fn disconnect(&self);

    /// A linearisable read.
    fn read(&self) -> impl Future<Output = Result<Entry<Self::Basis>, Failure>> + Send;

    /// The entry as it is now, and after each change.
    fn watch(&self) -> impl Future<Output = Result<Changes<Self::Basis>, Failure>> + Send;

    /// A compare-and-swap that names this node, or nobody if there is no claim.
    fn write(
        &self,
        over: &Entry<Self::Basis>,
        claim: Option<Claim>,
    ) -> impl Future<Output = Result<Entry<Self::Basis>, Failure>> + Send;
}

pub type Changes<Basis> = BoxStream<'static, Entry<Basis>>;

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub address: IpAddr,
    pub term: u64,
    pub duration: Duration,
}

impl Claim {
    /// Both stores count in whole seconds. Rounding down could end a Lease before its holder expects.
    pub fn seconds(&self) -> i32 {
        i32::try_from(self.duration.as_millis().div_ceil(1000)).unwrap_or(i32::MAX).max(1)
    }
}

/// What a Lease or an election holds.
#[derive(Clone, Debug)]
pub struct Entry<Basis> {
    /// The store's revision at which this was true, or 0 if it did not say.
    pub as_of: u64,
    /// The store's revision that wrote it, or 0 if it is absent.
    pub written: u64,
    pub renewal: u64,
    pub owner: Owner,
    pub holder: Option<String>,
    pub term: u64,
    pub duration: Option<Duration>,
    pub basis: Basis,
}

impl<Basis: Default> Entry<Basis> {
    pub fn absent(as_of: u64) -> Self {
        let basis = Basis::default();
        Self { as_of, written: 0, renewal: 0, owner: Owner::Absent, holder: None, term: 0, duration: None, basis }
    }
}

/// The latest entry that is known.
#[derive(Default)]
pub struct Latest<Basis> {
    /// `None` before the first read, and while the entry may not be read.
    pub entry: Option<Entry<Basis>>,
    /// Counts the changes.
    pub revision: u64,
}

impl<Basis> Latest<Basis> {
    /// Takes the result of a read or a write, and returns whether it is a change. It is believed even if its revision
    /// is lower than the last, as it is after the store is restored from a backup.
    pub fn set(&mut self, entry: Option<Entry<Basis>>) -> bool {
        let identity = |entry: &Entry<Basis>| (entry.written, entry.renewal, entry.term);
        let changed = self.entry.as_ref().map(identity) != entry.as_ref().map(identity);
        self.entry = entry;
        self.revision += u64::from(changed);
        changed
    }

    /// Whether an entry from a watch should be taken, or a read or a write has overtaken it.
    pub fn is_older_than(&self, entry: &Entry<Basis>) -> bool {
        // In etcd, a renewal adds no revision.
        let is_renewal = |known: &Entry<Basis>| entry.written == known.written && entry.renewal > known.renewal;
        self.entry.as_ref().is_some_and(|known| entry.as_of > known.as_of || is_renewal(known))
    }
}

/// Whose an unmarked record is. kube-vip lower-cases node names from v1.2.0.
pub fn unmarked_owner(holder: &str, node_name: &str) -> Owner {
    if holder.eq_ignore_ascii_case(node_name) { Owner::SameName } else { Owner::Foreign }
}

/// Each reads as a sentence after the server's name.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("holds a newer record")]
    Conflict,
    /// The server works, and says no.
    #[error("{0}")]
    Denied(String),
    /// The server works, and has asked for a pause.
    #[error("{0}")]
    Busy(String),
    /// Another server may do better.
    #[error("{0}")]
    Broken(String),
}
