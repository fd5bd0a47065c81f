//! Rule 14: the hosts that a node asks to learn whether its own port on a link works.
//!
//! A link's gateway is its witness. A LAN behind a pair of routers has none, and a standby knows no host there. So the
//! holder takes a few from its neighbour table, and names one in each of its frames.

use std::net::IpAddr;
use std::time::Duration;

use super::links::Links;
use crate::base::BootTime;
use crate::election::LinkIndex;
use crate::net::neighbours;

/// As many as a node asks in quick succession.
const PER_LINK: usize = 3;
const READ_EVERY: Duration = Duration::from_secs(5);

/// One link's witnesses. The first is asked next.
#[derive(Clone, Default)]
pub struct Witnesses {
    hosts: Vec<IpAddr>,
    /// The one whose answer the socket lets through.
    pub asked: Option<IpAddr>,
    next_read: BootTime,
}

impl Witnesses {
    pub fn add(&mut self, host: IpAddr) {
        if !self.hosts.contains(&host) {
            self.hosts.truncate(PER_LINK - 1);
            self.hosts.insert(0, host);
        }
    }

    /// The witness to name in the broadcast with this number.
    pub fn in_turn(&self, round: u8) -> Option<IpAddr> {
        self.hosts.get(usize::from(round).checked_rem(self.hosts.len())?).copied()
    }

    pub fn ask_next(&mut self) -> Option<IpAddr> {
        self.asked = Some(*self.hosts.first()?);
        self.hosts.rotate_left(1);
        self.asked
    }

    /// A host that has answered is asked first the next time.
    pub fn answered(&mut self, host: IpAddr) {
        self.hosts.sort_by_key(|known| *known != host);
    }
}

impl Links {
    /// Reads the neighbour table of each watched link that has no gateway, if that is due. Only the holder needs to.
    pub fn find_witnesses(&mut self, now: BootTime) {
        for link in LinkIndex::all().filter(|link| self.paths.layout.watched[link.position()] > 0) {
            let (Some(path), witnesses) = (self.paths.path(link), &mut self.witnesses[link.position()]) else {
                continue;
            };
            let Some(site) = path.usable_site().filter(|site| site.gateway.is_none()) else { continue };
            if now < witnesses.next_read {
                continue;
            }
            // If the table cannot be read, the known witnesses stay.
            let mut hosts = neighbours::hosts_on(site.index, path.first_vip.is_ipv6()).unwrap_or_default();
            hosts.retain(|host| !self.peer_macs.is_a_peers(host.mac) && !self.settings.ignore_macs.contains(&host.mac));
            hosts.retain(|host| self.placements.iter().all(|placement| placement.vip != host.address));
            hosts.iter().take(PER_LINK).rev().for_each(|host| witnesses.add(host.address));
            witnesses.next_read = now + if witnesses.hosts.is_empty() { READ_EVERY / 5 } else { READ_EVERY };
        }
    }
}
