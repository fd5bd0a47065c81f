//! New settings for BGP, against real routers that have a session with the old daemon.

use std::net::{IpAddr, Ipv4Addr};

use super::*;
use crate::commands::group;
use crate::routed::router::{Bird, Frr, Make, Neighbour, Router};

const ROUTED: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));
const GOOD: &str = "--vip 203.0.113.1 --bgp-as 65000 --bgp-peer 192.0.2.1:65001 --bgp-password-file right";

fn lone_node() -> (Lab, Host) {
    let lab = Lab::with_nodes(["a"]).vips([ROUTED]).ask_every(secs(60)).build();
    lab.write("right", "right");
    lab.write("wrong", "wrong");
    let node = lab.node("a");
    (lab, node)
}

fn start_router(lab: &Lab, host: &Host, make: &'static dyn Make) -> Router {
    let neighbour = Neighbour::at(lab.node("a").address());
    Router::start_on(host, lab, make, &[Neighbour { password: Some("right"), ..neighbour }])
}

/// With graceful restart, a router ends a session when the same node connects again.
fn wrong_settings_halt_and_the_session_is_undisturbed(make: &'static dyn Make, mistakes: &[(&str, &str, &str)]) {
    let (lab, a) = lone_node();
    let router = start_router(&lab, lab.router(), make);
    let good = format!("{GOOD} --bgp-graceful-restart 30s");
    let old = run(&a, &good);
    router.wait_for_announcers(&lab, [&a]);
    for (right, wrong, reason) in mistakes {
        assert_halts(&a, run(&a, &good.replace(right, wrong)), reason);
    }
    let new = run(&a, &good);
    wait_until_ready(&a, &new);
    let session = &group(&a)["routing"]["sessions"][0];
    assert!(session["state"] == "established" && session["times_established"] == 1, "{session}");

    replace(&a, &old, new).wait_for_log("BGP session established");
    router.wait_for_announcers(&lab, [&a]);
}

#[test]
fn a_wrong_as_address_or_password_halts_against_bird() {
    let mistakes = [
        (":65001", ":65002", "the router is in AS 65001, and the settings say 65002"),
        ("as 65000", "as 65009", "the routers know this node as AS 65000"),
        ("192.0.2.1:", "192.0.2.2:", "no BGP session with 192.0.2.2"),
        ("right", "wrong", "the same password"),
        ("--bgp-password-file right", "", "the same password"),
        ("--vip", "--bgp-source 192.0.2.99 --vip", "another source address"),
    ];
    wrong_settings_halt_and_the_session_is_undisturbed(&Bird, &mistakes);
}

#[test]
fn a_wrong_password_halts_against_frr() {
    wrong_settings_halt_and_the_session_is_undisturbed(&Frr, &[("right", "wrong", "the same password")]);
}

#[test]
fn a_missing_router_blocks_neither_a_first_start_nor_a_rollout_and_a_new_router_is_tried() {
    let (lab, a) = lone_node();
    let first = run(&a, GOOD);
    wait_until_ready(&a, &first);
    let second = replace(&a, &first, run(&a, GOOD));
    start_router(&lab, lab.router(), &Bird).wait_for_announcers(&lab, [&a]);

    let moved = GOOD.replace("192.0.2.1:", "192.0.2.2:");
    let third = run(&a, &moved);
    wait_until_unready(&a, &third, "no BGP session with 192.0.2.2");
    let new_router = start_router(&lab, lab.client(), &Bird);
    wait_until_ready(&a, &third);
    assert_eq!(new_router.paths(ROUTED), []);
    replace(&a, &second, third);
    new_router.wait_for_announcers(&lab, [&a]);
}

#[test]
fn a_daemon_that_its_router_refuses_is_unready_and_can_be_repaired() {
    let (lab, a) = lone_node();
    let neighbour = Neighbour { password: Some("right"), tuned: true, ..Neighbour::at(a.address()) };
    let router = Router::start(&lab, &Bird, &[neighbour]);
    let broken = run(&a, &GOOD.replace(":65001", ":65002"));
    wait_until_unready(&a, &broken, "no BGP session with 192.0.2.1");

    replace(&a, &broken, run(&a, GOOD));
    router.wait_for_announcers(&lab, [&a]);
}

#[test]
fn a_halted_rollout_goes_on_when_the_router_gets_the_new_password_and_not_when_it_is_down() {
    let (lab, a) = lone_node();
    let router = start_router(&lab, lab.router(), &Bird);
    let old = run(&a, GOOD);
    router.wait_for_announcers(&lab, [&a]);
    let new = run(&a, &GOOD.replace("right", "wrong"));
    wait_until_unready(&a, &new, "the same password");
    router.kill();
    wait_until_unready(&a, &new, "is opening its session");
    wait_until_unready(&a, &new, "not ready: no BGP session");

    let neighbour = Neighbour { password: Some("wrong"), ..Neighbour::at(a.address()) };
    let router = Router::start(&lab, &Bird, &[neighbour]);
    replace(&a, &old, new);
    router.wait_for_announcers(&lab, [&a]);
}
