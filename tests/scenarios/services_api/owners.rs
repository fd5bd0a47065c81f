//! Services that ask for what is not theirs. The nodes `a` and `b` serve the Service `x/first` in every step.

use super::*;

const FIRST: IpAddr = ipv4(110);
const POOL: &str = "--pool=192.0.2.100-192.0.2.103,192.0.2.110";

#[test]
fn no_service_takes_or_disturbs_an_address_that_is_not_its_own() {
    let cluster = cluster(Lab::with_nodes(["a", "b", "c"]).vips([VIP, FIRST]).ask_every(millis(50)));
    let mut rules = kube_vips_rules(true);
    rules.as_array_mut().unwrap().push(json!({ "apiGroups": [""], "resources": ["events"], "verbs": ["create"] }));
    cluster.grant(rules);
    cluster.lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    LoadBalancer::create(&cluster, "x", "first", 80, asking(FIRST));
    let steps: [fn(&Cluster); 4] = [on_a_link_without_a_pool, with_a_pool_that_covers_vips, routed, in_ipvs_mode];
    steps.iter().for_each(|step| step(&cluster));
}

fn stop(lab: &Lab) {
    lab.nodes().iter().filter(|node| node.has_daemon()).for_each(|node| assert!(node.terminate().success()));
}

/// Restarts the daemons of `a` and `b`. The node `c` never serves Services.
fn restart(lab: &Lab, flags: &str) -> [Host; 2] {
    let nodes = [lab.node("a"), lab.node("b")];
    stop(lab);
    nodes.iter().for_each(|node| drop(node.start_services(flags)));
    nodes
}

/// Does what k3s's ServiceLB does.
fn list_the_nodes(service: &LoadBalancer) {
    let ingress = Value::from_iter(service.cluster.lab.nodes().iter().map(|node| json!({ "ip": node.address() })));
    let status = json!({ "status": { "loadBalancer": { "ingress": ingress } } });
    service.cluster.insist("PATCH", &format!("{}/status", service.path()), &status);
}

#[track_caller]
fn wait_for_event(service: &LoadBalancer, words: &str) {
    let path =
        format!("/api/v1/namespaces/{}/events?fieldSelector=involvedObject.name={}", service.namespace, service.name);
    wait_until(&format!("{} has an event that says: {words}", service.name), || {
        service.cluster.insist("GET", &path, &Value::Null).to_string().contains(words)
    });
}

fn on_a_link_without_a_pool(cluster: &Cluster) {
    let (lab, c) = (&cluster.lab, cluster.lab.node("c"));
    let k3s = LoadBalancer::create(cluster, "x", "k3s", 80, json!({}));
    list_the_nodes(&k3s);
    // Nothing answers for the address of `c`, so only the cluster can say whose it is.
    c.cut_off();
    create_an_oversized_service(cluster, "listed");
    let nodes = restart(lab, "");
    let (first, since) = (holder(lab, FIRST), Instant::now());
    wait_for_event(&k3s, "a Node's own address");

    create_an_oversized_service(cluster, "watched");
    let mut elsewhere = json!({ "metadata": { "annotations": { "vipd/sharing-key": "ours" } } });
    cluster.insist("PATCH", "/api/v1/namespaces/x/services/first", &elsewhere);
    elsewhere["metadata"]["annotations"]["vipd/addresses"] = json!(FIRST);
    elsewhere["metadata"]["annotations"]["kube-vip.io/serviceInterface"] = "eth9".into();
    elsewhere["spec"]["externalTrafficPolicy"] = "Local".into();
    let second = LoadBalancer::create(cluster, "y", "second", 25, elsewhere);
    second.serve_on(&c);
    wait_for_event(&second, "serviceInterface is ignored");
    let same_port = LoadBalancer::create(cluster, "y", "same-port", 80, asking(FIRST));
    wait_for_event(&same_port, "x/first has TCP port 80");
    assert!(same_port.addresses().is_empty());

    assert_stayed(lab, FIRST, &first, since);
    assert!(nodes.iter().all(|node| !node.has_address(c.address())));
    c.reconnect();
    [k3s, second, same_port].into_iter().for_each(LoadBalancer::delete);
    for name in ["listed", "watched"] {
        cluster.insist("DELETE", &format!("/api/v1/namespaces/y/services/{name}"), &Value::Null);
    }
}

/// The API server spells each `<` in six bytes, so its JSON is 4.8 MB.
fn create_an_oversized_service(cluster: &Cluster, name: &str) {
    let spec = json!({ "ports": [{ "port": 80 }], "loadBalancerIP": "<".repeat(800_000) });
    let file = cluster.lab.write("large.json", json!({ "metadata": { "name": name }, "spec": spec }).to_string());
    let router = cluster.lab.router();
    let mut curl = router.command("curl");
    curl.args(["--disable", "--silent", "--fail", "--cacert", "ca.crt", "--cert", "admin.crt", "--key", "admin.key"])
        .args(["--output", "/dev/null", "--header", "content-type: application/json", "--data-binary"])
        .arg(format!("@{file}"))
        .arg(format!("https://{}:{API_PORT}/api/v1/namespaces/y/services", router.address()));
    router.run(&mut curl).expect_success();
}

/// Another installation on `c` keeps three VIPs. Two are known from their frames alone, and one from its Lease alone.
fn with_a_pool_that_covers_vips(cluster: &Cluster) {
    let (lab, c) = (&cluster.lab, cluster.lab.node("c"));
    let group = |flags: &str| c.spawn(c.command(vipd_path()).arg("run").args(flags.split(' ')));
    let stopped = group("--vip=192.0.2.101 --kubeconfig=vip.conf --lease=kube-system/plndr-cp-lock");
    cluster.wait_until_lease_names(&c);
    stopped.kill();
    let groups = [group("--vip=192.0.2.100"), group("--vip=2001:db8::64 --peer-port=7500")];
    wait_until("c has its VIPs", || c.has_address(VIP) && c.has_address(VIP6));

    let nodes = restart(lab, &format!("{POOL},2001:db8::64-2001:db8::65"));
    let dual = json!({ "spec": { "ipFamilyPolicy": "RequireDualStack" } });
    let pooled = LoadBalancer::create(cluster, "x", "pooled", 80, dual);
    assert_eq!(pooled.wait_for_addresses(), [ipv4(102), ipv6(101)]);

    // The VIP stays free for its group while that has no holder.
    groups.iter().for_each(|group| assert!(group.terminate().success()));
    let greedy = LoadBalancer::create(cluster, "y", "greedy", 80, asking(VIP));
    wait_for_event(&greedy, "the VIP of another vipd");

    let k3s = LoadBalancer::create(cluster, "x", "k3s", 80, json!({}));
    for _ in 0..3 {
        k3s.wait_until_at(&[ipv4(103)]);
        list_the_nodes(&k3s);
    }
    wait_for_event(&k3s, "--disable=servicelb");
    assert_eq!(k3s.addresses().len(), 3);
    assert!(nodes.iter().all(|node| !node.has_address(VIP) && !node.has_address(ipv4(101))));
    [pooled, greedy, k3s].into_iter().for_each(LoadBalancer::delete);
}

/// With routes there is no link on which to ask who has an address.
fn routed(cluster: &Cluster) {
    let lab = &cluster.lab;
    stop(lab);
    let (gateway, peer, api_server) = (lab.client().address(), ipv4(3), lab.router().address());
    lab.nodes().iter().for_each(|node| drop(node.ip(&format!("route replace default via {gateway}"))));
    let k3s = LoadBalancer::create(cluster, "x", "k3s", 80, json!({}));
    list_the_nodes(&k3s);
    let owners = [(gateway, "gateway"), (peer, "BGP peer"), (api_server, "API server"), (ipv4(255), "broadcast")];
    let create = |index: usize| LoadBalancer::create(cluster, "y", &format!("s{index}"), 80, asking(owners[index].0));
    let services = [0, 1, 2, 3].map(create);

    let nodes = restart(lab, &format!("--bgp-as=65001 --bgp-peer={peer}:65000"));
    services.iter().zip(owners).for_each(|(service, (_, words))| wait_for_event(service, words));
    k3s.wait_for_problem("AddressInUse");
    for node in &nodes {
        wait_until(&format!("{node} announces x/first"), || node.has_address(FIRST));
        assert_eq!(node.services_status()["counters"]["gains"], 1, "{node} announced another address too");
    }
    services.into_iter().chain([k3s]).for_each(LoadBalancer::delete);
}

/// kube-proxy would bind each address in a status to `kube-ipvs0`, on every node.
fn in_ipvs_mode(cluster: &Cluster) {
    let lab = &cluster.lab;
    let service = LoadBalancer::create(cluster, "x", "on-vip", 443, asking(ipv4(101)));
    service.wait_until_at(&[ipv4(101)]);
    lab.nodes().iter().for_each(|node| drop(node.ip("link add kube-ipvs0 type bridge")));
    wait_for_event(&service, "IPVS mode");
    assert!(service.addresses().is_empty());
}
