//! One three-node control plane with Services meets, in turn, the inputs that other scenarios try alone.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Instant;

use serde_json::{Value, json};

use crate::hooks::{RECORD, events};
use crate::lab::*;

const WEB: [IpAddr; 3] = [ipv4(130), ipv4(131), ipv4(132)];

/// The pool covers the gateway, the nodes and the VIP by mistake.
const SETTINGS: &str = "
control-plane: true
kubeconfig: admin.conf
services: true
pool: [192.0.2.1-192.0.2.1, 192.0.2.11-192.0.2.13, 192.0.2.100-192.0.2.100, 192.0.2.130-192.0.2.139]
";

#[test]
fn a_control_plane_with_services_loses_nothing_to_bad_input_and_one_way_faults() {
    let cluster = Lab::with_nodes(["a", "b", "c"]).vips([&[VIP][..], &WEB].concat()).ask_every(millis(50)).cluster();
    let lab = &cluster.lab;
    start(&cluster);
    let (before, since) = (holders(lab), Instant::now());
    let clients = Vec::from_iter(lab.vips().iter().map(|address| lab.client().watching(*address)));
    let api_calls = ApiClient::new(lab.client(), (VIP, API_PORT).into(), &lab.path("ca.crt")).keep_calling();

    services_ask_for_what_is_not_theirs(&cluster);
    reloads_are_mistaken(lab);
    local_users_and_firewalls_interfere(lab);
    only_the_services_ports_are_open(lab);
    api_calls.assert_none_failed();
    drop(api_calls);
    for (client, holder) in clients.iter().zip(&before) {
        client.assert_lost_nothing_since(since);
        assert_eq!(client.servers_since(since), std::slice::from_ref(holder));
    }
    lab.assert_never_two_answerers();

    for deaf in [lab.nodes_other_than(&before[0]).remove(0), before[0].clone()] {
        a_node_receives_nothing(lab, &clients, &deaf);
    }
    the_holder_crashes(lab, &clients);
    only_the_services_ports_are_open(lab);
    cluster.wait_until_lease_names(&holders(lab)[0]);
    for (number, address) in WEB.iter().enumerate() {
        assert_eq!(addresses_of(&cluster, &format!("web-{number}")), [*address]);
    }
}

fn configure(lab: &Lab, more: &str) {
    lab.write("vipd.yaml", format!("{SETTINGS}{more}"));
}

fn start_daemon(node: &Host) {
    node.start_daemon(node.pod_command(vipd_path(), None).args(["run", "--config=vipd.yaml"]).args(RECORD));
}

fn start(cluster: &Cluster) {
    let lab = &cluster.lab;
    configure(lab, &format!("vip: {VIP}"));
    cluster.write_kubeconfig("admin.conf", "admin", VIP);
    for node in lab.nodes() {
        start_daemon(&node);
        cluster.start_api(&node);
        cluster.add_node_object(&node);
        node.wait_until_ready();
    }
    for (number, address) in WEB.iter().enumerate() {
        cluster.add_service(&format!("web-{number}"), &[*address]);
    }
    wait_until("each node has one Service", || {
        lab.node("a").vipd(["move", "--rebalance"]);
        let holders = holders(lab);
        lab.nodes().iter().all(|node| holders[1..].contains(node))
    });
    cluster.wait_until_lease_names(&holders(lab)[0]);
}

/// The nodes that hold the VIP and each Service's address.
fn holders(lab: &Lab) -> Vec<Host> {
    wait_for("each address has one holder", || lab.vips().iter().map(|address| lab.holder_of(*address)).collect())
}

fn addresses_of(cluster: &Cluster, name: &str) -> Vec<IpAddr> {
    let service = cluster.insist("GET", &format!("{SERVICES}/{name}"), &Value::Null);
    let ingress = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
    ingress.map(|entry| entry["ip"].as_str().unwrap().parse().unwrap()).collect()
}

fn services_ask_for_what_is_not_theirs(cluster: &Cluster) {
    let lab = &cluster.lab;
    let mut on_another_link = load_balancer("on-another-link", &[WEB[0]]);
    on_another_link["metadata"]["annotations"]["kube-vip.io/serviceInterface"] = "eth9".into();
    on_another_link["spec"]["ports"][0]["port"] = 25.into();
    let mut on_the_api_port = load_balancer("on-the-api-port", &[VIP]);
    on_the_api_port["spec"]["ports"][0]["port"] = API_PORT.into();
    for (service, reason) in [
        (load_balancer("on-the-gateway", &[lab.router().address()]), "AddressInUse"),
        (load_balancer("on-a-node", &[lab.node("b").address()]), "AddressInUse"),
        (on_the_api_port, "PortInUse"),
        (on_another_link, "LinkIgnored"),
    ] {
        let path = format!("{SERVICES}/{}", service["metadata"]["name"].as_str().unwrap());
        cluster.insist("POST", SERVICES, &service);
        wait_until(&format!("{path} shows {reason}"), || {
            cluster.insist("GET", &path, &Value::Null)["status"]["conditions"].to_string().contains(reason)
        });
    }

    // k3s's ServiceLB lists the nodes in the status. The pool's first free address takes their place.
    let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": 80 }] });
    cluster.insist("POST", SERVICES, &json!({ "metadata": { "name": "k3s" }, "spec": spec }));
    wait_until("k3s has an address", || addresses_of(cluster, "k3s") == [ipv4(133)]);
    let ingress = Value::from_iter(lab.nodes().iter().map(|node| json!({ "ip": node.address() })));
    let status = json!({ "status": { "loadBalancer": { "ingress": ingress } } });
    cluster.insist("PATCH", &format!("{SERVICES}/k3s/status"), &status);
    wait_until("k3s has a free address again", || matches!(addresses_of(cluster, "k3s")[..], [it] if it > WEB[2]));
    cluster.delete_service("k3s");
    cluster.delete_service("on-another-link");
}

fn reloads_are_mistaken(lab: &Lab) {
    let clients_address = lab.client().address();
    for (settings, answer) in [
        (format!("vip: {VIP}\nheartbeat: 18446744073709551615s 1000000000ns"), "heartbeat (vipd.yaml"),
        (format!("vip: [{VIP}, {clients_address}]"), "is in use by another host"),
    ] {
        configure(lab, &settings);
        for node in lab.nodes() {
            node.daemon().signal(Signal::HUP);
            node.daemon().wait_for_log(answer);
        }
    }
    configure(lab, &format!("vip: {VIP}"));
}

fn local_users_and_firewalls_interfere(lab: &Lab) {
    let socket = SocketAddr::from_abstract_name(format!("vipd/{VIP}")).unwrap();
    for node in lab.nodes() {
        let _idle = node.enter(|| [(); 100].map(|()| UnixStream::connect_addr(&socket).unwrap()));
        let saved = lab.write("nftables.conf", format!("flush ruleset\n{}", node.nft("list ruleset")));
        node.run(node.command("nft").args(["--file", &saved])).expect_success();
        assert_eq!(node.status()["groups"][0]["vips"], json!([VIP]));
    }
}

fn only_the_services_ports_are_open(lab: &Lab) {
    let nodes = lab.nodes();
    let _sshd = Vec::from_iter(nodes.iter().map(|node| node.enter(|| TcpListener::bind("0.0.0.0:22").unwrap())));
    let connects = |address, timeout| lab.client().enter(|| TcpStream::connect_timeout(&(address, 22).into(), timeout));
    for address in nodes.iter().map(Host::address).chain([VIP]) {
        connects(address, TIMEOUT).unwrap();
    }
    for address in WEB {
        assert!(connects(address, millis(500)).is_err(), "port 22 is open at {address}");
    }
}

/// Every client ends on another node, and those that were on another node stay with it.
fn a_node_receives_nothing(lab: &Lab, clients: &[Client], deaf: &Host) {
    let before = holders(lab);
    lab.drop_frames(&format!("oifname {deaf}"));
    wait_until(&format!("{deaf} finds itself alone"), || lab.vips().iter().all(|address| deaf.has_address(*address)));
    let since = Instant::now();
    for (client, holder) in clients.iter().zip(&before) {
        let server = wait_for("the client is served", || client.server_since(since));
        assert!(server != *deaf && (server == *holder || holder == deaf), "{holder} lost its client to {server}");
    }
    lab.heal();
    assert_all_is_well(lab, clients);
}

fn the_holder_crashes(lab: &Lab, clients: &[Client]) {
    let holder = holders(lab).remove(0);
    holder.kill();
    wait_until("another node has the VIP", || lab.holder_of(VIP).is_some_and(|node| node != holder));
    start_daemon(&holder);
    assert_all_is_well(lab, clients);
}

/// Each address has one holder, which serves its client, and each node's hook was last told the truth.
fn assert_all_is_well(lab: &Lab, clients: &[Client]) {
    wait_until("the clients and the hooks agree with the link", || {
        let (since, holders) = (Instant::now(), holders(lab));
        let is_told = |node: &Host| events(lab, node).ends_with(if *node == holders[0] { "gained" } else { "lost" });
        let is_served = |(client, holder): (&Client, &Host)| client.server_since(since).as_ref() == Some(holder);
        lab.nodes().iter().all(is_told) && clients.iter().zip(&holders).all(is_served)
    });
    for node in lab.nodes() {
        node.wait_until_ready();
        wait_until(&format!("{node} is settled among three nodes"), || {
            let status = node.services_status();
            status["settled"] == true && status["nodes"][2].is_object()
        });
    }
}
