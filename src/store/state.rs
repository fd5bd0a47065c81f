//! What the store's tasks share with its handles.

use std::fmt;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use crate::base::lock;
use crate::kubernetes::Addresses;

/// However often the reason changes, one outage logs at most this many.
const MAX_REASONS_LOGGED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    Kubernetes,
    Etcd,
}

impl fmt::Display for StoreKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Kubernetes => "kubernetes",
            Self::Etcd => "etcd",
        })
    }
}

/// The store as last seen, for `status` and metrics.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreState {
    pub kind: StoreKind,
    /// The Lease or election in use. With two in use, both are named.
    pub name: String,
    pub holder: Option<String>,
    /// `None` until the store has been read.
    pub term: Option<u64>,
    pub server: Option<String>,
    /// Present while the store does not answer.
    pub trouble: Option<Outage>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    pub why: String,
    pub since: Instant,
}

pub struct SharedState(Mutex<Fields>);

pub struct Fields {
    pub state: StoreState,
    pub addresses: Addresses,
    /// The server that last answered is not on this node.
    pub server_is_remote: bool,
    logged: Vec<String>,
}

impl SharedState {
    pub fn new(kind: StoreKind, name: String) -> Self {
        let state = StoreState { kind, name, holder: None, term: None, server: None, trouble: None };
        Self(Mutex::new(Fields { state, addresses: Addresses::default(), server_is_remote: false, logged: Vec::new() }))
    }

    /// The election's thread takes this lock too, so it is never held across I/O.
    pub fn lock(&self) -> MutexGuard<'_, Fields> {
        lock(&self.0)
    }

    pub fn report_failure(&self, why: String) {
        let mut fields = self.lock();
        let since = fields.state.trouble.as_ref().map_or_else(Instant::now, |outage| outage.since);
        fields.state.trouble = Some(Outage { why: why.clone(), since });
        if fields.logged.len() < MAX_REASONS_LOGGED && !fields.logged.contains(&why) {
            fields.logged.push(why.clone());
            drop(fields);
            tracing::warn!("the store does not answer: {why}");
        }
    }

    pub fn report_answering(&self, server: String) {
        let mut fields = self.lock();
        let first = fields.state.server.replace(server.clone()).is_none();
        let recovered = fields.state.trouble.take().is_some();
        fields.logged.clear();
        drop(fields);
        if first || recovered {
            tracing::info!("the store answers at {server}");
        }
    }
}
