//! What a kind of store must provide. Deadlines, retries and ordering are the driver's.

use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::stream::BoxStream;

use crate::election::{Owner, Record};

/// An index into [`Backend::places`].
pub type Place = usize;

pub trait Backend: Send + 'static {
    type Server: Server;

    /// The names of the Leases or elections. There are two where kube-vip's versions disagree, the newer first.
    fn places(&self) -> Vec<String>;

    /// The servers to try, best first, or why there is none. A server compares equal to its earlier self for as
    /// long as it is still good to use.
    fn servers(&mut self) -> impl Future<Output = Result<Vec<Self::Server>, String>> + Send;

    /// Told every record and the server that gave it, for work on the side.
    fn observe(&mut self, _server: &Self::Server, _record: &Record) {}
}

/// A cheap handle that connects when used. It displays as its address.
pub trait Server: Clone + PartialEq + Display + Send + Sync + 'static {
    /// What a write needs to know of the entry that it replaces.
    type Basis: Clone + Default + Send + Sync;

    /// It runs on this node, and so is worth returning to.
    fn is_local(&self) -> bool {
        false
    }

    /// Forgets connections that may be dead.
    fn disconnect(&self);

    /// A linearisable read.
    fn read(&self, place: Place) -> impl Future<Output = Result<Entry<Self::Basis>, Failure>> + Send;

    /// The entry as it is now, and after each change.
    fn watch(&self, place: Place) -> impl Future<Output = Result<Changes<Self::Basis>, Failure>> + Send;

    /// A compare-and-swap that names this node, or nobody if there is no claim.
    fn write(
        &self,
        place: Place,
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

/// What one place holds.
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
    /// Another server may do better.
    #[error("{0}")]
    Broken(String),
}
