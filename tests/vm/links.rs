//! Bonds and a VLAN.

use std::time::Instant;

use crate::lab::*;
use crate::machine::Machine;
use crate::pair::{Pair, group_settings, plan};

/// The daemon is started once, and follows the machine's addresses from link to link.
#[test]
#[ignore = "`tests/run vm` runs it"]
fn vips_fail_over_on_bonds_and_on_a_vlan() {
    let lab = plan().build();
    let mut pair = Pair::boot(&lab, Host::start);
    pair.vm.configure("eth0");
    pair.start_service(&group_settings());
    pair.wait_until_ready_to_move();
    pair.vm.sh("ip address flush dev eth0; ip link set eth0 down");

    for mode in ["active-backup", "active-backup fail_over_mac active", "balance-alb"] {
        pair.step(mode);
        add_bond(&pair.vm, mode);
        pair.take_over();
        change_active_port(&pair);
        pair.assert_doctor_finds_nothing();
        pair.move_by("vipd move");
        // A balancing bond remembers its clients, and tells them when a port fails.
        change_active_port(&pair);
        pair.take_over();
        pair.unplug_holder();
        pair.vm.sh("ip link delete bond0");
    }

    pair.step("VLAN");
    add_vlan(&pair.vm);
    pair.take_over();
    pair.assert_doctor_finds_nothing();
    pair.move_by("vipd move");
    pair.take_over();
    pair.move_by("ip -netns switch link set port down");
}

pub fn add_bond(vm: &Machine, mode: &str) {
    vm.sh(&format!(
        "ip link add bond0 type bond miimon 100 mode {mode}
         ip link set eth0 master bond0
         ip link set eth1 master bond0"
    ));
    vm.configure("bond0");
}

/// The bond's active port fails and returns, and the VIPs stay where they are.
pub fn change_active_port(pair: &Pair) {
    pair.step("the bond's active port fails");
    let active = || pair.vm.try_sh("cat /sys/class/net/bond0/bonding/active_slave").expect_success();
    let (failing, since) = (active(), Instant::now());
    let port = pair.vm.ports.into_iter().find(|port| port.link == failing.trim()).unwrap();
    pair.vm.unplug(port);
    wait_until("the bond uses its other port", || active() != failing);
    pair.assert_undisturbed();
    pair.vm.plug(port);
    pair.assert_stayed_since(since);
}

fn add_vlan(vm: &Machine) {
    add_trunk(vm);
    vm.sh(&format!("ip link add link trunk name trunk.10 address {} type vlan id 10", vm.host.mac()));
    vm.configure("trunk.10");
}

/// Gives the machine the link `trunk`, whose VLAN 10 is the network of its second card. The lab's own kernel may lack
/// VLANs, so the switch that tags the frames is a namespace in the machine.
pub fn add_trunk(vm: &Machine) {
    vm.sh("ip netns add switch
         ip link set eth1 netns switch
         ip link add trunk up type veth peer name port netns switch
         ip -netns switch link add br0 up type bridge vlan_filtering 1 mcast_snooping 0
         ip -netns switch link set eth1 master br0 up
         ip -netns switch link set port master br0 up
         bridge -netns switch vlan add dev eth1 vid 10 pvid untagged
         bridge -netns switch vlan add dev port vid 10");
}
