//! `vipd status`, `move` and `drain`, as an operator uses them.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Instant;

use serde_json::{Value, json};

use crate::lab::*;

/// The status of the node's first group.
pub fn group(node: &Host) -> Value {
    node.status()["groups"][0].take()
}

/// Waits until the node has learnt the names of all the others, which takes UDP in both directions.
pub fn wait_until_acquainted(lab: &Lab, node: &Host) {
    wait_until(&format!("{node} knows every node"), || {
        let status = group(node);
        let is_known = |other: &Host| {
            status["nodes"].as_array().unwrap().iter().any(|node| node["name"] == other.name() && node["udp"] != false)
        };
        lab.nodes().iter().all(is_known) && !status["holder"].is_null()
    });
}

#[track_caller]
pub fn assert_fails(finished: Finished, code: i32, words: &str) {
    assert!(finished.code == Some(code) && finished.stderr.contains(words), "{finished:?}");
}

#[test]
fn status_names_the_holder_and_every_node() {
    let lab = Lab::with_nodes(["a", "b", "c"]).start();
    let holder = lab.wait_for_holder();
    let standby = lab.nodes_other_than(&holder).remove(0);
    wait_until_acquainted(&lab, &holder);
    wait_until_acquainted(&lab, &standby);

    holder.wait_for_status(&format!("{VIP} is held by {holder} (this node) on eth0, for "));
    standby.wait_for_status(&format!("{VIP} is held by {holder} on eth0, for "));
    let status = group(&standby);
    assert_eq!(status["role"], "standby");
    assert_eq!(status["vips"], json!([VIP]));
    assert_eq!(status["holder"]["address"], json!(holder.address()));
    assert_eq!(status["nodes"][0]["name"], standby.name());
    assert_eq!(status["problems"], json!([]));
}

#[test]
fn status_without_a_daemon_fails_and_says_where_to_run_it() {
    let lab = Lab::with_nodes(["a"]).start();
    lab.wait_for_holder();
    assert_fails(lab.client().vipd(["status"]), 1, "no vipd is running here");
}

#[test]
fn status_of_a_frozen_daemon_gives_up() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    a.freeze();
    assert_fails(a.vipd(["status"]), 1, "does not answer");
}

#[test]
fn status_says_why_this_node_is_not_ready() {
    let lab = Lab::with_nodes(["a"]).flags(["--check", "tcp://127.0.0.1:9"]).start();
    let screen = lab.wait_for_holder().wait_for_status("no: ");
    assert!(screen.contains("refused"), "{screen}");
}

#[test]
fn status_names_blocked_udp_for_as_long_as_it_lasts() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.drop_udp();
    a.start();
    b.start();
    a.wait_for_status(&format!("peer UDP is blocked between this node and {}", b.address()));
    assert_eq!(group(&a)["problems"][0]["kind"], "udp_blocked");

    lab.heal();
    wait_until("the problem is gone", || group(&a)["problems"] == json!([]));
}

#[test]
fn status_names_a_wrong_key_and_does_not_blame_the_firewall() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    a.start_with(["--key-file", &lab.write("one", [b'1'; 32])]);
    b.start_with(["--key-file", &lab.write("other", [b'2'; 32])]);
    for (node, other) in [(&a, &b), (&b, &a)] {
        let screen = node.wait_for_status(&format!("{}: wrong key", other.address()));
        assert!(!screen.contains("blocked"), "{screen}");
    }
}

#[test]
fn a_watch_outlasts_the_daemon() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    let watch = a.spawn(a.command(vipd_path()).args(["status", "--watch", "--json"]));
    watch.wait_for_log(r#""role":"holder""#);
    a.terminate();
    wait_until("the watch says that no daemon runs", || {
        let last: Value = serde_json::from_str(watch.log().lines().last().unwrap()).unwrap();
        last["groups"] == json!([])
            && last["error"].as_str().is_some_and(|why| why.starts_with("no vipd is running here"))
    });
    assert!(watch.is_running());
}

#[test]
fn move_takes_a_name_an_address_or_nothing_on_any_node() {
    let lab = Lab::with_nodes(["a", "b", "c"]).start();
    let first = lab.wait_for_holder();
    let [second, third] = lab.nodes_other_than(&first).try_into().unwrap();
    lab.nodes().iter().for_each(|node| wait_until_acquainted(&lab, node));

    assert_eq!(first.vipd(["move", third.name()]).expect_success().trim(), format!("{VIP} moved to {third}"));
    lab.wait_until_held_by(&third);
    assert!(third.vipd(["move", third.name()]).expect_success().contains("already held"));

    first.vipd(["move", &second.address().to_string()]).expect_success();
    lab.wait_until_held_by(&second);

    second.vipd(["move"]).expect_success();
    lab.wait_for_holder_other_than(&second);
    lab.assert_never_two_answerers();
}

#[test]
fn a_move_that_cannot_be_made_fails_and_leaves_the_vip() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    assert_fails(a.vipd(["move"]), 1, "no standby");
    assert_fails(a.vipd(["move", "z"]), 1, "no node is named \"z\"");
    assert_fails(a.vipd(["move", "192.0.2.77"]), 1, "not being heard");
    assert_fails(a.vipd(["move", "--group", "web"]), 2, "This node runs: 192.0.2.100");
    lab.assert_holder_stays(&a);
}

#[test]
fn a_drained_node_gives_the_vip_up_and_is_passed_over_until_undrained() {
    let lab = Lab::with_nodes(["a", "b"]).start();
    let drained = lab.wait_for_holder();
    let other = lab.nodes_other_than(&drained).remove(0);
    wait_until_acquainted(&lab, &drained);

    drained.vipd(["drain"]).expect_success();
    assert!(!drained.has_address(VIP));
    lab.wait_until_held_by(&other);
    other.wait_for_status("standby, drained");
    assert_fails(other.vipd(["move", drained.name()]), 1, "drained");

    drained.vipd(["undrain"]).expect_success();
    lab.assert_holder_stays(&other);
    other.vipd(["move", drained.name()]).expect_success();
    lab.wait_until_held_by(&drained);
}

#[test]
fn a_drain_outlasts_a_restart_and_a_reboot_until_undrained() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    let start_a = || a.start_with(["--priority=200", "--preempt-after=0s"]);
    start_a();
    lab.wait_until_held_by(&a);
    b.start();
    lab.settle();
    assert!(!a.vipd(["drain"]).expect_success().contains("will end"));
    lab.wait_until_held_by(&b);

    let since = Instant::now();
    a.terminate();
    start_a();
    a.wait_for_status("standby, drained");
    b.wait_for_status("standby, drained");
    a.power_off();
    a.power_on();
    start_a();
    a.wait_for_status("standby, drained");
    lab.settle();
    lab.assert_holder_stays(&b);
    lab.assert_held_since(&b, since);

    a.vipd(["undrain"]).expect_success();
    a.kill();
    start_a();
    assert_eq!(group(&a)["nodes"][0]["drained"], false);
    lab.wait_until_held_by(&a);
}

#[test]
fn a_drain_that_cannot_be_saved_works_and_says_so() {
    let lab = Lab::with_nodes(["a", "b"]).flags(["--state-dir", "absent/vipd"]).start();
    let drained = lab.settle();
    let said = drained.vipd(["drain"]).expect_success();
    assert!(said.contains("will end when vipd restarts: cannot write to absent/vipd"), "{said}");
    lab.wait_for_holder_other_than(&drained);
    drained.vipd(["undrain"]).expect_success();
}

#[test]
fn a_move_that_would_be_undone_is_refused_on_every_node_unless_forced() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    a.start_with(["--priority=200", "--preempt-after=1s"]);
    lab.wait_until_held_by(&a);
    b.start();
    let since = Instant::now();
    for (node, command) in [(&a, "move b"), (&b, "move b"), (&b, "move")] {
        wait_until_acquainted(&lab, node);
        assert_fails(node.vipd(command.split(' ')), 1, "a would take it back");
    }
    lab.assert_held_since(&a, since);

    assert!(a.vipd(["move", "--force"]).expect_success().contains("moved to b, until a takes it back"));
    b.daemon().wait_for_log("pre-empted");
}

#[test]
fn holds_answers_by_its_exit_code() {
    let lab = Lab::with_nodes(["a", "b"]).start();
    let holder = lab.settle();
    let standby = lab.nodes_other_than(&holder).remove(0);
    assert_eq!(holder.vipd(["holds"]).expect_success(), format!("this node holds {VIP}\n"));
    let no = standby.vipd(["holds", "--quiet", "--group", &VIP.to_string()]);
    assert_eq!((no.code, &*no.stdout, &*no.stderr), (Some(3), "", ""));
    assert_fails(holder.vipd(["holds", "--group", "web"]), 2, "there is no group");
    assert_fails(lab.client().vipd(["holds"]), 1, "no vipd is running here");
}

#[test]
fn draining_the_last_node_fails_and_takes_effect_when_another_comes() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    a.start();
    lab.wait_until_held_by(&a);
    assert_fails(a.vipd(["drain"]), 1, "still holds");
    lab.assert_holder_stays(&a);

    b.start();
    lab.wait_until_held_by(&b);
}

#[test]
fn a_request_that_the_daemon_does_not_understand_is_refused_in_words() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    let name = SocketAddr::from_abstract_name(format!("vipd/{VIP}")).unwrap();
    let long = "x".repeat(5000);
    for request in [r#"{"version":2,"command":"drain"}"#, r#"{"version":1,"command":"dance"}"#, "[", &long] {
        let mut stream = a.enter(|| UnixStream::connect_addr(&name)).unwrap();
        stream.write_all(format!("{request}\n").as_bytes()).unwrap();
        let reply = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert!(reply.contains("does not understand"), "{reply}");
    }
    assert_eq!(group(&a)["nodes"][0]["drained"], false);
}
