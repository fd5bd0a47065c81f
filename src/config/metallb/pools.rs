//! `IPAddressPool`, joined with the advertisements that choose it.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Serialize;

use super::Object;
use super::advertisements::{Advertisement, Route};
use super::peers::Peer;
use super::selector::{Selectors, simplified};
use crate::config::translation::{Remarks, is_default};
use crate::config::{ConfigError, parse};

const FIELDS: &str = "addresses autoAssign avoidBuggyIPs serviceAllocation";
const ALLOCATION_FIELDS: &str = "priority namespaces namespaceSelectors serviceSelectors";
const LAST_PRIORITY: u32 = i32::MAX as u32;

#[derive(Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pool {
    name: String,
    addresses: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    auto_assign: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    avoid_buggy_ips: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    namespaces: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    namespace_selector: Selectors,
    #[serde(skip_serializing_if = "is_default")]
    service_selector: Selectors,
    #[serde(skip_serializing_if = "is_default")]
    priority: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    node_selector: Selectors,
    #[serde(skip_serializing_if = "is_default")]
    interfaces: Vec<String>,
    announce: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    bgp: Vec<Route>,
}

pub fn translate(
    object: &Object,
    advertisements: &[Advertisement],
    peers: &[Peer],
    remarks: &mut Remarks,
) -> Result<Pool, ConfigError> {
    object.lose_unknown("spec", FIELDS, remarks);
    let addresses = object.list("addresses", range)?;
    // Left to itself, vipd skips .0 and .255 in a CIDR, which MetalLB gives out.
    let avoids = object.switch("avoidBuggyIPs")?;
    let mut pool = Pool {
        name: object.name().to_owned(),
        auto_assign: object.get("autoAssign", parse::boolean)?.filter(|is_automatic| !is_automatic),
        avoid_buggy_ips: (avoids || addresses.iter().any(|range| range.contains('/'))).then_some(avoids),
        addresses,
        ..Pool::default()
    };
    pool.limit_services(object, remarks)?;

    let own = Vec::from_iter(advertisements.iter().filter(|advertisement| advertisement.applies_to(object)));
    let (routed, on_link): (Vec<&Advertisement>, Vec<_>) = own.iter().partition(|it| it.route.is_some());
    pool.limit_nodes(&own, peers, remarks);
    pool.limit_links(&on_link, remarks);
    let routes = pool.routes(&routed, peers, remarks)?;
    pool.announce = match (on_link.is_empty(), routes.is_empty()) {
        (false, true) => "link",
        (true, false) => "bgp",
        (false, false) => "both",
        (true, true) => {
            let text = format!("Nothing in the input announces {object}, so vipd only gives out its addresses.");
            remarks.note(&object.place(""), text);
            "none"
        }
    };
    if routes != [Route::default()] {
        pool.bgp = routes;
    }
    Ok(pool)
}

/// MetalLB takes a CIDR with host bits, and spaces around a range's dash.
fn range(text: &str) -> Result<String, String> {
    let range = match text.split_once('-') {
        Some((first, last)) => {
            let end = |text: &str| text.trim().parse::<IpAddr>().ok();
            end(first).zip(end(last)).map(|(first, last)| format!("{first}-{last}"))
        }
        None => text.parse::<IpNet>().ok().map(|net| match net.prefix_len() == net.max_prefix_len() {
            true => net.addr().to_string(),
            false => net.trunc().to_string(),
        }),
    };
    let fix = "Write a CIDR or a range. If the file is a template, translate what `kubectl get -o yaml` prints.";
    range.ok_or_else(|| fix.into())
}

impl Pool {
    fn limit_services(&mut self, object: &Object, remarks: &mut Remarks) -> Result<(), ConfigError> {
        object.lose_unknown("spec.serviceAllocation", ALLOCATION_FIELDS, remarks);
        let namespace_selector = object.selectors("serviceAllocation.namespaceSelectors")?;
        if !namespace_selector.iter().any(|selector| selector.0.is_empty()) {
            self.namespaces = object.texts("serviceAllocation.namespaces")?;
            self.namespace_selector = namespace_selector;
        }
        self.service_selector = simplified(object.selectors("serviceAllocation.serviceSelectors")?);
        // MetalLB tries any pool that has a serviceAllocation before the others, even if it limits nothing.
        let is_open =
            self.namespaces.is_empty() && self.namespace_selector.is_empty() && self.service_selector.is_empty();
        let is_ahead = is_open && object.field("serviceAllocation").is_some();
        self.priority = object.number("serviceAllocation.priority")?.or(is_ahead.then_some(LAST_PRIORITY));
        Ok(())
    }

    /// A pool has one selector, so it gets the nodes of all its advertisements.
    fn limit_nodes(&mut self, advertisements: &[&Advertisement], peers: &[Peer], remarks: &mut Remarks) {
        if advertisements.iter().all(|advertisement| !advertisement.nodes.is_empty()) {
            self.node_selector = advertisements.iter().flat_map(|it| it.nodes.iter().cloned()).collect();
        }
        for advertisement in advertisements {
            let Advertisement { object, nodes, interfaces, route, .. } = advertisement;
            let alike =
                Vec::from_iter(advertisements.iter().filter(|it| it.interfaces == *interfaces && it.route == *route));
            let alike_nodes = Selectors::from_iter(alike.iter().flat_map(|it| it.nodes.iter().cloned()));
            let is_covered = alike_nodes == self.node_selector || alike.iter().any(|it| it.nodes.is_empty());
            // A rack's routers have sessions with that rack's nodes only.
            let is_kept_by_peers = route.as_ref().is_some_and(|route| {
                let mut own = peers.iter().filter(|peer| route.peers.is_empty() || route.peers.contains(&peer.name));
                own.all(|peer| !peer.node_selector.is_empty() && peer.node_selector.is_subset(nodes))
            });
            if !is_covered && !is_kept_by_peers {
                let why = format!("The nodes of all advertisements of the pool {} announce it alike.", self.name);
                object.lose("nodeSelectors", &why, remarks);
            }
        }
    }

    fn limit_links(&mut self, advertisements: &[&Advertisement], remarks: &mut Remarks) {
        let is_limited = advertisements.iter().all(|advertisement| !advertisement.interfaces.is_empty());
        for name in advertisements.iter().filter(|_| is_limited).flat_map(|it| &it.interfaces) {
            if !self.interfaces.contains(name) {
                self.interfaces.push(name.clone());
            }
        }
        if self.interfaces.len() > 1 {
            let why =
                "MetalLB answers on all of these links, and vipd on the first that a node has. Check their order.";
            advertisements.iter().for_each(|advertisement| advertisement.object.lose("interfaces", why, remarks));
        }
    }

    /// An aggregate's attributes go to the host routes only if the pool has no advertisement of host routes.
    fn routes(
        &self,
        routed: &[&Advertisement],
        peers: &[Peer],
        remarks: &mut Remarks,
    ) -> Result<Vec<Route>, ConfigError> {
        let has = |separator: char| self.addresses.iter().any(|range| range.contains(separator));
        let (mut of_hosts, mut of_aggregates) = (Vec::new(), Vec::new());
        for advertisement in routed {
            let aggregates = advertisement.aggregates(has('.'), has(':'), remarks)?;
            let routes = if aggregates { &mut of_aggregates } else { &mut of_hosts };
            routes.extend(&advertisement.route);
        }
        Ok(Route::merge(if of_hosts.is_empty() { &of_aggregates } else { &of_hosts }, peers))
    }
}
