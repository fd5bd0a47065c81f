//! The other nodes that have no peer UDP, as their beacons describe them.
//!
//! Every node keeps this list, so that a new leader knows them at once. The table shows their addresses as those of
//! foreign hosts, and this list tells the two apart.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::{Digest, Eligible, MAX_MEMBERS, NodeName, VolunteerReport};
use crate::base::{BootTime, Mac};
use crate::election::Node;
use crate::election::common::timer::Timer;
use crate::election::timing::{KERNEL_OUTLIVES_DAEMON, REPORT_EVERY};

const OVERDUE: Duration = REPORT_EVERY.saturating_add(Duration::from_millis(150));
/// By then, the addresses of a daemon that died just before its next beacon have expired.
const FORGOTTEN_AFTER: Duration = REPORT_EVERY.saturating_add(KERNEL_OUTLIVES_DAEMON);
/// Admitting volunteers, or a change in one, means going through every address. Any host can send beacons, so that is
/// done no more often than this.
const REVIEW_GAP: Duration = Duration::from_millis(200);

pub struct Volunteer {
    pub node: Node,
    pub report: VolunteerReport,
    /// Its own address, until a list of eligible nodes has a name with the digest that it reports.
    pub name: NodeName,
    is_named: bool,
    heard: BootTime,
    /// Its last beacon is not overdue.
    pub is_alive: bool,
}

/// The volunteers whose addresses the leader must look at again.
#[derive(Default)]
pub struct VolunteerChanges {
    /// They have come, gone or returned, or have a new name or eligibility.
    pub changed: BTreeSet<Mac>,
    /// They may no longer have all their addresses.
    pub with_losses: BTreeSet<Mac>,
}

#[derive(Default)]
pub struct Volunteers {
    by_mac: BTreeMap<Mac, Volunteer>,
    /// They are admitted at the next review.
    newcomers: BTreeMap<Mac, Volunteer>,
    /// The leader learns at the next review that these have changed.
    unreviewed: BTreeSet<Mac>,
    next_review: BootTime,
    pub changes: VolunteerChanges,
}

impl Volunteers {
    pub fn iter(&self) -> impl Iterator<Item = &Volunteer> {
        self.by_mac.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_mac.is_empty()
    }

    pub fn with_mac(&self, mac: Mac) -> Option<&Volunteer> {
        self.by_mac.get(&mac)
    }

    pub fn heard(&mut self, now: BootTime, node: Node, report: VolunteerReport) {
        let known = self.by_mac.get_mut(&node.mac).filter(|it| (it.node, it.report.name) == (node, report.name));
        if let Some(known) = known {
            if !known.is_alive || known.report.eligibility != report.eligibility {
                self.unreviewed.insert(node.mac);
            }
            if known.report.losses != report.losses {
                self.changes.with_losses.insert(node.mac);
            }
            (known.report, known.heard, known.is_alive) = (report, now, true);
        } else if self.by_mac.len() + self.newcomers.len() < MAX_MEMBERS {
            let name = node.address.to_string().into();
            let new = Volunteer { node, report, name, is_named: false, heard: now, is_alive: true };
            self.newcomers.insert(node.mac, new);
        }
    }

    pub fn learn_names(&mut self, eligible: &Eligible) {
        for (mac, volunteer) in self.by_mac.iter_mut().filter(|(_, volunteer)| !volunteer.is_named) {
            if volunteer.find_name_in(eligible) {
                self.changes.changed.insert(*mac);
            }
        }
    }

    /// Admits the newcomers, notes which volunteers have fallen silent, and forgets those in the end.
    pub fn turn(&mut self, timer: &mut Timer, wanted: &BTreeMap<IpAddr, Eligible>) {
        for (mac, _) in self.by_mac.extract_if(.., |_, volunteer| timer.due(volunteer.heard + FORGOTTEN_AFTER)) {
            self.unreviewed.insert(mac);
            self.changes.with_losses.insert(mac);
        }
        if !(self.newcomers.is_empty() && self.unreviewed.is_empty()) && timer.due(self.next_review) {
            self.next_review = timer.now + REVIEW_GAP;
            self.admit_newcomers(wanted);
            self.changes.changed.append(&mut self.unreviewed);
        }
        self.by_mac.values_mut().for_each(|volunteer| volunteer.is_alive = !timer.due(volunteer.heard + OVERDUE));
    }

    fn admit_newcomers(&mut self, wanted: &BTreeMap<IpAddr, Eligible>) {
        if self.newcomers.is_empty() {
            return;
        }
        let names = wanted.values().flat_map(|eligible| match eligible {
            Eligible::Only(names) => &names[..],
            Eligible::AnyNode => &[],
        });
        let mut by_digest = BTreeMap::new();
        by_digest.extend(names.map(|name| (Digest::of_name(name), name)));
        for (mac, mut new) in mem::take(&mut self.newcomers) {
            if let Some(&name) = by_digest.get(&new.report.name) {
                (new.name, new.is_named) = (name.clone(), true);
            }
            self.by_mac.insert(mac, new);
            self.unreviewed.insert(mac);
        }
    }
}

impl Volunteer {
    fn find_name_in(&mut self, eligible: &Eligible) -> bool {
        if let Eligible::Only(names) = eligible
            && let Some(name) = names.iter().find(|name| Digest::of_name(name) == self.report.name)
        {
            (self.name, self.is_named) = (name.clone(), true);
        }
        self.is_named
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::election::assign::Eligibility;

    /// For 10 s, a beacon comes each millisecond. Returns how often the leader had to go through the addresses.
    fn reviews(volunteers: &mut Volunteers, beacon: impl Fn(u16) -> (u16, String, Eligibility)) -> usize {
        let wanted = [(IpAddr::from([192, 0, 2, 64]), Eligible::Only(vec!["n7".into()]))].into();
        let causes_review = |count: &u16| {
            let (now, (host, name, eligibility)) =
                (BootTime::default() + Duration::from_millis((*count).into()), beacon(*count));
            let [high, low] = host.to_be_bytes();
            let node = Node { address: [10, 0, high, low].into(), mac: Mac([2, 0, 0, 0, high, low]) };
            volunteers.heard(now, node, VolunteerReport { name: Digest::of_name(&name), eligibility, losses: 0 });
            volunteers.turn(&mut Timer::new(now, REPORT_EVERY), &wanted);
            assert!(volunteers.by_mac.len() + volunteers.newcomers.len() <= MAX_MEMBERS);
            !mem::take(&mut volunteers.changes).changed.is_empty()
        };
        (0..10_000).filter(causes_review).count()
    }

    #[test]
    fn no_stream_of_beacons_causes_more_than_five_reviews_a_second() {
        let renamed = |count| (1, format!("n{count}"), Eligibility::Ready);
        assert_eq!(reviews(&mut Volunteers::default(), renamed), 50);
        let wavering = |count| (1, "n1".into(), if count % 2 == 0 { Eligibility::Ready } else { Eligibility::Drained });
        assert_eq!(reviews(&mut Volunteers::default(), wavering), 50);
        assert!(reviews(&mut Volunteers::default(), |count| (count, format!("n{count}"), Eligibility::Ready)) <= 50);
    }

    #[test]
    fn volunteers_that_come_together_are_all_admitted_with_their_names() {
        let mut volunteers = Volunteers::default();
        reviews(&mut volunteers, |count| (count % 500, format!("n{}", count % 500), Eligibility::Ready));
        assert_eq!(volunteers.iter().count(), 500);
        assert_eq!(&*volunteers.with_mac(Mac([2, 0, 0, 0, 0, 7])).unwrap().name, "n7");
    }
}
