//! How traffic grows with the nodes and the addresses.

use crate::election::assign::Eligible;
use crate::fault::Fault;
use crate::scenarios::{cluster, only};
use crate::world::{MS, SECOND, Traffic, World};

#[test]
fn traffic_at_rest_grows_with_the_nodes_and_not_with_the_services() {
    for (hosts, services) in [(3, 10), (3, 3000), (30, 300)] {
        let Traffic { datagrams, beacons, probes, echoes, announcements } =
            cluster(hosts, services).traffic_in(5 * SECOND);
        assert!(datagrams <= (hosts - 1) * 2 * 51 && beacons <= 11, "{datagrams} datagrams, {beacons} beacons");
        assert!(probes <= 12 && announcements == 0, "{probes} probes, {announcements} announcements");
        assert_eq!(echoes, 0);
    }
}

impl World {
    /// The datagrams in the second after the leader loses power, beyond those of a second at rest with the other nodes.
    fn burst_of_a_new_leader(&mut self) -> usize {
        self.inject(Fault::PowerOff(self.leader()));
        // Until the successor claims, only reports are sent.
        self.run_for(250 * MS);
        let busy = self.traffic_in(SECOND).datagrams;
        assert_eq!((self.misplaced(), &self.checker.broken), (None, &None));
        busy.saturating_sub(self.traffic_in(SECOND).datagrams)
    }
}

/// The lost leader's own addresses must move, and it takes one update to tell a member of up to 62.
#[test]
fn a_new_leaders_burst_grows_with_the_nodes_and_not_with_the_table() {
    for (hosts, services) in [(10, 10), (10, 300), (40, 40), (40, 1200)] {
        let burst = cluster(hosts, services).burst_of_a_new_leader();
        assert!(burst <= 8 * hosts, "{burst} datagrams for {hosts} nodes and {services} addresses");
    }
}

#[test]
fn addresses_that_no_node_may_have_do_not_add_to_the_burst() {
    let mut world = cluster(10, 10);
    (10..1000).for_each(|number| world.inject(Fault::Service(number, only(&[]))));
    world.settle();
    assert!(world.burst_of_a_new_leader() <= 80);
}

/// The successor is told of a change at once, and the other members with their next heartbeat.
#[test]
fn members_that_lack_the_last_changes_are_sent_only_those() {
    for eligible in [Some(Eligible::AnyNode), None] {
        for wait in [30 * MS, 60 * MS, 90 * MS] {
            let mut world = cluster(20, 600);
            world.inject(Fault::Service(if eligible.is_some() { 600 } else { 7 }, eligible.clone()));
            world.run_for(wait);
            let burst = world.burst_of_a_new_leader();
            assert!(burst <= 8 * 20, "{burst} datagrams, {wait} µs after the change to {eligible:?}");
            world.settle();
            assert_eq!(world.checker.broken, None);
        }
    }
}

/// With `--nocapture`, it prints the figures in `docs/internals/assignment.md`.
#[test]
fn five_hundred_nodes_share_evenly_and_outlive_their_leader() {
    for services in if cfg!(debug_assertions) { &[500][..] } else { &[500, 10_000] } {
        let mut world = cluster(500, *services);
        assert_eq!(world.counts(), [services / 500; 500]);
        println!("{services} addresses, a second at rest: {:?}", world.traffic_in(SECOND).datagrams);
        for (role, lost) in [("member", (world.leader() + 250) % 500), ("leader", world.leader())] {
            (world.traffic, world.checker.additions) = (Traffic::default(), 0);
            let count = world.counts()[lost];
            world.inject(Fault::PowerOff(lost));
            let time = world.time_to_serve(10 * MS);
            println!("one {role} loses power: served in {} ms, after {:?}", time / MS, world.traffic);
            assert!(time <= 500 * MS && world.traffic.datagrams <= 12 * 500);
            assert_eq!(world.checker.additions, count);
            world.run_for(SECOND / 2);
        }
    }
}
