//! The lab itself, with addresses moved by hand: its judges must see what is there, and it must leave nothing behind.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs, thread};

use crate::lab::*;

fn plant(node: &Host) {
    node.ip(&format!("address add {VIP}/32 dev eth0\naddress add {VIP6}/128 dev eth0 nodad"));
}

fn fails(check: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(check)).is_err()
}

#[test]
fn the_observer_counts_the_answerers_in_both_families() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).build();
    let [a, b] = lab.each_node();
    lab.assert_vacant_for(millis(100));

    plant(&a);
    lab.wait_until_held_by(&a);
    lab.assert_promises_kept();

    plant(&b);
    for vip in [VIP, VIP6] {
        wait_until("both answer", || lab.answerers(vip) == [a.mac(), b.mac()]);
    }
    assert!(fails(|| lab.assert_never_two_answerers()));
    assert!(fails(|| lab.assert_holder_stays_for(&a, millis(200))));

    a.power_off();
    lab.wait_until_held_by(&b);
    b.lose_carrier();
    a.power_on();
    lab.wait_until_vacant();
}

#[test]
fn a_client_learns_who_served_it_and_for_how_long_nobody_did() {
    for vip in [VIP, VIP6] {
        let lab = Lab::with_nodes(["a", "b"]).build();
        let b = lab.node("b");
        plant(&b);
        let client = lab.client().watching(vip);
        client.wait_until_served_by(&b);
        assert_eq!(lab.client().connect(vip).unwrap().server, b);

        let before = Instant::now();
        lab.block([&b], [lab.client()]);
        wait_until("the outage has lasted", || client.outage_since(before).length > millis(300));
        assert!(client.outage_since(before).ongoing);

        lab.heal();
        client.wait_until_served_by(&b);
        let outage = client.outage_since(before);
        assert!(!outage.ongoing && outage.length > millis(300), "{outage:?}");
        assert!(fails(|| client.assert_lost_nothing_since(before)));
    }
}

#[test]
fn dropping_udp_spares_the_client() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.drop_udp();
    for address in [b.address(), b.address6()] {
        let start = Instant::now();
        let from_node = a.watching(address);
        lab.client().watching(address).wait_until_served_by(&b);
        assert_eq!(a.connect(address).unwrap().server, b);
        assert_eq!(from_node.server_since(start), None);
    }
}

#[test]
fn a_thirteenth_frame_breaks_the_budget() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let (wire, frame) = (PacketSocket::on_link(&a, "eth0"), Frame::question(a.mac(), a.address(), VIP));
    (0..12).for_each(|_| wire.send(&frame));
    wait_until("the switch has seen them", || lab.busiest_second(&a).len() == 12);
    lab.assert_frame_budget_kept();

    (0..13).for_each(|_| wire.send(&frame));
    wait_until("the switch has seen them", || lab.busiest_second(&a).len() > 12);
    assert!(fails(|| lab.assert_frame_budget_kept()));
}

#[test]
fn hosts_behind_the_router_reach_the_vip_and_no_route_leads_out() {
    let lab = Lab::with_nodes(["a"]).build();
    let (a, far) = (lab.node("a"), lab.add_host("far"));
    lab.cable((lab.router(), "eth1"), (&far, "eth0"));
    lab.router().ip("address add 198.51.100.1/24 dev eth1");
    far.ip("address add 198.51.100.2/24 dev eth0\nroute add default via 198.51.100.1");
    plant(&a);
    far.watching(VIP).wait_until_served_by(&a);

    assert_eq!(lab.router().ip("route show default"), "");
    assert!(lab.router().enter(|| UdpSocket::bind("0.0.0.0:0")?.connect("203.0.113.1:9")).is_err());
}

/// Runs itself in a second process, which builds a lab and is killed.
#[test]
fn a_lab_ends_with_a_test_process_that_is_killed() {
    if env::var_os("LAB_DOOMED").is_some() {
        let lab = Lab::with_nodes(["a"]).build();
        let a = lab.node("a");
        let sleeper = a.spawn(a.command("sleep").arg("600"));
        sleeper.freeze();
        println!("\nsleeper {}", sleeper.id());
        return thread::sleep(TIMEOUT);
    }

    let directory = tempfile::tempdir().unwrap();
    let mut doomed = Command::new(env::current_exe().unwrap());
    doomed.args(["a_lab_ends_with_a_test_process", "--nocapture"]).env("LAB_DOOMED", "1");
    let mut doomed = doomed.env("TMPDIR", directory.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(doomed.stdout.take().unwrap()).lines().map_while(Result::ok);
    let sleeper = lines.find_map(|line| line.strip_prefix("sleeper ").map(str::to_owned)).unwrap();
    let has_network = || fs::read_link(format!("/proc/{sleeper}/ns/net")).is_ok();
    assert!(has_network());

    doomed.kill().unwrap();
    doomed.wait().unwrap();
    wait_until("the frozen program is gone", || !has_network());
}
