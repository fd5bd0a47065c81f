//! The keys of kube-vip-cloud-provider's ConfigMap, with the meaning that it gives them.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::pool::{Form, Pool};
use super::pools::{DOCUMENT, Pools};
use super::range::Range;
use crate::base::Family;
use crate::config::error::quoted;
use crate::config::{ConfigError, parse};

/// Stands for every namespace that has no key of its own.
const GLOBAL: &str = "global";
const SEARCH_ORDER: &str = "search-order";
const SKIP_ENDS: &str = "skip-end-ips-in-cidr";
/// As a pool, it asks for addresses from DHCP.
const DHCP: &str = "0.0.0.0/32";

/// The settings that belong to a namespace, and not to a pool. Each map is by namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CloudProvider {
    allow_share: BTreeMap<String, bool>,
    interfaces: BTreeMap<String, String>,
    /// It has pools. Like kube-vip-cloud-provider, vipd then lets a Service ask for an address outside them.
    pub is_in_use: bool,
}

impl CloudProvider {
    /// Whether this namespace's Services are put on an IPv4 address that is in use already, if their ports differ.
    pub fn allows_sharing(&self, namespace: &str) -> bool {
        self.allow_share.get(namespace).or(self.allow_share.get(GLOBAL)) == Some(&true)
    }

    /// The link for the addresses that this namespace's Services are given unasked.
    pub fn interface(&self, namespace: &str) -> Option<&str> {
        self.interfaces.get(namespace).or(self.interfaces.get(GLOBAL)).map(String::as_str).filter(|it| !it.is_empty())
    }
}

pub fn read(data: &BTreeMap<String, String>) -> Result<Pools, ConfigError> {
    let mut pools = Pools::default();
    let has = |key: &str, word| data.get(key).is_some_and(|text| clean(text).eq_ignore_ascii_case(word));
    let (descends, skips_ends) = (has(SEARCH_ORDER, "desc"), has(SKIP_ENDS, "true"));
    for (key, text) in data.iter().filter(|(key, _)| ![DOCUMENT, SEARCH_ORDER, SKIP_ENDS].contains(&key.as_str())) {
        let text = clean(text);
        let error = |why: String| ConfigError::new(format!("{key} cannot be {}", quoted(text))).note(why);
        let namespace = |prefix: &str| parse::namespace(key.strip_prefix(prefix)?).ok();
        if let Some(namespace) = namespace("allow-share-") {
            let is_true = ["true", "t", "1"].iter().any(|word| text.eq_ignore_ascii_case(word));
            pools.cloud_provider.allow_share.insert(namespace, is_true);
        } else if let Some(namespace) = namespace("interface-") {
            pools.cloud_provider.interfaces.insert(namespace, parse::word(127)(text).map_err(error)?);
        } else if let Some(namespace) = namespace("cidr-").or_else(|| namespace("range-")) {
            // It looks for both CIDR keys first, so even the global one hides a namespace's range.
            let cidr_keys = [format!("cidr-{namespace}"), format!("cidr-{GLOBAL}")];
            let hidden_by = cidr_keys.iter().find(|cidr| key.starts_with("range-") && data.contains_key(*cidr));
            pools
                .warnings
                .extend(hidden_by.map(|cidr| format!("{key} is used only on request, as {cidr} comes first")));
            pools.cloud_provider.is_in_use = true;
            pools.list.push(Pool {
                name: key.clone(),
                form: Form::CloudProvider,
                ranges: if text == DHCP { Vec::new() } else { ranges(text, skips_ends).map_err(error)? },
                dhcp: Vec::from_iter((text == DHCP).then_some(Family::V4)),
                is_manual: hidden_by.is_some(),
                is_exclusive: namespace != GLOBAL && hidden_by.is_none(),
                namespaces: Vec::from_iter((namespace != GLOBAL).then_some(namespace)),
                descends,
                ..Pool::default()
            });
        } else {
            pools.warnings.push(format!("the key {key} is ignored. vipd's own settings go under {DOCUMENT}"));
        }
    }
    Ok(pools)
}

/// A value that was read from a file may have a byte order mark and a line's end.
fn clean(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

/// Either kind of key takes either form. A CIDR may name any of its addresses, and the items may overlap.
fn ranges(text: &str, skips_ends: bool) -> Result<Vec<Range>, String> {
    let (mut subnets, mut ranges) = (Vec::new(), Vec::new());
    for item in text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()) {
        match item.parse::<IpNet>() {
            Ok(subnet) => subnets.push(subnet.trunc()),
            Err(_) => ranges.push(Range::parse(item)?),
        }
    }
    // Merging the subnets needs room above the last, which no valid one lacks.
    subnets.iter().try_for_each(|subnet| Range::of_subnet(*subnet).map(drop))?;
    for subnet in IpNet::aggregate(&subnets) {
        let mut hosts = subnet.hosts();
        ranges.push(match (hosts.next(), hosts.next_back()) {
            (Some(first), Some(last)) if skips_ends && first.is_ipv4() => Range::between(first, last)?,
            _ => Range::of_subnet(subnet)?,
        });
    }
    ranges.iter_mut().for_each(|range| range.avoids_ends |= range.family() == Family::V4);
    ranges.sort();
    ranges.dedup_by(|upper, lower| {
        let overlaps = lower.contains(upper.first);
        lower.last = if overlaps { lower.last.max(upper.last) } else { lower.last };
        overlaps
    });
    Ok(ranges)
}
