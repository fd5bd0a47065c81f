//! OVN on two hypervisors joined by Geneve. Races between `ovn-controller`s do not show on one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};

use super::debian::{command, run, unpacked};
use crate::lab::{Host, Lab, Process, wait_until};

pub struct Ovn {
    /// The first also runs OVN's databases, and is the gateway to the external network.
    pub hypervisors: [Host; 2],
    controllers: [Process; 2],
}

/// A link of a hypervisor that leads to a server.
#[derive(Clone)]
pub struct Tap {
    pub hypervisor: Host,
    pub name: String,
}

impl Ovn {
    pub(super) fn start(lab: &Lab) -> Self {
        let hypervisors = ["hv1", "hv2"].map(|name| lab.add_host(name));
        let [first, second] = &hypervisors;
        for hypervisor in &hypervisors {
            hypervisor.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
        }
        lab.cable((first, "wire"), (second, "wire"));
        start_database(lab, first, "ovnnb_db", "ovn/ovn-nb");
        start_database(lab, first, "ovnsb_db", "ovn/ovn-sb");
        first.spawn(&mut command(first, "ovn-northd"));
        let controllers =
            [start_hypervisor(lab, first, "198.51.100.201"), start_hypervisor(lab, second, "198.51.100.202")];
        run(
            first,
            "ovs-vsctl add-br br-ex -- set bridge br-ex datapath_type=netdev -- set open . \
             external_ids:ovn-bridge-mappings=public:br-ex external_ids:ovn-cms-options=enable-chassis-as-gw",
        );
        // Neutron 21.0 looks for the mapping in a column that OVN 23.03 no longer fills.
        run(first, "ovn-sbctl wait-until chassis hv1 -- set chassis hv1 external_ids:ovn-bridge-mappings=public:br-ex");
        Self { hypervisors, controllers }
    }

    /// Waits until both hypervisors forward by what Neutron has written so far.
    pub fn sync(&self) {
        run(&self.hypervisors[0], "ovn-nbctl --wait=hv sync");
    }

    /// A column of a port's row in the southbound database, such as `type` or `virtual_parent`.
    pub fn binding(&self, port: &str, column: &str) -> String {
        let query = format!("ovn-sbctl --bare --columns={column} find port_binding logical_port={port}");
        run(&self.hypervisors[0], &query).trim().to_owned()
    }

    /// The ports to which OVN may bind this virtual port.
    pub fn parents(&self, port: &str) -> BTreeSet<String> {
        let query = format!("ovn-nbctl --if-exists get logical_switch_port {port} options:virtual-parents");
        run(&self.hypervisors[0], &query).trim().trim_matches('"').split_terminator(',').map(str::to_owned).collect()
    }

    pub fn set_parent(&self, port: &str, parent: &str) {
        run(
            &self.hypervisors[0],
            &format!("ovn-nbctl set logical_switch_port {port} options:virtual-parents={parent}"),
        );
    }

    /// What OVN's databases and controllers say about a port. A missing port is no error, as this runs during a panic.
    pub fn describe(&self, port: &str) -> String {
        let lists = ["ovn-nbctl --if-exists list logical_switch_port", "ovn-sbctl --if-exists list port_binding"];
        let logs = self.controllers.iter().map(Process::log).collect::<String>();
        let claims = Vec::from_iter(logs.lines().filter(|line| line.contains(port)));
        lists.map(|list| run(&self.hypervisors[0], &format!("{list} {port}"))).concat()
            + &claims[claims.len().saturating_sub(10)..].join("\n")
    }

    /// How often a virtual port has been bound to this parent, however briefly.
    pub fn claims(&self, port: &str, parent: &str) -> usize {
        let claim = format!("Claiming virtual lport {port} for this chassis with the virtual parent {parent}");
        self.controllers.iter().map(|controller| controller.log().matches(&claim).count()).sum()
    }
}

impl Tap {
    /// Gives the server an `eth0` that is down, and whose other end is on the hypervisor.
    pub(super) fn new(lab: &Lab, hypervisor: &Host, server: &Host) -> Self {
        static TAPS: AtomicU32 = AtomicU32::new(0);
        let name = format!("tap{}", TAPS.fetch_add(1, Ordering::Relaxed));
        lab.cable((hypervisor, &name), (server, "eth0"));
        server.ip("link set dev eth0 down");
        // The userspace datapath does not finish checksums.
        run(server, "ethtool --offload eth0 tx off");
        Self { hypervisor: hypervisor.clone(), name }
    }

    pub(super) fn attach_to_port(&self, port: &str) {
        let name = &self.name;
        run(
            &self.hypervisor,
            &format!("ovs-vsctl add-port br-int {name} -- set interface {name} external_ids:iface-id={port}"),
        );
    }

    pub(super) fn attach_to_external_network(&self) {
        run(&self.hypervisor, &format!("ovs-vsctl add-port br-ex {}", self.name));
    }

    pub(super) fn detach(&self) {
        self.hypervisor.run(&mut command(&self.hypervisor, &format!("ovs-vsctl del-port {}", self.name)));
    }
}

fn start_database(lab: &Lab, host: &Host, name: &str, schema: &str) {
    let (schema, socket) = (unpacked(&format!("usr/share/{schema}.ovsschema")), lab.path(&format!("{name}.sock")));
    host.run(command(host, &format!("ovsdb-tool create {name}.db")).arg(schema)).expect_success();
    host.spawn(command(host, &format!("ovsdb-server {name}.db")).arg(format!("--remote=punix:{}", socket.display())));
    wait_until(&format!("{name} listens"), || socket.exists());
}

fn start_hypervisor(lab: &Lab, host: &Host, address: &str) -> Process {
    start_database(lab, host, &format!("{host}/db"), "openvswitch/vswitch");
    // Every frame passes through it, so its stall is an outage of the network.
    host.spawn(&mut command(host, "ovs-vswitchd --disable-system --pidfile")).raise_priority();
    let southbound = lab.path("ovnsb_db.sock");
    run(
        host,
        &format!(
            "ovs-vsctl init -- set open . external_ids:system-id={host} external_ids:hostname={host}
               external_ids:ovn-remote=unix:{} external_ids:ovn-bridge-datapath-type=netdev
               external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip={address}
             -- add-br br-int -- set bridge br-int datapath_type=netdev fail_mode=secure
             -- add-br br-phy -- set bridge br-phy datapath_type=netdev -- add-port br-phy wire",
            southbound.display()
        ),
    );
    // With this feature, security groups crash OVS 3.1.0.
    run(host, "ovs-appctl dpif/set-dp-features br-int ct_zero_snat false");
    // The tunnel's address is the bridge's, and the kernel must not answer for it on the wire too.
    host.sysctl("net/ipv4/conf/wire/arp_ignore", "8");
    host.ip(&format!("link set dev wire mtu 1600\nlink set dev br-phy up\naddress add {address}/28 dev br-phy"));
    host.spawn(&mut command(host, "ovn-controller"))
}
