//! Hosts that are not on the link: clients behind gateways of their own, and pods. Also NAT and stateful firewalls.

use std::net::IpAddr;

use super::{Host, Lab};

/// A client, and the gateway that joins it to the lab's router. Each has its uplink on `eth0`.
pub struct Site {
    pub gateway: Host,
    pub client: Host,
}

/// What conntrack makes of a packet from the middle of a connection that it does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    /// It starts to track the connection, which is Linux's default.
    Loose,
    /// The packet is invalid: `nf_conntrack_tcp_loose=0`.
    Strict,
}

impl Lab {
    /// The client gets this name. The gateway only routes, in both families, until it is told to do more.
    pub fn add_site(&self, name: &str) -> Site {
        let gateway = self.add_host_behind(self.router(), &format!("{name}-gateway"));
        let client = self.add_host_behind(&gateway, name);
        let (outer, inner) = (self.subnet_of(&gateway), self.subnet_of(&client));
        self.router().ip(&format!(
            "route add 10.1.{inner}.0/24 via 10.1.{outer}.2
             route add 2001:db8:a:{inner}::/64 via 2001:db8:a:{outer}::2"
        ));
        Site { gateway, client }
    }

    /// Adds a host in subnets of its own, with `parent` as its default gateway. No other host has a route to it.
    pub fn add_host_behind(&self, parent: &Host, name: &str) -> Host {
        let host = self.add_host(name);
        let subnet = self.subnet_of(&host);
        let (link, net, net6) = (format!("net{subnet}"), format!("10.1.{subnet}"), format!("2001:db8:a:{subnet}"));
        for end in [parent, &host] {
            end.sysctl("net/ipv6/conf/default/accept_dad", "0");
        }
        parent.sysctl("net/ipv4/ip_forward", "1");
        parent.sysctl("net/ipv6/conf/all/forwarding", "1");
        self.cable((parent, &link), (&host, "eth0"));
        parent.ip(&format!("address add {net}.1/24 dev {link}\naddress add {net6}::1/64 dev {link} nodad"));
        host.ip(&format!(
            "address add {net}.2/24 dev eth0\naddress add {net6}::2/64 dev eth0 nodad
             route add default via {net}.1\nroute add default via {net6}::1"
        ));
        host
    }

    /// The IPv4 and IPv6 address of a host that [`Lab::add_host_behind`] made.
    pub fn addresses_behind(&self, host: &Host) -> [IpAddr; 2] {
        let subnet = self.subnet_of(host);
        [format!("10.1.{subnet}.2"), format!("2001:db8:a:{subnet}::2")].map(|address| address.parse().unwrap())
    }

    fn subnet_of(&self, host: &Host) -> usize {
        self.world.hosts().iter().position(|other| other == host).unwrap()
    }
}

impl Host {
    /// What leaves by `eth0` gets this host's address, and another port.
    pub fn masquerade(&self) {
        self.nft(
            "add table inet nat
             add chain inet nat out { type nat hook postrouting priority srcnat; oifname eth0 masquerade random; }",
        );
    }

    /// Drops whatever conntrack finds invalid, in input, output and forwarding.
    pub fn drop_invalid_packets(&self, tracking: Tracking) {
        let rules = "ct state invalid drop; ct state established,related accept;";
        let chain =
            |hook| format!("add chain inet firewall {hook} {{ type filter hook {hook} priority 0; {rules} }}\n");
        self.nft(&format!("add table inet firewall\n{}", ["input", "output", "forward"].map(chain).concat()));
        self.sysctl("net/netfilter/nf_conntrack_tcp_loose", if tracking == Tracking::Loose { "1" } else { "0" });
    }

    /// A client's firewall: it also drops TCP that comes in by `eth0` and belongs to no established connection.
    pub fn admit_only_replies(&self, tracking: Tracking) {
        self.drop_invalid_packets(tracking);
        let rule = |hook| format!("add rule inet firewall {hook} iifname eth0 meta l4proto tcp drop\n");
        self.nft(&["input", "forward"].map(rule).concat());
    }
}
