//! What a Service asks of the gateway, and which of the addresses in its status are the gateway's.

use std::net::IpAddr;
use std::time::Duration;

use crate::config::{parse, quoted};
use crate::kubernetes::Metadata;
use crate::services::service::annotation;

const SWITCH: &str = "vipd/upnp";
const KUBE_VIP_SWITCH: &str = "kube-vip.io/forwardUPNP";
const LEASES: [&str; 2] = ["vipd/upnp-lease", "kube-vip.io/upnp-lease-duration"];
/// A port that no node could close stays open for this long.
const DEFAULT_LEASE_SECONDS: u32 = 600;
const MIN_LEASE_SECONDS: u64 = 10;
/// Version 2 of the standard allows no more.
const MAX_LEASE_SECONDS: u64 = 7 * 86_400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpnpRequest {
    /// False if the switch has a bad value.
    pub is_on: bool,
    /// 0 is as long as the gateway allows.
    pub lease_seconds: u32,
    /// What is wrong with the annotations.
    pub problem: Option<String>,
    /// The gateway's addresses in the Service's status.
    pub shown: Vec<IpAddr>,
}

impl UpnpRequest {
    /// Returns `None` if the Service does not ask.
    pub fn read(metadata: &Metadata) -> Option<Self> {
        let switch = match annotation(metadata, SWITCH) {
            Some(text) => parse::boolean(text).map_err(|fix| format!("{SWITCH} cannot be {}. {fix}", quoted(text))),
            // A value that kube-vip takes for false must not open a port when vipd replaces it.
            None => match metadata.annotations.get(KUBE_VIP_SWITCH)?.as_str() {
                "true" => Ok(true),
                text if text.is_empty() || parse::boolean(text.trim()) == Ok(false) => Ok(false),
                text => Err(format!("{KUBE_VIP_SWITCH} cannot be {}. Write exactly true or false.", quoted(text))),
            },
        };
        let lease = LEASES.iter().find_map(|name| Some(lease_seconds(name, annotation(metadata, name)?)));
        let lease = lease.unwrap_or(Ok(DEFAULT_LEASE_SECONDS));
        (switch != Ok(false)).then(|| Self {
            is_on: switch.is_ok(),
            lease_seconds: lease.clone().unwrap_or(DEFAULT_LEASE_SECONDS),
            problem: switch.err().or(lease.err()),
            shown: Vec::new(),
        })
    }
}

fn lease_seconds(name: &str, text: &str) -> Result<u32, String> {
    match parse::duration(Duration::ZERO..=Duration::MAX)(text) {
        Ok(Duration::ZERO) => Ok(0),
        Ok(lease) => Ok(lease.as_secs().clamp(MIN_LEASE_SECONDS, MAX_LEASE_SECONDS) as u32),
        Err(fix) => Err(format!("{name} cannot be {}, so the lease is {DEFAULT_LEASE_SECONDS} s. {fix}", quoted(text))),
    }
}

/// Those of a status's addresses that are a gateway's, which no node may hold. vipd and kube-vip list them beside the
/// Service's own. Each address comes with whether it may be one: the Service asks for UPnP, or the entry has vipd's mark.
pub fn gateway_addresses(listed: &[(IpAddr, bool)], requested: &[IpAddr], has_ipv4: bool) -> Vec<IpAddr> {
    let ipv4 = || listed.iter().copied().filter(|(address, _)| address.is_ipv4());
    let own = ipv4().find(|(address, _)| requested.contains(address)).or(ipv4().next().filter(|_| has_ipv4));
    let is_own = |address: &IpAddr| requested.contains(address) || own.is_some_and(|(own, _)| own == *address);
    ipv4().filter(|(address, may_be)| *may_be && !is_own(address)).map(|(address, _)| address).collect()
}
