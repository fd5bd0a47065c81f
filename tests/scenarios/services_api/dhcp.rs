//! Services whose addresses come from real DHCP and DNS servers.

use std::thread;
use std::time::SystemTime;

use super::*;
use crate::lab::Manager::{KubeVip, Vipd};

const KEA_SECONDS: u32 = 16;

/// Each pair is one of kube-vip's annotations.
fn create<'a>(
    cluster: &'a Cluster,
    key: (&'a str, &str),
    families: &[IpAddr],
    more: &[(&str, &str)],
) -> LoadBalancer<'a> {
    let (namespace, name) = key;
    let mut service = with_client_ports(load_balancer(name, families));
    for (name, text) in more {
        service["metadata"]["annotations"][format!("kube-vip.io/{name}")] = (*text).into();
    }
    cluster.insist("POST", &format!("/api/v1/namespaces/{namespace}/services"), &service);
    cluster.lab.note(format!("* created {namespace}/{name}"));
    LoadBalancer { cluster, namespace, name: name.to_owned() }
}

fn any4() -> IpAddr {
    [0; 4].into()
}

fn any6() -> IpAddr {
    [0u16; 8].into()
}

/// The node asks the router for names.
fn start(node: &Host) {
    let script = "mount -n --bind resolv.conf /etc/resolv.conf && exec \"$0\" run --services --kubeconfig=vip.conf";
    node.start_daemon(node.pod_command("sh", None).args(["-c", script]).arg(vipd_path()));
}

fn nodes_with(lab: &Lab, address: IpAddr) -> Vec<Host> {
    lab.nodes().into_iter().filter(|node| node.has_address(address)).collect()
}

#[track_caller]
fn wait_until_reached(lab: &Lab, address: IpAddr) -> Host {
    let (client, since) = (lab.client().watching(address), Instant::now());
    wait_for(&format!("the client reaches {address}"), || client.server_since(since))
}

#[track_caller]
fn wait_for_message(service: &LoadBalancer, reason: &str, words: &str) {
    wait_until(&format!("{} shows {reason}: {words}", service.name), || {
        let condition = service.get()["status"]["conditions"][0].clone();
        condition["reason"] == reason && condition["message"].as_str().unwrap().contains(words)
    });
}

#[track_caller]
fn wait_for_leases(server: &DhcpServer, addresses: &[IpAddr]) {
    let mut addresses = addresses.to_vec();
    addresses.sort();
    wait_until(&format!("the server has leased {addresses:?}"), || {
        server.leases().iter().map(|lease| lease.address).eq(addresses.iter().copied())
    });
}

fn leader(nodes: &[Host]) -> Host {
    let name = wait_for("there is a leader", || {
        let members = nodes[0].services_status()["nodes"].take();
        Some(members.as_array()?.iter().find(|node| node["dealer"] == true)?["name"].clone())
    });
    nodes.iter().find(|node| name == node.name()).unwrap().clone()
}

#[test]
fn a_services_address_follows_its_lease_or_its_name_through_faults() {
    let cluster = cluster(Lab::with_nodes(["a", "b", "c"]));
    let lab = &cluster.lab;
    grant_generated_roles(&cluster, &["--services"]);
    lab.write("resolv.conf", format!("nameserver {}\n", lab.router().address()));
    lab.nodes().iter().for_each(start);

    lab.note("=== with no server, a Service says why it has no address");
    let ddns = [("loadbalancerIPs", "web.lab.test"), ("ddns", "true")];
    let web = create(&cluster, ("x", "web"), &[any4(), any6()], &ddns);
    let named = create(&cluster, ("x", "named"), &[any4()], &[("loadbalancerIPs", "spare.lab.test")]);
    named.wait_for_problem("NameNotResolved");
    wait_for_message(&web, "NoLease", "no DHCP server answers");
    wait_until("that is an event", || {
        cluster.insist("GET", "/api/v1/namespaces/x/events", &Value::Null).to_string().contains("NoLease")
    });

    lab.note("=== dnsmasq leases both families, and has the name");
    let (nodes_mac, nodes_address, spare) = ("02:00:00:00:00:99", ipv4(199), ipv4(198));
    let expires = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600;
    let others = format!("{expires} {nodes_mac} {nodes_address} d *\n{expires} 02:00:00:00:00:98 {spare} spare *\n");
    lab.write("dnsmasq.leases", others);
    let status = json!({ "addresses": [{ "type": "InternalIP", "address": nodes_address }] });
    cluster.insist("POST", "/api/v1/nodes", &json!({ "metadata": { "name": "d" }, "status": status }));
    let mut server = DhcpServer::dnsmasq(lab);
    let leased = wait_for("web has two addresses", || Some(web.addresses()).filter(|all| all.len() == 2));
    leased.iter().for_each(|address| drop(wait_until_reached(lab, *address)));
    assert_eq!(server.resolve(lab.client(), "web.lab.test"), leased);
    named.wait_until_at(&[spare]);
    wait_until_reached(lab, spare);

    lab.note("=== a tenant takes and releases no lease of another");
    let thief = create(&cluster, ("y", "thief"), &[any4()], &[("loadbalancerHostname", "web")]);
    wait_for_message(&thief, "IdentityInUse", "x/web has the host name web");
    let forged = json!({ "kube-vip.io/loadbalancerHostname": null, "kube-vip.io/hwaddr": nodes_mac });
    thief.patch(json!({ "metadata": { "annotations": forged } }));
    wait_for_message(&thief, "NoLease", "192.0.2.199, which is a Node's own address");
    thief.delete();

    lab.note("=== the leader loses power while the server, which is also DNS, is down");
    let old = leader(&lab.nodes());
    assert!(!server.log().contains(&format!("DHCPREQUEST(eth0) {nodes_address}")));
    server.stop();
    old.power_off();
    for address in [leased[0], leased[1], spare] {
        assert_ne!(wait_until_reached(lab, address), old);
    }
    named.wait_for_problem("NameNotResolved");
    server.start();
    named.wait_until_at(&[spare]);
    web.wait_until_at(&leased);
    wait_for_leases(&server, &[leased[0], leased[1], spare, nodes_address]);

    lab.note("=== the new leader releases the leases of a Service that is deleted");
    named.delete();
    web.delete();
    wait_for_leases(&server, &[spare, nodes_address]);
    old.power_on();
    assert!(leased.iter().all(|address| nodes_with(lab, *address).is_empty()));

    lab.note("=== Kea's range changes, and the Service gets another address");
    server.stop();
    let mut server = DhcpServer::kea(lab, KEA_SECONDS);
    let plain = create(&cluster, ("x", "plain"), &[any4()], &[("requestedIP", "192.0.2.170")]);
    plain.wait_until_at(&[ipv4(170)]);
    server.restart_with_pool(160..=160);
    plain.wait_until_at(&[ipv4(160)]);
    wait_until_reached(lab, ipv4(160));
    wait_until("no node has the old address", || nodes_with(lab, ipv4(170)).is_empty());

    lab.note("=== with no API, the address stays for as long as the server renews it");
    cluster.api(lab.router()).kill();
    let recorded_until = Instant::now() + secs(u64::from(KEA_SECONDS) + 1);
    while Instant::now() < recorded_until {
        assert_eq!(nodes_with(lab, ipv4(160)).len(), 1);
        thread::sleep(millis(500));
    }
    server.stop();
    wait_until("the address has expired", || nodes_with(lab, ipv4(160)).is_empty());
}

mod beside_kube_vip {
    use rustix::process::Signal;

    use super::*;

    fn start(node: &Host, manager: Manager) {
        let mut command = node.manager_command(manager, None);
        command.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true"), ("vip_subnet", "32,128")]);
        node.start_daemon(command.envs([
            ("vip_leaseduration", "8"),
            ("vip_renewdeadline", "6"),
            ("vip_retryperiod", "1"),
        ]));
    }

    #[test]
    #[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
    fn each_service_keeps_its_address_when_the_image_changes_and_changes_back() {
        let cluster = cluster_with(Lab::with_nodes(["a", "b"]), &["--watch-cache=false"]);
        let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
        cluster.grant(kube_vips_rules(true));
        let server = DhcpServer::dnsmasq(lab);
        let services = [
            create(&cluster, ("x", "plain"), &[any4()], &[]),
            create(&cluster, ("x", "named"), &[any4()], &[("loadbalancerHostname", "web")]),
        ];
        services.iter().for_each(|service| service.serve_on(&a));
        start(&a, KubeVip);
        let leased = services.each_ref().map(|service| service.wait_for_addresses()[0]);
        let assert_served_by = |node: &Host| {
            for (service, address) in services.iter().zip(leased) {
                lab.client().watching(address).wait_until_served_by(node);
                assert_eq!(service.addresses(), [address]);
            }
            wait_for_leases(&server, &leased);
            assert_eq!(server.resolve(lab.client(), "web.lab.test"), [leased[1]]);
        };
        assert_served_by(&a);

        start(&b, Vipd);
        wait_for_note(&b, "its Lease is kube-vip's");
        // With a lease, kube-vip lets go on SIGTERM and then hangs, so the kubelet kills it. Its macvlans stay.
        a.daemon().signal(Signal::TERM);
        a.daemon().wait_for_log("lost services leadership");
        a.kill();
        wait_until("vipd has the leases", || services.iter().all(|it| it.get().to_string().contains("DHCPv4Lease")));
        assert_served_by(&b);

        start(&a, Vipd);
        wait_until("both are members", || a.services_status()["nodes"].as_array().is_some_and(|all| all.len() == 2));
        assert!(b.terminate().success());
        assert_served_by(&a);

        start(&b, KubeVip);
        assert!(a.terminate().success());
        assert_served_by(&b);
    }
}
