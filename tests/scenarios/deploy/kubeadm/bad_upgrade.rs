//! A `helm upgrade` that would take the VIP from the link on which `helm rollback` needs it.

use super::cluster::{Kubeadm, NEW_IMAGE, eventually};
use super::without_loss;
use crate::deploy::source_path;
use crate::lab::*;

const REASON: &str = "would move from eth0 to wrong";

pub fn an_upgrade_to_a_wrong_link_halts_and_is_rolled_back(cluster: &Kubeadm, client: &Client) {
    let nodes = cluster.lab().nodes();
    for node in &nodes {
        node.ip("link add wrong up type veth peer name wrong-peer\nlink set wrong-peer up");
    }
    without_loss(cluster, client, || {
        cluster.wait_for_rollout();
        let chart = source_path("deploy/helm/vipd");
        cluster.helm(&format!("upgrade vipd {} --reuse-values --set interface=wrong", chart.display()));
        cluster.wait_for_event(REASON);
        let has_new_pod = |node: &&Host| node.vipd(["status"]).stdout.contains(REASON);
        let halted = eventually("a node has the new pod", || nodes.iter().find(has_new_pod));
        // A pod that was ready would have replaced the old one by then.
        cluster.lab().assert_holder_stays_for(&cluster.lab().wait_for_holder(), secs(8));
        assert_eq!(Vec::from_iter(nodes.iter().filter(has_new_pod)), [halted]);
        cluster.wait_for_daemons(std::slice::from_ref(halted), &[NEW_IMAGE, NEW_IMAGE]);

        cluster.helm("rollback vipd");
        cluster.wait_for_daemons(&nodes, &[NEW_IMAGE]);
    });
    nodes.iter().for_each(|node| drop(node.ip("link delete wrong")));
}
