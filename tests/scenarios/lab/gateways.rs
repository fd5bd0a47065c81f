//! Nodes that route and NAT the client's traffic from the lab's link to a second one.
//!
//! ```text
//!   client ── br0, the LAN ── eth0  nodes  wan ── br1, the WAN ── server 198.51.100.1
//!             VIP 192.0.2.100                     VIP 198.51.100.100
//! ```

use std::net::{IpAddr, Ipv4Addr};

use super::{Host, Lab, VIP};

pub const WAN_VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 100));
/// What follows a node's name in the name of its switch port.
pub const LAN: &str = "";
pub const WAN: &str = "-wan";

pub struct Gateways<'a> {
    lab: &'a Lab,
}

impl Lab {
    /// The server is the nodes' default gateway, and has no route to the LAN. The VIP is the client's.
    pub fn make_gateways(&self) -> Gateways<'_> {
        let join_wan = |host: &Host, number: u8| {
            self.cable((&self.switch, &format!("{host}{WAN}")), (host, "wan"));
            self.switch.ip(&format!("link set dev {host}{WAN} master br1"));
            host.ip(&format!("address add 198.51.100.{number}/24 dev wan"));
        };
        self.switch.ip("link add name br1 up type bridge mcast_snooping 0");
        join_wan(&self.add_host("server"), 1);
        for (node, number) in self.nodes().iter().zip(super::FIRST_NODE..) {
            join_wan(node, number);
            node.ip("route replace default via 198.51.100.1");
            node.sysctl("net/ipv4/ip_forward", "1");
            node.nft(&format!(
                "add table ip nat
                 add chain ip nat out {{ type nat hook postrouting priority srcnat; }}
                 add rule ip nat out oifname wan ip saddr 192.0.2.0/24 snat to {WAN_VIP}"
            ));
        }
        self.client.ip(&format!("route replace default via {VIP}"));
        Gateways { lab: self }
    }
}

impl Gateways<'_> {
    pub const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));

    /// The node's port on [`LAN`] or [`WAN`] keeps its carrier and forwards nothing, until [`Lab::heal`].
    pub fn stop_forwarding(&self, node: &Host, link: &str) {
        self.lab.drop_frames(&format!("iifname \"{node}{link}\""));
        self.lab.drop_frames(&format!("oifname \"{node}{link}\""));
    }

    pub fn set_carrier(&self, node: &Host, link: &str, carrier: bool) {
        let state = if carrier { "up" } else { "down" };
        self.lab.switch.ip(&format!("link set dev {node}{link} {state}"));
        self.lab.note(format!("* port {node}{link} is {state}"));
    }

    /// The node that alone has either VIP, if it has both.
    pub fn holder(&self) -> Option<Host> {
        let mut nodes = self.lab.nodes();
        nodes.retain(|node| node.has_address(VIP) || node.has_address(WAN_VIP));
        nodes.pop().filter(|node| nodes.is_empty() && node.has_address(VIP) && node.has_address(WAN_VIP))
    }
}
