//! kube-vip's labels that show which Services this node announces. No address ever waits for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::shared::{Component, Shared};
use crate::base::jitter;
use crate::election::assign::SyncState;
use crate::kubernetes::{Api, ApiError, List, NoBody, escape, label_value, patch_labels, within};

const PREFIX: &str = "service-provided.kube-vip.io/";
/// Kubernetes allows no longer a name after the prefix.
const MAX_NAME_LEN: usize = 63;
const DEADLINE: Duration = Duration::from_secs(2);
const REVIEW_EVERY: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_secs(10);

type Labels = BTreeMap<String, String>;

pub async fn run(shared: Arc<Shared>) {
    let mut written = None;
    loop {
        sleep(REVIEW_EVERY).await;
        let Some(api) = shared.api().filter(|_| *shared.sync_state.borrow() == SyncState::Current) else { continue };
        let wanted = wanted(&shared);
        if written.as_ref() == Some(&wanted) {
            continue;
        }
        let failure = within(DEADLINE, write(&api, &shared.node_name, &wanted)).await.err();
        written = failure.is_none().then_some(wanted);
        shared.set_error(
            Component::Labels,
            failure.map(|error| format!("cannot label this Node: {} {error}", api.target)),
        );
        if written.is_none() {
            sleep(jitter(RETRY_EVERY)).await;
        }
    }
}

/// If this fails, the next vipd on the node removes the labels.
pub async fn remove(shared: &Shared) {
    if let Some(api) = shared.api().filter(|_| shared.settings.labels_node) {
        let _ = within(DEADLINE, write(&api, &shared.node_name, &Labels::new())).await;
    }
}

/// A label's value cannot hold a comma, so it is the first of the Service's addresses that this node has.
fn wanted(shared: &Shared) -> Labels {
    let (held, state, mut labels) = (shared.held.borrow().clone(), shared.lock(), Labels::new());
    for address in held {
        for (key, _) in state.cache.sharers(address).into_iter().filter(|(key, _)| key.len() <= MAX_NAME_LEN) {
            let (namespace, name) = key.split_once('/').unwrap_or_default();
            labels.entry(format!("{PREFIX}{name}.{namespace}")).or_insert_with(|| label_value(address));
        }
    }
    labels
}

async fn write(api: &Api, node_name: &str, wanted: &Labels) -> Result<(), ApiError> {
    let node_name = node_name.to_ascii_lowercase();
    let path = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", escape(&node_name));
    let nodes: List<NoBody> = api.get_as(&path).await?;
    let present = nodes.items.into_iter().flatten().next().map(|node| node.metadata.labels).unwrap_or_default();
    let stale = present.keys().filter(|name| name.starts_with(PREFIX) && !wanted.contains_key(*name));
    let missing = wanted.iter().filter(|(name, value)| present.get(*name) != Some(value));
    let mut changes = Map::from_iter(stale.map(|name| (name.clone(), Value::Null)));
    changes.extend(missing.map(|(name, value)| (name.clone(), json!(value))));
    if changes.is_empty() { Ok(()) } else { patch_labels(api, &node_name, changes.into()).await }
}
