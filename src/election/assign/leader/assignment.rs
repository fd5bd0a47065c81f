//! The life of one address in the ledger.
//!
//! ```text
//!   wanted ──► Unknown ── silence, or a member says that it has it ──► Member ──► Leaving ──► dealt again, or struck out
//!               │  ▲                                                     │
//!               ▼  └──── its member lacks it, or is silent and in doubt ─┘
//!        Stranger, Nobody
//! ```

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::Leader;
use super::inquiries::{Care, Finding};
use super::roll_call::Opening;
use crate::base::Mac;
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Change, Fitness, Keeper, Remark, Report, Row};

/// The most that one member releases at once, as each is unanswered until all are gone and taken.
pub const WAVE: usize = 64;
const REFUSALS_STAND_FOR: Duration = Duration::from_secs(10);
const STRANGERS_TOLD: usize = 64;

impl Leader {
    pub(super) fn deal(&mut self, cx: &mut Context) {
        if self.opening == Opening::Assembling {
            return;
        }
        self.collect_released(cx);
        if !self.refusals.0.is_empty() && cx.timer.due(self.refusals.1) {
            self.refusals.0.clear();
            self.review_all = true;
        }
        if mem::take(&mut self.review_all) {
            self.to_review.extend(self.ledger.addresses().map(|(address, _)| address));
        }
        for address in mem::take(&mut self.to_review) {
            self.review(cx, address);
        }
        self.rebalance(cx);
        if self.is_open(cx) {
            for (address, finding) in self.inquiries.turn(cx) {
                match finding {
                    Finding::Silence => self.place(cx, address),
                    Finding::Alive { answerers, local } => self.weigh(cx, address, &answerers, local),
                }
            }
        }
    }

    /// The only way in which an address's row changes.
    pub(super) fn write(&mut self, cx: &mut Context, address: IpAddr, keeper: Option<Keeper>) {
        if let Some(Keeper::Member(at, _) | Keeper::Leaving(at)) = self.ledger.keeper(address)
            && let Some(seat) = self.seats.get_mut(&at)
        {
            seat.share.remove(&address);
            seat.leaving.remove(&address);
        }
        self.inquiries.drop(address);
        if keeper.is_none() {
            self.forget_unreachable(address);
        }
        self.ledger.write(Row::Address(address, keeper));
        match keeper {
            Some(Keeper::Member(at, _) | Keeper::Leaving(at)) => {
                let Some(seat) = self.seats.get_mut(&at) else { return };
                self.owed.insert(at);
                if keeper == Some(Keeper::Leaving(at)) {
                    seat.leaving.insert(address, self.ledger.latest);
                    self.releasing.insert(at);
                } else {
                    seat.share.insert(address);
                    cx.actions.push(Action::Placed(address, Some(seat.profile.name.clone())));
                }
            }
            Some(Keeper::Nobody | Keeper::Stranger(_)) => cx.actions.push(Action::Placed(address, None)),
            // A node's own kernel does not answer its probes, so its member has to speak up.
            Some(Keeper::Unknown) | None => _ = self.owed.insert(self.me.address),
        }
    }

    pub(super) fn inquire(&mut self, cx: &mut Context, address: IpAddr, care: Care) {
        self.write(cx, address, Some(Keeper::Unknown));
        self.inquiries.ask(address, if cx.now() < self.doubts_until { Care::Thorough } else { care });
    }

    /// The member that had `address` has it no longer.
    pub(super) fn freed(&mut self, cx: &mut Context, address: IpAddr) {
        if cx.now() < self.doubts_until { self.inquire(cx, address, Care::Thorough) } else { self.place(cx, address) }
    }

    /// Nobody has `address`.
    fn place(&mut self, cx: &mut Context, address: IpAddr) {
        let chosen = self.best_for(cx, address, |_, seat| seat.share.len());
        let keeper = chosen.and_then(|(at, seat)| Some(Keeper::Member(at, seat.contact?.session)));
        let keeper = (!cx.is_unwanted(address)).then_some(keeper.unwrap_or(Keeper::Nobody));
        self.write(cx, address, keeper);
    }

    fn review(&mut self, cx: &mut Context, address: IpAddr) {
        match self.ledger.keeper(address) {
            None if cx.wanted.contains_key(&address) => self.inquire(cx, address, Care::Quick),
            None | Some(Keeper::Leaving(_)) => {}
            Some(Keeper::Member(at, _)) => self.review_keeper(cx, address, at),
            Some(_) if cx.is_unwanted(address) => self.write(cx, address, None),
            Some(Keeper::Nobody) if self.best_for(cx, address, |_, _| 0).is_some() => {
                self.inquire(cx, address, Care::Quick);
            }
            Some(_) => {}
        }
    }

    fn review_keeper(&mut self, cx: &mut Context, address: IpAddr, at: IpAddr) {
        let Some((seat, contact)) = self.seats.get(&at).and_then(|seat| Some((seat, seat.prompt(cx)?))) else {
            // A silent member cannot obey. All is reviewed when it offers again, even if no roll call saw it silent.
            self.seats.entry(at).and_modify(|seat| seat.offers = None);
            return;
        };
        let is_bettered =
            || self.best_for(cx, address, |_, _| 0).is_some_and(|(_, best)| best.offers > Some(Fitness::Drained));
        let must_leave = match contact.fitness {
            Fitness::Leaving => true,
            Fitness::Drained if is_bettered() => true,
            _ => cx.forbids(address, &seat.profile.name) || self.may_work_elsewhere(cx, at, address),
        };
        if must_leave && seat.leaving.len() < WAVE {
            self.write(cx, address, Some(Keeper::Leaving(at)));
        } else if must_leave {
            self.seats.entry(at).and_modify(|seat| _ = seat.queued.insert(address));
        }
    }

    fn collect_released(&mut self, cx: &mut Context) {
        for at in mem::take(&mut self.releasing) {
            let Some(seat) = self.seats.get(&at) else { continue };
            let is_released = |(address, version): (&IpAddr, &_)| seat.has_obeyed(cx, *version).then_some(*address);
            let released: Vec<_> = seat.leaving.iter().filter_map(is_released).collect();
            if released.len() < seat.leaving.len() {
                self.releasing.insert(at);
            }
            released.into_iter().for_each(|address| self.freed(cx, address));
            while let Some(seat) = self.seats.get_mut(&at).filter(|seat| seat.leaving.len() < WAVE)
                && let Some(address) = seat.queued.pop_first()
            {
                self.review(cx, address);
            }
        }
    }

    pub(super) fn heed(&mut self, cx: &mut Context, from: IpAddr, report: &Report, address: IpAddr, remark: Remark) {
        let Some((keeper, _)) = self.ledger.entry(address).filter(|(_, since)| *since <= report.copied) else { return };
        match (remark, keeper) {
            (Remark::Held, Keeper::Unknown | Keeper::Stranger(_)) => {
                self.write(cx, address, Some(Keeper::Member(from, report.session)));
                self.reconsider(address);
            }
            (Remark::Lacking | Remark::Refused, Keeper::Member(at, _)) if at == from => {
                if remark == Remark::Refused {
                    if self.refusals.0.is_empty() {
                        self.refusals.1 = cx.now() + REFUSALS_STAND_FOR;
                    }
                    self.refusals.0.insert((address, from));
                }
                self.inquire(cx, address, Care::Thorough);
            }
            (Remark::Refused, Keeper::Member(at, _)) => self.note_unreachable(cx, at, address),
            (Remark::Held, Keeper::Member(at, _)) if at != from => self.forget_unreachable(address),
            _ => {}
        }
    }

    /// Something answers for `address`. A member that has it will say so, once it has read that nobody knows.
    fn weigh(&mut self, cx: &mut Context, address: IpAddr, answerers: &[Mac], local: bool) {
        let (Some((keeper, since)), Some(&first)) = (self.ledger.entry(address), answerers.first()) else { return };
        let members = answerers.iter().filter_map(|mac| self.seat_with(*mac));
        let prompt = members.filter(|(_, seat)| seat.prompt(cx).is_some());
        let (deny, yet_to_say): (Vec<_>, Vec<_>) = prompt.partition(|(_, seat)| seat.has_obeyed(cx, since));
        let (deny, yet_to_say): (_, Vec<_>) = (deny.len(), yet_to_say.into_iter().map(|(at, _)| at).collect());
        if !yet_to_say.is_empty() {
            self.owed.extend(yet_to_say);
            self.inquiries.ask(address, Care::Thorough);
        } else if deny + usize::from(local) >= 2 {
            if !mem::replace(&mut self.told.1, true) {
                cx.tell(Change::AllAnswer(address));
            }
            self.place(cx, address);
        } else if !matches!(keeper, Keeper::Stranger(known) if answerers.contains(&known)) {
            self.write(cx, address, Some(Keeper::Stranger(first)));
            self.inquiries.watch_stranger(address, first);
            if self.told.0.len() < STRANGERS_TOLD && self.told.0.insert(first) {
                // It may be the gateway, with a new MAC.
                cx.link.doubt_gateway();
                cx.tell(Change::Stranger(first, address));
            }
        }
    }
}
