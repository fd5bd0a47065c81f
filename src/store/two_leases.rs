//! Presents two Leases, or two etcd elections, as one. Only a migration from an old kube-vip needs this.
//!
//! kube-vip moved its Lease, and renamed its etcd election, in v1.1.0. vipd reads both. It writes those that are live,
//! or else those that were live last.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, ready};
use futures_util::stream::{self, StreamExt};
use tokio::time::Instant;

use super::backend::{Backend, Changes, Claim, Entry, Failure, Latest, Server};
use crate::base::lock;
use crate::election::{Owner, Record};

pub struct TwoLeases<B: Backend> {
    /// The newer comes first, here and in every other array.
    backends: [B; 2],
    cache: Arc<Mutex<Cache<<B::Server as Server>::Basis>>>,
}

impl<B: Backend> TwoLeases<B> {
    pub fn new(newer: B, older: B) -> Self {
        Self { backends: [newer, older], cache: Arc::default() }
    }
}

impl<B: Backend> Backend for TwoLeases<B> {
    type Server = Pair<B::Server>;

    fn name(&self) -> String {
        let cache = lock(&self.cache);
        let in_use = cache.in_use(Instant::now());
        Vec::from_iter(in_use.iter().map(|(index, _)| self.backends[*index].name())).join(" and ")
    }

    fn servers(&mut self) -> Result<Vec<Self::Server>, String> {
        let [newer, older] = &mut self.backends;
        let both = newer.servers()?.into_iter().zip(older.servers()?);
        Ok(both.map(|(newer, older)| Pair { servers: [newer, older], cache: self.cache.clone() }).collect())
    }

    fn observe(&mut self, server: &Self::Server, record: &Record) {
        self.backends[0].observe(&server.servers[0], record);
    }
}

/// One server, with a handle for each Lease.
#[derive(Clone)]
pub struct Pair<S: Server> {
    servers: [S; 2],
    cache: Arc<Mutex<Cache<S::Basis>>>,
}

impl<S: Server> PartialEq for Pair<S> {
    fn eq(&self, other: &Self) -> bool {
        self.servers == other.servers
    }
}

impl<S: Server> fmt::Display for Pair<S> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.servers[0].fmt(out)
    }
}

impl<S: Server> Server for Pair<S> {
    /// The cache has what a write needs.
    type Basis = ();

    fn is_local(&self) -> bool {
        self.servers[0].is_local()
    }

    fn disconnect(&self) {
        self.servers.iter().for_each(S::disconnect);
    }

    /// A role may cover only one of the two, and that is enough.
    async fn read(&self) -> Result<Entry<()>, Failure> {
        let results = join_all(self.servers.each_ref().map(S::read)).await;
        let any_read = results.iter().any(Result::is_ok);
        let tolerate = |result| match result {
            Err(Failure::Denied(_)) if any_read => Ok(None),
            result => result.map(Some),
        };
        let entries: Vec<_> = results.into_iter().map(tolerate).collect::<Result<_, _>>()?;
        let (mut cache, now) = (lock(&self.cache), Instant::now());
        entries.into_iter().enumerate().for_each(|(index, entry)| _ = cache.set(index, entry, now));
        Ok(cache.merged(now))
    }

    /// It ends when either watch does.
    async fn watch(&self) -> Result<Changes<()>, Failure> {
        let readable = Vec::from_iter(lock(&self.cache).entries().map(|(index, _)| index));
        let mut watches = Vec::new();
        for index in readable {
            let changes = self.servers[index].watch().await?;
            watches.push(changes.map(move |entry| Some((index, entry))).chain(stream::iter([None])));
        }
        let cache = self.cache.clone();
        let merge = move |change: Option<_>| {
            let ((index, entry), mut cache, now) = (change?, lock(&cache), Instant::now());
            cache.offer(index, entry, now).then(|| cache.merged(now))
        };
        let changes = stream::select_all(watches).take_while(|change| ready(change.is_some()));
        Ok(changes.filter_map(move |change| ready(merge(change))).boxed())
    }

    /// Every node writes the two in the same order, so the first settles a race.
    async fn write(&self, _: &Entry<()>, claim: Option<Claim>) -> Result<Entry<()>, Failure> {
        let in_use: Vec<_> =
            lock(&self.cache).in_use(Instant::now()).into_iter().map(|(index, over)| (index, over.clone())).collect();
        for (index, over) in in_use {
            let entry = self.servers[index].write(&over, claim).await?;
            lock(&self.cache).set(index, Some(entry), Instant::now());
        }
        Ok(lock(&self.cache).merged(Instant::now()))
    }
}

#[derive(Default)]
struct Cache<Basis> {
    latest: [Latest<Basis>; 2],
    /// When a renewal of each was last seen. An entry's own times come from another node's clock, and prove nothing.
    renewed: [Option<Instant>; 2],
}

impl<Basis> Cache<Basis> {
    fn set(&mut self, index: usize, entry: Option<Entry<Basis>>, now: Instant) -> bool {
        if self.latest[index].entry.as_ref().zip(entry.as_ref()).is_some_and(|(old, new)| old.renewal != new.renewal) {
            self.renewed[index] = Some(now);
        }
        self.latest[index].set(entry)
    }

    /// Takes an entry from a watch, and returns whether it is a change.
    fn offer(&mut self, index: usize, entry: Entry<Basis>, now: Instant) -> bool {
        self.latest[index].is_older_than(&entry) && self.set(index, Some(entry), now)
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = (usize, &Entry<Basis>)> {
        self.latest.iter().enumerate().filter_map(|(index, latest)| Some((index, latest.entry.as_ref()?)))
    }

    /// The Leases that a write goes to, in the order that every node uses.
    fn in_use(&self, now: Instant) -> Vec<(usize, &Entry<Basis>)> {
        let live_at = |time: Instant| {
            move |(index, entry): &(usize, &Entry<Basis>)| {
                let renewed_within = |duration| self.renewed[*index].is_some_and(|at| time - at < duration);
                entry.holder.is_some() && entry.duration.is_none_or(renewed_within)
            }
        };
        let mut chosen: Vec<_> = self.entries().filter(live_at(now)).collect();
        if chosen.is_empty()
            && let Some(last @ (index, _)) = self.entries().rev().max_by_key(|(_, entry)| entry.written)
        {
            // Standbys may be waiting on any Lease that was live to the end.
            chosen.extend(self.renewed[index].into_iter().flat_map(|end| self.entries().filter(live_at(end))));
            chosen.push(last);
        }
        // A vipd that held both goes on holding both, after a restart or an outage too.
        let held_together = |a: &Entry<Basis>, b: &Entry<Basis>| {
            matches!((a.owner, b.owner), (Owner::Vipd(_), Owner::Vipd(_))) && a.term.abs_diff(b.term) <= 1
        };
        self.entries()
            .filter(|(index, entry)| chosen.iter().any(|(used, other)| used == index || held_together(entry, other)))
            .collect()
    }

    /// Both as one entry. Of two holders, it names the one that vipd may least overwrite.
    fn merged(&self, now: Instant) -> Entry<()> {
        let (in_use, revision) = (self.in_use(now), self.latest.iter().map(|latest| latest.revision).sum());
        let lead = in_use.iter().max_by_key(|(_, entry)| {
            (entry.owner == Owner::Foreign, entry.owner == Owner::SameName, entry.term, entry.written)
        });
        let Some((_, lead)) = lead else { return Entry::absent(revision) };
        let mut renewal = DefaultHasher::new();
        self.entries().for_each(|(_, entry)| entry.renewal.hash(&mut renewal));
        // The two count their terms apart, yet another program that wins one has come after the vipd in the other.
        let is_overtaken = |entry: &Entry<Basis>| matches!(entry.owner, Owner::Vipd(_)) && lead.owner == Owner::Foreign;
        let terms = self.entries().map(|(_, entry)| entry.term.saturating_add(is_overtaken(entry).into()));
        Entry {
            written: revision,
            renewal: renewal.finish(),
            owner: lead.owner,
            holder: lead.holder.clone(),
            term: terms.max().unwrap_or(0),
            duration: lead.duration.and(in_use.iter().filter_map(|(_, entry)| entry.duration).max()),
            ..Entry::absent(revision)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::time::Duration;

    use super::*;

    const NEWER: usize = 0;
    const OLDER: usize = 1;
    const VIPD: Owner = Owner::Vipd(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 11)));
    const DURATION: Duration = Duration::from_secs(15);

    fn entry(written: u64, owner: Owner, term: u64) -> Entry<()> {
        let holder = (owner != Owner::Released).then(|| "node".into());
        Entry { as_of: written, written, renewal: written, owner, holder, term, duration: Some(DURATION), basis: () }
    }

    fn cache_of(newer: Entry<()>, older: Entry<()>) -> (Cache<()>, Instant) {
        let (mut cache, now) = (Cache::default(), Instant::now());
        cache.set(NEWER, Some(newer), now);
        cache.set(OLDER, Some(older), now);
        (cache, now)
    }

    fn in_use(cache: &Cache<()>, now: Instant) -> Vec<usize> {
        cache.in_use(now).into_iter().map(|(index, _)| index).collect()
    }

    #[test]
    fn a_watch_never_takes_the_record_back_but_a_read_of_a_restored_store_does() {
        let (mut cache, now) = cache_of(entry(9, VIPD, 2), Entry::absent(9));
        assert!(!cache.offer(NEWER, entry(8, Owner::Foreign, 1), now));
        assert_eq!(cache.merged(now).owner, VIPD);
        assert!(cache.set(NEWER, Some(entry(3, Owner::Foreign, 1)), now));
        assert_eq!(cache.merged(now).owner, Owner::Foreign);
    }

    #[test]
    fn with_neither_live_the_one_written_last_is_used_and_else_the_newer() {
        let (cache, now) = cache_of(Entry::absent(1), Entry::absent(1));
        assert_eq!(in_use(&cache, now), [NEWER]);
        let (cache, now) = cache_of(entry(5, Owner::Foreign, 0), entry(7, Owner::Released, 0));
        assert_eq!(in_use(&cache, now), [OLDER]);
    }

    #[test]
    fn an_abandoned_lease_does_not_hide_the_holder() {
        let (cache, now) = cache_of(entry(90, VIPD, 3), entry(7, Owner::Foreign, 1));
        assert_eq!((in_use(&cache, now), cache.merged(now).owner), (vec![NEWER], VIPD));
    }

    #[test]
    fn another_program_in_either_lease_is_a_later_holder_until_it_stops_renewing() {
        let (mut cache, now) = cache_of(entry(5, VIPD, 4), Entry::absent(5));
        cache.offer(OLDER, entry(6, Owner::Foreign, 0), now);
        cache.offer(NEWER, entry(7, VIPD, 4), now);
        let record = cache.merged(now);
        assert_eq!((in_use(&cache, now), record.owner, record.term), (vec![NEWER, OLDER], Owner::Foreign, 5));

        let later = now + DURATION;
        cache.offer(NEWER, entry(8, VIPD, 4), later);
        assert_eq!((in_use(&cache, later), cache.merged(later).owner), (vec![NEWER], VIPD));
    }

    #[test]
    fn two_leases_that_expire_together_are_taken_together() {
        let (mut cache, now) = cache_of(entry(5, Owner::Foreign, 0), entry(6, Owner::Foreign, 0));
        cache.offer(NEWER, entry(7, Owner::Foreign, 0), now);
        cache.offer(OLDER, entry(8, Owner::Foreign, 0), now + DURATION / 2);
        assert_eq!(in_use(&cache, now + 2 * DURATION), [NEWER, OLDER]);
        cache.offer(OLDER, entry(9, Owner::Foreign, 0), now + DURATION);
        assert_eq!(in_use(&cache, now + 3 * DURATION), [OLDER]);
    }

    #[test]
    fn both_leases_stay_in_use_once_vipd_holds_both() {
        let (cache, now) = cache_of(entry(5, VIPD, 4), entry(6, VIPD, 4));
        assert_eq!(in_use(&cache, now), [NEWER, OLDER]);
    }
}
