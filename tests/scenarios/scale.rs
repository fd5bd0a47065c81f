//! The most groups and VIPs that a node may have. `benches/scale` measures their cost.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

#[track_caller]
fn wait_until_all_are_held_by(lab: &Lab, node: &Host, vips: &[IpAddr]) {
    let scanner = Scanner::new(lab, millis(100));
    let is_held = |vip: &IpAddr| scanner.until_answered(&[*vip]).is_some_and(|answers| answers[vip] == node.mac());
    wait_until(&format!("{node} holds all {} VIPs", vips.len()), || vips.iter().all(is_held));
}

#[test]
fn the_most_groups_are_all_held_under_the_usual_limit_of_descriptors() {
    let lab = Lab::with_nodes(["a"]).vips([]).build();
    let (node, vips) = (lab.node("a"), lab.add_groups(256, 1).concat());
    let daemon = node.start_groups();
    wait_until_all_are_held_by(&lab, &node, &vips);
    assert_eq!(node.status()["groups"].as_array().unwrap().len(), 256);
    assert!(daemon.terminate().success());
}

#[test]
fn every_vip_of_the_largest_groups_is_announced_after_a_power_loss() {
    let lab = Lab::with_nodes(["a", "b"]).vips([]).build();
    let ([holder, standby], vips) = (lab.each_node(), lab.add_groups(6, 32).concat());
    holder.start_groups();
    wait_until_all_are_held_by(&lab, &holder, &vips);
    let since = Instant::now();
    standby.start_groups();
    wait_until("the standby hears the holder of every group", || {
        standby.status()["groups"].as_array().is_some_and(|groups| groups.iter().all(|it| it["holder"].is_object()))
    });

    holder.power_off();
    wait_until_all_are_held_by(&lab, &standby, &vips);
    wait_until("every VIP is announced", || {
        let announced = lab.first_announcements(&standby, since);
        vips.iter().all(|vip| announced.contains_key(vip))
    });
}
