//! Finds the addresses that are in use around this node: its own, its gateways, and the VIPs of vipd groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::listener::{self, MAX_FRAME_LEN, Receiver};
use super::placement::View;
use super::socket::close_in_background;
use super::topology::Topology;
use crate::election::Role;
use crate::net::bpf::{Field, Filter};
use crate::wire::frame::{self, Kind, MARKER_OPTION};
use crate::wire::marker;

/// The most frames read from one socket in one call. It is more than the socket holds.
const BUDGET: usize = 1024;
/// The kernel doubles it, and then has room for about 600 frames.
const RECEIVE_BUFFER: usize = 256 * 1024;
const MAX_SOCKETS: usize = 64;

/// It only listens. Call [`Self::update`] when the topology has changed, and [`Self::take_vips`] a few times a second.
#[derive(Default)]
pub struct Survey {
    segments: BTreeMap<SegmentId, Segment>,
    /// The largest [`Report::slowdown`](crate::election::Report::slowdown) of a holder.
    pub slowdown: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SegmentId {
    link: u32,
    ipv6: bool,
}

/// One family on a link where the node has an address.
struct Segment {
    link_name: String,
    own: IpAddr,
    subnets: BTreeSet<IpNet>,
    /// `None` if it could not be opened, or there are too many.
    marked_frames: Option<Receiver>,
}

impl Survey {
    pub fn update(&mut self, topology: &Topology) {
        let mut old = std::mem::take(&mut self.segments);
        for link in topology.links.values().filter(|link| link.has_neighbours()) {
            for ipv6 in [false, true] {
                let view = View::of_family(ipv6, topology);
                let Some(own) = view.site(link, None).and_then(|site| site.own) else { continue };
                let subnets = view.subnets(link).collect();
                let id = SegmentId { link: link.index, ipv6 };
                let has_room = self.segments.len() < MAX_SOCKETS;
                let open = || has_room.then(|| Receiver::open(id.link, ipv6, filter(id), RECEIVE_BUFFER).ok())?;
                let marked_frames = old.remove(&id).and_then(|segment| segment.marked_frames).or_else(open);
                self.segments.insert(id, Segment { link_name: link.name.clone(), own, subnets, marked_frames });
            }
        }
        close_in_background(old.into_values());
    }

    pub fn own_addresses(&self) -> BTreeSet<IpAddr> {
        self.segments.values().map(|segment| segment.own).collect()
    }

    pub fn subnets(&self) -> impl Iterator<Item = &IpNet> {
        self.segments.values().flat_map(|segment| &segment.subnets)
    }

    /// A subnet of two addresses has none (RFC 3021).
    pub fn broadcasts(&self) -> BTreeSet<IpAddr> {
        self.subnets().filter(|net| net.addr().is_ipv4() && net.prefix_len() < 31).map(IpNet::broadcast).collect()
    }

    /// The VIPs that this node holds, and those that other holders have probed for since the last call.
    ///
    /// Pods can send any frame to a CNI's bridge. So a link is believed only about its own subnets, unless it has a
    /// default route or is the one named by `interface`.
    pub fn take_vips(&mut self, interface: Option<&str>, topology: &Topology) -> BTreeSet<IpAddr> {
        let local = topology.links.values().flat_map(|link| &link.addresses).filter(|it| it.is_vipds());
        let mut vips = BTreeSet::from_iter(local.map(|address| address.net.addr()));
        let mut buffer = [0; MAX_FRAME_LEN];
        for (id, segment) in &self.segments {
            let Some(socket) = &segment.marked_frames else { continue };
            let is_uplink = interface == Some(&segment.link_name)
                || topology.default_routes.iter().any(|route| route.link == id.link);
            for (vip, slowdown) in (0..BUDGET).map_while(|_| socket.receive(&mut buffer).map(holders_probe)).flatten() {
                if is_uplink || segment.subnets.iter().any(|net| net.contains(&vip)) {
                    vips.insert(vip);
                    self.slowdown = self.slowdown.max(slowdown);
                }
            }
        }
        vips
    }
}

/// The VIP and the slowdown in a holder's probe. Any other node may be asking about an address that it was given by mistake.
fn holders_probe(frame: &[u8]) -> Option<(IpAddr, u8)> {
    let heard = frame::parse(frame)?;
    let Kind::Question { about, marker: Some(marker), .. } = heard.kind else { return None };
    (marker.message.report.role == Role::Holder && about != heard.sender.address)
        .then_some((about, marker.message.report.slowdown))
}

fn filter(SegmentId { link, ipv6 }: SegmentId) -> Filter {
    let mut filter = listener::arriving_on(link);
    let magic = u32::from(u16::from_be_bytes(marker::MAGIC));
    if ipv6 {
        filter.drop_unless(Field::Byte(listener::IPV6_NEXT_HEADER), libc::IPPROTO_ICMPV6 as u32).accept_if(&[
            (Field::Byte(listener::NDP_MARKER_OPTION), MARKER_OPTION.into()),
            (Field::Half(listener::NDP_MARKER_OPTION + 2), magic),
        ]);
    } else {
        filter.accept_if(&[(Field::Half(listener::ARP_MARKER), magic)]);
    }
    filter
}
