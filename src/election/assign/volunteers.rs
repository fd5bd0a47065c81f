//! The other nodes that have no peer UDP, as their beacons describe them.
//!
//! Every node keeps this list, so that a new leader knows them at once. The table shows their addresses as those of
//! foreign hosts, and this list tells the two apart.

use std::collections::{BTreeMap, BTreeSet};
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

    pub fn heard(&mut self, now: BootTime, node: Node, report: VolunteerReport, wanted: &BTreeMap<IpAddr, Eligible>) {
        let known = self.by_mac.get_mut(&node.mac).filter(|it| (it.node, it.report.name) == (node, report.name));
        if let Some(known) = known {
            if !known.is_alive || known.report.eligibility != report.eligibility {
                self.changes.changed.insert(node.mac);
            }
            if known.report.losses != report.losses {
                self.changes.with_losses.insert(node.mac);
            }
            (known.report, known.heard, known.is_alive) = (report, now, true);
        } else if self.by_mac.len() < MAX_MEMBERS {
            let name = node.address.to_string().into();
            let mut new = Volunteer { node, report, name, is_named: false, heard: now, is_alive: true };
            wanted.values().any(|eligible| new.find_name_in(eligible));
            self.by_mac.insert(node.mac, new);
            self.changes.changed.insert(node.mac);
        }
    }

    pub fn learn_names(&mut self, eligible: &Eligible) {
        for (mac, volunteer) in self.by_mac.iter_mut().filter(|(_, volunteer)| !volunteer.is_named) {
            if volunteer.find_name_in(eligible) {
                self.changes.changed.insert(*mac);
            }
        }
    }

    /// Notes which have fallen silent, and forgets them in the end.
    pub fn turn(&mut self, timer: &mut Timer) {
        self.by_mac.values_mut().for_each(|volunteer| volunteer.is_alive = !timer.due(volunteer.heard + OVERDUE));
        for (mac, _) in self.by_mac.extract_if(.., |_, volunteer| timer.due(volunteer.heard + FORGOTTEN_AFTER)) {
            self.changes.changed.insert(mac);
            self.changes.with_losses.insert(mac);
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
