//! The servers that the cluster lists, and those that it listed lately.
//!
//! A server leaves the list while it restarts, and a cluster that shuts down ends with an empty one. So a server is
//! forgotten only when the cluster has not listed it for a long time.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::Source;

const MAX_MEMBERS: usize = 32;
const FORGET_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Members {
    listed: Vec<SocketAddr>,
    /// Each with the time at which it was first missed, the latest first.
    former: Vec<(SocketAddr, Instant)>,
}

impl Members {
    pub fn all(&self) -> impl Iterator<Item = (SocketAddr, Source)> {
        let listed = self.listed.iter().map(|address| (*address, Source::Cluster));
        listed.chain(self.former.iter().map(|(address, _)| (*address, Source::Cache)))
    }

    pub fn remember(&mut self, addresses: &[SocketAddr], now: Instant) {
        for &address in addresses.iter().filter(|address| can_be_dialled(address)) {
            if self.all().count() < MAX_MEMBERS && self.all().all(|(known, _)| known != address) {
                self.former.push((address, now));
            }
        }
    }

    /// Takes the cluster's whole list.
    pub fn set_listed(&mut self, list: &[SocketAddr], now: Instant) {
        let mut list: Vec<_> = list.iter().copied().filter(can_be_dialled).collect();
        list.sort();
        list.dedup();
        list.truncate(MAX_MEMBERS);
        let before = std::mem::replace(&mut self.listed, list);
        self.former.splice(..0, before.into_iter().map(|address| (address, now)));
        let is_missed = |since: Instant| self.listed.is_empty() || now - since < FORGET_AFTER;
        self.former.retain(|(address, since)| !self.listed.contains(address) && is_missed(*since));
        self.former.truncate(MAX_MEMBERS - self.listed.len());
    }
}

fn can_be_dialled(address: &SocketAddr) -> bool {
    address.port() != 0 && !address.ip().is_unspecified() && !address.ip().is_multicast()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(number: u8) -> SocketAddr {
        ([192, 0, 2, number], 6443).into()
    }

    #[test]
    fn a_server_is_forgotten_only_when_the_cluster_has_long_done_without_it() {
        let (mut members, start) = (Members::default(), Instant::now());
        members.set_listed(&[server(1), server(2)], start);
        members.set_listed(&[server(2)], start);
        members.set_listed(&[], start + FORGET_AFTER);
        assert_eq!(Vec::from_iter(members.all()), [(server(2), Source::Cache), (server(1), Source::Cache)]);
        members.set_listed(&[server(3)], start + FORGET_AFTER);
        assert_eq!(Vec::from_iter(members.all()), [(server(3), Source::Cluster), (server(2), Source::Cache)]);
    }

    #[test]
    fn the_oldest_make_room_when_machines_keep_being_replaced() {
        let (mut members, now) = (Members::default(), Instant::now());
        (1..=200).for_each(|number| members.set_listed(&[server(number), ([0; 4], 6443).into()], now));
        assert!(members.all().map(|(address, _)| address).eq((169..=200).rev().map(server)));
    }
}
