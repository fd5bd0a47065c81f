//! A Node's metadata: the annotations that hold settings, which are read before any store runs, and labels' values.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use tokio::time::timeout;

use super::{Api, Credentials, Target};
use crate::config::KubeAccess;

const DEADLINE: Duration = Duration::from_secs(3);

/// Asks the local API server, and then the credential's own. The error says what each answered.
pub async fn annotations(access: &KubeAccess, node_name: &str) -> Result<BTreeMap<String, String>, String> {
    if !node_name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte)) {
        return Err(format!("{node_name} cannot be the name of a Node"));
    }
    let credential = Credentials::new(access).current().await?;
    let local = Target::Address((Ipv4Addr::LOCALHOST, access.port).into());
    let configured = credential.server.clone().map(|url| Target::Configured { url, avoid: Vec::new() });
    let mut failures = Vec::new();
    for target in [local].into_iter().chain(configured) {
        let api = Api::new(target, credential.clone());
        match timeout(DEADLINE, api.get(&format!("/api/v1/nodes/{node_name}"))).await {
            Ok(Ok(node)) => {
                return Ok(serde_json::from_value(node["metadata"]["annotations"].clone()).unwrap_or_default());
            }
            Ok(Err(error)) => failures.push(format!("{} {error}", api.target)),
            Err(_) => failures.push(format!("{} did not answer in time", api.target)),
        }
    }
    Err(failures.join("; "))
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
