//! Who has each address: the leader's [`Table`], and each member's [`Replica`] of it.
//!
//! A new leader makes its table from its replica. The other members' replicas are the same, or a few changes older, and
//! it recognises them by their [`Digest`]s. So it sends each only what that one lacks.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};

use super::{
    Digest, Entry, Location, MAX_ADDRESSES, MAX_MEMBERS, MAX_UPDATE_SIZE, MemberInfo, MemberView, Owner, Version,
};

/// A member whose replica is more changes than this behind a new leader's copies the whole table.
const CHANGES_REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Replica {
    pub owners: BTreeMap<IpAddr, Owner>,
    pub members: BTreeMap<IpAddr, MemberInfo>,
    /// Counts of `owners`, so that a view costs the same however many addresses there are.
    counts: BTreeMap<IpAddr, usize>,
    moving: usize,
    digest: Digest,
    /// The latest changes, oldest first.
    history: VecDeque<PastChange>,
}

struct PastChange {
    key: Key,
    digest_before: Digest,
}

impl Replica {
    pub fn write(&mut self, entry: Entry) {
        let key = Key::of(&entry);
        if self.history.len() == CHANGES_REMEMBERED {
            self.history.pop_front();
        }
        self.history.push_back(PastChange { key, digest_before: self.digest });
        self.digest ^= Digest::of_entry(&self.entry(key));
        self.store(entry);
        self.digest ^= Digest::of_entry(&self.entry(key));
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    fn entry(&self, key: Key) -> Entry {
        match key {
            Key::Address(address) => Entry::Address(address, self.owners.get(&address).copied()),
            Key::Member(node) => Entry::Member(node, self.members.get(&node).cloned()),
        }
    }

    /// Entries beyond the limits are left out.
    fn store(&mut self, entry: Entry) {
        match entry {
            Entry::Member(node, None) => _ = self.members.remove(&node),
            Entry::Member(node, Some(info)) => {
                self.members.remove(&node);
                if self.members.len() < MAX_MEMBERS {
                    self.members.insert(node, info);
                }
            }
            Entry::Address(address, owner) => {
                if let Some(old) = self.owners.remove(&address) {
                    self.count_owner(old, -1);
                }
                if let Some(owner) = owner.filter(|_| self.owners.len() < MAX_ADDRESSES) {
                    self.owners.insert(address, owner);
                    self.count_owner(owner, 1);
                }
            }
        }
    }

    fn count_owner(&mut self, owner: Owner, by: isize) {
        match owner {
            Owner::Member(node, _) => match self.counts.remove(&node).unwrap_or(0).saturating_add_signed(by) {
                0 => {}
                count => _ = self.counts.insert(node, count),
            },
            Owner::Unknown | Owner::Releasing(_) => self.moving = self.moving.saturating_add_signed(by),
            Owner::Nobody | Owner::ForeignHost(_) => {}
        }
    }

    /// Each member that has addresses, and how many.
    pub fn counts(&self) -> impl Iterator<Item = (IpAddr, usize)> {
        self.counts.iter().map(|(node, count)| (*node, *count))
    }

    pub fn addresses_of(&self, member: IpAddr) -> impl Iterator<Item = IpAddr> {
        let assigned =
            self.owners.iter().filter(move |(_, owner)| matches!(owner, Owner::Member(node, _) if *node == member));
        assigned.map(|(address, _)| *address)
    }

    pub fn is_settled(&self) -> bool {
        self.moving == 0
    }

    pub fn location(&self, address: IpAddr) -> Location {
        match self.owners.get(&address) {
            Some(Owner::Member(node, _) | Owner::Releasing(node)) => {
                self.members.get(node).map_or(Location::Pending, |member| Location::On(member.name.clone()))
            }
            Some(Owner::Nobody) => Location::Nowhere,
            Some(Owner::ForeignHost(mac)) => Location::ForeignHost(*mac),
            Some(Owner::Unknown) | None => Location::Pending,
        }
    }

    pub fn member_views(&self) -> Vec<MemberView> {
        let count = |node| self.counts.get(node).copied().unwrap_or(0);
        let view = |(node, member): (_, &MemberInfo)| MemberView {
            name: member.name.clone(),
            held: count(node),
            address: *node,
        };
        self.members.iter().map(view).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Address(IpAddr),
    Member(IpAddr),
}

impl Key {
    fn of(entry: &Entry) -> Self {
        match entry {
            Entry::Address(address, _) => Self::Address(*address),
            Entry::Member(node, _) => Self::Member(*node),
        }
    }
}

/// The latest value of every entry, in the order of their changes. So a replica of any age is brought up to date by the
/// entries that follow its version.
#[derive(Default)]
pub struct Table {
    entries: BTreeMap<Version, Entry>,
    versions: BTreeMap<Key, Version>,
    /// The entries that record a deletion, oldest first.
    tombstones: VecDeque<(Version, Key)>,
    /// The version of the last tombstone that was dropped.
    compacted: Version,
    /// The version that each replica of the previous leader's table amounts to, by its digest.
    inherited: BTreeMap<Digest, Version>,
    pub latest: Version,
}

impl Table {
    /// A table with the replica's entries. Those that changed last come last, so an older replica lacks only the end.
    pub fn from_replica(replica: &Replica) -> Self {
        let mut table = Self::default();
        replica.members.iter().for_each(|(node, info)| table.write(Entry::Member(*node, Some(info.clone()))));
        replica.owners.iter().for_each(|(address, owner)| table.write(Entry::Address(*address, Some(*owner))));
        for change in &replica.history {
            table.inherited.insert(change.digest_before, table.latest);
            table.write(replica.entry(change.key));
        }
        table.inherited.insert(replica.digest, table.latest);
        table
    }

    /// The version from which a replica with this digest can be brought up to date, if there is one.
    pub fn version_of(&self, digest: Digest) -> Option<Version> {
        self.inherited.get(&digest).copied().filter(|version| *version >= self.compacted)
    }

    pub fn write(&mut self, entry: Entry) {
        let (key, is_deletion) = (Key::of(&entry), matches!(entry, Entry::Address(_, None) | Entry::Member(_, None)));
        self.latest.0 += 1;
        if let Some(old) = self.versions.insert(key, self.latest) {
            self.entries.remove(&old);
        }
        self.entries.insert(self.latest, entry);
        if is_deletion {
            self.tombstones.push_back((self.latest, key));
        }
    }

    /// Who has `address`, and since which version.
    pub fn owner_since(&self, address: IpAddr) -> Option<(Owner, Version)> {
        let version = *self.versions.get(&Key::Address(address))?;
        match self.entries.get(&version)? {
            Entry::Address(_, owner) => Some(((*owner)?, version)),
            Entry::Member(..) => None,
        }
    }

    pub fn owner(&self, address: IpAddr) -> Option<Owner> {
        self.owner_since(address).map(|(owner, _)| owner)
    }

    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, Owner)> {
        self.entries.values().filter_map(|entry| match entry {
            Entry::Address(address, owner) => Some((*address, (*owner)?)),
            Entry::Member(..) => None,
        })
    }

    /// As many of the changes after `replicated` as fit one update, and the version to which they bring a replica.
    pub fn changes_after(&self, replicated: Version) -> (Vec<Entry>, Version) {
        let (mut entries, mut size, mut through) = (Vec::new(), 0, replicated);
        for (version, entry) in self.entries.range((Excluded(replicated), Unbounded)) {
            size += entry.size();
            if size > MAX_UPDATE_SIZE {
                return (entries, through);
            }
            entries.push(entry.clone());
            through = *version;
        }
        (entries, self.latest)
    }

    /// Drops the tombstones up to the version that every member has `replicated`.
    pub fn compact(&mut self, replicated: Version) {
        while let Some((version, key)) = self.tombstones.pop_front_if(|(version, _)| *version <= replicated) {
            if self.entries.remove(&version).is_some() {
                self.versions.remove(&key);
                self.compacted = version;
            }
        }
    }
}
