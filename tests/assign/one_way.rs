//! Faults that pass one way only, and lasting loss. They are checked by what a client gets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::client::CACHE_LASTS;
use crate::election::assign::{Change, Eligible};
use crate::fault::Fault;
use crate::random::Random;
use crate::world::{MS, SECOND, World, service};

/// How often the client sends to each address.
const STEP: u64 = 20 * MS;
/// From a member's first lost report until its addresses have moved, on a link that has lost nothing before.
const POWER_LOSS_FOUND_WITHIN: u64 = 150 * MS;

impl World {
    fn addresses_of(&self, host: usize) -> BTreeSet<IpAddr> {
        self.hosts[host].addresses.keys().copied().collect()
    }

    fn every_address(&self) -> BTreeSet<IpAddr> {
        self.services.keys().copied().collect()
    }
}

/// One of the three faults, and what repairs it.
fn random_fault(world: &World, host: usize, random: &mut Random) -> (Fault, Fault) {
    match random.below(4) {
        0 => (Fault::Unheard(host, true), Fault::Unheard(host, false)),
        1 => (Fault::Filter(host, world.every_address()), Fault::Filter(host, BTreeSet::new())),
        _ => (Fault::Deaf(host, true), Fault::Deaf(host, false)),
    }
}

/// One node of a cluster at rest has the fault. Only its own addresses suffer, and not for long.
pub fn one_way_fault(world: &mut World, mut random: Random) {
    world.settle();
    let hosts = world.hosts.len();
    if hosts == 1 || world.checker.broken.is_some() {
        return;
    }
    let host = if random.percent(40) { world.leader() } else { random.below(hosts) };
    let (own, (fault, repair)) = (world.addresses_of(host), random_fault(world, host, &mut random));
    // A filter is found when the node's turn comes, and one node is checked each second.
    let found_within = if matches!(fault, Fault::Filter(..)) { (hosts as u64 + 3) * SECOND } else { SECOND };
    world.inject(fault);
    // One request may fall between a deaf node's announcement and the holder's answer to it.
    let allowed = |address| if own.contains(&address) { found_within } else { STEP };
    world.check_outages(&[0], STEP, found_within + random.span(SECOND..24 * SECOND), allowed);
    world.inject(repair);
    world.check_outages(&[0], STEP, 3 * SECOND, |_| SECOND);
}

/// The fault comes on top of others, and stays. In the end the client is served all the same.
pub fn one_way_fault_among_others(world: &mut World, mut random: Random, others: impl Fn(&mut World, Random)) {
    let hosts = world.hosts.len();
    let host = random.below(hosts);
    let (fault, repair) = random_fault(world, host, &mut random);
    world.inject(fault.clone());
    others(world, random);
    world.inject(fault);
    (0..hosts).for_each(|host| world.inject(Fault::Start(host)));
    world.outages(&[0], SECOND, CACHE_LASTS + 20 * SECOND);
    let others_may_have = |address: &IpAddr| (0..hosts).any(|other| other != host && world.may_have(other, *address));
    let servable = BTreeSet::from_iter(world.every_address().into_iter().filter(others_may_have));
    world.check_outages(&[0], STEP, SECOND, |address| if servable.contains(&address) { STEP } else { u64::MAX });
    world.inject(repair);
}

/// Up to a fifth of all frames and datagrams are lost, for up to two minutes. No address moves, unless the loss
/// begins exactly as a power loss does.
pub fn lasting_loss(world: &mut World, mut random: Random) {
    world.settle();
    let percent = random.pick(&[5, 10, 20, 20]);
    world.checker.steady = true;
    world.inject(Fault::FrameLoss(percent));
    world.inject(Fault::Datagrams(percent, 0));
    world.run_until(MS, 10 * SECOND, |world| world.has_lost_a_datagram);
    // Until the leader has seen the link lose something, two lost reports and six lost probes mean a power loss.
    let additions = world.checker.additions;
    world.checker.steady = false;
    world.run_for(POWER_LOSS_FOUND_WITHIN);
    if world.checker.additions == additions {
        world.checker.steady = true;
        world.check_outages(&[0], SECOND, random.span(10 * SECOND..120 * SECOND), |_| 0);
    }
    world.inject(Fault::FrameLoss(0));
    world.inject(Fault::Datagrams(0, 0));
}

fn cluster(hosts: usize, has_gateway: bool) -> World {
    let mut world = World::new(hosts, 12, 1);
    world.has_gateway = has_gateway;
    world.start_all()
}

fn named_as_unreachable(world: &World) -> Vec<&str> {
    let named = world.checker.changes.iter().filter_map(|change| match change {
        Change::Unreachable(name, _) => Some(&**name),
        _ => None,
    });
    named.collect()
}

#[test]
fn a_deaf_node_with_a_gateway_does_not_take_the_other_nodes_clients() {
    for (hosts, deaf) in [(2, 0), (2, 1), (4, 0), (4, 1), (4, 2), (4, 3)] {
        let mut world = cluster(hosts, true);
        let own = world.addresses_of(deaf);
        world.inject(Fault::Deaf(deaf, true));
        let outages = world.outages(&[0], MS, SECOND);
        assert!(outages.iter().all(|(address, outage)| *outage <= if own.contains(address) { 900 * MS } else { 0 }));
        // Only the new holders repeat their announcements, three times each.
        world.traffic.announcements = 0;
        assert_eq!(world.longest_gap(18 * SECOND), 0);
        assert!(world.traffic.announcements <= 3 * 2 * own.len());
        assert!(world.checker.changes.contains(&Change::HearsNobody));
    }
}

#[test]
fn a_node_that_joins_a_deaf_lone_leader_serves_in_its_place() {
    let mut world = World::new(2, 12, 1);
    world.inject(Fault::Start(0));
    world.run_for(20 * SECOND);
    world.inject(Fault::Deaf(0, true));
    world.inject(Fault::Start(1));
    world.run_for(6 * SECOND);
    assert_eq!(world.longest_gap(SECOND), 0);
}

#[test]
fn the_last_survivor_serves_also_on_a_silent_link() {
    for (has_gateway, side, bound) in [(false, 0, SECOND), (true, 0, SECOND), (true, 1, 21 * SECOND)] {
        for survivor in 0..2 {
            let mut world = cluster(2, has_gateway);
            // On side 1 the gateway is gone too.
            (0..2).for_each(|host| world.inject(Fault::Side(host, side)));
            world
                .addresses_of(1 - survivor)
                .into_iter()
                .for_each(|address| world.announce_to_client(1 - survivor, address));
            world.inject(Fault::PowerOff(1 - survivor));
            world.check_outages(&[side], STEP, 25 * SECOND, |_| bound);
            assert_eq!(world.checker.broken, None);
        }
    }
}

#[test]
fn addresses_that_a_stop_hands_to_a_node_behind_a_filter_move_on() {
    for (filtered, leaver) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        let mut world = cluster(3, true);
        let own = world.addresses_of(filtered);
        world.inject(Fault::Filter(filtered, &world.every_address() - &own));
        world.inject(Fault::Stop(leaver));
        assert!(world.longest_gap(10 * SECOND) < 2 * SECOND);
        assert_eq!(world.addresses_of(filtered), own);
        assert_eq!(named_as_unreachable(&world), [format!("n{filtered}")]);

        (12..16).for_each(|number| world.inject(Fault::Service(number, Some(Eligible::AnyNode))));
        world.settle();
        assert_eq!(world.addresses_of(filtered), own, "new addresses go to the other node");
        world.inject(Fault::Filter(filtered, BTreeSet::new()));
        world.inject(Fault::Rebalance(filtered));
        world.settle();
        assert_eq!((world.counts()[filtered], world.checker.broken), (8, None));
    }
}

#[test]
fn an_address_that_works_on_no_node_stops_moving_and_its_failures_are_forgotten_when_it_works() {
    let mut world = cluster(3, true);
    (0..3).for_each(|host| world.inject(Fault::Filter(host, [service(12)].into())));
    world.inject(Fault::Service(12, Some(Eligible::AnyNode)));
    world.run_for(10 * SECOND);
    assert_eq!(named_as_unreachable(&world).len(), 3);
    // The first retry falls in this time, and the second is a minute later.
    world.run_for(32 * SECOND);
    world.checker.steady = true;
    world.run_for(30 * SECOND);
    assert_eq!(world.misplaced(), None);

    (0..3).for_each(|host| world.inject(Fault::Filter(host, BTreeSet::new())));
    world.run_for(20 * SECOND);
    let leader = &world.hosts[world.leader()].daemon.as_ref().unwrap().election;
    assert_eq!((leader.unreachable_members().count(), world.longest_gap(SECOND)), (0, 0));
}

#[test]
fn an_address_that_has_failed_on_every_node_is_tried_again_ever_less_often_and_finds_one_that_was_repaired() {
    let mut world = cluster(2, true);
    (0..2).for_each(|host| world.inject(Fault::Filter(host, [service(12)].into())));
    world.inject(Fault::Service(12, Some(Eligible::AnyNode)));
    world.run_for(10 * SECOND);
    world.checker.additions = 0;
    world.run_for(150 * SECOND);
    assert_eq!(world.checker.additions, 2, "it moves after 30 s, and after 60 s more");

    let other = 1 - world.holders(service(12)).next().unwrap();
    world.inject(Fault::Filter(other, BTreeSet::new()));
    world.run_for(70 * SECOND);
    assert_eq!((world.longest_gap(SECOND), &world.checker.broken), (0, &None));
}

/// The leader cannot tell the two apart, so the addresses may move. The member must then give up its copies.
#[test]
fn loss_that_begins_like_a_power_loss_moves_only_that_members_addresses() {
    for (silence, moves) in [(100 * MS, false), (400 * MS, true)] {
        let mut world = cluster(3, true);
        let member = (world.leader() + 1) % 3;
        let moved = if moves { world.addresses_of(member).len() } else { 0 };
        world.checker.additions = 0;
        world.inject(Fault::Unheard(member, true));
        world.run_for(silence);
        world.inject(Fault::Unheard(member, false));
        world.settle();
        assert_eq!((world.checker.additions, world.held_twice(), &world.checker.broken), (moved, None, &None));
    }
}

#[test]
fn two_minutes_of_loss_move_nothing_and_blame_nobody() {
    for hosts in [2, 4] {
        let mut world = cluster(hosts, true);
        world.checker.steady = true;
        world.inject(Fault::FrameLoss(20));
        world.inject(Fault::Datagrams(20, 0));
        world.check_outages(&[0], SECOND, 120 * SECOND, |_| 0);
        assert_eq!((&world.checker.broken, named_as_unreachable(&world)), (&None, vec![]));

        world.inject(Fault::FrameLoss(0));
        world.inject(Fault::Datagrams(0, 0));
        world.run_for(SECOND);
        world.checker.steady = false;
        world.inject(Fault::PowerOff((world.leader() + 1) % hosts));
        assert!(world.longest_gap(3 * SECOND) < 700 * MS, "a real failure is still found soon afterwards");
    }
}
