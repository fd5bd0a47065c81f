//! Several groups in one file, and reloads.

use std::net::IpAddr;
use std::time::Instant;

use serde_json::json;

use crate::commands::{assert_fails, group, wait_until_acquainted};
use crate::lab::*;
use crate::monitoring::wait_for_metric;

const SECOND_VIP: IpAddr = ipv4(101);

fn start(lab: &Lab, node: &Host, file: &str) -> Process {
    let path = lab.write(&format!("{node}.yaml"), file);
    node.start_daemon(node.command(vipd_path()).args(["run", "--config", &path]))
}

/// Returns when the daemon has dealt with the file, one way or the other.
fn reload(lab: &Lab, node: &Host, file: &str) {
    let reloads = || node.daemon().log().matches("reloaded").count();
    let before = reloads();
    lab.write(&format!("{node}.yaml"), file);
    node.daemon().signal(Signal::HUP);
    wait_until("the file is read", || reloads() > before);
}

fn wait_until_held(lab: &Lab, vip: IpAddr, node: &Host) {
    wait_until(&format!("{node} holds {vip}"), || lab.holder_of(vip).as_ref() == Some(node));
}

/// Node `a` holds the VIP of this file, and `b` would take it if it were let go.
fn held_by_a(file: &str) -> (Lab, Host, Host) {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    start(&lab, &a, file);
    lab.wait_until_held_by(&a);
    start(&lab, &b, file);
    wait_until_acquainted(&lab, &a);
    (lab, a, b)
}

#[test]
fn groups_have_their_own_priorities_and_checks_and_move_apart() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, SECOND_VIP]).build();
    let [a, b] = lab.each_node();
    for (node, web, db) in [(&a, 200, 50), (&b, 50, 200)] {
        let file = format!(
            "preempt-after: 1s\ncheck-interval: 100ms\ngroups:\n\
             - {{name: web, vip: {VIP}, priority: {web}}}\n\
             - {{name: db, vip: {SECOND_VIP}, priority: {db}, check: 'exec:test ! -e {node}-is-sick'}}\n"
        );
        start(&lab, node, &file);
    }
    wait_until_held(&lab, VIP, &a);
    wait_until_held(&lab, SECOND_VIP, &b);
    a.wait_for_status(&format!("db ({SECOND_VIP}) is held by b"));
    assert!(!a.vipd(["status", "--group", "web"]).expect_success().contains("db ("));
    assert_fails(a.vipd(["move"]), 2, "--group: web, db");
    assert_fails(a.vipd(["holds"]), 2, "--group: web, db");

    lab.write("b-is-sick", "");
    lab.wait_until_held_by(&a);
    std::fs::remove_file(lab.path("b-is-sick")).unwrap();
    wait_until_held(&lab, SECOND_VIP, &b);

    a.vipd(["drain"]).expect_success();
    lab.wait_until_held_by(&b);
    lab.assert_never_two_answerers();
}

#[test]
fn a_reload_adds_and_removes_groups_and_leaves_the_others_alone() {
    let one = format!("groups:\n- vip: {VIP}\n");
    let (lab, a, _) = held_by_a(&one);
    let since = Instant::now();

    reload(&lab, &a, &format!("{one}- vip: {SECOND_VIP}\n"));
    wait_until("the new VIP is up", || a.has_address(SECOND_VIP));
    reload(&lab, &a, &one);
    assert!(!a.has_address(SECOND_VIP));

    assert_eq!(a.status()["groups"].as_array().unwrap().len(), 1);
    assert!(!a.daemon().log().contains("restarting"));
    lab.assert_held_since(&a, since);
}

#[test]
fn a_changed_group_restarts_in_place_and_keeps_its_spare() {
    let (lab, a, _) = held_by_a(&format!("vip: {VIP}"));
    a.spawn(&mut a.run_command());
    a.wait_for_status("waits to take over");
    let since = Instant::now();

    reload(&lab, &a, &format!("vip: {VIP}\npriority: 7\nnode-name: renamed"));
    let status = group(&a);
    assert_eq!((&status["nodes"][0]["priority"], &status["holder"]["name"]), (&json!(7), &json!("renamed")));
    assert_eq!(status["spares"].as_array().unwrap().len(), 1);
    lab.assert_holder_stays_for(&a, secs(6));
    lab.assert_held_since(&a, since);
    assert_eq!(group(&a)["problems"], json!([]));
}

#[test]
fn a_drain_outlasts_a_reload() {
    let (lab, a, b) = held_by_a(&format!("vip: {VIP}"));
    a.vipd(["drain"]).expect_success();
    for file in [format!("vip: {VIP}\npriority: 255\npreempt-after: 0s"), format!("vip: [{VIP}, {VIP6}]")] {
        reload(&lab, &a, &file);
        assert_eq!(group(&a)["nodes"][0]["drained"], true);
        lab.assert_holder_stays(&b);
    }
}

#[test]
fn only_a_drain_of_the_node_covers_the_groups_that_a_reload_starts() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let file = |groups: &[(&str, u8)]| {
        let groups: Vec<_> = groups.iter().map(|(name, number)| json!({"name": name, "vip": ipv4(*number)})).collect();
        json!({ "groups": groups }).to_string()
    };
    let drained = || {
        let groups = a.status()["groups"].as_array().unwrap().clone();
        groups.iter().map(|group| group["nodes"][0]["drained"] == true).collect::<Vec<_>>()
    };
    start(&lab, &a, &file(&[("web", 100)]));
    lab.wait_until_held_by(&a);
    assert_fails(a.vipd(["drain", "--group=web"]), 1, "drained, but still holds");
    reload(&lab, &a, &file(&[("web", 100), ("db", 101)]));
    assert_eq!(drained(), [true, false]);

    reload(&lab, &a, &file(&[("web", 100)]));
    assert_fails(a.vipd(["drain"]), 1, "drained, but still holds");
    reload(&lab, &a, &file(&[("web", 100), ("db", 101)]));
    assert_eq!(drained(), [true, true]);

    a.vipd(["undrain", "--group=web"]).expect_success();
    reload(&lab, &a, &file(&[("web", 100), ("db", 102), ("mail", 103)]));
    assert_eq!(drained(), [false, true, false]);

    a.terminate();
    start(&lab, &a, &file(&[("web", 100), ("database", 102), ("mail", 103)]));
    wait_until("every group runs", || drained().len() == 3);
    assert_eq!(drained(), [false, true, false]);
}

#[test]
fn a_bad_file_leaves_the_running_settings_in_force() {
    let (lab, a, _) = held_by_a(&format!("vip: {VIP}\npriority: 120"));
    let since = Instant::now();
    for (file, complaint) in [
        (String::new(), "no VIP is given"),
        (format!("vip: {VIP}\nprioity: 5"), "Did you mean `priority`?"),
        (format!("priority: 5\nvip: [{VIP}"), "not valid YAML"),
        (format!("priority: 5\ngroups: [vip: {VIP}, vip: {}]", a.address()), "own address"),
    ] {
        reload(&lab, &a, &file);
        a.daemon().wait_for_log(complaint);
        assert_eq!(group(&a)["nodes"][0]["priority"], 120);
    }
    lab.assert_held_since(&a, since);
}

#[test]
fn the_command_reports_a_mistake_which_shows_everywhere_until_it_is_corrected() {
    let file = |line| format!("vip: {VIP}\nmetrics-address: 2112\n{line}");
    let (lab, a, _) = held_by_a(&file(""));
    let (spare, since) = (a.spawn(&mut a.run_command()), Instant::now());
    a.wait_for_status("waits to take over");

    lab.write("a.yaml", file("prioity: 5"));
    assert_fails(a.vipd(["reload"]), 2, "Did you mean `priority`?");
    assert!(group(&a)["reload_error"].as_str().unwrap().contains("prioity"));
    assert!(a.vipd(["status"]).expect_success().contains("The last reload failed: "));
    a.doctor("").assert_only("reload_failed", &["prioity"]);
    wait_for_metric(&a, "vipd_reload_failed 1");
    spare.wait_for_log("reloaded the settings");
    assert_fails(a.vipd(["reload", "--pid", "1"]), 1, "no vipd with process ID 1");

    lab.write("a.yaml", file("priority: 5"));
    let pid = group(&a)["daemon"]["pid"].to_string();
    let said = a.vipd(["reload", "--pid", &pid]).expect_success();
    assert_eq!(
        said,
        format!("reloaded the settings\n  {VIP}: restarting the group in place, as its settings have changed\n")
    );
    assert_eq!((&group(&a)["nodes"][0]["priority"], &group(&a)["reload_error"]), (&json!(5), &json!(null)));
    wait_for_metric(&a, "vipd_reload_failed 0");
    lab.assert_held_since(&a, since);
}

#[test]
fn keys_rotate_by_reloads_with_no_datagram_refused() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    lab.write("old.key", "an old key of thirty-two bytes or more\n");
    lab.write("new.key", "a new key of thirty-two bytes or more\r\n");
    let file = |keys| format!("vip: {VIP}\nkey-file: [{keys}]");
    for node in lab.nodes() {
        start(&lab, &node, &file("old.key"));
    }
    let holder = lab.wait_for_holder();
    wait_until_acquainted(&lab, &holder);

    for keys in ["old.key, new.key", "new.key, old.key", "new.key"] {
        for node in lab.nodes() {
            reload(&lab, &node, &file(keys));
            lab.assert_holder_stays_for(&holder, millis(500));
        }
    }
    for node in lab.nodes() {
        assert_eq!(group(&node)["counters"]["datagrams_refused"], 0);
    }
    reload(&lab, &holder, &file("old.key"));
    holder.wait_for_status("wrong key");
}

#[test]
fn a_reload_may_regroup_its_own_vips_but_not_take_another_instances() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let foreign = ipv4(102);
    a.spawn(a.command(vipd_path()).args(["run", "--peer-port=7447", &format!("--vip={foreign}")]));
    start(&lab, &a, &format!("vip: [{VIP}, {SECOND_VIP}]"));
    wait_until("both instances hold", || a.has_address(foreign) && a.has_address(VIP));

    reload(&lab, &a, &format!("vip: [{VIP}, {SECOND_VIP}, {foreign}]"));
    a.daemon().wait_for_log(&format!("stay in force: another vipd on this node already keeps {foreign}"));
    assert!(a.has_address(VIP));

    reload(&lab, &a, &format!("groups: [vip: {VIP}, vip: {SECOND_VIP}]"));
    wait_until("each VIP is up in its own group", || a.has_address(VIP) && a.has_address(SECOND_VIP));
    assert_eq!(a.status()["groups"].as_array().unwrap().len(), 3);
}

#[test]
fn a_names_new_address_applies_once_the_file_is_valid_again() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let hosts = lab.write("hosts", format!("{VIP} api.vipd.test\n"));
    lab.write("nsswitch.conf", "hosts: files\n");
    lab.write("vipd.yaml", "vip: api.vipd.test");
    let script = "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && \
                  exec \"$0\" run --config vipd.yaml";
    let daemon = a.start_daemon(a.command("unshare").args(["--mount", "sh", "-c", script]).arg(vipd_path()));
    lab.wait_until_held_by(&a);

    lab.write("vipd.yaml", "vip: [api.vipd.test");
    std::fs::write(hosts, format!("{SECOND_VIP} api.vipd.test\n")).unwrap();
    daemon.wait_for_log("not reloaded");
    lab.assert_holder_stays_for(&a, secs(4));

    lab.write("vipd.yaml", "vip: api.vipd.test");
    wait_until("the new address is up", || a.has_address(SECOND_VIP));
    assert_eq!(daemon.log().matches("not reloaded").count(), 1);
}
