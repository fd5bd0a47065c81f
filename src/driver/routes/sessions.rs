//! What the routed groups and the Services of one process share: the BGP sessions, and routes that outlast a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::{io, mem};

use super::Target;
use crate::base::lock;
use crate::bgp::{Ending, Speaker};
use crate::config::{self, Bgp, Recipients, Settings};
use crate::net::Table;

/// Whose routes they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// The group with this lead VIP.
    Group(IpAddr),
    Services,
}

impl Owner {
    /// A VIP must not depend on the Kubernetes API, so the routers that are listed there get only the Services' routes.
    pub(super) fn recipients(self) -> Recipients {
        match self {
            Self::Group(_) => Recipients::Configured,
            Self::Services => Recipients::All,
        }
    }
}

#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<Users>>);

#[derive(Default)]
struct Users {
    speaker: Weak<Speaker>,
    /// What tells this process from another on the node: its first VIP, or else its Services' Lease.
    serves: String,
    /// All that the settings announce by BGP, whether or not they have started.
    expected: BTreeSet<Owner>,
    /// Those that have given the speaker all of their first routes.
    complete: BTreeSet<Owner>,
    /// The routes of owners that stopped in place. They keep the sessions up, in case the next run is in this process.
    parked: BTreeMap<Owner, Target>,
}

impl Sessions {
    /// Notes whose routes a graceful restart must wait for, and ends the sessions that none of them has in its
    /// settings. Call it before any of them starts.
    pub fn expect(&self, settings: &Settings) {
        let is_bgp = |announcer: &config::Announcer| matches!(announcer, config::Announcer::Bgp(..));
        let groups = settings.groups.iter().filter(|group| group.routed.iter().any(|it| is_bgp(&it.announcer)));
        let services = settings.services.iter().filter(|it| it.may_route() && it.announcer.iter().all(is_bgp));
        let mut users = self.users();
        // The Services may keep the speaker for the ConfigMap's routers. With no thread to start, this cannot fail.
        if groups.clone().next().is_none() && services.clone().all(|services| services.announcer.is_none()) {
            users.speaker.upgrade().inspect(|speaker| drop(speaker.configure(Vec::new())));
        }
        users.expected = groups.map(|group| Owner::Group(group.election.vips[0])).collect();
        users.expected.extend(services.map(|_| Owner::Services));
        users.end_restart_if_complete();
        let lead = settings.groups.first().map(|group| group.election.vips[0].to_string());
        users.serves = lead.or(settings.services.as_ref().map(|it| it.lease.to_string())).unwrap_or_default();
    }

    /// Gives the routes that a group has parked to its next run, which has another lead VIP.
    pub fn rename(&self, old: Owner, new: Owner) {
        let parked = &mut self.users().parked;
        let routes = parked.remove(&old);
        parked.extend(routes.map(|routes| (new, routes)));
    }

    /// Withdraws the routes of owners that stopped in place and did not start again as routed ones.
    pub fn withdraw_parked(&self) {
        let parked = mem::take(&mut self.users().parked);
        parked.into_values().for_each(Target::discard);
    }

    /// Leaves the parked routes to a spare, as far as they can be left. Returns the tables that it has yet to take over.
    pub fn hand_over_parked(&self) -> Vec<Table> {
        let parked = mem::take(&mut self.users().parked);
        let by_bgp = parked.values().filter(|routes| matches!(routes, Target::Bgp { .. })).count();
        let speaker = self.users().speaker.clone();
        let is_idle = speaker.strong_count() == by_bgp;
        if let Some(speaker) = speaker.upgrade().filter(|_| is_idle) {
            speaker.stop(Ending::Restart);
        }
        let mut tables = Vec::new();
        for routes in parked.into_values() {
            match routes {
                Target::Table(table) if table.has_tap_link() => tables.push(table),
                // Nothing would ever remove these if the spare had other settings.
                routes => routes.discard(),
            }
        }
        tables
    }

    /// The process's one speaker. It is given any settings that there are, and keeps its routes.
    pub(super) fn speaker(&self, settings: Option<&Bgp>) -> io::Result<Arc<Speaker>> {
        let mut users = self.users();
        let speaker = users.speaker.upgrade().unwrap_or_else(|| {
            users.complete.clear();
            Arc::new(Speaker::new(users.serves.clone()))
        });
        users.speaker = Arc::downgrade(&speaker);
        settings.map_or(Ok(()), |settings| speaker.configure(settings.sessions())).map(|()| speaker)
    }

    pub(super) fn complete(&self, owner: Owner) {
        let mut users = self.users();
        users.complete.insert(owner);
        users.end_restart_if_complete();
    }

    pub(super) fn park(&self, owner: Owner, routes: Target) {
        self.users().parked.insert(owner, routes);
    }

    pub(super) fn take_parked(&self, owner: Owner) -> Option<Target> {
        self.users().parked.remove(&owner)
    }

    fn users(&self) -> MutexGuard<'_, Users> {
        lock(&self.0)
    }
}

impl Users {
    fn end_restart_if_complete(&self) {
        if let Some(speaker) = self.speaker.upgrade().filter(|_| self.expected.is_subset(&self.complete)) {
            speaker.complete();
        }
    }
}
