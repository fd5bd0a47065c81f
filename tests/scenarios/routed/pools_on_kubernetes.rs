//! Pools on a link, by BGP and both ways in one process, with a router for each rack. All is set in the ConfigMap.

use std::time::Instant;

use serde_json::{Value, json};

use super::router::Bird;
use super::*;

const ON_LINK: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 130));
const BOTH: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 140));
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const FLAGS: &str = "--config-map default/vipd --config vipd.yaml";
const PEERS: &str = "
bgp-peers:
  - {name: tor-a, address: 192.0.2.1, as: 65001, local-as: 65000, node-selector: rack=a, password-key: a, graceful-restart: 60s}
  - {name: tor-b, address: 192.0.2.2, as: 65001, local-as: 65001, node-selector: rack=b}";

struct Racks {
    cluster: Cluster,
    tor_a: Router,
    /// It is in the AS of its nodes, so it is sent their local preference.
    tor_b: Router,
}

impl Racks {
    /// Each argument is what its pool says beside its name and addresses.
    fn set_pools(&self, on_link: &str, routed: &str, both: &str) {
        let document = format!(
            "pools:
  - {{name: lan, addresses: {ON_LINK}, {on_link}}}
  - {{name: edge, addresses: 203.0.113.1-203.0.113.2, {routed}}}
  - {{name: dual, addresses: {BOTH}, {both}}}{PEERS}"
        );
        let object = json!({ "metadata": { "name": "vipd" }, "data": { "vipd.yaml": document } });
        self.cluster.put(&format!("{CONFIG_MAPS}/vipd"), &object);
        self.cluster.lab.note(format!("* the pools are now {on_link}; {routed}; {both}"));
    }

    fn set_rack(&self, node: &Host, rack: &str) {
        let labels = json!({ "metadata": { "labels": { "rack": rack } } });
        self.cluster.insist("PATCH", &format!("/api/v1/nodes/{node}"), &labels);
    }

    #[track_caller]
    fn wait_for_routes(&self, router: &Router, address: IpAddr, nodes: &[&Host]) {
        wait_until(&format!("{nodes:?} announce {address} to {}", router.host), || {
            router.announcers(&self.cluster.lab, address).iter().eq(nodes.iter().copied())
        });
    }

    #[track_caller]
    fn wait_for_one_answerer(&self, address: IpAddr) -> Host {
        wait_for(&format!("one node answers for {address}"), || self.cluster.lab.holder_of(address))
    }
}

#[test]
fn pools_are_announced_on_the_link_by_bgp_or_both_and_edits_lose_no_route() {
    let cluster = Lab::with_nodes(["a", "b"]).vips([ON_LINK, BOTH]).ask_every(millis(50)).cluster_for_services();
    let resources = ["services", "services/status", "endpointslices", "leases", "nodes", "configmaps", "secrets"];
    let groups = ["", "discovery.k8s.io", "coordination.k8s.io"];
    cluster.grant(json!([{ "apiGroups": groups, "resources": resources, "verbs": ["*"] }]));
    cluster.insist("POST", CONFIG_MAPS, &json!({ "metadata": { "name": "vipd" } }));
    let (lab, nodes) = (&cluster.lab, cluster.lab.nodes());
    lab.write("vipd.yaml", "services-reserved: 192.0.2.8");
    let with_password = |node: &Host| Neighbour { password: Some("sesame"), ..Neighbour::at(node.address()) };
    let tor_a = Router::start(lab, &Bird, &Vec::from_iter(nodes.iter().map(with_password)));
    let internal = Neighbour { asn: router::ROUTER_AS, ..Neighbour::at(lab.node("b").address()) };
    let tor_b = Router::start_on(lab.client(), lab, &Bird, &[internal]);
    let racks = Racks { cluster, tor_a, tor_b };

    each_rack_gets_its_nodes_routes(&racks);
    let log = RouteLog::start(&racks.tor_a.host);
    attributes_and_recipients_change_in_place(&racks);
    a_relabelled_node_changes_routers(&racks);
    the_link_can_be_left_and_come_back_to(&racks);
    a_reload_reads_the_password_again(&racks);
    let sessions = &racks.cluster.lab.node("a").services_status()["routing"]["sessions"];
    assert!(sessions[0]["times_established"] == 1 && sessions[1].is_null(), "{sessions}");
    a_spare_takes_over_both_ways(&racks);
    log.assert_never_deleted(&[ROUTED, BOTH]);

    assert!(nodes.iter().all(|node| node.terminate().success()));
    [ROUTED, BOTH].into_iter().for_each(|address| racks.wait_for_routes(&racks.tor_a, address, &[]));
}

fn each_rack_gets_its_nodes_routes(racks @ Racks { cluster, tor_a, tor_b }: &Racks) {
    let [a, b] = cluster.lab.each_node();
    racks.set_pools("announce: link", "bgp: {communities: '65000:1', local-preference: 200}", "announce: both");
    for (name, address) in [("lan", ON_LINK), ("edge", ROUTED), ("dual", BOTH)] {
        cluster.add_service(name, &[address]);
    }
    for node in [&a, &b] {
        cluster.add_node_object(node);
        racks.set_rack(node, node.name());
        node.start_services(FLAGS);
    }
    a.wait_for_status("under \"a\" in the Secret default/vipd");
    let secret = json!({ "metadata": { "name": "vipd" }, "stringData": { "a": "sesame\n" } });
    cluster.insist("POST", "/api/v1/namespaces/default/secrets", &secret);

    for address in [ROUTED, BOTH] {
        racks.wait_for_routes(tor_a, address, &[&a]);
        racks.wait_for_routes(tor_b, address, &[&b]);
    }
    let path = tor_b.wait_for_path(ROUTED);
    assert_eq!((path.communities, path.local_preference), (vec!["65000:1".into()], Some(200)));
    [ON_LINK, BOTH].into_iter().for_each(|address| drop(racks.wait_for_one_answerer(address)));
    assert!(tor_a.paths(ON_LINK).is_empty() && tor_a.wait_for_path(BOTH).communities.is_empty());
    assert!(a.has_address(ROUTED) && b.has_address(ROUTED) && a.has_address(BOTH) != b.has_address(BOTH));
    wait_until("the Service shows both ways", || {
        let service = cluster.insist("GET", &format!("{SERVICES}/dual"), &Value::Null);
        let shown = service["metadata"]["annotations"]["vipd/status"].to_string();
        shown.contains("192.0.2.140 is on") && shown.contains("192.0.2.140 is routed to")
    });
    assert!(!a.daemon().log().contains("sesame") && !a.status().to_string().contains("sesame"));
}

fn attributes_and_recipients_change_in_place(racks @ Racks { tor_a, tor_b, .. }: &Racks) {
    let for_each = "bgp: [{peers: tor-b, med: 7}, {communities: [no-export, '65000:2']}]";
    racks.set_pools("announce: link", for_each, "announce: both, bgp: {peers: tor-a}");
    wait_until("each router has its own attributes", || {
        tor_a.wait_for_path(ROUTED).communities == ["65000:2", "65535:65281"]
            && tor_b.wait_for_path(ROUTED).med == Some(7)
    });
    assert!(tor_b.wait_for_path(ROUTED).communities.is_empty());
    racks.wait_for_routes(tor_b, BOTH, &[]);
}

fn a_relabelled_node_changes_routers(racks @ Racks { cluster, tor_a, tor_b }: &Racks) {
    let [a, b] = cluster.lab.each_node();
    racks.set_rack(&b, "a");
    racks.wait_for_routes(tor_a, ROUTED, &[&a, &b]);
    racks.wait_for_routes(tor_b, ROUTED, &[]);
    cluster.lab.assert_never_two_answerers();
}

fn the_link_can_be_left_and_come_back_to(racks @ Racks { cluster, tor_a, .. }: &Racks) {
    let [a, b] = cluster.lab.each_node();
    racks.set_pools("announce: bgp", "announce: bgp", "announce: bgp");
    racks.wait_for_routes(tor_a, ON_LINK, &[&a, &b]);
    for node in [&a, &b] {
        wait_until(&format!("{node} has both addresses on lo"), || {
            node.ip("-brief address show dev lo").matches(" 192.0.2.1").count() == 2
        });
        wait_until(&format!("{node} has left the election"), || node.services_status()["nodes"] == json!([]));
    }
    // With no election, the Lease's holder gives out the address.
    let mut service = load_balancer("late", &[ROUTED]);
    service["metadata"]["annotations"] = json!({ "vipd/pool": "edge" });
    cluster.insist("POST", SERVICES, &service);
    racks.wait_for_routes(tor_a, "203.0.113.2".parse().unwrap(), &[&a, &b]);

    racks.set_pools("announce: link", "announce: bgp", "announce: both");
    racks.wait_for_routes(tor_a, ON_LINK, &[]);
    for node in [&a, &b] {
        wait_until(&format!("{node} is in the election"), || node.services_status()["nodes"][1].is_object());
        assert!(!node.ip("-brief address show dev lo").contains(" 192.0.2.1"));
    }
    [ON_LINK, BOTH].into_iter().for_each(|address| drop(racks.wait_for_one_answerer(address)));
}

fn a_reload_reads_the_password_again(Racks { cluster, .. }: &Racks) {
    let a = cluster.lab.node("a");
    let reads = || a.daemon().log().matches("of the ConfigMap default/vipd").count();
    let before = reads();
    cluster.lab.write("vipd.yaml", "services-reserved: 192.0.2.9");
    reload(&a.daemon());
    wait_until("the new cache has listed the Services", || reads() > before && a.services_status()["count"] == 4);
    cluster.delete_service("late");
    wait_until("the new cache is in force", || !a.has_address("203.0.113.2".parse().unwrap()));
}

fn a_spare_takes_over_both_ways(racks @ Racks { cluster, tor_a, .. }: &Racks) {
    let (holder, since) = (racks.wait_for_one_answerer(BOTH), Instant::now());
    let (old, new) = (holder.daemon(), holder.start_services(FLAGS));
    new.wait_for_log("waits as a spare");
    assert!(old.terminate().success());
    new.wait_for_log("BGP session established");
    wait_until("the spare is in the election", || holder.services_status()["nodes"][1].is_object());
    let [a, b] = cluster.lab.each_node();
    racks.wait_for_routes(tor_a, BOTH, &[&a, &b]);
    assert!(holder.has_address(ROUTED));
    let rounds = cluster.lab.observer().rounds_since(since);
    assert!(rounds.iter().all(|round| round.vip != BOTH || round.answerers == [holder.mac()]));
}
