//! A Node's addresses, its state, its labels, and the annotations that hold settings.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use hyper::Method;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Api, ApiError, CredentialLoader, NoBody, Object, Target, escape, within};
use crate::base::first_answer;

const DEADLINE: Duration = Duration::from_secs(3);
const PLUGIN_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeBody {
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeCondition {
    r#type: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<NodeAddress>,
    conditions: Vec<NodeCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl NodeBody {
    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    pub fn pod_networks(&self) -> impl Iterator<Item = IpNet> {
        self.spec.pod_cidrs.iter().filter_map(|network| network.parse().ok())
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }

    /// The status of the condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&str> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind).map(|condition| &*condition.status)
    }

    /// Each IP address in the status, after its type.
    pub fn addresses(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.status.addresses.iter().filter_map(|listed| Some((&*listed.r#type, listed.address.parse().ok()?)))
    }
}

/// Asks the local API server, and then the credential's own. The error says what each answered.
/// A slow credential plugin goes on running for the next call, as long as `credentials` is kept.
pub async fn annotations(
    credentials: &CredentialLoader,
    local_port: u16,
    node_name: &str,
) -> Result<BTreeMap<String, String>, String> {
    let (credential, path) = (&credentials.current()?, &format!("/api/v1/nodes/{}", escape(node_name)));
    let local = Target::Address((Ipv4Addr::LOCALHOST, local_port).into());
    let configured = credential.server.clone().map(|url| Target::Configured { url, avoid: Vec::new() });
    // A plugin may take longer than a server is given. If it fails, the requests say why.
    let _ = timeout(PLUGIN_DEADLINE, credential.login()).await.map_err(|_| "the credential plugin has not finished")?;
    let ask = |target| async move {
        let api = Api::new(target, credential.clone());
        within(DEADLINE, api.get_as::<Object<NoBody>>(path)).await.map_err(|why| format!("{} {why}", api.target))
    };
    let attempts = [local].into_iter().chain(configured).map(ask).collect();
    let (_, node) = first_answer(attempts, DEADLINE).await.map_err(|errors| errors.join("; "))?;
    Ok(node.metadata.annotations.into_iter().collect())
}

/// Sets these labels on a Node, and removes those whose value is null.
pub async fn patch_labels(api: &Api, node_name: &str, labels: Value) -> Result<(), ApiError> {
    let patch = json!({ "metadata": { "labels": labels } });
    api.write(Method::PATCH, &format!("/api/v1/nodes/{}", escape(node_name)), &patch).await.map(drop)
}

/// A label's value cannot hold a colon.
pub fn label_value(address: IpAddr) -> String {
    match address {
        IpAddr::V4(v4) => v4.to_string(),
        IpAddr::V6(v6) => format!("{:032x}", v6.to_bits()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_ipv6_address_is_written_as_32_hex_digits() {
        assert_eq!(super::label_value("64:ff9b::a".parse().unwrap()), "0064ff9b00000000000000000000000a");
    }
}
