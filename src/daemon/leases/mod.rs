//! The leases of the groups that have `--dhcp`.
//!
//! Every node keeps the same lease under the same identity, and runs an ordinary group on its address. So a failover
//! needs no server, and the elections know nothing of DHCP.

mod keeper;
mod release;
mod saved;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, watch};
use tracing::Instrument;

use self::keeper::{Keeper, Plan};
pub use self::release::Removed;
use crate::base::logging::about;
use crate::base::{Family, Task};
use crate::config::Settings;
use crate::dhcp::{Clients, Lease, State};
use crate::net::udp::Keyring;
use crate::status::DhcpStatus;

#[derive(Default)]
pub struct Leases {
    /// The settings as they were read, if they have a group with `--dhcp`.
    configured: Option<Box<Settings>>,
    /// By host name and family.
    keepers: BTreeMap<(String, Family), (Handle, Task)>,
    clients: Arc<Mutex<Clients>>,
    changed: Arc<Notify>,
}

#[derive(Clone)]
pub struct Handle {
    plan: Arc<Plan>,
    state: watch::Receiver<State>,
}

impl Handle {
    fn lease(&self) -> Option<Lease> {
        self.state.borrow().lease.clone()
    }

    pub fn has_no_address(&self) -> bool {
        self.lease().is_none()
    }

    pub fn status(&self) -> DhcpStatus {
        let (State { lease, problem }, plan) = (self.state.borrow().clone(), &self.plan);
        DhcpStatus {
            group: plan.group.name.clone(),
            family: plan.identity.family.to_string(),
            host_name: plan.dhcp.host_name.clone(),
            client_id: plan.identity.client_id_text(),
            address: lease.as_ref().map(|lease| lease.address),
            seconds_left: lease.map_or(0, |lease| lease.time_left().as_secs()),
            problem,
        }
    }
}

impl Leases {
    /// Keeps the leases that these settings ask for, and returns those that they no longer do.
    pub fn apply(&mut self, settings: &Settings, keys: &Keyring) -> Vec<Removed> {
        let mut old = std::mem::take(&mut self.keepers);
        for plan in Plan::all(settings) {
            let key = (plan.dhcp.host_name.clone(), plan.identity.family);
            let keeper = match old.remove(&key) {
                Some(keeper) if *keeper.0.plan == plan => keeper,
                other => self.start(plan, keys.clone(), other.and_then(|(handle, _)| handle.lease())),
            };
            self.keepers.insert(key, keeper);
        }
        self.configured = (!self.keepers.is_empty()).then(|| Box::new(settings.clone()));
        let removed = |(handle, _): (Handle, Task)| {
            Some(Removed {
                lease: handle.lease()?,
                plan: handle.plan,
                clients: self.clients.clone(),
                keys: keys.clone(),
            })
        };
        old.into_values().filter_map(removed).collect()
    }

    fn start(&self, plan: Plan, keys: Keyring, lease: Option<Lease>) -> (Handle, Task) {
        let (plan, (sender, state)) = (Arc::new(plan), watch::channel(State { lease, problem: None }));
        let keeper = Keeper::run(plan.clone(), self.clients.clone(), keys, sender, self.changed.clone());
        let saver = saved::keep_saving(plan.file.clone(), state.clone());
        let task = Task::spawn(async { _ = tokio::join!(keeper, saver) }.instrument(about(&plan.group.name)));
        (Handle { plan, state }, task)
    }

    /// Returns when an address has been leased or lost.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Adds a group for each lease.
    pub fn fill(&self, settings: &Settings) -> Settings {
        settings.with_leases(|dhcp, family| self.address(&dhcp.host_name, family))
    }

    /// The settings that were last applied, with the present leases. `None` if they ask for none.
    pub fn settings(&self) -> Option<Settings> {
        self.configured.as_ref().map(|settings| self.fill(settings))
    }

    fn address(&self, host_name: &str, family: Family) -> Option<IpAddr> {
        Some(self.keepers.get(&(host_name.to_owned(), family))?.0.lease()?.address)
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.keepers.values().map(|(handle, _)| handle.clone()).collect()
    }
}
