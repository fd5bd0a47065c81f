//! Decides the owner of each address in the table.
//!
//! ```text
//!   wanted ──► Unknown ── silence, or a member says that it has it ──► Member ──► Releasing ──► reassigned or deleted
//!               │  ▲                                                     │
//!               ▼  └──── its member lacks it, or may or may not be dead ─┘
//!     ForeignHost, Nobody
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::Leader;
use super::liveness::Startup;
use super::lookups::{Effort, LookupResult};
use crate::base::{BootTime, Mac};
use crate::election::assign::context::Context;
use crate::election::assign::{
    Action, Cause, Change, Correction, CorrectionKind, Departure, Eligibility, Entry, Owner, Report,
};

/// The most that one member releases at once, as each is unanswered until all are gone and taken.
pub const RELEASE_BATCH: usize = 64;
const REFUSALS_KEPT_FOR: Duration = Duration::from_secs(10);
const MAX_REPORTED_FOREIGN_HOSTS: usize = 64;

/// The work that is left for the next turns.
#[derive(Default)]
pub struct Pending {
    pub to_review: BTreeSet<IpAddr>,
    pub review_all: bool,
    /// The members that have addresses to release.
    pub releasing_members: BTreeSet<IpAddr>,
    /// During a rebalance, how uneven the spread was before the last batch.
    pub rebalance: Option<usize>,
    /// When a rebalance begins that nobody has asked for.
    pub rebalance_at: Option<BootTime>,
}

/// The addresses that members or volunteers could not add. All are forgotten at once.
#[derive(Default)]
pub struct Refusals {
    by_member: BTreeMap<IpAddr, BTreeSet<IpAddr>>,
    until: BootTime,
}

impl Refusals {
    pub fn add(&mut self, cx: &Context, node: IpAddr, address: IpAddr) {
        if self.by_member.is_empty() {
            self.until = cx.now() + REFUSALS_KEPT_FOR;
        }
        self.by_member.entry(node).or_default().insert(address);
    }

    pub fn has(&self, node: IpAddr, address: IpAddr) -> bool {
        self.by_member.get(&node).is_some_and(|refused| refused.contains(&address))
    }
}

/// The problems that are logged only once.
#[derive(Default)]
pub struct Reported {
    foreign_hosts: BTreeSet<Mac>,
    proxy_arp: bool,
}

impl Leader {
    pub(super) fn assign_addresses(&mut self, cx: &mut Context) {
        if self.startup == Startup::Replicating {
            return;
        }
        self.collect_released(cx);
        self.check_volunteers(cx);
        self.retry_unanswered(cx);
        if !self.refusals.by_member.is_empty() && cx.timer.due(self.refusals.until) {
            self.refusals.by_member.clear();
            self.pending.review_all = true;
        }
        if mem::take(&mut self.pending.review_all) {
            self.pending.to_review.extend(self.table.addresses().map(|(address, _)| address));
        }
        for address in mem::take(&mut self.pending.to_review) {
            self.review(cx, address);
        }
        self.begin_moves(cx);
        self.rebalance(cx);
        if self.may_assign(cx) {
            for (address, result) in self.lookups.turn(cx) {
                match result {
                    LookupResult::Silence => self.handle_silence(cx, address),
                    LookupResult::Alive { answerers, local } => self.handle_answerers(cx, address, &answerers, local),
                }
            }
        }
    }

    /// Every change of an address's owner goes through here.
    pub(super) fn write(&mut self, cx: &mut Context, address: IpAddr, owner: Option<Owner>) {
        if let Some(Owner::Member(node, _) | Owner::Releasing(node)) = self.table.owner(address)
            && let Some(member) = self.members.get_mut(&node)
        {
            member.assigned.remove(&address);
            member.releasing.remove(&address);
        }
        self.lookups.cancel(address);
        self.unanswered.remove(&address);
        if owner.is_none() {
            self.forget_unreachable(address);
        }
        if !matches!(owner, Some(Owner::Releasing(_) | Owner::Unknown)) {
            self.moves.end(address);
            self.offers.settle(address);
        }
        self.table.write(Entry::Address(address, owner));
        self.track_owner(cx, address, owner);
    }

    /// The table has just been given this entry, or was inherited with it.
    pub(super) fn track_owner(&mut self, cx: &mut Context, address: IpAddr, owner: Option<Owner>) {
        match owner {
            Some(Owner::Member(node, _) | Owner::Releasing(node)) => {
                let Some(member) = self.members.get_mut(&node) else { return };
                self.to_update.insert(node);
                if owner == Some(Owner::Releasing(node)) {
                    member.releasing.insert(address, self.table.latest);
                    self.pending.releasing_members.insert(node);
                } else {
                    member.assigned.insert(address);
                    cx.actions.push(Action::Placed(address));
                }
            }
            Some(Owner::Nobody | Owner::ForeignHost(_)) => cx.actions.push(Action::Placed(address)),
            // A node's own kernel does not answer its probes, so its member has to report that it holds the address.
            Some(Owner::Unknown) | None => _ = self.to_update.insert(self.me.address),
        }
    }

    /// Reports why `address` is about to leave its member or volunteer.
    pub(super) fn depart(&self, cx: &mut Context, address: IpAddr, cause: Cause) {
        let from = match self.table.owner(address) {
            Some(Owner::Member(node, _)) => self.members.get(&node).map(|member| member.info.name.clone()),
            Some(Owner::ForeignHost(mac)) => cx.volunteers.with_mac(mac).map(|volunteer| volunteer.name.clone()),
            _ => None,
        };
        cx.actions.extend(from.map(|from| Action::Departed(address, Departure { from, cause })));
    }

    pub(super) fn look_up(&mut self, cx: &mut Context, address: IpAddr, effort: Effort) {
        self.write(cx, address, Some(Owner::Unknown));
        self.lookups.ask(address, if cx.now() < self.probe_first_until { Effort::Thorough } else { effort });
    }

    /// The member that had `address` has it no longer.
    pub(super) fn freed(&mut self, cx: &mut Context, address: IpAddr) {
        if cx.now() < self.probe_first_until || self.volunteer_for(cx, address).is_some() {
            self.look_up(cx, address, Effort::Quick)
        } else {
            self.assign(cx, address)
        }
    }

    fn handle_silence(&mut self, cx: &mut Context, address: IpAddr) {
        self.note_volunteers_loss(cx, address);
        if !self.offer(cx, address) {
            self.assign(cx, address);
        }
    }

    /// A host that is no member has `address`.
    pub(super) fn leave_to_host(&mut self, cx: &mut Context, address: IpAddr, mac: Mac) {
        self.write(cx, address, Some(Owner::ForeignHost(mac)));
        self.lookups.watch_foreign_host(address, mac);
    }

    pub(super) fn has_undrained_node_for(&self, cx: &Context, address: IpAddr) -> bool {
        self.best_for(cx, address, |_, _| 0).is_some_and(|(_, best)| best.available > Some(Eligibility::Drained))
            || self.volunteer_for(cx, address).is_some_and(|best| best.report.eligibility > Eligibility::Drained)
    }

    /// Assigns `address`, which no host has, to the best member.
    fn assign(&mut self, cx: &mut Context, address: IpAddr) {
        let chosen =
            self.move_target(cx, address).or_else(|| self.best_for(cx, address, |_, member| member.assigned.len()));
        let owner = chosen.and_then(|(node, member)| Some(Owner::Member(node, member.last_report?.session)));
        let owner = (!cx.is_unwanted(address)).then_some(owner.unwrap_or(Owner::Nobody));
        self.write(cx, address, owner);
    }

    fn review(&mut self, cx: &mut Context, address: IpAddr) {
        match self.table.owner(address) {
            None if cx.wanted.contains_key(&address) => self.look_up(cx, address, Effort::Quick),
            None | Some(Owner::Releasing(_)) => {}
            Some(Owner::Member(node, _)) => self.review_owner(cx, address, node),
            Some(Owner::ForeignHost(mac)) if self.revoke(cx, address, mac) => {}
            Some(_) if cx.is_unwanted(address) => self.write(cx, address, None),
            Some(Owner::Nobody)
                if self.candidates(cx, address).next().is_some() || self.volunteer_for(cx, address).is_some() =>
            {
                self.look_up(cx, address, Effort::Quick);
            }
            Some(_) => {}
        }
    }

    fn review_owner(&mut self, cx: &mut Context, address: IpAddr, node: IpAddr) {
        let Some((member, last)) = self.members.get(&node).and_then(|member| Some((member, member.responsive(cx)?)))
        else {
            // A silent member cannot release anything. All addresses are reviewed when it is available again, even if
            // no liveness check saw it silent.
            self.members.entry(node).and_modify(|member| member.available = None);
            return;
        };
        let cause = match last.eligibility {
            Eligibility::Leaving => Cause::Leaving,
            Eligibility::Drained if self.has_undrained_node_for(cx, address) => Cause::Drained,
            _ if cx.forbids(address, &member.info.name) => Cause::Ineligible,
            _ if self.may_work_elsewhere(cx, node, address) => Cause::Unreachable,
            _ => return,
        };
        if member.releasing.len() < RELEASE_BATCH {
            self.depart(cx, address, cause);
            self.write(cx, address, Some(Owner::Releasing(node)));
        } else {
            self.members.entry(node).and_modify(|member| _ = member.queued.insert(address));
        }
    }

    fn collect_released(&mut self, cx: &mut Context) {
        for node in mem::take(&mut self.pending.releasing_members) {
            let Some(member) = self.members.get(&node) else { continue };
            let is_released = |(address, version): (&IpAddr, &_)| member.has_applied(cx, *version).then_some(*address);
            let released: Vec<_> = member.releasing.iter().filter_map(is_released).collect();
            if released.len() < member.releasing.len() {
                self.pending.releasing_members.insert(node);
            }
            released.into_iter().for_each(|address| self.freed(cx, address));
            while let Some(member) = self.members.get_mut(&node).filter(|member| member.releasing.len() < RELEASE_BATCH)
                && let Some(address) = member.queued.pop_first()
            {
                self.review(cx, address);
            }
        }
    }

    pub(super) fn apply_correction(&mut self, cx: &mut Context, from: IpAddr, report: &Report, correction: Correction) {
        let Correction { address, kind } = correction;
        let Some((owner, _)) = self.table.owner_since(address).filter(|(_, since)| *since <= report.replicated) else {
            return;
        };
        match (kind, owner) {
            (CorrectionKind::Held, Owner::Unknown | Owner::ForeignHost(_)) => {
                self.write(cx, address, Some(Owner::Member(from, report.session)));
                self.reconsider(address);
            }
            (CorrectionKind::Missing | CorrectionKind::Refused, Owner::Member(node, _)) if node == from => {
                if kind == CorrectionKind::Refused {
                    self.refusals.add(cx, from, address);
                }
                self.depart(cx, address, if kind == CorrectionKind::Refused { Cause::Refused } else { Cause::Missing });
                self.look_up(cx, address, Effort::Thorough);
            }
            (CorrectionKind::Refused, Owner::Member(node, _)) => self.note_unreachable(cx, node, address),
            (CorrectionKind::Held, Owner::Member(node, _)) if node != from => self.forget_unreachable(address),
            _ => {}
        }
    }

    /// A host answers for `address`. A member that holds it will report that, once it has read that the owner is
    /// unknown.
    fn handle_answerers(&mut self, cx: &mut Context, address: IpAddr, answerers: &[Mac], local: bool) {
        let (Some((owner, since)), Some(&first)) = (self.table.owner_since(address), answerers.first()) else { return };
        let members = answerers.iter().filter_map(|mac| self.member_with_mac(*mac));
        let responsive = members.filter(|(_, member)| member.responsive(cx).is_some());
        let (denying, undecided): (Vec<_>, Vec<_>) = responsive.partition(|(_, member)| member.has_applied(cx, since));
        let (denying, undecided): (_, Vec<_>) = (denying.len(), undecided.into_iter().map(|(node, _)| node).collect());
        if !undecided.is_empty() {
            self.to_update.extend(undecided);
            self.lookups.ask(address, Effort::Thorough);
        } else if denying + usize::from(local) >= 2 {
            if !mem::replace(&mut self.reported.proxy_arp, true) {
                cx.tell(Change::AllAnswer(address));
            }
            self.assign(cx, address);
        } else if !matches!(owner, Owner::ForeignHost(known) if answerers.contains(&known)) {
            self.leave_to_host(cx, address, first);
            if cx.volunteers.with_mac(first).is_none()
                && self.reported.foreign_hosts.len() < MAX_REPORTED_FOREIGN_HOSTS
                && self.reported.foreign_hosts.insert(first)
            {
                // It may be the gateway, with a new MAC.
                cx.link.doubt_gateway();
                cx.tell(Change::ForeignHost(first, address));
            }
        }
        if cx.volunteers.with_mac(first).is_some() {
            self.reconsider(address);
        }
    }
}
