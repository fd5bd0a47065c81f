//! New keys and peers, in a rollout and in a Secret that changes under running daemons.

use std::time::Instant;

use super::*;
use crate::commands::wait_until_acquainted;
use crate::keys::{NEW_KEY, OLD_KEY};
use crate::monitoring::wait_for_metric;

#[test]
fn settings_that_the_peers_would_refuse_halt_and_a_rotation_does_not() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP6]).build();
    let [a, b] = lab.each_node();
    lab.write("old", OLD_KEY);
    lab.write("new", NEW_KEY);
    let start = |node: &Host, flags: &str| node.start_with(flags.split_whitespace());
    let mut daemons = [&a, &b].map(|node| start(node, "--key-file old"));
    let holder = lab.settle();
    lab.nodes().iter().for_each(|node| wait_until_acquainted(&lab, node));
    let since = Instant::now();

    assert_halts(&a, start(&a, "--key-file new"), "cut off from 2001:db8::c: wrong key");
    assert_halts(&b, start(&b, ""), "cut off from 2001:db8::b: missing key");
    assert_halts(&a, start(&a, "--key-file new --key-file old"), "does not sign with the first key yet");
    assert_halts(&a, start(&a, "--key-file old --peer-port 7500"), "use the peer port 7446");
    assert_halts(&a, start(&a, "--key-file old --peers 2001:db8::d"), "is not among these --peers");

    for flags in ["--key-file old --key-file new", "--key-file new --key-file old", "--key-file new"] {
        for (node, daemon) in [&a, &b].into_iter().zip(&mut daemons) {
            *daemon = replace(node, daemon, start(node, flags));
        }
    }
    lab.assert_held_since(&holder, since);
}

/// With a quorum required, the VIP would drop if the nodes stopped accepting each other's datagrams.
#[test]
fn a_secret_changes_on_one_node_after_another_and_a_pod_restarts_meanwhile() {
    let flags = ["--peers=192.0.2.11,192.0.2.12,192.0.2.13", "--require=quorum", "--key-rotation-delay=5s"];
    let lab = Lab::with_nodes(["a", "b", "c"]).flags(flags).flags(["--metrics-address=:2112"]).build();
    let mount = |node: &Host, key: &str| lab.write(&format!("{node}/key"), key);
    let start = |node: &Host, key: &str| node.start_with(["--key-file", &mount(node, key)]);
    lab.nodes().iter().for_each(|node| drop(start(node, OLD_KEY)));
    let holder = lab.settle();
    let [restarted, late] = lab.nodes_other_than(&holder).try_into().unwrap();
    let (since, client) = (Instant::now(), lab.client().watching(VIP));

    mount(&holder, NEW_KEY);
    holder.daemon().wait_for_log("accepting the new one now");
    mount(&late, NEW_KEY);
    late.daemon().wait_for_log("accepting the new one now");
    restarted.terminate();
    wait_until_ready(&restarted, &start(&restarted, NEW_KEY));
    for node in [&holder, &late] {
        node.daemon().wait_for_log("the old key is no longer accepted");
    }
    lab.nodes().iter().for_each(|node| wait_until_acquainted(&lab, node));
    client.assert_lost_nothing_since(since);

    mount(&holder, "too short");
    holder.daemon().wait_for_log("keeping the present key");
    late.terminate();
    let stale = start(&late, OLD_KEY);
    wait_until_unready(&late, &stale, "wrong key");
    for node in [&late, &holder] {
        wait_for_metric(node, "vipd_key_mismatch 1");
    }
    for node in lab.nodes() {
        node.wait_for_findings(&["wrong_key"]);
    }
    lab.assert_held_since(&holder, since);

    // The daemon that was shut out is not made to wait for a repair.
    replace(&late, &stale, late.start_with(["--key-file", &lab.write("new", NEW_KEY)]));
    late.wait_for_findings(&[]);
}
