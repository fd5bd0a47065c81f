//! Services by BGP and through a routing table, with a real API server.

use super::router::Bird;
use super::*;

const LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 2));
const CONTROL_PLANE: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 100));

#[test]
fn every_eligible_node_announces_a_service() {
    let cluster = Lab::with_nodes(["a", "b"]).vips([ROUTED, ROUTED6]).ask_every(secs(60)).cluster_for_services();
    by_bgp(&cluster);
    through_a_table(&cluster);
}

fn by_bgp(cluster: &Cluster) {
    let lab = &cluster.lab;
    let ([a, b], far, router) = (lab.each_node(), behind_the_router(lab), router_for_all(lab, &Bird, false));
    let wait_for_announcers = |vip, nodes: &[&Host]| {
        wait_until(&format!("{nodes:?} announce {vip}"), || {
            router.announcers(lab, vip).iter().eq(nodes.iter().copied())
        });
    };
    // BIRD accepts one session from a node, so the routes of `a` show that its VIP and its Services share it.
    a.start_services(&format!("{EBGP} --vip {CONTROL_PLANE}"));
    b.start_services(EBGP);
    // With nothing to announce, `b` opens its session all the same.
    b.daemon().wait_for_log("BGP session established");
    cluster.add_service("web", &[ROUTED, ROUTED6]);
    cluster.add_local_service("local", LOCAL);
    router.wait_for_announcers(lab, [&a, &b]);
    wait_for_announcers(CONTROL_PLANE, &[&a]);
    b.wait_for_status("2 Services: this node announces 2 addresses by BGP");
    assert_eq!(router.paths(LOCAL), []);
    assert!(b.vipd(["move", "--rebalance"]).stderr.contains("nothing to rebalance"));

    let client = far.watching(LOCAL);
    for nodes in [&[&a][..], &[&a, &b], &[&b]] {
        cluster.set_endpoints("local", nodes);
        wait_for_announcers(LOCAL, nodes);
    }
    client.wait_until_served_by(&b);
    wait_until("a has let go", || !a.has_address(LOCAL));

    b.vipd(["drain"]).expect_success();
    router.wait_for_announcers(lab, [&a]);
    [ROUTED, ROUTED6].into_iter().for_each(|vip| far.watching(vip).wait_until_served_by(&a));
    b.vipd(["undrain"]).expect_success();
    router.wait_for_announcers(lab, [&a, &b]);

    cluster.delete_service("web");
    router.wait_for_announcers(lab, []);
    wait_until_no_vip_is_on(&a);
    assert_eq!(router.announcers(lab, CONTROL_PLANE), std::slice::from_ref(&a));
    assert!([&a, &b].iter().all(|node| node.terminate().success()));
    assert!(!b.has_address(LOCAL));
    wait_for_announcers(LOCAL, &[]);
}

fn through_a_table(cluster: &Cluster) {
    let b = cluster.lab.node("b");
    let wait_for_routes = |expected: &[IpAddr]| {
        wait_until(&format!("the table has {expected:?}"), || {
            let routes = b.ip("route show table all");
            let routes = routes.lines().filter(|route| route.contains("table 198"));
            routes.map(|route| route.split(' ').next().unwrap().parse::<IpAddr>().unwrap()).eq(expected.iter().copied())
        });
    };
    b.start_services("--route-table 198");
    wait_for_routes(&[LOCAL]);
    cluster.add_service("web", &[ROUTED, ROUTED6]);
    wait_for_routes(&[ROUTED, LOCAL, ROUTED6]);
    cluster.delete_service("local");
    wait_for_routes(&[ROUTED, ROUTED6]);
    assert!(b.has_address(ROUTED) && b.has_address(ROUTED6));

    b.freeze();
    wait_until("the IPv4 route has ended", || !b.ip("route show table all").contains("203.0.113.1 dev vipd"));
    assert!(b.has_address(ROUTED));
    b.thaw();
    wait_for_routes(&[ROUTED, ROUTED6]);
    b.kill();
    wait_for_routes(&[]);
}
