//! The port filter, on nodes whose own programs listen on every address.

use std::net::{Ipv6Addr, TcpStream, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;

const PORTS: [u16; 3] = [22, 80, 443];
/// No Service has it.
const NODE_UDP_PORT: u16 = 161;

fn pair() -> [IpAddr; 2] {
    [ipv4(130), ipv6(130)]
}

fn answers(lab: &Lab, address: IpAddr, port: u16) -> bool {
    lab.client().enter(|| TcpStream::connect_timeout(&(address, port).into(), millis(200))).is_ok()
}

#[track_caller]
fn expect_open(lab: &Lab, addresses: &[IpAddr], open: &[u16]) {
    for &address in addresses {
        let is_so = || Vec::from_iter(PORTS.into_iter().filter(|port| answers(lab, address, *port))) == open;
        wait_until(&format!("{address} answers on {open:?} alone"), is_so);
    }
}

fn patch(cluster: &Cluster, change: Value) {
    cluster.insist("PATCH", &format!("{SERVICES}/web"), &change);
}

/// Sends datagrams to a port of the nodes' own at the Service's addresses, a thousand a second.
struct Prober {
    servers: Vec<UdpSocket>,
    _ticker: Ticker,
}

impl Prober {
    fn start(lab: &Lab) -> Self {
        let bind = |host: &Host, port| {
            let socket = host.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))).unwrap();
            socket.set_nonblocking(true).unwrap();
            socket
        };
        let client = bind(lab.client(), 0);
        let send = move || pair().into_iter().for_each(|address| drop(client.send_to(b"?", (address, NODE_UDP_PORT))));
        let servers = lab.nodes().iter().map(|node| bind(node, NODE_UDP_PORT)).collect();
        Self { servers, _ticker: Ticker::start(millis(1), send) }
    }

    fn has_got_through(&self) -> bool {
        self.servers.iter().any(|server| server.recv(&mut [0]).is_ok())
    }
}

#[test]
fn only_a_services_own_ports_answer_on_its_address_with_no_open_moment() {
    let cluster = Lab::with_nodes(["a", "b"]).vips(pair()).cluster_for_services();
    let lab = &cluster.lab;
    let _servers = lab.each_node::<2>().map(|node| PORTS.map(|port| node.serve_on((Ipv6Addr::UNSPECIFIED, port))));
    let prober = Prober::start(lab);
    let steps: [(&str, Step); 10] = [
        ("a first start", a_node_filters_only_what_it_holds),
        ("a change of ports", the_open_ports_follow_the_service),
        ("a reload and a replacement", a_reload_and_a_replacement_in_place),
        ("a firewall's reload", a_saved_ruleset_loads),
        ("a restart", a_restart_after_kill_9),
        ("restarts without the API", restarts_without_the_api_keep_the_addresses),
        ("a stall and a stop without the API", kept_addresses_end_with_a_stall_or_a_stop),
        ("a partition without the API", kept_addresses_give_way_to_another_node),
        ("a takeover", a_takeover_from_a_frozen_node),
        ("routes", bgp_and_a_routing_table),
    ];
    for step in steps {
        run_steps(&cluster, &[step]);
        assert!(!prober.has_got_through(), "a node's own port was open during {}", step.0);
    }
    run_steps(&cluster, &[("turning it off", the_filter_can_be_turned_off)]);
    wait_until("the prober's datagrams arrive", || prober.has_got_through());
}

fn a_node_filters_only_what_it_holds(cluster: &Cluster) {
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    cluster.add_service("web", &pair());
    cluster.add_service("greedy", &[a.address()]);
    lab.write("vipd.yaml", "announce-rate: 1000");
    a.start_services("--config vipd.yaml");
    lab.wait_until_held_by(&a);
    expect_open(lab, &pair(), &[80]);
    expect_open(lab, &[a.address()], &PORTS);
    cluster.delete_service("greedy");
}

fn the_open_ports_follow_the_service(cluster: &Cluster) {
    let ports = json!([{ "name": "tls", "port": 443 }, { "name": "not-ssh", "port": 22, "protocol": "UDP" }]);
    patch(cluster, json!({ "spec": { "ports": ports } }));
    expect_open(&cluster.lab, &pair(), &[443]);
}

fn a_reload_and_a_replacement_in_place(Cluster { lab, .. }: &Cluster) {
    let a = lab.node("a");
    let old = a.daemon();
    lab.write("vipd.yaml", "announce-rate: 2000");
    old.signal(Signal::HUP);
    old.wait_for_log("restarting in place");
    wait_until_settled(&a, 1);

    let spare = a.start_services("");
    spare.wait_for_log("waits as a spare");
    assert!(old.terminate().success());
    spare.wait_for_log("holding");
    expect_open(lab, &pair(), &[443]);
}

fn a_saved_ruleset_loads(Cluster { lab, .. }: &Cluster) {
    let a = lab.node("a");
    a.nft("add table inet firewall");
    let saved = lab.write("nftables.conf", format!("flush ruleset\n{}", a.nft("list ruleset")));
    a.nft("flush ruleset");
    a.daemon().wait_for_log("restoring the port filter");
    a.run(a.command("nft").args(["--file", &saved])).expect_success();
    assert!(a.nft("list tables").contains("firewall"));
    expect_open(lab, &pair(), &[443]);
    a.nft("delete table inet firewall");
}

fn a_restart_after_kill_9(Cluster { lab, .. }: &Cluster) {
    let a = lab.node("a");
    a.kill();
    sleep(millis(300));
    a.start_services("").wait_for_log("holding");
    lab.wait_until_held_by(&a);
    expect_open(lab, &pair(), &[443]);
}

/// Longer than an address lasts without a refresh.
const LIFETIME_AND_MORE: Duration = Duration::from_secs(6);

fn cut_off_from_the_api(node: &Host) {
    node.nft("add table inet no_api { chain out { type filter hook output priority 0; tcp dport 6443 drop; }; }");
}

fn restore_the_api(node: &Host) {
    node.nft("delete table inet no_api");
}

fn restart_without_the_api(node: &Host) {
    cut_off_from_the_api(node);
    node.kill();
    node.start_services("").wait_for_log("keeping the addresses");
}

/// A spare is told the realm, and a daemon that starts after a crash is not.
fn restarts_without_the_api_keep_the_addresses(Cluster { lab, .. }: &Cluster) {
    let (a, since) = (lab.node("a"), Instant::now());
    cut_off_from_the_api(&a);
    let (old, spare) = (a.daemon(), a.start_services(""));
    spare.wait_for_log("waits as a spare");
    a.wait_for_status("a spare vipd waits");
    assert!(old.terminate().success());
    lab.assert_holder_stays_for(&a, LIFETIME_AND_MORE);

    a.kill();
    let daemon = a.start_services("");
    lab.assert_holder_stays_for(&a, LIFETIME_AND_MORE);
    expect_open(lab, &pair(), &[443]);
    restore_the_api(&a);
    daemon.wait_for_log("holding");
    lab.assert_held_since(&a, since);
}

fn kept_addresses_end_with_a_stall_or_a_stop(Cluster { lab, .. }: &Cluster) {
    let a = lab.node("a");
    let has_none = || pair().iter().all(|address| !a.has_address(*address));
    restart_without_the_api(&a);
    a.freeze();
    wait_until("the addresses have expired", has_none);
    a.thaw();
    lab.assert_vacant_for(millis(1500));
    restore_the_api(&a);
    lab.wait_until_held_by(&a);

    restart_without_the_api(&a);
    assert!(a.terminate().success());
    assert!(has_none());
    restore_the_api(&a);
    a.start_services("");
    lab.wait_until_held_by(&a);
}

fn kept_addresses_give_way_to_another_node(Cluster { lab, .. }: &Cluster) {
    let [a, b] = lab.each_node();
    restart_without_the_api(&a);
    lab.partition([&a], [&b]);
    b.start_services("");
    wait_until("each side has a holder", || pair().iter().all(|address| lab.answerers(*address).len() == 2));
    lab.heal();
    a.daemon().wait_for_log("another host has");
    lab.wait_until_held_by(&b);
    restore_the_api(&a);
    wait_until_settled(&a, 2);
    assert!(b.terminate().success());
    lab.wait_until_held_by(&a);
}

fn a_takeover_from_a_frozen_node(Cluster { lab, .. }: &Cluster) {
    let [a, b] = lab.each_node();
    b.start_services("");
    wait_until_settled(&b, 2);
    a.freeze();
    lab.wait_until_held_by(&b);
    a.thaw();
    expect_open(lab, &pair(), &[443]);
    for node in [a, b] {
        assert!(node.terminate().success());
    }
    assert_eq!(lab.node("b").nft("list tables"), "", "a node that has stopped is as it was");
}

/// The client is given the route that a router would have learnt.
fn bgp_and_a_routing_table(Cluster { lab, .. }: &Cluster) {
    let b = lab.node("b");
    lab.client().ip(&format!(
        "route add {} via {}\nroute add {} via {}",
        pair()[0],
        b.address(),
        pair()[1],
        b.address6()
    ));
    for flags in ["--route-table 198", "--bgp-as 65000 --bgp-peer 192.0.2.1:65001"] {
        b.start_services(flags);
        b.wait_for_status("this node announces 2 addresses");
        expect_open(lab, &pair(), &[443]);
        b.kill();
        expect_open(lab, &pair(), &[443]);
    }
}

fn the_filter_can_be_turned_off(cluster: &Cluster) {
    let (lab, b) = (&cluster.lab, cluster.lab.node("b"));
    b.start_services("--route-table 198");
    for (ignore, open) in [("true", &PORTS[..]), ("false", &[443])] {
        patch(cluster, json!({ "metadata": { "annotations": { "kube-vip.io/ignore-service-security": ignore } } }));
        expect_open(lab, &pair(), open);
    }
    b.kill();
    b.start_services("--route-table 198 --services-port-filter=false");
    expect_open(lab, &pair(), &PORTS);
    wait_until("the last vipd's table is gone", || b.nft("list tables").is_empty());
}

/// The Service's one endpoint is on the nodes' own network, at port 443.
#[test]
fn kube_proxy_serves_a_services_ports_under_vipd_manager_and_node_ports_only_at_the_nodes_address() {
    const NODE_PORT: u16 = 30_080;
    const HEALTH_CHECK_PORT: u16 = 30_081;
    let address = ipv4(130);
    let cluster = Lab::with_nodes(["a", "b"]).vips([address]).cluster_for_services();
    let lab = &cluster.lab;
    let [a, b] = lab.each_node();
    let _servers = [&a, &b].map(|node| [22, 443].map(|port| node.serve_on((Ipv6Addr::UNSPECIFIED, port))));
    let mut service = load_balancer("web", &[address]);
    service["spec"]["ports"] = json!([{ "name": "first", "port": 8443, "nodePort": NODE_PORT }]);
    service["spec"]["externalTrafficPolicy"] = "Local".into();
    service["spec"]["healthCheckNodePort"] = HEALTH_CHECK_PORT.into();
    cluster.insist("POST", SERVICES, &service);
    cluster.write_kubeconfig("kube-proxy.conf", "admin", lab.router().address());

    for (node, mode) in [(&a, "iptables"), (&b, "nftables")] {
        cluster.add_node_object(node);
        let mut kube_proxy = node.command(kubernetes_program("kube-proxy"));
        kube_proxy.args(["--kubeconfig=kube-proxy.conf", "--proxy-mode", mode]);
        // These would change settings of the real machine's.
        kube_proxy.args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
        node.spawn(kube_proxy.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]));
        let mut manager = node.manager_command(Manager::Vipd, None);
        node.start_daemon(manager.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true")]));
    }
    for node in [&a, &b] {
        cluster.set_endpoints("web", &[node]);
        let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/web";
        cluster.insist("PATCH", slice, &json!({ "ports": [{ "name": "first", "port": 443 }] }));
        lab.wait_until_held_by(node);
        wait_for_within(secs(90), "kube-proxy serves the Service", || answers(lab, address, 8443).then_some(()));
        for port in [22, 443, NODE_PORT, HEALTH_CHECK_PORT] {
            wait_until(&format!("{node} answers on {port}"), || answers(lab, node.address(), port));
            assert!(!answers(lab, address, port), "port {port} is open at the Service's address on {node}");
        }
    }
}
