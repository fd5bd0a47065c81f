//! Two nodes that share the lab's VIPs: the machine, with vipd from the Debian package, and a peer in a namespace.
//!
//! One idle TCP client for each VIP stays for the whole test. It shows who serves, that each move is announced and
//! wakes it, and that nothing else disturbs it.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

use serde_json::Value;

use crate::lab::*;
use crate::machine::Machine;

/// An emulated machine stalls often.
pub const HEARTBEAT: &str = "500ms";
pub const PORT: u16 = 80;

pub struct Pair<'a> {
    pub lab: &'a Lab,
    pub vm: Machine,
    pub peer: Host,
    start_peer: fn(&Host) -> Process,
    clients: Vec<IdleClient>,
    /// The nodes that have held the VIPs, in turn.
    holders: Vec<Host>,
    _server: TcpServer,
}

pub fn plan() -> Plan {
    Lab::with_nodes(["peer"]).vips([VIP, VIP6]).flags(["--heartbeat", HEARTBEAT]).ask_every(millis(200))
}

/// The machine's settings for the group of [`plan`].
pub fn group_settings() -> String {
    format!("vip: [{VIP}, '{VIP6}']\nheartbeat: {HEARTBEAT}")
}

impl<'a> Pair<'a> {
    /// The peer holds the VIPs and serves the clients. The machine has the package, and no address yet.
    pub fn boot(lab: &'a Lab, start_peer: fn(&Host) -> Process) -> Self {
        let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/deb/build"));
        build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").arg("--binary").arg(vipd_path());
        fs::create_dir_all(lab.path("media")).unwrap();
        lab.switch().run(build.arg("--output").arg(lab.path("media"))).expect_success();

        let peer = lab.node("peer");
        let server = peer.answer_dual_stack(PORT);
        start_peer(&peer);
        let vm = Machine::boot(lab);
        vm.sh("dpkg --install /media/vipd_*.deb");
        lab.wait_until_held_by(&peer);
        let mut pair = Self { lab, vm, peer, start_peer, clients: Vec::new(), holders: Vec::new(), _server: server };
        pair.connect_clients(pair.peer.clone());
        pair
    }

    /// Replaces the clients by new ones, which this node must serve.
    #[track_caller]
    pub fn connect_clients(&mut self, holder: Host) {
        let connect = |vip: &_| self.lab.client().idle_client(SocketAddr::new(*vip, PORT));
        self.clients = self.lab.vips().iter().map(connect).collect();
        self.holders = vec![holder];
        self.assert_undisturbed();
    }

    pub fn step(&self, name: &str) {
        self.lab.note(format!("=== {name}"));
    }

    pub fn start_service(&self, settings: &str) {
        self.vm.write("/etc/vipd/vipd.yaml", settings);
        self.vm.sh("systemctl enable --now vipd");
    }

    /// A property of vipd's unit, such as `MainPID`.
    pub fn unit(&self, property: &str) -> String {
        self.vm.try_sh(&format!("systemctl show --value --property={property} vipd")).expect_success().trim().into()
    }

    /// The peer loses power, and comes back once the machine has taken over.
    #[track_caller]
    pub fn take_over(&mut self) {
        self.wait_until_ready_to_move();
        self.peer.power_off();
        self.assert_moved();
        // A real power cut would have ended its connections too.
        self.peer.run(self.peer.command("ss").args(["--kill", "--tcp"])).expect_success();
        self.peer.power_on();
        (self.start_peer)(&self.peer);
        self.wait_until_ready_to_move();
    }

    /// Runs a script on the machine that must move the VIPs to the other node.
    #[track_caller]
    pub fn move_by(&mut self, script: &str) {
        self.wait_until_ready_to_move();
        self.vm.sh(script);
        self.assert_moved();
    }

    /// The machine loses carrier on all its links until the peer has taken over.
    #[track_caller]
    pub fn unplug_holder(&mut self) {
        self.wait_until_ready_to_move();
        self.vm.ports.into_iter().for_each(|port| self.vm.unplug(port));
        self.assert_moved();
        // An emulated machine may notice the loss later than its peer does.
        wait_until("the machine has let go", || self.election(&self.vm.host)["role"] != "holder");
        self.vm.ports.into_iter().for_each(|port| self.vm.plug(port));
        self.wait_until_ready_to_move();
    }

    /// The other node now holds the VIPs, and each client has been reset once and is served there.
    #[track_caller]
    pub fn assert_moved(&mut self) {
        self.holders.push(self.standby().clone());
        self.wait_until_held_by(self.holder());
        self.assert_undisturbed();
    }

    /// The holder still has the VIPs after an address's lifetime, and the other node has not answered for them since then.
    #[track_caller]
    pub fn assert_stayed_since(&self, since: Instant) {
        thread::sleep(secs(6));
        self.wait_until_held_by(self.holder());
        self.assert_undisturbed();
        let mut answerers = self.lab.observer().rounds_since(since).into_iter().flat_map(|round| round.answerers);
        assert!(answerers.all(|mac| self.owner(mac) == self.holder()), "{} answered for a VIP", self.standby());
    }

    /// Each client's connection still works, and none was reset except by a move.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        assert_served_in_turn(&self.clients, &Vec::from_iter(&self.holders));
    }

    #[track_caller]
    pub fn assert_doctor_finds_nothing(&self) {
        self.vm.sh("vipd doctor");
    }

    /// A bond may answer with either port's MAC, so this asks less than [`Lab::wait_until_held_by`].
    #[track_caller]
    pub fn wait_until_held_by(&self, node: &Host) {
        wait_until(&format!("{node} alone answers"), || {
            let is_held = |macs: Vec<_>| !macs.is_empty() && macs.into_iter().all(|mac| self.owner(mac) == node);
            self.lab.vips().iter().all(|vip| is_held(self.lab.answerers(*vip)))
        });
    }

    /// Waits until the holder has listed the clients, the standby has that list, and each knows that the other is ready.
    #[track_caller]
    pub fn wait_until_ready_to_move(&self) {
        for (node, list) in [(self.holder(), "local"), (self.standby(), "replicated")] {
            wait_until(&format!("{node} knows of both nodes, and of the clients as {list}"), || {
                let election = self.election(node);
                let nodes = election["nodes"].as_array().into_iter().flatten();
                // The Services' nodes are ready if they are listed.
                let ready = nodes.filter(|node| node.get("ready").is_none_or(|ready| ready == "yes"));
                ready.count() == 2 && election["clients"][list] == self.clients.len()
            });
        }
    }

    /// The group's part of this node's status, or else the Services' part. It is null while the daemon does not answer.
    pub fn election(&self, node: &Host) -> Value {
        let status = match *node == self.peer {
            true => node.vipd(["status", "--json"]),
            false => self.vm.try_sh("vipd status --json"),
        };
        let status: Value = serde_json::from_str(&status.stdout).unwrap_or_default();
        status.pointer("/groups/0").or(status.pointer("/processes/0/services")).cloned().unwrap_or_default()
    }

    fn holder(&self) -> &Host {
        self.holders.last().unwrap()
    }

    fn standby(&self) -> &Host {
        if *self.holder() == self.peer { &self.vm.host } else { &self.peer }
    }

    #[track_caller]
    fn owner(&self, mac: MacAddr) -> &Host {
        if self.vm.ports.iter().any(|port| port.mac == mac) {
            return &self.vm.host;
        }
        assert_eq!(mac, self.peer.mac(), "an unknown MAC answers for a VIP");
        &self.peer
    }
}

impl Drop for Pair<'_> {
    /// Adds both nodes' state to the timeline of a failure.
    fn drop(&mut self) {
        if thread::panicking() {
            self.peer.note(self.election(&self.peer).to_string());
            // On a thread of its own, as the machine may be what has failed.
            let report =
                || self.vm.host.note(self.vm.try_sh("ip -brief address; ss -tn; vipd status --json | xargs").stdout);
            thread::scope(|scope| scope.spawn(report).join().ok());
        }
    }
}
