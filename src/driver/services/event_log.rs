//! Logs what happens to the Services' addresses, many to a line, and remembers what `status` needs of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::{info, warn};

use super::Problem;
use super::addresses;
use super::running::Snapshot;
use crate::base::BootTime;
use crate::election::Loss;
use crate::election::assign::{Change, MemberView};
use crate::net::Refusal;
use crate::net::sys::boot_time;

/// Addresses are gathered for this long before their line is written.
const GATHER_FOR: Duration = Duration::from_millis(250);
/// The most addresses that a line names.
const NAMED: usize = 4;

#[derive(Default)]
pub struct EventLog {
    taken: Tally,
    released: Tally,
    restored: Tally,
    refused: Tally,
    line_due: Option<BootTime>,
    /// Why this node could not have each address when it last tried.
    refusals: BTreeMap<IpAddr, Arc<str>>,
    last_refusal: Arc<str>,
    all_answer: Option<Change>,
    /// Says which two members have one name.
    same_name: Option<String>,
}

/// The addresses to which one thing has happened.
#[derive(Default)]
struct Tally {
    total: u64,
    unlogged: usize,
    first_unlogged: Vec<IpAddr>,
}

impl Tally {
    fn add(&mut self, addresses: &[IpAddr]) {
        self.total += addresses.len() as u64;
        self.unlogged += addresses.len();
        self.first_unlogged.extend(addresses.iter().take(NAMED - self.first_unlogged.len()));
    }

    fn take_names(&mut self) -> Option<String> {
        let names = Vec::from_iter(self.first_unlogged.drain(..).map(|address| address.to_string())).join(", ");
        match std::mem::take(&mut self.unlogged) {
            0 => None,
            1..=NAMED => Some(names),
            count => Some(format!("{names} and {} more", count - NAMED)),
        }
    }
}

impl EventLog {
    pub fn taken(&mut self, addresses: &[IpAddr]) {
        addresses.iter().for_each(|address| self.forget(*address));
        self.taken.add(addresses);
    }

    pub fn released(&mut self, addresses: &[IpAddr]) {
        // Releases are written first, so earlier gains must not wait for them.
        if self.taken.unlogged > 0 && !addresses.is_empty() {
            self.flush();
        }
        self.released.add(addresses);
    }

    pub fn missing(&mut self, address: IpAddr) {
        self.restored.add(&[address]);
    }

    /// A refusal that only repeats is not logged again.
    pub fn refused(&mut self, address: IpAddr, why: &Refusal) {
        let why = why.to_string();
        if self.refusals.get(&address).is_some_and(|known| **known == why) {
            return;
        }
        if *self.last_refusal != why {
            self.flush();
            self.last_refusal = why.into();
        }
        self.refusals.insert(address, self.last_refusal.clone());
        self.refused.add(&[address]);
    }

    pub fn refusal(&self, address: IpAddr) -> Option<Arc<str>> {
        self.refusals.get(&address).cloned()
    }

    pub fn forget(&mut self, address: IpAddr) {
        self.refusals.remove(&address);
    }

    pub fn change(&mut self, change: Change) {
        match change {
            Change::Leading(_) | Change::Following(_) | Change::Joined(_) => info!("{change}"),
            Change::Left(_, 0) | Change::Dropped(_, Loss::Stopping) => info!("{change}"),
            _ => warn!("{change}"),
        }
        if matches!(change, Change::AllAnswer(_) | Change::Leading(false)) {
            self.all_answer = Some(change).filter(|change| *change != Change::Leading(false));
        }
    }

    /// Two daemons under one name follow the same Node, and each takes the other's endpoints for its own.
    pub fn members(&mut self, members: &[MemberView]) {
        let mut by_name = BTreeMap::new();
        let same_name = members.iter().find_map(|MemberView { name, address, .. }| {
            let first = by_name.insert(name, address)?;
            Some(format!("the daemons at {first} and {address} both run under the name {name}"))
        });
        if let Some(news) = same_name.as_ref().filter(|_| same_name != self.same_name) {
            warn!("{news}: give each its Node's name with --node-name");
        }
        self.same_name = same_name;
    }

    /// Writes the lines that are due, and returns when the next are.
    pub fn turn(&mut self) -> Option<BootTime> {
        let now = boot_time();
        if self.line_due.take_if(|due| *due <= now).is_some() {
            self.flush();
        }
        if [&self.taken, &self.released, &self.restored, &self.refused].iter().any(|tally| tally.unlogged > 0) {
            self.line_due.get_or_insert(now + GATHER_FOR);
        }
        self.line_due
    }

    pub fn flush(&mut self) {
        self.restored.take_names().inspect(|which| warn!("{which} went missing from the link"));
        self.refused.take_names().inspect(|which| warn!("cannot hold {which}: {}", self.last_refusal));
        self.released.take_names().inspect(|which| info!("released {which}"));
        self.taken.take_names().inspect(|which| info!("holding {which}"));
    }

    pub fn fill_in(&self, snapshot: &mut Snapshot) {
        let counters = &mut snapshot.counters;
        (counters.gains, counters.losses, counters.restores) =
            (self.taken.total, self.released.total, self.restored.total);
        let mut add = |kind: &str, message| snapshot.problems.push(Problem { kind: kind.into(), message });
        if let Some((address, why)) = self.refusals.first_key_value() {
            let which = match self.refusals.len() {
                1 => address.to_string(),
                count => format!("{}, such as {address}", addresses(count)),
            };
            add("refused", format!("this node cannot hold {which}: {why}"));
        }
        self.same_name.iter().for_each(|message| add("same_name", message.clone()));
        self.all_answer.iter().for_each(|change| add("all_answer", change.to_string()));
    }
}
