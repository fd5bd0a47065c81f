//! One group with as many VIPs as it may have. `benches/scale` measures how fast they move.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

#[track_caller]
fn wait_until_announced(lab: &Lab, node: &Host, vips: &[IpAddr], since: Instant) {
    wait_until(&format!("{node} has announced all {} VIPs", vips.len()), || {
        let announced = lab.first_announcements(node, since);
        vips.iter().all(|vip| announced.contains_key(vip))
    });
}

fn wait_until_following(node: &Host) {
    wait_until(&format!("{node} hears the holder"), || node.status()["groups"][0]["holder"].is_object());
}

#[test]
fn the_largest_group_passes_to_a_spare_and_to_another_node_and_leaves_nothing_behind() {
    let lab = Lab::with_nodes(["a", "b"]).vips([]).build();
    let ([a, b], vips, since) = (lab.each_node(), lab.add_groups(1, 1000).concat(), Instant::now());
    let count = |node: &Host| node.ip("address show to 198.18.0.0/16").matches("/32").count();
    let first = a.start_groups();
    wait_until_announced(&lab, &a, &vips, since);
    b.start_groups();
    wait_until_following(&b);

    let overlapping = a.run(a.command(vipd_path()).args(["run", "--vip", &vips[999].to_string()]));
    assert!(overlapping.stderr.contains("already keeps"), "{}", overlapping.stderr);

    let spare = a.start_groups();
    wait_until("the spare waits", || a.status()["groups"][0]["spares"][0].is_object());
    assert!(first.terminate().success());
    assert_eq!((count(&a), count(&b)), (1000, 0));

    wait_until("the spare has met b", || a.status()["groups"][0]["nodes"][1]["udp"] == true);
    assert!(spare.terminate().success());
    wait_until_announced(&lab, &b, &vips, since);
    assert_eq!((count(&a), count(&b)), (0, 1000));
}

#[test]
fn a_paced_group_announces_every_vip_within_the_rate() {
    const RATE: usize = 10;
    let vips = Vec::from_iter((100..112).map(ipv4));
    let lab = Lab::with_nodes(["a"]).vips(vips.clone()).flags(["--announce-rate", &RATE.to_string()]).build();
    let (a, since) = (lab.node("a"), Instant::now());
    lab.observer().pause();
    a.start();
    wait_until_announced(&lab, &a, &vips, since);
    let sent = Vec::from_iter(lab.frames().into_iter().filter(|it| it.from == a.mac() && it.subject.is_ipv4()));
    let busiest_second =
        sent.iter().map(|first| sent.iter().filter(|it| (first.at..first.at + secs(1)).contains(&it.at)).count());
    assert!(busiest_second.max() < Some(15), "a switch that inspects ARP would shut the port down");
}

#[test]
fn a_large_group_is_not_taken_while_another_host_has_one_of_its_addresses() {
    let lab = Lab::with_nodes(["a", "b"]).vips([]).build();
    let ([node, other], vips, since) = (lab.each_node(), lab.add_groups(1, 100).concat(), Instant::now());
    other.ip(&format!("address add {}/32 dev eth0", vips[77]));
    node.start_groups();
    wait_until("the node waits", || {
        node.status()["groups"][0]["waiting"].as_str().is_some_and(|why| why.contains(&other.mac().to_string()))
    });
    assert!(!lab.first_announcements(&node, since).keys().any(|address| vips.contains(address)));

    other.ip(&format!("address del {}/32 dev eth0", vips[77]));
    wait_until_announced(&lab, &node, &vips, since);
}
