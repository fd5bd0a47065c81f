//! Faults that pass one way only, and lasting loss. The client believes every announcement, and never asks again.

use std::thread::sleep;
use std::time::Instant;

use super::*;

#[test]
fn addresses_end_on_nodes_that_clients_can_reach() {
    let cluster = cluster();
    start_all(&cluster.lab, "");
    steps![&cluster;
        a_deaf_member_disturbs_only_its_own_addresses,
        a_deaf_leader_is_replaced,
        without_a_gateway_the_holders_answer_a_deaf_nodes_announcements,
        a_leader_that_nobody_hears_is_replaced,
        a_stop_hands_no_address_for_good_to_a_node_behind_a_filter,
        a_leader_behind_a_filter_gives_up_its_addresses,
        the_last_survivor_serves_on_a_silent_link,
    ];
}

/// At a fifth of the default heartbeat, the nodes exchange as many datagrams as they otherwise would in a minute.
#[test]
fn no_address_moves_while_a_fifth_of_the_frames_between_nodes_are_lost() {
    let Cluster { lab, .. } = &cluster();
    start_all(lab, "--heartbeat 20ms");
    let before = rebalance(lab, &lab.node("a"));
    assert_clients_reach(lab, &before);
    let (clients, since) = (watch(lab, &before), Instant::now());
    let between_nodes = "iifname { a, b, c } oifname { a, b, c }";
    // The datagrams go first, as loss that starts with a long unlucky run cannot be told from a power loss.
    lab.drop_frames(&format!("{between_nodes} meta l4proto udp numgen random mod 5 0"));
    sleep(secs(1));
    lab.heal();
    lab.drop_frames(&format!("{between_nodes} numgen random mod 5 0"));
    sleep(secs(12));
    assert_undisturbed(&clients, since);
    assert_stayed(lab, &before, None, since);
}

fn start_all(lab: &Lab, flags: &str) {
    lab.nodes().iter().for_each(|node| drop(node.start_services(flags)));
}

/// A client of one address, and the node that had the address when it began.
struct Watch {
    client: Client,
    holder: Host,
}

fn watch(lab: &Lab, spread: &Spread) -> Vec<Watch> {
    let watch = |(address, holder): (&IpAddr, &Host)| Watch {
        client: lab.client().watching_every(*address, millis(20)),
        holder: holder.clone(),
    };
    spread.iter().map(watch).collect()
}

#[track_caller]
fn assert_undisturbed(watches: &[Watch], since: Instant) {
    for Watch { client, holder } in watches {
        client.assert_lost_nothing_since(since);
        assert_eq!(client.servers_since(since), std::slice::from_ref(holder));
    }
}

/// Waits until the addresses that are not among the `others` have left this node, and clients reach them again.
#[track_caller]
fn assert_clients_follow(lab: &Lab, faulty: &Host, others: &Spread) {
    let mut moved = wait_until_all_leave(lab, faulty);
    moved.retain(|address, _| !others.contains_key(address));
    assert_clients_reach(lab, &moved);
}

/// Evens the shares out, and returns them without those of the node that `choose` then picks.
fn spread_beside(lab: &Lab, choose: impl Fn(&Host) -> Host) -> (Host, Spread) {
    let mut spread = rebalance(lab, &lab.node("a"));
    assert_clients_reach(lab, &spread);
    let chosen = choose(&leader(lab, &lab.node("a")));
    spread.retain(|_, holder| *holder != chosen);
    (chosen, spread)
}

/// Waits until the node has taken every address, as one that hears nobody must, and has had time to announce them.
fn let_it_take_everything(lab: &Lab, deaf: &Host) {
    wait_until(&format!("{deaf} has every address"), || lab.vips().iter().all(|address| deaf.has_address(*address)));
    sleep(secs(1));
}

fn only_its_own_addresses_suffer(lab: &Lab, deaf: &Host, others: &Spread) {
    let (clients, since) = (watch(lab, others), Instant::now());
    lab.drop_frames(&format!("oifname {deaf}"));
    let_it_take_everything(lab, deaf);
    assert_clients_follow(lab, deaf, others);
    assert_undisturbed(&clients, since);
    deaf.daemon().wait_for_log("hears no other host");
    lab.heal();
}

fn a_deaf_member_disturbs_only_its_own_addresses(Cluster { lab, .. }: &Cluster) {
    let (member, others) = spread_beside(lab, |leader| lab.nodes_other_than(leader).remove(0));
    only_its_own_addresses_suffer(lab, &member, &others);
}

fn a_deaf_leader_is_replaced(Cluster { lab, .. }: &Cluster) {
    let (leader, others) = spread_beside(lab, Host::clone);
    only_its_own_addresses_suffer(lab, &leader, &others);
}

fn without_a_gateway_the_holders_answer_a_deaf_nodes_announcements(Cluster { lab, .. }: &Cluster) {
    let (deaf, others) = spread_beside(lab, Host::clone);
    deaf.ip("route del default");
    let since = Instant::now();
    lab.drop_frames(&format!("oifname {deaf}"));
    wait_until(&format!("{deaf} has announced the other nodes' addresses"), || {
        others.keys().all(|address| !lab.announcements(&deaf, *address, since).is_empty())
    });
    assert_clients_reach(lab, &wait_until_all_leave(lab, &deaf));
    assert_stayed(lab, &others, None, since);
    lab.heal();
}

fn a_leader_that_nobody_hears_is_replaced(Cluster { lab, .. }: &Cluster) {
    let (leader, others) = spread_beside(lab, Host::clone);
    let (clients, since) = (watch(lab, &others), Instant::now());
    lab.drop_frames(&format!("iifname {leader}"));
    assert_clients_follow(lab, &leader, &others);
    assert_undisturbed(&clients, since);
    lab.heal();
}

/// Drops what the node sends from any Service's address, as Neutron does without an address pair.
fn filter(lab: &Lab, node: &Host) {
    let list = |ipv6| {
        let addresses = lab.vips().iter().filter(|address| address.is_ipv6() == ipv6);
        Vec::from_iter(addresses.map(IpAddr::to_string)).join(", ")
    };
    for (field, ipv6) in [("arp saddr ip", false), ("ip saddr", false), ("ip6 saddr", true)] {
        lab.drop_frames(&format!("iifname {node} {field} {{ {} }}", list(ipv6)));
    }
}

fn a_stop_hands_no_address_for_good_to_a_node_behind_a_filter(Cluster { lab, .. }: &Cluster) {
    rebalance(lab, &lab.node("a"));
    let leader = leader(lab, &lab.node("a"));
    let [filtered, leaver] = &lab.nodes_other_than(&leader)[..] else { unreachable!() };
    // With no address yet, it can only be found out by those that the stop hands to it.
    filtered.vipd(["drain"]).expect_success();
    filter(lab, filtered);
    filtered.vipd(["undrain"]).expect_success();
    assert!(leaver.terminate().success());
    assert_clients_reach(lab, &Spread::from_iter(lab.vips().iter().map(|address| (*address, leader.clone()))));
    let complaint = format!("{filtered} did not answer for");
    leader.daemon().wait_for_log(&complaint);
    leader.wait_for_status(&complaint);

    lab.heal();
    leaver.start_services("");
    rebalance(lab, &leader);
    assert_eq!(leader.services_status()["problems"], serde_json::json!([]));
}

fn a_leader_behind_a_filter_gives_up_its_addresses(Cluster { lab, .. }: &Cluster) {
    let (leader, others) = spread_beside(lab, Host::clone);
    let (clients, since) = (watch(lab, &others), Instant::now());
    filter(lab, &leader);
    assert_clients_follow(lab, &leader, &others);
    assert_undisturbed(&clients, since);
    lab.heal();
}

fn the_last_survivor_serves_on_a_silent_link(Cluster { lab, .. }: &Cluster) {
    rebalance(lab, &lab.node("a"));
    let has_no_gateway = |node: &Host| node.ip("route show default").is_empty();
    let survivor = lab.nodes().into_iter().find(has_no_gateway).unwrap();
    let everything = Spread::from_iter(lab.vips().iter().map(|address| (*address, survivor.clone())));
    // The observer's questions would show the survivor that it can hear.
    lab.drop_frames(&format!("iifname != client oifname {survivor} ether type arp"));
    lab.nodes_other_than(&survivor).iter().for_each(Host::power_off);
    assert_clients_reach(lab, &everything);
}
