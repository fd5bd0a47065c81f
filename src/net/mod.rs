//! The kernel: links, addresses, routes, ARP and NDP, TCP, nftables, and the peers' UDP. It knows nothing of elections' events.

pub mod addresses;
mod attributes;
pub mod bpf;
pub mod carrier;
mod conntrack;
mod echoes;
pub mod egress;
mod error;
mod inspect;
pub mod listener;
mod monitor;
pub mod neighbours;
pub mod netlink;
mod network;
mod nftables;
pub mod ping;
pub mod placement;
pub mod poller;
mod port_filter;
mod prober;
mod redirect;
#[cfg(test)]
pub mod sandbox;
mod sender;
mod signals;
pub mod socket;
mod survey;
pub mod sys;
mod table;
pub mod tcp;
pub mod topology;
mod twins;
pub mod udp;
pub mod vlans;
mod vrrp;
pub mod wireguard;

use std::io;
use std::net::IpAddr;

use rustix::thread::CapabilitySet;

pub use self::addresses::{Refusal, lasting_addresses_beside};
pub use self::echoes::Echoes;
pub use self::egress::Egress;
pub use self::error::Error;
pub use self::inspect::{Home, Inspection, Stray};
pub use self::neighbours::Reach;
pub use self::network::Network;
use self::placement::Placement;
pub use self::port_filter::{HeldAddresses, OpenPorts, Port, PortFilter};
pub use self::prober::Prober;
pub use self::redirect::{Keepalive, Redirect};
pub use self::survey::Survey;
pub use self::table::Table;
use self::topology::Topology;
pub use self::vrrp::VrrpListener;
use crate::base::Mac;
use crate::config::Vip;

/// The link on which kube-proxy keeps the Services' addresses in IPVS mode.
pub const IPVS_LINK: &str = "kube-ipvs0";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The first is the lead VIP.
    pub vips: Vec<Vip>,
    /// The link for the VIPs that name none.
    pub interface: Option<String>,
    /// If the node has one of these addresses, it is the one that the node goes by.
    pub peers: Vec<IpAddr>,
    pub ignore_macs: Vec<Mac>,
}

impl Settings {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.vips.iter().map(|vip| vip.address)
    }

    pub fn has_vip(&self, address: IpAddr) -> bool {
        self.addresses().any(|vip| vip == address)
    }

    /// The name that the settings give to a VIP's link, if any.
    pub fn link_of<'a>(&'a self, vip: &'a Vip) -> Option<&'a str> {
        vip.link.as_deref().or(self.interface.as_deref())
    }

    /// Every link that the settings name, some more than once.
    pub fn named_links(&self) -> impl Iterator<Item = &str> {
        let is_default_used = self.vips.is_empty() || self.vips.iter().any(|vip| vip.link.is_none());
        let default = self.interface.as_deref().filter(|_| is_default_used);
        self.vips.iter().filter_map(|vip| vip.link.as_deref()).chain(default)
    }
}

/// The link that a VIP goes on.
pub struct Location {
    pub vip: IpAddr,
    pub link: String,
    pub mac: Mac,
    pub own: Option<IpAddr>,
    /// The node has the VIP now.
    pub held: bool,
}

/// It needs no privileges. The error says why some VIP has no link.
pub fn locate(settings: &Settings) -> Result<Vec<Location>, String> {
    let topology = Topology::read().map_err(|error| format!("cannot list the node's links: {error}"))?;
    let locate = |vip: &Vip| {
        let placement = Placement::new(vip, settings, &topology, None);
        let (choice, site) =
            placement.choice.as_ref().zip(placement.site.as_ref()).ok_or_else(|| placement.obstacle())?;
        Ok(Location {
            vip: vip.address,
            link: choice.name.clone(),
            mac: site.mac,
            own: site.own,
            held: placement.is_present(),
        })
    };
    settings.vips.iter().map(locate).collect::<Result<_, _>>().map_err(Option::unwrap_or_default)
}

pub fn check_capabilities() -> Result<(), Error> {
    let held = rustix::thread::capabilities(None).map_err(io::Error::from);
    let held = held.map_err(Error::during("read vipd's capabilities"))?.effective;
    let needed = [(CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"), (CapabilitySet::NET_RAW, "CAP_NET_RAW")];
    let missing: Vec<_> = needed.into_iter().filter(|(set, _)| !held.contains(*set)).map(|(_, name)| name).collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::Capabilities { missing: missing.join(" and ") }) }
}
