//! What a node does while it has no peer UDP: it reports by beacon, and takes the addresses that the leader offers it.

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;

use super::context::Context;
use super::member::Member;
use super::{BATCH, Beacon, Digest, Eligibility, VolunteerReport};
use crate::base::BootTime;
use crate::election::timing::REPORT_EVERY;

#[derive(Default)]
pub struct Volunteering {
    last_report: Option<VolunteerReport>,
    reported_at: BootTime,
    /// The offers since the last turn.
    offered: BTreeSet<IpAddr>,
    last_turn: BootTime,
    /// Until this time, an offer may have waited in the socket during a stall.
    ignore_until: BootTime,
}

impl Volunteering {
    pub fn handle_offer(&mut self, cx: &Context, address: IpAddr) {
        if cx.wanted.contains_key(&address) {
            self.offered.insert(address);
        }
    }

    pub fn handle_revocation(&mut self, cx: &mut Context, member: &mut Member, address: IpAddr) {
        self.offered.remove(&address);
        member.held.release(cx, vec![address]);
        member.begin_session();
    }

    /// Another node leads or is about to, and does not know of these offers.
    pub fn forget_offers(&mut self) {
        self.offered.clear();
    }

    pub fn turn(&mut self, cx: &mut Context, member: &mut Member, eligibility: Eligibility) {
        self.take(cx, member, eligibility);
        let report = Self::report(cx, member, eligibility);
        let gap = if self.last_report == Some(report) { REPORT_EVERY } else { REPORT_EVERY / 10 };
        if cx.timer.due(self.reported_at + gap) {
            (self.last_report, self.reported_at) = (Some(report), cx.now());
            cx.timer.due(cx.now() + REPORT_EVERY);
            cx.beacon(Beacon::Volunteer(report));
        }
    }

    pub fn report(cx: &Context, member: &Member, eligibility: Eligibility) -> VolunteerReport {
        VolunteerReport { name: Digest::of_name(&cx.settings.name), eligibility, losses: member.losses }
    }

    /// Takes what was offered, and what the last process left on the link, if this node's own list allows it.
    fn take(&mut self, cx: &mut Context, member: &mut Member, eligibility: Eligibility) {
        let (now, mut addresses) = (cx.now(), mem::take(&mut self.offered));
        cx.timer.due(now + cx.intervals.heartbeat);
        if now - mem::replace(&mut self.last_turn, now) > cx.intervals.overdue() {
            self.ignore_until = now + cx.intervals.claim_wait();
        }
        if !cx.timer.due(self.ignore_until) || eligibility < Eligibility::Drained {
            return;
        }
        addresses.extend(member.held.leftovers());
        addresses.retain(|address| cx.wanted.get(address).is_some_and(|it| it.allows(&cx.settings.name)));
        for batch in Vec::from_iter(addresses).chunks(BATCH) {
            member.held.take(cx, batch.to_vec(), now + cx.intervals.go_valid());
            // The replica does not show these addresses, so it must not be applied again.
            member.begin_session();
        }
    }
}
