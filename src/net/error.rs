//! Why a group cannot run on this node's links.

use std::io;
use std::net::IpAddr;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "vipd lacks {missing}\n  \
         It needs CAP_NET_ADMIN to add the VIP, and CAP_NET_RAW to send ARP and NDP.\n  \
         Run it as root, or grant both: `capabilities: {{add: [NET_ADMIN, NET_RAW]}}` in a pod, \
         `AmbientCapabilities=CAP_NET_ADMIN CAP_NET_RAW` in a systemd unit."
    )]
    Capabilities { missing: String },

    #[error(
        "there is no link named {name}\n  \
         This node's links: {present}.\n  \
         Name one of them, or name none and vipd will choose by subnet."
    )]
    NoSuchLink { name: String, present: String },

    #[error(
        "cannot elect a holder for a VIP on {name}\n  \
         Neither it nor any other link of this node has ARP and NDP, by which the nodes find each other.\n  \
         Announce the VIP by a route: see --bgp-peer and --route-table."
    )]
    NoNeighbours { name: String },

    #[error(
        "cannot announce {vip} on {link}\n  \
         A link-local VIP works only on its own link, and {link} has no NDP.\n  \
         Name another link, or choose an address that is not link-local."
    )]
    LinkLocalWithoutNdp { vip: IpAddr, link: String },

    #[error(
        "cannot choose a link for VIP {vip}\n  \
         No link's subnet contains it ({subnets}), and there is no default route.\n  \
         Check the address, or name the link: --interface {example}"
    )]
    NoChoice { vip: IpAddr, subnets: String, example: String },

    #[error(
        "VIP {vip} is this node's own address on {link}\n  \
         vipd would remove it whenever another node holds the VIP, and cut this node off.\n  \
         Choose an unused address. If this one was left by another program, remove it with `ip address del`."
    )]
    OwnAddress { vip: IpAddr, link: String },

    #[error("cannot {step}: {cause}")]
    System { step: &'static str, cause: io::Error },
}

impl Error {
    pub fn during(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { step, cause }
    }
}
