//! The Services' routes and addresses through restarts and reloads. One API server serves all the steps.

use std::thread::sleep;

use serde_json::json;

use super::router::Bird;
use super::*;

/// Each is a Service's address. The administrator has put the first on `lo`, and kube-vip has left the second there.
const ANYCAST: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 2));
const LEFT_OVER: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 3));
const SHORT_LIVED: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 4));
const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 100));
const SESSION: &str = "bgp-as: 65000, bgp-peer: '192.0.2.1:65001', bgp-graceful-restart: 60s";

#[test]
fn restarts_and_reloads_keep_the_right_routes_and_no_others() {
    let cluster = Lab::with_nodes(["a"]).vips([ROUTED, ROUTED6]).ask_every(secs(60)).cluster_for_services();
    let (a, router) = (cluster.lab.node("a"), router_for_all(&cluster.lab, &Bird, false));
    cluster.add_node_object(&a);
    cluster.add_service("web", &[ROUTED, ROUTED6]);
    cluster.add_service("anycast", &[ANYCAST]);
    a.ip(&format!("address add {ANYCAST}/32 dev lo"));
    for step in [
        a_graceful_restart_outlasts_a_slow_api,
        services_that_leave_bgp_are_withdrawn,
        a_tables_routes_stay_or_move,
        local_sockets_close_with_their_address,
        the_manager_checks_its_server_and_removes_kube_vips_leftovers,
        an_excluded_node_stays_silent_through_a_reload,
    ] {
        step(&cluster, &router);
        assert!(a.terminate().success());
        assert!(has_for_good(&a, ANYCAST) && !a.has_address(ROUTED));
    }
}

fn configure(cluster: &Cluster, settings: &str) {
    cluster.lab.write("vipd.yaml", format!("{{{settings}}}"));
}

fn routes_in(node: &Host, table: u32) -> usize {
    node.ip("route show table all").matches(&format!("table {table} proto 248")).count()
}

fn a_graceful_restart_outlasts_a_slow_api(cluster: &Cluster, router: &Router) {
    let (a, api) = (cluster.lab.node("a"), cluster.api(cluster.lab.router()));
    let kept = [GROUP, ROUTED, ROUTED6, ANYCAST];
    let write = |med: u32, more: &str| configure(cluster, &format!("{SESSION}, vip: {GROUP}, bgp-med: {med}, {more}"));
    let wait_for_routes = |med, addresses: &[IpAddr]| {
        for &address in addresses {
            let is_new = || router.paths(address).iter().any(|path| path.med == Some(med));
            wait_until(&format!("the route to {address} has MED {med}"), is_new);
        }
    };
    cluster.add_service("short-lived", &[SHORT_LIVED]);
    write(1, "");
    a.start_services("--config vipd.yaml");
    wait_for_routes(1, &[GROUP, ROUTED, ROUTED6, ANYCAST, SHORT_LIVED]);
    let log = RouteLog::start(cluster.lab.router());

    a.kill();
    cluster.delete_service("short-lived");
    api.freeze();
    write(2, &format!("pools: {{name: web, addresses: {ROUTED}, bgp: {{med: 2, communities: '65000:9'}}}}"));
    let first = a.start_services("--config vipd.yaml");
    wait_for_routes(2, &[GROUP]);
    log.assert_never_deleted(&kept);
    // What the last run left on the node is announced before the API has answered.
    wait_for_routes(2, &[ROUTED, ROUTED6]);
    assert_eq!(router.wait_for_path(ROUTED).communities, ["65000:9"]);
    api.thaw();
    wait_for_routes(2, &kept);
    wait_until("the deleted Service has gone", || router.paths(SHORT_LIVED).is_empty() && !a.has_address(SHORT_LIVED));

    for (med, more) in [(3, ""), (4, "bgp-hold-time: 20s")] {
        write(med, more);
        reload(&first);
        wait_for_routes(med, &kept);
    }
    write(5, "");
    let spare = a.start_services("--config vipd.yaml");
    spare.wait_for_log("serves the Services, so this one waits as a spare");
    assert!(first.terminate().success());
    wait_for_routes(5, &kept);
    log.assert_never_deleted(&kept);
}

fn services_that_leave_bgp_are_withdrawn(cluster: &Cluster, router: &Router) {
    let a = cluster.lab.node("a");
    configure(cluster, &format!("{SESSION}, vip: {GROUP}"));
    let daemon = a.start_services("--config vipd.yaml");
    router.wait_for_announcers(&cluster.lab, [&a]);
    configure(cluster, &format!("groups: [{{{SESSION}, vip: {GROUP}}}]"));
    reload(&daemon);
    router.wait_for_announcers(&cluster.lab, []);
    assert_eq!((router.paths(GROUP).len(), router.paths(ANYCAST).len()), (1, 0));
}

fn a_tables_routes_stay_or_move(cluster: &Cluster, _: &Router) {
    let a = cluster.lab.node("a");
    configure(cluster, "route-table: 199, route-type: blackhole");
    let first = a.start_services("--config vipd.yaml");
    wait_until("the routes are there", || routes_in(&a, 199) == 3);
    configure(cluster, "route-table: 198");
    reload(&first);
    wait_until("the routes have moved", || (routes_in(&a, 199), routes_in(&a, 198)) == (0, 3));
    assert!(a.ip("-oneline address show dev lo scope host").contains(&ROUTED.to_string()));

    let log = RouteLog::start(&a);
    configure(cluster, "route-table: 198, heartbeat: 200ms");
    reload(&first);
    first.wait_for_log("restarting in place");
    a.start_services("--config vipd.yaml").wait_for_log("waits as a spare");
    assert!(first.terminate().success());
    wait_until("the spare has every route", || routes_in(&a, 198) == 3);
    log.assert_never_deleted(&[ROUTED, ROUTED6]);
}

fn local_sockets_close_with_their_address(cluster: &Cluster, _: &Router) {
    let a = cluster.lab.node("a");
    a.start_services("--route-table 198 --services-port-filter=false");
    wait_until("the routes are there", || routes_in(&a, 198) == 3);
    let [on_the_administrators, on_vipds] = [ANYCAST, ROUTED].map(|address| connect_to_itself(&a, address));
    a.vipd(["drain"]).expect_success();
    wait_until("the sockets on vipd's address have closed", || !is_open(&on_vipds));
    assert!(is_open(&on_the_administrators) && has_for_good(&a, ANYCAST));

    a.terminate();
    a.start_services("--route-table 198");
    wait_until("the Services are drained again", || a.services_status()["drained"] == true);
    assert_eq!(routes_in(&a, 198), 0);
    a.vipd(["undrain"]).expect_success();
    wait_until("the routes are back", || routes_in(&a, 198) == 3);
}

/// The node has no API server of its own, so the VIP's route shows that `kubernetes_addr` is what is checked.
fn the_manager_checks_its_server_and_removes_kube_vips_leftovers(cluster: &Cluster, _: &Router) {
    let a = cluster.lab.node("a");
    cluster.add_local_service("elsewhere", LEFT_OVER);
    let status = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": LEFT_OVER }] } } });
    cluster.insist("PATCH", &format!("{SERVICES}/elsewhere/status"), &status);
    a.ip(&format!("address add {LEFT_OVER}/32 dev lo scope host preferred_lft 0"));
    let settings = format!(
        "cp_enable=true svc_enable=true vip_routingtable=true address={GROUP} k8s_config_file=vip.conf \
         kubernetes_addr=https://192.0.2.1:6443"
    );
    let variables = words(&settings).into_iter().filter_map(|word| word.split_once('='));
    a.start_daemon(a.pod_command(vipd_path(), None).arg("manager").envs(variables));
    wait_until("the VIP has its route", || a.ip("route show table all").contains(&format!("{GROUP} dev vipd")));
    wait_until("the leftover has gone", || !a.has_address(LEFT_OVER));
}

fn an_excluded_node_stays_silent_through_a_reload(cluster: &Cluster, _: &Router) {
    let (a, api) = (cluster.lab.node("a"), cluster.api(cluster.lab.router()));
    let set_label = |value| {
        let labels = json!({ "node.kubernetes.io/exclude-from-external-load-balancers": value });
        cluster.insist("PATCH", "/api/v1/nodes/a", &json!({ "metadata": { "labels": labels } }));
    };
    configure(cluster, "route-table: 198");
    let daemon = a.start_services("--config vipd.yaml");
    wait_until("the routes are there", || routes_in(&a, 198) == 3);
    set_label(json!("true"));
    wait_until("the routes have gone", || routes_in(&a, 198) == 0);

    api.freeze();
    configure(cluster, "route-table: 198, pool: 203.0.113.128/28");
    reload(&daemon);
    sleep(secs(1));
    assert_eq!(routes_in(&a, 198), 0);

    // The label goes while the daemon is not looking, so its first reading of the Node must end the exclusion.
    daemon.freeze();
    api.thaw();
    set_label(json!(null));
    daemon.thaw();
    wait_until("the routes are back", || routes_in(&a, 198) == 3);
}
