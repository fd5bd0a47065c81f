//! `L2Advertisement`, `BGPAdvertisement` and `Community`.
//!
//! MetalLB has advertisements that choose pools, and vipd has pools that say how they are announced. So the
//! advertisements of each pool are merged.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Object;
use super::peers::Peer;
use super::selector::{Selectors, simplified};
use crate::config::translation::{Remarks, is_default};
use crate::config::yaml::{Node, Value};
use crate::config::{self, ConfigError, parse};

const LINK_FIELDS: &str =
    "ipAddressPools ipAddressPoolSelectors nodeSelectors serviceSelectors interfaces preferredNodeSelectors";
const BGP_FIELDS: &str = "ipAddressPools ipAddressPoolSelectors nodeSelectors serviceSelectors peers communities \
                          localPref aggregationLength aggregationLengthV6";

pub struct Advertisement<'a> {
    pub object: &'a Object<'a>,
    pools: Vec<String>,
    pool_selectors: Vec<config::Selector>,
    pub nodes: Selectors,
    /// With none, any link will do.
    pub interfaces: Vec<String>,
    /// `None` for an `L2Advertisement`.
    pub route: Option<Route>,
}

/// An entry of a pool's `bgp`. A router gets the first entry that names it, or that names no peers.
#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Route {
    #[serde(skip_serializing_if = "is_default")]
    pub peers: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    communities: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    local_preference: Option<u32>,
}

pub fn community_aliases<'a>(objects: &[&Object<'a>]) -> BTreeMap<&'a str, &'a str> {
    let aliases = objects.iter().flat_map(|object| object.node.list("spec.communities"));
    aliases.filter_map(|alias| Some((alias.text("name")?, alias.text("value")?))).collect()
}

impl<'a> Advertisement<'a> {
    pub fn read(
        object: &'a Object<'a>,
        aliases: &BTreeMap<&str, &str>,
        peers: &[Peer],
        remarks: &mut Remarks,
    ) -> Result<Self, ConfigError> {
        let is_bgp = object.kind() == "BGPAdvertisement";
        object.lose_unknown("spec", if is_bgp { BGP_FIELDS } else { LINK_FIELDS }, remarks);
        object.lose("serviceSelectors", "vipd announces every Service of a pool. Split the pool.", remarks);
        object.lose("preferredNodeSelectors", "vipd spreads the addresses evenly over the pool's nodes.", remarks);
        let pool_selectors = object.selectors("ipAddressPoolSelectors")?;
        let selects_all = pool_selectors.iter().any(|selector| selector.0.is_empty());
        let pool_selectors = simplified(pool_selectors).into_iter().map(|selector| {
            let place = object.place("ipAddressPoolSelectors");
            config::Selector::parse(&selector.0).map_err(|why| place.error("a selector is wrong").note(why))
        });
        Ok(Self {
            object,
            pools: if selects_all { Vec::new() } else { object.texts("ipAddressPools")? },
            pool_selectors: pool_selectors.collect::<Result<_, _>>()?,
            nodes: simplified(object.selectors("nodeSelectors")?),
            interfaces: object.list("interfaces", parse::link)?,
            route: is_bgp.then(|| Route::read(object, aliases, peers, remarks)).transpose()?,
        })
    }

    pub fn applies_to(&self, pool: &Object) -> bool {
        let labels = match pool.node.at("metadata.labels") {
            Some(Node { value: Value::Map(pairs), .. }) => pairs.as_slice(),
            _ => &[],
        };
        let labels = labels.iter().map(|(key, value)| (key.clone(), value.as_text().unwrap_or_default().to_owned()));
        let labels = labels.collect();
        (self.pools.is_empty() && self.pool_selectors.is_empty())
            || self.pools.iter().any(|name| name == pool.name())
            || self.pool_selectors.iter().any(|selector| selector.matches(&labels))
    }

    /// Whether its routes cover more than one address, in a family that the pool has.
    pub fn aggregates(&self, has_ipv4: bool, has_ipv6: bool, remarks: &mut Remarks) -> Result<bool, ConfigError> {
        let mut aggregates = false;
        for (field, host_length, applies) in
            [("aggregationLength", 32, has_ipv4), ("aggregationLengthV6", 128, has_ipv6)]
        {
            if applies && self.object.number(field)?.is_some_and(|length| length != host_length) {
                self.object.lose(field, "vipd sends a route for each address. Let the router aggregate them.", remarks);
                aggregates = true;
            }
        }
        Ok(aggregates)
    }
}

impl Route {
    fn read(
        object: &Object,
        aliases: &BTreeMap<&str, &str>,
        known: &[Peer],
        remarks: &mut Remarks,
    ) -> Result<Self, ConfigError> {
        let communities = object.list("communities", |text| {
            let value = aliases.get(text).copied().unwrap_or(text);
            match value.contains(':') {
                true => Ok(value.trim_start_matches("large:").to_owned()),
                false => Err("No Community object in the input defines that name. Add it.".into()),
            }
        })?;
        let peers = BTreeSet::from_iter(object.texts("peers")?);
        for name in peers.iter().filter(|name| !known.iter().any(|peer| peer.name == **name)) {
            remarks
                .note(&object.place("peers"), format!("{object} names the BGPPeer {name}, which is not in the input."));
        }
        if known.is_empty() && peers.is_empty() {
            remarks.note(&object.place(""), format!("{object} reaches no router, as the input has no BGPPeer."));
        }
        Ok(Self {
            peers,
            communities: communities.into_iter().collect(),
            local_preference: object.number("localPref")?,
        })
    }

    /// Entries that give each router the attributes of all the routes that MetalLB would send it.
    pub fn merge(routes: &[&Self], peers: &[Peer]) -> Vec<Self> {
        let sent_to = |peer: Option<&String>| {
            let reaches = |route: &&&Self| route.peers.is_empty() || peer.is_some_and(|it| route.peers.contains(it));
            routes.iter().filter(reaches).fold(None, |merged: Option<Self>, route| {
                let mut merged = merged.unwrap_or_default();
                merged.communities.extend(route.communities.iter().cloned());
                merged.local_preference = merged.local_preference.max(route.local_preference);
                Some(merged)
            })
        };
        let for_the_rest = sent_to(None);
        let mut entries: Vec<Self> = Vec::new();
        for Peer { name, .. } in peers {
            let Some(route) = sent_to(Some(name)).filter(|route| Some(route) != for_the_rest.as_ref()) else {
                continue;
            };
            let is_alike = |entry: &&mut Self| {
                entry.communities == route.communities && entry.local_preference == route.local_preference
            };
            match entries.iter_mut().find(is_alike) {
                Some(entry) => entry.peers.extend([name.clone()]),
                None => entries.push(Self { peers: [name.clone()].into(), ..route }),
            }
        }
        entries.extend(for_the_rest);
        entries
    }
}
