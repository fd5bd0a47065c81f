//! Follows the Lease that has the [`SubnetRecord`], and writes this node's part of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connection::{digest, scope};
use super::shared::{Component, Shared};
use super::subnet_record::{Attachment, Situation, SubnetRecord, Witness};
use super::{Fitness, Update, watches};
use crate::base::jitter;
use crate::config::Services;
use crate::election::assign::SyncState;
use crate::kubernetes::{Api, ApiError, Event, Lease, Reflector, WatchError, escape, leases_in, within};

const DEADLINE: Duration = Duration::from_secs(3);
const RESIGN_DEADLINE: Duration = Duration::from_secs(2);
const REVIEW_EVERY: Duration = Duration::from_millis(500);
/// Lets the watch bring back what was just written.
const SETTLE: Duration = Duration::from_millis(50);
const RETRY_FAILURE_AFTER: Duration = Duration::from_secs(2);
const RETRY_FORBIDDEN_AFTER: Duration = Duration::from_secs(60);

/// The Lease as the watch last showed it.
#[derive(Clone)]
struct Seen {
    record: Arc<SubnetRecord>,
    version: u64,
    /// When the main leader last wrote or was asked to, or else when the watch resumed.
    main_since: Instant,
}

/// No address is announced before the Lease has been read, or has turned out to be forbidden.
pub async fn run(shared: &Shared) {
    if shared.settings.may_be_on_link() {
        // It is `None` while the watch is down.
        let (seen, changes) = watch::channel(None);
        tokio::join!(follow(shared, seen), contribute(shared, changes));
    }
}

/// Two installations may have one Lease, as `vipd manager` names it alike for all. Each needs a main leader of its own.
fn annotation(settings: &Services) -> String {
    format!("vipd/subnets-{:016x}", digest(scope(settings)))
}

fn record_in(lease: &Lease, settings: &Services) -> SubnetRecord {
    let text = lease.metadata.annotations.get(&annotation(settings));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

async fn follow(shared: &Shared, seen: watch::Sender<Option<Seen>>) {
    shared.lock().sync_states.insert(Component::Subnets, SyncState::Missing);
    let name = shared.settings.subnets_lease();
    let (mut record, mut version) = (Arc::<SubnetRecord>::default(), 0);
    let mut has_read = false;
    let mut handle = |event| match event {
        Event::Put(_, lease) => {
            (record, version) = (Arc::new(record_in(&lease, &shared.settings)), lease.metadata.version())
        }
        Event::Deleted(_) => (record, version) = Default::default(),
        Event::Synced(_) => {
            has_read = true;
            let before = seen.borrow().clone();
            if before.as_ref().is_none_or(|before| before.version != version) {
                let is_same = |it: &Seen| (&it.record.main, it.record.asked) == (&record.main, record.asked);
                let main_since = before.filter(is_same).map_or_else(Instant::now, |before| before.main_since);
                seen.send_replace(Some(Seen { record: record.clone(), version, main_since }));
                shared.lock().cache.set_cluster_subnets(record.subnets.keys().copied().collect());
                shared.notify(Update::Subnets(record.clone()));
            }
            watches::mark_synced(shared, Component::Subnets);
        }
        // An API server that is starting may refuse what the role allows, so a record that has been read stays in force.
        Event::Lost(WatchError { forbidden: true, .. }) if !has_read => {
            shared.notify(Update::Subnets(Arc::new(record.forbidden())));
            watches::mark_synced(shared, Component::Subnets);
        }
        Event::Lost(WatchError { why, .. }) => {
            seen.send_replace(None);
            shared.set_error(Component::Subnets, why.map(|why| format!("cannot watch the Lease {name}: {why}")));
        }
    };
    let selection = format!("{}?fieldSelector=metadata.name%3D{}", leases_in(&name.namespace), escape(&name.name));
    Reflector::optional(&selection).follow(shared.server.subscribe(), &mut handle).await;
}

/// What this node remembers from one look at the record to the next.
struct Contributor {
    attachment: Attachment,
    attachment_since: Instant,
    has_been_main: bool,
    /// The witnesses that have had a Node.
    with_nodes: BTreeSet<String>,
}

impl Contributor {
    fn next_record(&mut self, shared: &Shared, mut attachment: Attachment, seen: &Seen) -> SubnetRecord {
        for subnet in shared.lock().cache.own_subnets_with_pools() {
            attachment.subnets.entry(subnet).or_insert(Witness { node: shared.node_name.clone(), address: None });
        }
        if (&attachment.subnets, &attachment.links) != (&self.attachment.subnets, &self.attachment.links) {
            self.attachment_since = Instant::now();
        }
        self.attachment = attachment;
        let (record, is_leading) = (&seen.record, self.attachment.leader.is_some());
        let is_main = record.main.as_ref().zip(self.attachment.leader.as_ref()).is_some_and(|(main, own)| main.is(own));
        self.has_been_main = is_leading && (self.has_been_main || is_main);
        let situation = Situation {
            node: &shared.node_name,
            lease_duration: shared.settings.lease_times.duration,
            main_unchanged_for: seen.main_since.elapsed(),
            attachment_unchanged_for: self.attachment_since.elapsed(),
            has_been_main: self.has_been_main,
            are_all_excluded: self.are_all_excluded(shared),
            deleted_nodes: &self.deleted_nodes(shared, record),
        };
        record.next(&self.attachment, &situation)
    }

    fn are_all_excluded(&self, shared: &Shared) -> bool {
        let state = shared.lock();
        let mut members = self.attachment.leader.iter().flat_map(|leader| leader.members.iter().flatten());
        members.all(|name| state.cache.nodes.fitness_of(name) == Fitness::Excluded)
    }

    /// A daemon need not have a Node, so only one that was seen to go counts.
    fn deleted_nodes(&mut self, shared: &Shared, record: &SubnetRecord) -> BTreeSet<String> {
        let witnesses = BTreeSet::from_iter(record.subnets.values().chain(record.links.values()).map(|it| &it.node));
        let state = shared.lock();
        let has_node = |name: &String| state.cache.nodes.get(name).is_some();
        self.with_nodes.retain(|name| witnesses.contains(name));
        self.with_nodes.extend(witnesses.into_iter().filter(|name| has_node(name)).cloned());
        self.with_nodes.iter().filter(|name| !has_node(name)).cloned().collect()
    }
}

async fn contribute(shared: &Shared, mut changes: watch::Receiver<Option<Seen>>) {
    let mut attachments = shared.attachment.subscribe();
    let (attachment, has_been_main, with_nodes) = Default::default();
    let mut me = Contributor { attachment, attachment_since: Instant::now(), has_been_main, with_nodes };
    loop {
        let (seen, attachment) = (changes.borrow_and_update().clone(), attachments.borrow_and_update().clone());
        let is_current = *shared.sync_state.borrow() == SyncState::Current;
        if let Some((seen, api)) = seen.zip(shared.api()).filter(|_| is_current) {
            let next = me.next_record(shared, attachment, &seen);
            if next == *seen.record {
                shared.set_error(Component::SubnetsWriter, None);
            } else {
                let outcome = within(DEADLINE, write(shared, &api, seen.version, &next)).await;
                let latest = changes.borrow().clone().unwrap_or(seen);
                sleep(jitter(report(shared, &api, outcome, &latest.record))).await;
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            _ = attachments.changed() => {}
            () = sleep(REVIEW_EVERY) => {}
        }
    }
}

/// It does nothing if the Lease has changed since the version `over`.
async fn write(shared: &Shared, api: &Api, over: u64, record: &SubnetRecord) -> Result<(), ApiError> {
    let mut lease = Lease::read(api, &shared.settings.subnets_lease().to_string()).await?;
    if lease.metadata.version() != over {
        return Ok(());
    }
    lease.metadata.annotations.insert(annotation(&shared.settings), json!(record).to_string());
    lease.write(api).await.map(drop)
}

/// Returns how long to pause. Losing a race is no failure: the watch brings the winner's write.
fn report(shared: &Shared, api: &Api, outcome: Result<(), ApiError>, record: &SubnetRecord) -> Duration {
    let error = outcome.err().filter(|error| error.status() != Some(StatusCode::CONFLICT));
    if error.as_ref().is_some_and(|error| error.status() == Some(StatusCode::FORBIDDEN)) {
        shared.notify(Update::Subnets(Arc::new(record.forbidden())));
        return RETRY_FORBIDDEN_AFTER;
    }
    let why =
        error.map(|it| format!("cannot write the Lease {}: {} {it}", shared.settings.subnets_lease(), api.target));
    let pause = if why.is_some() { RETRY_FAILURE_AFTER } else { SETTLE };
    shared.set_error(Component::SubnetsWriter, why);
    pause
}

/// A main leader that leaves no node behind in its election says so, and another subnet's leader need not wait.
pub async fn resign(shared: &Shared) {
    let resigning = async {
        let api = shared.api().filter(|_| shared.addresses.borrow().peers.is_empty())?;
        let lease = Lease::read(&api, &shared.settings.subnets_lease().to_string()).await.ok()?;
        let mut record = record_in(&lease, &shared.settings);
        record.main.take_if(|main| main.node == shared.node_name)?;
        write(shared, &api, lease.metadata.version(), &record).await.ok()
    };
    if shared.settings.may_be_on_link() {
        let _ = timeout(RESIGN_DEADLINE, resigning).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Layer, Sources};

    fn with_class(class: &str) -> Services {
        let variables = [("VIPD_SERVICES", "true"), ("VIPD_SERVICES_CLASS", class)];
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Sources::new(Layer::default(), variables).unwrap().load().unwrap().settings.services.unwrap()
    }

    #[test]
    fn installations_that_share_the_lease_keep_their_records_apart() {
        let [public, private] = ["public", "private"].map(with_class);
        let annotations = json!({ annotation(&public): r#"{"asked": true}"# });
        let lease = serde_json::from_value(json!({ "metadata": { "annotations": annotations } })).unwrap();
        assert!(record_in(&lease, &public).asked);
        assert_eq!(record_in(&lease, &private), SubnetRecord::default());
    }
}
