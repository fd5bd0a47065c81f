//! Holds Leases: kube-vip's for as long as the cache says, and while no pool is on a link, the one that elects the leader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt};
use hyper::StatusCode;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Observation;
use super::cache::LeaseWrite;
use super::lease::{Holder, LeaseState, Step};
use super::shared::{Component, Shared};
use super::watches;
use crate::base::jitter;
use crate::election::assign::{NodeName, SyncState};
use crate::http::dial::excerpt;
use crate::kubernetes::{self, Event, within};

const DEADLINE: Duration = Duration::from_secs(3);
const RESIGN_DEADLINE: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 8;
/// Lets the watch bring back what was just written, so that it is not written twice.
const SETTLE: Duration = Duration::from_millis(20);

pub async fn run(shared: Arc<Shared>) {
    let kube_vip = &shared.settings.kube_vip;
    let beside_kube_vip = async {
        if kube_vip.own_leases.is_some() || !kube_vip.leases.is_empty() {
            hold_kube_vip_leases(&shared).await;
        }
    };
    tokio::join!(choose_leader(&shared), beside_kube_vip);
}

/// An edit of the pools may bring the first address to a link, or take the last away.
async fn choose_leader(shared: &Shared) {
    let mut changes = shared.uses_link.subscribe();
    loop {
        let uses_link = *changes.borrow_and_update();
        shared.set_leading(uses_link && *shared.leads_link.borrow());
        tokio::select! {
            () = campaign(shared), if !uses_link && shared.settings.writes_status => {}
            _ = changes.changed() => {}
        }
    }
}

/// Returns whether all went well. Losing a race is no failure: the watch brings the winner's write.
async fn write_leases(shared: &Shared, writes: Vec<LeaseWrite>) -> bool {
    let Some(api) = shared.api() else { return false };
    let (api, lease_writer) = (&*api, &shared.lease_writer());
    let write = |LeaseWrite { key, over, step }| async move {
        let error = within(DEADLINE, lease_writer.write(api, &key, over, step)).await.err()?;
        let is_race = error.status() == Some(StatusCode::CONFLICT) || over.is_some() && error.is_not_found();
        (!is_race).then(|| format!("cannot write the Lease {}: {} {error}", excerpt(&key), api.target))
    };
    let outcomes: Vec<Option<String>> = stream::iter(writes).map(write).buffer_unordered(AT_ONCE).collect().await;
    let failure = outcomes.into_iter().flatten().next();
    let went_well = failure.is_none();
    shared.set_error(Component::LeaseRenewer, failure);
    went_well
}

async fn hold_kube_vip_leases(shared: &Shared) {
    let tick = shared.settings.lease_times.renew_every / 4;
    loop {
        if *shared.sync_state.borrow() == SyncState::Current {
            let writes = {
                let mut state = shared.lock();
                let writes = state.cache.lease_writes(Instant::now());
                shared.publish(&mut state);
                writes
            };
            if *shared.leading.borrow() && !writes.is_empty() {
                sleep(if write_leases(shared, writes).await { SETTLE } else { jitter(tick) }).await;
            } else {
                shared.set_error(Component::LeaseRenewer, None);
                sleep(SETTLE).await;
            }
        }
        let _ = timeout(tick, shared.wake_renewer.notified()).await;
    }
}

/// The leader only writes to Services, and the allocation record makes two at once harmless. So it leads for as
/// long as the Lease names it, and needs no deadline of its own.
async fn campaign(shared: &Shared) {
    let (name, renew_every) = (&shared.settings.lease, shared.settings.lease_times.renew_every);
    // `None` while the watch is down. Otherwise the Lease, if there is one, and when its spec last changed.
    let (seen, mut changes) = watch::channel(None::<(Option<LeaseState>, Instant)>);
    let (mut latest, mut other_leader) = (None, None);
    let mut handle = |event: Event<_>| match event {
        Event::Put(_, object) => {
            let object: kubernetes::Lease = object;
            let lease: &LeaseState = latest.insert(shared.lease_writer().read(&object));
            match lease.holder {
                Holder::AnotherNode => other_leader = object.holder().map(NodeName::from),
                Holder::ThisNode if let Some(name) = other_leader.take() => {
                    shared.lock().cache.observe(Timestamp::now(), Observation::PreviousLeader(name));
                }
                Holder::ThisNode | Holder::Nobody => {}
            }
        }
        Event::Deleted(_) => latest = None,
        Event::Synced(_) => {
            shared.lock().cache.set_every_node_leads(false);
            shared.set_leading(latest.as_ref().is_some_and(|lease: &LeaseState| lease.holder == Holder::ThisNode));
            shared.set_error(Component::Leases(0), None);
            let renewal = |lease: &Option<LeaseState>| lease.as_ref().map(|lease| lease.renewal);
            seen.send_modify(|seen| {
                let unchanged = seen.take().filter(|(old, _)| renewal(old) == renewal(&latest));
                *seen = Some((latest.clone(), unchanged.map_or_else(Instant::now, |(_, since)| since)));
            });
        }
        // kube-vip needs no Lease in these modes. Without pools there is nothing to give out, so every node may write.
        Event::Lost(error) if error.forbidden && !shared.settings.allocates() => {
            shared.lock().cache.set_every_node_leads(true);
            shared.set_leading(true);
            seen.send_replace(None);
        }
        Event::Lost(error) => {
            shared
                .set_error(Component::Leases(0), error.why.map(|why| format!("cannot watch the Lease {name}: {why}")));
            seen.send_replace(None);
        }
    };
    let writing = async {
        loop {
            let seen =
                changes.borrow_and_update().clone().filter(|_| *shared.sync_state.borrow() == SyncState::Current);
            let wait = match &seen {
                None => renew_every / 4,
                Some((None | Some(LeaseState { holder: Holder::Nobody, .. }), _)) => Duration::ZERO,
                Some((Some(LeaseState { holder: Holder::ThisNode, .. }), at)) => {
                    renew_every.saturating_sub(at.elapsed())
                }
                Some((Some(lease), at)) => lease.duration.saturating_sub(at.elapsed()),
            };
            if let Some((lease, _)) = seen.filter(|_| wait.is_zero()) {
                let over = lease.map(|lease| lease.version);
                write_leases(shared, vec![LeaseWrite { key: name.to_string().into(), over, step: Step::Hold }]).await;
            }
            let _ = timeout(if wait.is_zero() { renew_every } else { wait }, changes.changed()).await;
        }
    };
    let mut reflector = watches::one_lease(name);
    tokio::join!(reflector.follow(shared.server.subscribe(), &mut handle), writing);
}

pub async fn resign(shared: &Shared) {
    let releasing = async {
        if !*shared.uses_link.borrow() && *shared.leading.borrow() {
            let key = shared.settings.lease.to_string();
            let object = kubernetes::Lease::read(&*shared.api()?, &key).await.ok()?;
            let lease = Some(shared.lease_writer().read(&object)).filter(|lease| lease.holder == Holder::ThisNode)?;
            write_leases(shared, vec![LeaseWrite { key: key.into(), over: Some(lease.version), step: Step::Release }])
                .await;
        } else if shared.addresses.borrow().peers.is_empty() {
            let releases = shared.lock().cache.releases();
            write_leases(shared, releases).await;
        }
        Some(())
    };
    let _ = timeout(RESIGN_DEADLINE, releasing).await;
}
