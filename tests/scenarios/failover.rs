//! Each way for a holder to fail, on each kind of network. The client learns MACs only from announcements.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

struct Network {
    vips: &'static [IpAddr],
    passes_udp: bool,
}

impl Network {
    fn build(&self, flags: &[&str]) -> Lab {
        let lab = Lab::with_nodes(["a", "b", "c"]).vips(self.vips.iter().copied()).flags(flags.to_vec()).build();
        if !self.passes_udp {
            lab.drop_udp_for_good();
        }
        lab
    }

    /// Starts all the daemons at once, and returns when clients use the holder.
    fn start(&self) -> (Lab, Host) {
        let lab = self.build(&[]);
        lab.start_all();
        let holder = lab.settle();
        lab.assert_clients_reach(&holder);
        (lab, holder)
    }
}

fn a_stopped_holder_hands_over_and_does_not_take_it_back(network: Network) {
    let (lab, old) = network.start();
    assert!(old.terminate().success());
    let successor = lab.wait_for_holder_other_than(&old);
    successor.daemon().wait_for_log("handed it over");
    lab.assert_clients_reach(&successor);
    lab.let_frame_budgets_refill();

    old.start();
    lab.assert_holder_stays(&successor); // P5
    lab.assert_promises_kept();
}

fn a_killed_holder_is_replaced_once_its_address_has_expired(network: Network) {
    let (lab, old) = network.start();
    old.kill();
    let successor = lab.wait_for_holder_other_than(&old);
    lab.assert_clients_reach(&successor);
    assert!(!lab.vips().iter().any(|vip| old.has_address(*vip))); // P8
    lab.assert_promises_kept();
}

fn a_frozen_holder_is_replaced_and_wakes_as_a_standby(network: Network) {
    let (lab, old) = network.start();
    old.freeze();
    let successor = lab.wait_for_holder_other_than(&old);
    old.thaw();
    lab.assert_holder_stays(&successor);
    lab.assert_clients_reach(&successor);
    lab.assert_promises_kept();
}

fn a_stall_of_three_seconds_moves_nothing(network: Network) {
    let (lab, holder) = network.start();
    let (start, client) = (Instant::now(), lab.client().watching(network.vips[0]));
    holder.freeze();
    lab.assert_holder_stays_for(&holder, secs(3));
    holder.thaw();
    lab.assert_holder_stays_for(&holder, secs(4));
    lab.assert_held_since(&holder, start); // P4
    client.assert_lost_nothing_since(start);
    lab.assert_promises_kept();
}

fn a_holder_that_loses_power_is_replaced(network: Network) {
    let (lab, old) = network.start();
    old.power_off();
    let successor = lab.wait_for_holder_other_than(&old);
    lab.assert_clients_reach(&successor);

    lab.let_frame_budgets_refill();
    old.power_on();
    old.start();
    lab.assert_holder_stays(&successor);
    lab.assert_promises_kept();
}

fn a_holder_that_loses_carrier_lets_go(network: Network) {
    let (lab, old) = network.start();
    old.lose_carrier();
    let successor = lab.wait_for_holder_other_than(&old);
    lab.assert_clients_reach(&successor);

    old.regain_carrier();
    lab.assert_holder_stays(&successor);
    lab.assert_promises_kept();
}

fn the_vip_leaves_a_node_whose_service_is_dead(network: Network) {
    let lab = network.build(&CHECK_SERVICE);
    let [a, _, c] = lab.each_node();
    let (service, _only_other_service) = (a.serve(), c.serve());
    lab.start_with_holder(&a);
    lab.assert_clients_reach(&a);

    drop(service);
    assert_eq!(lab.wait_for_holder_other_than(&a), c);
    lab.assert_clients_reach(&c);
    lab.assert_promises_kept();
}

fn a_healed_partition_leaves_one_holder_whose_mac_clients_have(network: Network) {
    let (lab, old) = network.start();
    // Rivals compare their time as holder in whole seconds.
    lab.assert_holder_stays_for(&old, secs(1));
    lab.partition([&old], &lab.nodes_other_than(&old));
    for &vip in lab.vips() {
        wait_until("each side has a holder", || lab.answerers(vip).len() == 2);
    }

    lab.heal();
    lab.wait_until_held_by(&old);
    lab.assert_clients_reach(&old);
    lab.assert_holder_stays(&old);
    lab.assert_frame_budget_kept();
}

/// Makes a test of each scenario, in a module for each network.
macro_rules! on_each_network {
    ($($module:ident: $network:expr,)*; $scenarios:tt) => {
        $(on_each_network!(@one $module, $network, $scenarios);)*
    };
    (@one $module:ident, $network:expr, [$($scenario:ident,)*]) => {
        mod $module {
            use super::*;
            $(#[test] fn $scenario() { super::$scenario($network) })*
        }
    };
}

on_each_network! {
    over_ipv4: Network { vips: &[VIP], passes_udp: true },
    over_ipv6: Network { vips: &[VIP6], passes_udp: true },
    over_both: Network { vips: &[VIP, VIP6], passes_udp: true },
    over_arp_alone: Network { vips: &[VIP], passes_udp: false },
    over_ndp_alone: Network { vips: &[VIP6], passes_udp: false },
    ;
    [
        a_stopped_holder_hands_over_and_does_not_take_it_back,
        a_killed_holder_is_replaced_once_its_address_has_expired,
        a_frozen_holder_is_replaced_and_wakes_as_a_standby,
        a_stall_of_three_seconds_moves_nothing,
        a_holder_that_loses_power_is_replaced,
        a_holder_that_loses_carrier_lets_go,
        the_vip_leaves_a_node_whose_service_is_dead,
        a_healed_partition_leaves_one_holder_whose_mac_clients_have,
    ]
}
