//! The life of a three-node control plane: kubeadm's bootstrap, outages of the store, and the loss of the holder.

use std::time::Instant;

use super::{delete_lease, wait_until_ready};
use crate::lab::*;

#[test]
fn a_control_plane_keeps_its_vip_from_bootstrap_through_every_fault() {
    live_through_everything(&plan().cluster());
}

#[test]
fn a_control_plane_does_so_with_all_udp_dropped() {
    let cluster = plan().cluster();
    cluster.lab.drop_udp();
    live_through_everything(&cluster);
}

#[test]
fn a_control_plane_does_so_with_ipv6() {
    live_through_everything(&plan().vips([VIP6]).cluster());
}

#[test]
fn the_only_control_plane_node_keeps_a_vip_after_sigterm_but_not_one_that_a_reload_removes() {
    let (removed, kept) = (VIP, ipv4(101));
    let cluster = Lab::with_nodes(["a"]).vips([removed, kept]).cluster();
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    cluster.start_api(&a);
    cluster.grant(Cluster::kube_vip_rules());
    cluster.add_node_object(&a);
    cluster.write_kubeconfig("admin.conf", "vip", a.address());
    let configure = |vip| lab.write("a.yaml", format!("vip: {vip}\ncontrol-plane: true\nkubeconfig: admin.conf\n"));
    let daemon = a.start_daemon(a.pod_command(vipd_path(), None).args(["run", "--config", &configure(removed)]));
    cluster.wait_until_lease_names(&a);
    a.wait_until_ready();

    configure(kept);
    daemon.signal(Signal::HUP);
    daemon.wait_for_log("reloaded the settings");
    assert!(!a.has_address(removed));

    wait_until("a holds the new VIP", || a.has_address(kept));
    a.wait_until_ready();
    // The Nodes are listed only after the store's first answer.
    (0..2).for_each(|_| cluster.wait_until_lease_names(&a));
    daemon.terminate();
    assert!(a.has_address(kept));
}

fn plan() -> Plan {
    Lab::with_nodes(["a", "b", "c"]).flags(["--control-plane"])
}

/// Each node has its own kubeconfig, and the later ones outrank the first.
fn start(node: &Host) {
    let priority = if node.name() == "a" { "--priority=100" } else { "--priority=150" };
    node.start_pod(&["--kubeconfig", &format!("{node}/admin.conf"), priority]);
}

fn live_through_everything(cluster: &Cluster) {
    let (lab, first) = (&cluster.lab, cluster.lab.node("a"));
    start(&first);
    lab.wait_until_held_by(&first); // P1
    let (client, since) = (lab.client().watching(lab.vips()[0]), Instant::now());

    bootstrap_as_kubeadm_does(cluster);
    suffer_outages_of_the_store(cluster, &first);
    lab.assert_held_since(&first, since); // P4, P5
    client.assert_lost_nothing_since(since);

    lose_the_holders_daemon(cluster, &client);
    lose_the_holders_api_server(cluster, &client);
    lose_the_holders_link_and_power(cluster, &client);
    lab.assert_promises_kept(); // P2, P9

    partition_and_heal(cluster, &client);
    lab.assert_frame_budget_kept();
}

fn bootstrap_as_kubeadm_does(cluster: &Cluster) {
    let (lab, vip) = (&cluster.lab, cluster.lab.vips()[0]);
    let [a, b, c] = lab.each_node();
    a.wait_for_status("a/admin.conf does not exist");

    // admin.conf names the VIP as its server, and gets its rights only through the VIP.
    cluster.write_kubeconfig("a/admin.conf", "vip", vip);
    a.wait_for_status("127.0.0.1:6443 refused the connection");
    cluster.start_api(&a);
    a.wait_for_status("403 Forbidden");
    for (path, object) in Cluster::role_for(Cluster::kube_vip_rules()) {
        wait_for("the role is made through the VIP", || cluster.request_at(lab.client(), vip, "PUT", &path, &object));
    }
    cluster.add_node_object(&a);
    cluster.wait_until_lease_names(&a);

    for joining in [&b, &c] {
        start(joining);
        joining.wait_until_following(&a);
        cluster.write_kubeconfig(&format!("{joining}/admin.conf"), "vip", vip);
        cluster.start_api(joining);
        cluster.add_node_object(joining);
    }
    wait_until_ready(&lab.nodes());
    cluster.wait_until_lease_names(&a);
}

fn suffer_outages_of_the_store(cluster: &Cluster, holder: &Host) {
    let lab = &cluster.lab;
    let etcd = cluster.etcd.member(lab.router());
    etcd.freeze();
    lab.assert_holder_stays_for(holder, secs(40));
    etcd.thaw();
    cluster.wait_until_lease_names(holder);
    wait_until_ready(&lab.nodes());

    // The holder's goes last and returns first, or the VIP would rightly leave for a ready node.
    let others = lab.nodes_other_than(holder);
    others.iter().chain([holder]).for_each(|node| cluster.api(node).kill());
    lab.assert_holder_stays_for(holder, secs(16));
    for node in [holder].into_iter().chain(&others) {
        cluster.start_api(node);
    }
    cluster.wait_until_lease_names(holder);

    delete_lease(cluster);
    cluster.wait_until_lease_names(holder);

    holder.freeze();
    std::thread::sleep(secs(3));
    holder.thaw();
    cluster.wait_until_lease_names(holder);
}

/// Waits until the VIP, the client and the Lease have all left `old` for one other node.
#[track_caller]
fn expect_move_from(cluster: &Cluster, client: &Client, old: &Host) -> Host {
    let new = cluster.lab.wait_for_holder_other_than(old);
    client.wait_until_served_by(&new);
    cluster.wait_until_lease_names(&new);
    new
}

/// A node that returns does not take the VIP back (P5).
#[track_caller]
fn expect_return(cluster: &Cluster, returning: &Host, holder: &Host) {
    returning.wait_until_following(holder);
    wait_until_ready(std::slice::from_ref(returning));
    cluster.lab.assert_holder_stays(holder);
}

fn lose_the_holders_daemon(cluster: &Cluster, client: &Client) {
    wait_until_ready(&cluster.lab.nodes());
    let stopped = cluster.lab.wait_for_holder();
    assert!(stopped.terminate().success());
    let killed = expect_move_from(cluster, client, &stopped);
    start(&stopped);
    expect_return(cluster, &stopped, &killed);

    killed.kill();
    let frozen = expect_move_from(cluster, client, &killed);
    start(&killed);
    expect_return(cluster, &killed, &frozen);

    frozen.freeze();
    let holder = expect_move_from(cluster, client, &frozen);
    frozen.thaw();
    expect_return(cluster, &frozen, &holder);
}

fn lose_the_holders_api_server(cluster: &Cluster, client: &Client) {
    // A frozen server still accepts connections, so only /readyz can tell.
    let hung = cluster.lab.wait_for_holder();
    cluster.api(&hung).freeze();
    let dead = expect_move_from(cluster, client, &hung);
    cluster.api(&hung).thaw();
    expect_return(cluster, &hung, &dead);

    cluster.api(&dead).kill();
    let leaving = expect_move_from(cluster, client, &dead);
    cluster.start_api(&dead);
    expect_return(cluster, &dead, &leaving);

    // A server that is shutting down goes on serving for a while, and the VIP leaves meanwhile.
    cluster.api(&leaving).signal(Signal::TERM);
    let holder = expect_move_from(cluster, client, &leaving);
    leaving.wait_for_status("shutting down");
    cluster.api(&leaving).kill();
    cluster.start_api(&leaving);
    expect_return(cluster, &leaving, &holder);
}

fn lose_the_holders_link_and_power(cluster: &Cluster, client: &Client) {
    let unplugged = cluster.lab.wait_for_holder();
    unplugged.lose_carrier();
    let dark = expect_move_from(cluster, client, &unplugged);
    unplugged.regain_carrier();
    expect_return(cluster, &unplugged, &dark);

    // Every kubeconfig names the VIP, so the Lease can follow only if nobody elects through the VIP.
    dark.power_off();
    let holder = expect_move_from(cluster, client, &dark);
    dark.power_on();
    start(&dark);
    dark.wait_until_following(&holder);
}

/// The holder loses the other nodes, the client and etcd, and keeps the VIP on its side.
fn partition_and_heal(cluster: &Cluster, client: &Client) {
    let lab = &cluster.lab;
    let isolated = lab.wait_for_holder();
    isolated.cut_off();
    let successor = expect_move_from(cluster, client, &isolated);
    assert!(isolated.has_address(lab.vips()[0]));
    isolated.reconnect();
    wait_until("the isolated node lets go", || !isolated.has_address(lab.vips()[0]));
    lab.wait_until_held_by(&successor);
    client.wait_until_served_by(&successor);
    lab.assert_holder_stays(&successor);
    cluster.wait_until_lease_names(&successor);
}
