//! Finds a dead switch port that a second link on the same LAN would hide.
//!
//! Linux answers ARP for an IPv4 address on every link. So while a VIP's link is dead, a twin of that link still answers
//! for the VIP. Other nodes would take that for life, and clients would be drawn to a node that cannot reply. But the
//! twin also receives the broadcasts that the dead link misses. That link then counts as having no carrier.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Duration;

use tracing::{info, warn};

use super::bpf::{Field, Filter};
use super::listener::{self, ANY_LINK, MAX_FRAME_LEN, Receiver};
use super::poller::{Token, Waker};
use super::sys::{self, boot_time};
use super::topology::{Change, Link, Topology};
use crate::base::BootTime;
use crate::wire::frame::{self, BROADCAST};
use crate::wire::{assign, marker};

/// Two links count as twins for this long after a frame last showed it.
const TWINS_FOR: Duration = Duration::from_secs(10);
/// A link is dead when it has missed this many broadcasts in a row, over at least this long. One link's burst of frames
/// may be delivered before another's.
const MISSED: u32 = 3;
const MISSED_OVER: Duration = Duration::from_millis(50);
/// The most frames read in one turn. It is more than the socket holds.
const BUDGET: usize = 512;
const MAX_LINKS: usize = 64;
const MAX_RECENT: usize = 256;

/// It hears the frames of other vipd nodes on all links, once the node has two.
pub struct Twins {
    waker: Waker,
    receiver: Option<Receiver>,
    record: Record,
    /// The dead links that the socket's filter lets any ARP through for.
    listened_to: BTreeSet<u32>,
}

impl Twins {
    pub fn new(waker: Waker, topology: &mut Topology) -> Self {
        let mut twins = Self { waker, receiver: None, record: Record::default(), listened_to: BTreeSet::new() };
        twins.read(&[], topology, &mut vec![Change::Unknown]);
        twins
    }

    /// Marks the links that have died or recovered, and adds them to the topology's `changes`.
    pub fn read(&mut self, ready: &[Token], topology: &mut Topology, changes: &mut Vec<Change>) {
        if !changes.is_empty() {
            self.record.retain(|link| topology.links.contains_key(&link));
            let is_in_use = |link: &&Link| link.has_neighbours() && link.has_carrier() && link.master.is_none();
            if self.receiver.is_none() && topology.links.values().filter(is_in_use).nth(1).is_some() {
                // The next change tries again.
                self.receiver = self.open().ok();
            }
        } else if !ready.contains(&self.waker.token()) {
            return;
        }
        let Some(receiver) = &self.receiver else { return };
        let (mut buffer, now) = ([0; MAX_FRAME_LEN], boot_time());
        for _ in 0..BUDGET {
            let Ok((len, link)) = sys::receive_with_link(receiver, &mut buffer) else { break };
            self.record.note(&buffer[..len], link, topology, now);
        }
        self.record.judge();
        for index in self.record.dead.union(&self.listened_to) {
            let Some(link) = topology.links.get_mut(index) else { continue };
            let is_dead = self.record.dead.contains(index);
            if std::mem::replace(&mut link.is_dead, is_dead) != is_dead {
                changes.push(Change::Link(link.index));
                match is_dead {
                    true => warn!("{} misses what another link on its LAN receives, so it counts as down", link.name),
                    false => info!("{} receives again", link.name),
                }
            }
        }
        if self.listened_to != self.record.dead {
            self.listened_to.clone_from(&self.record.dead);
            // If the filter cannot be widened, another node's frame still shows that the link has recovered.
            let _ = receiver.set_filter(filter(&self.listened_to));
        }
    }

    fn open(&self) -> io::Result<Receiver> {
        let receiver = Receiver::open(ANY_LINK, false, filter(&self.listened_to), 128 * 1024)?;
        self.waker.watch(&receiver)?;
        Ok(receiver)
    }
}

fn filter(dead: &BTreeSet<u32>) -> Filter {
    let mut filter = listener::arriving_on(ANY_LINK);
    dead.iter().for_each(|link| _ = filter.accept_if(&[(Field::Link, *link)]));
    for magic in [marker::MAGIC, assign::MAGIC] {
        filter.accept_if(&[(Field::Half(listener::ARP_MARKER), u16::from_be_bytes(magic).into())]);
    }
    filter
}

/// What the links have received, by their indexes.
#[derive(Default)]
struct Record {
    /// Each link with a twin of it, and when a frame last showed that.
    twins: BTreeMap<(u32, u32), BootTime>,
    missed: BTreeMap<u32, Missed>,
    dead: BTreeSet<u32>,
    hasher: RandomState,
    /// The latest broadcasts of other nodes, oldest first.
    recent: VecDeque<Broadcast>,
}

struct Broadcast {
    hash: u64,
    link: u32,
    at: BootTime,
}

/// The broadcasts that a link's twins have received since it last received anything.
struct Missed {
    count: u32,
    first: BootTime,
    last: BootTime,
}

impl Record {
    fn retain(&mut self, exists: impl Fn(u32) -> bool) {
        self.twins.retain(|(link, twin), _| exists(*link) && exists(*twin));
        self.missed.retain(|link, _| exists(*link));
        self.dead.retain(|link| exists(*link));
    }

    fn note(&mut self, bytes: &[u8], link: u32, topology: &Topology, now: BootTime) {
        self.missed.remove(&link);
        self.dead.remove(&link);
        let Some(heard) = frame::parse(bytes).filter(|_| bytes.starts_with(&BROADCAST.0)) else { return };
        // Any host on another link could forge a frame from this node. None can copy one that it has not seen.
        if topology.owns(heard.sender.mac) {
            return;
        }
        self.recent.retain(|earlier| now - earlier.at < MISSED_OVER);
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT));
        let hash = self.hasher.hash_one(bytes);
        let copy = self.recent.iter().find(|earlier| earlier.hash == hash && earlier.link != link).map(|it| it.link);
        self.recent.push_back(Broadcast { hash, link, at: now });
        if let Some(other) = copy {
            return self.pair(other, link, now);
        }
        let twins = self.twins.range((link, 0)..=(link, u32::MAX)).filter(|(_, shown)| now - **shown < TWINS_FOR);
        for ((_, twin), _) in twins {
            let missed = self.missed.entry(*twin).or_insert(Missed { count: 0, first: now, last: now });
            (missed.count, missed.last) = (missed.count.saturating_add(1), now);
        }
    }

    fn pair(&mut self, one: u32, other: u32, now: BootTime) {
        self.twins.retain(|_, shown| now - *shown < TWINS_FOR);
        if one != other && (self.twins.len() < 2 * MAX_LINKS || self.twins.contains_key(&(one, other))) {
            self.twins.extend([((one, other), now), ((other, one), now)]);
        }
    }

    /// Call it only when every frame that has arrived has been noted.
    fn judge(&mut self) {
        let is_dead = |missed: &Missed| missed.count >= MISSED && missed.last - missed.first >= MISSED_OVER;
        self.dead.extend(self.missed.iter().filter(|(_, missed)| is_dead(missed)).map(|(link, _)| *link));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Mac;
    use crate::election::Node;

    /// Each frame is its time in milliseconds, its sender's last byte, and the link on which it arrives. The node's own
    /// links are 1, 2 and 3, and have MACs that end so.
    fn dead_after(frames: &[(u64, u8, u32)]) -> Vec<u32> {
        let (mut record, mut topology) = (Record::default(), Topology::default());
        ["eth0", "eth1", "eth2"].iter().for_each(|name| _ = topology.add_test_link(name, [].into_iter()));
        for &(millis, sender, link) in frames {
            let sender = Node { address: [192, 0, 2, sender].into(), mac: Mac([2, 0, 0, 0, 0, sender]) };
            let probe = frame::probe(sender, None, [192, 0, 2, 100].into(), None).unwrap();
            record.note(&probe, link, &topology, BootTime::default() + Duration::from_millis(millis));
            record.judge();
        }
        record.dead.into_iter().collect()
    }

    #[test]
    fn a_link_is_dead_only_while_it_misses_what_its_twin_receives() {
        let twin_hears_first = &[(0, 9, 2), (0, 9, 1)][..];
        let twin_hears_last = &[(0, 9, 1), (0, 6, 1), (0, 9, 2), (0, 6, 2)][..];
        let only_the_twin_hears = [(500, 8, 2), (530, 8, 2), (560, 8, 2)];
        assert_eq!(dead_after(&[&[(0, 1, 2)][..], &only_the_twin_hears].concat()), [0; 0], "a forged frame of its own");
        for shown in [twin_hears_first, twin_hears_last] {
            assert_eq!(dead_after(&[shown, &only_the_twin_hears].concat()), [1]);
            assert_eq!(dead_after(&[shown, &only_the_twin_hears, &[(900, 7, 1)]].concat()), [0; 0], "it recovers");
            assert_eq!(dead_after(&[shown, &[(500, 8, 2); 64]].concat()), [0; 0], "one burst");
            assert_eq!(dead_after(&[shown, &[(500, 8, 3), (530, 8, 3), (560, 8, 3)]].concat()), [0; 0], "another LAN");
            assert_eq!(dead_after(&[shown, &[(500, 1, 2), (1000, 1, 2), (1500, 1, 2)]].concat()), [0; 0], "at rest");
            let long_after = only_the_twin_hears.map(|(millis, sender, link)| (millis + 20_000, sender, link));
            assert_eq!(dead_after(&[shown, &long_after].concat()), [0; 0], "the twin has moved to another LAN");
        }
    }
}
