//! More links for the lab's hosts.

use super::{Host, Lab};

impl Lab {
    /// Adds a bridge to the switch, and gives each of these hosts a link of that name to it, with no address.
    pub fn add_lan<'a>(&self, name: &str, hosts: impl IntoIterator<Item = &'a Host>) {
        self.switch.ip(&format!("link add name {name} up type bridge mcast_snooping 0"));
        for host in hosts {
            self.cable((&self.switch, &format!("{host}-{name}")), (host, name));
            host.set_port(name, &format!("master {name}"));
        }
    }

    /// Gives the node an `eth1` on the lab's own LAN.
    pub fn add_second_nic(&self, node: &Host) {
        self.cable((node, "eth1"), (&self.switch, &format!("{node}-eth1")));
        node.set_port("eth1", "master br0");
    }
}

impl Host {
    /// Changes the switch's port for one of those links, as `ip link set` does: `down`, or `nomaster` for a dead port.
    pub fn set_port(&self, link: &str, change: &str) {
        self.world().host("switch").ip(&format!("link set dev {self}-{link} {change}"));
        self.note(format!("* the port of {link}: {change}"));
    }
}
