//! Services in a cluster that has both vipd and real kube-vip (P7).

use std::thread;

use super::*;
use crate::lab::Manager::{KubeVip, Vipd};

const ADDRESSES: [IpAddr; 2] = [ipv4(110), ipv4(111)];

/// kube-vip's watches name no version. Served from the cache, they wait for ever unless etcd reports its progress.
fn three_nodes() -> Cluster {
    cluster_with(Lab::with_nodes(["a", "b", "c"]).vips(ADDRESSES), &["--watch-cache=false"])
}

fn start(node: &Host, manager: Manager, lease_for_each: bool) {
    let mut command = node.manager_command(manager, None);
    command.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true")]);
    command.env("svc_election", lease_for_each.to_string());
    node.start_daemon(command.envs([("vip_leaseduration", "8"), ("vip_renewdeadline", "6"), ("vip_retryperiod", "1")]));
}

/// Runs kube-vip on a, adds vipd on b and c, and stops kube-vip. Returns with vipd serving both Services.
fn migrate(cluster: &Cluster, lease_for_each: bool) -> [LoadBalancer<'_>; 2] {
    let lab = &cluster.lab;
    let [a, b, c] = lab.each_node();
    cluster.grant(kube_vips_rules(true));
    let services = [0, 1].map(|n| LoadBalancer::create(cluster, "x", &format!("s{n}"), 80, asking(ADDRESSES[n])));
    services.iter().for_each(|service| service.serve_on(&a));
    start(&a, KubeVip, lease_for_each);
    lab.wait_until_held_by(&a);
    for node in [&b, &c] {
        start(node, Vipd, lease_for_each);
        wait_for_note(node, "its Lease is kube-vip's");
    }
    lab.assert_holder_stays_for(&a, secs(10));

    a.terminate();
    for (service, address) in services.iter().zip(ADDRESSES) {
        wait_until("a vipd has the address", || lab.holder_of(address).is_some_and(|node| node != a));
        let node = holder(lab, address);
        wait_until("it is named", || service.get()["metadata"]["annotations"]["kube-vip.io/vipHost"] == node.name());
    }
    services
}

fn roll_back(lab: &Lab) {
    let [a, b, c] = lab.each_node();
    assert!(b.terminate().success() && c.terminate().success());
    lab.wait_until_held_by(&a);
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn the_one_lease_for_all_services_keeps_either_program_off_the_others_addresses() {
    let cluster = three_nodes();
    let lab = &cluster.lab;
    migrate(&cluster, false);
    let (holders, since) = (ADDRESSES.map(|address| holder(lab, address)), Instant::now());
    start(&lab.node("a"), KubeVip, false);
    thread::sleep(secs(20));
    ADDRESSES.into_iter().zip(&holders).for_each(|(address, node)| assert_stayed(lab, address, node, since));
    roll_back(lab);
    lab.assert_never_two_answerers();
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn a_lease_for_each_service_is_held_for_as_long_as_kube_vip_contends() {
    let cluster = three_nodes();
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    let [on_trial, other] = migrate(&cluster, true);
    lab.assert_never_two_answerers();

    // A kube-vip that only waits is found by the trial release, and gets that one Service.
    let (guard, since) = (holder(lab, ADDRESSES[1]), Instant::now());
    start(&a, KubeVip, true);
    wait_until_on(lab, ADDRESSES[0], &a);
    thread::sleep(secs(20));
    assert_stayed(lab, ADDRESSES[1], &guard, since);
    let rounds = lab.observer().rounds_since(since);
    println!("two nodes answered {} of the questions", rounds.iter().filter(|it| it.answerers.len() > 1).count());

    a.terminate();
    wait_for_within(secs(60), "both Leases are released for good", || {
        let are_free = [&on_trial, &other].iter().all(|service| lease_holder(&cluster, &service.lease()) == "");
        are_free.then_some(())
    });
    assert!(ADDRESSES.iter().all(|address| holder(lab, *address) != a));

    // One that starts now takes every Lease, and vipd makes way.
    start(&a, KubeVip, true);
    wait_until("kube-vip has a Service", || ADDRESSES.iter().any(|address| lab.holder_of(*address) == Some(a.clone())));
    roll_back(lab);
}
