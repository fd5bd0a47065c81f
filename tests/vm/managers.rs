//! systemd-networkd and NetworkManager, with their default settings, reconfigure the link under a holder.

use std::thread;
use std::time::Instant;

use crate::lab::*;
use crate::machine::Machine;
use crate::pair::{Pair, group_settings, plan};

#[test]
#[ignore = "`tests/run vm` runs it"]
fn clients_stay_served_under_systemd_networkd() {
    let lab = plan().build();
    let mut pair = Pair::boot(&lab, Host::start);
    start_networkd(&pair.vm);
    let changes = [
        "systemctl restart systemd-networkd",
        "networkctl reconfigure eth0",
        "echo Address=203.0.113.7/24 >>/etc/systemd/network/eth0.network; networkctl reload",
    ];
    reconfigure_under_holder_and_standby(&mut pair, &changes);
}

#[test]
#[ignore = "`tests/run vm` runs it"]
fn clients_stay_served_under_network_manager() {
    let lab = plan().build();
    let mut pair = Pair::boot(&lab, Host::start);
    // NetworkManager brings every link up, and the kernel would answer ARP on both.
    pair.vm.unplug(pair.vm.ports[1]);
    let (address, address6) = (pair.vm.host.address(), pair.vm.host.address6());
    pair.vm.sh(&format!(
        "printf '[main]\\nno-auto-default=*\\n' >/etc/NetworkManager/conf.d/server.conf
         systemctl start NetworkManager
         nmcli connection add type ethernet con-name lab ifname eth0 ip4 {address}/24 gw4 {} ip6 {address6}/64 gw6 {}
         nmcli connection up lab",
        ipv4(1),
        ipv6(1)
    ));
    let changes = [
        "nmcli device reapply eth0",
        "nmcli connection modify lab +ipv4.addresses 203.0.113.7/24; nmcli device reapply eth0",
        "systemctl restart NetworkManager; nm-online --wait-for-startup",
    ];
    reconfigure_under_holder_and_standby(&mut pair, &changes);

    pair.step("the connection goes down");
    pair.take_over();
    pair.move_by("nmcli connection down lab");
    let since = Instant::now();
    pair.vm.sh("nmcli connection up lab");
    pair.assert_stayed_since(since);
    pair.take_over();
}

pub fn start_networkd(vm: &Machine) {
    let (address, address6) = (vm.host.address(), vm.host.address6());
    let gateways = format!("Gateway={}\nGateway={}", ipv4(1), ipv6(1));
    // The lab's router sends no advertisements, and networkd would wait for one.
    let network = format!("Address={address}/24\nAddress={address6}/64\n{gateways}\nIPv6AcceptRA=no");
    vm.write("/etc/systemd/network/eth0.network", &format!("[Match]\nName=eth0\n[Network]\n{network}"));
    vm.sh("systemctl enable --now systemd-networkd");
}

/// The second round shows that the manager has not taken the VIPs for addresses of its own, which it would put back.
fn reconfigure_under_holder_and_standby(pair: &mut Pair, changes: &[&str]) {
    pair.start_service(&group_settings());
    pair.take_over();
    changes.iter().for_each(|change| reconfigure_under_holder(pair, change));
    pair.move_by("vipd move");
    let since = Instant::now();
    changes.iter().for_each(|change| _ = pair.vm.sh(change));
    pair.assert_stayed_since(since);
    pair.lab.assert_never_two_answerers();
}

/// The VIPs stay, unless the manager takes the node's own address away for long enough (rule 1).
fn reconfigure_under_holder(pair: &mut Pair, change: &str) {
    let count_losses = || pair.vm.try_sh("journalctl --unit=vipd").stdout.matches("lost its own address").count();
    let (losses, since) = (count_losses(), Instant::now());
    pair.vm.sh(change);
    thread::sleep(secs(6));
    if count_losses() > losses && pair.lab.holder().as_ref() == Some(&pair.peer) {
        pair.assert_moved();
        pair.take_over();
    } else {
        pair.assert_stayed_since(since);
    }
}
