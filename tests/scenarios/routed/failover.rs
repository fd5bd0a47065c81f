//! Every ready node announces, and a client behind the router goes on being served.

use std::collections::HashSet;
use std::fs;
use std::time::Instant;

use super::router::Bird;
use super::*;

against! {
    ecmp_serves_a_client_through_every_fault: bird = Bird, frr = Frr;
}

/// Enough flows that some are likely to be on each node.
fn flows(far: &Host) -> Vec<Client> {
    [ROUTED, ROUTED6].repeat(4).into_iter().map(|vip| far.watching_every(vip, millis(25))).collect()
}

#[track_caller]
fn wait_until_served_only_by(flows: &[Client], nodes: &[&Host]) {
    for flow in flows {
        let now = Instant::now();
        wait_until(&format!("one of {nodes:?} serves the flow"), || {
            flow.server_since(now).is_some_and(|server| nodes.contains(&&server))
        });
    }
}

#[track_caller]
fn wait_until_all_share_the_load(lab: &Lab, far: &Host) {
    for vip in [ROUTED, ROUTED6] {
        let mut servers = HashSet::new();
        wait_until("every node has served a connection", || {
            servers.extend(far.connect(vip).map(|connection| connection.server.to_string()));
            servers.len() == lab.nodes().len()
        });
    }
}

fn ecmp_serves_a_client_through_every_fault(make: &'static dyn Make) {
    let lab = lab(["a", "b", "c"], &format!("{EBGP} --bgp-hold-time 90s --bfd --bfd-multiplier 20"));
    let ([a, b, c], far) = (lab.each_node(), behind_the_router(&lab));
    let router = tuned_router_for_all(&lab, make, true);
    lab.nodes().iter().for_each(start_checked);
    wait_until_all_share_the_load(&lab, &far);
    let flows = flows(&far);
    let only_a_is_out = || {
        router.wait_for_announcers(&lab, [&b, &c]);
        wait_until_served_only_by(&flows, &[&b, &c]);
    };
    let all_are_in = || {
        router.wait_for_announcers(&lab, [&a, &b, &c]);
        router.wait_for_bfd(3);
    };

    let before = Instant::now();
    assert!(a.terminate().success());
    assert!(!a.has_address(ROUTED) && !a.has_address(ROUTED6));
    only_a_is_out();
    start_checked(&a);
    all_are_in();

    let down = lab.write("a.down", "");
    only_a_is_out();
    wait_until_no_vip_is_on(&a);
    fs::remove_file(down).unwrap();
    all_are_in();

    a.vipd(["drain"]).expect_success();
    only_a_is_out();
    a.vipd(["undrain"]).expect_success();
    all_are_in();

    a.freeze();
    only_a_is_out();
    a.thaw();
    all_are_in();

    a.kill();
    only_a_is_out();
    start_checked(&a);
    all_are_in();
    // In each of those the address outlasted the route.
    flows.iter().for_each(|flow| flow.assert_lost_nothing_since(before));

    a.power_off();
    only_a_is_out();

    router.kill();
    for vip in lab.vips() {
        // A killed router leaves its routes in the kernel.
        lab.router().ip(&format!("route delete {vip}"));
    }
    let router = router_for_all(&lab, make, true);
    router.wait_for_announcers(&lab, [&b, &c]);
    wait_until_served_only_by(&flows, &[&b, &c]);
}

#[test]
fn without_bfd_a_frozen_node_loses_its_route_and_then_its_address() {
    let lab = lab(["a"], &format!("{EBGP} --bgp-hold-time 3s"));
    let (a, router) = (lab.node("a"), tuned_router_for_all(&lab, &Bird, false));
    a.start();
    router.wait_for_announcers(&lab, [&a]);
    a.freeze();
    wait_until_no_vip_is_on(&a);
    assert_eq!([router.paths(ROUTED), router.paths(ROUTED6)], [[], []]);
    a.thaw();
    router.wait_for_announcers(&lab, [&a]);
    assert!(a.has_address(ROUTED) && a.has_address(ROUTED6));
}

#[test]
fn the_address_stays_while_the_router_and_the_api_hang() {
    let lab = lab(["a", "b"], "");
    let [a, b] = lab.each_node();
    let router = tuned_router_for_all(&lab, &Bird, false);
    let _hung_api = [&a, &b].map(|node| node.enter(|| std::net::TcpListener::bind("127.0.0.1:6443").unwrap()));
    let control_plane = "--control-plane --elect --check none --kubeconfig missing";
    let daemons = [
        a.start_with(words(&format!("{EBGP} --bgp-hold-time 3s {control_plane}"))),
        b.start_with(words(&format!("--route-table 198 {control_plane}"))),
    ];
    router.wait_for_announcers(&lab, [&a]);
    wait_until("b has the VIPs", || b.has_address(ROUTED6));
    let monitors = [&a, &b].map(|node| node.spawn(node.command("ip").args(["monitor", "address", "route"])));
    router.processes[0].freeze();
    // Twice the longer of the two lifetimes.
    std::thread::sleep(secs(28));
    for (monitor, daemon) in monitors.iter().zip(daemons) {
        assert!(monitor.log().contains(&ROUTED.to_string()) && !monitor.log().contains("Deleted"), "{}", monitor.log());
        assert!(daemon.is_running());
    }
    a.daemon().wait_for_log("the hold timer expired");
    router.processes[0].thaw();
    router.wait_for_announcers(&lab, [&a]);
}

#[test]
fn a_spare_takes_over_with_the_address_in_place() {
    let lab = lab(["a"], &format!("{EBGP} --bgp-graceful-restart 30s"));
    let (a, far) = (lab.node("a"), behind_the_router(&lab));
    let _router = router_for_all(&lab, &Bird, false);
    let first = a.start();
    let client = far.watching(ROUTED);
    client.wait_until_served_by(&a);
    let before = Instant::now();
    let second = a.start();
    second.wait_for_log("spare");
    first.terminate();
    second.wait_for_log("BGP session established");
    client.assert_lost_nothing_since(before);
}
