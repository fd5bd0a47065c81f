//! A group never takes another host's address, whichever of its VIPs that is and however it came to be listed.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

fn write_file(lab: &Lab, node: &Host, vips: &[IpAddr]) -> String {
    lab.write(&format!("{node}.yaml"), serde_json::json!({ "vip": vips }).to_string())
}

fn start(lab: &Lab, node: &Host, vips: &[IpAddr]) {
    node.start_daemon(node.command(vipd_path()).args(["run", "--config", &write_file(lab, node, vips)]));
}

fn reload(lab: &Lab, node: &Host, vips: &[IpAddr]) {
    let reloads = || node.daemon().log().matches("reloaded").count();
    let before = reloads();
    write_file(lab, node, vips);
    node.daemon().signal(Signal::HUP);
    wait_until("the file is read", || reloads() > before);
}

/// The first node holds `vip`.
fn held_by_a(nodes: &[&str], vip: IpAddr) -> Lab {
    let lab = Lab::with_nodes(nodes.iter().copied()).vips([vip]).build();
    for node in lab.nodes() {
        start(&lab, &node, &[vip]);
        lab.wait_until_held_by(&lab.node("a"));
    }
    lab.settle();
    lab
}

fn give(host: &Host, address: IpAddr) {
    host.ip(&format!("address add {address} dev eth0{}", if address.is_ipv6() { " nodad" } else { "" }));
}

fn assert_never_announced(lab: &Lab, address: IpAddr, since: Instant) {
    assert!(lab.nodes().iter().all(|node| lab.announcements(node, address, since).is_empty()));
}

#[test]
fn a_reload_that_adds_a_live_hosts_address_is_refused_and_the_good_vip_stays() {
    // The lower address would become the group's lead VIP.
    for (vip, typos) in [(VIP, [ipv4(101), ipv4(99)]), (VIP6, [ipv6(101), ipv6(99)])] {
        let lab = held_by_a(&["a", "b"], vip);
        let ([a, b], since) = (lab.each_node(), Instant::now());
        for typo in typos {
            give(lab.client(), typo);
            for node in [&b, &a] {
                reload(&lab, node, &[vip, typo]);
                node.daemon().wait_for_log(&format!("{typo} is in use by another host, {}", lab.client().mac()));
            }
            assert_never_announced(&lab, typo, since);
        }
        lab.assert_held_since(&a, since);
    }
}

#[test]
fn a_reload_adds_a_free_address_on_every_node_though_the_holder_answers_for_it() {
    for udp in [true, false] {
        let (lab, vips) = (held_by_a(&["a", "b", "c"], VIP), [VIP, ipv4(101)]);
        if !udp {
            lab.drop_udp();
        }
        let [a, b, c] = lab.each_node();
        reload(&lab, &b, &vips);
        lab.settle();
        let to_b = ["move".to_owned(), b.address().to_string()];
        wait_until("b holds both", || b.has_address(vips[1]) || a.vipd(&to_b).succeeded());
        lab.settle();
        reload(&lab, &a, &vips);
        reload(&lab, &c, &vips);
        assert!(lab.nodes().iter().all(|node| !node.daemon().log().contains("not reloaded")));
    }
}

#[test]
fn a_standby_that_lists_a_live_hosts_address_takes_it_in_no_move_or_failover() {
    for (vip, typo) in [(VIP, ipv4(101)), (VIP6, ipv6(101))] {
        let lab = held_by_a(&["a", "b"], vip);
        let ([a, b], since) = (lab.each_node(), Instant::now());
        give(lab.client(), typo);
        b.terminate();
        start(&lab, &b, &[vip, typo]);
        lab.settle();

        assert!(!a.vipd(["move"]).succeeded());
        lab.wait_until_held_by(&a);
        a.power_off();
        b.wait_for_status(&format!("{} answers for the VIP, and is not a vipd node", lab.client().mac()));
        assert_never_announced(&lab, typo, since);

        lab.client().ip(&format!("address del {typo} dev eth0"));
        wait_until("b takes both", || b.has_address(vip) && b.has_address(typo));
    }
}

#[test]
fn another_host_that_is_quietly_given_any_of_the_vips_is_reported() {
    let vips = [VIP, ipv4(101), VIP6];
    let lab = Lab::with_nodes(["a"]).vips(vips).start();
    let a = lab.wait_for_holder();
    for vip in vips.into_iter().rev() {
        give(lab.client(), vip);
        a.daemon().wait_for_log(&format!("conflict over {vip}: {}", lab.client().mac()));
    }
    let status = a.vipd(["status"]).stdout;
    assert!(vips.iter().all(|vip| status.contains(&format!("{vip}: {}", lab.client().mac()))), "{status}");
    lab.assert_frame_budget_kept();
}
