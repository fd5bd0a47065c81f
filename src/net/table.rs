//! Announces VIPs as kernel routes, for BIRD or FRR on the node to export.
//!
//! A route has no lifetime of its own, so it goes through a tap link that exists only while vipd has it open (P8).
//! For a vipd that is frozen and not dead, IPv6 routes expire, and IPv4 routes go with the link's expiring address.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};
use rustix::io::Errno;
use tracing::warn;

use super::addresses::{self, Addition};
use super::netlink::{Batch, Netlink, PER_CALL};
use super::socket::close_in_background;
use super::topology::routes;
use crate::config::{RouteKind, RouteTable};
use crate::net::sys;

/// It takes its link's IPv4 routes with it when it expires. No routing daemon exports a loopback address. Its host scope keeps the kernel from
/// choosing it as a packet's source.
pub(super) const EXPIRING_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 118, 0, 1));
/// How long the routes wait for a spare to replace them.
const REPLACED_WITHIN: Duration = Duration::from_secs(3);

pub struct Table {
    settings: RouteTable,
    /// The addresses that may have routes.
    vips: BTreeSet<IpAddr>,
    netlink: Netlink,
    /// The open device and its link's index, from the first route on. Closing it blocks for tens of milliseconds.
    tap: Option<(File, u32)>,
    /// Why there is no tap link, so that the routes would outlive a killed vipd.
    tap_error: Option<String>,
}

impl Table {
    /// How long the routes outlast the last [`Table::add`].
    pub const LIFETIME: Duration = Duration::from_secs(9);

    pub fn open(settings: RouteTable, vips: &[IpAddr]) -> io::Result<Self> {
        Ok(Self {
            settings,
            vips: vips.iter().copied().collect(),
            netlink: Netlink::route()?,
            tap: None,
            tap_error: None,
        })
    }

    pub fn settings(&self) -> RouteTable {
        self.settings
    }

    /// Whether the routes go through the tap link, and so end with this process.
    pub fn has_tap_link(&self) -> bool {
        self.tap.is_some()
    }

    /// Adds the routes, or renews them. `fallback` is the link that they go through if there can be no tap link.
    pub fn add(&mut self, vips: &[IpAddr], fallback: u32) -> io::Result<()> {
        self.vips.extend(vips);
        vips.chunks(PER_CALL).try_for_each(|vips| self.add_few(vips, fallback))
    }

    fn add_few(&mut self, vips: &[IpAddr], fallback: u32) -> io::Result<()> {
        let mut batch = Batch::default();
        if self.tap.is_none() && self.tap_error.is_none() {
            match self.open_tap() {
                Ok(tap) => self.tap = Some(tap),
                Err(why) => warn!("the routes will stay if vipd is killed: {}", self.tap_error.insert(why)),
            }
        }
        let tap = self.tap.as_ref().map(|(_, link)| *link);
        if let Some(link) = tap {
            // Without ARP, no other group takes it for a link to the network.
            let up = (libc::IFF_UP | libc::IFF_NOARP) as u32;
            batch.push_bytes(libc::RTM_SETLINK, 0, [0, link, up, up].map(u32::to_ne_bytes).as_flattened());
            let address =
                Addition { scope: AddressScope::Host, ..Addition::new(EXPIRING_ADDRESS, link, Self::LIFETIME) };
            addresses::put(&mut batch, address, &[]);
        }
        for &vip in vips {
            let mut route = self.route(vip);
            (route.header.kind, route.header.scope) = match self.settings.kind {
                RouteKind::Unicast => (RouteType::Unicast, RouteScope::Link),
                RouteKind::Local => (RouteType::Local, RouteScope::Host),
                RouteKind::Blackhole => (RouteType::BlackHole, RouteScope::Universe),
            };
            if self.settings.kind != RouteKind::Blackhole {
                route.attributes.push(RouteAttribute::Oif(tap.unwrap_or(fallback)));
            }
            if vip.is_ipv6() {
                route.attributes.push(RouteAttribute::Expires(Self::LIFETIME.as_secs() as u32));
            }
            batch.push(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &route);
        }
        // If somebody has deleted the link, the next attempt makes another.
        let is_gone = |error: &io::Error| error.raw_os_error() == Some(libc::ENODEV);
        self.netlink
            .execute(&batch, |_, _| false)
            .inspect_err(|error| close_in_background(self.tap.take_if(|_| is_gone(error))))
    }

    /// Removes the VIPs' routes that have this protocol number, whichever run of vipd or kube-vip added them.
    pub fn remove(&mut self, vips: &[IpAddr]) -> io::Result<()> {
        vips.iter().for_each(|vip| _ = self.vips.remove(vip));
        // Closing the link removes the routes too, but IPv4 does not tell the routing daemon, so it is the last resort.
        self.remove_through(None, vips).inspect_err(|_| close_in_background(self.tap.take_if(|_| self.vips.is_empty())))
    }

    pub fn vips(&self) -> Vec<IpAddr> {
        self.vips.iter().copied().collect()
    }

    /// Blocks until another vipd has replaced the routes with its own. If that takes too long, removes them.
    pub fn wait_until_replaced(tables: Vec<Self>) {
        let deadline = Instant::now() + REPLACED_WITHIN;
        for table in &tables {
            let Some((_, link)) = table.tap else { continue };
            while Instant::now() < deadline
                && routes::any_through(link, table.settings.id, table.settings.protocol).unwrap_or(true)
            {
                sleep(Duration::from_millis(100));
            }
            if let Err(error) = table.remove_through(Some(link), &table.vips()) {
                warn!("cannot remove the routes that the spare did not take over: {error}");
            }
        }
    }

    /// With a link, only the routes that go through it are removed.
    fn remove_through(&self, link: Option<u32>, vips: &[IpAddr]) -> io::Result<()> {
        vips.chunks(PER_CALL).try_for_each(|vips| {
            let mut batch = Batch::default();
            for &vip in vips {
                let mut route = self.route(vip);
                route.attributes.extend(link.map(RouteAttribute::Oif));
                batch.push(libc::RTM_DELROUTE, 0, &route);
            }
            self.netlink.execute(&batch, |_, error| matches!(error, Errno::SRCH | Errno::NOENT))
        })
    }

    fn open_tap(&self) -> Result<(File, u32), String> {
        if self.settings.kind == RouteKind::Blackhole {
            return Err("a blackhole route cannot be tied to a link".into());
        }
        let device = File::options().read(true).write(true).open("/dev/net/tun");
        let tap = device.and_then(|device| sys::create_tap(&device, c"vipd%d").map(|link| (device, link)));
        tap.map_err(|error| format!("cannot use /dev/net/tun: {error}"))
    }

    /// As it stands, it matches a route of any type, scope and link.
    fn route(&self, vip: IpAddr) -> RouteMessage {
        let mut route = RouteMessage::default();
        (route.header.address_family, route.header.destination_prefix_length) =
            if vip.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        route.header.protocol = self.settings.protocol.into();
        route.header.scope = RouteScope::NoWhere;
        route.attributes = vec![RouteAttribute::Destination(vip.into()), RouteAttribute::Table(self.settings.id)];
        route
    }
}

#[cfg(test)]
mod in_a_namespace {
    use super::*;
    use crate::net::sandbox::{self, ip};

    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn the_tap_links_address_is_not_the_source_of_an_unnumbered_nodes_traffic() {
        sandbox::enter();
        let settings = RouteTable { id: 198, protocol: 248, kind: RouteKind::Unicast };
        let mut table = Table::open(settings, &[]).unwrap();
        table.add(&[[203, 0, 113, 1].into()], 1).unwrap();
        assert!(table.has_tap_link());

        // The kernel looks for a source on the older links first.
        ip("link add name eth0 up type veth peer name own");
        ip("link set dev own up");
        ip("address add 192.0.2.11/32 dev own");
        ip("route add default dev eth0");
        let route = ip("route get 198.51.100.1");
        assert!(route.contains("src 192.0.2.11"), "{route}");
    }
}
