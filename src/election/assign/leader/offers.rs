//! Gives addresses to the volunteers, and takes them back.
//!
//! A volunteer acknowledges nothing. So the leader sends one beacon, waits until it is too late to act on it, and probes
//! the link to see what has happened.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;

use super::Leader;
use super::lookups::Effort;
use crate::base::{BootTime, Mac};
use crate::election::Node;
use crate::election::assign::context::Context;
use crate::election::assign::volunteers::{Volunteer, VolunteerChanges};
use crate::election::assign::{Action, Beacon, Cause, Eligibility, Owner};
use crate::election::timing::KERNEL_PROBE_EVERY;

/// An offer can be lost, or come before the volunteer's watch has shown the address. After this many, it counts as refused.
const ATTEMPTS: u8 = 3;

#[derive(Default)]
pub struct Offers {
    offers: BTreeMap<IpAddr, Offer>,
    /// When each address that was revoked is probed again.
    revocations: BTreeMap<IpAddr, BootTime>,
    /// Counts the offers, so that equal volunteers take turns.
    count: usize,
    /// When the silent volunteers are next probed.
    probe_at: BootTime,
}

struct Offer {
    to: Node,
    attempts: u8,
    /// Until then the volunteer may take the address, so no other node is given it.
    open_until: Option<BootTime>,
}

impl Offers {
    pub fn is_empty(&self) -> bool {
        self.offers.is_empty()
    }

    /// The table has a new owner for `address`, or none.
    pub fn settle(&mut self, address: IpAddr) {
        if self.offers.get(&address).is_some_and(|offer| offer.open_until.is_none()) {
            self.offers.remove(&address);
        }
    }

    /// The leader may have been stalled between deciding on an offer and sending it.
    pub fn wait_again(&mut self, cx: &Context) {
        let open = self.offers.values_mut().filter_map(|offer| offer.open_until.as_mut());
        open.for_each(|until| *until = cx.now() + cx.intervals.offer_wait());
    }
}

impl Leader {
    /// The volunteer that should have `address`. There is none if a member may have it, unless that is drained.
    pub(super) fn volunteer_for<'a>(&self, cx: &'a Context, address: IpAddr) -> Option<&'a Volunteer> {
        if cx.volunteers.is_empty() || cx.is_unwanted(address) {
            return None;
        }
        let merit = |it: &Volunteer| (it.report.eligibility, cx.prefers(address, &it.name));
        let able = Vec::from_iter(cx.volunteers.iter().filter(|it| {
            (it.is_alive && it.report.eligibility >= Eligibility::Drained && cx.allows(address, &it.name))
                && !self.refusals.has(it.node.address, address)
                && !self.is_responsive(cx, it.node.address)
        }));
        let most = able.iter().map(|it| merit(it)).max()?;
        let best = Vec::from_iter(able.into_iter().filter(|it| merit(it) == most));
        let offered_to = self.offers.offers.get(&address).map(|offer| offer.to);
        let chosen =
            best.iter().find(|it| Some(it.node) == offered_to).unwrap_or(&best[self.offers.count % best.len()]);
        let is_needed = self.best_for(cx, address, |_, _| 0).is_none_or(|(_, member)| {
            member.available == Some(Eligibility::Drained) && chosen.report.eligibility > Eligibility::Drained
        });
        is_needed.then_some(chosen)
    }

    /// No host answers for `address`. Returns whether it is being offered, and so must not be assigned to a member.
    pub(super) fn offer(&mut self, cx: &mut Context, address: IpAddr) -> bool {
        match self.offers.offers.get(&address) {
            Some(Offer { open_until: Some(_), .. }) => return true,
            Some(&Offer { to, attempts: ATTEMPTS, .. }) => {
                self.refusals.add(cx, to.address, address);
                // It may have the address, behind a port that drops its answers.
                cx.beacon(Beacon::Revoke { address, from: to.address });
            }
            _ => {}
        }
        let Some(to) = self.volunteer_for(cx, address).map(|volunteer| volunteer.node) else { return false };
        let earlier = self.offers.offers.get(&address).filter(|offer| offer.to == to).map_or(0, |offer| offer.attempts);
        let open_until = Some(cx.now() + cx.intervals.offer_wait());
        self.offers.offers.insert(address, Offer { to, attempts: earlier + 1, open_until });
        self.offers.count = self.offers.count.wrapping_add(1);
        if self.table.owner(address) != Some(Owner::Unknown) {
            self.write(cx, address, Some(Owner::Unknown));
        }
        // The probes before it have waited for the rate setting, and those after it wait for this frame too.
        cx.charge_frames(1);
        cx.beacon(Beacon::Offer { address, to: to.address });
        true
    }

    /// An announcement shows sooner than a probe that an offer was taken.
    pub fn handle_announcement(&mut self, cx: &mut Context, mac: Mac, address: IpAddr) {
        let is_offered = self.offers.offers.get(&address).is_some_and(|offer| offer.to.mac == mac);
        if is_offered && self.table.owner(address) == Some(Owner::Unknown) {
            self.offers.offers.remove(&address);
            self.leave_to_host(cx, address, mac);
            self.reconsider(address);
        }
    }

    /// Takes `address` back if the host with this MAC is a volunteer that must not keep it. Returns whether that is so.
    pub(super) fn revoke(&mut self, cx: &mut Context, address: IpAddr, mac: Mac) -> bool {
        let Some(volunteer) = cx.volunteers.with_mac(mac).filter(|it| it.is_alive) else { return false };
        let cause = match volunteer.report.eligibility {
            Eligibility::Leaving => Cause::Leaving,
            Eligibility::Drained if self.has_undrained_node_for(cx, address) => Cause::Drained,
            _ if cx.forbids(address, &volunteer.name) => Cause::Ineligible,
            _ => return false,
        };
        let from = volunteer.node.address;
        if self.offers.revocations.contains_key(&address) {
            return true;
        }
        if cx.take_frames(1) {
            self.depart(cx, address, cause);
            self.offers.revocations.insert(address, cx.now() + cx.intervals.offer_wait());
            cx.beacon(Beacon::Revoke { address, from });
            self.look_up(cx, address, Effort::Thorough);
        } else {
            self.reconsider(address);
        }
        true
    }

    /// Probes the addresses whose offers or revocations have had their time, and those that volunteers may have lost.
    pub(super) fn check_volunteers(&mut self, cx: &mut Context) {
        let Offers { offers, revocations, .. } = &mut self.offers;
        let mut ended = Vec::from_iter(revocations.extract_if(.., |_, until| cx.timer.due(*until)).map(|it| it.0));
        for (address, offer) in offers {
            ended.extend(offer.open_until.take_if(|until| cx.timer.due(*until)).map(|_| *address));
        }
        for address in ended {
            match self.table.owner(address) {
                Some(Owner::Unknown | Owner::ForeignHost(_)) => self.lookups.ask_again(address),
                _ => self.offers.settle(address),
            }
        }

        let VolunteerChanges { changed, with_losses } = mem::take(&mut cx.volunteers.changes);
        self.pending.review_all |= !changed.is_empty();
        cx.actions.extend(changed.into_iter().flat_map(|mac| self.lookups.addresses_of(mac)).map(Action::Placed));
        with_losses.into_iter().for_each(|mac| self.lookups.recheck_all_of(mac));
        let silent = Vec::from_iter(cx.volunteers.iter().filter(|it| !it.is_alive).map(|it| it.node.mac));
        if !silent.is_empty() && cx.timer.every(&mut self.offers.probe_at, KERNEL_PROBE_EVERY) {
            silent.into_iter().for_each(|mac| self.lookups.recheck_one_of(mac));
        }
    }

    /// Reports why `address`, for which no host answers any more, has left its volunteer.
    pub(super) fn note_volunteers_loss(&self, cx: &mut Context, address: IpAddr) {
        if let Some(Owner::ForeignHost(mac)) = self.table.owner(address)
            && let Some(volunteer) = cx.volunteers.with_mac(mac)
        {
            let cause = if volunteer.is_alive { Cause::Missing } else { Cause::Silent };
            self.depart(cx, address, cause);
        }
    }
}
