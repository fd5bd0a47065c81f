//! What random faults do not arrange, and the bounds in simulated time.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU32;

use crate::base::{BootTime, Mac};
use crate::election::assign::{Action, Cause, Change, Departure, Eligible, Event, Location};
use crate::election::guards::ServicesGuard;
use crate::election::{LinkState, Node};
use crate::fault::Fault;
use crate::world::{MS, SECOND, Traffic, World, node, service};

impl World {
    pub fn start_all(mut self) -> Self {
        for host in 0..self.hosts.len() {
            self.inject(Fault::Start(host));
            self.run_for(500 * MS / self.hosts.len() as u64);
        }
        self.time_to_serve(100 * MS);
        // The last announcements are over by then.
        self.run_for(if self.hosts.len() < 100 { 13 * SECOND } else { SECOND });
        self
    }

    /// How long it takes, to within `step`, until every address is where it may be and the client knows it.
    #[track_caller]
    pub fn time_to_serve(&mut self, step: u64) -> u64 {
        let is_known =
            |world: &Self, address| world.holders(address).all(|at| world.cached_host(0, address) == Some(at));
        let serves = |world: &Self| {
            world.misplaced().is_none() && world.services.keys().all(|address| is_known(world, *address))
        };
        let time = self.run_until(step, 120 * SECOND, serves);
        time.unwrap_or_else(|| panic!("{:?}, {:?}", self.checker.broken, self.misplaced()))
    }

    pub fn counts(&self) -> Vec<usize> {
        self.hosts.iter().map(|host| host.addresses.len()).collect()
    }

    pub fn all_holders(&self) -> BTreeMap<IpAddr, Vec<usize>> {
        self.services.keys().map(|address| (*address, self.holders(*address).collect())).collect()
    }

    pub fn leader(&self) -> usize {
        self.hosts.iter().position(|host| host.daemon.as_ref().is_some_and(|it| it.election.view().leading)).unwrap()
    }

    pub fn traffic_in(&mut self, span: u64) -> Traffic {
        self.traffic = Traffic::default();
        self.run_for(span);
        self.traffic
    }

    /// The longest that any address goes unanswered within `span`.
    pub fn longest_gap(&mut self, span: u64) -> u64 {
        let longest = self.outages(&[0], MS, span).into_values().max().unwrap_or(0);
        assert_eq!(self.checker.broken, None);
        longest
    }
}

pub fn cluster(hosts: usize, services: usize) -> World {
    World::new(hosts, services, 1).start_all()
}

pub fn only(names: &[&str]) -> Option<Eligible> {
    Some(Eligible::Only(names.iter().map(|name| (*name).into()).collect()))
}

#[test]
fn a_lost_leader_is_said_to_have_fallen_silent_however_late_its_successor_is() {
    for stall in [0, 500 * MS, 2 * SECOND] {
        let mut world = cluster(3, 6);
        let leader = world.leader();
        let why = Departure { from: world.hosts[leader].name.clone(), cause: Cause::Silent };
        let expected = BTreeMap::from_iter(world.hosts[leader].addresses.keys().map(|address| (*address, why.clone())));
        assert_eq!(expected.len(), 2);
        world.inject(Fault::PowerOff(leader));
        (0..3).filter(|host| *host != leader).for_each(|host| world.inject(Fault::Stall(host, stall)));
        world.time_to_serve(10 * MS);
        assert_eq!(world.checker.departures, expected, "after a stall of {stall} µs");
    }
}

#[test]
fn nodes_that_start_together_share_evenly() {
    assert_eq!(cluster(3, 999).counts(), [333; 3]);
    assert_eq!(cluster(7, 70).counts(), [10; 7]);
}

#[test]
fn an_address_goes_to_a_preferred_node_only_when_it_has_to_move() {
    for preferred in [1, 2] {
        let mut world = cluster(3, 3);
        let before = world.all_holders();
        let address = *before.keys().find(|address| before[address] == [0]).unwrap();
        (0..3).for_each(|host| world.deliver(host, Event::Preferred(address, vec![format!("n{preferred}").into()])));
        world.run_for(5 * SECOND);
        assert_eq!(world.all_holders(), before);

        world.inject(Fault::PowerOff(0));
        world.time_to_serve(MS);
        assert_eq!(world.all_holders()[&address], [preferred]);
    }
}

#[test]
fn a_new_mac_moves_neither_addresses_nor_the_leader() {
    let mut world = cluster(3, 30);
    let before = (world.leader(), world.all_holders());
    for host in 0..3 {
        let me = Node { mac: Mac([2, 0, 0, 0, 7, 7]), ..node(host) };
        world.deliver(host, Event::Link(LinkState::Up { me, gateway: world.has_gateway }));
        assert_eq!(world.longest_gap(200 * MS), 0);
        world.deliver_link(host);
        assert_eq!(world.longest_gap(2 * SECOND), 0);
    }
    assert_eq!((world.leader(), world.all_holders()), before);
}

#[test]
fn a_new_service_is_served_within_100_ms() {
    let mut world = cluster(3, 30);
    for number in 30..60 {
        world.inject(Fault::Service(number, Some(Eligible::AnyNode)));
        assert!(world.time_to_serve(MS) < 100 * MS);
    }
    assert_eq!(world.counts(), [20; 3]);
}

#[test]
fn power_loss_costs_six_probes_and_moves_only_that_nodes_addresses() {
    for (lost_after_leader, bound) in [(0, 450 * MS), (1, 250 * MS), (2, 250 * MS)] {
        let mut world = cluster(3, 999);
        let (lost, before) = ((world.leader() + lost_after_leader) % 3, world.all_holders());
        (0..3).for_each(|host| world.inject(Fault::Api(host, false)));
        world.traffic = Traffic::default();
        world.inject(Fault::PowerOff(lost));
        assert!(world.time_to_serve(10 * MS) <= bound);
        // The leader and the successor may each have checked one address meanwhile.
        assert!((6..=8).contains(&world.traffic.probes), "{:?}", world.traffic);

        world.inject(Fault::Start(lost));
        (0..3).for_each(|host| world.inject(Fault::Api(host, true)));
        world.settle();
        assert!(
            world.all_holders().iter().all(|(address, at)| (before[address] == [lost]) != (before[address] == *at))
        );
        assert_eq!(world.counts()[lost], 0, "a returning node takes nothing back");
    }
}

/// How long the addresses of the leader, or of the node after it, go unserved. `fault` returns when it began.
fn time_to_move(hosts: usize, seed: u64, of_leader: bool, fault: impl Fn(&mut World, usize) -> u64) -> u64 {
    let mut world = World::new(hosts, 40 * hosts, seed).start_all();
    world.run_for(seed * 130 * MS);
    let host = (world.leader() + usize::from(!of_leader)) % hosts;
    let own = Vec::from_iter(world.hosts[host].addresses.keys().copied());
    let began = fault(&mut world, host);
    let is_served = |world: &World, address| world.holders(address).any(|at| world.cached_host(0, address) == Some(at));
    let served = world.run_until(5 * MS, 5 * SECOND, |world| own.iter().all(|address| is_served(world, *address)));
    assert!(served.is_some() && world.checker.broken.is_none(), "seed {seed}: {:?}", world.checker.broken);
    world.now - began
}

#[test]
fn a_stalled_member_adds_at_most_one_lookup_to_another_nodes_power_loss() {
    for (of_leader, bound) in [(true, 620 * MS), (false, 320 * MS)] {
        for stalled_for in [0, 100 * MS, SECOND] {
            for seed in 0..4 {
                let time = time_to_move(4, seed, of_leader, |world, lost| {
                    // The successor is the first in order.
                    let other = (0..4).rfind(|host| ![lost, world.leader()].contains(host)).unwrap();
                    world.inject(Fault::Stall(other, 3 * SECOND));
                    world.run_for(stalled_for);
                    world.inject(Fault::PowerOff(lost));
                    world.now
                });
                assert!(time <= bound, "seed {seed}, stalled for {stalled_for} µs: {time} µs");
            }
        }
    }
}

#[test]
fn a_short_loss_of_carrier_costs_about_as_much_as_a_power_loss() {
    for (of_leader, bound) in [(true, 550 * MS), (false, 300 * MS)] {
        for span in [5 * MS, 100 * MS, 190 * MS] {
            for seed in 0..4 {
                let time = time_to_move(3, seed, of_leader, |world, host| {
                    world.inject(Fault::Carrier(host, false));
                    world.run_for(span);
                    world.inject(Fault::Carrier(host, true));
                    world.now - span
                });
                assert!(time <= bound, "seed {seed}, down for {span} µs: {time} µs");
            }
        }
    }
}

#[test]
fn a_daemon_that_restarts_at_once_keeps_its_addresses_even_without_the_api() {
    for (hosts, host, api) in [(3, 0, false), (3, 1, false), (3, 2, true), (1, 0, true)] {
        let mut world = cluster(hosts, 30);
        world.checker.steady = true;
        (0..hosts).for_each(|host| world.inject(Fault::Api(host, api)));
        world.inject(Fault::Kill(host));
        world.run_for(SECOND);
        world.inject(Fault::Start(host));
        assert_eq!(world.longest_gap(10 * SECOND), 0);
    }
}

#[test]
fn a_stop_and_a_drain_are_planned_moves() {
    for host in 0..3 {
        for fault in [Fault::Stop(host), Fault::Drain(host, true)] {
            let mut world = cluster(3, 300);
            world.inject(fault);
            assert!(world.longest_gap(300 * MS) <= 10 * MS);
            assert_eq!(world.counts().iter().filter(|count| **count == 150).count(), 2);
        }
    }
}

#[test]
fn a_drained_node_keeps_what_no_other_can_have() {
    let mut world = cluster(2, 4);
    world.inject(Fault::Service(0, only(&["n1"])));
    world.inject(Fault::Drain(1, true));
    world.settle();
    assert_eq!((world.counts(), world.checker.broken), (vec![3, 1], None));
}

#[test]
fn an_address_follows_its_endpoints() {
    let mut world = cluster(3, 1);
    for name in ["n2", "n0", "n1"] {
        world.inject(Fault::Service(0, only(&[name])));
        assert!(world.longest_gap(SECOND) <= 10 * MS);
        assert_eq!(world.misplaced(), None);
    }
    world.inject(Fault::Service(0, only(&[])));
    world.settle();
    assert_eq!((world.counts(), world.checker.broken), (vec![0; 3], None));
}

#[test]
fn an_address_that_one_kernel_refuses_goes_to_another() {
    let mut world = cluster(2, 2);
    let address = *world.hosts[1].addresses.keys().next().unwrap();
    world.deliver(1, Event::Refused(address));
    world.settle();
    assert_eq!((world.counts(), world.checker.broken), (vec![2, 0], None));
}

/// Random faults seldom put both actions in one turn.
#[test]
fn a_refresh_does_not_add_an_address_whose_take_was_late() {
    let (mut guard, at) = (ServicesGuard::default(), BootTime::from_nanos);
    let mut refresh = Action::Refresh { addresses: vec![service(0), service(1)], by: at(3) };
    assert!(!guard.allows(&mut Action::Take { addresses: vec![service(1)], by: at(1) }, at(2)));
    assert!(guard.allows(&mut refresh, at(2)));
    assert_eq!(refresh, Action::Refresh { addresses: vec![service(0)], by: at(3) });
    assert_eq!(guard.take_failures(), [Event::NotTaken(service(1))]);
}

#[test]
fn addresses_that_somebody_removes_are_put_back() {
    let mut world = cluster(3, 30);
    world.inject(Fault::Flush(1));
    assert!(world.longest_gap(SECOND) <= 110 * MS);
    assert_eq!(world.counts(), [10; 3]);
}

#[test]
fn a_foreign_hosts_addresses_are_left_alone_until_it_releases_them() {
    let (mut world, foreign_host) = (World::new(3, 50, 1), 2);
    for number in 0..50 {
        world.hosts[foreign_host].addresses.insert(service(number), u64::MAX);
        world.given.entry(service(number)).or_default().insert(foreign_host);
    }
    (0..foreign_host).for_each(|host| world.inject(Fault::Start(host)));
    world.run_for(60 * SECOND);
    assert_eq!(world.counts(), [0, 0, 50]);
    assert_eq!(
        world.hosts[1].daemon.as_ref().unwrap().election.location(service(7)),
        Location::ForeignHost(node(foreign_host).mac)
    );
    assert_eq!(world.checker.changes.iter().filter(|change| matches!(change, Change::ForeignHost(..))).count(), 1);
    assert!(world.traffic_in(3 * SECOND).probes <= 22);

    world.inject(Fault::PowerOff(foreign_host));
    assert!(world.time_to_serve(10 * MS) < SECOND);
}

#[test]
fn nodes_that_answer_for_everything_are_reported_and_not_waited_for() {
    let mut world = World::new(3, 30, 1);
    world.all_answer = true;
    let world = world.start_all();
    assert_eq!(world.counts(), [10; 3]);
    assert_eq!(world.checker.changes.iter().filter(|change| matches!(change, Change::AllAnswer(_))).count(), 1);
}

#[test]
fn a_member_that_gets_no_updates_keeps_its_addresses_and_is_assigned_no_more() {
    let mut world = cluster(3, 30);
    let deaf = (world.leader() + 1) % 3;
    world.inject(Fault::BlockInboundUdp(deaf, true));
    world.run_for(SECOND);
    (30..40).for_each(|number| world.inject(Fault::Service(number, Some(Eligible::AnyNode))));
    assert!(world.time_to_serve(MS) < 100 * MS);
    assert_eq!((world.longest_gap(12 * SECOND), world.counts()[deaf]), (0, 10));

    world.inject(Fault::PowerOff(deaf));
    world.inject(Fault::Start(deaf));
    world.time_to_serve(10 * MS);
    world.run_for(SECOND);
    world.checker.changes.clear();
    world.run_for(20 * SECOND);
    assert_eq!(world.checker.changes, [Change::NoUdp(node(world.leader()).address)]);
}

#[test]
fn a_blip_of_the_leaders_own_link_moves_nothing() {
    for phase in 0..10 {
        let mut world = cluster(4, 8);
        world.run_for(phase * 10 * MS);
        world.checker.steady = true;
        let leader = world.leader();
        world.inject(Fault::Side(leader, 1));
        world.run_for(150 * MS);
        world.inject(Fault::Side(leader, 0));
        assert_eq!(world.longest_gap(SECOND), 0);
    }
}

#[test]
fn the_rate_setting_bounds_announcements_and_probes() {
    let mut world = World::new(1, 40, 1);
    world.rate = NonZeroU32::new(10);
    world.inject(Fault::Start(0));
    for _ in 0..60 {
        let traffic = world.traffic_in(SECOND);
        assert!(traffic.announcements + traffic.probes <= 12, "{traffic:?}");
    }
    assert_eq!(world.misplaced(), None);
}
