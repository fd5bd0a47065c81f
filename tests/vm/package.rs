//! The Debian package under real systemd, from its installation to its removal.

use std::time::Instant;

use crate::lab::*;
use crate::managers::start_networkd;
use crate::pair::{Pair, group_settings, plan};

#[test]
#[ignore = "`tests/run vm` runs it"]
fn the_package_is_installed_reloaded_upgraded_rebooted_and_purged() {
    let lab = plan().build();
    let mut pair = Pair::boot(&lab, |peer| peer.start_with(["--check=exec:true"]));
    start_networkd(&pair.vm);
    first_start(&mut pair);
    reload(&pair);
    watchdog(&mut pair);
    upgrade(&mut pair);
    reboot(&mut pair);
    purge(&mut pair);
    lab.assert_never_two_answerers();
}

fn first_start(pair: &mut Pair) {
    pair.step("first start");
    assert_eq!([pair.unit("ActiveState"), pair.unit("UnitFileState")], ["inactive", "disabled"]);
    // A check and a hook run in the unit's sandbox too.
    let commands = "check: exec:systemctl is-active answer.socket\non-change: sh -c 'logger hook $VIPD_EVENT'";
    pair.start_service(&format!("{}\n{commands}", group_settings()));
    assert_eq!(pair.vm.sh(&format!("stat --format=%U /proc/{}", pair.unit("MainPID"))), "vipd\n");
    pair.take_over();
    wait_until("the hook has run", || pair.vm.try_sh("journalctl --grep='^hook gained'").succeeded());
    pair.assert_doctor_finds_nothing();
}

pub fn reload(pair: &Pair) {
    pair.step("reload");
    let (process, since) = (pair.unit("MainPID"), Instant::now());
    pair.vm.sh("echo 'priority: 120' >>/etc/vipd/vipd.yaml; systemctl reload vipd");
    wait_until("the new priority applies", || pair.election(&pair.vm.host)["nodes"][0]["priority"] == 120);
    pair.assert_stayed_since(since);
    assert_eq!(pair.unit("MainPID"), process);
}

fn watchdog(pair: &mut Pair) {
    pair.step("watchdog");
    assert_eq!(pair.unit("NRestarts"), "0");
    pair.move_by("systemctl kill --kill-whom=main --signal=STOP vipd");
    wait_until("systemd restarts the daemon", || pair.unit("NRestarts") == "1");
    pair.vm.sh("journalctl --unit=vipd --grep='Watchdog timeout'");
    pair.take_over();
}

fn upgrade(pair: &mut Pair) {
    pair.step("upgrade");
    let process = pair.unit("MainPID");
    pair.move_by("dpkg --install /media/vipd_*.deb");
    assert_ne!(pair.unit("MainPID"), process);
    assert_eq!(pair.vm.sh(&format!("readlink /proc/{}/exe", pair.unit("MainPID"))), "/usr/bin/vipd\n");
    pair.take_over();
}

fn reboot(pair: &mut Pair) {
    pair.step("reboot");
    let logged = pair.peer.daemon().log().len();
    pair.vm.reboot();
    // The shutdown may have closed the clients' connections in the ordinary way.
    pair.connect_clients(pair.peer.clone());
    let log = &pair.peer.daemon().log()[logged..];
    assert!(log.contains("handed"), "the VIPs were not handed over before the network stopped:\n{log}");
    pair.take_over();
}

fn purge(pair: &mut Pair) {
    pair.step("purge");
    pair.move_by("dpkg --purge vipd");
    assert_eq!([pair.unit("ActiveState"), pair.unit("LoadState")], ["inactive", "not-found"]);
    assert_eq!(pair.vm.sh("find /etc -name 'vipd.*'"), "/etc/vipd/vipd.yaml\n");
}
