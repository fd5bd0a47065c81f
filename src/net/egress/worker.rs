//! The thread that writes the rules and clears conntrack, as both can take long.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tracing::{error, info};

use super::rules::{self, Signal};
use super::stale::Review;
use super::{LINGER, Shared, describe};
use crate::base::egress::{Plan, Rules};
use crate::net::conntrack;
use crate::net::nftables::{Refusal, Table};
use crate::net::signals::SignalSockets;

const RETRY_EVERY: Duration = Duration::from_secs(5);
/// A vipd that has just started has by then adopted the addresses that the last one left. Until then their connections
/// may be in good order, though this one does not hold them.
const ADOPTED_WITHIN: Duration = Duration::from_secs(10);

pub struct Worker {
    shared: Arc<Shared>,
    table: Option<Table>,
    /// What the table has.
    installed: Rules,
    /// The addresses that connections were given at the last review.
    active: BTreeSet<IpAddr>,
    adopted_by: Instant,
    /// The Services whose chains have been taken out of kube-vip's tables.
    cleaned: BTreeSet<Arc<str>>,
}

impl Worker {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (table, installed, active, cleaned) = Default::default();
        Self { shared, table, installed, active, cleaned, adopted_by: Instant::now() + ADOPTED_WITHIN }
    }

    pub fn run(mut self) {
        let mut due = Some(self.adopted_by);
        loop {
            let is_stopping = self.wait(due);
            let error = self.turn().err();
            if is_stopping {
                break;
            }
            due = match error {
                Some(_) => Some(Instant::now() + RETRY_EVERY),
                None => Some(self.adopted_by).filter(|at| Instant::now() < *at),
            };
            self.report(error);
        }
        if !self.active.is_empty() {
            thread::sleep(LINGER);
        }
        self.table = None;
        self.shared.state().has_thread = false;
        self.shared.changed.notify_all();
    }

    /// Waits for a change, for the time that is `due`, or until an active address has lapsed. Returns whether to stop.
    fn wait(&self, due: Option<Instant>) -> bool {
        let mut state = self.shared.state();
        while !state.is_outdated && !state.is_stopping {
            let lapses = self.active.iter().filter_map(|address| state.addresses.get(address)?.held_until);
            let pause = lapses.chain(due).min().map_or(Duration::MAX, |at| at.duration_since(Instant::now()));
            if pause.is_zero() {
                break;
            }
            (state, _) = self.shared.changed.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner);
        }
        state.is_outdated = false;
        state.is_stopping
    }

    fn turn(&mut self) -> Result<(), String> {
        let plan = self.shared.state().plan.clone();
        let installed = self.install(&plan.rules).map_err(|refusal| refusal.to_string());
        self.remove_kube_vips_chains(&plan);
        installed.and(self.clear_conntrack())
    }

    /// The new table is complete and active before the old one goes.
    fn install(&mut self, rules: &Rules) -> Result<(), Refusal> {
        if self.installed == *rules {
            return Ok(());
        }
        let purpose = self.shared.installation.name("egress");
        let table = (!rules.translations.is_empty()).then(|| rules::install(&purpose, rules)).transpose()?;
        let signals = table.is_some().then(SignalSockets::open);
        // Closing a socket may wait, so the old ones are dropped after the lock is.
        let old_signals = mem::replace(&mut self.shared.state().signals, signals);
        for translation in &rules.translations {
            let mut state = self.shared.state();
            if state.holds(translation.address) {
                state.signal(Signal::Hold, translation.address);
            }
        }
        drop(old_signals);
        (self.table, self.installed) = (table, rules.clone());
        Ok(())
    }

    /// They would go on translating after the address has left this node.
    fn remove_kube_vips_chains(&mut self, plan: &Plan) {
        let Some(chains) = &plan.kube_vip else { return };
        for uid in chains.service_uids.difference(&self.cleaned) {
            rules::remove_kube_vips_chain(&chains.table, uid);
        }
        self.cleaned.clone_from(&chains.service_uids);
    }

    fn clear_conntrack(&mut self) -> Result<(), String> {
        let planned = BTreeSet::from_iter(self.installed.translations.iter().map(|translation| translation.address));
        let mut state = self.shared.state();
        let active = BTreeSet::from_iter(planned.iter().copied().filter(|address| state.holds(*address)));
        let flushes = mem::take(&mut state.flushes);
        drop(state);

        active.difference(&self.active).for_each(|address| info!("pods' connections now leave from {address}"));
        self.active.difference(&active).for_each(|address| info!("pods' connections no longer leave from {address}"));
        let mut judged = mem::replace(&mut self.active, active);
        judged.extend(if Instant::now() < self.adopted_by { &self.active } else { &planned });
        if judged.is_empty() && flushes.is_empty() {
            return Ok(());
        }
        let review = Review { rules: &self.installed, active: &self.active, judged: &judged, flushes: &flushes };
        conntrack::delete(|entry| review.is_stale(entry))
            .map_err(|error| format!("conntrack refused: {error}. It takes the module nf_conntrack_netlink"))
    }

    fn report(&self, error: Option<String>) {
        let before = mem::replace(&mut self.shared.state().error, error.clone());
        match error {
            _ if error == before => {}
            Some(error) => error!("{}", describe(&error)),
            None => info!("the rules for egress are up to date again"),
        }
    }
}
