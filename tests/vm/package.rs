//! The Debian package under real systemd, from its installation to its removal.

use std::fs;
use std::time::Instant;

use crate::lab::*;
use crate::managers::start_networkd;
use crate::pair::{Pair, group_settings, plan};

/// Checks and hooks of the usual kinds, inside the sandbox and outside it. An emulated machine is slow to run them.
const COMMANDS: &str = "\
metrics-address: :443
check-interval: 5s
check-timeout: 60s
check:
  - exec:systemctl is-active answer.socket
  - exec:ping -c 1 127.0.0.1
  - {target: exec:sh -c 'kill -0 1', user: root}
on-change-timeout: 40s
on-change: sh -c 'echo $VIPD_EVENT as $(id -un)'
on-holder: {command: sh -c 'echo as $(id -un) and $(id -Gn)', user: nobody}
notify: user=root sh -c 'echo $2 >>/root/states'";

#[test]
#[ignore = "`tests/run vm` runs it"]
fn the_package_is_installed_reloaded_upgraded_rebooted_and_purged() {
    let lab = plan().build();
    lab.write("media/ping", fs::read(find_program("ping").expect("ping is not installed")).unwrap());
    let mut pair = Pair::boot(&lab, |peer| peer.start_with(["--check=exec:true"]));
    start_networkd(&pair.vm);
    first_start(&mut pair);
    reload(&pair);
    reload_with_a_mistake(&pair);
    watchdog(&mut pair);
    upgrade(&mut pair);
    reboot(&mut pair);
    purge(&mut pair);
    lab.assert_never_two_answerers();
}

fn first_start(pair: &mut Pair) {
    pair.step("first start");
    assert_eq!([pair.unit("ActiveState"), pair.unit("UnitFileState")], ["inactive", "disabled"]);
    pair.vm.sh("install /media/ping /usr/bin; setcap cap_net_raw+ep /usr/bin/ping");
    pair.start_service(&format!("{}\n{COMMANDS}", group_settings()));
    assert_eq!(pair.vm.sh(&format!("stat --format=%U /proc/{}", pair.unit("MainPID"))), "vipd\n");
    pair.take_over();
    wait_until("the hooks have run", || states(pair) == "BACKUP MASTER");
    for output in ["on-change: gained as vipd$", "on-holder: as nobody and nogroup$"] {
        wait_until(output, || pair.vm.try_sh(&format!("journalctl --unit=vipd --grep='{output}'")).succeeded());
    }
    assert_eq!(pair.vm.sh("stat --format='%a %U %G' /run/vipd-scripts.sock"), "660 root vipd\n");
    pair.vm.sh("ss --listening --tcp --numeric | grep :443");
    pair.assert_doctor_finds_nothing();
}

/// What `notify` has been told.
fn states(pair: &Pair) -> String {
    Vec::from_iter(pair.vm.try_sh("cat /root/states").stdout.lines()).join(" ")
}

fn reload_with_a_mistake(pair: &Pair) {
    pair.step("reload with a mistake");
    pair.vm.sh("echo 'priorty: 130' >>/etc/vipd/vipd.yaml");
    assert!(!pair.vm.try_sh("systemctl reload vipd").succeeded());
    // The commands that have a user go on meanwhile.
    pair.assert_stayed_since(Instant::now());
    pair.vm.sh("sed -i /priorty/d /etc/vipd/vipd.yaml; systemctl reload vipd");
    assert_eq!(pair.election(&pair.vm.host)["counters"]["failed_checks"], 0);
    assert_eq!(states(pair), "BACKUP MASTER");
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
    pair.vm.sh(": >/root/states");
    pair.vm.reboot();
    // The shutdown may have closed the clients' connections in the ordinary way.
    pair.connect_clients(pair.peer.clone());
    let log = &pair.peer.daemon().log()[logged..];
    assert!(log.contains("handed"), "the VIPs were not handed over before the network stopped:\n{log}");
    wait_until("the hook has been told of the stop and the start", || states(pair) == "STOP BACKUP");

    pair.vm.sh("vipd drain");
    pair.vm.reboot();
    wait_until("the drain has outlasted the reboot", || pair.election(&pair.vm.host)["nodes"][0]["drained"] == true);
    pair.vm.sh("vipd undrain");
    pair.take_over();
}

fn purge(pair: &mut Pair) {
    pair.step("purge");
    pair.move_by("dpkg --purge vipd");
    assert_eq!([pair.unit("ActiveState"), pair.unit("LoadState")], ["inactive", "not-found"]);
    assert_eq!(pair.vm.sh("find /etc -name 'vipd.*'"), "/etc/vipd/vipd.yaml\n");
    pair.vm.sh("! systemctl is-active vipd-scripts.service && test ! -e /run/vipd-scripts.sock");
}
