//! While the holder keeps the VIP, no connection to it is reset.

use std::thread::sleep;

use super::*;

#[test]
fn nothing_is_reset_while_the_holder_keeps_the_vip() {
    let lab = plan().flags(["--config=vipd.yaml"]).build();
    let ([a, b, c], _servers) = (lab.each_node(), start_servers(&lab.nodes()));
    let hosts = [outside_hosts(&lab), vec![b.clone(), c.clone()]].concat();
    lab.write("vipd.yaml", "priority: 100");
    lab.start_with_holder(&a);
    let (remote, local) = (connect(&hosts, &TARGETS), connect(std::slice::from_ref(&a), &TARGETS));

    let steps: [(&str, &dyn Fn()); 5] = [
        ("a reload", &|| {
            lab.write("vipd.yaml", "priority: 101");
            a.daemon().signal(Signal::HUP);
            a.daemon().wait_for_log("reloaded the settings");
        }),
        ("a stall of 3 s", &|| {
            a.freeze();
            sleep(secs(3));
            a.thaw();
        }),
        ("a spare takes over in place", &|| {
            let (first, spare) = (a.daemon(), a.start());
            a.wait_for_status("waits to take over");
            assert!(first.terminate().success());
            spare.wait_for_log("left it in place");
        }),
        ("a restart after kill -9", &|| {
            a.kill();
            a.start();
        }),
        ("one standby restarts, and the other is cut off and takes the VIP", &|| {
            assert!(b.terminate().success());
            b.start();
            c.cut_off();
            wait_until("c has the VIP too", || c.has_address(VIP));
            c.reconnect();
            wait_until("c has let go", || !c.has_address(VIP));
        }),
    ];
    for (name, step) in steps {
        lab.note(format!("=== {name}"));
        b.wait_until_replicated(remote.len());
        step();
        assert_eq!(lab.settle(), a);
        lab.assert_holder_stays_for(&a, millis(500));
        // The clients on c may lose their connections once it has had the VIP itself.
        let has_held = |client: &&IdleClient| client.host() == &c && c.daemon().log().contains("holding");
        assert_served_in_turn(remote.iter().chain(&local).filter(|client| !has_held(client)), &[&a]);
    }
}

#[test]
fn nothing_is_reset_when_a_reload_changes_the_other_vips() {
    let lab = plan().build();
    let ([a, b, _], _servers) = (lab.each_node(), start_servers(&lab.nodes()));
    let configure = |more: &str| lab.write("vipd.yaml", format!("vip: [{VIP}, {SECOND_VIP}, {VIP6}, {more}]"));
    let file = configure("192.0.2.103");
    for node in [&a, &b] {
        node.start_daemon(node.command(vipd_path()).args(["run", "--config", &file]));
        lab.wait_until_held_by(&a);
    }
    let clients = connect(&outside_hosts(&lab), &TARGETS);
    b.wait_until_replicated(clients.len());

    for other in ["192.0.2.102", "192.0.2.99"] {
        configure(other);
        for node in [&a, &b] {
            node.vipd(["reload"]).expect_success();
        }
        wait_until("a has the new VIP", || a.has_address(other.parse().unwrap()));
        b.wait_until_replicated(clients.len());
        lab.assert_holder_stays(&a);
        assert_served_in_turn(&clients, &[&a]);
    }
}
