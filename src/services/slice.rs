//! An EndpointSlice, or the older Endpoints, reduced to the nodes that can serve.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::service::family;
use crate::base::Family;
use crate::election::assign::NodeName;
use crate::kubernetes::{Key, Object};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Key,
    /// Sorted, without duplicates.
    pub endpoints: Vec<Endpoint>,
    /// The nodes of the endpoints that are not ready, likewise.
    pub unready_nodes: Box<[NodeName]>,
}

/// An endpoint that is serving.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub node: Option<NodeName>,
    /// `None` stands for both, as the older Endpoints list a pod under the Service's first family only.
    pub family: Option<Family>,
    pub terminating: bool,
}

/// The fields of both kinds.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Body {
    address_type: String,
    endpoints: Option<Vec<Listed>>,
    subsets: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Subset {
    addresses: Vec<Listed>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    node_name: Option<String>,
    hostname: Option<String>,
    conditions: Conditions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

impl Slice {
    /// `None` for one that has no Service, or lists no endpoint.
    pub fn read(Object { metadata, body }: Object<Body>) -> Option<Self> {
        let (name, family, listed): (_, _, Vec<Listed>) = match body.subsets {
            Some(subsets) => (&metadata.name, None, subsets.into_iter().flat_map(|it| it.addresses).collect()),
            None => (
                metadata.labels.get("kubernetes.io/service-name")?,
                Some(family(&body.address_type)),
                body.endpoints.filter(|listed| !listed.is_empty())?,
            ),
        };
        let unready = listed.iter().filter(|it| it.conditions.ready == Some(false));
        let unready_nodes = BTreeSet::from_iter(unready.filter_map(|it| it.node_name.as_deref()));
        let unready_nodes = unready_nodes.into_iter().map(NodeName::from).collect();
        let serving = listed.into_iter().filter_map(|Listed { node_name, hostname, conditions }| {
            // As kube-proxy reads them: one that is not ready is used only while it terminates and still serves.
            let ready = conditions.ready.unwrap_or(true);
            let is_draining = conditions.serving.unwrap_or(true) && conditions.terminating == Some(true);
            // kube-vip takes the host name for the node's, in endpoints that were written by hand.
            let node = node_name.or(hostname).map(NodeName::from);
            (ready || is_draining).then_some(Endpoint { node, family, terminating: !ready })
        });
        let mut endpoints: Vec<Endpoint> = serving.collect();
        endpoints.sort();
        endpoints.dedup();
        endpoints.shrink_to_fit();
        Some(Self { service: format!("{}/{name}", metadata.namespace).into(), endpoints, unready_nodes })
    }
}
