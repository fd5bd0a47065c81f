//! The Lease in which the leader records its pools. It is written only when they change.
//!
//! It tells a node whether its own pools are the leader's, and keeps the last good version of the ConfigMap. A role
//! need not allow it to be read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::Mismatch;
use super::connection::digest;
use super::shared::{Component, Shared};
use crate::base::Backoff;
use crate::config::Services;
use crate::kubernetes::{Event, Lease, Reflector, WatchError, escape, leases_in, retry_while_busy};

const ANNOTATION: &str = "vipd/settings";
const DEADLINE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// A digest of the leader's own pools, and of its ConfigMap's name.
    pools: String,
    pub config_map: Option<Version>,
}

/// One version of a ConfigMap.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// The resource version.
    pub number: u64,
    pub data: BTreeMap<String, String>,
}

/// What the API has said of the Lease.
#[derive(Clone, Default, PartialEq)]
pub struct Recorded {
    pub record: Option<Record>,
    is_forbidden: bool,
}

/// Each channel has `None` until its value is known. `in_force` has the ConfigMap's good version, if there is one.
pub async fn run(
    shared: &Shared,
    recorded: &watch::Sender<Option<Recorded>>,
    in_force: watch::Receiver<Option<Option<Version>>>,
) {
    tokio::join!(follow(shared, recorded), keep_current(shared, recorded.subscribe(), in_force));
}

async fn follow(shared: &Shared, recorded: &watch::Sender<Option<Recorded>>) {
    let (name, own) = (shared.settings.settings_lease(), pools_digest(&shared.settings));
    let report = |new: Recorded| {
        let message = "this node's pools are not the leader's, so they would change if it came to lead";
        let differs = new.record.as_ref().is_some_and(|record| record.pools != own);
        shared.lock().pools_differ = differs.then(|| Mismatch { kind: "pools_differ", message: message.into() });
        shared.set_error(Component::SettingsRecord, None);
        recorded.send_if_modified(|old| old.replace(new.clone()) != Some(new));
    };
    let mut record = None;
    let mut handle = |event| match event {
        Event::Put(_, lease) => record = record_in(&lease),
        Event::Deleted(_) => record = None,
        Event::Synced(_) => report(Recorded { record: record.clone(), is_forbidden: false }),
        Event::Lost(WatchError { forbidden: true, .. }) => report(Recorded { record: None, is_forbidden: true }),
        Event::Lost(WatchError { why, .. }) => {
            shared.set_error(Component::SettingsRecord, why.map(|why| format!("cannot watch the Lease {name}: {why}")));
        }
    };
    let selection = format!("{}?fieldSelector=metadata.name%3D{}", leases_in(&name.namespace), escape(&name.name));
    Reflector::optional(&selection).follow(shared.server.subscribe(), &mut handle).await;
}

fn record_in(lease: &Lease) -> Option<Record> {
    serde_json::from_str(lease.metadata.annotations.get(ANNOTATION)?).ok()
}

/// A leader writes each record once, so that two leaders with different pools do not take turns for ever.
async fn keep_current(
    shared: &Shared,
    mut recorded: watch::Receiver<Option<Recorded>>,
    mut in_force: watch::Receiver<Option<Option<Version>>>,
) {
    let (mut leading, pools) = (shared.leading.subscribe(), pools_digest(&shared.settings));
    let (mut backoff, mut written, mut has_warned) = (Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), None, false);
    if !shared.settings.writes_status {
        return;
    }
    loop {
        let known = recorded.borrow_and_update().clone().zip(in_force.borrow_and_update().clone());
        if !*leading.borrow_and_update() {
            written = None;
        } else if let Some((Recorded { record: old, is_forbidden: false }, version)) = known {
            // A leader that has no good version must not erase the last one.
            let config_map =
                version.or_else(|| old.clone()?.config_map.filter(|_| shared.settings.config_map.is_some()));
            let new = Record { pools: pools.clone(), config_map };
            let is_outdated = old.map_or(shared.settings.allocates(), |old| !old.says_the_same_as(&new));
            if is_outdated && written.as_ref() != Some(&new) {
                let Err(why) = write(shared, &new).await else {
                    (written, has_warned) = (Some(new), false);
                    backoff.reset();
                    continue;
                };
                if !std::mem::replace(&mut has_warned, true) {
                    let lease = shared.settings.settings_lease();
                    warn!("cannot record the pools in the Lease {lease}, which `vipd manifest rbac` allows: {why}");
                }
                sleep(backoff.next_pause()).await;
                continue;
            }
        }
        tokio::select! {
            _ = leading.changed() => {}
            _ = recorded.changed() => {}
            _ = in_force.changed() => {}
        }
    }
}

impl Record {
    /// An edit of the ConfigMap's labels, say, gives it a new version with the same data.
    fn says_the_same_as(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|it| it.config_map.as_ref().map(|version| (&version.name, &version.data)));
        self.pools == other.pools && own == others
    }
}

async fn write(shared: &Shared, record: &Record) -> Result<(), String> {
    let api = shared.api().ok_or("no API server answers")?;
    let key = shared.settings.settings_lease().to_string();
    let attempt = || async {
        let mut lease = Lease::read(&api, &key).await?;
        lease.metadata.annotations.insert(ANNOTATION.into(), json!(record).to_string());
        lease.write(&api).await
    };
    retry_while_busy(DEADLINE, attempt).await.map(drop).map_err(|error| format!("{} {error}", api.target))
}

/// It covers what decides which address a Service gets, and is the same in every version of vipd.
fn pools_digest(settings: &Services) -> String {
    let pools = settings.pools.list.iter().map(|pool| {
        let ranges = Vec::from_iter(
            pool.ranges.iter().map(ToString::to_string).chain(pool.dhcp.iter().map(ToString::to_string)),
        );
        let selectors = [&pool.namespace_selector, &pool.service_selector, &pool.node_selector];
        let selectors = selectors.map(|selector| selector.as_ref().map(ToString::to_string));
        json!([pool.name, ranges, pool.namespaces, selectors, pool.is_manual, pool.is_exclusive, pool.priority])
    });
    let text = json!([Vec::from_iter(pools), settings.config_map.as_ref().map(ToString::to_string)]).to_string();
    format!("{:016x}", digest([text.as_bytes()]))
}
