//! The Lease when others write it too, and when it is required.

use serde_json::json;

use super::{cluster_apart, delete_lease, give_lease_to_a_ghost};
use crate::lab::*;

#[test]
fn vipd_and_client_go_respect_and_succeed_each_other() {
    let cluster = cluster_apart(&["a"], &[]);
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    cluster.write_kubeconfig("admin.conf", "admin", lab.router().address());
    let start_scheduler = || {
        let mut scheduler = lab.client().command(kubernetes_program("kube-scheduler"));
        scheduler.args(["--kubeconfig=admin.conf", "--secure-port=0", "--leader-elect-resource-name=plndr-cp-lock"]);
        scheduler.args(["--leader-elect-lease-duration=8s", "--leader-elect-renew-deadline=6s"]);
        lab.client().spawn(scheduler.arg("--leader-elect-retry-period=1s"))
    };
    let holder = || cluster.lease()["spec"]["holderIdentity"].as_str().unwrap_or_default().to_owned();
    let scheduler_leads = || holder().starts_with("client_");
    let term = || cluster.lease()["spec"]["leaseTransitions"].as_u64().unwrap();

    let scheduler = start_scheduler();
    wait_until("the scheduler leads", scheduler_leads);
    let theirs = json!({ "labels": { "team": "blue" }, "annotations": { "note": "kept" } });
    cluster.insist("PATCH", LEASE, &json!({ "metadata": theirs }));
    a.start_pod(&[]).wait_for_log("the store answers");
    lab.assert_vacant_for(secs(12));
    assert!(scheduler_leads() && term() == 0);

    scheduler.kill();
    lab.wait_until_held_by(&a);
    cluster.wait_until_lease_names(&a);
    let scheduler = start_scheduler();
    scheduler.wait_for_log("to acquire leader lease");
    lab.assert_holder_stays_for(&a, secs(12));
    assert_eq!((holder(), term()), ("a".into(), 1));
    let metadata = &cluster.lease()["metadata"];
    assert_eq!(metadata["labels"], json!({ "team": "blue", "vipd/group": "" }));
    assert_eq!(metadata["annotations"]["note"], "kept");

    // The scheduler keeps the dead vipd's mark, which must not pass for a live one.
    a.kill();
    wait_until("the scheduler succeeds a killed vipd", scheduler_leads);
    assert!(cluster.lease()["metadata"]["annotations"]["vipd/mark"].is_string());
    a.start_pod(&[]).wait_for_log("the store answers");
    lab.wait_until_vacant();
    lab.assert_vacant_for(secs(10));
    assert!(scheduler_leads() && term() == 2);

    scheduler.terminate();
    lab.wait_until_held_by(&a);
    cluster.wait_until_lease_names(&a);
    assert!(a.terminate().success());
    wait_until("the Lease is released", || holder().is_empty());
    assert_eq!(cluster.lease()["spec"]["leaseDurationSeconds"], 1);
    start_scheduler();
    wait_until("the scheduler takes the released Lease", scheduler_leads);
    assert_eq!(term(), 4);
}

#[test]
fn whatever_befalls_the_lease_a_node_stands_again() {
    let cluster = cluster_apart(&["a", "b", "c"], &[]);
    let (lab, api) = (&cluster.lab, cluster.api(cluster.lab.router()));
    let daemons: Vec<_> = lab.nodes().iter().map(|node| node.start_pod(&[])).collect();
    let settle = || {
        wait_for_within(secs(60), "the Lease names the holder", || {
            lab.holder().filter(|holder| cluster.try_lease()["spec"]["holderIdentity"] == holder.name())
        })
    };
    for round in 0..50 {
        settle();
        match round % 10 {
            0 | 3 | 6 => give_lease_to_a_ghost(&cluster, 1),
            9 => {
                api.freeze();
                std::thread::sleep(secs(4));
                api.thaw();
            }
            _ => delete_lease(&cluster),
        }
    }
    cluster.wait_until_lease_names(&settle());

    // A rollout hands the VIP on from node to node, whether or not the API answers.
    assert!(daemons.iter().all(Process::is_running));
    for fault in [Process::thaw, Process::freeze] {
        fault(&api);
        for node in lab.nodes() {
            assert!(node.terminate().success());
            let holder = lab.wait_for_holder_other_than(&node);
            lab.let_frame_budgets_refill();
            node.start_pod(&[]);
            node.wait_until_following(&holder);
        }
    }
    api.thaw();
    cluster.wait_until_lease_names(&settle());
    lab.assert_promises_kept();
}

#[test]
fn with_the_lease_required_an_isolated_or_frozen_holder_lets_go_first() {
    let cluster = cluster_apart(&["a", "b", "c"], &["--require=lease"]);
    let lab = &cluster.lab;
    for node in lab.nodes() {
        node.start_pod(&[]);
    }
    let isolated = lab.wait_for_holder();
    cluster.wait_until_lease_names(&isolated);
    assert_eq!(cluster.lease()["spec"]["leaseDurationSeconds"], 12, "the renew deadline, and 6 s for the address");

    // The observer still reaches both sides, so it would see two holders (P3).
    let others = lab.nodes_other_than(&isolated);
    lab.partition([&isolated], others.iter().chain([lab.router()]));
    let frozen = lab.wait_for_holder_other_than(&isolated);
    lab.heal();
    isolated.wait_until_following(&frozen);

    frozen.freeze();
    lab.partition([&frozen], lab.nodes_other_than(&frozen).iter().chain([lab.router()]));
    let holder = lab.wait_for_holder_other_than(&frozen);
    frozen.thaw();
    lab.assert_holder_stays(&holder);
    lab.heal();

    let api = cluster.api(lab.router());
    api.freeze();
    lab.wait_until_vacant();
    holder.wait_for_status("did not answer");
    lab.assert_vacant_for(secs(3));
    api.thaw();
    let stopping = lab.wait_for_holder();

    assert!(stopping.terminate().success());
    cluster.wait_until_lease_names(&lab.wait_for_holder_other_than(&stopping));
    lab.assert_promises_kept();
}
