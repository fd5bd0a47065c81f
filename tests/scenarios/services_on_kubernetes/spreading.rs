//! Where the addresses go as nodes come, fail and leave.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::*;

const FLAGS: &str = "--key-file key --metrics-address :2112";
const COUNT_ECHOES: &str = "table inet echoes {
    counter ipv4_replies {}
    counter ipv6_replies {}
    counter forwarded {}
    chain output {
        type filter hook output priority 0
        icmp type echo-reply counter name ipv4_replies
        icmpv6 type echo-reply counter name ipv6_replies
    }
    chain forward {
        type filter hook forward priority 0
        icmp type echo-request counter name forwarded
        icmpv6 type echo-request counter name forwarded
    }
}";

#[test]
fn addresses_are_spread_evenly_and_only_a_lost_nodes_move() {
    let cluster = cluster();
    steps![&cluster;
        nodes_that_start_together_share_evenly,
        status_and_metrics_tell_what_the_link_shows,
        a_local_service_follows_its_endpoints,
        a_power_loss_moves_one_share_and_a_rebalance_brings_it_back,
        one_service_is_moved_by_name_or_address,
        a_drain_and_a_stop_hand_the_share_over,
        a_rolling_restart_ends_even_where_moves_are_allowed,
        without_the_api_the_addresses_stay_and_the_leaders_still_move,
    ];
    cluster.lab.assert_never_two_answerers();
}

#[test]
fn a_daemon_that_stalls_dies_or_is_replaced_never_leaves_two_answerers() {
    let cluster = cluster();
    steps![&cluster;
        nodes_that_start_together_share_evenly,
        a_short_stall_of_the_leader_moves_nothing,
        a_spare_takes_over_in_place,
        an_address_that_is_removed_is_put_back,
        a_frozen_nodes_share_moves_and_stays_away,
        after_kill_9_the_addresses_go_by_themselves,
    ];
    cluster.lab.assert_never_two_answerers();
}

#[test]
#[ignore = "takes over five minutes"]
fn the_addresses_outlast_five_minutes_without_the_api() {
    let cluster = cluster();
    nodes_that_start_together_share_evenly(&cluster);
    lose_the_api_and_then_the_leader(&cluster, secs(300));
    cluster.lab.assert_never_two_answerers();
}

fn nodes_that_start_together_share_evenly(cluster @ Cluster { lab, .. }: &Cluster) {
    // Until the API answers, no daemon can begin. So they start together even on a busy machine.
    let api = cluster.api(lab.router());
    api.freeze();
    lab.nodes().iter().for_each(|node| drop(node.start_services(FLAGS)));
    lab.nodes().iter().for_each(|node| drop(node.wait_for_status("have not been listed yet")));
    api.thaw();
    assert_clients_reach(lab, &wait_for_shares(lab, [4, 4, 4]));
}

fn status_and_metrics_tell_what_the_link_shows(Cluster { lab, .. }: &Cluster) {
    let spread = wait_for_shares(lab, [4, 4, 4]);
    for node in lab.nodes() {
        wait_until_settled(&node, 3);
        let status = node.services_status();
        let addresses =
            status["services"].as_array().unwrap().iter().flat_map(|it| it["addresses"].as_array().unwrap());
        let told = addresses
            .map(|it| (it["address"].as_str().unwrap().parse().unwrap(), lab.node(it["node"].as_str().unwrap())));
        assert_eq!(Spread::from_iter(told), spread);
    }
    let a = lab.node("a");
    let screen = a.wait_for_status("6 Services: this node holds 4 addresses");
    let row = ["default/web-0", "192.0.2.130", spread[&ipv4(130)].name()];
    assert!(screen.lines().any(|line| line.split_whitespace().eq(row)), "{screen}");
    let page = a.run(a.command("curl").args(["--silent", "http://127.0.0.1:2112/metrics"])).expect_success();
    for sample in ["vipd_services 6", "vipd_services_addresses_held 4", "vipd_services_nodes 3"] {
        assert!(page.lines().any(|line| line.replace("{}", "") == sample), "no {sample} in {page}");
    }
}

fn a_local_service_follows_its_endpoints(cluster: &Cluster) {
    let (lab, address) = (&cluster.lab, ipv4(150));
    let ([a, b, c], others, since) = (lab.each_node(), wait_for_shares(lab, [4, 4, 4]), Instant::now());
    lab.observer().watch(address);
    cluster.add_local_service("local", address);
    a.wait_for_status("no node has a serving endpoint");
    assert!(lab.answerers(address).is_empty());

    let client = lab.client().watching(address);
    cluster.set_endpoints("local", &[&a]);
    client.wait_until_served_by(&a);
    for (old, new) in [(&a, &b), (&b, &c)] {
        let overlap = Instant::now();
        cluster.set_endpoints("local", &[old, new]);
        sleep(millis(300));
        client.wait_until_served_by(old);
        assert_eq!(client.servers_since(overlap), std::slice::from_ref(old));
        cluster.set_endpoints("local", &[new]);
        client.wait_until_served_by(new);
        // An address that was only left to expire would leave no such line.
        old.daemon().wait_for_log(&format!("released {address}"));
    }
    assert_eq!(client.servers_since(since), [a, b, c]);
    cluster.delete_service("local");
    wait_until("nobody answers", || lab.answerers(address).is_empty());
    assert!(lab.observer().rounds_since(since).iter().all(|round| round.answerers.len() <= 1));
    assert_stayed(lab, &others, None, since);
}

fn a_power_loss_moves_one_share_and_a_rebalance_brings_it_back(Cluster { lab, .. }: &Cluster) {
    let [lost, other] = &lab.nodes_other_than(&leader(lab, &lab.node("a")))[..] else { unreachable!() };
    let (before, since) = (wait_for_shares(lab, [4, 4, 4]), Instant::now());
    lost.power_off();
    let after = wait_until_all_leave(lab, lost);
    assert_eq!(share(&after, other), 6);
    assert_clients_reach(lab, &after);
    assert_stayed(lab, &before, Some(lost), since);

    let since = Instant::now();
    lost.power_on();
    lost.start_services(FLAGS);
    wait_until_settled(lost, 3);
    sleep(secs(1));
    assert_stayed(lab, &after, None, since);

    let even = rebalance(lab, other);
    assert_eq!(even.iter().filter(|(address, node)| after[*address] != **node).count(), 4);
    assert_clients_reach(lab, &even);
}

fn one_service_is_moved_by_name_or_address(Cluster { lab, .. }: &Cluster) {
    let (mut expected, [v4, v6]) = (wait_for_shares(lab, [4, 4, 4]), [ipv4(130), ipv6(130)]);
    let member = lab.nodes_other_than(&leader(lab, &lab.node("a"))).remove(0);
    let target = lab.nodes().into_iter().find(|node| expected[&v4] != *node && expected[&v6] != *node).unwrap();
    let said = member.vipd(["move", "--service", "default/web-0", target.name()]).expect_success();
    assert_eq!(said, format!("moved {v4} to {target}\nmoved {v6} to {target}\n"));
    expected.extend([(v4, target.clone()), (v6, target.clone())]);
    assert_clients_reach(lab, &expected);
    let again = member.vipd(["move", "--service", "web-0", target.name()]).expect_success();
    assert!(again.starts_with(&format!("{v4} is already on {target}")), "{again}");

    let said = member.vipd(["move", "--service", &v6.to_string()]).expect_success();
    let chosen = lab.node(said.split_whitespace().last().unwrap());
    assert_ne!(expected.insert(v6, chosen.clone()), Some(chosen));
    assert_clients_reach(lab, &expected);

    assert!(member.vipd(["move", "--service", "web-0", "z"]).stderr.contains("no node called z"));
    assert!(member.vipd(["move", "--service", "other/web-0"]).stderr.contains("is no Service"));
    rebalance(lab, &member);
}

fn a_drain_and_a_stop_hand_the_share_over(Cluster { lab, .. }: &Cluster) {
    let [a, b, _] = lab.each_node();
    let (before, since) = (wait_for_shares(lab, [4, 4, 4]), Instant::now());
    assert_eq!(a.vipd(["drain"]).expect_success(), "Services: drained, and this node holds no address\n");
    assert_eq!(share(&spread(lab), &a), 0);
    assert_clients_reach(lab, &wait_for_shares(lab, [0, 6, 6]));
    assert_stayed(lab, &before, Some(&a), since);
    a.vipd(["undrain"]).expect_success();

    let (before, leaver, since) = (rebalance(lab, &b), leader(lab, &a), Instant::now());
    assert!(leaver.terminate().success());
    assert_eq!(share(&spread(lab), &leaver), 0);
    assert_clients_reach(lab, &wait_until_all_leave(lab, &leaver));
    assert_stayed(lab, &before, Some(&leaver), since);
    leaver.start_services(FLAGS);
    rebalance(lab, &leaver);
}

fn a_rolling_restart_ends_even_where_moves_are_allowed(Cluster { lab, .. }: &Cluster) {
    for node in lab.nodes() {
        assert!(node.terminate().success());
        wait_until_all_leave(lab, &node);
        node.start_services(&format!("{FLAGS} --services-rebalance-after 500ms"));
        wait_until_settled(&node, 3);
    }
    assert_clients_reach(lab, &wait_for_shares(lab, [4, 4, 4]));
}

fn without_the_api_the_addresses_stay_and_the_leaders_still_move(cluster: &Cluster) {
    lose_the_api_and_then_the_leader(cluster, secs(6));
}

fn lose_the_api_and_then_the_leader(cluster: &Cluster, outage: Duration) {
    let lab = &cluster.lab;
    let (before, since) = (wait_for_shares(lab, [4, 4, 4]), Instant::now());
    assert_clients_reach(lab, &before);
    cluster.api(lab.router()).kill();
    sleep(outage);
    lab.node("a").wait_for_status("The addresses stay.");
    assert_stayed(lab, &before, None, since);

    let lost = leader(lab, &lab.node("a"));
    lost.power_off();
    assert_clients_reach(lab, &wait_until_all_leave(lab, &lost));
    assert_stayed(lab, &before, Some(&lost), since);
}

fn a_short_stall_of_the_leader_moves_nothing(Cluster { lab, .. }: &Cluster) {
    let (before, stalled, since) = (wait_for_shares(lab, [4, 4, 4]), leader(lab, &lab.node("a")), Instant::now());
    stalled.freeze();
    sleep(secs(2));
    stalled.thaw();
    sleep(secs(5));
    assert_stayed(lab, &before, None, since);
}

fn a_spare_takes_over_in_place(Cluster { lab, .. }: &Cluster) {
    let (before, node, since) = (wait_for_shares(lab, [4, 4, 4]), lab.node("b"), Instant::now());
    let (old, spare) = (node.daemon(), node.start_services(FLAGS));
    spare.wait_for_log("waits as a spare");
    node.wait_for_status("a spare vipd waits");
    assert!(old.terminate().success());
    spare.wait_for_log("holding");
    wait_until_settled(&node, 3);
    assert_stayed(lab, &before, None, since);
}

fn an_address_that_is_removed_is_put_back(Cluster { lab, .. }: &Cluster) {
    let before = wait_for_shares(lab, [4, 4, 4]);
    let node = &before[&ipv4(130)];
    node.ip("address del 192.0.2.130/32 dev eth0");
    node.daemon().wait_for_log("192.0.2.130 went missing");
    assert_eq!(wait_for_shares(lab, [4, 4, 4]), before);
}

fn a_frozen_nodes_share_moves_and_stays_away(Cluster { lab, .. }: &Cluster) {
    let (before, frozen, since) = (wait_for_shares(lab, [4, 4, 4]), lab.node("c"), Instant::now());
    frozen.freeze();
    let (after, moved) = (wait_until_all_leave(lab, &frozen), Instant::now());
    frozen.thaw();
    wait_until_settled(&frozen, 3);
    assert_clients_reach(lab, &after);
    assert_stayed(lab, &after, None, moved);
    assert_stayed(lab, &before, Some(&frozen), since);
}

fn after_kill_9_the_addresses_go_by_themselves(Cluster { lab, .. }: &Cluster) {
    let (before, killed, since) = (wait_for_shares(lab, [6, 6, 0]), lab.node("a"), Instant::now());
    for family in ["ipv4/conf/all/forwarding", "ipv6/conf/all/forwarding"] {
        killed.sysctl(&format!("net/{family}"), "1");
    }
    killed.nft(COUNT_ECHOES);
    killed.kill();
    assert_clients_reach(lab, &wait_until_all_leave(lab, &killed));
    assert_stayed(lab, &before, Some(&killed), since);
    assert!(lab.vips().iter().all(|address| !killed.has_address(*address)));
    let counted = |name| !killed.nft(&format!("list counter inet echoes {name}")).contains("packets 0 ");
    assert!(counted("ipv4_replies") && counted("ipv6_replies"), "the leader did not watch the addresses expire");
    assert!(!counted("forwarded"), "the node passed on an echo for an address that had expired");
}
