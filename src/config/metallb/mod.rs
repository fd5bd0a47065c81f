//! Turns MetalLB's objects into vipd's ConfigMap. Start at [`translate`].

mod advertisements;
mod object;
mod peers;
mod pools;
mod selector;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use self::advertisements::Advertisement;
pub use self::object::Object;
use super::translation::{Remarks, Translation, is_default, refused, to_yaml};
use super::{ConfigError, ObjectName, Pools};

/// The key of the ConfigMap that holds a [`Document`].
const KEY: &str = "vipd.yaml";

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    pools: Vec<pools::Pool>,
    #[serde(skip_serializing_if = "is_default")]
    bgp_peers: Vec<peers::Peer>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConfigMap<'a> {
    api_version: &'a str,
    kind: &'a str,
    metadata: BTreeMap<&'a str, &'a str>,
    data: &'a BTreeMap<String, String>,
}

/// Objects that are not MetalLB's are passed over, so a whole repository's manifests may be given.
pub fn translate(objects: &[Object], config_map: &ObjectName) -> Result<Translation, ConfigError> {
    let mut remarks = Remarks::default();
    let objects = Vec::from_iter(objects.iter().filter(|object| object.is_metallbs()));
    let mut seen = HashSet::new();
    for object in &objects {
        if !seen.insert((object.kind(), object.name())) {
            return Err(object.place("").error(format!("{object} is there twice")).note("Give one cluster's objects."));
        }
        if let Some(why) = why_untranslated(object.kind()) {
            remarks.lose(&object.place(""), &object.to_string(), why);
        }
    }
    let of_kind = |kind: &str| Vec::from_iter(objects.iter().copied().filter(|object| object.kind() == kind));

    let bgp_peers = peers::translate(&of_kind("BGPPeer"), &of_kind("BFDProfile"), config_map, &mut remarks)?;
    let aliases = advertisements::community_aliases(&of_kind("Community"));
    let advertisements = [of_kind("L2Advertisement"), of_kind("BGPAdvertisement")].concat();
    let advertisements: Vec<_> = advertisements
        .into_iter()
        .map(|object| Advertisement::read(object, &aliases, &bgp_peers, &mut remarks))
        .collect::<Result<_, _>>()?;
    let pools: Vec<_> = of_kind("IPAddressPool")
        .into_iter()
        .map(|object| pools::translate(object, &advertisements, &bgp_peers, &mut remarks))
        .collect::<Result<_, _>>()?;
    if pools.is_empty() {
        let error = ConfigError::new("there is no IPAddressPool among MetalLB's objects")
            .note("Give the pools, advertisements and peers together, as `vipd translate --help` shows.");
        return Err(remarks.losses.iter().fold(error, |error, loss| error.note(&loss.text)));
    }

    let data = BTreeMap::from([(KEY.to_owned(), to_yaml(&Document { pools, bgp_peers })?)]);
    Pools::from_config_map(&data).map_err(|error| refused(&error))?;
    let metadata = BTreeMap::from([("name", config_map.name.as_str()), ("namespace", config_map.namespace.as_str())]);
    let yaml = to_yaml(&ConfigMap { api_version: "v1", kind: "ConfigMap", metadata, data: &data })?;
    Ok(Translation { yaml, remarks })
}

/// `None` for a kind that is translated.
fn why_untranslated(kind: &str) -> Option<&'static str> {
    match kind {
        "AddressPool" => Some("Write it as an IPAddressPool and an advertisement first."),
        "ConfigMap" => Some("It has the form of MetalLB before v0.13. Convert it with MetalLB's configmaptocrs first."),
        "FRRConfiguration" => Some("vipd does not run FRR, and learns no routes."),
        "MetalLB" => Some("It says where MetalLB's pods run. Give vipd's DaemonSet the same nodes."),
        "IPAddressPool" | "L2Advertisement" | "BGPAdvertisement" | "BGPPeer" | "BFDProfile" | "Community" => None,
        _ => Some("vipd does not know this kind. Check its spelling."),
    }
}
