//! The leader's look at all its members: who can be dealt to, who is next in line, and who is gone.
//!
//! It is held when a report brings news or a member may be overdue, and not for each datagram.

use std::cmp::Reverse;
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::Leader;
use super::inquiries::Care;
use super::seat::{Seat, Verdict};
use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::assign::succession::LAST_PLACE;
use crate::election::assign::{Change, Fitness, Row, SyncState, Version};

/// Nodes count as starting together while each comes this soon after the last.
const TOGETHER: Duration = Duration::from_secs(1);
const GATHER_AT_MOST: Duration = Duration::from_secs(4);
/// An outage of the API blinds every node, but not at the same moment.
const OUTSHONE_FOR: Duration = Duration::from_secs(2);

/// How far a new leader is from leading.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    /// The members that it inherited are copying its ledger.
    Assembling,
    /// Nothing has been dealt yet, so it waits for nodes that start together, to share evenly among them.
    Gathering {
        last_joined: BootTime,
        needed_since: Option<BootTime>,
    },
    Open,
}

impl Opening {
    pub fn joined(&mut self, cx: &Context) {
        if let Self::Gathering { last_joined, .. } = self {
            *last_joined = cx.now();
        }
    }
}

impl Leader {
    pub(super) fn call_roll(&mut self, cx: &mut Context) {
        if !cx.timer.due(self.roll_call_at) {
            return;
        }
        // The roll call has a timer of its own, which the datagrams in between leave alone.
        let next_turn = mem::replace(&mut cx.timer.next, cx.timer.now + cx.intervals.heartbeat);
        self.note_offers(cx);
        self.line_up(cx);
        self.assemble(cx);
        let me = self.me.address;
        let others = self.seats.iter_mut().filter(|(at, _)| **at != me);
        let verdicts: Vec<_> = others.filter_map(|(at, seat)| Some((*at, seat.judge(cx)?))).collect();
        if self.opening != Opening::Assembling {
            verdicts.into_iter().for_each(|(at, verdict)| self.unseat(cx, at, verdict));
        }
        let copied = |seat: &Seat| seat.contact.map_or(Version::default(), |contact| contact.copied);
        self.ledger.tidy(self.seats.values().map(copied).min().unwrap_or_default());
        self.roll_call_at = cx.timer.next;
        cx.timer.next = cx.timer.next.min(next_turn);
    }

    fn note_offers(&mut self, cx: &mut Context) {
        for seat in self.seats.values_mut() {
            let offers = seat.prompt(cx).filter(|_| cx.timer.due(seat.admitted)).map(|contact| contact.fitness);
            self.review_all |= mem::replace(&mut seat.offers, offers) != offers;
        }
    }

    fn line_up(&mut self, cx: &Context) {
        let others = self.seats.iter_mut().filter(|(at, _)| **at != self.me.address);
        let mut line: Vec<_> = others.collect();
        line.sort_by_key(|(_, seat)| Reverse(seat.prompt(cx).map(|contact| contact.fitness)));
        self.successor = line.first().map(|(at, _)| **at);
        for ((_, seat), place) in line.into_iter().zip((0..LAST_PLACE).chain(std::iter::repeat(LAST_PLACE))) {
            seat.place = place;
        }
    }

    /// Whether every member but `except` does as this leader's ledger says, and so has nothing else.
    fn all_obey(&self, cx: &Context, except: Option<IpAddr>) -> bool {
        self.seats.iter().all(|(at, seat)| Some(*at) == except || seat.has_obeyed(cx, self.founded))
    }

    fn assemble(&mut self, cx: &mut Context) {
        if self.opening == Opening::Assembling
            && (self.all_obey(cx, self.predecessor) || cx.timer.due(self.since + cx.intervals.assembly()))
        {
            let is_first = self.predecessor.is_none();
            let gathering = Opening::Gathering { last_joined: cx.now(), needed_since: None };
            self.opening = if is_first { gathering } else { Opening::Open };
        }
    }

    /// Whether addresses may be dealt yet.
    pub(super) fn is_open(&mut self, cx: &mut Context) -> bool {
        if let Opening::Gathering { last_joined, needed_since } = &mut self.opening
            && !self.inquiries.is_idle()
        {
            let at_the_latest = *needed_since.get_or_insert(cx.now()) + GATHER_AT_MOST;
            let has_listed = |seat: &Seat| seat.offers.is_some_and(|fitness| fitness != Fitness::Starting);
            if (cx.timer.due(*last_joined + TOGETHER) && self.seats.values().all(has_listed))
                || cx.timer.due(at_the_latest)
            {
                self.opening = Opening::Open;
            }
        }
        self.opening == Opening::Open
    }

    /// Whether every other member that is prompt has reported since the probes for this one began. If not, it may be
    /// the leader's own link that is silent.
    fn is_alone_in_silence(&self, cx: &Context, at: IpAddr) -> bool {
        let began = self.seats.get(&at).map(|seat| seat.probes_from);
        let others = self.seats.iter().filter(|(other, _)| ![at, self.me.address].contains(other));
        others.filter_map(|(_, seat)| seat.prompt(cx)).all(|contact| Some(contact.at) >= began)
    }

    fn unseat(&mut self, cx: &mut Context, at: IpAddr, verdict: Verdict) {
        if verdict == Verdict::Gone && !self.is_alone_in_silence(cx, at) {
            cx.timer.due(cx.now() + cx.intervals.tenths(1));
            return;
        }
        let is_certain = verdict == Verdict::Gone && self.all_obey(cx, Some(at));
        let Some(seat) = self.seats.remove(&at) else { return };
        if seat.has_joined {
            cx.tell(Change::Left(seat.profile.name, seat.share.len() + seat.leaving.len()));
        }
        for address in seat.share.into_iter().chain(seat.leaving.into_keys()) {
            if is_certain { self.freed(cx, address) } else { self.inquire(cx, address, Care::Thorough) }
        }
        self.ledger.write(Row::Member(at, None));
    }

    /// The member that would succeed this leader, if it has the whole ledger.
    fn successor_fitness(&self, cx: &Context) -> Option<Fitness> {
        let successor = self.successor()?.prompt(cx)?;
        (successor.copied == self.ledger.latest).then_some(successor.fitness)
    }

    /// Whether this node should resign, as it does not see the Services and its successor does.
    pub fn is_outshone(&mut self, cx: &mut Context) -> bool {
        let better = match cx.sync_state {
            SyncState::Missing => Some(Fitness::Drained),
            SyncState::Stale => Some(Fitness::Fit),
            SyncState::Current => None,
        };
        if better.is_none_or(|better| self.successor_fitness(cx) < Some(better)) {
            self.outshone_since = None;
            return false;
        }
        cx.timer.due(*self.outshone_since.get_or_insert(cx.now()) + OUTSHONE_FOR)
    }

    /// Whether a stop would leave nothing half done.
    pub fn can_be_spared(&self, cx: &Context) -> bool {
        let is_done = |seat: &Seat| seat.prompt(cx).is_none() || seat.has_obeyed(cx, self.ledger.latest);
        self.releasing.is_empty() && self.seats.values().all(is_done)
    }
}
