//! One node of a lab as an emulated Debian machine. `disk/build` makes its kernel and root file system.
//!
//! QEMU runs in the switch's namespace, and the machine's only links are taps on the lab's bridge.

use std::path::PathBuf;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::lab::*;
use crate::qmp::Qmp;

const QEMU: &str = "qemu-system-x86_64";
const HARDWARE: &str = "-nodefaults -no-user-config -display none -machine q35 -accel tcg -smp 1 -m 1024";
const KERNEL_ARGUMENTS: &str = "root=/dev/nvme0n1 rw console=ttyS0 quiet net.ifnames=0 mitigations=off no_timer_check";

/// One of the machine's network cards, and the switch's port for it.
#[derive(Clone, Copy)]
pub struct Port {
    pub link: &'static str,
    tap: &'static str,
    pub mac: MacAddr,
}

pub struct Machine {
    /// Stands for the machine in the lab, with its name, its addresses and its first MAC. Nothing runs there.
    pub host: Host,
    pub ports: [Port; 2],
    switch: Host,
    monitor: Qmp,
    agent: Qmp,
}

impl Machine {
    /// Adds the node `vm`, whose links are down. The lab's directory `media` becomes its `/media`.
    pub fn boot(lab: &Lab) -> Self {
        let (host, switch) = (lab.add_node("vm"), lab.switch().clone());
        host.ip("link delete eth0");
        let ports = [
            Port { link: "eth0", tap: "vm", mac: host.mac() },
            Port { link: "eth1", tap: "vm-2", mac: MacAddr(2, 0, 0, 0, 1, host.mac().5) },
        ];
        let mut make_media = switch.command("mke2fs");
        switch.run(make_media.args("-q -t ext2 -d media media.img 512M".split(' '))).expect_success();

        let built = PathBuf::from(env::var_os("LAB_VM").expect("LAB_VM is not set. Use `tests/run vm`."));
        std::os::unix::fs::symlink(fs::canonicalize(built).unwrap(), lab.path("built")).unwrap();
        let mut options = vec![
            HARDWARE.to_owned(),
            "-kernel built/kernel -serial stdio -qmp unix:monitor,server=on,wait=off".into(),
            // What the machine writes is thrown away when QEMU exits.
            "-drive id=root,if=none,format=raw,file=built/disk,snapshot=on -device nvme,drive=root,serial=root".into(),
            "-drive if=virtio,format=raw,file=media.img,readonly=on -device virtio-rng".into(),
            "-chardev socket,id=agent,path=agent,server=on,wait=off -device virtio-serial".into(),
            "-device virtserialport,chardev=agent,name=org.qemu.guest_agent.0".into(),
        ];
        for Port { link, tap, mac } in ports {
            switch.ip(&format!("tuntap add name {tap} mode tap\nlink set dev {tap} master br0 up"));
            options.push(format!("-netdev tap,id={link},ifname={tap},script=no,downscript=no"));
            // A balancing bond needs to know its ports' speed.
            options.push(format!("-device virtio-net,netdev={link},mac={mac},speed=1000,duplex=full,romfile="));
        }
        let options = options.iter().flat_map(|option| option.split(' '));
        switch.spawn(switch.command(QEMU).args(options).args(["-append", KERNEL_ARGUMENTS]));

        let [monitor, agent] = ["monitor", "agent"].map(|name| Qmp::connect(&lab.path(name)));
        monitor.call("qmp_capabilities", json!({}));
        let machine = Self { host, ports, switch, monitor, agent };
        machine.wait_until_booted();
        machine
    }

    /// Runs a shell script as root, and returns what it printed. Every command in it must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.host.note(format!("$ {}", Vec::from_iter(script.lines().map(str::trim)).join("; ")));
        self.try_sh(script).expect_success()
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Finished {
        let request = json!({ "path": "/bin/sh", "arg": ["-ec", script], "capture-output": true });
        let process = self.agent.call("guest-exec", request);
        let status = wait_for(&format!("`{script}` ends"), || {
            Some(self.agent.call("guest-exec-status", process.clone())).filter(|status| status["exited"] == true)
        });
        let text = |key: &str| {
            let bytes = BASE64_STANDARD.decode(status[key].as_str().unwrap_or_default()).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let code = status["exitcode"].as_i64().map(|code| code as i32);
        Finished { code, stdout: text("out-data"), stderr: text("err-data") }
    }

    #[track_caller]
    pub fn write(&self, path: &str, contents: &str) {
        self.sh(&format!("cat >{path} <<'END'\n{contents}\nEND"));
    }

    /// Gives a link the machine's own addresses and default routes, and brings it up.
    pub fn configure(&self, link: &str) {
        let (address, address6) = (self.host.address(), self.host.address6());
        self.sh(&format!(
            "ip link set {link} up
             ip address add {address}/24 dev {link}
             ip address add {address6}/64 dev {link} nodad
             ip route add default via {}
             ip route add default via {}",
            ipv4(1),
            ipv6(1)
        ));
    }

    /// Takes away the carrier at both ends of the cable.
    pub fn unplug(&self, port: Port) {
        self.switch.ip(&format!("link set dev {} down", port.tap));
        self.monitor.call("set_link", json!({ "name": port.link, "up": false }));
        self.host.note(format!("* {} is unplugged", port.link));
    }

    pub fn plug(&self, port: Port) {
        self.switch.ip(&format!("link set dev {} up", port.tap));
        self.monitor.call("set_link", json!({ "name": port.link, "up": true }));
        self.host.note(format!("* {} is plugged in", port.link));
    }

    pub fn reboot(&self) {
        // A reboot resets the machine twice. A call discards the event that the last one has left.
        self.monitor.call("query-status", json!({}));
        // The delay lets the agent answer before it is stopped.
        self.sh("systemd-run --on-active=2 --timer-property=AccuracySec=1 systemctl start reboot.target");
        self.monitor.wait_for_event("RESET");
        self.wait_until_booted();
    }

    fn wait_until_booted(&self) {
        let state = self.try_sh("systemctl is-system-running --wait || systemctl --failed").stdout;
        assert_eq!(state, "running\n");
        self.host.note("* booted");
    }
}
