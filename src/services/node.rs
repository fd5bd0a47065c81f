//! The fields of a Node that decide whether it should get the Services' traffic.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::config::{Labels, Services};
use crate::kubernetes::{NodeBody, Object};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Kubernetes reads the label with Go's `ParseBool`, and any other value excludes the Node.
const NOT_EXCLUDED: [&str; 6] = ["false", "False", "FALSE", "f", "F", "0"];
const SCALED_DOWN: &str = "ToBeDeletedByClusterAutoscaler";
const MAX_ADDRESSES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    /// They are kept only for egress.
    pub pod_networks: Vec<IpNet>,
    /// It has the condition `Ready`, and that is not true.
    pub is_not_ready: bool,
    pub unfitness: Option<Unfitness>,
}

/// How far a node takes part in announcing addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    #[default]
    Fit,
    /// It announces only what no fit node may.
    LastResort,
    Excluded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfitness {
    Deleted,
    Labelled,
    NetworkUnavailable,
    BeingDeleted,
    ScaledDown,
    Cordoned,
}

impl Node {
    pub fn read(Object { metadata, body }: &Object<NodeBody>, settings: &Services) -> Self {
        let is_labelled = metadata.labels.get(EXCLUDED).is_some_and(|value| !NOT_EXCLUDED.contains(&value.as_str()));
        let tests = [
            (Unfitness::Labelled, is_labelled && !settings.on_excluded_nodes),
            (Unfitness::NetworkUnavailable, body.condition("NetworkUnavailable") == Some("True")),
            (Unfitness::BeingDeleted, metadata.deletion_timestamp.is_some()),
            (Unfitness::ScaledDown, body.has_taint(SCALED_DOWN)),
            (Unfitness::Cordoned, body.is_cordoned() && settings.follow_cordon),
        ];
        Self {
            labels: metadata.labels.clone().into_iter().collect(),
            addresses: body.addresses().map(|(_, address)| address).take(MAX_ADDRESSES).collect(),
            pod_networks: body.pod_networks().filter(|_| settings.egress.is_some()).collect(),
            is_not_ready: body.condition("Ready").is_some_and(|status| status != "True"),
            unfitness: tests.into_iter().find_map(|(unfitness, applies)| applies.then_some(unfitness)),
        }
    }

    pub fn is_fit_and_ready(&self) -> bool {
        self.unfitness.is_none() && !self.is_not_ready
    }
}

impl Unfitness {
    /// A node may still work in the other states, and all nodes can be in one at once. Calico, for one, sets
    /// `NetworkUnavailable` whenever its pod stops. So those never cost an address its last node.
    pub fn fitness(self) -> Fitness {
        if matches!(self, Self::Deleted | Self::Labelled) { Fitness::Excluded } else { Fitness::LastResort }
    }
}

/// Completes a sentence that begins with the Node.
impl Display for Unfitness {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deleted => write!(out, "was deleted"),
            Self::Labelled => write!(out, "has the label {EXCLUDED}"),
            Self::NetworkUnavailable => write!(out, "has the condition NetworkUnavailable"),
            Self::BeingDeleted => write!(out, "is being deleted"),
            Self::ScaledDown => write!(out, "has the taint {SCALED_DOWN}"),
            Self::Cordoned => write!(out, "is cordoned"),
        }
    }
}
