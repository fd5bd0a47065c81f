//! The status of a group's DHCP lease.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DhcpStatus {
    pub group: String,
    /// `IPv4` or `IPv6`.
    pub family: String,
    pub host_name: String,
    /// What a reservation on the server must name: DHCPv4's client identifier, or DHCPv6's DUID.
    pub client_id: String,
    pub address: Option<IpAddr>,
    pub seconds_left: u64,
    /// Why there is no lease, or why it has not been renewed.
    pub problem: Option<String>,
}

impl DhcpStatus {
    pub fn summary(&self) -> String {
        let (Self { group, family, .. }, left) = (self, Duration::from_secs(self.seconds_left));
        match self.address {
            Some(address) => format!("{group} has a DHCP lease of {address} for {}", humantime::format_duration(left)),
            None => format!("{group} has no DHCP lease for {family}"),
        }
    }
}
