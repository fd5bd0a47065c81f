//! The routing and the rules work on any link, so these tests need no WireGuard in the kernel. `tests/vm` has that.

use std::net::UdpSocket;
use std::time::Duration;

use socket2::SockRef;

use super::*;
use crate::config::wireguard::tests::{entry, secret};
use crate::election::ADDRESS_LIFETIME;
use crate::net::sandbox::{self, SavedRuleset, ip, nft, wait_until};
use crate::net::topology::Topology;

fn tunnel() -> Tunnel {
    secret("tunnels", &entry(1)).unwrap().remove(0).tunnel.unwrap()
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_tunnel_sends_only_while_it_is_held() {
    sandbox::enter();
    ip("link add name eth0 up type veth peer name t1");
    ip("link set dev t1 up");
    ip("address add 192.0.2.11/24 dev eth0");
    ip("address add 2001:db8::11/64 dev eth0 nodad");
    let (netlink, link) = (Netlink::route().unwrap(), Topology::read().unwrap().link_named("t1").unwrap().index);
    let (routing, rules_before) = (Routing::new(link, 51820, true), ip("rule"));
    routing.install(&netlink).unwrap();
    routing.install(&netlink).unwrap();

    // A connected socket keeps a copy of its route, as WireGuard does.
    routing.hold(ADDRESS_LIFETIME, &netlink).unwrap();
    let sockets = [("0.0.0.0:0", "192.0.2.1:51820"), ("[::]:0", "[2001:db8::1]:51820")].map(|(local, peer)| {
        let socket = UdpSocket::bind(local).unwrap();
        SockRef::from(&socket).set_mark(routing.encrypted_mark()).unwrap();
        socket.connect(peer).unwrap();
        socket
    });
    let state = || (sockets.each_ref().map(|socket| socket.send(&[]).is_ok()), routing.has_route(&netlink));
    assert_eq!(state(), ([true, true], true));
    let way = |mark: u32| ip(&format!("route get 192.0.2.1 mark {mark}"));
    assert!(way(routing.encrypted_mark()).contains("dev eth0") && way(routing.reply_mark()).contains("dev t1"));

    routing.release(&netlink).unwrap();
    assert_eq!(state(), ([false, false], false));
    routing.hold(Duration::from_secs(3), &netlink).unwrap();
    assert_eq!(state(), ([true, true], true));
    wait_until("the tunnel has fallen silent by itself", || state() == ([false, false], false));

    routing.uninstall(&netlink).unwrap();
    assert_eq!(ip("rule"), rules_before);
    assert!(!ip("route show table all").contains("blackhole"));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_saved_ruleset_loads_while_the_link_is_missing() {
    sandbox::enter();
    let mut tunnel = tunnel();
    tunnel.addresses.push("fd00::1".parse().unwrap());
    tunnel.allowed_ips.extend((0..255).map(|number| format!("fd00:{number}::/45").parse::<ipnet::IpNet>().unwrap()));
    rules::write(&rules::table(&tunnel.name).unwrap(), &tunnel, 0x76_0076).unwrap();
    let before = nft("list ruleset");
    assert!(before.contains("iifname \"t1\" drop") && before.contains("ip daddr 10.0.0.0/24"), "{before}");
    SavedRuleset::when(|_| true).load_after_flush();
    assert_eq!(nft("list ruleset"), before);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_link_of_another_kind_is_never_replaced() {
    sandbox::enter();
    ip("link add name t1 type veth peer name other");
    let mut tunnel = KernelTunnel::new(tunnel(), "192.0.2.1:51820".parse().unwrap());
    assert!(matches!(tunnel.prepare(false, true), Err(Error::ForeignLink)));
    tunnel.remove(false).unwrap();
    assert!(ip("link show type veth").contains("t1@other"));
}
