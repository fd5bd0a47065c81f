//! The arm64 image in an emulated machine, beside a node of this machine's architecture. `tests/run arm64` runs it.
//!
//! The machine's only file system is an initramfs: the image's files, BusyBox and `init`. Its only link is a tap on
//! the lab's bridge.

use std::env;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::path::PathBuf;

use serde_json::Value;

use super::packages::{shell, unpack_image};
use super::source_path;
use crate::lab::*;
use crate::routed::router::{Bird, Neighbour, Router};

const HARDWARE: &str = "-nodefaults -no-user-config -display none -machine virt -cpu neoverse-n1 -accel tcg -m 512";
const SHELL_PORT: u16 = 23;
/// An emulated machine stalls often.
const SETTINGS: &str = "--heartbeat 500ms --key-file key";

#[test]
#[ignore = "`tests/run arm64` runs it"]
fn the_image_keeps_a_vip_with_pages_of_4_kib() {
    fail_over_both_ways(4);
}

#[test]
#[ignore = "`tests/run arm64` runs it"]
fn the_image_keeps_a_vip_with_pages_of_16_kib() {
    fail_over_both_ways(16);
}

fn fail_over_both_ways(page_kib: u32) {
    let lab = Lab::with_nodes(["peer"]).vips([VIP, VIP6]).flags(SETTINGS.split(' ')).ask_every(millis(200)).start();
    let (peer, vm) = (lab.node("peer"), Machine::boot(&lab, page_kib));
    let _server = peer.answer_dual_stack(80);
    lab.wait_until_held_by(&peer);
    let clients = [VIP, VIP6].map(|vip| lab.client().idle_client(SocketAddr::new(vip, 80)));
    let mut holders = vec![&peer];
    let mut assert_moved_to = |node| {
        lab.wait_until_held_by(node);
        holders.push(node);
        assert_served_in_turn(&clients, &holders);
    };
    // The standby can wake the clients only once it has their list.
    let wait_until_ready_to_move = |(of_peer, of_vm): (&str, &str)| {
        wait_until("each node hears the other by UDP, and knows of the clients", || {
            [(peer.status(), of_peer), (vm.status(), of_vm)].iter().all(|(status, list)| {
                let group = &status["groups"][0];
                group["nodes"][1]["udp"] == true && group["clients"][list] == clients.len()
            })
        });
    };
    let (peer_holds, vm_holds) = (("local", "replicated"), ("replicated", "local"));

    vm.start(&format!("--vip {VIP} --vip {VIP6} {SETTINGS}"));
    wait_until_ready_to_move(peer_holds);
    assert_its_memory_is_laid_out(&vm, page_kib);

    peer.power_off();
    assert_moved_to(&vm.host);
    // A real power cut would have ended its connections too.
    peer.run(peer.command("ss").args(["--kill", "--tcp"])).expect_success();
    peer.power_on();
    peer.start();

    wait_until_ready_to_move(vm_holds);
    vm.sh("vipd move");
    assert_moved_to(&peer);
    wait_until_ready_to_move(peer_holds);
    peer.vipd(["move"]).expect_success();
    assert_moved_to(&vm.host);

    wait_until_ready_to_move(vm_holds);
    vm.sh("killall -KILL vipd");
    assert_moved_to(&peer);
    lab.assert_never_two_answerers();

    announce_by_signed_bgp(&lab, &vm);
}

/// The daemon has locked a part of its code, whatever the size of a page.
fn assert_its_memory_is_laid_out(vm: &Machine, page_kib: u32) {
    let kib = |file: &str, field: &str| -> u32 {
        let line = vm.sh(&format!("grep -m 1 {field}: /proc/$(pidof vipd)/{file}"));
        line.split_whitespace().nth(1).and_then(|number| number.parse().ok()).unwrap()
    };
    assert_eq!(kib("smaps", "KernelPageSize"), page_kib);
    wait_until("the daemon has locked its code", || kib("status", "VmLck") > 512);
    let (locked, resident) = (kib("status", "VmLck"), kib("status", "VmRSS"));
    println!(
        "With pages of {page_kib} KiB, the daemon has {resident} KiB in memory, of which {locked} KiB are locked."
    );
}

/// TCP MD5 and BFD use the system calls that a group on a link does not.
fn announce_by_signed_bgp(lab: &Lab, vm: &Machine) {
    let vip = "203.0.113.1".parse().unwrap();
    let neighbour = Neighbour { password: Some("lab"), bfd: true, tuned: true, ..Neighbour::at(vm.host.address()) };
    let router = Router::start(lab, &Bird, &[neighbour]);
    vm.sh("echo lab >password");
    vm.start(&format!(
        "--vip {vip} --bgp-as 65000 --bgp-peer 192.0.2.1:65001 --bgp-password-file password --bfd --bfd-multiplier 20"
    ));
    assert_eq!(router.wait_for_path(vip).next_hop, Some(vm.host.address()));
    router.wait_for_bfd(1);
}

struct Machine {
    /// Stands for the machine in the lab, with its name, its addresses and its MAC. Nothing runs there.
    host: Host,
    /// The host from which the test reaches the machine's shell.
    operator: Host,
}

impl Machine {
    fn boot(lab: &Lab, page_kib: u32) -> Self {
        let downloads = PathBuf::from(env::var_os("LAB_ARM64").expect("LAB_ARM64 is not set. Use `tests/run arm64`."));
        std::os::unix::fs::symlink(downloads.join(format!("{page_kib}k")), lab.path("debian")).unwrap();
        std::os::unix::fs::symlink(source_path("tests"), lab.path("tests")).unwrap();
        unpack_image(&lab.path(""));
        shell(
            &lab.path(""),
            "cp -r debian/root/. key tests/scenarios/deploy/arm64/init root
             cp tests/vm/disk/files/usr/local/bin/answer root/bin
             cd root && find . | cpio --quiet --create --format=newc --owner=0:0 >../initramfs",
        );

        let (host, switch) = (lab.add_node("vm"), lab.switch());
        host.ip("link delete eth0");
        switch.ip("tuntap add name vm mode tap\nlink set dev vm master br0 up");
        let options = format!(
            "{HARDWARE} -kernel debian/kernel -initrd initramfs -serial stdio -no-reboot \
             -netdev tap,id=eth0,ifname=vm,script=no,downscript=no -device virtio-net-device,netdev=eth0,mac={}",
            host.mac()
        );
        // The self-tests of the kernel's ciphers would take most of the boot.
        let (address, address6) = (host.address(), host.address6());
        let kernel = format!("quiet panic=-1 mitigations=off cryptomgr.notests ADDRESS={address} ADDRESS6={address6}");
        let qemu =
            switch.spawn(switch.command("qemu-system-aarch64").args(options.split(' ')).args(["-append", &kernel]));
        qemu.raise_priority();
        wait_for_within(secs(180), "the machine has booted", || {
            assert!(qemu.is_running(), "QEMU exited");
            qemu.log().contains("booted").then_some(())
        });
        Self { host, operator: lab.router().clone() }
    }

    /// Runs a shell command as root, and returns what it printed.
    fn sh(&self, command: &str) -> String {
        let address = SocketAddr::new(self.host.address(), SHELL_PORT);
        let mut shell = wait_for("the machine's shell answers", || {
            self.operator.enter(|| TcpStream::connect_timeout(&address, secs(3))).ok()
        });
        shell.set_read_timeout(Some(TIMEOUT)).unwrap();
        writeln!(shell, "{command}").and_then(|()| shell.shutdown(Shutdown::Write)).unwrap();
        let mut output = String::new();
        shell.read_to_string(&mut output).unwrap();
        output
    }

    /// Starts `vipd run`. Its log joins the timeline.
    fn start(&self, flags: &str) {
        self.sh(&format!("NO_COLOR=1 vipd run {flags} </dev/null >/dev/console 2>&1 &"));
    }

    /// It is null while the daemon does not answer.
    fn status(&self) -> Value {
        serde_json::from_str(&self.sh("vipd status --json 2>/dev/null")).unwrap_or_default()
    }
}
