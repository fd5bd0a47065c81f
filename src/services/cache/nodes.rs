//! The cluster's Nodes: whether this one is fit to announce, and where it differs from the machine that vipd runs on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::Cache;
use crate::election::assign::{Eligible, NodeName};
use crate::services::node::{Fitness, Node, Unfitness};
use crate::services::published::{Medium, Published};

pub struct Nodes {
    pub own_name: NodeName,
    /// It has a watch of its own, as a kubelet's credential may read no other.
    own: Option<Node>,
    was_deleted: bool,
    all: BTreeMap<NodeName, Node>,
    /// How many of them are fit and ready.
    fit: usize,
    /// Every address on this machine's links.
    local_addresses: Arc<BTreeSet<IpAddr>>,
    /// What the driver was last told.
    reported: Option<Fitness>,
}

/// Something in which vipd's settings, this node and the cluster do not agree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// A stable name in snake case, which `docs/reference/troubleshooting.md` lists.
    pub kind: &'static str,
    pub message: String,
}

impl Nodes {
    pub fn new(own_name: NodeName) -> Self {
        let (all, local_addresses) = Default::default();
        Self { own_name, own: None, was_deleted: false, all, fit: 0, local_addresses, reported: None }
    }

    pub fn own(&self) -> Option<&Node> {
        self.own.as_ref()
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.all.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&NodeName, &Node)> {
        self.all.iter()
    }

    /// Whether the cluster's Nodes are known, and none has this name.
    pub(super) fn lacks(&self, name: &str) -> bool {
        !self.all.is_empty() && !self.all.contains_key(name)
    }

    /// A machine that never had a Node is fit, as it may be a router in front of the cluster.
    pub fn own_unfitness(&self) -> Option<Unfitness> {
        if self.was_deleted { Some(Unfitness::Deleted) } else { self.own()?.unfitness }
    }

    fn own_fitness(&self) -> Fitness {
        self.own_unfitness().map_or(Fitness::Fit, Unfitness::fitness)
    }

    /// This node's fitness, if the driver has yet to learn it.
    pub(super) fn take_fitness(&mut self) -> Option<Fitness> {
        let fitness = self.own_fitness();
        (self.reported.replace(fitness) != Some(fitness)).then_some(fitness)
    }

    /// A machine without a Node counts as fit.
    pub fn fitness_of(&self, name: &str) -> Fitness {
        match *self.own_name == *name {
            true => self.own_fitness(),
            false => self.get(name).and_then(|node| node.unfitness).map_or(Fitness::Fit, Unfitness::fitness),
        }
    }

    pub(super) fn is_fit(&self, name: &str) -> bool {
        self.fitness_of(name) == Fitness::Fit
    }

    /// Whether this node is a last resort that must route the address.
    ///
    /// A fit Node need not run vipd or reach a router. So the route stays until the Service names a fit node that has
    /// one. Only while a Service shows nothing yet is a fit Node enough.
    pub(super) fn must_route(&self, address: IpAddr, eligible: &Eligible, published: &Published) -> bool {
        if self.own_fitness() != Fitness::LastResort {
            return false;
        }
        let announcements = published.announcements();
        let route = announcements.iter().find(|it| it.address == address && it.medium == Medium::Route);
        let is_ready = |name: &NodeName| self.get(name).is_some_and(Node::is_fit_and_ready);
        match (route, eligible) {
            (Some(route), _) => !self.is_fit(&route.node),
            (None, _) if published.verdict.is_some() => true,
            (None, Eligible::AnyNode) => self.fit == 0,
            (None, Eligible::Only(names)) => !names.iter().any(is_ready),
        }
    }

    fn is_this_machine(&self, node: &Node) -> bool {
        node.addresses.iter().any(|address| self.local_addresses.contains(address))
    }

    pub fn mismatch(&self) -> Option<Mismatch> {
        let name = &self.own_name;
        let with_advice = |fact: String| match self.iter().find(|(it, node)| *it != name && self.is_this_machine(node))
        {
            Some((other, _)) => format!("{fact}. The Node {other} has this machine's address: set --node-name {other}"),
            None => fact,
        };
        let (kind, message) = match self.own() {
            None if self.was_deleted => ("no_node", with_advice(format!("the Node {name} was deleted"))),
            // No kubelet has registered yet, the role allows no Node to be read, or the other watch is ahead.
            None if self.all.is_empty() || self.all.contains_key(name) => return None,
            None => ("no_node", with_advice(format!("the cluster has no Node named {name}"))),
            Some(node) => match node.addresses.first() {
                Some(first) if !self.local_addresses.is_empty() && !self.is_this_machine(node) => {
                    let fact = format!("the Node {name} is at {first}, and this machine has none of its addresses");
                    ("wrong_node", with_advice(fact))
                }
                _ if node.unfitness == Some(Unfitness::NetworkUnavailable) => {
                    ("node_not_ready", format!("the Node {name} {}", Unfitness::NetworkUnavailable))
                }
                _ if node.is_not_ready => {
                    ("node_not_ready", format!("the Node {name} is not ready, which does not stop it from announcing"))
                }
                _ => return None,
            },
        };
        Some(Mismatch { kind, message })
    }
}

impl Cache {
    pub fn set_node(&mut self, name: &str, node: Option<Node>) {
        if self.nodes.get(name) == node.as_ref() {
            return;
        }
        self.note_nodes_changed();
        let old = self.nodes.all.remove(name);
        let [was_fit, is_fit] = [&old, &node].map(|node| node.as_ref().is_some_and(Node::is_fit_and_ready));
        let [was_up, is_up] = [&old, &node].map(|node| node.as_ref().is_some_and(|node| !node.is_not_ready));
        self.nodes.all.extend(node.map(|node| (name.into(), node)));
        self.nodes.fit = self.nodes.fit + usize::from(is_fit) - usize::from(was_fit);
        let has_become_unfit = !self.nodes.is_fit(name) && old.is_none_or(|old| old.unfitness.is_none());
        if has_become_unfit {
            self.explain_again(name);
        }
        if was_fit != is_fit && self.nodes.own_fitness() == Fitness::LastResort {
            self.dirty_addresses.extend(self.users.keys());
        } else if has_become_unfit {
            // This node may have to say that it routes what that one is named for.
            self.review_every_publication();
        }
        self.select_node(name);
        if was_up && !is_up {
            self.doubt_node(name);
        }
    }

    pub fn set_own_node(&mut self, node: Option<Node>) {
        self.needs.review();
        let before = self.nodes.own_fitness();
        (self.nodes.was_deleted, self.nodes.own) = (node.is_none(), node);
        self.select_node(&self.nodes.own_name.clone());
        if self.nodes.own_fitness() != before {
            self.dirty_addresses.extend(self.users.keys());
        }
    }

    pub fn set_local_addresses(&mut self, addresses: Arc<BTreeSet<IpAddr>>) {
        self.nodes.local_addresses = addresses;
    }
}
