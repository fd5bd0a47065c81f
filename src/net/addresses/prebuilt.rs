//! The VIPs of a group on a link. The requests are built before they are needed, so a takeover is one system call.

use std::io;
use std::time::Duration;

use super::{Addition, execute, put, remove, remove_leftovers};
use crate::net::netlink::{Batch, Netlink};
use crate::net::placement::Placement;

#[derive(Default)]
pub struct PrebuiltAddresses {
    take: Batch,
    refresh: Batch,
    release: Batch,
}

impl PrebuiltAddresses {
    /// The requests name no address but the placements' VIPs. Without a refresh, those expire after `lifetime`.
    pub fn new(placements: &[Placement], lifetime: Duration) -> Self {
        let mut requests = Self::default();
        for placement in placements {
            if let Some(link) = placement.link() {
                let addition = Addition::new(placement.vip, link, lifetime);
                put(&mut requests.take, addition, &placement.copies);
                put(&mut requests.refresh, addition, &[]);
                remove(&mut requests.release, placement.vip, link);
            }
            remove_leftovers(&mut requests.release, &placement.copies, placement.link());
        }
        requests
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
