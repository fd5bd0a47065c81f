//! kube-vip's node label, which follows the Lease. The VIP never waits for it.

use std::net::IpAddr;
use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{InUse, escape};
use crate::kubernetes::{Api, ApiError, label_value};

const LABEL: &str = "kube-vip.io/has-ip";
const DEADLINE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn keep(mut in_use: InUse, mut holds_lease: watch::Receiver<bool>, node_name: String, vip: IpAddr) {
    let (node_name, value) = (node_name.to_ascii_lowercase(), label_value(vip));
    let mut pause = None;
    loop {
        let changed = tokio::select! {
            changed = in_use.changed() => changed,
            changed = holds_lease.changed() => changed,
            () = sleep(pause.unwrap_or_default()), if pause.is_some() => Ok(()),
        };
        let (Ok(()), Some(server)) = (changed, in_use.borrow_and_update().clone()) else { return };
        let holds = *holds_lease.borrow_and_update();
        let why = match timeout(DEADLINE, relabel(&server.api, &node_name, &value, holds)).await {
            Ok(Ok(())) => {
                pause = None;
                continue;
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "did not answer".into(),
        };
        if pause.is_none() {
            tracing::warn!("cannot update the node label {LABEL}, and will try again: {server} {why}");
        }
        pause = Some(pause.map_or(FIRST_PAUSE, |pause| LONGEST_PAUSE.min(pause * 2)));
    }
}

/// A holder that lost power cannot remove its own label, so its successor does.
async fn relabel(api: &Api, node_name: &str, value: &str, holds: bool) -> Result<(), ApiError> {
    let list = api.get(&format!("/api/v1/nodes?labelSelector={}", escape(&format!("{LABEL}={value}")))).await?;
    let nodes = list["items"].as_array().into_iter().flatten();
    let labelled: Vec<_> = nodes.filter_map(|node| node["metadata"]["name"].as_str()).collect();
    for &name in &labelled {
        if holds != (name == node_name) {
            set_label(api, name, Value::Null).await?;
        }
    }
    if holds && !labelled.contains(&node_name) {
        set_label(api, node_name, value.into()).await?;
    }
    Ok(())
}

async fn set_label(api: &Api, node_name: &str, value: Value) -> Result<Value, ApiError> {
    let patch = json!({ "metadata": { "labels": { LABEL: value } } });
    api.write(Method::PATCH, &format!("/api/v1/nodes/{}", escape(node_name)), &patch).await
}
