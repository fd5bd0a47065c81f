//! A user's own checks: several, with `rise`, `fall` and weights, and `--check-required`.

use std::fs;

use crate::commands::{group, wait_until_acquainted};
use crate::lab::*;
use crate::readiness::serve;

/// A check that fails while the lab has the file `HOST.down`, and adds a letter to `HOST.runs` each time.
const SCRIPT: &str = "if test -e $(hostname).down; then printf F; false; else printf P; fi >> $(hostname).runs";

#[test]
fn a_server_that_answers_503_or_hangs_counts_as_down_after_fall_checks() {
    let flags = ["--check=http://127.0.0.1:8080/primary", "--check-interval=100ms", "--check-timeout=1s"];
    let lab = Lab::with_nodes(["a", "b"]).flags(flags).build();
    let [a, b] = lab.each_node();
    let [failing, hanging] = ["failing", "hanging"].map(|name| lab.path(name));
    let _servers = [
        serve(&a, move || if failing.exists() { 503 } else { 200 }),
        serve(&b, move || {
            wait_until("the server may go on", || !hanging.exists());
            200
        }),
    ];
    lab.start_with_holder(&a);

    let failing = lab.write("failing", "");
    lab.wait_until_held_by(&b);
    a.daemon().wait_for_log("counted as down: http://127.0.0.1:8080/primary answered 503");
    fs::remove_file(failing).unwrap();
    a.wait_until_ready();
    let hanging = lab.write("hanging", "");
    lab.wait_until_held_by(&a);
    b.daemon().wait_for_log("counted as down: http://127.0.0.1:8080/primary did not answer in 1s");
    fs::remove_file(hanging).unwrap();
}

#[test]
fn a_weight_a_tracked_link_and_a_process_each_move_the_vip() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.write("check", SCRIPT);
    let checks =
        "check-interval: 100ms\ncheck:\n- link:uplink\n- {name: cache, target: 'exec:sh check', weight: -20}\n";
    for (node, priority) in [(&a, 110), (&b, 100)] {
        node.ip("link add name uplink up type veth peer name far\nlink set dev far up");
        let file = format!("{checks}- process:{node}-{}\npriority: {priority}", std::process::id());
        node.start_with(["--config", &lab.write(&format!("{node}.yaml"), file)]);
    }
    let servers = [&a, &b].map(|node| {
        let program = lab.path(&format!("{node}-{}", std::process::id()));
        std::os::unix::fs::symlink(find_program("sleep").unwrap(), &program).unwrap();
        node.spawn(node.command(program).arg("1000"))
    });
    lab.wait_until_held_by(&a);
    wait_until_acquainted(&lab, &a);

    let down = lab.write("a.down", "");
    lab.wait_until_held_by(&b);
    a.wait_for_status("down, weight -20: cache: sh failed");
    let me = &group(&a)["nodes"][0];
    assert_eq!((&me["priority"], &me["ready"]), (&90.into(), &"yes".into()));

    b.ip("link set dev far down");
    lab.wait_until_held_by(&a);
    b.wait_for_status("the link uplink is down or has no carrier");
    b.ip("link set dev far up");
    lab.wait_until_held_by(&b);
    fs::remove_file(down).unwrap();
    lab.wait_until_held_by(&a);

    servers[0].kill();
    lab.wait_until_held_by(&b);
    a.wait_for_status("is not running");
    lab.assert_never_two_answerers();
}

#[test]
fn a_routed_node_that_passes_one_check_in_three_stays_out_by_default() {
    let flags = ["--route-table=198", "--check=exec:sh check", "--check-interval=20ms", "--check-timeout=20s"];
    let lab = Lab::with_nodes(["a"]).vips([[203, 0, 113, 1].into()]).flags(flags).ask_every(secs(60)).build();
    let [a] = lab.each_node();
    lab.write("check", "printf x >> runs\ntest ! -e flapping || test $(($(wc -c < runs) % 3)) = 0");
    let is_announced = || a.ip("route show table all").contains("table 198");
    a.start();
    wait_until("the route is there", is_announced);

    let flapping = lab.write("flapping", "");
    wait_until("the route has gone", || !is_announced());
    let runs = || fs::read(lab.path("runs")).unwrap().len();
    let enough = runs() + 15;
    wait_until("five more checks have passed", || runs() >= enough);
    assert_eq!(group(&a)["counters"]["gains"], 1);
    fs::remove_file(flapping).unwrap();
    wait_until("the route is back", is_announced);
}

#[test]
fn a_required_check_leaves_the_vip_vacant_and_a_witness_only_votes() {
    let flags = ["--check=exec:sh check", "--check-interval=100ms", "--check-rise=3", "--check-required"];
    let lab = Lab::with_nodes(["a", "b", "w"]).quorum().build();
    let [a, b, witness] = lab.each_node();
    lab.write("check", SCRIPT);
    let down = lab.write("b.down", "");
    witness.start_with(["--witness", "--priority=255"]);
    b.start_with(flags);
    let file = lab.write("a.yaml", "");
    a.start_with(flags.into_iter().chain(["--config", &file]));
    lab.wait_until_held_by(&a);
    wait_until_acquainted(&lab, &a);
    for node in [&b, &witness] {
        wait_until("doctor finds nothing", || node.vipd(["doctor"]).succeeded());
    }

    lab.write("a.yaml", "priority: 101");
    a.daemon().signal(Signal::HUP);
    wait_until("the reload applies", || group(&a)["nodes"][0]["priority"] == 101);
    a.wait_until_ready();
    assert!(!a.daemon().log().contains("--check-required)"), "the holder let go at a reload");

    a.power_off();
    b.wait_for_status("this node's check does not pass (--check-required)");
    lab.assert_vacant_for(secs(4));
    fs::remove_file(down).unwrap();
    lab.wait_until_held_by(&b);
    assert!(fs::read_to_string(lab.path("b.runs")).unwrap().contains("FPPP"));

    lab.write("b.down", "");
    lab.wait_until_vacant();
    assert_eq!(group(&witness)["counters"]["gains"], 0);
}

#[test]
fn a_routed_node_withdraws_at_a_required_check_and_a_reload_does_not_reset_rise() {
    let flags = ["--route-table=198", "--check=exec:sh check", "--check-required"];
    let lab = Lab::with_nodes(["a"]).vips([[203, 0, 113, 1].into()]).flags(flags).ask_every(secs(60)).build();
    let [a] = lab.each_node();
    let is_announced = || a.ip("route show table all").contains("table 198");
    let configure = |interval, rise| lab.write("a.yaml", format!("check-interval: {interval}\ncheck-rise: {rise}"));
    lab.write("check", SCRIPT);
    a.start_with(["--config", &configure("100ms", 1000)]);
    wait_until("the route is there", is_announced);
    let down = lab.write("a.down", "");
    wait_until("the route has gone", || !is_announced());
    fs::remove_file(down).unwrap();
    a.wait_for_status("has yet to pass 1000 times");

    configure("200ms", 1000);
    a.vipd(["reload"]).expect_success();
    a.wait_for_status("has yet to pass 1000 times");
    assert!(!is_announced());

    configure("200ms", 2);
    a.vipd(["reload"]).expect_success();
    wait_until("the route is back", is_announced);
}

#[test]
fn a_check_that_starts_failed_holds_back_only_a_node_without_the_vip() {
    let lab = Lab::with_nodes(["a", "b"])
        .flags(["--check=start-failed=true rise=1000 exec:true", "--check-required"])
        .build();
    let [a, b] = lab.each_node();
    a.ip(&format!("address add {VIP}/32 dev eth0"));
    b.start();
    b.wait_for_status("has yet to pass 1000 times");
    a.start();
    wait_until("a is the holder", || a.vipd(["holds"]).succeeded());
    a.daemon().wait_for_log("it was on the link at start");
}

#[test]
fn a_command_that_cannot_run_is_named_before_it_is_needed() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let hook = lab.write("hook", "#!/bin/sh\n");
    let flags = [format!("--vip={VIP}"), "--check=exec:no-such-check".into(), format!("--on-fault={hook}")];
    let with_flags = |command: &str| a.vipd(command.split(' ').map(String::from).chain(flags.clone()));
    let names_both = |text: &str| text.contains("cannot run no-such-check") && text.contains("Run chmod +x");
    assert!(names_both(&with_flags("run --dry-run").stderr));
    let before_start = with_flags("doctor");
    assert!(before_start.code == Some(1) && names_both(&before_start.stdout), "{before_start:?}");

    a.start_with(&flags[1..]);
    wait_until("doctor has them from the daemon", || names_both(&a.vipd(["doctor"]).stdout));
    assert!(names_both(&a.daemon().log()));
}
