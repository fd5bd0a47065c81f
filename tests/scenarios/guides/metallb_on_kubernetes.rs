//! `docs/guides/metallb.md`, with a real API server. There is no kubelet, so the scenario starts and stops the pods' programs.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::without_title;
use crate::lab::manual::{Page, sh};
use crate::lab::*;

type Annotations = &'static [(&'static str, &'static str)];

/// A Service's name, its port, the last byte of its address, and its annotations.
const LEFT_BY_METALLB: [(&str, u16, u8, Annotations); 5] = [
    ("web", 80, 70, &[("metallb.io/ip-allocated-from-pool", "apps")]),
    ("dns", 53, 68, &[("metallb.universe.tf/allow-shared-ip", "one")]),
    ("dns-tls", 853, 68, &[("metallb.universe.tf/allow-shared-ip", "one")]),
    ("mail", 25, 77, &[("metallb.io/loadBalancerIPs", "192.0.2.77")]),
    ("vpn", 443, 98, &[("metallb.universe.tf/address-pool", "reserved")]),
];

#[test]
fn services_as_metallb_left_them_keep_their_addresses() {
    let held = [68, 70, 77, 98].map(ipv4);
    let cluster = Lab::with_nodes(["a", "b"]).vips(held).ask_every(millis(100)).cluster_for_services();
    let (lab, admin, page) = (&cluster.lab, cluster.lab.router(), Page::read("guides/metallb.md"));
    let [a, b] = lab.each_node();
    install_metallb(&cluster, &page);
    let speaker = speaker(&a, held);
    lab.wait_until_held_by(&a);
    let before = addresses(&cluster);

    sh(admin, &page.section("Translating").blocks("sh")[0]);
    assert_eq!(sh(admin, "cat vipd-pools.yaml"), without_title(&page.file("vipd-pools.yaml")));
    let [stop_controller, start_vipd, stop_speakers] = page.section("Switching over").blocks("sh").try_into().unwrap();
    sh(admin, &stop_controller);
    sh(admin, &start_vipd);
    start_pods(&cluster);
    // A leader on the speaker's own node does not hear it, and takes the addresses. Any other leader waits.
    wait_until("vipd has reported on every Service", || {
        let services = cluster.insist("GET", SERVICES, &Value::Null);
        let is_reported = |service: &&Value| service["status"].to_string().contains("vipd/Served");
        services["items"].as_array().unwrap().iter().filter(is_reported).count() == LEFT_BY_METALLB.len()
    });
    assert_eq!(addresses(&cluster), before);

    sh(admin, &stop_speakers);
    drop(speaker);
    for address in held {
        wait_until(&format!("vipd holds {address}"), || {
            lab.holder_of(address).is_some_and(|it| it.has_address(address))
        });
    }
    sh(admin, "kubectl wait --for=condition=vipd/Served service web dns dns-tls mail vpn");
    assert_eq!(addresses(&cluster), before);

    create_service(&cluster, "new", 80, &[("metallb.io/address-pool", "reserved")]);
    let given = wait_for("the new Service has an address", || addresses(&cluster).remove("new"));
    assert!([96, 97, 99].map(ipv4).contains(&given), "{given}");

    let before = addresses(&cluster);
    sh(admin, &page.section("Going back").blocks("sh")[0]);
    assert!(a.terminate().success() && b.terminate().success());
    lab.wait_until_vacant();
    assert_eq!(addresses(&cluster), before);
}

/// Its kinds, its objects, its two workloads, and the Services that it has served.
fn install_metallb(cluster: &Cluster, page: &Page) {
    let (lab, admin) = (&cluster.lab, cluster.lab.router());
    lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    cluster.write_kubeconfig("admin.conf", "admin", admin.address());
    sh(admin, &format!("mkdir bin; ln -s '{}' bin/", kubernetes_program("kubectl").display()));
    cluster.insist("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": "metallb-system" } }));
    for kind in ["IPAddressPool", "L2Advertisement", "BGPAdvertisement", "BGPPeer", "BFDProfile", "Community"] {
        let plural = format!("{}s", kind.to_lowercase().replace("ity", "itie"));
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let version = json!({ "name": "v1beta1", "served": true, "storage": true, "schema": schema });
        let names = json!({ "kind": kind, "plural": plural });
        let spec = json!({ "group": "metallb.io", "scope": "Namespaced", "names": names, "versions": [version] });
        let definition = json!({ "metadata": { "name": format!("{plural}.metallb.io") }, "spec": spec });
        cluster.insist("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    }
    for (kind, name) in [("deployments", "controller"), ("daemonsets", "speaker")] {
        let labels = json!({ "component": name });
        let pod =
            json!({ "metadata": { "labels": labels }, "spec": { "containers": [{ "name": name, "image": name }] } });
        let workload =
            json!({ "metadata": { "name": name }, "spec": { "selector": { "matchLabels": labels }, "template": pod } });
        cluster.insist("POST", &format!("/apis/apps/v1/namespaces/metallb-system/{kind}"), &workload);
    }
    for (name, port, number, annotations) in LEFT_BY_METALLB {
        create_service(cluster, name, port, annotations);
        let status = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": ipv4(number) }] } } });
        cluster.insist("PATCH", &format!("{SERVICES}/{name}/status"), &status);
    }
    lab.write("objects.yaml", page.file("metallb.yaml"));
    sh(admin, "until kubectl apply --validate=false -f objects.yaml; do sleep 0.2; done");
}

fn create_service(cluster: &Cluster, name: &str, port: u16, annotations: &[(&str, &str)]) {
    let metadata = json!({ "name": name, "annotations": BTreeMap::from_iter(annotations.iter().copied()) });
    let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": port }] });
    cluster.insist("POST", SERVICES, &json!({ "metadata": metadata, "spec": spec }));
}

fn addresses(cluster: &Cluster) -> BTreeMap<String, IpAddr> {
    let services = cluster.insist("GET", SERVICES, &Value::Null);
    let address = |service: &Value| {
        let address = service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()?.parse().ok()?;
        Some((service["metadata"]["name"].as_str()?.to_owned(), address))
    };
    services["items"].as_array().unwrap().iter().filter_map(address).collect()
}

/// Runs the DaemonSet's command on each node, with only the rights of its service account.
fn start_pods(cluster: &Cluster) {
    let (lab, admin) = (&cluster.lab, cluster.lab.router());
    let set = cluster.insist("GET", "/apis/apps/v1/namespaces/kube-system/daemonsets/vipd-services", &Value::Null);
    let pod = &set["spec"]["template"]["spec"];
    let token = sh(admin, &format!("kubectl -n kube-system create token {}", pod["serviceAccountName"]));
    let mut kubeconfig: Value = serde_json::from_str(&sh(admin, "cat admin.conf")).unwrap();
    kubeconfig["users"][0]["user"] = json!({ "token": token.trim() });
    lab.write("pod.conf", kubeconfig.to_string());
    let arguments = Vec::from_iter(pod["containers"][0]["args"].as_array().unwrap().iter().filter_map(Value::as_str));
    for node in lab.nodes() {
        node.start_daemon(node.command(vipd_path()).args(&arguments).arg("--kubeconfig=pod.conf"));
    }
}

/// Like MetalLB's speaker, it answers ARP for addresses that are on none of the node's links.
fn speaker(node: &Host, addresses: [IpAddr; 4]) -> Ticker {
    let (wire, mac) = (PacketSocket::on_link(node, "eth0"), node.mac());
    Ticker::start(millis(2), move || {
        while let Some((frame, _)) = wire.receive() {
            if frame.kind == Kind::Question && frame.from != mac && addresses.contains(&frame.subject) {
                wire.send(&frame.arp_reply(mac));
            }
        }
    })
}
