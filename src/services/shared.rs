//! What the tasks share, and the one place from which updates are told.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::cache::Cache;
use super::lease::Signatory;
use super::{LocalNetwork, Report, Update};
use crate::base::lock;
use crate::config::Services;
use crate::election::assign::SyncState;
use crate::kubernetes::{Addresses, Api, InUse};

/// What can be in trouble, the most telling first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Connection,
    Services,
    Endpoints,
    OwnNode,
    Nodes,
    ApiServers,
    /// One watch of the Leases in which groups name their VIPs.
    GroupLeases(usize),
    LocalNetwork,
    /// One watch of kube-vip's Leases.
    Leases(usize),
    Keeper,
    Writer,
    Labels,
}

pub struct Shared {
    pub settings: Services,
    pub node_name: String,
    pub server: watch::Sender<Option<InUse>>,
    pub addresses: watch::Sender<Addresses>,
    /// `None` until it has first been read.
    pub local_network: watch::Receiver<Option<LocalNetwork>>,
    /// The cache knows of every group that has a holder on this node's links.
    pub has_listened: watch::Sender<bool>,
    /// The addresses that this node announces, if it labels its Node.
    pub held: watch::Sender<Vec<IpAddr>>,
    pub leading: watch::Sender<bool>,
    pub sync_state: watch::Sender<SyncState>,
    /// The writer counts up the first to have the Services listed again, and the second follows when they have been.
    pub lists_asked: watch::Sender<u64>,
    pub lists_done: watch::Sender<u64>,
    pub wake_writer: Notify,
    pub wake_keeper: Notify,
    realm: OnceLock<u64>,
    state: Mutex<State>,
    tell: Box<dyn Fn(Update) + Send + Sync>,
}

pub struct State {
    pub cache: Cache,
    /// Of each watch that the addresses depend on.
    pub sights: BTreeMap<Part, SyncState>,
    /// The Services are partly those of an old list and partly of a new one.
    pub torn: bool,
    troubles: BTreeMap<Part, String>,
}

impl Shared {
    pub fn new(
        settings: &Services,
        node_name: &str,
        already_wanted: Vec<IpAddr>,
        local_network: watch::Receiver<Option<LocalNetwork>>,
        tell: Box<dyn Fn(Update) + Send + Sync>,
    ) -> Self {
        let cache = Cache::new(settings, already_wanted);
        Self {
            settings: settings.clone(),
            node_name: node_name.to_owned(),
            server: watch::Sender::new(None),
            addresses: watch::Sender::default(),
            local_network,
            has_listened: watch::Sender::new(false),
            held: watch::Sender::default(),
            leading: watch::Sender::new(false),
            sync_state: watch::Sender::new(SyncState::Missing),
            lists_asked: watch::Sender::new(0),
            lists_done: watch::Sender::new(0),
            wake_writer: Notify::new(),
            wake_keeper: Notify::new(),
            realm: OnceLock::new(),
            state: Mutex::new(State { cache, sights: BTreeMap::new(), torn: false, troubles: BTreeMap::new() }),
            tell,
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn api(&self) -> Option<Arc<Api>> {
        self.server.borrow().as_ref().map(|server| server.api.clone())
    }

    pub fn knows_realm(&self) -> bool {
        self.realm.get().is_some()
    }

    /// Only the first counts.
    pub fn set_realm(&self, realm: u64) {
        if self.realm.set(realm).is_ok() {
            (self.tell)(Update::Realm(realm));
        }
    }

    /// The realm is known before any server is.
    pub fn signatory(&self) -> Signatory<'_> {
        let realm = self.realm.get().copied().unwrap_or_default();
        Signatory { node_name: &self.node_name, realm, duration: self.settings.lease_times.duration }
    }

    pub fn set_leading(&self, leading: bool) {
        if self.leading.send_if_modified(|was| std::mem::replace(was, leading) != leading) {
            self.wake_keeper.notify_one();
        }
    }

    pub fn tell_excluded(&self, excluded: bool) {
        (self.tell)(Update::Excluded(excluded));
    }

    /// Tells what has changed. Nothing is told before every watch has been heard from.
    pub fn publish(&self, state: &mut State) {
        let any = |sync_state| state.sights.values().any(|it| *it == sync_state);
        if any(SyncState::Missing) {
            return;
        }
        let sync_state = if any(SyncState::Stale) { SyncState::Stale } else { SyncState::Current };
        if !state.torn {
            state.cache.updates().into_iter().for_each(&self.tell);
            self.wake_writer.notify_one();
        }
        let may_tell = !state.torn || *self.sync_state.borrow() != SyncState::Missing;
        if may_tell && self.sync_state.send_if_modified(|told| std::mem::replace(told, sync_state) != sync_state) {
            (self.tell)(Update::SyncState(sync_state));
            self.wake_keeper.notify_one();
        }
    }

    /// Logs the beginning and the end of each spell.
    pub fn set_trouble(&self, part: Part, why: Option<String>) {
        let troubles = &mut self.lock().troubles;
        match why {
            Some(why) => {
                if troubles.is_empty() || part == Part::Connection && !troubles.contains_key(&part) {
                    warn!("{why}");
                }
                troubles.insert(part, why);
            }
            None if troubles.remove(&part).is_some() && troubles.is_empty() => {
                info!("the API serves the Services again")
            }
            None => {}
        }
    }

    pub fn report(&self, lists_services: bool) -> Report {
        let server = self.api().map(|api| api.target.to_string());
        let leading = *self.leading.borrow();
        let state = self.lock();
        let trouble = state.troubles.values().next().cloned();
        Report { server, trouble, leading, ..state.cache.report(lists_services) }
    }
}
