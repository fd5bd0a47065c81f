//! What the tasks share, and the one place from which updates are sent.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::cache::{Cache, Forwarding, Mismatch, Needs};
use super::events::Unsent;
use super::lease::LeaseWriter;
use super::{Attachment, LocalNetwork, Report, Update};
use crate::base::lock;
use crate::config::Services;
use crate::election::assign::SyncState;
use crate::kubernetes::{Addresses, Api, InUse};

/// What can fail. The first one that does is shown in the status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    Connection,
    Services,
    Endpoints,
    OwnNode,
    Nodes,
    Namespaces,
    ConfigMap,
    SettingsRecord,
    ApiServers,
    /// One watch of the Leases in which groups name their VIPs.
    GroupLeases(usize),
    LocalNetwork,
    /// One watch of kube-vip's Leases.
    Leases(usize),
    Subnets,
    SubnetsWriter,
    Passwords,
    LeaseRenewer,
    Writer,
    Publisher,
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
    /// The addresses whose Services ask for UPnP.
    pub forwardings: watch::Sender<BTreeMap<IpAddr, Forwarding>>,
    pub attachment: watch::Sender<Attachment>,
    /// This node writes to Services. While `uses_link` is true that follows `leads_link`, and otherwise a Lease.
    pub leading: watch::Sender<bool>,
    pub uses_link: watch::Sender<bool>,
    pub leads_link: watch::Sender<bool>,
    pub needs_passwords: watch::Sender<bool>,
    pub sync_state: watch::Sender<SyncState>,
    /// The writer counts up the first to have the Services listed again, and the second follows when they have been.
    /// The first list is number 1.
    pub lists_asked: watch::Sender<u64>,
    pub lists_done: watch::Sender<u64>,
    pub unsent_events: watch::Sender<Unsent>,
    pub wake_writer: Notify,
    pub wake_renewer: Notify,
    pub wake_publisher: Notify,
    pub wake_egress: Notify,
    pub wake_vlans: Notify,
    pub wake_resolver: Notify,
    pub wake_dhcp: Notify,
    realm: OnceLock<u64>,
    state: Mutex<State>,
    notify: Box<dyn Fn(Update) + Send + Sync>,
}

pub struct State {
    pub cache: Cache,
    /// The state of each watch that the addresses depend on.
    pub sync_states: BTreeMap<Component, SyncState>,
    /// A Service has been put in the cache since the watch last synced, so a list may be incomplete.
    pub is_relisting: bool,
    errors: BTreeMap<Component, String>,
    mismatch: Option<Mismatch>,
    /// Why the ConfigMap as it stands is not in force.
    pub config_map_fault: Option<Mismatch>,
    pub pools_differ: Option<Mismatch>,
}

impl Shared {
    pub fn new(
        settings: &Services,
        node_name: &str,
        already_wanted: Vec<IpAddr>,
        local_network: watch::Receiver<Option<LocalNetwork>>,
        notify: Box<dyn Fn(Update) + Send + Sync>,
    ) -> Self {
        let cache = Cache::new(settings, node_name, already_wanted);
        Self {
            settings: settings.clone(),
            node_name: node_name.to_owned(),
            server: watch::Sender::new(None),
            addresses: watch::Sender::default(),
            local_network,
            has_listened: watch::Sender::new(false),
            held: watch::Sender::default(),
            forwardings: watch::Sender::default(),
            attachment: watch::Sender::default(),
            leading: watch::Sender::new(false),
            uses_link: watch::Sender::new(settings.default_announcing().on_link),
            leads_link: watch::Sender::new(false),
            needs_passwords: watch::Sender::new(false),
            sync_state: watch::Sender::new(SyncState::Missing),
            lists_asked: watch::Sender::new(1),
            lists_done: watch::Sender::new(0),
            unsent_events: watch::Sender::default(),
            wake_writer: Notify::new(),
            wake_renewer: Notify::new(),
            wake_publisher: Notify::new(),
            wake_egress: Notify::new(),
            wake_vlans: Notify::new(),
            wake_resolver: Notify::new(),
            wake_dhcp: Notify::new(),
            realm: OnceLock::new(),
            state: Mutex::new(State {
                cache,
                // An observation may come before the watches have started, and an empty cache must not be published.
                sync_states: BTreeMap::from([(Component::Services, SyncState::Missing)]),
                is_relisting: false,
                errors: BTreeMap::new(),
                mismatch: None,
                config_map_fault: None,
                pools_differ: None,
            }),
            notify,
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn api(&self) -> Option<Arc<Api>> {
        self.server.borrow().as_ref().map(|server| server.api.clone())
    }

    /// For an update that does not come from the cache.
    pub fn notify(&self, update: Update) {
        (self.notify)(update);
    }

    pub fn knows_realm(&self) -> bool {
        self.realm.get().is_some()
    }

    /// Only the first counts.
    pub fn set_realm(&self, realm: u64) {
        if self.realm.set(realm).is_ok() {
            (self.notify)(Update::Realm(realm));
        }
    }

    /// The realm is known before any server is.
    pub fn lease_writer(&self) -> LeaseWriter<'_> {
        let realm = self.realm.get().copied().unwrap_or_default();
        LeaseWriter { node_name: &self.node_name, realm, duration: self.settings.lease_times.duration }
    }

    pub fn set_leading(&self, leading: bool) {
        if self.leading.send_if_modified(|was| std::mem::replace(was, leading) != leading) {
            self.wake_renewer.notify_one();
        }
    }

    pub fn set_leads_link(&self, leads: bool) {
        self.leads_link.send_replace(leads);
        if *self.uses_link.borrow() {
            self.set_leading(leads);
        }
    }

    /// Logs each new difference between this machine and its Node.
    pub fn check_own_node(&self) {
        let mut state = self.lock();
        let components = [Component::OwnNode, Component::Nodes, Component::LocalNetwork];
        if components.iter().any(|component| state.sync_states.get(component) != Some(&SyncState::Current)) {
            return;
        }
        let mismatch = state.cache.nodes.mismatch();
        if let Some(news) = mismatch.as_ref().filter(|_| mismatch != state.mismatch) {
            warn!("{}", news.message);
        }
        state.mismatch = mismatch;
    }

    /// Sends what has changed. Nothing is sent before every watch has synced once.
    pub fn publish(&self, state: &mut State) {
        let any = |sync_state| state.sync_states.values().any(|it| *it == sync_state);
        if any(SyncState::Missing) {
            return;
        }
        let sync_state = if any(SyncState::Stale) { SyncState::Stale } else { SyncState::Current };
        if !state.is_relisting {
            state.cache.updates().into_iter().for_each(&self.notify);
            self.publish_needs(&mut state.cache);
            self.wake_writer.notify_one();
            self.wake_publisher.notify_one();
            if state.cache.egress.is_outdated {
                self.wake_egress.notify_one();
            }
            self.wake_vlans.notify_one();
            state.cache.changed_forwardings().into_iter().for_each(|all| _ = self.forwardings.send_replace(all));
        }
        let may_notify = !state.is_relisting || *self.sync_state.borrow() != SyncState::Missing;
        if may_notify && self.sync_state.send_if_modified(|sent| std::mem::replace(sent, sync_state) != sync_state) {
            (self.notify)(Update::SyncState(sync_state));
            self.wake_renewer.notify_one();
        }
    }

    fn publish_needs(&self, cache: &mut Cache) {
        let known = cache.needs.problems.clone();
        cache.changed_needs().into_iter().for_each(&self.notify);
        let Needs { uses_link, needs_passwords, ref problems, .. } = cache.needs;
        problems.iter().filter(|problem| !known.contains(problem)).for_each(|problem| warn!("{problem}"));
        for (flag, value) in [(&self.uses_link, uses_link == Some(true)), (&self.needs_passwords, needs_passwords)] {
            flag.send_if_modified(|was| std::mem::replace(was, value) != value);
        }
    }

    /// Logs the beginning and the end of each outage.
    pub fn set_error(&self, component: Component, why: Option<String>) {
        let errors = &mut self.lock().errors;
        match why {
            Some(why) => {
                if errors.is_empty() || component == Component::Connection && !errors.contains_key(&component) {
                    warn!("{why}");
                }
                errors.insert(component, why);
            }
            None if errors.remove(&component).is_some() && errors.is_empty() => {
                info!("the API serves the Services again")
            }
            None => {}
        }
    }

    pub fn report(&self, lists_services: bool) -> Report {
        let server = self.api().map(|api| api.target.to_string());
        let leading = *self.leading.borrow();
        let state = self.lock();
        let trouble = state.errors.values().next().cloned();
        let of_settings = [&state.config_map_fault, &state.pools_differ].into_iter().flatten().cloned();
        let pool_problems = of_settings.chain(state.cache.pool_problems()).collect();
        Report {
            server,
            trouble,
            leading,
            pool_problems,
            mismatch: state.mismatch.clone(),
            ..state.cache.report(lists_services)
        }
    }
}
