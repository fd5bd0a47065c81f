//! Keeps the port filter in two tables with the same contents, as neither kind lasts through everything.
//!
//! The owned table survives a firewall's `flush ruleset`, but ends with the process. The persistent one survives the
//! process, as the addresses do for some seconds, and the next vipd takes it over. Any program can change that one, so
//! it is checked and put right.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::held::{Signal, Signals};
use super::rules::Rules;
use super::{Changes, OpenPorts};
use crate::config::Installation;
use crate::election::ADDRESS_LIFETIME;
use crate::net::nftables::{Fingerprint, Refusal, Table};

/// How often a refused table is tried again, and addresses that no Service has are taken off the lists.
const MAINTAIN_EVERY: Duration = Duration::from_secs(5);
/// An address counts as held for this much longer than its lifetime, as a busy kernel removes it late.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Tables {
    /// Part of the tables' names.
    purpose: String,
    wanted: OpenPorts,
    /// How long an address counts as held after a signal.
    timeout: Duration,
    owned: Option<Rules>,
    persistent: Option<Rules>,
    /// The persistent table as vipd left it.
    fingerprint: Option<Fingerprint>,
    /// The tables should exist: an address is to be filtered, or one that may still be on the node was.
    is_in_use: bool,
    /// Why there is no persistent table.
    refusal: Option<Refusal>,
    maintain_at: Instant,
}

impl Tables {
    pub fn new(installation: Installation) -> Self {
        let purpose = installation.name("ports");
        Self {
            wanted: OpenPorts::new(),
            timeout: ADDRESS_LIFETIME + MARGIN,
            owned: None,
            persistent: None,
            fingerprint: None,
            is_in_use: Table::persistent(&purpose).is_ok_and(|table| table.fingerprint().is_some()),
            refusal: None,
            maintain_at: Instant::now() + MAINTAIN_EVERY,
            purpose,
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// The owned table's refusal is no error, as kernels before 5.13 have no such tables.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    /// Writes the changes, and does whatever else is due.
    pub fn update(&mut self, changes: Changes, address_lifetime: Option<Duration>, signals: &Signals) {
        self.is_in_use |= changes.ports.values().any(Option::is_some);
        self.wanted.extend(changes.ports.clone());
        changes.unwanted.iter().for_each(|address| _ = self.wanted.remove(address));
        let timeout = address_lifetime.map_or(self.timeout, |lifetime| lifetime + MARGIN);
        let has_new_timeout = std::mem::replace(&mut self.timeout, timeout) != timeout;

        if self.persistent.take_if(|rules| rules.table.fingerprint() != self.fingerprint).is_some() {
            info!("restoring the port filter's nftables table, which another program has changed");
        }
        let lost_owned = self.write(&changes.ports);
        let is_due = self.maintain_at <= Instant::now();
        let is_missing = self.persistent.is_none() && (self.refusal.is_none() || is_due);
        if self.is_in_use && (is_missing || lost_owned || has_new_timeout) {
            self.install(signals);
        }
        if is_due {
            self.maintain_at = Instant::now() + MAINTAIN_EVERY;
            self.remove_unwanted();
        }
        if self.is_in_use && self.rules().all(Rules::is_empty) && self.wanted.values().all(Option::is_none) {
            self.remove();
        }
        signals.set_enabled(self.rules().next().is_some());
    }

    /// For when vipd stops. The held addresses include those of other installations, whose signals every table sees.
    pub fn remove_unless_held(&mut self) {
        let holds_none = |rules: &Rules| rules.held().is_ok_and(|held| rules.addresses().all(|it| !held.contains(&it)));
        if self.rules().all(holds_none) {
            self.remove();
        }
    }

    fn rules(&self) -> impl Iterator<Item = &Rules> {
        self.owned.iter().chain(&self.persistent)
    }

    /// A table that refuses the changes is given up, to be installed again. Returns whether the owned one was.
    fn write(&mut self, changes: &OpenPorts) -> bool {
        self.persistent.take_if(|rules| rules.update(changes).is_err());
        self.owned.take_if(|rules| rules.update(changes).is_err()).is_some()
    }

    fn install(&mut self, signals: &Signals) {
        signals.set_enabled(true);
        let owned = self.owned.take().map_or_else(|| Table::create(&self.purpose), |rules| Ok(rules.table));
        let owned = owned.and_then(|table| self.fill(table));
        self.owned = owned.inspect_err(|refusal| debug!("the port filter has no owned table: {refusal}")).ok();

        // The table that is there may be of another shape, if a saved copy was loaded.
        let fill_persistent = || self.fill(Table::persistent(&self.purpose)?);
        (self.persistent, self.refusal) =
            match fill_persistent().or_else(|_| self.delete().and_then(|()| fill_persistent())) {
                Ok(rules) => (Some(rules), None),
                Err(refusal) => (None, Some(refusal)),
            };
        // Until the Services have been listed, only a table knows the ports of the last process's addresses.
        let inherited = self.rules().flat_map(Rules::ports).filter(|(address, _)| !self.wanted.contains_key(address));
        self.write(&OpenPorts::from_iter(inherited));
        self.fingerprint = self.persistent.as_ref().and_then(|rules| rules.table.fingerprint());

        // Each table learns what the other counts as held, and with today's timeout.
        let held = BTreeSet::from_iter(self.rules().filter_map(|rules| rules.held().ok()).flatten());
        signals.send(Signal::Reset, held);
    }

    fn fill(&self, table: Table) -> Result<Rules, Refusal> {
        let mut rules = Rules::install(table, self.timeout)?;
        rules.update(&self.wanted)?;
        Ok(rules)
    }

    /// An address that is still held stays listed. Its Service may only just have gone, or not have been listed yet.
    fn remove_unwanted(&mut self) {
        let listed = self.rules().flat_map(Rules::addresses);
        let mut unwanted = OpenPorts::from_iter(listed.filter(|it| !self.wanted.contains_key(it)).map(|it| (it, None)));
        if unwanted.is_empty() {
            return;
        }
        let Ok(held) = self.rules().map(Rules::held).collect::<Result<Vec<_>, _>>() else { return };
        held.iter().flatten().for_each(|address| _ = unwanted.remove(address));
        self.write(&unwanted);
    }

    fn remove(&mut self) {
        if self.persistent.take().is_some()
            && let Err(refusal) = self.delete()
        {
            debug!("cannot delete the port filter's table: {refusal}");
        }
        (self.owned, self.refusal, self.is_in_use) = (None, None, false);
    }

    fn delete(&self) -> Result<(), Refusal> {
        Table::persistent(&self.purpose)?.delete()
    }
}
