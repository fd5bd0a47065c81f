//! Services that name a VLAN. The machine reaches VLAN 10 by its `trunk`, and the lab's hosts by a link named `trunk.10`.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::path::Path;

use socket2::{Domain, Protocol, Socket, Type};

use crate::ipvs::fill_media;
use crate::lab::*;
use crate::links::add_trunk;
use crate::machine::Machine;
use crate::pair::{HEARTBEAT, PORT};

const ANNOTATION: &str = "kube-vip.io/serviceVLAN";
/// As in a pod, `/proc/sys` is read-only.
const SANDBOX: &str = "-p ProtectKernelTunables=yes -p 'CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW'";

fn public() -> [IpAddr; 2] {
    ["203.0.113.5", "2001:db8:7::5"].map(|text| text.parse().unwrap())
}

/// The machine has the program as `/media/program`.
fn boot(program: &Path) -> (Cluster, Machine) {
    let cluster = Lab::with_nodes(["peer"]).ask_every(secs(1)).cluster_for_services();
    let lab = &cluster.lab;
    cluster.allow_events();
    fill_media(&cluster);
    fs::copy(program, lab.path("media/program")).unwrap();
    let vm = Machine::boot(lab);
    lab.add_lan("trunk.10", [&lab.node("peer"), lab.client()]);
    lab.switch().ip("link set dev vm-2 master trunk.10");
    lab.client().ip("address add 203.0.113.1/28 dev trunk.10\naddress add 2001:db8:7::1/64 dev trunk.10 nodad");
    vm.configure("eth0");
    add_trunk(&vm);
    (cluster, vm)
}

fn add_service(cluster: &Cluster, name: &str, addresses: &[IpAddr], vlan: &str) {
    let mut service = load_balancer(name, addresses);
    service["metadata"]["annotations"][ANNOTATION] = vlan.into();
    cluster.insist("POST", SERVICES, &service);
}

#[track_caller]
fn assert_served_by(lab: &Lab, addresses: &[IpAddr], node: &str) {
    for &address in addresses {
        wait_until(&format!("{node} serves {address}"), || {
            lab.client().idle_client(SocketAddr::new(address, PORT)).history()[0].server == node
        });
    }
}

fn index_of(vm: &Machine, link: &str) -> Option<String> {
    Some(vm.try_sh(&format!("cat /sys/class/net/{link}/ifindex"))).filter(Finished::succeeded).map(|it| it.stdout)
}

/// The client offers itself as a default router, with the prefix 2001:db8:bad::/64.
fn advertise_router(client: &Host) {
    let prefix = Ipv6Addr::new(0x2001, 0xdb8, 0xbad, 0, 0, 0, 0, 0).octets();
    let header = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    let option = [3, 4, 64, 0xc0, 0, 0, 7, 8, 0, 0, 7, 8, 0, 0, 0, 0];
    let socket = client.enter(|| Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))).unwrap();
    socket.set_multicast_hops_v6(255).unwrap();
    socket.set_multicast_loop_v6(false).unwrap();
    socket.bind_device(Some(b"trunk.10")).unwrap();
    let all_nodes = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, 0);
    socket.send_to(&[header, option, prefix].concat(), &all_nodes.into()).unwrap();
}

fn follows_router(vm: &Machine) -> bool {
    let state = vm.try_sh("ip -6 address show dev trunk.10; ip -6 route show dev trunk.10").expect_success();
    state.contains("2001:db8:bad:") || state.contains("default via")
}

#[test]
#[ignore = "`tests/run vm` runs it"]
fn a_vlan_link_lasts_for_as_long_as_a_service_needs_it() {
    let (cluster, vm) = boot(&vipd_path());
    let (lab, flags) =
        (&cluster.lab, format!("--services-vlans --services-prefix-length=28,64 --heartbeat={HEARTBEAT}"));
    let start = |unit: &str| {
        let command = format!("/media/program run --services --kubeconfig=/media/vip.conf {flags}");
        vm.sh(&format!("systemd-run --collect --unit={unit} {SANDBOX} {command}"));
    };
    vm.sh("ip link add link trunk name trunk.20 up type vlan id 20; ip link add link trunk name dmz type vlan id 30");
    add_service(&cluster, "public", &public(), "trunk.10");
    start("first");
    assert_served_by(lab, &public(), "vm");
    let index = index_of(&vm, "trunk.10");

    lab.note("=== an existing link is used and stays, and a bad value gets an event");
    let others = [("existing", "trunk.20"), ("typo", "trunk.5000"), ("orphan", "eth9.7"), ("renamed", "trunk.30")];
    for (number, (name, vlan)) in (1..).zip(others) {
        add_service(&cluster, name, &[IpAddr::from([198, 51, 100, number])], vlan);
    }
    wait_until("the existing link is used", || {
        vm.try_sh("ip address show dev trunk.20").stdout.contains("198.51.100.1/")
    });
    cluster.wait_for_event("typo", "Choose an ID from 1 to 4094");
    cluster.wait_for_event("orphan", "there is no link named eth9");
    cluster.wait_for_event("renamed", "that VLAN has a link of another name");
    others.iter().for_each(|(name, _)| cluster.delete_service(name));

    lab.note("=== the node follows no router on the VLAN");
    wait_until("an advertisement has been dropped", || {
        advertise_router(lab.client());
        !vm.try_sh("tc -s qdisc show dev trunk.10 parent ffff:fff1").expect_success().contains("dropped 0,")
    });
    assert!(!follows_router(&vm));

    lab.note("=== a spare keeps the link");
    start("second");
    wait_until("the spare waits", || vm.try_sh("journalctl --unit=second").stdout.contains("waits as a spare"));
    vm.sh("systemctl stop first");
    wait_until("the spare serves", || vm.try_sh("journalctl --unit=second").stdout.contains("using trunk.10"));
    assert_served_by(lab, &public(), "vm");
    assert_eq!(index_of(&vm, "trunk.10"), index);

    lab.note("=== a link that is deleted comes back");
    vm.sh("ip link delete trunk.10");
    wait_until("the link is back", || index_of(&vm, "trunk.10").is_some());
    assert_served_by(lab, &public(), "vm");

    lab.note("=== after a crash the addresses move, and the next vipd removes the link that is no longer needed");
    let peer = lab.node("peer");
    let _server = peer.answer_dual_stack(PORT);
    peer.start_services(&flags);
    peer.daemon().wait_for_log("using trunk.10");
    vm.sh("systemctl kill --signal=KILL second");
    // Nothing would wake a client that reached the dead daemon's address before it expired.
    wait_until("the peer holds the addresses", || public().iter().all(|&address| peer.has_address(address)));
    assert_served_by(lab, &public(), "peer");
    cluster.delete_service("public");
    assert!(index_of(&vm, "trunk.10").is_some());
    start("third");
    wait_until("the link is gone", || index_of(&vm, "trunk.10").is_none());

    lab.note("=== the link goes with its last Service, and with the daemon");
    add_service(&cluster, "public", &public(), "trunk.10");
    add_service(&cluster, "other", &[IpAddr::from([198, 51, 100, 9])], "trunk.40");
    wait_until("the address is held", || vm.try_sh("ip address show dev trunk.40").stdout.contains("198.51.100.9/"));
    cluster.delete_service("other");
    wait_until("the link is gone", || index_of(&vm, "trunk.40").is_none());
    assert!(index_of(&vm, "trunk.10").is_some());
    vm.sh("systemctl stop third");
    assert_eq!(["trunk.10", "trunk.20", "dmz"].map(|link| index_of(&vm, link).is_some()), [false, true, true]);
}

mod beside_kube_vip {
    use super::*;

    #[test]
    #[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
    fn kube_vip_serves_on_the_same_link_but_follows_its_router() {
        let (cluster, vm) = boot(Path::new(&std::env::var_os("KUBE_VIP_BIN").expect("KUBE_VIP_BIN is not set")));
        add_service(&cluster, "public", &public()[..1], "trunk.10");
        cluster.set_endpoints("public", &[&vm.host]);
        let settings = "vip_arp=true svc_enable=true vip_interface=eth0 vip_subnet=28 k8s_config_file=/media/vip.conf \
                        vip_leaseduration=120 vip_renewdeadline=100 vip_retryperiod=10";
        vm.sh(&format!("systemd-run {SANDBOX} env {settings} /media/program manager"));
        assert_served_by(&cluster.lab, &public()[..1], "vm");
        wait_until("the node follows the VLAN's router", || {
            advertise_router(cluster.lab.client());
            follows_router(&vm)
        });
        cluster.delete_service("public");
        wait_until("the link is gone", || index_of(&vm, "trunk.10").is_none());
    }
}
