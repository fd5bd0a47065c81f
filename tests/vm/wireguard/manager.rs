//! One manifest and one Secret of kube-vip's, for the control plane and a Service, beside the real kube-proxy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{env, fs};

use serde_json::{Value, json};

use super::nodes::Nodes;
use super::peer::{ENDPOINT, Peer};
use super::{TUNNEL_VIP, both, plan};
use crate::ipvs::fill_media;
use crate::lab::*;
use crate::pair::PORT;

const WEB: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 101));
const LATER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 102));

#[test]
#[ignore = "`tests/run vm` runs it"]
fn kube_vips_manifest_and_secret_are_served() {
    let cluster = plan().cluster_for_services();
    let _pod = cluster.lab.client().answer_dual_stack(PORT);
    let (nodes, [a, b]) = (boot(&cluster, Manager::Vipd), both(&cluster.lab));
    fail_over(&nodes, Manager::Vipd, || follows_the_secret(&cluster, &nodes, [&a, &b]));
    nodes.assert_no_key_is_shown();
}

mod beside_kube_vip {
    use super::*;

    /// Its timeline shows what the client sees under kube-vip.
    #[test]
    #[ignore = "needs KUBE_VIP_BIN"]
    fn kube_vip_serves_the_same_manifest_and_secret() {
        let cluster = plan().cluster_for_services();
        let _pod = cluster.lab.client().answer_dual_stack(PORT);
        fail_over(&boot(&cluster, Manager::KubeVip), Manager::KubeVip, || {});
    }
}

/// The lab's client plays the Service's pod. Each node's API server is a relay to the one on the router.
fn boot(cluster: &Cluster, manager: Manager) -> Nodes<'_> {
    let lab = &cluster.lab;
    let peer = Peer::start(lab, &[TUNNEL_VIP, WEB, LATER].map(|it| it.to_string()).each_ref().map(String::as_str));
    let rule = json!({ "apiGroups": [""], "resources": ["secrets"], "resourceNames": ["wireguard"], "verbs": ["get"] });
    let mut role = cluster.insist("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/vip", &Value::Null);
    role["rules"]
        .as_array_mut()
        .unwrap()
        .extend([rule, json!({ "apiGroups": [""], "resources": ["events"], "verbs": ["create"] })]);
    cluster.grant(role["rules"].take());
    write_secret(cluster, &[entry(&peer, 0, TUNNEL_VIP), entry(&peer, 1, WEB)]);
    add_service(cluster, "web", WEB);
    fill_media(cluster);
    if manager == Manager::KubeVip {
        fs::copy(env::var_os("KUBE_VIP_BIN").expect("KUBE_VIP_BIN is not set"), lab.path("media/kube-vip")).unwrap();
    }

    let mut nodes = Nodes::boot(lab, peer);
    // kube-proxy sets conntrack's timeouts before anything has loaded the module.
    nodes.vm.sh("modprobe nf_conntrack");
    for node in &both(lab) {
        cluster.add_node_object(node);
        if manager == Manager::KubeVip {
            // It does not loosen the reverse-path filter of its links, as vipd does.
            nodes.sh(node, "sh -c 'echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter'");
        }
        let relay = format!("/lib/systemd/systemd-socket-proxyd {}:{API_PORT}", lab.router().address());
        nodes.spawn(node, "api", &format!("systemd-socket-activate --listen={API_PORT} {relay}"));
        let flags = format!("--kubeconfig=/media/admin.conf --hostname-override={node} --conntrack-max-per-core=0");
        nodes.spawn(node, "kube-proxy", &format!("/media/kube-proxy {flags}"));
    }
    for node in &both(lab) {
        let rules = format!("sleep 2; ip netns exec {node} iptables -t nat -S KUBE-SERVICES");
        wait_until("kube-proxy has written its rules", || nodes.vm.try_sh(&rules).stdout.contains("default/web"));
    }
    nodes.probes = vec![nodes.peer.probe(TUNNEL_VIP, API_PORT), nodes.peer.probe(WEB, PORT)];
    nodes
}

fn entry(peer: &Peer, index: usize, address: IpAddr) -> String {
    format!(
        "wg{index}:\n  vip: {address}/24\n  privateKey: {}\n  peerPublicKey: {}\n  peerEndpoint: {ENDPOINT}\n  \
         allowedIPs:\n    - 10.1.0.0/16\n  listenPort: 5182{index}\n",
        peer.private_keys[index], peer.public_key
    )
}

fn write_secret(cluster: &Cluster, entries: &[String]) {
    let secret = json!({ "metadata": { "name": "wireguard" }, "stringData": { "tunnels": entries.concat() } });
    let path = "/api/v1/namespaces/kube-system/secrets";
    wait_for("the Secret is written", || {
        cluster.request("PUT", &format!("{path}/wireguard"), &secret).or_else(|| cluster.request("POST", path, &secret))
    });
}

fn add_service(cluster: &Cluster, name: &str, address: IpAddr) {
    let mut service = load_balancer(name, &[address]);
    service["spec"]["ports"][0]["name"] = "first".into();
    cluster.insist("POST", SERVICES, &service);
    cluster.set_endpoints(name, &[cluster.lab.client()]);
}

fn start(nodes: &Nodes, node: &Host, manager: Manager) {
    let variables = format!(
        "vip_wireguard=true vip_interface=wg0 cp_enable=true svc_enable=true vip_address={TUNNEL_VIP} vip_subnet=32 \
         vip_leaderelection=true vip_nodename={node} k8s_config_file=/media/vip.conf \
         KUBERNETES_SERVICE_HOST=10.96.0.1 KUBERNETES_SERVICE_PORT_HTTPS=443"
    );
    match manager {
        // The TLS handshakes of two debug builds' checks would take all of the emulated processor.
        Manager::Vipd => {
            nodes.spawn_vipd(node, "manager", &format!("env {variables} VIPD_CHECK=none /media/vipd manager"))
        }
        Manager::KubeVip => nodes.spawn(node, "manager", &format!("env {variables} /media/kube-vip manager")),
    }
}

fn start_standby(nodes: &Nodes, node: &Host, manager: Manager) {
    start(nodes, node, manager);
    if manager == Manager::Vipd {
        return nodes.wait_until_both_are_ready();
    }
    let log =
        format!("sleep 1; journalctl _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID manager-{node})");
    wait_until("kube-vip knows the leader", || nodes.vm.try_sh(&log).stdout.contains("new leader elected"));
}

fn fail_over(nodes: &Nodes, manager: Manager, while_both_run: impl FnOnce()) {
    let [a, b] = both(nodes.lab);
    // kube-vip leaves this link behind on every node.
    nodes.sh(&a, "ip link add wg0 type wireguard");
    start(nodes, &a, manager);
    nodes.wait_until_served_by(&a);
    // This client's messages exceed the tunnel's MTU. Under kube-vip it connects, but gets no answer.
    if manager == Manager::Vipd {
        let client = nodes.peer.client.idle_client(SocketAddr::new(WEB, PORT));
        assert_served_in_turn(&[client], &[nodes.lab.client()]);
    }
    start_standby(nodes, &b, manager);

    nodes.step("SIGTERM", || {
        nodes.vm.sh("systemctl stop manager-a");
        nodes.wait_until_served_by(&b);
    });
    start_standby(nodes, &a, manager);
    nodes.step("kill -9", || {
        nodes.signal(&b, "manager", "KILL");
        nodes.wait_until_served_by(&a);
        match manager {
            Manager::Vipd => nodes.assert_silent(&b),
            Manager::KubeVip => nodes.lab.note(format!("=== the killed node sent {} packets", nodes.listen_to(&b))),
        }
    });
    start_standby(nodes, &b, manager);
    nodes.wait_until_served_by(&a);
    while_both_run();
    nodes.step("power loss", || {
        nodes.power_off(&a, "manager");
        nodes.wait_until_served_by(&b);
    });
}

fn follows_the_secret(cluster: &Cluster, nodes: &Nodes, [a, b]: [&Host; 2]) {
    let [first, second, third] =
        [(0, TUNNEL_VIP), (1, WEB), (2, LATER)].map(|(index, it)| entry(&nodes.peer, index, it));
    let wait_until_shown = |path: &str, text: &str| {
        wait_until(&format!("{path} has {text:?}"), || {
            cluster.insist("GET", path, &Value::Null).to_string().contains(text)
        });
    };
    nodes.step("mistakes in the Secret", || {
        add_service(cluster, "later", LATER);
        wait_until_shown("/api/v1/namespaces/default/events", "no WireGuard tunnel has the address");
        let misplaced_key = third.replace(ENDPOINT, &nodes.peer.private_keys[2]);
        write_secret(cluster, &[first.clone(), second.replace("peerPublicKey", "publicKey"), misplaced_key]);
        wait_until("the mistakes are reported", || {
            let problems = nodes.status(a)["processes"][0]["wireguard"]["problems"].to_string();
            problems.contains("wg1 keeps its last good settings") && problems.contains("wg2 cannot be used")
        });
        wait_until_shown(&format!("{SERVICES}/later"), "Its peerEndpoint is not valid");
        nodes.wait_until_served_by(a);
        assert!(!nodes.has_address(a, LATER) && !nodes.has_address(b, LATER));
    });
    nodes.step("a new tunnel, and a new port for another", || {
        write_secret(cluster, &[first.clone(), second.replace("51821", "51829"), third]);
        nodes.peer.probe(LATER, PORT).wait_until_answered();
        wait_until("the port has changed", || nodes.sh(a, "wg show wg1 listen-port") == "51829\n");
        nodes.wait_until_served_by(a);
    });
    nodes.step("a tunnel is removed", || {
        write_secret(cluster, &[first, second]);
        nodes.wait_until_tunnels_are(a, &["up", "up"]);
        nodes.wait_until_tunnels_are(b, &["standby", "standby"]);
        assert!([a, b].iter().all(|node| !nodes.sh(node, "ip link").contains("wg2")));
        nodes.wait_until_served_by(a);
    });
}
