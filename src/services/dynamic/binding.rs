//! The record of a Service's DHCP lease, from which any node can go on with it.
//!
//! It is a condition in the Service's status, because whoever may edit a Service can write its annotations but not that.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::base::{Family, Mac};
use crate::config::{self, parse};
use crate::dhcp::{Identity, Lease};

/// Who a DHCP server takes a Service to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requester {
    pub mac: Mac,
    pub host_name: Option<String>,
}

impl Requester {
    /// As in kube-vip, a host name is also the client identifier.
    pub fn identity(&self, family: Family) -> Identity {
        match &self.host_name {
            Some(name) => Identity::of_kube_vip(family, name, Some(self.mac)),
            None => Identity::with_mac(family, self.mac, None),
        }
    }

    /// What could make a server take the two for one client.
    pub fn common_part(&self, other: &Self) -> Option<String> {
        if self.mac == other.mac {
            return Some(format!("the MAC {}", self.mac));
        }
        let name = self.host_name.as_ref().filter(|_| other.host_name.as_ref().is_some_and(|it| self.is_named(it)))?;
        Some(format!("the host name {name}"))
    }

    /// Servers put their own domain in place of the client's, so only the first labels count.
    pub fn is_named(&self, name: &str) -> bool {
        let first_labels = self.host_name.as_ref().and_then(|own| own.split('.').next()).zip(name.split('.').next());
        first_labels.is_some_and(|(own, other)| own.eq_ignore_ascii_case(other))
    }
}

/// A Service's latest lease in one family. It stays after the lease has ended, so that the Service keeps its identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub requester: Requester,
    pub lease: Lease,
    pub has_ended: bool,
}

/// The condition's message.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    mac: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host_name: Option<String>,
    lease: Lease,
}

const ENDED: &str = "Ended";

impl Binding {
    pub fn condition_type(family: Family) -> &'static str {
        if family == Family::V4 { "vipd/DHCPv4Lease" } else { "vipd/DHCPv6Lease" }
    }

    /// Reads a condition of the Service, unless it is another or has been damaged.
    pub fn read(family: Family, reason: &str, message: &str) -> Option<Self> {
        let Message { mac, host_name, lease } = serde_json::from_str(message).ok()?;
        let host_name = host_name.map(|name| config::dhcp::host_name(&name)).transpose().ok()?;
        let requester = Requester { mac: parse::mac(&mac).ok()?, host_name };
        (Family::of(lease.address) == family).then_some(Self { requester, lease, has_ended: reason == ENDED })
    }

    /// The condition, without its time.
    pub fn condition(&self) -> Value {
        let Requester { mac, host_name } = self.requester.clone();
        let message = Message { mac: mac.to_string(), host_name, lease: self.lease.clone() };
        json!({
            "type": Self::condition_type(self.family()),
            "status": if self.has_ended { "False" } else { "True" },
            "reason": if self.has_ended { ENDED } else { "Leased" },
            "message": json!(message).to_string(),
        })
    }

    pub fn family(&self) -> Family {
        Family::of(self.lease.address)
    }

    /// Its address, while the lease is in force. Here and below, `now` is in seconds since 1970.
    pub fn address_at(&self, now: u64) -> Option<IpAddr> {
        (!self.has_ended && now < self.lease.expires).then_some(self.lease.address)
    }

    /// When the server last granted it.
    pub fn granted(&self) -> u64 {
        self.lease.expires.saturating_sub(self.lease.seconds.into())
    }

    /// Whether three quarters of the lease have passed. The leader renews it after half.
    pub fn is_overdue(&self, now: u64) -> bool {
        !self.has_ended && now >= self.lease.expires.saturating_sub(u64::from(self.lease.seconds / 4))
    }
}
