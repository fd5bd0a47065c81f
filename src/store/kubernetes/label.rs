//! kube-vip's node label, which follows the Lease. The VIP never waits for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::base::Backoff;
use crate::kubernetes::{Api, ApiError, List, NoBody, escape, label_value, patch_labels, within};

const LABEL: &str = "kube-vip.io/has-ip";
const DEADLINE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What the store last read, and where.
#[derive(Clone)]
pub struct Observed {
    pub api: Arc<Api>,
    pub holds_lease: bool,
}

pub async fn run(mut observed: watch::Receiver<Option<Observed>>, node_name: String, vip: IpAddr) {
    let (node_name, value) = (node_name.to_ascii_lowercase(), label_value(vip));
    let (mut backoff, mut is_failing) = (Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), false);
    loop {
        let pause = async { sleep(backoff.next_pause()).await };
        tokio::select! {
            changed = observed.changed() => if changed.is_err() { return },
            () = pause, if is_failing => {}
        }
        let Some(Observed { api, holds_lease }) = observed.borrow_and_update().clone() else { return };
        let result = within(DEADLINE, relabel(&api, &node_name, &value, holds_lease)).await;
        match &result {
            Ok(()) => backoff.reset(),
            Err(_) if is_failing => {}
            Err(why) => {
                tracing::warn!("cannot update the node label {LABEL}, and will try again: {} {why}", api.target)
            }
        }
        is_failing = result.is_err();
    }
}

/// A holder that lost power cannot remove its own label, so its successor does.
async fn relabel(api: &Api, node_name: &str, value: &str, holds: bool) -> Result<(), ApiError> {
    let path = format!("/api/v1/nodes?labelSelector={}", escape(&format!("{LABEL}={value}")));
    let nodes: List<NoBody> = api.get_as(&path).await?;
    let labelled = Vec::from_iter(nodes.items.iter().flatten().map(|node| &*node.metadata.name));
    for &name in labelled.iter().filter(|name| holds != (**name == node_name)) {
        patch_labels(api, name, json!({ LABEL: null })).await?;
    }
    if holds && !labelled.contains(&node_name) {
        patch_labels(api, node_name, json!({ LABEL: value })).await?;
    }
    Ok(())
}
