//! Runs the DHCP clients that the cache orders, and tells it what they learn.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tracing::info;

use super::Requester;
use crate::base::Task;
use crate::dhcp::{Client, Clients, Start};
use crate::election::assign::SyncState;
use crate::services::cache::{ClientKey, MAX_LEASES, Order};
use crate::services::shared::Shared;

/// Leases expire by the wall clock, which a timer does not follow.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// The address has left its node by then.
const RELEASE_AFTER: Duration = Duration::from_secs(1);
/// A host that answers for every address must not send a Service through the server's whole range.
const MAX_DECLINES: u32 = 3;

struct Running {
    client: Client,
    /// The latest.
    order: Order,
    /// A host that answers for this address may have come later, and must not cost the Service its lease.
    established: Option<IpAddr>,
    declines: u32,
}

struct Releasing {
    id: ClientKey,
    requester: Requester,
    task: Task,
}

#[derive(Default)]
struct Runner {
    clients: Clients,
    running: BTreeMap<ClientKey, Running>,
    releasing: Vec<Releasing>,
}

/// Seconds since 1970.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub async fn run(shared: Arc<Shared>) {
    let _ = shared.sync_state.subscribe().wait_for(|sync_state| *sync_state != SyncState::Missing).await;
    let (mut runner, mut leading) = (Runner::default(), shared.leading.subscribe());
    loop {
        // Otherwise a server could hand out the VIP of a group that has not been heard yet.
        let is_leading = *leading.borrow_and_update() && *shared.has_listened.borrow();
        runner.review(&shared, is_leading);
        let is_in_use = shared.lock().cache.uses_dhcp() || !runner.running.is_empty();
        let mut changes = FuturesUnordered::from_iter(runner.running.values_mut().map(|it| it.client.changed()));
        tokio::select! {
            Some(_) = changes.next() => {}
            () = shared.wake_dhcp.notified() => {}
            _ = leading.changed() => {}
            () = sleep(REVIEW_EVERY), if is_in_use => {}
        }
    }
}

impl Runner {
    fn review(&mut self, shared: &Arc<Shared>, is_leading: bool) {
        let mut state = shared.lock();
        let cache = &mut state.cache;
        if !cache.uses_dhcp() && self.running.is_empty() {
            return cache.set_dhcp_leading(is_leading);
        }
        for (id, Running { client, order, .. }) in &self.running {
            cache.set_client_state(id, &order.requester, client.state());
        }
        cache.set_dhcp_leading(is_leading);
        let orders = cache.dhcp_orders(unix_time());
        let is_the_same = |new: &Order, old: &Order| (&new.requester, &new.link) == (&old.requester, &old.link);
        let stopped =
            self.running.extract_if(.., |id, it| orders.get(id).is_none_or(|new| !is_the_same(new, &it.order)));
        let mut restarted = Vec::new();
        for (id, Running { client, order, .. }) in stopped {
            restarted.push(id.clone());
            if !order.is_disputed && cache.is_abandoned(&id, &order.requester) {
                let task = Task::spawn(release(client, id.clone()));
                self.releasing.push(Releasing { id, requester: order.requester, task });
            }
        }
        shared.publish(&mut state);
        drop(state);

        self.releasing.retain(|releasing| !releasing.task.is_finished());
        for (id, mut order) in orders {
            if let Some(running) = self.running.get_mut(&id) {
                running.follow(order);
            } else if !self.must_wait(&id, &order) {
                // A server on another link may refuse the address, so it is asked at once.
                if let Start::Keeping(lease) = &order.start
                    && restarted.contains(&id)
                {
                    order.start = Start::Resuming(lease.clone());
                }
                self.start(shared, id, order);
            }
        }
    }

    /// A release that came after a new client's request could end the new lease.
    fn must_wait(&self, id: &ClientKey, order: &Order) -> bool {
        let concerns = |it: &Releasing| it.id == *id || it.requester.common_part(&order.requester).is_some();
        self.releasing.len() >= MAX_LEASES || self.releasing.iter().any(concerns)
    }

    fn start(&mut self, shared: &Arc<Shared>, id: ClientKey, order: Order) {
        // With BGP, the settings often name `lo`.
        let in_settings = shared.settings.interface.as_deref().or(shared.settings.fallback_interface.as_deref());
        let link = order.link.as_deref().filter(|link| *link != "auto").or(in_settings).filter(|link| *link != "lo");
        let accepts = {
            let (shared, id) = (shared.clone(), id.clone());
            move |address| shared.lock().cache.accepts_offer(&id, address)
        };
        let client = self.clients.start(link, order.requester.identity(id.1), order.start.clone(), accepts);
        shared.lock().cache.set_client_state(&id, &order.requester, client.state());
        let established = client.state().lease.map(|lease| lease.address);
        self.running.insert(id, Running { client, order, established, declines: 0 });
    }
}

impl Running {
    fn follow(&mut self, order: Order) {
        let address = self.client.state().lease.map(|lease| lease.address);
        if order.is_served {
            self.established = address;
        }
        if order.may_decline && !self.order.may_decline && address != self.established && self.declines < MAX_DECLINES {
            self.declines += 1;
            self.client.decline();
        }
        self.order = order;
    }
}

async fn release(client: Client, (key, _): ClientKey) {
    sleep(RELEASE_AFTER).await;
    if let Some(lease) = client.state().lease {
        info!("releasing the lease of {}, which Service {key} no longer asks for", lease.address);
    }
    client.release().await;
}
