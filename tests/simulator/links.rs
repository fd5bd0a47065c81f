//! Rule 14, and peers that are not on the VIP's link.

use crate::election::{LinkFault, LinkFaultKind, LinkIndex, Outcome, Require};
use crate::fault::{EVERYONE, Fault};
use crate::scenario::{NO_UDP, Scenario};
use crate::wire::{Block, Noise, Port};
use crate::world::{MS, Nanos, Network, SECOND, Setup};

const SEEDS: u64 = 16;
const SILENT_FAULTS: [Port; 3] = [Port::Dead, Port::OnlySends, Port::OnlyReceives];
const HEAL: Fault = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Nothing };

/// Two and three nodes, with and without a gateway and a store.
fn setup(network: Network, seed: u64) -> Setup {
    let vips = if matches!(network, Network::TwoLinks | Network::Trunk) { 2 } else { 1 };
    Setup { network, vips, gateway: seed & 2 != 0, store: seed & 4 != 0, ..Setup::of(2 + seed as usize % 2) }
}

fn scenarios(network: Network, before: &[Fault]) -> impl Iterator<Item = Scenario> {
    (0..SEEDS).map(move |seed| Scenario::settled(setup(network, seed), seed, before))
}

/// Each link that can fail while the nodes still hear each other, with settled nodes.
fn each_link() -> impl Iterator<Item = (LinkIndex, Scenario)> {
    let cases = [(Network::TwoLinks, 0), (Network::TwoLinks, 1), (Network::HeartbeatLink, 0)];
    cases.into_iter().flat_map(|(network, link)| scenarios(network, &[]).map(move |it| (LinkIndex(link), it)))
}

impl Scenario {
    /// The VIP neither comes to a node nor leaves one.
    fn assert_steady(&mut self, faults: &[Fault], time: Nanos) {
        self.0.checker.steady = true;
        self.inject(faults);
        self.holders_after(time);
        self.0.checker.steady = false;
    }

    /// How long it takes until another node than n0 has the VIP. Two never have it.
    fn time_until_moved(&mut self) -> Nanos {
        let began = self.0.now;
        loop {
            match self.holders_after(MS / 4)[..] {
                [] | [0] => assert!(self.0.now < began + 30 * SECOND, "nobody took over"),
                [_] => return self.0.now - began,
                _ => panic!("two nodes have the VIP"),
            }
        }
    }
}

#[test]
fn a_fault_on_a_standbys_port_never_disturbs_the_holder() {
    for port in SILENT_FAULTS.into_iter().chain([Port::NoCarrier]) {
        for has_witness in [true, false] {
            let can_happen = |(_, it): &(_, Scenario)| port != Port::NoCarrier || it.0.setup.vips == 2;
            for (link, mut scenario) in each_link().filter(can_happen) {
                scenario.0.wire.gateway_is_silent = !has_witness;
                scenario.assert_steady(&[Fault::Port(1, link, port)], 20 * SECOND);
                scenario.assert_steady(&[Fault::Port(1, link, Port::Works)], 5 * SECOND);
                assert_eq!(scenario.0.hosts[0].view(scenario.0.now).unwrap().link_faults, []);
            }
        }
    }
}

#[test]
fn a_holder_whose_port_stops_forwarding_hands_over_within_a_second_and_for_good() {
    for port in SILENT_FAULTS {
        for (link, mut scenario) in each_link() {
            scenario.inject(&[Fault::Port(0, link, port)]);
            let carries_heartbeats = link == LinkIndex::LEAD && scenario.0.setup.network == Network::TwoLinks;
            let bound = if carries_heartbeats && port == Port::Dead { 350 * MS } else { SECOND };
            let time = scenario.time_until_moved();
            assert!(time <= bound, "{port:?} on {link:?} took {} ms on {:?}", time / MS, scenario.0.setup);
            scenario.assert_steady(&[], 10 * SECOND);
            scenario.assert_steady(&[Fault::Port(0, link, Port::Works)], 5 * SECOND);
        }
    }
}

#[test]
fn a_dead_vlan_of_a_trunk_moves_the_group_only_if_it_is_the_holders() {
    for link in [0, 1].map(LinkIndex) {
        for mut scenario in scenarios(Network::Trunk, &[]) {
            scenario.assert_steady(&[Fault::Port(1, link, Port::Dead)], 20 * SECOND);
            scenario.assert_steady(&[Fault::Port(1, link, Port::Works)], 10 * SECOND);
            scenario.inject(&[Fault::Port(0, link, Port::Dead)]);
            let time = scenario.time_until_moved();
            assert!(time <= 2 * SECOND, "{link:?} took {} ms on {:?}", time / MS, scenario.0.setup);
            scenario.assert_steady(&[], 10 * SECOND);
        }
    }
}

#[test]
fn the_holder_stays_when_no_witness_shows_whose_port_is_dead() {
    for (link, mut scenario) in each_link() {
        scenario.0.wire.gateway_is_silent = true;
        scenario.assert_steady(&[Fault::Port(0, link, Port::Dead)], 10 * SECOND);
        scenario.0.wire.gateway_is_silent = false;
        scenario.time_until_moved();
    }
}

#[test]
fn a_holder_that_loses_a_link_keeps_the_rest_until_a_node_is_better_off() {
    for link in [0, 1].map(LinkIndex) {
        for mut scenario in scenarios(Network::TwoLinks, &[]).chain(scenarios(Network::TwoLinks, &[NO_UDP])) {
            let everywhere = (0..scenario.0.hosts.len()).map(|host| Fault::Port(host, link, Port::NoCarrier));
            scenario.assert_steady(&Vec::from_iter(everywhere), 10 * SECOND);
            scenario.inject(&[Fault::Port(1, link, Port::Works)]);
            assert!(scenario.time_until_moved() <= SECOND);
            assert_eq!(scenario.holders_after(5 * SECOND), [1]);
        }
    }
}

#[test]
fn a_holder_hands_over_for_a_lost_carrier_unless_it_is_back_in_a_moment() {
    for link in [0, 1].map(LinkIndex) {
        for mut scenario in scenarios(Network::TwoLinks, &[]) {
            scenario.assert_steady(&[Fault::Port(0, link, Port::NoCarrier)], 100 * MS);
            scenario.assert_steady(&[Fault::Port(0, link, Port::Works)], 5 * SECOND);
            scenario.inject(&[Fault::Port(0, link, Port::NoCarrier)]);
            assert!(scenario.time_until_moved() <= 350 * MS);
        }
    }
}

#[test]
fn a_successor_that_stalls_between_two_copies_of_an_offer_does_not_obey_a_late_go() {
    for mut scenario in scenarios(Network::TwoLinks, &[NO_UDP]) {
        scenario.inject(&[Fault::StallMidMove(1, 900 * MS), Fault::Move { asked_on: 0, to: Some(1) }]);
        assert_eq!(scenario.holders_after(5 * SECOND).len(), 1);
    }
}

#[test]
fn random_loss_is_not_taken_for_a_dead_port() {
    for network in [Network::TwoLinks, Network::Trunk, Network::HeartbeatLink] {
        for mut scenario in scenarios(network, &[]) {
            scenario.assert_steady(&[Fault::Noise(Noise { loss_percent: 2, ..Noise::default() })], 120 * SECOND);
        }
    }
}

#[test]
fn power_loss_and_a_failed_check_move_the_vip_on_every_kind_of_network() {
    for network in [Network::TwoLinks, Network::Trunk, Network::HeartbeatLink, Network::Routed] {
        for mut scenario in scenarios(network, &[]) {
            scenario.inject(&[Fault::PowerOff(0)]);
            let outage = scenario.outage();
            assert!(outage <= 350 * MS, "{} ms on {:?}", outage / MS, scenario.0.setup);
        }
        for mut scenario in scenarios(network, &[]) {
            scenario.inject(&[Fault::Service(0, Outcome::Down)]);
            assert!(scenario.time_until_moved() <= 4 * SECOND);
        }
    }
}

#[test]
fn two_nodes_never_have_the_vip_after_a_kill_and_a_short_stall_moves_nothing() {
    for network in [Network::TwoLinks, Network::Trunk, Network::HeartbeatLink, Network::Routed] {
        for mut scenario in scenarios(network, &[]) {
            scenario.assert_steady(&[Fault::Stall(0)], 3 * SECOND);
            scenario.assert_steady(&[Fault::Unstall(0)], 5 * SECOND);
            scenario.inject(&[Fault::Kill(0)]);
            assert!(scenario.time_until_moved() <= 7 * SECOND);
        }
    }
}

fn routed_quorums() -> impl Iterator<Item = Scenario> {
    let setup = || Setup { network: Network::Routed, require: Some(Require::Quorum), ..Setup::of(3) };
    (0..SEEDS).map(move |seed| Scenario::settled(setup(), seed, &[]))
}

#[test]
fn a_quorum_on_several_subnets_never_has_two_holders() {
    let mute = Fault::Block { from: 1, to: EVERYONE, block: Block::Udp };
    for (fault, bound) in [(Fault::PowerOff(0), 500 * MS), (Fault::Kill(0), 7 * SECOND), (mute, 6500 * MS)] {
        for mut scenario in routed_quorums() {
            scenario.inject(&[fault]);
            let time = scenario.time_until_moved();
            assert!(time <= bound, "{fault:?} took {} ms", time / MS);
        }
    }
}

#[test]
fn a_holder_on_another_subnet_that_echoes_do_not_reach_is_named_and_replaced_once_its_address_has_expired() {
    for mut scenario in scenarios(Network::Routed, &[]).chain(routed_quorums()) {
        scenario.0.wire.blocks_echoes = true;
        scenario.assert_steady(&[], 5 * SECOND);
        let fault = LinkFault { node: Setup::address(0), kind: LinkFaultKind::EchoesBlocked };
        assert_eq!(scenario.0.hosts[1].view(scenario.0.now).unwrap().link_faults, [fault]);
        scenario.inject(&[Fault::Kill(0)]);
        assert!(scenario.time_until_moved() <= 7 * SECOND);
    }
}

#[test]
fn losing_only_the_heartbeat_link_moves_nothing_and_a_failed_check_still_does() {
    for mut scenario in scenarios(Network::HeartbeatLink, &[]) {
        scenario.assert_steady(&[NO_UDP], 10 * SECOND);
        scenario.inject(&[Fault::Service(0, Outcome::Down)]);
        assert!(scenario.time_until_moved() <= 5 * SECOND);
        scenario.assert_steady(&[HEAL], 5 * SECOND);
    }
}

#[test]
fn a_node_that_starts_on_another_subnet_asks_its_peers_first() {
    for mut scenario in scenarios(Network::Routed, &[]) {
        scenario.assert_steady(&[Fault::Kill(1)], 10 * SECOND);
        scenario.start(1);
        scenario.assert_steady(&[], 10 * SECOND);
    }
}

#[test]
fn an_earlier_release_elects_beside_nodes_that_watch_their_links() {
    for seed in 0..SEEDS {
        let setup = Setup { earlier_release: Some(seed as usize / 8), ..setup(Network::TwoLinks, seed) };
        let mut scenario = Scenario::settled(setup, seed, &[]);
        scenario.assert_steady(&[], 10 * SECOND);
        scenario.inject(&[Fault::Move { asked_on: 0, to: Some(1) }]);
        assert!(scenario.time_until_moved() <= SECOND);
        scenario.assert_steady(&[], 5 * SECOND);
        scenario.inject(&[Fault::PowerOff(1)]);
        assert!(scenario.time_until_held() <= 350 * MS);
    }
}
