//! On the leader, tells the cache where each address has ended up.
//!
//! A failover only notes which addresses it touched. They are looked at later, with the housekeeping.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use tokio::sync::mpsc;

use crate::driver::services::notice::Notice;
use crate::driver::services::running::Context;
use crate::election::assign::{Cause, Departure, Election, NodeName, Outcome, View};
use crate::services::Observation;

pub struct Placements {
    /// The addresses whose outcome the cache has yet to learn, each with the reason for its last move.
    changed: BTreeMap<IpAddr, Option<Departure>>,
    reported: BTreeSet<IpAddr>,
    /// The last other node that led.
    other_leader: Option<NodeName>,
    notices: mpsc::UnboundedSender<Notice>,
}

impl Placements {
    pub fn new(cx: &Context) -> Self {
        Self { changed: BTreeMap::new(), reported: BTreeSet::new(), other_leader: None, notices: cx.notices.clone() }
    }

    pub fn note_change(&mut self, address: IpAddr) {
        self.changed.entry(address).or_default();
    }

    pub fn note_departure(&mut self, address: IpAddr, departure: Departure) {
        let known = self.changed.entry(address).or_default();
        // A member that was given the address and never took it is only a step of the earlier move.
        if known.is_none() || !matches!(departure.cause, Cause::Refused | Cause::Missing) {
            *known = Some(departure);
        }
    }

    pub fn report(&mut self, election: &Election, view: &View) {
        if !view.leading {
            let leader = view.members.iter().find(|member| Some(member.address) == view.leader);
            self.other_leader = leader.map(|leader| leader.name.clone()).or(self.other_leader.take());
            return self.changed.clear();
        }
        let mut observations = Vec::from_iter(self.other_leader.take().map(Observation::PreviousLeader));
        self.changed.retain(|&address, departure| {
            if !election.is_wanted(address) {
                return false;
            }
            let Some(outcome) = election.outcome(address) else { return true };
            // It may start to answer without any change in the table.
            let is_watched = matches!(outcome, Outcome::Unreachable(_));
            self.reported.insert(address);
            // A node that only seemed silent still has the address.
            let has_stayed = |it: &Departure| it.cause == Cause::Silent && outcome == Outcome::Held(it.from.clone());
            let departure = departure.take().filter(|it| !has_stayed(it));
            observations.push(Observation::OnLink { address, outcome, departure });
            is_watched
        });
        self.send(observations);
    }

    /// The cache learns at once that the address has left this election, as another link's may report it next.
    pub fn forget(&mut self, address: IpAddr) {
        self.changed.remove(&address);
        let observation = self.reported.take(&address).map(Observation::NotLeading);
        self.send(Vec::from_iter(observation));
    }

    /// This node has stopped leading.
    pub fn withdraw(&mut self) {
        let reported = mem::take(&mut self.reported);
        self.send(reported.into_iter().map(Observation::NotLeading).collect());
    }

    fn send(&self, observations: Vec<Observation>) {
        if !observations.is_empty() {
            let _ = self.notices.send(Notice::Observed(observations));
        }
    }
}

impl Drop for Placements {
    fn drop(&mut self) {
        self.withdraw();
    }
}
