//! Services are created, changed, shared and deleted, with the rights of `vipd manifest rbac` and no others.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use super::*;

const POOLS: &str = "--pool=192.0.2.110-192.0.2.113,2001:db8::6e,race=192.0.2.130-192.0.2.169";
const LEASE_FLAG: &str = "--lease=kube-system/plndr-cp-lock";

fn start_cluster(nodes: &[&str], flags: &[&str]) -> Cluster {
    let flags = [&["--services", POOLS, LEASE_FLAG], flags].concat();
    let cluster = cluster(Lab::with_nodes(nodes.to_vec()).flags(flags.clone()).flags(["--kubeconfig=vip.conf"]));
    let lab = &cluster.lab;
    grant_generated_roles(&cluster, &[&["--vip=192.0.2.100"], &flags[..]].concat());
    for node in lab.nodes() {
        cluster.add_node_object(&node);
    }
    cluster
}

fn start_on_link() -> Cluster {
    let cluster = start_cluster(&["a", "b", "c"], &[]);
    (110..=113).map(ipv4).chain([ipv6(110)]).for_each(|address| cluster.lab.observer().watch(address));
    for node in cluster.lab.nodes() {
        node.start_pod(&[]);
    }
    cluster
}

#[test]
fn services_are_created_changed_shared_and_deleted() {
    let cluster = start_on_link();
    let lab = &cluster.lab;
    let dual = json!({ "spec": { "ipFamilyPolicy": "RequireDualStack" } });
    let web = LoadBalancer::create(&cluster, "x", "web", 80, dual);
    web.wait_until_at(&[ipv4(110), ipv6(110)]);
    holder(lab, ipv6(110));

    // Another namespace needs the key, and deleting one Service does not disturb the other.
    let (first, since) = (holder(lab, ipv4(110)), Instant::now());
    let mail = LoadBalancer::create(&cluster, "y", "mail", 25, asking(ipv4(110)));
    mail.wait_for_problem("AddressInUse");
    for service in [&web, &mail] {
        service.patch(json!({ "metadata": { "annotations": { "metallb.io/allow-shared-ip": "front" } } }));
    }
    mail.wait_until_at(&[ipv4(110)]);
    web.delete();
    wait_until_gone(lab, ipv6(110));
    assert_stayed(lab, ipv4(110), &first, since);

    mail.patch(asking(ipv4(113)));
    mail.wait_until_at(&[ipv4(113)]);
    holder(lab, ipv4(113));
    wait_until_gone(lab, ipv4(110));

    follow_endpoints_and_labels(&cluster, &mail, ipv4(113));
    borrow_the_vip(&cluster);
    exhaust_the_pool(&cluster, mail);
    race(&cluster);
}

fn follow_endpoints_and_labels(cluster: &Cluster, service: &LoadBalancer, address: IpAddr) {
    let lab = &cluster.lab;
    service.patch(json!({ "spec": { "externalTrafficPolicy": "Local" } }));
    wait_until_gone(lab, address);
    wait_for_note(&lab.node("a"), "no serving endpoint");
    for node in lab.nodes() {
        service.serve_on(&node);
        wait_until_on(lab, address, &node);
    }
    service.patch(json!({ "spec": { "externalTrafficPolicy": "Cluster" } }));
    let label = |value: Value| {
        let labels = json!({ "node.kubernetes.io/exclude-from-external-load-balancers": value });
        cluster.insist("PATCH", "/api/v1/nodes/c", &json!({ "metadata": { "labels": labels } }));
    };
    label(json!(""));
    wait_until("the address leaves an excluded node", || lab.holder_of(address).is_some_and(|it| it.name() != "c"));
    label(Value::Null);
}

fn borrow_the_vip(cluster: &Cluster) {
    let lab = &cluster.lab;
    let (vip_holder, since) = (lab.wait_for_holder(), Instant::now());
    let mut local = asking(VIP);
    local["spec"]["externalTrafficPolicy"] = "Local".into();
    let service = LoadBalancer::create(cluster, "x", "on-vip", 443, local);
    service.serve_on(&lab.nodes_other_than(&vip_holder)[0]);
    service.wait_until_at(&[VIP]);
    thread::sleep(secs(1));
    service.delete();
    thread::sleep(secs(1));
    lab.assert_held_since(&vip_holder, since);
}

fn exhaust_the_pool(cluster: &Cluster, leaving: LoadBalancer) {
    let lab = &cluster.lab;
    let create = |name: &str| LoadBalancer::create(cluster, "x", name, 80, json!({}));
    LoadBalancer::create(cluster, "x", "theirs", 80, json!({ "spec": { "loadBalancerClass": "example.com/other" } }));
    let served =
        ["one", "two", "three"].map(|name| Some(create(name)).map(|it| (it.wait_for_addresses(), it)).unwrap());
    let waiting = create("four");
    waiting.wait_for_problem("PoolExhausted");
    lab.node("b").wait_for_status("the pool 192.0.2.110-192.0.2.113 is exhausted");
    wait_until("an event says so", || {
        cluster.insist("GET", "/api/v1/namespaces/x/events", &Value::Null).to_string().contains("PoolExhausted")
    });
    LoadBalancer::create(cluster, "y", "outside", 80, asking(ipv4(99))).wait_for_problem("BadRequest");

    for node in lab.nodes() {
        assert!(node.terminate().success());
    }
    leaving.delete();
    for node in lab.nodes() {
        node.start_pod(&[]);
    }
    waiting.wait_until_at(&[ipv4(113)]);
    for (addresses, service) in &served {
        assert_eq!(&service.addresses(), addresses);
        holder(lab, addresses[0]);
    }
    assert_writes_end(cluster);
}

/// Each node is cut off from the others and still reaches the API, so all three lead.
fn race(cluster: &Cluster) {
    let lab = &cluster.lab;
    cluster.insist("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": "race" } }));
    let [a, b, c] = lab.each_node();
    lab.partition([&a], [&b, &c]);
    lab.partition([&b], [&c]);
    for node in lab.nodes() {
        wait_until(&format!("{node} leads"), || node.status()["processes"][0]["services"]["leading"] == true);
    }
    let services: Vec<_> = thread::scope(|scope| {
        let create =
            |first| (first..first + 6).map(|n| LoadBalancer::create(cluster, "race", &format!("s{n}"), 80, json!({})));
        let makers = [0, 6, 12].map(|first| scope.spawn(move || Vec::from_iter(create(first))));
        makers.into_iter().flat_map(|maker| maker.join().unwrap()).collect()
    });
    let addresses: BTreeSet<_> = services.iter().flat_map(LoadBalancer::wait_for_addresses).collect();
    assert_eq!(addresses.len(), services.len());
    // A duplicate would be mended by a second write.
    let gifts: String = lab.nodes().iter().map(|node| node.daemon().log()).collect();
    assert!(gifts.matches("to Service race/").count() <= services.len(), "{gifts}");
}

#[test]
fn addresses_outlast_the_api_and_changes_made_meanwhile_are_caught_up_with() {
    outage(secs(8));
}

#[test]
#[ignore = "takes six minutes"]
fn addresses_outlast_five_minutes_without_the_api() {
    outage(secs(300));
}

fn outage(length: Duration) {
    let cluster = start_on_link();
    let lab = &cluster.lab;
    let addresses = [110, 111, 112].map(ipv4);
    let [kept, changed, deleted] = [("kept", 0), ("changed", 1), ("deleted", 2)]
        .map(|(name, index)| LoadBalancer::create(&cluster, "x", name, 80, asking(addresses[index])));
    let holders = addresses.map(|address| holder(lab, address));

    let since = Instant::now();
    for end in ["sport", "dport"] {
        lab.drop_frames(&format!("tcp {end} {API_PORT}"));
    }
    deleted.delete();
    changed.patch(asking(ipv4(113)));
    let created = LoadBalancer::create(&cluster, "y", "created", 80, json!({ "spec": { "ipFamilies": ["IPv6"] } }));
    cluster.api(lab.router()).kill();
    lab.node("a").wait_for_status("cannot read the Services");
    thread::sleep(length.saturating_sub(since.elapsed()));
    for (address, node) in addresses.into_iter().zip(&holders) {
        assert_stayed(lab, address, node, since);
    }

    holders[0].power_off();
    for address in addresses {
        wait_until("a live node has the address", || lab.holder_of(address).is_some_and(|node| node != holders[0]));
    }

    // A new server has no history, so it answers the old watches with 410.
    let (successor, since) = (holder(lab, addresses[0]), Instant::now());
    cluster.start_api_with(lab.router(), &[DUAL_STACK]);
    lab.heal();
    changed.wait_until_at(&[ipv4(113)]);
    created.wait_until_at(&[ipv6(110)]);
    addresses[1..].iter().for_each(|address| wait_until_gone(lab, *address));
    holder(lab, ipv4(113));
    holder(lab, ipv6(110));
    assert_eq!(kept.addresses(), [addresses[0]]);
    assert_stayed(lab, addresses[0], &successor, since);
}

#[test]
fn with_a_routing_table_one_lease_elects_the_node_that_writes() {
    let timers = ["--lease-duration=6s", "--lease-renew-deadline=4s", "--lease-renew-interval=1s"];
    let cluster = start_cluster(&["a", "b", "c"], &[&["--route-table=198"], &timers[..]].concat());
    let (lab, lease) = (&cluster.lab, "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/vipd-services");
    for node in lab.nodes() {
        node.start_pod(&[]);
    }
    let faults: [fn(&Host); 3] = [|node| assert!(node.terminate().success()), Host::power_off, |_| {}];
    for (number, fault) in (110..).zip(faults) {
        LoadBalancer::create(&cluster, "x", &format!("s{number}"), 80, json!({})).wait_until_at(&[ipv4(number)]);
        let leader = lab.node(cluster.insist("GET", lease, &Value::Null)["spec"]["holderIdentity"].as_str().unwrap());
        assert!(leader.has_daemon());
        wait_until("it has the route", || leader.ip("route show table all").contains(&format!("{} ", ipv4(number))));
        fault(&leader);
    }
}
