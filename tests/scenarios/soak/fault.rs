//! The faults: how each begins and ends, and what the promises allow it to cost a client.

use std::net::IpAddr;

use ipnet::IpNet;

use super::setup::{Require, Setup, Store};
use super::testbed::Testbed;
use crate::lab::*;
use crate::routed::router::Bird;
use Fault::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Restart,
    /// A spare takes over on the same node.
    Replacement,
    Move,
    Drain,
    FailedCheck,
    SessionReset,
    Kill,
    /// It lasts until the node's clients have left, where a stall ends within 2.5 s.
    Freeze,
    Stall,
    PowerLoss,
    CarrierLoss,
    /// The node receives nothing.
    Deaf,
    /// Nothing that the node sends arrives.
    Mute,
    /// The node's port drops what it sends from the VIPs.
    VipFiltered,
    /// The node and the other two do not hear each other. Each still reaches the client and the router.
    Partition,
    /// The same, in only one direction.
    PartitionInwards,
    PartitionOutwards,
    UdpDropped,
    VipDeleted,
    EtcdStall,
    ApiStall,
}

#[rustfmt::skip]
pub const FAULTS: [Fault; 21] = [
    Restart, Replacement, Move, Drain, FailedCheck, SessionReset, Kill, Freeze, Stall, PowerLoss, CarrierLoss, Deaf, Mute,
    VipFiltered, Partition, PartitionInwards, PartitionOutwards, UdpDropped, VipDeleted, EtcdStall, ApiStall,
];

/// What may happen to a flow. It is always served again in the end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    /// It keeps its node, and loses no datagram.
    Nothing,
    /// It may change its node, and loses no datagram.
    Move,
    /// It keeps its node, and may lose datagrams.
    Loss,
    MoveAndLoss,
}

pub struct Promise {
    /// While the fault lasts, the flows end up on the other nodes.
    pub victim_is_left: bool,
    /// For the flows that the victim served, and for the others.
    pub to_its_flows: Cost,
    pub to_other_flows: Cost,
    /// The fault's end may cost any flow a move and datagrams, as two nodes then find that they have the same address.
    pub ends_in_conflict: bool,
}

impl Fault {
    pub fn applies_to(self, setup: &Setup) -> bool {
        match self {
            // Without graceful restart, a new session means new routes.
            Replacement => !setup.bgp && setup.require.is_none(),
            Move => setup.has_one_holder(),
            FailedCheck => setup.check,
            SessionReset => setup.bgp,
            VipFiltered | Partition | PartitionInwards | PartitionOutwards => !setup.bgp,
            // Votes travel by UDP.
            UdpDropped => !setup.bgp && setup.require != Some(Require::Quorum),
            EtcdStall => setup.store.is_some(),
            ApiStall => matches!(setup.store, Some(Store::ApiServer | Store::ControlPlane)),
            _ => true,
        }
    }

    pub fn needs_a_holder(self) -> bool {
        matches!(self, Move | VipFiltered | VipDeleted)
    }

    pub fn ends_the_daemon(self) -> bool {
        matches!(self, Restart | Replacement | Kill | PowerLoss | VipFiltered)
    }

    pub fn is_one_way(self) -> bool {
        matches!(self, Deaf | Mute | VipFiltered | PartitionInwards | PartitionOutwards)
    }

    pub fn is_partition(self) -> bool {
        matches!(self, Partition | PartitionInwards | PartitionOutwards)
    }

    /// P9's limits are two daemons within a second, and a kernel whose replies are lost.
    pub fn keeps_the_frame_budget(self) -> bool {
        self != Replacement && !self.is_one_way()
    }

    pub fn promise(self, setup: &Setup, victim_has_flows: bool) -> Promise {
        let victim_is_left = match self {
            Replacement | SessionReset | Stall | UdpDropped | VipDeleted | EtcdStall | ApiStall => false,
            _ if self.is_partition() => setup.require == Some(Require::Quorum),
            _ => true,
        };
        let cuts_frames = matches!(self, PowerLoss | CarrierLoss | Deaf | Mute | VipDeleted);
        if setup.bgp {
            // The router spreads all flows anew whenever a node comes or goes. An address outlasts its route.
            let to_its_flows = if cuts_frames { Cost::MoveAndLoss } else { Cost::Move };
            return Promise { victim_is_left, to_its_flows, to_other_flows: Cost::Move, ends_in_conflict: false };
        }
        // P2 holds while the nodes hear each other, and P3 with `--require`.
        let splits = self.is_partition() || self == Deaf || (self == Mute && (victim_has_flows || setup.services));
        let ends_in_conflict = splits && setup.require.is_none();
        let to_its_flows = match self {
            VipDeleted => Cost::Loss,
            _ if victim_is_left || ends_in_conflict => Cost::MoveAndLoss,
            _ => Cost::Nothing,
        };
        // A deaf standby announces the VIP, and misleads clients until the holder has answered that.
        let misleads = self.is_partition() || (self == Deaf && !setup.services);
        let to_other_flows = if ends_in_conflict && misleads { Cost::MoveAndLoss } else { Cost::Nothing };
        Promise { victim_is_left, to_its_flows, to_other_flows, ends_in_conflict }
    }

    /// `vip` is one that the victim has, if it has any.
    pub fn begin(self, testbed: &mut Testbed, victim: &Host, vip: IpAddr) {
        let lab = testbed.lab();
        let others = lab.nodes_other_than(victim);
        match self {
            Restart => assert!(victim.terminate().success(), "the daemon failed to stop"),
            Replacement => {
                let old = victim.daemon();
                testbed.start_daemon(victim).wait_for_log("spare");
                assert!(old.terminate().success(), "the daemon failed to stop");
            }
            Move => drop(victim.vipd(["move"]).expect_success()),
            Drain => drop(victim.vipd(["drain"]).expect_success()),
            FailedCheck => drop(testbed.checked.remove(victim.name())),
            SessionReset => {
                let number = lab.nodes().iter().position(|node| node == victim).unwrap();
                assert!(Bird::ask(lab.router(), &format!("restart node{number}")).contains("restarted"));
            }
            Kill => victim.kill(),
            Freeze | Stall => victim.freeze(),
            // The node's API server is spared, as it would take long to start.
            PowerLoss => {
                victim.cut_off();
                victim.kill();
            }
            CarrierLoss => victim.lose_carrier(),
            Deaf => lab.drop_frames(&format!("oifname {victim}")),
            Mute => lab.drop_frames(&format!("iifname {victim}")),
            VipFiltered => filter_vips(lab, victim),
            Partition => lab.partition([victim], &others),
            PartitionInwards => lab.block(&others, [victim]),
            PartitionOutwards => lab.block([victim], &others),
            UdpDropped => lab.drop_udp(),
            VipDeleted => {
                // Not `flush`, which goes on deleting for as long as vipd restores.
                let link = if testbed.setup.bgp { "lo" } else { "eth0" };
                victim.ip(&format!("address del {} dev {link}", IpNet::from(vip)));
            }
            EtcdStall => testbed.etcd().freeze(),
            ApiStall => testbed.api_server(victim).freeze(),
        }
    }

    pub fn end(self, testbed: &mut Testbed, victim: &Host) {
        match self {
            Replacement | Move | SessionReset | VipDeleted => {}
            Restart | Kill => drop(testbed.start_daemon(victim)),
            Drain => drop(victim.vipd(["undrain"]).expect_success()),
            FailedCheck => drop(testbed.checked.insert(victim.to_string(), victim.serve())),
            Freeze | Stall => victim.thaw(),
            PowerLoss => {
                victim.power_on();
                testbed.start_daemon(victim);
            }
            CarrierLoss => victim.regain_carrier(),
            Deaf | Mute | Partition | PartitionInwards | PartitionOutwards | UdpDropped => testbed.lab().heal(),
            VipFiltered => {
                // Until its daemon restarts, the node would be passed over in later faults.
                assert!(victim.terminate().success(), "the daemon failed to stop");
                testbed.lab().heal();
                testbed.start_daemon(victim);
            }
            EtcdStall => testbed.etcd().thaw(),
            ApiStall => testbed.api_server(victim).thaw(),
        }
    }
}

/// As a cloud's port does when it has no allowed address pair.
fn filter_vips(lab: &Lab, node: &Host) {
    // The lab's servers answer from the node's own address, where a real one would answer from the VIP.
    let mut rules = vec![format!("iifname {node} oifname client meta l4proto udp")];
    for vip in lab.vips() {
        let sources: &[&str] = if vip.is_ipv4() { &["ip saddr", "arp saddr ip"] } else { &["ip6 saddr"] };
        rules.extend(sources.iter().map(|source| format!("iifname {node} {source} {vip}")));
    }
    rules.iter().for_each(|rule| lab.drop_frames(rule));
}
