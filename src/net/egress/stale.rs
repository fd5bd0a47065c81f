//! Decides which tracked connections must go. A connection keeps the source that its first packet was given, so a
//! steady flow would otherwise never follow the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::base::egress::{Flush, Rules, is_in};
use crate::net::conntrack::Entry;

pub struct Review<'a> {
    pub rules: &'a Rules,
    /// The addresses that new connections are given.
    pub active: &'a BTreeSet<IpAddr>,
    /// The addresses that a connection may have only by an active rule.
    pub judged: &'a BTreeSet<IpAddr>,
    pub flushes: &'a BTreeMap<IpAddr, Arc<Flush>>,
}

impl Review<'_> {
    pub fn is_stale(&self, entry: &Entry) -> bool {
        let (source, seen_as) = (entry.original.source.ip(), entry.reply.destination.ip());
        let is_wrong = || match self.address_for(entry) {
            Some(address) => seen_as != address,
            None => seen_as != source && self.judged.contains(&seen_as),
        };
        self.is_flushed(entry) || !entry.has_dnat() && is_wrong()
    }

    /// What the kernel's rules would give the connection if it began now.
    fn address_for(&self, Entry { original, reply, protocol, .. }: &Entry) -> Option<IpAddr> {
        let to = reply.source;
        let mut active = self.rules.translations.iter().filter(|it| self.active.contains(&it.address));
        let first = active
            .find(|it| it.pods.contains(&original.source.ip()) && it.filter.covers(*protocol, to.ip(), to.port()))?;
        let is_inside = [to, original.destination].iter().any(|it| is_in(&self.rules.cluster, it.ip()));
        (!is_inside).then_some(first.address)
    }

    fn is_flushed(&self, entry @ Entry { original, protocol, .. }: &Entry) -> bool {
        let port = original.destination.port();
        let from = self.flushes.get(&original.source.ip()).map(|flush| &flush.from_address);
        let to = self.flushes.get(&original.destination.ip()).map(|flush| &flush.to_address);
        from.into_iter().chain(to).any(|ports| ports.covers(*protocol, port)) && !entry.admits_a_tickle()
    }
}
