//! What the elections and the worker share.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{io, mem};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::worker::Wanted;
use crate::base::{BootTime, lock};
use crate::config::wireguard::MissingTunnels;
use crate::net::netlink::Netlink;
use crate::net::sys::boot_time;
use crate::net::wireguard::Routing;

/// It is empty unless a [`Runner`](super::Runner) runs. No method waits for the worker.
#[derive(Clone, Default)]
pub struct Tunnels {
    inner: Arc<(Mutex<Inner>, Condvar)>,
    pub(super) report: watch::Sender<Report>,
}

#[derive(Default)]
struct Inner {
    /// By the address that each follows.
    slots: BTreeMap<IpAddr, Slot>,
    wanted: Vec<Wanted>,
    has_news: bool,
    is_stopping: bool,
}

struct Slot {
    /// The error says why the tunnel cannot work on this node.
    routing: Result<Arc<Routing>, String>,
    demand: Demand,
}

/// What the election wants of a tunnel.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub held_until: BootTime,
    /// These two are reset when the worker has seen them.
    pub was_taken: bool,
    pub was_announced: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub tunnels: Vec<TunnelReport>,
    /// What is wrong with the Secret or with an endpoint's name.
    pub problems: Vec<String>,
    pub missing: MissingTunnels,
    /// Why this node has never read the Secret, if every address needs a tunnel.
    pub unread: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelReport {
    pub name: String,
    pub address: IpAddr,
    pub endpoint: String,
    pub state: TunnelState,
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunnelState {
    Standby,
    /// This node holds the address, and the peer has not answered.
    Connecting,
    Up,
    /// It cannot work on this node.
    #[serde(other)]
    Failed,
}

impl Report {
    /// Why another node might serve these addresses better.
    pub fn obstacle(&self, addresses: &[IpAddr]) -> Option<String> {
        let mut failed = self.tunnels.iter().filter(|tunnel| tunnel.state == TunnelState::Failed);
        let own = failed.find(|tunnel| addresses.contains(&tunnel.address));
        own.and_then(|tunnel| tunnel.problem.clone()).or_else(|| self.unread.clone())
    }
}

/// For an election. Each method does nothing for an address that has no tunnel.
impl Tunnels {
    pub fn is_empty(&self) -> bool {
        lock(&self.inner.0).slots.is_empty()
    }

    /// Lets the address's tunnel work for this long. The error says why it cannot work on this node.
    pub fn hold(&self, address: IpAddr, lifetime: Duration, netlink: &Netlink) -> Result<(), String> {
        let Some(routing) = self.routing(address).transpose()? else { return Ok(()) };
        // If the link has been deleted, the worker makes it again, and a later call succeeds.
        let (now, has_route) = (boot_time(), routing.hold(lifetime, netlink).is_ok());
        self.change_demand(address, |demand| {
            if has_route {
                demand.was_taken |= mem::replace(&mut demand.held_until, now + lifetime) <= now;
            }
            demand.was_taken
        });
        Ok(())
    }

    /// Makes sure that the peer sends to this node. Another node may have held the address too.
    pub fn announce(&self, address: IpAddr) {
        self.change_demand(address, |demand| !mem::replace(&mut demand.was_announced, true));
    }

    /// Silences the tunnel, even if it was an earlier vipd that held it.
    pub fn release(&self, address: IpAddr, netlink: &Netlink) -> io::Result<()> {
        let Some(Ok(routing)) = self.routing(address) else { return Ok(()) };
        let outcome = routing.release(netlink);
        self.change_demand(address, |demand| mem::take(demand).held_until != BootTime::default());
        outcome
    }

    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Report> {
        self.report.subscribe()
    }

    fn routing(&self, address: IpAddr) -> Option<Result<Arc<Routing>, String>> {
        Some(lock(&self.inner.0).slots.get(&address)?.routing.clone())
    }

    fn change_demand(&self, address: IpAddr, change: impl FnOnce(&mut Demand) -> bool) {
        self.change(|inner| inner.slots.get_mut(&address).is_some_and(|slot| change(&mut slot.demand)));
    }

    /// Wakes the worker if `change` returns true.
    fn change(&self, change: impl FnOnce(&mut Inner) -> bool) {
        let mut inner = lock(&self.inner.0);
        if change(&mut inner) {
            inner.has_news = true;
            self.inner.1.notify_one();
        }
    }
}

/// For the rest of this module.
impl Tunnels {
    pub(super) fn set_wanted(&self, wanted: Vec<Wanted>) {
        self.change(|inner| mem::replace(&mut inner.wanted, wanted) != inner.wanted);
    }

    pub(super) fn stop(&self) {
        self.change(|inner| !mem::replace(&mut inner.is_stopping, true));
    }

    /// Waits for news until `due`. Returns the tunnels if they differ from `known`, and whether to stop.
    pub(super) fn wait(&self, due: BootTime, known: &[Wanted]) -> (Option<Vec<Wanted>>, bool) {
        let waited = self.inner.1.wait_timeout_while(lock(&self.inner.0), due - boot_time(), |inner| !inner.has_news);
        let (mut inner, _) = waited.unwrap_or_else(PoisonError::into_inner);
        inner.has_news = false;
        ((inner.wanted != known).then(|| inner.wanted.clone()), mem::take(&mut inner.is_stopping))
    }

    pub(super) fn take_demand(&self, address: IpAddr) -> Demand {
        let mut inner = lock(&self.inner.0);
        let Some(Slot { demand, .. }) = inner.slots.get_mut(&address) else { return Demand::default() };
        mem::replace(demand, Demand { held_until: demand.held_until, ..Demand::default() })
    }

    pub(super) fn set_routing(&self, address: IpAddr, routing: Result<Arc<Routing>, String>) {
        let slots = &mut lock(&self.inner.0).slots;
        let demand = slots.get(&address).map(|slot| slot.demand).unwrap_or_default();
        slots.insert(address, Slot { routing, demand });
    }

    pub(super) fn forget(&self, address: IpAddr) {
        lock(&self.inner.0).slots.remove(&address);
    }

    pub(super) fn change_report(&self, change: impl FnOnce(&mut Report)) {
        self.report.send_if_modified(|report| {
            let before = report.clone();
            change(report);
            *report != before
        });
    }
}
