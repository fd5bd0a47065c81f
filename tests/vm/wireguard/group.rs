//! `vipd run` with the manual's file.

use std::net::{IpAddr, SocketAddr};

use super::nodes::Nodes;
use super::peer::{CLOSED_PORT, ENDPOINT, ENDPOINT6, Peer};
use super::{TUNNEL_VIP, both, plan};
use crate::lab::manual::Page;
use crate::lab::*;
use crate::pair::PORT;

const FILE: &str = "/etc/vipd/wg0.conf";
const TUNNEL_VIP6: &str = "fd00::100";
/// The peer sends it into the tunnel, although it is no VIP.
const OF_THE_NODE: &str = "10.0.0.11";

#[test]
#[ignore = "`tests/run vm` runs it"]
fn a_tunnel_follows_its_vip() {
    let (lab, page) = (plan().build(), Page::read("reference/wireguard.md"));
    let peer = Peer::start(&lab, &[&format!("{TUNNEL_VIP},{TUNNEL_VIP6},{OF_THE_NODE}")]);
    let file =
        page.file(FILE).replace("SHARED_BY_THE_NODES", &peer.private_keys[0]).replace("OF_THE_PEER", &peer.public_key);
    let command = format!("/media/{}", page.blocks("sh")[0].trim());
    lab.write("media/wg0.conf", &file);
    let dual_stack =
        file.replace("[Peer]", &format!("Address = {TUNNEL_VIP6}\nListenPort = 51821\n[Peer]\nAllowedIPs = ::/0"));
    lab.write("media/dual-stack.conf", dual_stack.replace(ENDPOINT, ENDPOINT6));
    let (mut nodes, [a, b]) = (Nodes::boot(&lab, peer), both(&lab));
    nodes.probes.push(nodes.peer.probe(TUNNEL_VIP, CLOSED_PORT));
    nodes.vm.sh(&format!("install -D /media/wg0.conf {FILE}"));

    nodes.step("a node whose tunnel cannot work gives way", || {
        nodes.sh(&b, "ip link add wg0 type wireguard");
        nodes.spawn_vipd(&b, "vipd", &command);
        nodes.wait_until_tunnels_are(&b, &["failed"]);
        nodes.spawn_vipd(&a, "vipd", &command);
        nodes.wait_until_served_by(&a);
        assert!(nodes.sh(&b, "vipd doctor || true").contains("another program's link has that name"));
        nodes.sh(&b, "ip link delete wg0");
        nodes.wait_until_both_are_ready();
    });
    admits_only_the_vip(&nodes, &a);
    moves_as_planned(&nodes, &a, &b, &[TUNNEL_VIP]);
    nodes.step("kill -9", || {
        nodes.signal(&b, "vipd", "KILL");
        nodes.wait_until_served_by(&a);
        nodes.sh(&b, "nft flush ruleset");
        nodes.assert_silent(&b);
    });
    nodes.spawn_vipd(&b, "vipd", &command);
    nodes.wait_until_both_are_ready();
    nodes.wait_until_tunnels_are(&b, &["standby"]);
    assert_eq!(nodes.sh(&b, "wg show wg0 private-key"), "(none)\n");
    lab.assert_never_two_answerers();
    is_repaired(&nodes, &a);
    survives_a_partition(&nodes, &a, &b);

    let vip6: IpAddr = TUNNEL_VIP6.parse().unwrap();
    let command = format!("{command} --vip {vip6}");
    nodes.step("a stop leaves nothing behind", || {
        nodes.vm.sh(&format!("systemctl stop vipd-a vipd-b; cp /media/dual-stack.conf {FILE}"));
        for node in [&a, &b] {
            let left = nodes.sh(node, "sh -c 'ip link; ip rule; ip route show table all; nft list tables'");
            assert!(["wg0", "fwmark", "blackhole", "vipd"].iter().all(|word| !left.contains(word)), "{left}");
        }
    });
    nodes.probes.push(nodes.peer.probe(vip6, CLOSED_PORT));
    nodes.spawn_vipd(&a, "vipd", &command);
    nodes.wait_until_served_by(&a);
    is_replaced_in_place(&nodes, &a, &command);
    nodes.spawn_vipd(&b, "vipd", &command);
    nodes.wait_until_both_are_ready();
    moves_as_planned(&nodes, &a, &b, &[TUNNEL_VIP, vip6]);
    nodes.step("a freeze, with the tunnel over IPv6", || {
        nodes.signal(&b, "vipd", "STOP");
        nodes.wait_until_served_by(&a);
        nodes.assert_silent(&b);
        nodes.signal(&b, "vipd", "CONT");
        nodes.wait_until_both_are_ready();
    });
    nodes.step("power loss", || {
        nodes.power_off(&a, "spare");
        nodes.wait_until_served_by(&b);
    });
    nodes.assert_no_key_is_shown();
}

fn admits_only_the_vip(nodes: &Nodes, holder: &Host) {
    nodes.sh(holder, &format!("ip address add {OF_THE_NODE} dev lo"));
    let client = &nodes.peer.client;
    let reaches =
        |address: IpAddr| client.run(client.command("ping").args(["-c1", "-W5", &address.to_string()])).succeeded();
    // The peer would drop a reply that did not use the tunnel, so the node's own count is what shows the filter.
    let echoes = || nodes.sh(holder, "nstat --ignore --noupdate --zeros IcmpInEchos");
    let before = echoes();
    assert!(!reaches(OF_THE_NODE.parse().unwrap()) && echoes() == before);
    assert!(reaches(TUNNEL_VIP) && echoes() != before);
    // The tunnel allows every source, and yet a client on the link gets its replies there.
    nodes.lab.client().ip(&format!("route add {TUNNEL_VIP} dev eth0"));
    manual::sh(nodes.lab.client(), &format!("ping -c1 -W10 {TUNNEL_VIP}"));
}

/// The idle clients' questions and answers are far larger than the tunnel's MTU.
fn moves_as_planned(nodes: &Nodes, from: &Host, to: &Host, vips: &[IpAddr]) {
    let server = format!("systemd-socket-activate --inetd --accept --listen={PORT} /usr/local/bin/answer");
    [from, to].into_iter().for_each(|node| nodes.spawn(node, "server", &server));
    let clients = Vec::from_iter(vips.iter().map(|vip| nodes.peer.client.idle_client(SocketAddr::new(*vip, PORT))));
    wait_until("the standby knows of the clients", || {
        nodes.status(to)["groups"][0]["clients"]["replicated"] == vips.len()
    });
    nodes.step("a planned move", || {
        nodes.sh(from, "vipd move");
        nodes.wait_until_served_by(to);
    });
    assert_served_in_turn(&clients, &[&nodes.vm.host, &nodes.vm.host]);
    nodes.wait_until_tunnels_are(from, &["standby"]);
    nodes.wait_until_tunnels_are(to, &["up"]);
    drop(clients);
    nodes.vm.sh("systemctl stop server-a server-b");
}

fn is_repaired(nodes: &Nodes, holder: &Host) {
    for damage in ["nft flush ruleset", "ip link delete wg0"] {
        nodes.step(damage, || {
            nodes.sh(holder, damage);
            nodes.wait_until_served_by(holder);
        });
    }
}

/// The node that yields has made the later handshake.
fn survives_a_partition(nodes: &Nodes, holder: &Host, standby: &Host) {
    nodes.lab.drop_frames("iifname { vm, vm-2 } oifname { vm, vm-2 }");
    nodes.wait_until_tunnels_are(standby, &["up"]);
    nodes.step("a partition heals", || {
        nodes.lab.heal();
        nodes.wait_until_tunnels_are(standby, &["standby"]);
        nodes.wait_until_served_by(holder);
    });
}

/// No standby runs yet. The emulated machine hands over so slowly that one might take the VIP.
fn is_replaced_in_place(nodes: &Nodes, holder: &Host, command: &str) {
    let link = || nodes.sh(holder, "ip -oneline link show wg0");
    let before = link();
    nodes.spawn_vipd(holder, "spare", command);
    wait_until("the spare waits", || nodes.status(holder)["groups"][0]["spares"][0].is_object());
    nodes.step("a spare takes over", || {
        nodes.vm.sh(&format!("systemctl stop vipd-{holder}; sleep 7"));
        nodes.wait_until_tunnels_are(holder, &["up"]);
        nodes.wait_until_served_by(holder);
    });
    assert_eq!(link(), before);
}
