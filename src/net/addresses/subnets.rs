//! Routes to the subnets that addresses bring to their links. Each ends with its address, also when vipd dies (P8).

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};

use crate::net::netlink::Batch;
use crate::net::topology::ADDRESS_MARK;

/// The lowest metric of these routes. It is above those that the kernel and network managers give to a link's subnets.
pub const METRIC: u32 = crate::net::topology::SUBNET_METRIC;

#[derive(Clone, Copy)]
pub struct SubnetRoute {
    pub subnet: IpNet,
    pub link: u32,
    /// It tells one owner's route from another's to the same subnet.
    pub metric: u32,
}

impl SubnetRoute {
    /// Adds or renews it. An IPv4 route goes when its `source` does, and an IPv6 route after `lifetime`.
    pub fn put(self, batch: &mut Batch, source: IpAddr, lifetime: Duration) {
        let mut message = self.message();
        message.attributes.push(RouteAttribute::PrefSource(source.into()));
        let seconds = lifetime.as_secs().clamp(1, (u32::MAX - 1).into()) as u32;
        message.attributes.extend(source.is_ipv6().then_some(RouteAttribute::Expires(seconds)));
        batch.push(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &message);
    }

    pub fn remove(self, batch: &mut Batch) {
        batch.push(libc::RTM_DELROUTE, 0, &self.message());
    }

    fn message(self) -> RouteMessage {
        let mut message = RouteMessage::default();
        let header = &mut message.header;
        header.address_family = if self.subnet.addr().is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
        header.destination_prefix_length = self.subnet.prefix_len();
        (header.table, header.kind, header.scope) = (libc::RT_TABLE_MAIN, RouteType::Unicast, RouteScope::Link);
        header.protocol = ADDRESS_MARK.into();
        message.attributes = vec![
            RouteAttribute::Destination(self.subnet.addr().into()),
            RouteAttribute::Oif(self.link),
            RouteAttribute::Priority(self.metric),
        ];
        message
    }
}
