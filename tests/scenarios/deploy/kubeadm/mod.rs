//! The life of one kubeadm cluster, with the built image and no CNI, DNS or kube-proxy.
//!
//! Each step starts from what the last one left, as a cluster takes too long to build for each.

mod bad_upgrade;
mod cluster;
mod host_files;
mod local_proxy;
mod machines;
mod services;

use std::time::Instant;

use self::bad_upgrade::an_upgrade_to_a_wrong_link_halts_and_is_rolled_back;
use self::cluster::{Kubeadm, NEW_IMAGE, OLD_IMAGE, eventually};
use self::host_files::the_static_pod_sees_no_keys_and_follows_admin_conf;
use self::local_proxy::*;
use self::services::a_client_reaches_a_pod_through_its_services_across_a_power_loss;
use super::{generate, read_source, source_path};
use crate::lab::manual::Page;
use crate::lab::*;

const FLAGS: [&str; 3] = ["--vip", "192.0.2.100", "--control-plane"];

#[test]
#[ignore = "needs root, cgroup v1 and the whole machine: tests/run runs it alone"]
fn a_cluster_keeps_its_vip_from_init_through_rollouts_and_power_cuts() {
    let cluster = Kubeadm::boot(["n1", "n2", "n3"]);
    let client = cluster.lab().client().watching(VIP);
    macro_rules! steps {
        ($($step:ident),* $(,)?) => {$(cluster.step(stringify!($step), || $step(&cluster, &client));)*};
    }
    steps![
        init_finds_the_vip_before_there_is_an_api,
        the_static_pod_sees_no_keys_and_follows_admin_conf,
        a_lone_node_moves_to_the_daemonset_and_rolls_it_without_loss,
        joining_nodes_use_the_same_pod_and_leave_the_vip_alone,
        wait_and_doctor_find_all_well,
        kubelets_on_the_local_proxy_see_their_api_servers_replaced,
        the_vip_and_the_lease_follow_a_power_loss,
        kubelets_are_still_on_the_local_proxy_and_can_leave_it,
        a_client_reaches_a_pod_through_its_services_across_a_power_loss,
        three_nodes_move_to_the_chart_and_upgrade_it_without_loss,
        an_upgrade_to_a_wrong_link_halts_and_is_rolled_back,
        the_daemonset_alone_returns_from_a_power_cut,
        kubelets_that_dial_the_vip_need_the_static_pod_after_a_power_cut,
        kube_vips_manifests_work_with_only_the_image_changed,
    ];
    cluster.lab().assert_never_two_answerers();
}

fn manifest(kind: &str, image: &str) -> String {
    generate([kind, "--image", image].into_iter().chain(FLAGS))
}

fn init_finds_the_vip_before_there_is_an_api(cluster: &Kubeadm, client: &Client) {
    let first = cluster.lab().node("n1");
    let example = Page::read("guides/kubernetes.md").section("A new cluster with kubeadm");
    let [write_pod, init, ask] = example.blocks("sh").try_into().unwrap();
    // The lab's file has the guide's settings, and adds those that its machines need.
    let settings = example.file("kubeadm.yaml");
    assert!(settings.lines().skip(1).all(|line| include_str!("files/kubeadm.yaml").contains(line)));
    cluster.follow_guide(&first, &write_pod, OLD_IMAGE);
    assert_eq!(cluster.shell(&first, "cat /etc/kubernetes/manifests/vipd.yaml"), manifest("pod", OLD_IMAGE));
    let start = Instant::now();
    cluster.init(&first, &init);

    cluster.wait_until_lease_names(&first);
    let rounds = cluster.lab().observer().rounds_since(start);
    let up = rounds.iter().find(|round| !round.answerers.is_empty()).unwrap().asked;
    cluster.lab().assert_held_since(&first, up);
    client.wait_until_served_by(&first);
    let answer = cluster.follow_guide_once_it_works(&first, &ask);
    assert!(answer.contains(&format!("{VIP} is held by {first} (this node)")), "{answer}");
}

fn a_lone_node_moves_to_the_daemonset_and_rolls_it_without_loss(cluster: &Kubeadm, client: &Client) {
    without_loss(cluster, client, || {
        let node = &cluster.lab().node("n1");
        let alone = std::slice::from_ref(node);
        cluster.apply(&read_source("deploy/kubernetes/rbac.yaml"));
        cluster.apply(&manifest("daemonset", OLD_IMAGE));
        cluster.wait_for_rollout();
        cluster.wait_for_daemons(alone, &[OLD_IMAGE, OLD_IMAGE]);
        cluster.remove_static_pod(node, "vipd");
        cluster.wait_for_daemons(alone, &[OLD_IMAGE]);
        cluster.apply(&manifest("daemonset", NEW_IMAGE));
        cluster.wait_for_daemons(alone, &[NEW_IMAGE]);
        cluster.wait_until_lease_names(node);

        // A pod that cannot start replaces nothing.
        cluster.kubectl("set env daemonset/vipd VIPD_PRIORITY=highest");
        cluster.lab().assert_holder_stays_for(node, secs(10));
        cluster.wait_for_daemons(alone, &[NEW_IMAGE]);

        // With no spare to hand over to, the address is left on the link for the next pod.
        cluster.kubectl("delete daemonset vipd");
        cluster.wait_for_daemons(alone, &[]);
        cluster.lab().assert_holder_stays_for(node, secs(7));
        cluster.place_static_pod(node, "vipd", &manifest("pod", OLD_IMAGE));
        cluster.wait_for_daemons(alone, &[OLD_IMAGE]);
        cluster.kubectl(&format!("delete --filename {}", source_path("deploy/kubernetes/rbac.yaml").display()));
    });
}

fn joining_nodes_use_the_same_pod_and_leave_the_vip_alone(cluster: &Kubeadm, client: &Client) {
    without_loss(cluster, client, || {
        for node in &cluster.lab().nodes()[1..] {
            cluster.place_static_pod(node, "vipd", &manifest("pod", OLD_IMAGE));
            cluster.join(node);
        }
        cluster.wait_for_daemons(&cluster.lab().nodes(), &[OLD_IMAGE]);
    });
}

fn wait_and_doctor_find_all_well(cluster: &Kubeadm, _: &Client) {
    let vipd = vipd_path().display().to_string();
    cluster.lab().client().vipd(["wait", "--vip", "192.0.2.100", "--control-plane"]).expect_success();
    for node in cluster.lab().nodes() {
        cluster.machines.run(&node, &[&vipd, "wait"]).expect_success();
        let report = eventually(&format!("doctor finds nothing on {node}"), || {
            let finished = cluster.machines.run(&node, &[&vipd, "doctor"]);
            node.note(&finished.stdout);
            finished.succeeded().then_some(finished.stdout)
        });
        // With no CNI, the cluster has no pod network.
        let skipped = Vec::from_iter(report.lines().filter(|line| line.starts_with("skipped")));
        assert!(matches!(skipped[..], [only] if only.contains("no pod CIDR")), "{report}");
    }
}

fn the_vip_and_the_lease_follow_a_power_loss(cluster: &Kubeadm, client: &Client) {
    let (old, new) = lose_the_holder(cluster, client);
    without_loss(cluster, client, || {
        cluster.machines.power_on(&old);
        cluster.wait_for_daemons(&cluster.lab().nodes(), &[OLD_IMAGE]);
    });
    assert_eq!(cluster.lab().holder(), Some(new));
}

fn three_nodes_move_to_the_chart_and_upgrade_it_without_loss(cluster: &Kubeadm, client: &Client) {
    let nodes = cluster.lab().nodes();
    let chart = source_path("deploy/helm/vipd");
    without_loss(cluster, client, || {
        cluster.helm(&format!("install vipd {} --set vips={{{VIP}}},image.tag=old", chart.display()));
        cluster.wait_for_rollout();
        cluster.wait_for_daemons(&nodes, &[OLD_IMAGE, OLD_IMAGE]);
        nodes.iter().for_each(|node| cluster.remove_static_pod(node, "vipd"));
        cluster.wait_for_daemons(&nodes, &[OLD_IMAGE]);
        cluster.helm(&format!("upgrade vipd {} --reuse-values --set image.tag=new", chart.display()));
        cluster.wait_for_daemons(&nodes, &[NEW_IMAGE]);
    });
}

fn the_daemonset_alone_returns_from_a_power_cut(cluster: &Kubeadm, client: &Client) {
    cut_the_power(cluster);
    wait_until_serving(cluster, client);
    cluster.wait_for_daemons(&cluster.lab().nodes(), &[NEW_IMAGE]);
}

/// kubeadm before 1.33 points every kubelet at the VIP.
fn kubelets_that_dial_the_vip_need_the_static_pod_after_a_power_cut(cluster: &Kubeadm, client: &Client) {
    let nodes = cluster.lab().nodes();
    for node in &nodes {
        let edit = format!("s|server: .*|server: https://{VIP}:{API_PORT}|");
        cluster.machines.run(node, &["sed", "--in-place", &edit, "/etc/kubernetes/kubelet.conf"]).expect_success();
    }
    cut_the_power(cluster);
    nodes.iter().for_each(|node| cluster.wait_for_local_api(node));
    cluster.lab().assert_vacant_for(secs(5));

    nodes.iter().for_each(|node| cluster.place_static_pod(node, "vipd", &manifest("pod", OLD_IMAGE)));
    wait_until_serving(cluster, client);
    cluster.wait_for_daemons(&nodes, &[NEW_IMAGE, OLD_IMAGE]);
}

/// One node runs kube-vip's static pod. The others run a DaemonSet with k3s-ansible's settings and kube-vip's role.
fn kube_vips_manifests_work_with_only_the_image_changed(cluster: &Kubeadm, client: &Client) {
    let nodes = cluster.lab().nodes();
    let holder = cluster.lab().wait_for_holder();
    let others = cluster.lab().nodes_other_than(&holder);
    without_loss(cluster, client, || {
        cluster.helm("uninstall vipd");
        cluster.wait_for_daemons(&nodes, &[OLD_IMAGE]);
        others.iter().for_each(|node| cluster.kubectl(&format!("label node {node} kube-vip=daemonset")));
        cluster.apply(&include_str!("files/kube-vip-daemonset.yaml").replace("IMAGE", NEW_IMAGE));
        // The lab has no such image, so this pod runs only once the guide has changed it.
        let pod = include_str!("files/kube-vip-pod.yaml").replace("IMAGE", "localhost/kube-vip:absent");
        cluster.place_static_pod(&holder, "kube-vip", &pod);
        let [translate, find_holder, change_image, ask] =
            Page::read("guides/kube-vip.md").section("Switching over").blocks("sh").try_into().unwrap();
        assert!(cluster.follow_guide(&holder, &translate, NEW_IMAGE).contains("--control-plane"));
        assert!(cluster.follow_guide(&holder, &find_holder, NEW_IMAGE).contains(holder.name()));
        cluster.follow_guide(&holder, &change_image, NEW_IMAGE);
        let answer = cluster.follow_guide_once_it_works(&holder, &ask.replace("n1", holder.name()));
        assert!(answer.contains(&format!("{VIP} is held by {holder}")), "{answer}");
        cluster.wait_for_daemons(&nodes, &[NEW_IMAGE, OLD_IMAGE]);
        nodes.iter().for_each(|node| cluster.remove_static_pod(node, "vipd"));
        cluster.wait_for_daemons(&nodes, &[NEW_IMAGE]);
    });
    lose_the_holder(cluster, client);
}

/// The holder answers every question and every datagram throughout the change, and has the Lease after it.
#[track_caller]
fn without_loss(cluster: &Kubeadm, client: &Client, change: impl FnOnce()) {
    let holder = cluster.lab().wait_for_holder();
    client.wait_until_served_by(&holder);
    let since = Instant::now();
    change();
    cluster.wait_until_lease_names(&holder);
    cluster.lab().assert_held_since(&holder, since);
    client.assert_lost_nothing_since(since);
}

/// Powers the holder off, and returns it and its successor.
fn lose_the_holder(cluster: &Kubeadm, client: &Client) -> (Host, Host) {
    let old = cluster.lab().wait_for_holder();
    let since = Instant::now();
    cluster.machines.power_off(&old);
    let new = wait_until_serving(cluster, client);
    assert_ne!(new, old);
    eprintln!("  the client's outage was {:.0?}", client.outage_since(since).length);
    (old, new)
}

fn cut_the_power(cluster: &Kubeadm) {
    let nodes = cluster.lab().nodes();
    nodes.iter().for_each(Host::cut_off);
    nodes.iter().for_each(|node| cluster.machines.power_off(node));
    nodes.iter().for_each(|node| cluster.machines.power_on(node));
}

/// Waits until `kubectl` works through the VIP and the Lease names the node that has it.
fn wait_until_serving(cluster: &Kubeadm, client: &Client) -> Host {
    let holder = eventually("the holder renews the Lease", || {
        cluster.lab().holder().filter(|holder| cluster.is_renewing(holder))
    });
    client.wait_until_served_by(&holder);
    holder
}
