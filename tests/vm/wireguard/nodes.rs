//! The two nodes in the machine.

use std::net::IpAddr;
use std::time::Instant;
use std::{fs, thread};

use serde_json::Value;

use super::both;
use super::peer::{Peer, Probe};
use crate::lab::manual::sh;
use crate::lab::*;
use crate::machine::Machine;

/// Both nodes share one emulated processor.
const HEARTBEAT: &str = "1s";
/// Longer than any of WireGuard's timers that could make an abandoned link send.
const SILENCE: u64 = 27;

pub struct Nodes<'a> {
    pub lab: &'a Lab,
    pub vm: Machine,
    pub peer: Peer,
    pub probes: Vec<Probe>,
}

impl<'a> Nodes<'a> {
    /// The lab's two nodes give their names and addresses to the namespaces. These have a strict reverse-path filter.
    pub fn boot(lab: &'a Lab, peer: Peer) -> Self {
        fs::create_dir_all(lab.path("media/lib")).unwrap();
        fs::copy(vipd_path(), lab.path("media/vipd")).unwrap();
        sh(
            lab.switch(),
            "cp $(which nft wg) media; cp $(ldd $(which nft) | grep -o '/[^ ]*' | grep -v /libc.so) media/lib",
        );
        let (nodes, vm) = (both(lab), Machine::boot(lab));
        for (node, port) in nodes.iter().zip(vm.ports) {
            node.ip("link delete eth0");
            vm.sh(&format!(
                "ip netns add {node}; ip link set {} netns {node} name eth0
                 ip netns exec {node} sh -ec 'cd /proc/sys/net; echo 1 >ipv4/conf/all/rp_filter; echo 1 >ipv4/ip_forward'
                 printf '%s\\n' 'link set lo up' 'link set eth0 up' 'address add {}/24 dev eth0' \
                 'address add {}/64 dev eth0 nodad' 'route add default via {}' 'route add default via {}' | ip -n {node} -batch -",
                port.link,
                node.address(),
                node.address6(),
                ipv4(1),
                ipv6(1)
            ));
        }
        Self { lab, vm, peer, probes: Vec::new() }
    }

    /// Starts a unit on the node. `command` may begin with options of `systemd-run`.
    pub fn spawn(&self, node: &Host, unit: &str, command: &str) {
        let place = format!("-p NetworkNamespacePath=/run/netns/{node} -p SyslogIdentifier={unit}-{node}");
        self.vm.sh(&format!("systemd-run --quiet --collect --unit={unit}-{node} {place} {command}"));
    }

    /// The same for vipd, with only the capabilities that its manifests give it.
    pub fn spawn_vipd(&self, node: &Host, unit: &str, command: &str) {
        let variables = format!("-E VIPD_HEARTBEAT={HEARTBEAT} -E VIPD_NODE_NAME={node} -E VIPD_STATE_DIR=/run/{node}");
        let limits = "-p 'CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW' -p ProtectKernelTunables=yes -p Nice=-10";
        self.spawn(node, unit, &format!("{variables} {limits} {command}"));
    }

    #[track_caller]
    pub fn sh(&self, node: &Host, command: &str) -> String {
        self.vm.sh(&format!("export PATH=$PATH:/media LD_LIBRARY_PATH=/media/lib; ip netns exec {node} {command}"))
    }

    /// It is null while no daemon answers.
    pub fn status(&self, node: &Host) -> Value {
        let status = self.vm.try_sh(&format!("sleep 0.5; ip netns exec {node} /media/vipd status --json"));
        serde_json::from_str(&status.stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until_tunnels_are(&self, node: &Host, states: &[&str]) {
        wait_until(&format!("the tunnels of {node} are {states:?}"), || {
            let tunnels = self.status(node)["processes"][0]["wireguard"]["tunnels"].clone();
            tunnels.as_array().is_some_and(|tunnels| {
                tunnels.iter().map(|it| it["state"].as_str().unwrap()).eq(states.iter().copied())
            })
        });
    }

    #[track_caller]
    pub fn wait_until_both_are_ready(&self) {
        for node in both(self.lab) {
            wait_until(&format!("{node} knows that both nodes are ready"), || {
                let status = self.status(&node);
                let services = status["processes"][0]["services"]["nodes"].as_array();
                let of_group = status["groups"][0]["nodes"].as_array().into_iter().flatten();
                of_group.filter(|it| it["ready"] == "yes").count() == 2 && services.is_none_or(|nodes| nodes.len() == 2)
            });
        }
    }

    pub fn has_address(&self, node: &Host, address: IpAddr) -> bool {
        !self.vm.try_sh(&format!("sleep 0.5; ip -oneline -n {node} address show to {address}")).stdout.is_empty()
    }

    #[track_caller]
    pub fn wait_until_served_by(&self, node: &Host) {
        for probe in &self.probes {
            wait_until(&format!("{node} has {}", probe.target.ip()), || self.has_address(node, probe.target.ip()));
            probe.wait_until_answered();
        }
    }

    /// Runs a step, and puts the client's outages on the timeline.
    pub fn step(&self, name: &str, work: impl FnOnce()) {
        self.lab.note(format!("=== {name}"));
        let since = Instant::now();
        work();
        for probe in &self.probes {
            let (longest, total) = probe.outages_since(since);
            let (target, lasted) = (probe.target, since.elapsed());
            self.lab.note(format!(
                "=== {name}: {target} was out for {longest:.1?} at most, and {total:.1?} of {lasted:.0?}"
            ));
        }
    }

    /// Waits for longer than WireGuard's timers, and returns how many packets the node sent meanwhile.
    pub fn listen_to(&self, node: &Host) -> u64 {
        let before = self.peer.packets_from(node);
        thread::sleep(secs(SILENCE));
        self.peer.packets_from(node) - before
    }

    #[track_caller]
    pub fn assert_silent(&self, node: &Host) {
        // The link's own addresses end in the same second as the VIPs.
        wait_until(&format!("the addresses of {node} have expired"), || {
            self.vm.try_sh(&format!("sleep 0.5; ip -oneline -n {node} address show deprecated")).stdout.is_empty()
        });
        assert_eq!(self.listen_to(node), 0, "{node} still sends to the peer");
        self.probes.iter().for_each(Probe::wait_until_answered);
    }

    pub fn power_off(&self, node: &Host, unit: &str) {
        self.vm.unplug(self.vm.ports[usize::from(*node != self.lab.node("a"))]);
        self.signal(node, unit, "KILL");
    }

    pub fn signal(&self, node: &Host, unit: &str, signal: &str) {
        self.vm.sh(&format!("kill -{signal} $(systemctl show --value --property=MainPID {unit}-{node})"));
    }

    #[track_caller]
    pub fn assert_no_key_is_shown(&self) {
        let statuses = both(self.lab).map(|node| self.status(&node).to_string()).concat();
        let shown = self.vm.try_sh("journalctl --output=cat").stdout + &statuses;
        assert!(
            shown.contains("is standing by") && self.peer.private_keys.iter().all(|key| !shown.contains(&key[..20]))
        );
    }
}

impl Drop for Nodes<'_> {
    /// Adds both nodes' state to the timeline of a failure.
    fn drop(&mut self) {
        let script = "export PATH=$PATH:/media LD_LIBRARY_PATH=/media/lib; ip -all netns exec sh -c \
                      'ip -brief address; ip rule; ip route show table all type unicast; wg; nft list tables; vipd status'";
        if thread::panicking() {
            // On a thread of its own, as the machine may be what has failed.
            let report = || self.vm.try_sh(script).stdout.lines().for_each(|line| self.vm.host.note(line));
            thread::scope(|scope| scope.spawn(report).join().ok());
        }
    }
}
