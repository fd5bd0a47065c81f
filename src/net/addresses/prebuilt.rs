//! The VIPs of a group on a link. The requests are built before they are needed, so a takeover is one system call.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::subnets::{self, SubnetRoute};
use super::{Addition, execute, promote_secondaries, put, remove_leftovers, remove_net};
use crate::net::netlink::{Batch, Netlink};
use crate::net::placement::{Placement, Spot};
use crate::wire::octets;

#[derive(Default)]
pub struct PrebuiltAddresses {
    take: Batch,
    refresh: Batch,
    release: Batch,
}

impl PrebuiltAddresses {
    /// The requests name no address but the placements' VIPs. Without a refresh, those expire after `lifetime`.
    pub fn new(placements: &[Placement], lifetime: Duration) -> Self {
        let (mut requests, mut subnets) = (Self::default(), BTreeMap::new());
        for placement in placements {
            let mut leftovers = &placement.copies[..];
            for spot in placement.spots() {
                let prefix_len = spot.net(placement.vip).prefix_len();
                let addition = Addition { prefix_len, ..Addition::new(placement.vip, spot.link, lifetime) };
                put(&mut requests.take, addition, std::mem::take(&mut leftovers));
                put(&mut requests.refresh, addition, &[]);
                if let Spot { link, subnet: Some(subnet) } = spot {
                    subnets.entry((link, subnet)).or_insert(placement.vip);
                }
            }
        }
        for ((link, subnet), first_vip) in subnets {
            requests.bring_subnet(link, subnet, first_vip, lifetime);
        }
        // The first IPv4 address of a subnet goes last, so that the kernel need not promote each of the others in turn.
        for placement in placements.iter().rev() {
            placement.spots().for_each(|spot| remove_net(&mut requests.release, spot.net(placement.vip), spot.link));
            remove_leftovers(&mut requests.release, &placement.copies, placement.link());
        }
        requests
    }

    fn bring_subnet(&mut self, link: u32, subnet: IpNet, first_vip: IpAddr, lifetime: Duration) {
        if first_vip.is_ipv4() {
            // The address has the prefix, so the kernel adds the route. When the subnet's first address goes, the kernel
            // must not remove the others with it: they may be another group's, or the node's own.
            promote_secondaries(&mut self.take, link, true);
            promote_secondaries(&mut self.release, link, true);
        } else {
            // The kernel's own route for an IPv6 prefix would outlast a release, and be shared by all groups.
            let [.., high, low] = octets(first_vip);
            let route =
                SubnetRoute { subnet, link, metric: subnets::METRIC + 2 + u32::from(u16::from_be_bytes([high, low])) };
            route.put(&mut self.take, first_vip, lifetime);
            route.put(&mut self.refresh, first_vip, lifetime);
            route.remove(&mut self.release);
        }
    }

    pub fn take(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.take)
    }

    pub fn refresh(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.refresh)
    }

    pub fn release(&self, netlink: &Netlink) -> io::Result<()> {
        execute(netlink, &self.release)
    }
}
