//! Two instances on one node: the second waits as a spare, and takes over in place.

use std::time::Instant;

use serde_json::json;

use crate::commands::{assert_fails, group, wait_until_acquainted};
use crate::hooks::{RECORD, events};
use crate::lab::*;
use crate::monitoring::{get, wait_for_metric};

/// Node `a` holds the VIP, and `b` would take it if it were let go.
fn held_by_a(flags: &[&str]) -> (Lab, Host, Host) {
    let lab = Lab::with_nodes(["a", "b"]).flags(flags.iter().copied()).build();
    let [a, b] = lab.each_node();
    a.start();
    lab.wait_until_held_by(&a);
    b.start();
    wait_until_acquainted(&lab, &a);
    (lab, a, b)
}

fn start_spare(node: &Host) -> Process {
    let spares = || group(node)["spares"].as_array().unwrap().len();
    let before = spares();
    let spare = node.start();
    wait_until("the spare is listed", || spares() > before);
    spare
}

#[test]
fn a_spare_takes_over_with_the_address_left_on_the_link() {
    let (lab, a, _) = held_by_a(&["--metrics-address", ":2112", RECORD[0], RECORD[1]]);
    let first = a.daemon();
    let spare = start_spare(&a);
    a.wait_for_status("waits to take over");
    let client = lab.client().watching(VIP);
    client.wait_until_served_by(&a);
    let since = Instant::now();

    assert!(first.terminate().success());
    spare.wait_for_log("left it in place");
    lab.assert_holder_stays_for(&a, secs(6));
    lab.assert_held_since(&a, since);
    assert_eq!(client.servers_since(since), std::slice::from_ref(&a));

    wait_until_acquainted(&lab, &a);
    wait_for_metric(&a, &format!("vipd_holder{{group=\"{VIP}\"}} 1"));
    assert!(!spare.log().contains("WARN"), "{}", spare.log());
    assert_eq!(events(&lab, &a), "gained");
}

#[test]
fn a_spare_takes_over_in_place_under_a_quorum() {
    let lab = Lab::with_nodes(["a", "b", "c"]).quorum().start();
    let holder = lab.wait_for_holder();
    let first = holder.daemon();
    let spare = start_spare(&holder);
    let since = Instant::now();

    first.terminate();
    spare.wait_for_log("left it in place");
    lab.assert_holder_stays(&holder);
    lab.assert_held_since(&holder, since);
}

#[test]
fn a_spare_starts_when_the_first_instance_is_killed() {
    let (lab, a, _) = held_by_a(&[]);
    let first = a.daemon();
    start_spare(&a);
    let since = Instant::now();

    first.kill();
    lab.assert_holder_stays_for(&a, secs(7));
    lab.assert_held_since(&a, since);
    assert_eq!(group(&a)["role"], "holder");
}

#[test]
fn a_dead_spare_is_forgotten_and_the_vip_goes_to_another_node() {
    let (lab, a, b) = held_by_a(&[]);
    let first = a.daemon();
    start_spare(&a).kill();
    wait_until("the spare is forgotten", || group(&a)["spares"] == json!([]));

    first.terminate();
    first.wait_for_log(&format!("handed over to {}", b.address()));
    lab.wait_until_held_by(&b);
}

#[test]
fn a_frozen_spare_is_passed_over_and_wakes_as_a_standby() {
    let (lab, a, b) = held_by_a(&[]);
    let first = a.daemon();
    let spare = start_spare(&a);
    spare.freeze();

    first.terminate();
    first.wait_for_log(&format!("handed over to {}", b.address()));
    lab.wait_until_held_by(&b);
    spare.thaw();
    a.wait_for_status("is held by b");
    lab.assert_holder_stays(&b);
    lab.assert_never_two_answerers();
}

#[test]
fn the_vip_is_taken_back_from_a_spare_that_fails_during_the_handover() {
    use std::io::{BufRead, BufReader, Write};
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    let (lab, a, b) = held_by_a(&[]);
    // No real spare can be stopped between two messages, so the test plays one.
    let name = SocketAddr::from_abstract_name(format!("vipd/{VIP}")).unwrap();
    let mut spare = a.enter(|| UnixStream::connect_addr(&name)).unwrap();
    let mut heard = BufReader::new(spare.try_clone().unwrap()).lines().map(Result::unwrap);
    writeln!(spare, "{}", json!({"version": 1, "command": "wait_as_spare", "release": "0", "vips": [VIP]})).unwrap();
    assert!(heard.next().unwrap().contains("waiting"));

    a.daemon().signal(Signal::TERM);
    assert!(heard.next().unwrap().contains("are_you_there"));
    writeln!(spare, "\"here\"").unwrap();
    assert!(heard.next().unwrap().contains("take_over"));

    assert!(a.daemon().wait_for_exit().success());
    assert!(!a.has_address(VIP));
    lab.wait_until_held_by(&b);
    lab.assert_never_two_answerers();
}

#[test]
fn the_newest_spare_inherits_and_the_other_goes_on_waiting() {
    let (lab, a, _) = held_by_a(&[]);
    let first = a.daemon();
    let (older, newer) = (start_spare(&a), start_spare(&a));
    let since = Instant::now();

    first.terminate();
    newer.wait_for_log("left it in place");
    a.wait_for_status("waits to take over");
    newer.terminate();
    older.wait_for_log("left it in place");
    lab.assert_holder_stays(&a);
    lab.assert_held_since(&a, since);
}

#[test]
fn the_metrics_port_goes_to_the_successor_and_not_to_another_spare() {
    let (_lab, a, _) = held_by_a(&["--metrics-address", ":2112"]);
    let first = a.daemon();
    // Waiting for this one's answer keeps the port free for most of a second.
    start_spare(&a).freeze();
    for _ in 0..3 {
        start_spare(&a);
    }

    first.terminate();
    a.daemon().wait_for_log("left it in place");
    wait_for_metric(&a, &format!("vipd_holder{{group=\"{VIP}\"}} 1"));
}

#[test]
fn a_drain_passes_to_the_spare() {
    let (lab, a, b) = held_by_a(&[]);
    let first = a.daemon();
    a.vipd(["drain"]).expect_success();
    let spare = start_spare(&a);

    first.terminate();
    spare.wait_for_log("no longer a spare");
    assert_eq!(group(&a)["nodes"][0]["drained"], true);
    lab.assert_holder_stays(&b);
}

#[test]
fn a_spare_is_healthy_and_stops_without_touching_the_vip() {
    let (lab, a, _) = held_by_a(&[]);
    let spare = a.start_with(["--metrics-address", ":2112"]);
    wait_for_metric(&a, &format!("vipd_spare{{group=\"{VIP}\"}} 1"));
    assert!(get(&a, 2112, "/healthz").unwrap().starts_with("HTTP/1.1 200"));
    let since = Instant::now();

    assert!(spare.terminate().success());
    lab.assert_holder_stays(&a);
    lab.assert_held_since(&a, since);
}

#[test]
fn a_group_that_shares_a_vip_with_another_instances_is_refused() {
    let [lower, second, higher] = [99, 101, 102].map(ipv4);
    let lab = Lab::with_nodes(["a"]).vips([VIP, second]).start();
    let [a] = lab.each_node();
    lab.wait_until_held_by(&a);
    let since = Instant::now();
    let expect_refusals = || {
        for (other, shared) in [(lower, VIP), (lower, second), (higher, second), (second, second)] {
            let refused = a.vipd(["run", &format!("--vip={other},{shared}")]);
            assert_fails(refused, 2, &format!("already keeps {shared}, in a different group"));
        }
    };
    expect_refusals();

    // The VIPs stay taken when a spare inherits them, and when it finds them after a crash.
    for signal in [Signal::TERM, Signal::KILL] {
        let (first, spare) = (a.daemon(), start_spare(&a));
        first.signal(signal);
        spare.wait_for_log("holding");
        expect_refusals();
    }
    assert_eq!(a.status()["groups"].as_array().unwrap().len(), 1);
    assert!(!a.has_address(lower) && !a.has_address(higher));
    lab.assert_held_since(&a, since);
}
