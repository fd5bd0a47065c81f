//! A node's part as the leader: it seats members, sends them the ledger, and stands its ground against rivals.
//! What it writes in the ledger is decided in `leading`.

mod assignment;
mod inquiries;
mod roll_call;
mod seat;
mod spread;
mod unreachable;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use self::inquiries::{Care, Inquiries};
use self::roll_call::Opening;
use self::seat::Seat;
use super::context::Context;
use super::hand::Hand;
use super::ledger::{Book, Ledger};
use super::timing::DOUBTS_LAST;
use super::{Beacon, Change, Datagram, Keeper, MAX_MEMBERS, Page, Report, Row, Standing, Version};
use crate::base::{BootTime, Mac};
use crate::election::Node;
use crate::election::timing::{PEER_LIVES_FOR, PRESENCE_EVERY};

/// What a new leader knew as a member.
pub struct HolderState<'a> {
    pub book: &'a Book,
    pub is_recent: bool,
    pub predecessor: Option<IpAddr>,
    /// The predecessor's witness.
    pub witness: Option<IpAddr>,
}

pub struct Leader {
    me: Node,
    since: BootTime,
    ledger: Ledger,
    /// The ledger's version when it was complete with what was inherited.
    founded: Version,
    predecessor: Option<IpAddr>,
    seats: BTreeMap<IpAddr, Seat>,
    /// The members to send a page in this turn.
    owed: BTreeSet<IpAddr>,
    successor: Option<IpAddr>,
    /// What its pages name, for the successor to probe.
    witness: Option<IpAddr>,

    presence_at: BootTime,
    presence_gap: Duration,
    presence_sent: BootTime,
    /// Its beacons say that it hears nobody.
    is_isolated: bool,
    /// Silence before this, when it was not yet the leader or was stalled, does not make it isolated.
    listening_since: BootTime,
    last_turn: BootTime,
    paused_until: BootTime,
    /// Until then, members may have what another leader dealt them, so only a probe shows that an address is free.
    doubts_until: BootTime,

    roll_call_at: BootTime,
    opening: Opening,
    /// Since when the successor has known the Services better than this node.
    outshone_since: Option<BootTime>,

    inquiries: Inquiries,
    to_review: BTreeSet<IpAddr>,
    review_all: bool,
    /// The members with addresses on the way out.
    releasing: BTreeSet<IpAddr>,
    /// Pairs of an address and a member that refused it, and when they are all forgotten.
    refusals: (BTreeSet<(IpAddr, IpAddr)>, BootTime),
    /// During a rebalance, how uneven the shares were before the last wave.
    rebalance: Option<usize>,
    /// The strangers that were reported, and whether members that answer for everything were.
    told: (BTreeSet<Mac>, bool),
}

impl Leader {
    pub fn new(cx: &mut Context, me: Node, holder_state: &HolderState<'_>) -> Self {
        let now = cx.now();
        let mut leader = Self {
            me,
            since: now,
            ledger: Ledger::default(),
            founded: Version::default(),
            predecessor: holder_state.predecessor,
            seats: BTreeMap::new(),
            owed: BTreeSet::new(),
            successor: None,
            witness: None,
            presence_at: now,
            presence_gap: cx.intervals.claim_wait(),
            presence_sent: now,
            is_isolated: false,
            listening_since: now,
            last_turn: now,
            paused_until: now,
            doubts_until: if holder_state.is_recent { now } else { now + PEER_LIVES_FOR },
            roll_call_at: now,
            opening: Opening::Assembling,
            outshone_since: None,
            inquiries: Inquiries::default(),
            to_review: cx.wanted.keys().copied().collect(),
            review_all: true,
            releasing: BTreeSet::new(),
            refusals: (BTreeSet::new(), now),
            rebalance: None,
            told: (BTreeSet::new(), false),
        };
        leader.inherit(cx, holder_state);
        leader
    }

    fn inherit(&mut self, cx: &mut Context, holder_state: &HolderState<'_>) {
        for (&at, profile) in &holder_state.book.members {
            let mut seat = Seat::new(cx, profile.clone(), cx.now());
            seat.has_joined = true;
            if holder_state.predecessor == Some(at) {
                seat.inherited_from(cx, holder_state.witness);
            }
            self.seats.insert(at, seat);
            self.ledger.write(Row::Member(at, Some(profile.clone())));
        }
        for (&address, &keeper) in &holder_state.book.keepers {
            match keeper {
                Keeper::Member(at, _) if holder_state.is_recent && self.seats.contains_key(&at) => {
                    self.write(cx, address, Some(keeper));
                }
                _ => self.inquire(cx, address, Care::Thorough),
            }
        }
        self.founded = self.ledger.latest;
    }

    pub fn reconsider(&mut self, address: IpAddr) {
        self.to_review.insert(address);
    }

    pub fn reconsider_all(&mut self) {
        self.review_all = true;
    }

    fn seat_with(&self, mac: Mac) -> Option<(IpAddr, &Seat)> {
        self.seats.iter().find(|(_, seat)| seat.profile.mac == mac).map(|(at, seat)| (*at, seat))
    }

    pub fn is_prompt(&self, cx: &Context, member: IpAddr) -> bool {
        self.seats.get(&member).is_some_and(|seat| seat.prompt(cx).is_some())
    }

    /// This node has `address` for another purpose, and so counts as a stranger.
    pub fn occupies(&mut self, address: IpAddr) {
        self.inquiries.confirm(self.me.mac, address);
    }

    pub fn answered(&mut self, cx: &mut Context, mac: Mac, address: IpAddr) {
        let member = self.seat_with(mac).map(|(at, _)| at);
        if member.is_none() && cx.link.gateway == Some(mac) {
            return;
        }
        if let Some(Keeper::Member(at, _)) = self.ledger.keeper(address) {
            // On another link a member has another MAC, so any that is no other member's is taken for it.
            if member.is_none_or(|member| member == at) {
                self.seats.get_mut(&at).into_iter().for_each(|seat| seat.kernel_answered(cx, address));
            }
        } else {
            self.inquiries.answered(cx, mac, address);
        }
    }

    pub fn read(&mut self, cx: &mut Context, from: IpAddr, report: Report) {
        let seat = self.seats.get(&from);
        let contact = seat.and_then(|seat| seat.contact).filter(|contact| contact.session == report.session);
        let sent = seat.filter(|_| contact.is_some()).map_or(Version::default(), |seat| seat.sent);
        if contact.is_some_and(|last| last.is_broken(cx)) || report.copied.max(report.obeyed) > sent {
            return cx.send(from, Datagram::Unknown(report.session));
        }
        let overtaken = contact.is_some_and(|last| report.stamp.0 < last.stamp.0 || report.copied < last.copied);
        if overtaken || (seat.is_none() && self.seats.len() >= MAX_MEMBERS) {
            return;
        }
        if seat.is_none() {
            self.opening.joined(cx);
            if report.witness.is_some() {
                // It comes with addresses, which another leader may have dealt it.
                self.doubts_until = cx.now() + DOUBTS_LAST;
            }
        }
        if seat.is_none_or(|seat| seat.profile != report.profile) {
            self.ledger.write(Row::Member(from, Some(report.profile.clone())));
        }
        let admitted = cx.now() + cx.intervals.newcomer_waits();
        let seat = self.seats.entry(from).or_insert_with(|| Seat::new(cx, report.profile.clone(), admitted));
        let before = seat.summary(cx, self.founded);
        seat.heard(cx, &report);
        seat.sent = sent;
        if seat.summary(cx, self.founded) != before {
            self.roll_call_at = cx.now();
        }
        if report.echo.is_some() && !mem::replace(&mut seat.has_joined, true) && from != self.me.address {
            cx.tell(Change::Joined(report.profile.name.clone()));
        }
        self.owed.insert(from);
        if report.wants_rebalance {
            self.rebalance = Some(usize::MAX);
            self.seats.values_mut().for_each(|seat| seat.unreachable.clear());
        }
        for &(address, remark) in &report.remarks {
            self.heed(cx, from, &report, address, remark);
        }
    }

    fn standing(&self, cx: &Context) -> Standing {
        // By the echo, as reports that waited out a stall of this node arrive as if they were new.
        let follows =
            |seat: &Seat| cx.within(cx.intervals.reply_window(), seat.contact.and_then(|contact| contact.echo));
        let followers = self.seats.iter().filter(|(at, seat)| **at != self.me.address && follows(seat)).count();
        let saturate = |count: u64| u16::try_from(count).unwrap_or(u16::MAX);
        Standing { followers: saturate(followers as u64), serving_for: saturate((cx.now() - self.since).as_secs()) }
    }

    /// Hears another node's beacon, and returns whether that is a leader with a better case (rule 7).
    pub fn yields_to(&mut self, cx: &Context, from: IpAddr, beacon: Beacon) -> bool {
        if matches!(beacon, Beacon::Presence(_) | Beacon::Claim(_) | Beacon::Resigned | Beacon::Isolated) {
            self.presence_at = self.presence_at.min(self.presence_sent + cx.intervals.claim_wait());
        }
        if matches!(beacon, Beacon::Presence(_) | Beacon::Resigned) {
            self.doubt(cx);
        }
        if beacon == Beacon::Isolated {
            // That node has every address. It may be deaf for long, so this one does not wait for it to resign.
            self.doubts_until = cx.now() + DOUBTS_LAST;
        }
        let case = |standing: Standing, address| (standing.followers, standing.serving_for, Reverse(address));
        matches!(beacon, Beacon::Presence(theirs) if case(theirs, from) > case(self.standing(cx), self.me.address))
    }

    /// Another node may have been leading.
    fn doubt(&mut self, cx: &Context) {
        (self.paused_until, self.doubts_until) = (cx.now() + cx.intervals.pause(), cx.now() + DOUBTS_LAST);
        self.inquiries.start_over();
        self.seats.values_mut().for_each(Seat::forget_probes);
    }

    pub fn is_paused(&mut self, cx: &mut Context) -> bool {
        if cx.now() - mem::replace(&mut self.last_turn, cx.now()) > cx.intervals.in_touch() {
            self.presence_at = cx.now();
            if !self.is_isolated {
                self.listening_since = cx.now();
            }
            self.doubt(cx);
        }
        !cx.timer.due(self.paused_until)
    }

    pub fn turn(&mut self, cx: &mut Context, hand: &Hand) {
        let is_paused = self.is_paused(cx);
        self.send_presence(cx);
        if !is_paused {
            self.call_roll(cx);
            self.deal(cx);
        }
        self.name_witness(cx, hand);
        self.send_pages(cx);
    }

    fn send_presence(&mut self, cx: &mut Context) {
        let is_isolated = cx.reception.is_isolated(&mut cx.timer, self.listening_since);
        if mem::replace(&mut self.is_isolated, is_isolated) != is_isolated {
            self.presence_at = cx.now();
        }
        if cx.timer.every(&mut self.presence_at, self.presence_gap) {
            (self.presence_sent, self.presence_gap) = (cx.now(), (self.presence_gap * 2).min(PRESENCE_EVERY));
            cx.beacon(if is_isolated { Beacon::Isolated } else { Beacon::Presence(self.standing(cx)) });
        }
    }

    /// A successor that probed a witness which is gone would take this node's kernel for dead. Pages may be lost, so the
    /// link is told.
    fn name_witness(&mut self, cx: &mut Context, hand: &Hand) {
        if self.witness.take_if(|named| !hand.holds(*named)).is_some() {
            cx.beacon(Beacon::WitnessGone);
        }
        self.witness = self.witness.or(hand.witness());
    }

    fn successor(&self) -> Option<&Seat> {
        self.seats.get(&self.successor?)
    }

    /// The successor is sent each change at once, and the others those that concern them. The rest waits for a report.
    fn send_pages(&mut self, cx: &mut Context) {
        let lacks_news = |successor: &Seat| {
            successor.sent < self.ledger.latest && successor.contact.is_some_and(|it| it.copied == successor.sent)
        };
        if self.successor().is_some_and(lacks_news) {
            self.owed.extend(self.successor);
        }
        if !cx.reception.hears(cx.now()) {
            // This node may be deaf, and then its verdicts are wrong. A member that reports is still answered.
            self.owed.retain(|to| *to == self.me.address);
        }
        for to in mem::take(&mut self.owed) {
            let Some(seat) = self.seats.get_mut(&to) else { continue };
            let Some(contact) = seat.contact else { continue };
            let (rows, through) = self.ledger.page(contact.copied);
            seat.sent = seat.sent.max(through);
            let page = Page {
                session: contact.session,
                stamp: cx.stamp(),
                echo: contact.stamp,
                place: seat.place,
                witness: self.witness,
                after: contact.copied,
                through,
                latest: self.ledger.latest,
                rows,
            };
            cx.send(to, Datagram::Page(page));
        }
    }
}
