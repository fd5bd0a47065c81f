//! What the real kubectl shows of the Services, and how vipd follows what it does to Nodes.

use super::*;
use crate::monitoring::wait_for_metric;
use crate::routed::router::{Bird, Neighbour, Router};

const FLAGS: &str = "--follow-cordon --metrics-address :2112";
const BGP: &str = "--bgp-as 65000 --bgp-peer 192.0.2.1:65001";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const WEB: [u8; 6] = [130, 131, 132, 133, 134, 135];

#[test]
fn kubectl_shows_where_each_address_is_and_unfit_nodes_are_emptied() {
    let cluster = Lab::with_nodes(["a", "b", "c"]).ask_every(secs(60)).cluster_for_services();
    cluster.write_kubeconfig("admin.conf", "admin", cluster.lab.router().address());
    // It has no right to update a Service, only its status.
    cluster.grant(json!([
        Cluster::lease_rule(&["get", "list", "watch", "create", "update"]),
        { "apiGroups": ["", "discovery.k8s.io"], "resources": ["*"], "verbs": ["get", "list", "watch"] },
        { "apiGroups": [""], "resources": ["services/status"], "verbs": ["update"] },
        { "apiGroups": [""], "resources": ["events"], "verbs": ["create"] },
    ]));
    cluster.lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    WEB.iter().for_each(|host| cluster.add_service(&format!("web-{host}"), &[ipv4(*host)]));

    services_are_served_and_each_move_is_explained(&cluster);
    services_without_traffic_say_why(&cluster);
    unfit_nodes_are_emptied(&cluster);
    a_daemon_under_the_wrong_name_says_so(&cluster);
    by_bgp(&cluster);
}

#[track_caller]
fn kubectl(cluster: &Cluster, arguments: &str) -> String {
    let router = cluster.lab.router();
    let mut command = router.command(kubernetes_program("kubectl"));
    command.args(["--kubeconfig=admin.conf", "--cache-dir=kubectl-cache"]).args(arguments.split_whitespace());
    router.run(&mut command).expect_success()
}

fn get(cluster: &Cluster, name: &str) -> Value {
    cluster.insist("GET", &format!("{SERVICES}/{name}"), &Value::Null)
}

#[track_caller]
fn wait_until_shown(cluster: &Cluster, name: &str, words: &[&str]) {
    wait_until(&format!("{name} shows {words:?}"), || {
        let annotation = get(cluster, name)["metadata"]["annotations"]["vipd/status"].to_string();
        words.iter().all(|word| annotation.contains(word))
    });
}

fn held_by(node: &Host) -> Vec<u8> {
    WEB.into_iter().filter(|host| node.has_address(ipv4(*host))).collect()
}

fn set_network_unavailable(cluster: &Cluster, node: &Host, status: &str) {
    let patch = json!({ "status": { "conditions": [{ "type": "NetworkUnavailable", "status": status }] } });
    cluster.insist("PATCH", &format!("/api/v1/nodes/{node}/status"), &patch);
}

/// Waits until each of these addresses is on one of `others`, and its Service says where and why.
#[track_caller]
fn wait_until_moved(cluster: &Cluster, hosts: &[u8], others: &[Host], why: &str) {
    assert!(!hosts.is_empty());
    for host in hosts {
        let holder = wait_for("another node has it", || others.iter().find(|node| node.has_address(ipv4(*host))));
        wait_until_shown(cluster, &format!("web-{host}"), &[&format!("{} is on {holder} since", ipv4(*host)), why]);
    }
}

fn services_are_served_and_each_move_is_explained(cluster: &Cluster) {
    let lab = &cluster.lab;
    lab.nodes().iter().for_each(|node| drop(node.start_services(FLAGS)));
    kubectl(
        cluster,
        &format!(
            "wait --for=condition=vipd/Served --timeout=30s service/web-{}",
            WEB.map(|it| it.to_string()).join(" service/web-")
        ),
    );
    assert_eq!(lab.nodes().iter().map(|node| held_by(node).len()).sum::<usize>(), WEB.len());

    let lost =
        lab.nodes().into_iter().max_by_key(|node| (held_by(node).len(), node.services_status()["leading"] == true));
    let lost = lost.unwrap();
    let (hosts, why) = (held_by(&lost), format!("{lost} fell silent"));
    lost.cut_off();
    wait_until_moved(cluster, &hosts, &lab.nodes_other_than(&lost), &why);
    hosts.iter().for_each(|host| cluster.wait_for_event(&format!("web-{host}"), &why));
    let describe = || kubectl(cluster, &format!("describe service web-{}", hosts[0]));
    assert!(describe().contains("Moved"));
    kubectl(cluster, "delete --raw /api/v1/namespaces/default/events");
    let described = describe();
    lab.note(&described);
    assert!(described.contains(&format!("({why})")) && !described.contains("Moved"), "{described}");

    lost.power_off();
    lost.power_on();
    lost.start_services(FLAGS);
}

fn services_without_traffic_say_why(cluster: &Cluster) {
    let (lab, [a, b, _]) = (&cluster.lab, cluster.lab.each_node());
    lab.client().ip(&format!("address add {}/24 dev eth0", ipv4(140)));
    cluster.add_service("printer", &[ipv4(140)]);
    cluster.add_local_service("far", ipv4(141));
    cluster.set_endpoints("far", &[lab.client()]);
    cluster.add_local_service("first", ipv4(142));
    cluster.set_endpoints("first", &[&a]);
    let mut second = load_balancer("second", &[ipv4(142)]);
    second["spec"]["ports"][0]["port"] = 25.into();
    second["spec"]["externalTrafficPolicy"] = "Local".into();
    cluster.insist("POST", SERVICES, &second);
    cluster.set_endpoints("second", &[&b]);

    let mac = lab.client().mac().to_string();
    let faults = [
        ("printer", "ForeignHost", &*mac),
        ("far", "NoNode", "its endpoints are on client"),
        ("second", "EndpointsElsewhere", "with default/first, which has it on a"),
    ];
    for (name, reason, words) in faults {
        wait_until_shown(cluster, name, &[words]);
        let condition = &get(cluster, name)["status"]["conditions"][0];
        assert_eq!([&condition["status"], &condition["reason"]], ["False", reason]);
        cluster.wait_for_event(name, words);
        wait_for_metric(&b, &format!("vipd_services_unserved{{reason=\"{reason}\"}} 1"));
    }
    b.wait_for_findings(&["service_not_served"]).assert_says(&faults.map(|(_, _, words)| words));
    cluster.wait_for_event("first", "a holds");
    assert_writes_end(cluster);

    lab.client().ip(&format!("address delete {}/24 dev eth0", ipv4(140)));
    kubectl(cluster, "wait --for=condition=vipd/Served --timeout=30s service/printer");
    kubectl(cluster, "delete service printer far second");
}

fn unfit_nodes_are_emptied(cluster: &Cluster) {
    let [a, b, c] = cluster.lab.each_node();
    let all_on = |node: &Host| wait_until(&format!("{node} has every address"), || held_by(node) == WEB);
    kubectl(cluster, &format!("label node a {EXCLUDED}=false"));
    kubectl(cluster, "taint node b ToBeDeletedByClusterAutoscaler=1:NoSchedule");
    set_network_unavailable(cluster, &c, "True");
    all_on(&a);
    b.wait_for_status("the Node b has the taint ToBeDeletedByClusterAutoscaler");

    set_network_unavailable(cluster, &c, "False");
    kubectl(cluster, "cordon a");
    wait_until_moved(cluster, &WEB, std::slice::from_ref(&c), "(a is cordoned)");
    assert!(a.has_address(ipv4(142)), "no other node has the endpoints of `first`");

    // Only unfit nodes are left, and they are better than none.
    kubectl(cluster, &format!("label node c {EXCLUDED}="));
    wait_until_moved(cluster, &WEB, &[a.clone(), b.clone()], "(c has the label");
    kubectl(cluster, "delete node c");
    c.wait_for_findings(&["no_node"]).assert_says(&["the Node c was deleted"]);
    assert!(held_by(&c).is_empty() && c.services_status()["excluded"] == true);
    kubectl(cluster, "uncordon a");
    kubectl(cluster, "taint node b ToBeDeletedByClusterAutoscaler-");
    cluster.add_node_object(&c);
}

fn a_daemon_under_the_wrong_name_says_so(cluster: &Cluster) {
    let [a, _, c] = cluster.lab.each_node();
    assert!(c.terminate().success());
    let daemon = c.start_services("--node-name a");
    let advice = "The Node c has this machine's address: set --node-name c";
    daemon.wait_for_log(advice);
    c.wait_for_status(advice);
    c.wait_for_findings(&["same_name", "wrong_node"]).assert_says(&[advice]);
    a.daemon().wait_for_log("both run under the name a");
}

fn by_bgp(cluster: &Cluster) {
    let (lab, [a, b, c]) = (&cluster.lab, cluster.lab.each_node());
    let (web, local) = (ipv4(WEB[0]), ipv4(142));
    let condition = |name| get(cluster, name)["status"]["conditions"][0]["status"].clone();
    assert!([&a, &b, &c].iter().all(|node| node.terminate().success()));

    // The router has no session with the leader, so only `b` knows that the addresses are announced.
    let router = Router::start(lab, &Bird, &[&b, &c].map(|node| Neighbour::at(node.address())));
    let wait_for_announcers = |address, nodes: &[&Host]| {
        wait_until(&format!("{nodes:?} announce {address}"), || {
            router.announcers(lab, address).iter().eq(nodes.iter().copied())
        });
    };
    a.start_services(BGP);
    wait_until_shown(cluster, "web-130", &["a does not, as it has no BGP session"]);
    assert_eq!(condition("web-130"), "False");
    b.start_services(BGP);
    kubectl(cluster, "wait --for=condition=vipd/Served --timeout=30s service/web-130");
    wait_for_announcers(web, &[&b]);
    wait_until_shown(cluster, "web-130", &["is routed to b"]);
    wait_until_shown(cluster, "first", &["its endpoints are on a, where no vipd announces"]);

    // An unfit node keeps its routes until a fit one has them too.
    set_network_unavailable(cluster, &b, "True");
    b.wait_for_status("so it announces only what no other node may");
    c.start_services(BGP);
    cluster.set_endpoints("first", &[&b]);
    wait_for_announcers(web, &[&c]);
    wait_for_announcers(local, &[&b]);
    wait_until_shown(cluster, "first", &["is routed to b"]);
    // A node takes back only what its watch has shown it.
    wait_until("b has seen its own write", || {
        let services = b.services_status()["services"].take();
        services.as_array().unwrap().iter().any(|it| it["name"] == "default/first" && it["problem"].is_null())
    });
    assert!(b.terminate().success());
    wait_until("first is not shown as served", || condition("first") != "True");
}
