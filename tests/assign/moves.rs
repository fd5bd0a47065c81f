//! The moves that an operator asks for or allows: of one address, and of as many as make the spread even.

use std::net::IpAddr;
use std::time::Duration;

use crate::election::assign::MoveRefusal;
use crate::fault::Fault;
use crate::scenarios::{cluster, only};
use crate::world::{MS, SECOND, World, node, service};

impl World {
    fn an_address_of(&self, host: usize) -> IpAddr {
        *self.hosts[host].addresses.keys().next().unwrap()
    }

    fn restart_in_turn(&mut self) {
        for host in 0..self.hosts.len() {
            self.inject(Fault::Stop(host));
            self.run_for(SECOND);
            self.inject(Fault::Start(host));
            self.run_for(3 * SECOND);
        }
    }
}

#[test]
fn one_address_moves_between_any_two_nodes_and_stays() {
    let mut world = cluster(3, 9);
    for on in 0..3 {
        for (from, to) in [(0, 1), (1, 2), (2, 0), (0, 2), (2, 1), (1, 0)] {
            let (address, mut expected) = (world.an_address_of(from), world.all_holders());
            expected.insert(address, vec![to]);
            world.inject(Fault::Move { on, address, to: Some(to) });
            assert!(world.longest_gap(2 * SECOND) <= 10 * MS);
            assert_eq!(world.all_holders(), expected);
        }
    }
}

#[test]
fn a_move_to_any_node_is_made_once_even_if_datagrams_are_lost_and_repeated() {
    for seed in 0..10 {
        let mut world = World::new(4, 8, seed).start_all();
        let address = world.an_address_of(2);
        world.inject(Fault::Datagrams(15, 20 * MS));
        world.checker.additions = 0;
        world.inject(Fault::Move { on: 3, address, to: None });
        world.run_for(5 * SECOND);
        assert_eq!((world.checker.additions, world.counts()[2]), (1, 1), "seed {seed}");
    }
}

#[test]
fn moves_that_are_asked_for_together_are_all_made() {
    let mut world = cluster(3, 9);
    for address in Vec::from_iter(world.hosts[1].addresses.keys().copied()) {
        world.inject(Fault::Move { on: 1, address, to: Some(2) });
    }
    world.run_for(SECOND);
    assert_eq!(world.counts(), [3, 0, 6]);
}

#[test]
fn a_move_to_a_drained_or_silent_node_leaves_the_address_alone() {
    for fault in [Fault::Drain(2, true), Fault::Stall(2, 2 * SECOND)] {
        let mut world = cluster(3, 9);
        world.inject(fault);
        world.run_for(300 * MS);
        world.checker.steady = true;
        world.inject(Fault::Move { on: 1, address: world.an_address_of(1), to: Some(2) });
        assert_eq!(world.longest_gap(4 * SECOND), 0);
    }
}

#[test]
fn a_move_that_cannot_work_is_refused_with_the_reason() {
    let mut world = cluster(3, 0);
    world.inject(Fault::Service(0, only(&["n1"])));
    world.inject(Fault::Service(1, only(&[])));
    world.settle();
    let check = |world: &World, number, to: Option<&str>| {
        world.hosts[2].daemon.as_ref().unwrap().election.check_move(service(number), to).unwrap_err()
    };
    assert_eq!(check(&world, 0, None), MoveRefusal::NoOtherNode);
    assert_eq!(check(&world, 0, Some("n0")), MoveRefusal::NotEligible("n0".into()));
    assert_eq!(check(&world, 0, Some(&node(1).address.to_string())), MoveRefusal::AlreadyThere("n1".into()));
    assert_eq!(check(&world, 0, Some("n9")), MoveRefusal::UnknownNode("n9".into()));
    assert_eq!(check(&world, 1, Some("n0")), MoveRefusal::NotOnAMember);
    world.inject(Fault::BlockUdp(2, true));
    world.run_for(SECOND);
    assert_eq!(check(&world, 0, Some("n0")), MoveRefusal::NoLeader);
}

#[test]
fn a_rebalance_makes_the_fewest_moves() {
    let mut world = cluster(4, 400);
    world.inject(Fault::PowerOff(3));
    world.time_to_serve(10 * MS);
    world.inject(Fault::Start(3));
    world.settle();
    world.checker.additions = 0;
    world.inject(Fault::Rebalance(2));
    assert!(world.longest_gap(300 * MS) <= 10 * MS);
    assert_eq!((world.counts(), world.checker.additions), (vec![100; 4], 100));
}

#[test]
fn a_rolling_restart_ends_even_only_where_moves_are_allowed() {
    let mut world = cluster(5, 20);
    world.restart_in_turn();
    world.checker.steady = true;
    assert_eq!((world.longest_gap(20 * SECOND), world.counts()[4]), (0, 0));

    for wait in [Duration::ZERO, Duration::from_secs(10)] {
        let mut world = World::new(5, 20, 1);
        world.rebalance_after = Some(wait);
        let mut world = world.start_all();
        world.restart_in_turn();
        assert_eq!(
            world.counts()[4] == 0,
            !wait.is_zero(),
            "it waits until the last node has been back for long enough"
        );
        assert!(world.longest_gap(12 * SECOND) <= 150 * MS);
        assert_eq!(world.counts(), [4; 5]);

        // Nothing undoes an operator's move while the nodes stay.
        world.inject(Fault::Move { on: 0, address: world.an_address_of(1), to: Some(2) });
        world.run_for(30 * SECOND);
        assert_eq!(world.counts(), [4, 3, 5, 4, 4]);
    }
}
