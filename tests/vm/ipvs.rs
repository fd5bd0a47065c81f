//! Services under the real kube-proxy in IPVS mode. The API server is outside the machine, and a pod is inside it.

use std::fs;
use std::time::Instant;

use serde_json::json;

use crate::lab::*;
use crate::machine::Machine;
use crate::pair::{HEARTBEAT, PORT, Pair, plan};

const POD: &str = "203.0.113.2";
const POD6: &str = "2001:db8:1::2";
/// conntrack keeps the connections that a move has broken. They would count among the clients when the addresses return.
const FORGET_CONNECTIONS: &str = "conntrack --flush";

#[test]
#[ignore = "`tests/run vm` runs it"]
fn services_fail_over_under_kube_proxy_in_ipvs_mode() {
    let cluster = plan().cluster_for_services();
    let lab = &cluster.lab;
    add_service(&cluster);
    fill_media(&cluster);
    let mut pair = Pair::boot(lab, |peer| peer.start_services(&format!("--heartbeat={HEARTBEAT}")));
    cluster.add_node_object(&pair.vm.host);
    pair.vm.configure("eth0");
    start_pod(&pair.vm);

    pair.step("with strictARP");
    let since = Instant::now();
    start_kube_proxy(&pair.vm, true);
    pair.start_service(&format!("services: true\nkubeconfig: /media/vip.conf\nheartbeat: {HEARTBEAT}"));
    pair.assert_stayed_since(since);
    pair.take_over();
    pair.assert_doctor_finds_nothing();
    pair.move_by("vipd drain");
    pair.vm.sh(&format!("vipd undrain; {FORGET_CONNECTIONS}"));
    pair.take_over();
    pair.unplug_holder();
    lab.assert_never_two_answerers();

    pair.step("without strictARP");
    pair.vm.sh(FORGET_CONNECTIONS);
    pair.vm.sh("systemctl stop kube-proxy; cd /proc/sys/net/ipv4/conf/all; echo 0 >arp_ignore; echo 0 >arp_announce");
    start_kube_proxy(&pair.vm, false);
    wait_until("both nodes answer", || lab.answerers(VIP).len() == 2);
    assert!(pair.vm.try_sh("vipd doctor").stdout.contains("strictARP"));
    pair.take_over();
    pair.unplug_holder();
}

fn add_service(cluster: &Cluster) {
    cluster.insist("POST", SERVICES, &load_balancer("web", &[VIP, VIP6]));
    for (family, address) in [("IPv4", POD), ("IPv6", POD6)] {
        let slice = json!({
            "metadata": { "generateName": "web-", "labels": { "kubernetes.io/service-name": "web" } },
            "addressType": family,
            "endpoints": [{ "addresses": [address], "nodeName": "vm", "conditions": { "ready": true } }],
            "ports": [{ "port": PORT }],
        });
        cluster.insist("POST", SLICES, &slice);
    }
}

/// Gives the machine kube-proxy, and kubeconfigs that name their files by the machine's paths.
pub fn fill_media(cluster: &Cluster) {
    let lab = &cluster.lab;
    cluster.write_kubeconfig("admin.conf", "admin", lab.router().address());
    for name in ["ca.crt", "admin.conf", "admin.crt", "admin.key", "vip.conf", "vip.crt", "vip.key"] {
        let text = fs::read_to_string(lab.path(name)).unwrap();
        lab.write(&format!("media/{name}"), text.replace(lab.path("").to_str().unwrap(), "/media/"));
    }
    fs::copy(kubernetes_program("kube-proxy"), lab.path("media/kube-proxy")).unwrap();
}

/// The machine's own server stops, so that only IPVS can bring a client an answer.
fn start_pod(vm: &Machine) {
    vm.sh(&format!(
        "systemctl stop answer.socket
         echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
         ip netns add pod
         ip link add pod up type veth peer name eth0 netns pod
         ip address add 203.0.113.1/24 dev pod
         ip address add 2001:db8:1::1/64 dev pod nodad
         ip -netns pod link set eth0 up
         ip -netns pod address add {POD}/24 dev eth0
         ip -netns pod address add {POD6}/64 dev eth0 nodad
         ip -netns pod route add default via 203.0.113.1
         ip -netns pod route add default via 2001:db8:1::1
         systemd-run ip netns exec pod systemd-socket-activate --inetd --accept --listen={PORT} /usr/local/bin/answer"
    ));
}

fn start_kube_proxy(vm: &Machine, strict_arp: bool) {
    let flags = format!("--kubeconfig=/media/admin.conf --proxy-mode=ipvs --ipvs-strict-arp={strict_arp}");
    vm.sh(&format!("systemd-run --collect --unit=kube-proxy /media/kube-proxy {flags}"));
    wait_until("kube-proxy has both addresses", || {
        let addresses = vm.try_sh("ip address show dev kube-ipvs0").stdout;
        addresses.contains(&format!("{VIP}/32")) && addresses.contains(&format!("{VIP6}/128"))
    });
}
