//! Which Nodes are fit, and what is said when this machine is not its Node.

use std::sync::Arc;

use super::*;
use crate::services::node::Node;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

impl Cluster {
    /// Writes a Node, or deletes it if `object` is null. This node is `n1`.
    pub(super) fn node(&mut self, name: &str, object: Value) {
        let read = |object| Node::read(&serde_json::from_value(object).unwrap(), &self.cache.settings);
        let node = (!object.is_null()).then(|| read(object));
        if name == "n1" {
            self.cache.set_own_node(node.clone());
        }
        self.cache.set_node(name, node);
        self.settle();
    }
}

pub(super) fn with_condition(kind: &str, status: &str) -> Value {
    json!({ "status": { "conditions": [{ "type": kind, "status": status }] } })
}

fn labelled(value: &str) -> Value {
    json!({ "metadata": { "labels": { EXCLUDED: value } } })
}

fn at(address: &str) -> Value {
    json!({ "status": { "addresses": [{ "type": "InternalIP", "address": address }] } })
}

#[test]
fn a_nodes_labels_taints_and_conditions_decide_its_fitness() {
    let cordoned = json!({ "spec": { "unschedulable": true } });
    let tainted = |key| json!({ "spec": { "taints": [{ "key": key, "effect": "NoSchedule" }] } });
    for (words, node, expected) in [
        ("", labelled(""), Fitness::Excluded),
        ("", labelled("true"), Fitness::Excluded),
        ("", labelled("no"), Fitness::Excluded),
        ("", labelled("false"), Fitness::Fit),
        ("", labelled("False"), Fitness::Fit),
        ("SERVICES_ON_EXCLUDED_NODES=true", labelled(""), Fitness::Fit),
        ("", with_condition("NetworkUnavailable", "True"), Fitness::LastResort),
        ("", with_condition("NetworkUnavailable", "False"), Fitness::Fit),
        ("", with_condition("Ready", "Unknown"), Fitness::Fit),
        ("", tainted("ToBeDeletedByClusterAutoscaler"), Fitness::LastResort),
        ("", tainted("DeletionCandidateOfClusterAutoscaler"), Fitness::Fit),
        ("", json!({ "metadata": { "deletionTimestamp": "2026-01-01T00:00:00Z" } }), Fitness::LastResort),
        ("", cordoned.clone(), Fitness::Fit),
        ("FOLLOW_CORDON=true", cordoned, Fitness::LastResort),
    ] {
        let mut cluster = Cluster::new(words);
        cluster.node("n1", node.clone());
        assert_eq!(cluster.fitness, expected, "{words} {node}");
        cluster.node("n1", Value::Null);
        assert_eq!(cluster.fitness, Fitness::Excluded);
        cluster.node("n1", json!({}));
        assert_eq!(cluster.fitness, Fitness::Fit);
    }
}

#[test]
fn a_node_that_is_not_this_machine_is_reported_with_the_right_name() {
    let mut cluster = Cluster::new("");
    let mismatch = |cluster: &Cluster| cluster.cache.nodes.mismatch().map(|it| format!("{}: {}", it.kind, it.message));
    cluster.cache.set_local_addresses(Arc::new([ip("192.0.2.11")].into()));
    assert_eq!(mismatch(&cluster), None);

    let advice = "The Node n1.example has this machine's address: set --node-name n1.example";
    cluster.node("n1.example", at("192.0.2.11"));
    assert_eq!(mismatch(&cluster), Some(format!("no_node: the cluster has no Node named n1. {advice}")));
    assert_eq!(cluster.fitness, Fitness::Fit);
    cluster.node("n1", at("192.0.2.12"));
    let fact = "the Node n1 is at 192.0.2.12, and this machine has none of its addresses";
    assert_eq!(mismatch(&cluster), Some(format!("wrong_node: {fact}. {advice}")));

    cluster.node("n1", at("192.0.2.11"));
    assert_eq!(mismatch(&cluster), None);
    cluster.node("n1", with_condition("Ready", "False"));
    assert!(mismatch(&cluster).unwrap().starts_with("node_not_ready"));
}
