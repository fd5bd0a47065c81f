//! Has the gateway forward the ports of the Services that ask for it. No address ever waits for that.
//!
//! Every node notes which ports each address is to have and which it no longer has, so whichever holds the address
//! next can finish the work. The holder runs a [`forwarder`] for it.

mod forwarder;
mod request;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use self::forwarder::Forwarder;
pub use self::request::{UpnpRequest, gateway_addresses};
use super::Port;
use super::cache::Forwarding;
use super::shared::Shared;
use crate::base::Task;
use crate::kubernetes::Key;
use crate::net::topology::service_lifetimes;

const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// How long an address outlasts its Service, for the holder to close its ports.
const CLOSE_WITHIN: Duration = Duration::from_secs(5);
/// How long a port is still closed by any node that comes to hold its address.
const REMEMBER_FOR: Duration = Duration::from_secs(3600);
const MAX_REMEMBERED: usize = 256;
/// A gateway is a small machine, so only this many addresses talk to it at a time.
const AT_ONCE: usize = 4;

/// What the holder of an address is to do.
#[derive(Clone, Default, PartialEq, Eq)]
struct Plan {
    forwarding: Forwarding,
    /// The ports to close, each with its last Service and the time at which that gave it up.
    former: BTreeMap<Port, (Key, Instant)>,
}

#[derive(Default)]
struct Address {
    plan: watch::Sender<Plan>,
    unused_since: Option<Instant>,
    /// With the index of the address's link. It has none if it only reports an obstacle.
    forwarder: Option<(Option<u32>, Task)>,
}

pub async fn run(shared: Arc<Shared>) {
    let (mut forwardings, turns) = (shared.forwardings.subscribe(), Arc::new(Semaphore::new(AT_ONCE)));
    let mut addresses = BTreeMap::<IpAddr, Address>::new();
    loop {
        let (now, current) = (Instant::now(), forwardings.borrow_and_update().clone());
        current.keys().for_each(|address| _ = addresses.entry(*address).or_default());
        addresses.retain(|address, state| {
            let forwarding = current.get(address);
            state.plan.send_if_modified(|plan| plan.follow(forwarding.cloned().unwrap_or_default(), now));
            let is_unused = forwarding.is_some_and(|it| it.services.is_empty());
            state.unused_since = is_unused.then(|| state.unused_since.unwrap_or(now));
            if state.unused_since.is_some_and(|since| now >= since + CLOSE_WITHIN) {
                let mut locked = shared.lock();
                locked.cache.end_forwarding(*address);
                shared.publish(&mut locked);
            }
            forwarding.is_some() || !state.plan.borrow().former.is_empty()
        });
        follow_addresses(&shared, &mut addresses, &turns);
        tokio::select! {
            _ = forwardings.changed() => {}
            () = sleep(REVIEW_EVERY), if !addresses.is_empty() => {}
        }
    }
}

/// Runs a forwarder for each address that this node holds. The leader speaks for those that no holder can forward.
fn follow_addresses(shared: &Arc<Shared>, addresses: &mut BTreeMap<IpAddr, Address>, turns: &Arc<Semaphore>) {
    let may_hold = shared.settings.upnp && !addresses.is_empty();
    let Ok(held) = (if may_hold { service_lifetimes(shared.settings.installation) } else { Ok(Vec::new()) }) else {
        return;
    };
    let links = BTreeMap::from_iter(held.iter().map(|it| (it.address, it.link)));
    for (&address, state) in addresses {
        let place = match state.plan.borrow().forwarding.obstacle {
            Some(_) => shared.leading.borrow().then_some(None),
            None => links.get(&address).map(|link| Some(*link)),
        };
        if place != state.forwarder.as_ref().map(|(link, _)| *link) {
            state.forwarder = place.map(|link| {
                let forwarder = Forwarder::new(shared.clone(), turns.clone(), address, link);
                (link, Task::spawn(forwarder.run(state.plan.subscribe())))
            });
        }
    }
}

impl Plan {
    /// Returns whether anything has changed.
    fn follow(&mut self, forwarding: Forwarding, now: Instant) -> bool {
        let mut former = self.former.clone();
        for service in &self.forwarding.services {
            former.extend(service.ports.iter().map(|port| (*port, (service.key.clone(), now))));
        }
        forwarding.services.iter().flat_map(|service| &service.ports).for_each(|port| _ = former.remove(port));
        former.retain(|_, (_, since)| now < *since + REMEMBER_FOR);
        while former.len() > MAX_REMEMBERED {
            let oldest = former.iter().min_by_key(|(_, (_, since))| *since).map(|(port, _)| *port);
            former.retain(|port, _| Some(*port) != oldest);
        }
        let new = Self { forwarding, former };
        std::mem::replace(self, new) != *self
    }
}
