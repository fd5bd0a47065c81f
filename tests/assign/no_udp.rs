//! Nodes behind a firewall that drops peer UDP.

use std::num::NonZeroU32;

use crate::election::assign::{Change, Event, Location, Outcome};
use crate::fault::Fault;
use crate::scenarios::only;
use crate::world::{MS, SECOND, World, service};

/// No node has peer UDP, and the first is the leader. Service N has its endpoints on the nodes of the Nth list.
fn cluster(hosts: usize, endpoints: &[&[&str]]) -> World {
    let mut world = World::new(hosts, 0, 1);
    world.hosts.iter_mut().for_each(|host| host.blocks_udp = true);
    world.services.extend(endpoints.iter().enumerate().map(|(number, names)| (service(number), only(names).unwrap())));
    let world = world.start_all();
    assert_eq!(world.leader(), 0);
    world
}

/// One address is on the second node, and may now also be on the third.
fn cluster_with_a_second_choice() -> World {
    let mut world = cluster(3, &[&["n1"]]);
    world.inject(Fault::Service(0, only(&["n1", "n2"])));
    assert_eq!((world.longest_gap(2 * SECOND), world.counts()), (0, vec![0, 1, 0]));
    world
}

#[test]
fn the_leader_serves_all_that_it_may_and_is_still_replaced() {
    let mut world = World::new(3, 30, 1);
    world.hosts.iter_mut().for_each(|host| host.blocks_udp = true);
    let mut world = world.start_all();
    assert_eq!(world.counts()[world.leader()], 30);
    assert_eq!(world.checker.changes.iter().filter(|change| matches!(change, Change::NoUdp(_))).count(), 2);
    world.inject(Fault::PowerOff(world.leader()));
    assert!(world.time_to_serve(10 * MS) < 2500 * MS);
}

#[test]
fn each_node_serves_its_local_service_and_every_leader_knows_where() {
    let mut world = cluster(3, &[&["n0"], &["n1"], &["n2"]]);
    for lost in [None, Some(0)] {
        lost.into_iter().for_each(|host| world.inject(Fault::PowerOff(host)));
        world.checker.steady = true;
        world.run_for(20 * SECOND);
        assert_eq!((world.misplaced(), &world.checker.broken), (None, &None));
        let leader = &world.hosts[world.leader()].daemon.as_ref().unwrap().election;
        for host in (0..3).filter(|host| Some(*host) != lost) {
            let name = &world.hosts[host].name;
            assert_eq!(leader.location(service(host)), Location::On(name.clone()));
            assert_eq!(leader.outcome(service(host)), Some(Outcome::Held(name.clone())));
        }
    }
    assert!(!world.checker.changes.iter().any(|change| matches!(change, Change::ForeignHost(..))));
}

#[test]
fn an_address_follows_its_endpoints() {
    let mut world = cluster(3, &[&["n0"]]);
    for name in ["n1", "n2", "n1", "n0"] {
        world.inject(Fault::Service(0, only(&[name])));
        assert!(world.longest_gap(SECOND) <= 150 * MS);
        assert_eq!(world.misplaced(), None);
    }
}

#[test]
fn an_address_leaves_a_node_that_fails_stops_or_is_drained() {
    for (fault, bound) in [
        (Fault::PowerOff(1), 1300 * MS),
        (Fault::Kill(1), 500 * MS),
        (Fault::Stall(1, 9 * SECOND), 500 * MS),
        (Fault::Stop(1), 150 * MS),
        (Fault::Drain(1, true), 150 * MS),
    ] {
        for phase in 0..5 {
            let mut world = cluster_with_a_second_choice();
            world.run_for(phase * 210 * MS);
            world.inject(fault.clone());
            let gap = world.longest_gap(12 * SECOND);
            assert!(gap <= bound && world.holders(service(0)).eq([2]), "{fault:?}: {gap} µs, {:?}", world.counts());
        }
    }
}

#[test]
fn a_daemon_that_restarts_at_once_keeps_its_addresses() {
    let mut world = cluster_with_a_second_choice();
    world.checker.steady = true;
    world.inject(Fault::Kill(1));
    world.inject(Fault::Start(1));
    assert_eq!(world.longest_gap(15 * SECOND), 0);
}

#[test]
fn a_leader_that_is_drained_excluded_or_stopped_spreads_its_addresses() {
    for event in [Event::Drain(true), Event::Excluded(true), Event::Stop] {
        let mut world = World::new(3, 30, 1);
        world.hosts.iter_mut().for_each(|host| host.blocks_udp = true);
        let mut world = world.start_all();
        world.deliver(0, event.clone());
        assert!(world.longest_gap(10 * SECOND) <= 100 * MS, "{event:?}");
        assert_eq!(world.counts(), [0, 15, 15]);
    }
}

#[test]
fn an_address_that_one_node_cannot_take_is_offered_to_another() {
    let mut world = cluster(3, &[]);
    world.inject(Fault::RefuseAddresses(1, true));
    (0..2).for_each(|number| world.inject(Fault::Service(number, only(&["n1", "n2"]))));
    assert!(world.time_to_serve(10 * MS) < 2 * SECOND);
    assert_eq!(world.counts(), [0, 0, 2]);
}

#[test]
fn an_offer_that_waited_through_a_stall_is_not_taken() {
    let mut world = cluster(3, &[]);
    world.inject(Fault::Stall(1, 2 * SECOND));
    world.inject(Fault::Service(0, only(&["n1"])));
    world.run_for(200 * MS);
    world.inject(Fault::Service(0, only(&["n0", "n1"])));
    world.run_for(5 * SECOND);
    assert_eq!((world.counts(), world.checker.broken), (vec![1, 0, 0], None));
}

#[test]
fn nothing_moves_when_udp_comes_to_work() {
    let mut world = cluster(3, &[&["n0"], &["n1"], &["n1", "n2"], &["n2"]]);
    world.checker.steady = true;
    (0..3).for_each(|host| world.inject(Fault::BlockUdp(host, false)));
    world.settle();
    assert_eq!((world.traffic_in(5 * SECOND).beacons, world.checker.broken), (10, None));
}

#[test]
fn frames_at_rest_do_not_grow_with_the_services() {
    let mut world = cluster(3, &[&["n1"][..], &["n2"]].repeat(100));
    world.run_for(5 * SECOND);
    let traffic = world.traffic_in(5 * SECOND);
    assert!(traffic.probes <= 5 * 7 && traffic.beacons <= 5 * 4 + 3, "{traffic:?}");
}

#[test]
fn the_rate_setting_bounds_offers_and_revocations() {
    let mut world = World::new(2, 0, 1);
    world.rate = NonZeroU32::new(10);
    world.hosts[1].blocks_udp = true;
    let mut world = world.start_all();
    for name in ["n1", "n0"] {
        (0..20).for_each(|number| world.inject(Fault::Service(number, only(&[name]))));
        for _ in 0..30 {
            let traffic = world.traffic_in(SECOND);
            // Three beacons are presences and the volunteer's.
            assert!(traffic.probes + traffic.beacons <= 12 + 3, "{traffic:?}");
        }
        assert_eq!(world.misplaced(), None);
    }
}
