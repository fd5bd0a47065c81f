//! Pools in a ConfigMap, with the rights of `vipd manifest rbac` and no others.

use super::*;

const FLAG: &str = "--config-map=kube-system/kubevip";
const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubevip";
const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
const NAMED_POOLS: &str = "
pools:
  - name: dmz
    addresses: [192.0.2.130-192.0.2.139]
    namespace-selector: zone=dmz
    node-selector: rack=edge
";

#[test]
fn pools_follow_the_config_map_and_outlast_its_mistakes() {
    let cluster = cluster(Lab::with_nodes(["a", "b"]));
    let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
    grant_generated_roles(&cluster, &["--services", FLAG]);
    [110, 130].map(ipv4).into_iter().for_each(|address| lab.observer().watch(address));
    for node in lab.nodes() {
        cluster.add_node_object(&node);
        node.start_services(FLAG);
    }
    let create = |namespace, name| LoadBalancer::create(&cluster, namespace, name, 80, json!({}));
    let first = create("x", "first");
    first.wait_for_problem("NoPool");
    wait_for_pool_problems(&a, &["config_map"]);

    let data = json!({ "range-global": "192.0.2.110-192.0.2.110", "cidr-edge": "192.0.2.200/29" });
    cluster.insist("POST", CONFIG_MAPS, &json!({ "metadata": { "name": "kubevip" }, "data": data }));
    first.wait_until_at(&[ipv4(110)]);
    let (node, since) = (holder(lab, ipv4(110)), Instant::now());
    let second = create("x", "second");
    second.wait_for_problem("PoolExhausted");

    cluster.insist("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": "edge" } }));
    create("edge", "own-pool").wait_until_at(&[ipv4(200)]);

    // A printer has the next address.
    lab.client().ip("address add 192.0.2.111/32 dev eth0");
    cluster.insist("PATCH", "/api/v1/namespaces/y", &json!({ "metadata": { "labels": { "zone": "dmz" } } }));
    edit(&cluster, json!({ "range-global": "192.0.2.110-192.0.2.119", "vipd.yaml": NAMED_POOLS }));
    second.wait_until_at(&[ipv4(112)]);
    let exposed = create("y", "exposed");
    exposed.wait_for_problem("NoNode");
    for (node, other) in [(&a, &b), (&b, &a)] {
        for (node, rack) in [(node, "edge"), (other, "core")] {
            let labels = json!({ "metadata": { "labels": { "rack": rack } } });
            cluster.insist("PATCH", &format!("/api/v1/nodes/{node}"), &labels);
        }
        wait_until_on(lab, ipv4(130), node);
    }

    edit(&cluster, json!({ "range-global": "192.0.2.110-192.0.2" }));
    wait_for_event(&cluster, "InvalidSettings", "range-global cannot be");
    let third = create("x", "third");
    third.wait_until_at(&[ipv4(113)]);
    cluster.insist("DELETE", CONFIG_MAP, &Value::Null);
    wait_for_event(&cluster, "ConfigMapMissing", "last good settings stay in force");
    assert_stayed(lab, ipv4(110), &node, since);

    // Daemons that never saw the ConfigMap have its pools and its node selector, and do not reuse a freed address.
    lab.nodes().iter().for_each(|node| assert!(node.terminate().success()));
    third.delete();
    let metallbs = create_as_metallb_left_them(&cluster);
    lab.nodes().iter().for_each(|node| drop(node.start_services(FLAG)));
    create("x", "fourth").wait_until_at(&[ipv4(114)]);
    wait_until_on(lab, ipv4(130), &b);

    metallbs.iter().zip([117, 117, 118]).for_each(|(service, number)| service.wait_until_at(&[ipv4(number)]));
    LoadBalancer::create(&cluster, "y", "intruder", 25, asking(ipv4(118))).wait_for_problem("AddressInUse");

    delete_with_finalizers(&cluster, first, second);
    report_pools_that_do_not_fit(&cluster, exposed);
}

/// Two share an address that neither asks for, and the third asks for one.
fn create_as_metallb_left_them(cluster: &Cluster) -> [LoadBalancer<'_>; 3] {
    let create = |name, port, annotations: Value| {
        LoadBalancer::create(cluster, "x", name, port, json!({ "metadata": { "annotations": annotations } }))
    };
    let [web, mail] = [("web", 80), ("mail", 25)].map(|(name, port)| {
        let service = create(name, port, json!({ "metallb.universe.tf/allow-shared-ip": "front" }));
        set_address(&service, ipv4(117));
        service
    });
    [web, mail, create("fixed", 80, json!({ "metallb.io/loadBalancerIPs": ipv4(118) }))]
}

/// Writes the status as another controller would.
fn set_address(service: &LoadBalancer, address: IpAddr) {
    let status = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": address }] } } });
    service.cluster.insist("PATCH", &format!("{}/status", service.path()), &status);
}

fn delete_with_finalizers(cluster: &Cluster, kube_vips: LoadBalancer, anothers: LoadBalancer) {
    kube_vips.patch(json!({ "metadata": { "finalizers": [FINALIZER], "labels": { "implementation": "kube-vip" } } }));
    anothers.patch(json!({ "metadata": { "finalizers": [FINALIZER] } }));
    [&kube_vips, &anothers].iter().for_each(|it| drop(cluster.insist("DELETE", &it.path(), &Value::Null)));
    wait_until("the Service has gone", || {
        !cluster.insist("GET", "/api/v1/namespaces/x/services", &Value::Null).to_string().contains(r#""name":"first""#)
    });
    wait_until_gone(&cluster.lab, ipv4(110));
    anothers.wait_for_problem("Deleting");
    assert!(anothers.get()["status"]["conditions"][0]["message"].as_str().unwrap().contains(FINALIZER));
}

fn report_pools_that_do_not_fit(cluster: &Cluster, exposed: LoadBalancer) {
    let data = json!({ "cidr-global": "203.0.113.0/28" });
    cluster.insist("POST", CONFIG_MAPS, &json!({ "metadata": { "name": "kubevip" }, "data": data }));
    wait_for_event(cluster, "PoolInUse", "while y/exposed has it");
    let newcomer = cluster.lab.add_node("c");
    cluster.add_node_object(&newcomer);
    newcomer.start_services(&format!("{FLAG} --pool=192.0.2.150 --metrics-address=:2112"));
    newcomer.wait_for_status("while y/exposed has it");
    cluster.insist("DELETE", "/api/v1/namespaces/kube-system/events", &Value::Null);
    exposed.delete();
    wait_for_event(cluster, "Applied", "is in force");
    let kinds = ["pools_differ", "outside_pools", "pool_outside_subnets"];
    wait_for_pool_problems(&newcomer, &kinds);
    wait_until("the metric counts them", || {
        let page = newcomer.run(newcomer.command("curl").args(["--silent", "http://127.0.0.1:2112/metrics"])).stdout;
        let count = page.lines().find_map(|line| line.strip_prefix("vipd_services_problems ")?.parse::<usize>().ok());
        count >= Some(kinds.len())
    });
    let findings = newcomer.vipd(["doctor", "--json", "--pod-cidr=203.0.113.0/24"]).stdout;
    assert!(kinds.iter().chain(&["in_pod_cidr"]).all(|kind| findings.contains(kind)), "{findings}");
}

#[test]
fn a_config_map_that_may_not_be_read_costs_no_service_its_address() {
    let cluster = cluster(Lab::with_nodes(["a"]).vips([ipv4(110)]));
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    cluster.grant(kube_vips_rules(true));
    let data = json!({ "range-global": "192.0.2.110-192.0.2.119" });
    cluster.insist("POST", CONFIG_MAPS, &json!({ "metadata": { "name": "kubevip" }, "data": data }));
    let old = LoadBalancer::create(&cluster, "x", "old", 80, asking(ipv4(110)));
    set_address(&old, ipv4(110));
    old.serve_on(&a);

    let mut manager = a.command(vipd_path());
    manager.args(["manager", "--arp", "--services", "--k8sConfigPath=vip.conf"]);
    a.start_daemon(manager.env("VIPD_CONFIG_MAP", "kube-system/kubevip"));
    wait_until_on(lab, ipv4(110), &a);
    let new = LoadBalancer::create(&cluster, "x", "new", 80, json!({}));
    new.wait_for_problem("NoPool");
    a.wait_for_status("may not be read");

    let mut rules = kube_vips_rules(true);
    rules.as_array_mut().unwrap().push(json!({ "apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"] }));
    cluster.grant(rules);
    new.wait_until_at(&[ipv4(111)]);
}

fn edit(cluster: &Cluster, data: Value) {
    cluster.insist("PATCH", CONFIG_MAP, &json!({ "data": data }));
    cluster.lab.note(format!("* edited the ConfigMap: {data}"));
}

#[track_caller]
fn wait_for_event(cluster: &Cluster, reason: &str, words: &str) {
    let path = "/api/v1/namespaces/kube-system/events?fieldSelector=involvedObject.kind%3DConfigMap";
    wait_until(&format!("the ConfigMap has the event {reason}"), || {
        let events = cluster.insist("GET", path, &Value::Null);
        let is_it = |event: &Value| event["reason"] == reason && event["message"].as_str().unwrap().contains(words);
        events["items"].as_array().unwrap().iter().any(is_it)
    });
}

#[track_caller]
fn wait_for_pool_problems(node: &Host, kinds: &[&str]) {
    wait_until(&format!("{node} reports {kinds:?}"), || {
        let problems = node.services_status()["problems"].to_string();
        kinds.iter().all(|kind| problems.contains(&format!(r#""{kind}""#)))
    });
}
