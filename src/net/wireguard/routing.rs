//! Routes replies into a tunnel, and silences a tunnel whose daemon has stopped refreshing it (P2, P8).
//!
//! A link outlasts the daemon, and the kernel goes on sending its keepalives and handshakes. The peer sends to whoever
//! spoke last, so that would take the tunnel back from the next holder. Each tunnel therefore has a table and two rules:
//!
//! ```text
//! default dev wg0 metric 1                                     only on the holder, and it expires
//! blackhole default metric 2
//!
//! fwmark REPLY lookup TABLE                                    replies to the tunnel's clients
//! fwmark ENCRYPTED lookup TABLE suppress_prefixlength 0        the tunnel's own UDP packets
//! ```
//!
//! The second rule passes over the first route, so the packet goes on to the node's usual routes. It cannot pass over a
//! blackhole. Unlike a firewall rule, none of this is lost when the ruleset is flushed.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily::{self, Inet, Inet6};
use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rustix::io::Errno;

use crate::election::ADDRESS_LIFETIME;
use crate::net::addresses::{self, Addition};
use crate::net::netlink::{Batch, Netlink, attribute, number};
use crate::net::table::EXPIRING_ADDRESS;

/// Before the rules of the CNI plugins and of other VPNs.
const RULE_PRIORITY: u32 = 90;
/// An IPv4 route goes with its link's last address. An IPv6 route expires by itself, but WireGuard keeps a copy of the
/// route that it last used until some address goes. So the link has this one, which ends a second after the route.
const EXPIRING_ADDRESS6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x76));

pub struct Routing {
    pub(super) link: u32,
    /// No other tunnel on the node has this UDP port, so the marks and the table's number are made from it.
    pub(super) port: u16,
    families: &'static [AddressFamily],
    /// These are prebuilt, as an election's thread sends them.
    hold: Batch,
    release: Batch,
}

impl Routing {
    pub(super) fn new(link: u32, port: u16, has_ipv6: bool) -> Self {
        let families: &[_] = if has_ipv6 { &[Inet, Inet6] } else { &[Inet] };
        let mut routing = Self { link, port, families, hold: Batch::default(), release: Batch::default() };
        routing.hold = routing.requests_to_hold(ADDRESS_LIFETIME);
        for &family in families {
            let route = routing.route_into_tunnel(family);
            routing.release.push(libc::RTM_DELROUTE, 0, &route);
            addresses::remove(&mut routing.release, expiring_address(family), link);
        }
        routing
    }

    /// The low half of a mark avoids the bits that kube-proxy, Cilium and Amazon's CNI act on.
    pub(super) fn reply_mark(&self) -> u32 {
        u32::from(self.port) << 16 | 0x76
    }

    pub(super) fn encrypted_mark(&self) -> u32 {
        u32::from(self.port) << 16 | 0x75
    }

    fn table(&self) -> u32 {
        7446 << 16 | u32::from(self.port)
    }

    /// Lets the tunnel carry traffic for this long.
    pub fn hold(&self, lifetime: Duration, netlink: &Netlink) -> io::Result<()> {
        let unusual = (lifetime != ADDRESS_LIFETIME).then(|| self.requests_to_hold(lifetime));
        netlink.execute(unusual.as_ref().unwrap_or(&self.hold), |_, _| false)
    }

    /// When it returns, the tunnel sends nothing more.
    pub fn release(&self, netlink: &Netlink) -> io::Result<()> {
        addresses::execute(netlink, &self.release)
    }

    /// Whether some vipd on this node holds the tunnel.
    pub(super) fn has_route(&self, netlink: &Netlink) -> bool {
        let mut request = RouteMessage::default();
        (request.header.address_family, request.header.destination_prefix_length) = (Inet, 32);
        // Any address that is not the node's own will do.
        let anywhere = IpAddr::from(Ipv4Addr::new(198, 51, 100, 0));
        request.attributes =
            vec![RouteAttribute::Destination(anywhere.into()), RouteAttribute::Mark(self.reply_mark())];
        let mut buffer = [0; 512];
        let attributes = netlink.get(libc::RTM_GETROUTE, &request, &mut buffer).ok().and_then(|route| route.get(12..));
        attributes.and_then(|attributes| number(attribute(attributes, libc::RTA_OIF)?)) == Some(self.link)
    }

    /// Adds the rules and the blackhole, if they are missing.
    pub(super) fn install(&self, netlink: &Netlink) -> io::Result<()> {
        let batch =
            self.lasting_parts(self.families, [libc::RTM_NEWROUTE, libc::RTM_NEWRULE], NLM_F_CREATE | NLM_F_EXCL);
        netlink.execute(&batch, |_, error| error == Errno::EXIST)
    }

    /// It covers both families, as earlier settings may have had IPv6.
    pub(super) fn uninstall(&self, netlink: &Netlink) -> io::Result<()> {
        self.release(netlink)?;
        let batch = self.lasting_parts(&[Inet, Inet6], [libc::RTM_DELROUTE, libc::RTM_DELRULE], 0);
        netlink.execute(&batch, |_, error| {
            matches!(error, Errno::SRCH | Errno::NOENT | Errno::AFNOSUPPORT | Errno::OPNOTSUPP)
        })
    }

    fn lasting_parts(&self, families: &[AddressFamily], [for_route, for_rule]: [u16; 2], flags: u16) -> Batch {
        let mut batch = Batch::default();
        for &family in families {
            batch.push(for_route, flags, &self.default_route(family, RouteType::BlackHole, 2));
            batch.push(for_rule, flags, &self.rule(family, self.reply_mark()));
            let mut for_encrypted = self.rule(family, self.encrypted_mark());
            for_encrypted.attributes.push(RuleAttribute::SuppressPrefixLen(0));
            batch.push(for_rule, flags, &for_encrypted);
        }
        batch
    }

    fn requests_to_hold(&self, lifetime: Duration) -> Batch {
        let mut batch = Batch::default();
        for &family in self.families {
            let address = Addition::new(expiring_address(family), self.link, lifetime);
            addresses::put(&mut batch, Addition { scope: AddressScope::Host, ..address }, &[]);
            let mut route = self.route_into_tunnel(family);
            let seconds = lifetime.as_secs().saturating_sub(1) as u32;
            route.attributes.extend((family == Inet6).then_some(RouteAttribute::Expires(seconds)));
            batch.push(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &route);
        }
        batch
    }

    fn route_into_tunnel(&self, family: AddressFamily) -> RouteMessage {
        let mut route = self.default_route(family, RouteType::Unicast, 1);
        route.header.scope = RouteScope::Link;
        route.attributes.push(RouteAttribute::Oif(self.link));
        route
    }

    fn default_route(&self, family: AddressFamily, kind: RouteType, metric: u32) -> RouteMessage {
        let mut route = RouteMessage::default();
        (route.header.address_family, route.header.kind, route.header.protocol) = (family, kind, RouteProtocol::Kernel);
        route.attributes = vec![RouteAttribute::Table(self.table()), RouteAttribute::Priority(metric)];
        route
    }

    /// systemd-networkd removes other programs' rules and routes when it starts, unless they are marked as the kernel's.
    fn rule(&self, family: AddressFamily, mark: u32) -> RuleMessage {
        let mut rule = RuleMessage::default();
        (rule.header.family, rule.header.action) = (family, RuleAction::ToTable);
        rule.attributes = vec![
            RuleAttribute::Priority(RULE_PRIORITY),
            RuleAttribute::FwMark(mark),
            RuleAttribute::Table(self.table()),
            RuleAttribute::Protocol(RouteProtocol::Kernel),
        ];
        rule
    }
}

fn expiring_address(family: AddressFamily) -> IpAddr {
    if family == Inet { EXPIRING_ADDRESS } else { EXPIRING_ADDRESS6 }
}
