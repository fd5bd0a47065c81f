//! Settings of a group that is announced to routers, and not on a link.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use crate::config::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routed {
    pub announcer: Announcer,
    /// Only the store's holder announces. Otherwise every ready node does, and the store is only read.
    pub elect: bool,
    pub addresses: AddressRules,
}

/// How routed addresses are kept on the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressRules {
    /// IPv4 addresses have global scope, even where that can make one the source of the node's traffic.
    pub global_scope: bool,
    /// Copies that kube-vip may have left on the node count as vipd's own.
    pub kube_vip_leftovers: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Announcer {
    Bgp(Bgp, Attributes),
    Table(RouteTable),
}

/// A router accepts one session from each node, so all groups have the same settings here, and share the sessions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bgp {
    pub local_as: u32,
    /// Without one, each session makes it from its own address.
    pub router_id: Option<Ipv4Addr>,
    /// Whole seconds, from 3 to 65535.
    pub hold_time: Duration,
    /// How long routers are asked to keep the routes of a lost session. Whole seconds, from 1 to 4095.
    pub graceful_restart: Option<Duration>,
    pub peers: Vec<BgpPeer>,
}

impl Bgp {
    pub const DEFAULT_HOLD_TIME: Duration = Duration::from_secs(9);
    /// The most that `--bgp-peer` may name, and the most that `bgp-peers` may give one node.
    pub const MAX_PEERS: usize = 16;

    pub fn sessions(&self) -> Vec<BgpSession> {
        let &Self { local_as, router_id, hold_time, graceful_restart, .. } = self;
        let session = |peer| BgpSession { local_as, router_id, hold_time, graceful_restart, peer };
        self.peers.iter().cloned().map(session).collect()
    }
}

/// All that one session depends on, so it stays up for as long as this is the same. The fields are those of [`Bgp`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BgpSession {
    pub local_as: u32,
    pub router_id: Option<Ipv4Addr>,
    pub hold_time: Duration,
    pub graceful_restart: Option<Duration>,
    pub peer: BgpPeer,
}

/// A session with one of `bgp-peers`. It carries only the Services' routes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedSession {
    pub name: String,
    pub session: BgpSession,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BgpPeer {
    /// `None` is an unnumbered peer: whichever router is at the other end of `link`.
    pub address: Option<IpAddr>,
    /// The session is bound to this link. Unnumbered and link-local peers always have one.
    pub link: Option<String>,
    pub port: u16,
    /// `None` accepts any AS.
    pub remote_as: Option<u32>,
    /// The TCP MD5 key, of 1 to 80 bytes.
    pub password: Option<Secret>,
    pub multihop: bool,
    pub source: Option<IpAddr>,
    pub next_hop_v4: Option<Ipv4Addr>,
    pub next_hop_v6: Option<Ipv6Addr>,
    pub bfd: Option<BfdTimes>,
}

impl BgpPeer {
    pub const PORT: u16 = 179;
    /// The kernel's `TCP_MD5SIG_MAXKEYLEN`.
    pub const MAX_PASSWORD: usize = 80;

    /// A directly connected peer in any AS, with no options.
    pub fn at(address: Option<IpAddr>, link: Option<String>) -> Self {
        Self {
            address,
            link,
            port: Self::PORT,
            remote_as: None,
            password: None,
            multihop: false,
            source: None,
            next_hop_v4: None,
            next_hop_v6: None,
            bfd: None,
        }
    }
}

/// The peer's name in logs, `status` and metrics.
impl fmt::Display for BgpPeer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.address, self.link.as_deref().unwrap_or_default()) {
            (None, link) => write!(out, "unnumbered:{link}"),
            (Some(IpAddr::V6(address)), link) if address.is_unicast_link_local() => write!(out, "{address}%{link}"),
            (Some(address), _) => write!(out, "{address}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BfdTimes {
    pub transmit: Duration,
    pub receive: Duration,
    /// The router declares the node down after missing this many packets. Never zero.
    pub multiplier: u8,
}

impl BfdTimes {
    pub const DEFAULT: Self =
        Self { transmit: Duration::from_millis(100), receive: Duration::from_millis(100), multiplier: 3 };
}

/// Which routers get a route, and what it carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertisement {
    pub recipients: Recipients,
    pub attributes: Arc<Attributes>,
}

/// A router gets the first that it is a recipient of, and no route if there is none.
pub type Advertisements = Arc<[Advertisement]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recipients {
    All,
    /// The routers of `--bgp-peer`.
    Configured,
    /// Each by its name in `bgp-peers`, or as `status` shows it.
    Named(Vec<String>),
}

/// What a route carries. The limits leave most of a BGP message for prefixes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// At most [`Self::MAX_COMMUNITIES`], as are the large ones.
    pub communities: Vec<u32>,
    pub large_communities: Vec<[u32; 3]>,
    /// Sent to iBGP peers only.
    pub local_preference: Option<u32>,
    pub med: Option<u32>,
    /// Further copies of the local AS, at most [`Self::MAX_PREPEND`]. Sent to eBGP peers only.
    pub prepend: u8,
}

impl Attributes {
    pub const MAX_COMMUNITIES: usize = 64;
    pub const MAX_PREPEND: u8 = 32;
}

/// Kernel routes, for a routing daemon on the node to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteTable {
    pub id: u32,
    /// The number that marks the routes as vipd's.
    pub protocol: u8,
    pub kind: RouteKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    Unicast,
    Local,
    Blackhole,
}
