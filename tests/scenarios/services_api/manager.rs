//! Real users' kube-vip configurations for Services, with kube-vip's role.

use std::fs;

use super::*;

const ALL_SERVICES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/plndr-svcs-lock";

fn start(node: &Host, name: &str) {
    let mut command = Configuration::named(name).command(node, "empty", Some("account"));
    command.env("KUBERNETES_SERVICE_HOST", ipv4(1).to_string()).env("KUBERNETES_SERVICE_PORT", API_PORT.to_string());
    command.env("enable_node_labeling", "true");
    node.start_daemon(command.envs([("vip_leaseduration", "4"), ("vip_renewdeadline", "3"), ("vip_retryperiod", "1")]));
}

/// Writes a Lease as another program would.
fn give_to_a_ghost(cluster: &Cluster, path: &str, seconds: u32) {
    let spec = json!({ "holderIdentity": "ghost", "leaseDurationSeconds": seconds, "renewTime": "2001-01-01T00:00:00.000000Z" });
    let lease = json!({ "metadata": { "name": path.rsplit('/').next() }, "spec": spec });
    wait_for("the ghost has the Lease", || {
        cluster.request("PATCH", path, &lease).or_else(|| cluster.request("PUT", path, &lease))
    });
}

#[test]
fn services_are_served_with_kube_vips_settings_role_and_leases() {
    let cluster = cluster(Lab::with_nodes(["a", "b"]).vips([ipv4(110), ipv4(111)]));
    let lab = &cluster.lab;
    let [a, b] = lab.each_node();
    cluster.grant(kube_vips_rules(false));
    lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    fs::create_dir(lab.path("empty")).unwrap();
    lab.write("account/token", "vip-token");
    lab.write("account/namespace", "kube-system");
    lab.write("account/ca.crt", fs::read(lab.path("ca.crt")).unwrap());

    let web = LoadBalancer::create(&cluster, "x", "web", 80, asking(ipv4(110)));

    // Tinkerbell has a Lease for each Service. With no kube-vip about, none is made.
    lab.nodes().iter().for_each(|node| start(node, "tinkerbell-services"));
    web.wait_until_at(&[ipv4(110)]);
    wait_for_note(&a, "no serving endpoint");
    assert!(lab.answerers(ipv4(110)).is_empty());
    web.serve_on(&a);
    let node = holder(lab, ipv4(110));
    wait_until("it names its node", || web.get()["metadata"]["annotations"]["kube-vip.io/vipHost"] == node.name());
    let label = |node: &Host| {
        let mut object = cluster.insist("GET", &format!("/api/v1/nodes/{node}"), &Value::Null);
        object["metadata"]["labels"]["service-provided.kube-vip.io/web.x"].take()
    };
    wait_until("its Node has the label", || label(&node) == "192.0.2.110");
    assert_eq!(label(&lab.nodes_other_than(&node)[0]), Value::Null);
    assert_eq!(lease_holder(&cluster, &web.lease()), Value::Null);

    let mail = LoadBalancer::create(&cluster, "y", "mail", 25, asking(ipv4(111)));
    mail.serve_on(&b);
    holder(lab, ipv4(111));
    let is_vipds = |lease: &str| ["a", "b"].contains(&lease_holder(&cluster, lease).as_str().unwrap_or_default());
    give_to_a_ghost(&cluster, &web.lease(), 4);
    wait_until_gone(lab, ipv4(110));
    let mails_lease = mail.lease();
    wait_until("vipd guards the other Service", || is_vipds(&mails_lease));
    mail.delete();
    wait_until("its Lease is released", || lease_holder(&cluster, &mails_lease) == "");
    holder(lab, ipv4(110));
    wait_until("the last Lease is released", || lease_holder(&cluster, &web.lease()) == "");
    assert_writes_end(&cluster);

    // Harvester has one Lease for all.
    lab.nodes().iter().for_each(|node| assert!(node.terminate().success()));
    assert_eq!([label(&a), label(&b)], [Value::Null, Value::Null]);
    give_to_a_ghost(&cluster, ALL_SERVICES, 3600);
    lab.nodes().iter().for_each(|node| start(node, "harvester-services"));
    wait_for_note(&a, "its Lease is kube-vip's");
    assert!(lab.answerers(ipv4(110)).is_empty());
    give_to_a_ghost(&cluster, ALL_SERVICES, 1);
    holder(lab, ipv4(110));
    let lease = cluster.insist("GET", ALL_SERVICES, &Value::Null);
    assert!(["a", "b"].contains(&lease["spec"]["holderIdentity"].as_str().unwrap()));
    lab.assert_never_two_answerers();
}
