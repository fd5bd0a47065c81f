//! Keeps the latest entry of each place, and presents them to the election as one record.
//!
//! kube-vip moved its Lease, and renamed its etcd election, in v1.1.0. The places in use are those that are live,
//! or else those that were live last. With a single place none of that matters.

use std::hash::{DefaultHasher, Hash, Hasher};

use tokio::time::Instant;

use super::backend::{Entry, Place};
use crate::election::{Owner, Record};

pub struct Ledger<Basis> {
    pages: Vec<Page<Basis>>,
    /// Counts the changes to any place.
    revision: u64,
}

struct Page<Basis> {
    /// `None` before the first read, and while this place may not be read.
    entry: Option<Entry<Basis>>,
    /// When a renewal was last seen. An entry's own times come from another node's clock, and prove nothing.
    renewed: Option<Instant>,
}

impl<Basis> Ledger<Basis> {
    pub fn new(places: usize) -> Self {
        Self { pages: (0..places).map(|_| Page { entry: None, renewed: None }).collect(), revision: 0 }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn entry(&self, place: Place) -> Option<&Entry<Basis>> {
        self.pages[place].entry.as_ref()
    }

    /// Takes the result of a read or a write, and says whether it was news. It is believed even if its revision
    /// is lower than the last, as it is after the store is restored from a backup.
    pub fn set(&mut self, place: Place, entry: Option<Entry<Basis>>, now: Instant) -> bool {
        let page = &mut self.pages[place];
        if let (Some(old), Some(new)) = (&page.entry, &entry)
            && old.renewal != new.renewal
        {
            page.renewed = Some(now);
        }
        let identity = |entry: &Entry<Basis>| (entry.written, entry.renewal, entry.term);
        let changed = page.entry.as_ref().map(identity) != entry.as_ref().map(identity);
        page.entry = entry;
        self.revision += u64::from(changed);
        changed
    }

    /// Takes an entry from a watch, unless a read or a write has overtaken it, and says whether it was news.
    pub fn offer(&mut self, place: Place, entry: Entry<Basis>, now: Instant) -> bool {
        // In etcd, a renewal adds no revision.
        let is_renewal = |known: &Entry<Basis>| entry.written == known.written && entry.renewal > known.renewal;
        let fresh = self.entry(place).is_some_and(|known| entry.as_of > known.as_of || is_renewal(known));
        fresh && self.set(place, Some(entry), now)
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = (Place, &Entry<Basis>)> {
        self.pages.iter().enumerate().filter_map(|(place, page)| Some((place, page.entry.as_ref()?)))
    }

    /// The places that a write goes to, in the order that every node uses.
    pub fn in_use(&self, now: Instant) -> Vec<(Place, &Entry<Basis>)> {
        let live_at = |time: Instant| {
            move |(place, entry): &(Place, &Entry<Basis>)| {
                let renewed_within = |duration| self.pages[*place].renewed.is_some_and(|at| time - at < duration);
                entry.holder.is_some() && entry.duration.is_none_or(renewed_within)
            }
        };
        let mut chosen: Vec<_> = self.entries().filter(live_at(now)).collect();
        if chosen.is_empty()
            && let Some(last @ (place, _)) = self.entries().rev().max_by_key(|(_, entry)| entry.written)
        {
            // Standbys may be waiting at any place that was live to the end.
            chosen.extend(self.pages[place].renewed.into_iter().flat_map(|end| self.entries().filter(live_at(end))));
            chosen.push(last);
        }
        // A vipd that held both places goes on holding both, after a restart or an outage too.
        let held_together = |a: &Entry<Basis>, b: &Entry<Basis>| {
            matches!((a.owner, b.owner), (Owner::Vipd(_), Owner::Vipd(_))) && a.term.abs_diff(b.term) <= 1
        };
        self.entries()
            .filter(|(place, entry)| chosen.iter().any(|(used, other)| used == place || held_together(entry, other)))
            .collect()
    }

    /// The record, and its holder's name. Of two holders, it names the one that vipd may least overwrite.
    pub fn record(&self, now: Instant) -> Option<(Record, Option<&str>)> {
        let in_use = self.in_use(now);
        let (_, lead) = in_use.iter().max_by_key(|(_, entry)| {
            (entry.owner == Owner::Foreign, entry.owner == Owner::SameName, entry.term, entry.written)
        })?;
        let mut renewal = DefaultHasher::new();
        self.entries().for_each(|(_, entry)| entry.renewal.hash(&mut renewal));
        let rival = |entry: &Entry<Basis>| matches!(entry.owner, Owner::Vipd(_)) && lead.owner == Owner::Foreign;
        // The places count their terms apart, yet a stranger who wins one of them has come after the vipd in the other.
        let term = self.entries().map(|(_, entry)| entry.term.saturating_add(rival(entry).into())).max()?;
        let duration = lead.duration.and(in_use.iter().filter_map(|(_, entry)| entry.duration).max());
        let record = Record { revision: self.revision, renewal: renewal.finish(), owner: lead.owner, term, duration };
        Some((record, lead.holder.as_deref()))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::time::Duration;

    use super::*;

    const NEWER: Place = 0;
    const OLDER: Place = 1;
    const VIPD: Owner = Owner::Vipd(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 11)));
    const DURATION: Duration = Duration::from_secs(15);

    fn entry(written: u64, owner: Owner, term: u64) -> Entry<()> {
        let holder = (owner != Owner::Released).then(|| "node".into());
        Entry { as_of: written, written, renewal: written, owner, holder, term, duration: Some(DURATION), basis: () }
    }

    fn ledger_of(newer: Entry<()>, older: Entry<()>) -> (Ledger<()>, Instant) {
        let (mut ledger, now) = (Ledger::new(2), Instant::now());
        ledger.set(NEWER, Some(newer), now);
        ledger.set(OLDER, Some(older), now);
        (ledger, now)
    }

    fn places(ledger: &Ledger<()>, now: Instant) -> Vec<Place> {
        ledger.in_use(now).into_iter().map(|(place, _)| place).collect()
    }

    #[test]
    fn a_watch_never_takes_the_record_back_but_a_read_of_a_restored_store_does() {
        let (mut ledger, now) = ledger_of(entry(9, VIPD, 2), Entry::absent(9));
        assert!(!ledger.offer(NEWER, entry(8, Owner::Foreign, 1), now));
        assert_eq!(ledger.record(now).unwrap().0.owner, VIPD);
        assert!(ledger.set(NEWER, Some(entry(3, Owner::Foreign, 1)), now));
        assert_eq!(ledger.record(now).unwrap().0.owner, Owner::Foreign);
    }

    #[test]
    fn with_neither_live_the_one_written_last_is_used_and_else_the_newer_place() {
        let (ledger, now) = ledger_of(Entry::absent(1), Entry::absent(1));
        assert_eq!(places(&ledger, now), [NEWER]);
        let (ledger, now) = ledger_of(entry(5, Owner::Foreign, 0), entry(7, Owner::Released, 0));
        assert_eq!(places(&ledger, now), [OLDER]);
    }

    #[test]
    fn an_abandoned_lease_does_not_hide_the_holder() {
        let (ledger, now) = ledger_of(entry(90, VIPD, 3), entry(7, Owner::Foreign, 1));
        assert_eq!((places(&ledger, now), ledger.record(now).unwrap().0.owner), (vec![NEWER], VIPD));
    }

    #[test]
    fn a_stranger_in_either_place_is_a_later_holder_until_it_stops_renewing() {
        let (mut ledger, now) = ledger_of(entry(5, VIPD, 4), Entry::absent(5));
        ledger.offer(OLDER, entry(6, Owner::Foreign, 0), now);
        ledger.offer(NEWER, entry(7, VIPD, 4), now);
        let (record, _) = ledger.record(now).unwrap();
        assert_eq!((places(&ledger, now), record.owner, record.term), (vec![NEWER, OLDER], Owner::Foreign, 5));

        let later = now + DURATION;
        ledger.offer(NEWER, entry(8, VIPD, 4), later);
        assert_eq!((places(&ledger, later), ledger.record(later).unwrap().0.owner), (vec![NEWER], VIPD));
    }

    #[test]
    fn two_leases_that_expire_together_are_taken_together() {
        let (mut ledger, now) = ledger_of(entry(5, Owner::Foreign, 0), entry(6, Owner::Foreign, 0));
        ledger.offer(NEWER, entry(7, Owner::Foreign, 0), now);
        ledger.offer(OLDER, entry(8, Owner::Foreign, 0), now + DURATION / 2);
        assert_eq!(places(&ledger, now + 2 * DURATION), [NEWER, OLDER]);
        ledger.offer(OLDER, entry(9, Owner::Foreign, 0), now + DURATION);
        assert_eq!(places(&ledger, now + 3 * DURATION), [OLDER]);
    }

    #[test]
    fn both_places_stay_in_use_once_vipd_holds_both() {
        let (ledger, now) = ledger_of(entry(5, VIPD, 4), entry(6, VIPD, 4));
        assert_eq!(places(&ledger, now), [NEWER, OLDER]);
    }
}
