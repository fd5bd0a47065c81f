//! `--local-proxy` on three control-plane nodes and a worker, with no VIP.

use std::fs;
use std::io::{ErrorKind, Read};

use serde_json::{Value, json};

use crate::lab::*;
use crate::local_proxy::{PROXY, proxy_status, start_proxy};
use crate::monitoring::wait_for_metric;

/// As kubeadm has it. The lab's default is to serve on for minutes after SIGTERM.
const STOP_AT_ONCE: [&str; 1] = ["--shutdown-delay-duration=0s"];

#[test]
fn every_connection_reaches_an_api_server_through_restarts_and_replacements() {
    let cluster = Lab::with_nodes(["a", "b", "c", "worker"]).cluster();
    for (name, step) in [
        ("start", proxies_start_before_the_api_and_learn_its_servers as fn(&Cluster)),
        ("restarts", no_connection_fails_while_the_servers_restart_in_turn),
        ("dead servers", idle_connections_to_a_dead_server_are_reset),
        ("reload and rollout", a_reload_keeps_connections_and_a_rollout_keeps_the_port),
        ("reboot", the_cache_is_enough_after_a_reboot),
        ("replacement", a_seed_is_enough_when_every_cached_server_has_gone),
    ] {
        cluster.lab.note(format!("=== {name}"));
        step(&cluster);
    }
}

fn api_client(cluster: &Cluster, node: &Host) -> ApiClient {
    ApiClient::new(node, PROXY, &cluster.lab.path("ca.crt"))
}

/// What `node` says of the API server on another host.
fn view(node: &Host, server: &Host) -> Value {
    let address = format!("{}:{API_PORT}", server.address());
    let servers = proxy_status(node)["servers"].clone();
    servers.as_array().into_iter().flatten().find(|it| it["address"] == address).cloned().unwrap_or_default()
}

#[track_caller]
fn wait_until_seen_as(node: &Host, server: &Host, health: &str) {
    wait_until(&format!("{node} sees {server} as {health}"), || view(node, server)["health"] == health);
}

#[track_caller]
fn wait_until_all_are_ready(cluster: &Cluster, node: &Host) {
    for server in &cluster.lab.nodes()[..3] {
        wait_until(&format!("{node} has learnt from the cluster of {server}, which is ready"), || {
            let seen = view(node, server);
            seen["health"] == "ready" && seen["source"] == "cluster"
        });
    }
}

/// Returns an idle connection from the node, and the host that it leads to.
fn hold_connection(cluster: &Cluster, node: &Host) -> (ApiConnection, Host) {
    wait_until(&format!("{node} has no connection"), || proxy_status(node)["connections"] == 0);
    let mut connection = api_client(cluster, node).connect().unwrap();
    ApiClient::request(&mut connection).unwrap();
    (connection, cluster.lab.nodes().into_iter().find(|server| view(node, server)["connections"] == 1).unwrap())
}

fn start_worker(cluster: &Cluster, settings: &str) -> Process {
    cluster.lab.write("worker.yaml", format!("kubeconfig: kubelet.conf\nmetrics-address: 2112\n{settings}"));
    start_proxy(&cluster.lab, &cluster.lab.node("worker"), &["--config=worker.yaml"])
}

fn proxies_start_before_the_api_and_learn_its_servers(cluster: &Cluster) {
    let [a, b, c, worker] = cluster.lab.each_node();
    // Both kubeconfigs name the proxy, and so are no help in finding a server.
    for (file, user) in [("admin.conf", "admin"), ("kubelet.conf", "vip")] {
        let text = fs::read_to_string(cluster.write_kubeconfig(file, user, VIP)).unwrap();
        cluster.lab.write(file, text.replace(&format!("{VIP}:{API_PORT}"), &PROXY.to_string()));
    }
    for node in [&a, &b, &c] {
        start_proxy(&cluster.lab, node, &["--control-plane", "--kubeconfig=admin.conf"]);
    }
    start_worker(cluster, &format!("local-proxy-seed: {}", a.address()));
    worker.wait_for_status("has no ready API server");

    cluster.start_api(&a);
    worker.wait_for_status("403 Forbidden");
    // A kubelet may do no more.
    cluster.grant(json!([{ "apiGroups": [""], "resources": ["endpoints"], "verbs": ["get"] }]));
    cluster.start_api_with(&b, &STOP_AT_ONCE);
    cluster.start_api_with(&c, &STOP_AT_ONCE);
    cluster.lab.nodes().iter().for_each(|node| wait_until_all_are_ready(cluster, node));
    for node in [&a, &b, &c] {
        assert_eq!(&hold_connection(cluster, node).1, node);
    }
    b.wait_for_status("has 3 ready API servers");
    wait_for_metric(&worker, "vipd_local_proxy_ready_servers 3");
}

fn no_connection_fails_while_the_servers_restart_in_turn(cluster: &Cluster) {
    let nodes = cluster.lab.nodes();
    let [a, b, c, worker] = cluster.lab.each_node();
    let keep_calling = |node: &Host| api_client(cluster, node).keep_calling();
    let mut calls = Vec::from([&b, &c, &worker].map(keep_calling));
    let restart = |server: &Host, calls: &[ApiCalls]| {
        calls.iter().for_each(|calls| _ = calls.assert_none_failed());
        cluster.start_api_with(server, &STOP_AT_ONCE);
        nodes.iter().for_each(|node| wait_until_seen_as(node, server, "ready"));
    };

    // This one still serves. It keeps the connections that it has, and gets no more.
    let (mut old, _) = hold_connection(cluster, &a);
    cluster.api(&a).signal(Signal::TERM);
    wait_until_seen_as(&a, &a, "shutting_down");
    let _new = api_client(cluster, &a).connect().unwrap();
    assert_eq!(view(&a, &a)["connections"], 1);
    ApiClient::request(&mut old).unwrap();
    calls.push(keep_calling(&a));
    cluster.api(&a).terminate();
    restart(&a, &calls);

    for server in [&b, &c] {
        cluster.api(server).terminate();
        restart(server, &calls);
    }
    for server in [&a, &b, &c] {
        cluster.api(server).kill();
        restart(server, &calls);
    }
    let count: usize = calls.iter().map(ApiCalls::assert_none_failed).sum();
    cluster.lab.note(format!("{count} calls were made, and none failed"));
}

/// A frozen server's kernel still takes connections, and a host that is cut off sends no reset.
fn idle_connections_to_a_dead_server_are_reset(cluster: &Cluster) {
    let worker = cluster.lab.node("worker");
    let (far, server) = hold_connection(cluster, &worker);
    let (near, _) = hold_connection(cluster, &server);
    cluster.api(&server).freeze();
    cluster.lab.partition([&worker], [&server]);
    let calls = [&worker, &server].map(|node| api_client(cluster, node).keep_calling());
    for mut connection in [near, far] {
        assert_eq!(connection.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    calls.iter().for_each(|calls| _ = calls.assert_none_failed());
    cluster.lab.heal();
    cluster.api(&server).thaw();
    wait_until_all_are_ready(cluster, &worker);
}

fn a_reload_keeps_connections_and_a_rollout_keeps_the_port(cluster: &Cluster) {
    let worker = cluster.lab.node("worker");
    let (mut connection, _) = hold_connection(cluster, &worker);
    let (old, calls) = (worker.daemon(), api_client(cluster, &worker).keep_calling());
    cluster.lab.write("worker.yaml", "kubeconfig: kubelet.conf\nlocal-proxy-max-connections: 77");
    old.signal(Signal::HUP);
    worker.wait_for_status("of at most 77");
    ApiClient::request(&mut connection).unwrap();

    start_worker(cluster, "").wait_for_log("the local proxy listens");
    assert!(old.terminate().success());
    calls.assert_none_failed();
}

fn the_cache_is_enough_after_a_reboot(cluster: &Cluster) {
    let [a, _, _, worker] = cluster.lab.each_node();
    worker.power_off();
    worker.power_on();
    cluster.lab.partition([&worker], [&a]);
    start_proxy(&cluster.lab, &worker, &["--kubeconfig=lost.conf"]).wait_for_log("the local proxy listens");
    api_client(cluster, &worker).keep_calling().assert_none_failed();
    worker.wait_for_status("lost.conf does not exist");
    cluster.lab.heal();
}

/// One old address is silent, and the other has gone to a server of another cluster.
fn a_seed_is_enough_when_every_cached_server_has_gone(cluster: &Cluster) {
    let (worker, impostor) = (cluster.lab.node("worker"), cluster.lab.client());
    worker.kill();
    Authority::new(impostor, "other-ca").issue("other", "/CN=kube-apiserver", "DNS:kubernetes");
    let serve = ["s_server", "-www", "-accept", "6443", "-cert", "other.crt", "-key", "other.key"];
    impostor.spawn(impostor.command("openssl").args(serve)).wait_for_log("ACCEPT");
    cluster.lab.write("worker-cache/api-servers", format!("{}:6443\n{}:6443\n", ipv4(50), impostor.address()));
    cluster.lab.write("hosts", format!("{} api.example\n", cluster.lab.node("b").address()));

    start_worker(cluster, "local-proxy-seed: api.example");
    wait_until_all_are_ready(cluster, &worker);
    wait_until_seen_as(&worker, impostor, "untrusted");
    api_client(cluster, &worker).keep_calling().assert_none_failed();
    let cache = || fs::read_to_string(cluster.lab.path("worker-cache/api-servers")).unwrap();
    wait_until("the cache has the new servers", || cache().contains("192.0.2.13:6443"));
}
