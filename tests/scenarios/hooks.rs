//! `--on-change`

use std::fs;

use crate::commands::wait_until_acquainted;
use crate::lab::*;

/// Appends each event to the file `NODE.events`.
pub const RECORD: [&str; 2] = ["--on-change", "sh -c 'echo $VIPD_EVENT >> $VIPD_NODE_NAME.events'"];

/// The events that the node's hook has been told so far, apart by spaces.
pub fn events(lab: &Lab, node: &Host) -> String {
    let text = fs::read_to_string(lab.path(&format!("{node}.events"))).unwrap_or_default();
    Vec::from_iter(text.lines()).join(" ")
}

#[track_caller]
pub fn wait_for_events(lab: &Lab, node: &Host, expected: &str) {
    wait_until(&format!("the hook on {node} was told: {expected}"), || events(lab, node) == expected);
}

fn held_by_a() -> (Lab, Host, Host) {
    let lab = Lab::with_nodes(["a", "b"]).flags(RECORD).build();
    let [a, b] = lab.each_node();
    a.start();
    wait_for_events(&lab, &a, "gained");
    b.start();
    wait_for_events(&lab, &b, "lost");
    wait_until_acquainted(&lab, &a);
    (lab, a, b)
}

#[test]
fn a_holder_that_crashes_and_returns_as_a_standby_is_told_lost() {
    let (lab, a, b) = held_by_a();
    a.power_off();
    wait_for_events(&lab, &b, "lost gained");
    a.power_on();
    a.start();
    wait_for_events(&lab, &a, "gained lost");

    b.kill();
    wait_for_events(&lab, &a, "gained lost gained");
    b.start();
    wait_for_events(&lab, &b, "lost gained lost");
}

#[test]
fn a_holder_that_is_killed_and_adopts_its_address_is_never_told_lost() {
    let lab = Lab::with_nodes(["a"]).flags(RECORD).start();
    let a = lab.wait_for_holder();
    wait_for_events(&lab, &a, "gained");
    a.kill();
    a.start();
    wait_for_events(&lab, &a, "gained gained");
}

#[test]
fn the_winner_of_two_holders_is_told_gained_again() {
    let (lab, a, b) = held_by_a();
    lab.partition([&a], [&b]);
    wait_for_events(&lab, &b, "lost gained");
    lab.heal();
    wait_for_events(&lab, &b, "lost gained lost");
    wait_for_events(&lab, &a, "gained gained");
}

#[test]
fn a_reload_tells_a_new_command_the_state_and_repeats_nothing_to_the_old_one() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    let file = lab.write("vipd.yaml", "");
    a.start_with(["--config", &file]);
    lab.wait_until_held_by(&a);
    b.start_with(["--config", &file]);
    b.wait_until_following(&a);

    for priority in [101, 102] {
        lab.write("vipd.yaml", format!("on-change: {}\npriority: {priority}", RECORD[1]));
        for node in [&a, &b] {
            node.daemon().signal(Signal::HUP);
            wait_until("the reload applies", || node.status()["groups"][0]["nodes"][0]["priority"] == priority);
            wait_until("the holder is known", || node.status()["groups"][0]["holder"]["name"] == "a");
        }
    }
    assert!(b.terminate().success() && a.terminate().success());
    assert_eq!([events(&lab, &a), events(&lab, &b)], ["gained lost", "lost"]);
}

#[test]
fn a_reload_that_adds_a_vip_tells_the_state_again() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let file = lab.write("vipd.yaml", format!("vip: {VIP}"));
    a.start_daemon(a.command(vipd_path()).args(["run", "--config", &file]).args(RECORD));
    wait_for_events(&lab, &a, "gained");

    lab.write("vipd.yaml", format!("vip: [{VIP}, {VIP6}]"));
    a.vipd(["reload"]).expect_success();
    wait_for_events(&lab, &a, "gained gained");
}

#[test]
fn a_node_of_a_group_in_a_routing_table_is_told_its_state_at_the_start() {
    let flags = ["--route-table=198", "--check=exec:test ! -e down", "--check-interval=200ms"];
    let lab = Lab::with_nodes(["a"]).vips([[203, 0, 113, 1].into()]).flags(flags).ask_every(secs(60)).build();
    let [a] = lab.each_node();
    a.start_with(RECORD);
    wait_for_events(&lab, &a, "gained");
    a.kill();
    let down = lab.write("down", "");
    a.start_with(RECORD);
    wait_for_events(&lab, &a, "gained lost");
    fs::remove_file(down).unwrap();
    wait_for_events(&lab, &a, "gained lost gained");
}

#[test]
fn hooks_run_in_order_and_the_last_ends_before_the_daemon_does() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    // A gain takes longer than a loss, so commands that overlapped would finish out of order.
    let script = "test $VIPD_EVENT = lost || sleep 1\necho $VIPD_EVENT $VIPD_GROUP $VIPD_VIP $VIPD_NODE_NAME >> events";
    a.start_with(["--name", "web", "--on-change", &format!("sh {}", lab.write("hook", script))]);
    lab.wait_until_held_by(&a);
    b.start();
    wait_until_acquainted(&lab, &a);
    a.vipd(["move", "b"]).expect_success();
    a.vipd(["move", "a"]).expect_success();
    assert!(a.terminate().success());

    let cycle = format!("gained web {VIP} a\nlost web {VIP} a\n");
    assert_eq!(fs::read_to_string(lab.path("events")).unwrap(), cycle.repeat(2));
}

#[test]
fn a_hook_that_hangs_is_killed_and_holds_up_neither_the_vip_nor_the_next() {
    let hook = "sh -c 'echo $VIPD_EVENT >> events; sleep 1000'";
    let lab = Lab::with_nodes(["a"]).flags(["--on-change", hook, "--on-change-timeout", "2s"]).start();
    let a = lab.wait_for_holder();
    a.daemon().wait_for_log("the on-change command failed");
    lab.assert_holder_stays(&a);
    assert!(a.terminate().success());
    assert_eq!(fs::read_to_string(lab.path("events")).unwrap(), "gained\nlost\n");
}

#[test]
fn hooks_tell_holder_standby_and_fault_apart_and_on_change_hears_only_of_gains_and_losses() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.write("record", "echo $* >> a.events\necho \"told $VIPD_STATE: $VIPD_REASON\"");
    let hooks = ["holder", "standby", "fault", "stop"].map(|state| format!("on-{state}: sh record {state}\n")).concat();
    let others = "on-change: sh -c 'sh record $VIPD_EVENT'\nnotify: sh record\nname: web\npriority: 150";
    let file = lab.write("a.yaml", format!("check: exec:test ! -e down\ncheck-interval: 100ms\n{hooks}{others}"));
    let mut expected = Vec::new();
    let mut expect = |events: &str, state: &str| {
        expected.push(format!("{events} INSTANCE web {state} 150"));
        wait_for_events(&lab, &a, &expected.join(" "));
    };
    b.start_with(["--check=exec:true", "--check-interval=100ms"]);
    lab.wait_until_held_by(&b);
    let down = lab.write("down", "");
    a.start_with(["--config", &file]);
    expect("lost fault", "FAULT");
    fs::remove_file(&down).unwrap();
    expect("standby", "BACKUP");
    a.lose_carrier();
    expect("fault", "FAULT");
    a.regain_carrier();
    expect("standby", "BACKUP");
    wait_until("a takes the VIP", || a.vipd(["move", "a"]).succeeded());
    expect("gained holder", "MASTER");
    lab.write("down", "");
    expect("lost fault", "FAULT");
    a.daemon().wait_for_log("on-fault: told fault: test failed (exit status: 1)");
    fs::remove_file(&down).unwrap();
    expect("standby", "BACKUP");
    assert!(b.terminate().success());
    expect("gained holder", "MASTER");
    assert!(a.terminate().success());
    expect("lost stop", "STOP");
}

#[test]
fn a_standby_is_told_of_its_stop_unless_a_spare_goes_on_in_its_place() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    let flags = ["--notify", "sh -c 'echo $VIPD_STATE >> b.events'"];
    a.start();
    lab.wait_until_held_by(&a);
    let first = b.start_with(flags);
    wait_for_events(&lab, &b, "standby");
    b.start_with(flags);
    b.wait_for_status("waits to take over");
    assert!(first.terminate().success());
    wait_for_events(&lab, &b, "standby standby");
    assert!(b.terminate().success());
    assert_eq!(events(&lab, &b), "standby standby stopped");
}
