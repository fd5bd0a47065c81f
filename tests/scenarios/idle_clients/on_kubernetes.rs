//! A client-go watch, balanced connections, and Services behind the real kube-proxy. They share one cluster, as API
//! servers are slow to start.

use std::io::{ErrorKind, Read};

use serde_json::json;

use super::lists::ListedClients;
use super::*;
use crate::commands::group;

/// A Service with the policy `Cluster`, whose connections kube-proxy masquerades, and one with `Local`.
const CLUSTER_SERVICE: [IpAddr; 2] = [ipv4(130), ipv6(130)];
const LOCAL_SERVICE: [IpAddr; 2] = [ipv4(131), ipv6(131)];
const SERVICE_PORT: u16 = 80;

#[test]
fn watches_and_the_clients_of_services_follow_a_move_and_a_power_loss() {
    let flags = ["--control-plane", "--kubeconfig=vip.conf", "--balance"];
    let cluster = Lab::with_nodes(["a", "b"]).flags(flags).cluster();
    let lab = &cluster.lab;
    let ([a, b], hosts) = (lab.each_node(), outside_hosts(lab));
    for node in [&a, &b] {
        cluster.start_api_for_services(node);
        cluster.add_node_object(node);
    }
    cluster.admit_services_daemons(VIP);

    lab.note("=== a control plane");
    watches_and_balanced_connections_follow(&cluster, &hosts);
    assert!(a.terminate().success());
    b.power_on();
    // From here on no daemon keeps the VIP, and only a has an API server.
    a.ip(&format!("address replace {VIP}/32 dev eth0"));
    lab.note("=== Services");
    the_clients_of_services_follow(&cluster, &hosts);
}

fn watches_and_balanced_connections_follow(cluster: &Cluster, hosts: &[Host]) {
    let lab = &cluster.lab;
    let [a, b] = lab.each_node();
    lab.start_with_holder(&a);
    for node in [&a, &b] {
        wait_until(&format!("{node} is ready to balance"), || group(node)["balancer"]["active"] == true);
    }
    cluster.add_default_service_account();
    let informer = Informer::start(cluster, lab.client(), &cluster.write_kubeconfig("admin.conf", "admin", VIP));

    let listed_on_a = ListedClients::record(&a, (VIP, API_PORT).into());
    let power_loss = || {
        listed_on_a.wait_for_clients_of(&b);
        b.power_off();
        lab.wait_until_held_by(&a);
    };
    let faults: [(&Host, &dyn Fn()); 2] = [(&a, &|| move_to(lab, &a, &b)), (&b, &power_loss)];
    for (holder, fault) in faults {
        let connections = Vec::from_iter(hosts.iter().map(|host| connect_to_api(lab, host)));
        assert!(group(holder)["balancer"]["connections"].as_u64().unwrap() >= hosts.len() as u64);
        fault();

        let pod = cluster.add_gated_pod();
        // Left to itself, client-go finds the connection dead 30 s after its last event.
        wait_for_within(secs(20), "the watch has the next event", || informer.has_seen(&pod).then_some(()));
        for (host, mut connection) in hosts.iter().zip(connections) {
            let end = connection.read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(end, Err(ErrorKind::ConnectionReset), "on {host}");
            connect_to_api(lab, host);
        }
    }
}

/// A connection through the VIP, on which a request has been answered.
fn connect_to_api(lab: &Lab, host: &Host) -> ApiConnection {
    let mut connection = ApiClient::new(host, (VIP, API_PORT).into(), &lab.path("ca.crt")).connect().unwrap();
    ApiClient::request(&mut connection).unwrap();
    connection
}

/// kube-proxy forwards these connections to pods, so the nodes have them in conntrack and have no sockets for them.
fn the_clients_of_services_follow(cluster: &Cluster, hosts: &[Host]) {
    let lab = &cluster.lab;
    let [a, b] = lab.each_node();
    let pods = [(&a, "pod-on-a"), (&b, "pod-on-b"), (lab.router(), "pod-elsewhere")];
    let pods = pods.map(|(node, name)| lab.add_host_behind(node, name));
    let ([on_a, on_b, elsewhere], _servers) = (&pods, start_servers(&pods));
    add_service(cluster, "Cluster", CLUSTER_SERVICE, &[Endpoint { pod: elsewhere, node: "elsewhere" }]);
    add_service(
        cluster,
        "Local",
        LOCAL_SERVICE,
        &[Endpoint { pod: on_a, node: "a" }, Endpoint { pod: on_b, node: "b" }],
    );

    let addresses = [CLUSTER_SERVICE, LOCAL_SERVICE].concat();
    a.start_services("");
    wait_until("a has every address", || addresses.iter().all(|address| a.has_address(*address)));
    b.start_services("");
    for node in [&a, &b] {
        cluster.start_kube_proxy(node, VIP);
        wait_until(&format!("{node} forwards every address, and knows the other node"), || {
            let (rules, nodes) = (node.nft("list ruleset"), node.services_status()["nodes"].take());
            let is_forwarded = |address| rules.contains(&format!("{address} . tcp . {SERVICE_PORT} : goto external"));
            addresses.iter().all(is_forwarded) && nodes.as_array().unwrap().len() == 2
        });
    }
    let [masqueraded, direct] =
        [CLUSTER_SERVICE, LOCAL_SERVICE].map(|service| connect(hosts, &service.map(|it| (it, SERVICE_PORT).into())));

    a.vipd(["drain"]).expect_success();
    assert_served_in_turn(&direct, &[on_a, on_b]);
    assert_served_in_turn(&masqueraded, &[elsewhere; 2]);

    a.vipd(["undrain"]).expect_success();
    a.wait_until_replicated(masqueraded.len() + direct.len());
    b.power_off();
    assert_served_in_turn(&direct, &[on_a, on_b, on_a]);
    assert_served_in_turn(&masqueraded, &[elsewhere; 3]);
}

struct Endpoint<'a> {
    pod: &'a Host,
    node: &'a str,
}

/// A dual-stack Service that is named for its `externalTrafficPolicy`, and its EndpointSlices.
fn add_service(cluster: &Cluster, policy: &str, addresses: [IpAddr; 2], endpoints: &[Endpoint]) {
    let name = policy.to_lowercase();
    let mut service = load_balancer(&name, &addresses);
    service["spec"]["externalTrafficPolicy"] = policy.into();
    cluster.insist("POST", SERVICES, &service);
    for (index, family) in ["IPv4", "IPv6"].into_iter().enumerate() {
        let endpoint = |Endpoint { pod, node }: &Endpoint| {
            let conditions = json!({ "ready": true, "serving": true });
            json!({ "addresses": [cluster.lab.addresses_behind(pod)[index]], "nodeName": node, "conditions": conditions })
        };
        let slice = json!({
            "metadata": { "name": format!("{name}-{index}"), "labels": { "kubernetes.io/service-name": name } },
            "addressType": family,
            "endpoints": Vec::from_iter(endpoints.iter().map(endpoint)),
            "ports": [{ "name": "", "port": PORT }],
        });
        cluster.insist("POST", SLICES, &slice);
    }
}
