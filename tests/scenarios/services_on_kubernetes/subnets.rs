//! Nodes that lie on several subnets, and a link that only some of them have.
//!
//! ```text
//!   d  e ── rack, 198.51.100.0/24 ── router ── LAN, 192.0.2.0/24 ── a  b  c
//!                                                                      └──┴── dmz, 203.0.113.0/24 ── client
//! ```

use std::net::Ipv4Addr;

use serde_json::Value;

use super::*;

const IN_LAN: IpAddr = ipv4(130);
const IN_RACK: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 50));
const IN_DMZ: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 50));
const IN_NO_SUBNET: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));
const LOCAL_IN_NO_SUBNET: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 2));
const SUBNETS_LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/vipd-services-subnets";
const FLAGS: &str = "--config vipd.yaml";
/// As the DMZ's pool comes first, that link has a third leader that may write to the Services.
const SETTINGS: &str = "
lease-duration: 6s
lease-renew-deadline: 3s
pools:
  - {name: dmz, addresses: 203.0.113.2-203.0.113.60}
  - {name: lan, addresses: 192.0.2.128/28}
  - {name: rack, addresses: 198.51.100.48/28}
  - {name: routed, addresses: 198.18.0.0/24}
";

#[test]
fn each_address_is_served_in_its_own_subnet() {
    let cluster =
        Lab::with_nodes(["a", "b", "c", "d", "e"]).vips([IN_LAN]).ask_every(millis(50)).cluster_for_services();
    let lab = &cluster.lab;
    let [_, b, c, d, e] = lab.each_node();
    lab.write("vipd.yaml", SETTINGS);
    lab.add_lan("rack", [lab.router(), &d, &e]);
    lab.router().ip("address add 198.51.100.1/24 dev rack");
    for (node, number) in [(&d, 14), (&e, 15)] {
        node.ip(&format!(
            "link del dev eth0\naddress add 198.51.100.{number}/24 dev rack\nroute add default via 198.51.100.1"
        ));
    }
    lab.add_lan("dmz", [lab.client(), &b, &c]);
    for (host, number) in [(lab.client(), 2), (&b, 12), (&c, 13)] {
        host.ip(&format!("address add 203.0.113.{number}/24 dev dmz"));
    }
    steps![&cluster;
        each_address_has_one_holder_that_is_attached_to_its_subnet,
        one_node_writes_and_nothing_is_written_to_a_service_at_rest,
        a_link_that_the_lans_leader_lacks_fails_over_and_respects_other_hosts,
        another_subnet_takes_over_from_one_that_is_lost,
    ];
}

#[track_caller]
fn wait_until_on_one_of(lab: &Lab, address: IpAddr, names: &[&str]) -> Host {
    let is_named = |holder: &Host| names.contains(&holder.name());
    wait_for(&format!("one of {names:?} alone has {address}"), || sole_holder(lab, address).filter(is_named))
}

fn writers(nodes: &[Host]) -> Vec<&Host> {
    nodes.iter().filter(|node| node.services_status()["leading"] == true).collect()
}

fn each_address_has_one_holder_that_is_attached_to_its_subnet(cluster: &Cluster) {
    let lab = &cluster.lab;
    let [a, b, c, d, e] = lab.each_node();
    for (name, address) in [("rack", IN_RACK), ("routed", IN_NO_SUBNET)] {
        cluster.add_service(name, &[address]);
    }
    // The rack's leader is the first, and the LAN's is the node without the DMZ.
    [&d, &e].iter().for_each(|node| drop(node.start_services(FLAGS)));
    wait_until_on_one_of(lab, IN_NO_SUBNET, &["d", "e"]);
    a.start_services(FLAGS).wait_for_log("this node is now the leader");
    [&b, &c].iter().for_each(|node| drop(node.start_services(FLAGS)));
    [&b, &c].iter().for_each(|node| wait_until_settled(node, 2));
    for (name, address) in [("lan", IN_LAN), ("dmz", IN_DMZ)] {
        cluster.add_service(name, &[address]);
    }
    cluster.add_local_service("local", LOCAL_IN_NO_SUBNET);
    cluster.set_endpoints("local", &[&c]);

    lab.client().watching(IN_LAN).wait_until_served_by(&wait_until_on_one_of(lab, IN_LAN, &["a", "b", "c"]));
    lab.client().watching(IN_RACK).wait_until_served_by(&wait_until_on_one_of(lab, IN_RACK, &["d", "e"]));
    lab.client().watching(IN_DMZ).wait_until_served_by(&wait_until_on_one_of(lab, IN_DMZ, &["b", "c"]));
    wait_until_on_one_of(lab, IN_NO_SUBNET, &["d", "e"]);
    wait_until_on_one_of(lab, LOCAL_IN_NO_SUBNET, &["c"]);
    a.wait_for_status("left to the nodes of another subnet or link");
    for node in lab.nodes() {
        wait_until(&format!("{node} doubts only the pool that lies in no node's subnet"), || {
            let problems = node.services_status()["problems"].take();
            problems.as_array().unwrap().len() == 1 && problems.to_string().contains("subnets: routed\"")
        });
    }
}

fn one_node_writes_and_nothing_is_written_to_a_service_at_rest(cluster: &Cluster) {
    let lab = &cluster.lab;
    let read = |name: &str| cluster.insist("GET", &format!("{SERVICES}/{name}"), &Value::Null);
    let services =
        [("lan", IN_LAN), ("rack", IN_RACK), ("dmz", IN_DMZ), ("routed", IN_NO_SUBNET), ("local", LOCAL_IN_NO_SUBNET)];
    let at_rest = services.map(|(name, address)| {
        let holds = format!("{} holds {address}", sole_holder(lab, address).unwrap());
        wait_for(&format!("{name} says that {holds}"), || {
            Some(read(name)).filter(|service| service["status"]["conditions"].to_string().contains(&holds))
        })
    });
    for _ in 0..2 {
        let version = || cluster.insist("GET", SUBNETS_LEASE, &Value::Null)["metadata"]["resourceVersion"].take();
        let before = version();
        wait_until("another leader asks the rack's for a sign of life", || version() != before);
    }
    assert_eq!(services.map(|(name, _)| read(name)), at_rest);
    assert!(matches!(writers(&lab.nodes())[..], [writer] if ["d", "e"].contains(&writer.name())));
}

fn a_link_that_the_lans_leader_lacks_fails_over_and_respects_other_hosts(cluster: &Cluster) {
    let (lab, clients_own) = (&cluster.lab, IpAddr::from([203, 0, 113, 2]));
    cluster.add_service("typo", &[clients_own]);
    lab.node("b").wait_for_status("answers for it");
    assert_eq!(sole_holder(lab, clients_own), None);
    cluster.delete_service("typo");

    let first = wait_until_on_one_of(lab, IN_DMZ, &["b", "c"]);
    let second = lab.node(if first.name() == "b" { "c" } else { "b" });
    first.set_port("dmz", "nomaster");
    lab.client().watching(IN_DMZ).wait_until_served_by(&second);
    first.set_port("dmz", "master dmz");
    wait_until_on_one_of(lab, IN_DMZ, &["b", "c"]);
}

fn another_subnet_takes_over_from_one_that_is_lost(cluster: &Cluster) {
    let lab = &cluster.lab;
    let [a, b, c, d, e] = lab.each_node();
    [d, e].iter().for_each(Host::kill_everything);
    wait_until_on_one_of(lab, IN_NO_SUBNET, &["a", "b", "c"]);
    let survivors = [a, b, c];
    wait_until("one of them writes", || writers(&survivors).len() == 1);
    assert!(survivors.iter().all(|node| !node.has_address(IN_RACK)));
}
