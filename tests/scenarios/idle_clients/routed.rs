//! A group that is announced by BGP. Its nodes do not talk to each other, so only the one that stops knows its clients.

use super::*;
use crate::routed::router::{Bird, Neighbour, Router};

#[test]
fn a_planned_stop() {
    let vips: [IpAddr; 2] = ["203.0.113.1", "2001:db8:1::1"].map(|vip| vip.parse().unwrap());
    let plan = Lab::with_nodes(["a", "b"]).vips(vips).flags(["--bgp-as=65000", "--bgp-peer=192.0.2.1:65001"]);
    let lab = plan.ask_every(secs(60)).build();
    let ([a, b], _servers) = (lab.each_node(), start_servers(&lab.nodes()));
    let router = Router::start(&lab, &Bird, &[&a, &b].map(|node| Neighbour::at(node.address())));
    let hosts = [remote_hosts(&lab), vec![a.clone()]].concat();
    a.start();
    router.wait_for_announcers(&lab, [&a]);
    let (clients, bystanders) = (connect(&hosts, &vips.map(|vip| (vip, PORT).into())), connect_to_node(&lab, &a));
    b.start();
    router.wait_for_announcers(&lab, [&a, &b]);

    assert!(a.terminate().success());
    assert_served_in_turn(&clients, &[&a, &b]);
    assert_served_in_turn(&bystanders, &[&a]);
}
