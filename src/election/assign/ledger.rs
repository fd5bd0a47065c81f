//! Who has each address: the leader's [`Ledger`], and the [`Book`] that each member copies it into.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};

use super::{Keeper, MAX_ADDRESSES, MAX_MEMBERS, MemberView, PAGE_SIZE, Place, Profile, Row, Version};

#[derive(Default)]
pub struct Book {
    pub keepers: BTreeMap<IpAddr, Keeper>,
    pub members: BTreeMap<IpAddr, Profile>,
    /// Tallies of `keepers`, so that a view costs the same however many there are.
    shares: BTreeMap<IpAddr, usize>,
    on_their_way: usize,
}

impl Book {
    /// Rows beyond the limits are left out.
    pub fn write(&mut self, row: Row) {
        match row {
            Row::Member(at, None) => _ = self.members.remove(&at),
            Row::Member(at, Some(profile)) => {
                self.members.remove(&at);
                if self.members.len() < MAX_MEMBERS {
                    self.members.insert(at, profile);
                }
            }
            Row::Address(address, keeper) => {
                if let Some(old) = self.keepers.remove(&address) {
                    self.tally(old, -1);
                }
                if let Some(keeper) = keeper.filter(|_| self.keepers.len() < MAX_ADDRESSES) {
                    self.keepers.insert(address, keeper);
                    self.tally(keeper, 1);
                }
            }
        }
    }

    fn tally(&mut self, keeper: Keeper, by: isize) {
        match keeper {
            Keeper::Member(at, _) => match self.shares.remove(&at).unwrap_or(0).saturating_add_signed(by) {
                0 => {}
                share => _ = self.shares.insert(at, share),
            },
            Keeper::Unknown | Keeper::Leaving(_) => self.on_their_way = self.on_their_way.saturating_add_signed(by),
            Keeper::Nobody | Keeper::Stranger(_) => {}
        }
    }

    /// Each member that has addresses, and how many.
    pub fn shares(&self) -> impl Iterator<Item = (IpAddr, usize)> {
        self.shares.iter().map(|(at, share)| (*at, *share))
    }

    pub fn is_settled(&self) -> bool {
        self.on_their_way == 0
    }

    pub fn place(&self, address: IpAddr) -> Place {
        match self.keepers.get(&address) {
            Some(Keeper::Member(at, _) | Keeper::Leaving(at)) => {
                self.members.get(at).map_or(Place::Pending, |member| Place::On(member.name.clone()))
            }
            Some(Keeper::Nobody) => Place::Nowhere,
            Some(Keeper::Stranger(mac)) => Place::Stranger(*mac),
            Some(Keeper::Unknown) | None => Place::Pending,
        }
    }

    pub fn member_views(&self) -> Vec<MemberView> {
        let share = |at| self.shares.get(at).copied().unwrap_or(0);
        let view =
            |(at, member): (_, &Profile)| MemberView { name: member.name.clone(), share: share(at), address: *at };
        self.members.iter().map(view).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Address(IpAddr),
    Member(IpAddr),
}

/// The latest form of every row, in the order of their changes. So a copy of any age is brought up to date by what
/// follows its version.
#[derive(Default)]
pub struct Ledger {
    rows: BTreeMap<Version, Row>,
    versions: BTreeMap<Key, Version>,
    /// Rows that only say that something was struck out, oldest first.
    struck: VecDeque<(Version, Key)>,
    pub latest: Version,
}

impl Ledger {
    pub fn write(&mut self, row: Row) {
        let (key, struck) = match &row {
            Row::Address(address, keeper) => (Key::Address(*address), keeper.is_none()),
            Row::Member(at, profile) => (Key::Member(*at), profile.is_none()),
        };
        self.latest.0 += 1;
        if let Some(old) = self.versions.insert(key, self.latest) {
            self.rows.remove(&old);
        }
        self.rows.insert(self.latest, row);
        if struck {
            self.struck.push_back((self.latest, key));
        }
    }

    /// Who has `address`, and since which version.
    pub fn entry(&self, address: IpAddr) -> Option<(Keeper, Version)> {
        let version = *self.versions.get(&Key::Address(address))?;
        match self.rows.get(&version)? {
            Row::Address(_, keeper) => Some(((*keeper)?, version)),
            Row::Member(..) => None,
        }
    }

    pub fn keeper(&self, address: IpAddr) -> Option<Keeper> {
        self.entry(address).map(|(keeper, _)| keeper)
    }

    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, Keeper)> {
        self.rows.values().filter_map(|row| match row {
            Row::Address(address, keeper) => Some((*address, (*keeper)?)),
            Row::Member(..) => None,
        })
    }

    /// One page of what changed after `copied`, and the version to which it brings a copy.
    pub fn page(&self, copied: Version) -> (Vec<Row>, Version) {
        let (mut rows, mut size, mut through) = (Vec::new(), 0, copied);
        for (version, row) in self.rows.range((Excluded(copied), Unbounded)) {
            size += row.size();
            if size > PAGE_SIZE {
                return (rows, through);
            }
            rows.push(row.clone());
            through = *version;
        }
        (rows, self.latest)
    }

    /// Forgets what was struck out, as far as every member has `copied`.
    pub fn tidy(&mut self, copied: Version) {
        while let Some((version, key)) = self.struck.pop_front_if(|(version, _)| *version <= copied) {
            if self.rows.remove(&version).is_some() {
                self.versions.remove(&key);
            }
        }
    }
}
