//! vipd in front of real kube-apiservers. They are slow to start, so each test tells a long story in steps.

mod balancing;
mod control_plane;
mod credentials;
mod doctor_and_wait;
mod kube_vip_settings;
mod local_proxy;
mod logins;
mod readyz;
mod real_manifests;
mod sharing;

use serde_json::{Value, json};

use crate::lab::*;

/// Short enough to wait out, and long enough for a busy machine.
const SHORT_LEASE: [&str; 3] = ["--lease-duration=8s", "--lease-renew-deadline=6s", "--lease-renew-interval=1s"];

/// A cluster whose one API server is on the router, where no fault of a node reaches it.
fn cluster_apart(nodes: &[&str], flags: &[&str]) -> Cluster {
    let plan = Lab::with_nodes(nodes.to_vec()).flags(["--kubeconfig=vip.conf", "--lease=kube-system/plndr-cp-lock"]);
    let cluster = plan.flags(SHORT_LEASE).flags(flags.to_vec()).cluster();
    cluster.start_api(cluster.lab.router());
    cluster.grant(Cluster::kube_vip_rules());
    cluster.write_kubeconfig("vip.conf", "vip", cluster.lab.router().address());
    cluster
}

fn delete_lease(cluster: &Cluster) {
    cluster.insist("DELETE", LEASE, &Value::Null);
    cluster.lab.note("* deleted the Lease");
}

/// Writes a later term in the name of a holder that does not exist.
fn give_lease_to_a_ghost(cluster: &Cluster, seconds: u32) {
    let term = cluster.try_lease()["spec"]["leaseTransitions"].as_u64().unwrap_or(0) + 1;
    let spec = json!({ "holderIdentity": "ghost", "leaseDurationSeconds": seconds, "leaseTransitions": term });
    cluster.insist("PATCH", LEASE, &json!({ "spec": spec }));
    cluster.lab.note("* gave the Lease to a ghost");
}

/// Waits until each node's own check passes.
fn wait_until_ready(nodes: &[Host]) {
    for node in nodes {
        node.wait_until_ready();
    }
}
