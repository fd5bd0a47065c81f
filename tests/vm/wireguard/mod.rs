//! WireGuard tunnels on Debian's kernel. Both nodes are network namespaces in the machine, each with one of its cards.
//!
//! ```text
//!  a ──┬── router ── peer (wireguard-go) ── client
//!  b ──┘
//! ```

mod group;
mod manager;
mod nodes;
mod peer;

use std::net::{IpAddr, Ipv4Addr};

use crate::lab::*;

/// The VIP of the manual's example.
const TUNNEL_VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 100));

fn plan() -> Plan {
    Lab::with_nodes(["a", "b"]).vips([TUNNEL_VIP]).ask_every(millis(200))
}

fn both(lab: &Lab) -> [Host; 2] {
    ["a", "b"].map(|name| lab.node(name))
}
