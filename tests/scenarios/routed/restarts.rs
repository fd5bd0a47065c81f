//! A restart or a reload keeps every route that it can, with the router at its own defaults.

use super::router::Bird;
use super::*;

against! {
    with_bfd_the_route_is_back_after_a_stop_and_after_a_reload: bird = Bird, frr = Frr;
}

const SESSION: &str = "bgp-as: 65000\nbgp-peer: 192.0.2.1:65001\n";

/// BIRD refuses a node whose BFD went down for a minute, which is longer than the lab waits.
fn with_bfd_the_route_is_back_after_a_stop_and_after_a_reload(make: &'static dyn Make) {
    let lab = lab(["a"], &format!("{EBGP} --bfd --bfd-multiplier 20 --config vipd.yaml"));
    let (a, router) = (lab.node("a"), router_for_all(&lab, make, true));
    let wait_for_route = |med| {
        wait_until("the router has the new route", || router.paths(ROUTED).iter().any(|path| path.med == Some(med)));
        router.wait_for_bfd(1);
    };
    let write = |med: u32| lab.write("vipd.yaml", format!("{{bgp-med: {med}, bgp-hold-time: {}s}}", 30 + med));
    write(1);
    a.start();
    wait_for_route(1);
    for med in [2, 3] {
        assert!(a.terminate().success());
        write(med);
        a.start();
        wait_for_route(med);
    }
    write(4);
    reload(&a.daemon());
    wait_for_route(4);
}

#[test]
fn a_graceful_restart_waits_for_the_slowest_group_and_covers_every_reload() {
    let lab = lab(["a"], "");
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let write = |med: u32, more: &str| {
        let groups = format!("- {{vip: {ROUTED}}}\n- {{vip: '{ROUTED6}', check: 'exec:sleep 1', check-timeout: 20s}}");
        lab.write("vipd.yaml", format!("{SESSION}bgp-graceful-restart: 60s\nbgp-med: {med}\n{more}\ngroups:\n{groups}"))
    };
    let start = || a.start_daemon(a.command(vipd_path()).args(["run", "--config", "vipd.yaml"]));
    let wait_for_routes = |med| {
        for vip in [ROUTED, ROUTED6] {
            wait_until("the router has the new route", || router.paths(vip).iter().any(|path| path.med == Some(med)));
        }
    };
    write(1, "");
    start();
    wait_for_routes(1);
    let log = RouteLog::start(lab.router());

    a.kill();
    write(2, "");
    start();
    wait_for_routes(2);
    for (med, more) in [(3, "bgp-hold-time: 20s"), (4, "node-name: renamed")] {
        write(med, more);
        reload(&a.daemon());
        wait_for_routes(med);
    }
    log.assert_never_deleted(&[ROUTED, ROUTED6]);
}

#[test]
fn a_reload_that_adds_changes_or_removes_one_router_leaves_the_others_session_alone() {
    let lab = lab(["a"], "--bgp-as 65000 --config vipd.yaml");
    let (a, first) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let second = Router::start_on(lab.client(), &lab, &Bird, &[Neighbour::at(a.address())]);
    lab.write("vipd.yaml", "bgp-peer: 192.0.2.1:65001");
    let daemon = a.start();
    first.wait_for_announcers(&lab, [&a]);
    let log = RouteLog::start(lab.router());
    let reload_with = |other: &str| {
        lab.write("vipd.yaml", format!("bgp-peer: [{other} '192.0.2.1:65001']"));
        reload(&daemon);
    };

    reload_with("'192.0.2.2:65001',");
    second.wait_for_announcers(&lab, [&a]);
    reload_with("'192.0.2.2:65001+next-hop=192.0.2.77',");
    let has_new_hop = |path: &router::Path| path.next_hop == "192.0.2.77".parse().ok();
    wait_until("the second router has the new next hop", || second.paths(ROUTED).iter().any(has_new_hop));
    reload_with("");
    wait_until("the second router has no route", || second.paths(ROUTED).is_empty());

    log.assert_never_deleted(&[ROUTED, ROUTED6]);
    let sessions = &a.status()["groups"][0]["routing"]["sessions"];
    assert!(sessions[0]["times_established"] == 1 && sessions[1].is_null(), "{sessions}");
    assert_eq!(daemon.log().matches("BGP session established").count(), 3);
}

#[test]
fn a_reload_that_adds_or_removes_a_vip_leaves_the_others_route_alone() {
    let [lower, higher]: [IpAddr; 2] = ["198.51.100.7", "203.0.113.7"].map(|text| text.parse().unwrap());
    let lab = lab(["a"], "");
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let write = |more: &str| lab.write("vipd.yaml", format!("{SESSION}vip: [{ROUTED}, {more}]"));
    write("");
    let daemon = a.start_daemon(a.command(vipd_path()).args(["run", "--config", "vipd.yaml"]));
    router.wait_for_path(ROUTED);
    let (at_router, on_node) = (RouteLog::start(lab.router()), RouteLog::start(&a));

    // The lower one becomes the group's lead VIP.
    for added in [higher, lower] {
        write(&added.to_string());
        reload(&daemon);
        router.wait_for_path(added);
        write("");
        reload(&daemon);
        wait_until("the route has gone", || router.paths(added).is_empty());
        wait_until("the address has gone", || !a.has_address(added));
    }
    [at_router, on_node].iter().for_each(|log| log.assert_never_deleted(&[ROUTED]));
    assert_eq!(daemon.log().matches("BGP session established").count(), 1);
}

/// The router would keep the routes for 90 s, which is longer than the lab waits.
#[test]
fn a_router_that_a_reload_gives_up_keeps_no_route_for_a_graceful_restart() {
    let lab = lab(["a"], "--config vipd.yaml");
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let by_bgp = |peer: &str| format!("{{bgp-as: 65000, bgp-peer: '{peer}:65001', bgp-graceful-restart: 90s}}");
    lab.write("vipd.yaml", by_bgp("192.0.2.1"));
    let daemon = a.start();
    for other in [by_bgp("192.0.2.2"), "route-table: 198".into(), "interface: eth0".into()] {
        router.wait_for_announcers(&lab, [&a]);
        lab.write("vipd.yaml", other);
        reload(&daemon);
        router.wait_for_announcers(&lab, []);
        lab.write("vipd.yaml", by_bgp("192.0.2.1"));
        reload(&daemon);
    }
}

#[test]
fn a_tables_routes_stay_through_a_reload_and_a_spares_takeover() {
    let lab = lab(["a"], "--config vipd.yaml");
    let a = lab.node("a");
    let routes_in = |table| a.ip("route show table all").matches(&format!("table {table} proto 248")).count();
    lab.write("vipd.yaml", "route-table: 198");
    let first = a.start();
    wait_until("the routes are there", || routes_in(198) == 2);
    let log = RouteLog::start(&a);

    lab.write("vipd.yaml", "{route-table: 198, check: 'exec:true'}");
    reload(&first);
    let second = a.start();
    second.wait_for_log("waits as a spare");
    wait_until("the first knows its spare", || a.status()["groups"][0]["spares"] != serde_json::json!([]));
    assert!(first.terminate().success());
    assert_eq!(routes_in(198), 2);
    // The VIPs' own routes in the table of local addresses are in the log too, so the addresses have stayed as well.
    log.assert_never_deleted(&[ROUTED, ROUTED6]);

    lab.write("vipd.yaml", "route-table: 199");
    a.start().wait_for_log("waits as a spare");
    assert!(second.terminate().success());
    wait_until("the routes have moved", || (routes_in(198), routes_in(199)) == (0, 2));
}
