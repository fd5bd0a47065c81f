//! How a standby handles messages, answers and announcements.

use std::time::Duration;

use super::{AnswerCheck, Followed, Precedence, Promotion, Standby};
use crate::base::Mac;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::holder::FIRST_FRAMES;
use crate::election::group::peers::{Answerer, Peer};
use crate::election::group::receive::Received;
use crate::election::group::search::{Finding, Target};
use crate::election::group::transmit::Via;
use crate::election::timing::{Intervals, PRESENCE_OVERDUE};
use crate::election::{Ballot, Change, Gain, Node, Note, Role, Ticket, VipIndex, VipSet, Warning};

impl Standby {
    pub fn on_message(&mut self, cx: &mut Context, received: &Received) -> Option<Promotion> {
        let from_followed = self.followed.is_some_and(|followed| followed.node.address == received.from.address);
        match received.report.role {
            Role::Holder => self.on_holder_report(cx, received),
            Role::Standby if from_followed => self.holder_resigned(cx),
            // Its daemon has restarted, and its kernel may still have the address.
            Role::Claimant if from_followed => {
                cx.transmitter.sees_holder_until = cx.transmitter.sees_holder_until.min(cx.now())
            }
            Role::Standby | Role::Claimant => {}
        }
        match received.note {
            Some(Note::Offer(ticket)) => self.accept(cx, received, ticket),
            Some(Note::Go(ticket)) => return self.go(cx, received, ticket),
            _ => {}
        }
        if received.report.role != Role::Holder {
            self.on_standby_report(cx, received);
        }
        None
    }

    fn on_holder_report(&mut self, cx: &mut Context, received: &Received) {
        let (now, holder) = (cx.now(), received.from);
        cx.lease.record_holder(holder.address);
        // Rule 11: a beacon shows a holder that it is not deaf. If it still reports that, only its kernel's answers
        // count.
        if !cx.peers.get(holder.address).is_some_and(Peer::is_deaf_holder) {
            self.accept_holder(cx, received);
            if received.report.deaf {
                cx.report_on_link_now();
            }
        }
        if received.via == Via::Udp && received.note.is_none() {
            let note = self.note_second_holder(cx, holder);
            let confirms = received.ballot == Some(Ballot::Ask)
                && cx.quorum.as_ref().is_some_and(|quorum| now >= quorum.free_to_confirm_at(Some(holder.address)));
            cx.send(holder.address, note, confirms.then_some(Ballot::Vote));
        }
    }

    fn accept_holder(&mut self, cx: &mut Context, received: &Received) {
        let (now, holder) = (cx.now(), received.from);
        if received.is_new_role {
            self.search.began_to_hold(now, holder.mac);
            self.holder_changed = Some(now);
        }
        self.clear_leftover(cx);
        self.on_vip_in_use(cx);
        if self.needs_reannouncement && cx.send_to(holder, cx.way_to(holder.address), Some(Note::AnnounceAgain)) {
            self.needs_reannouncement = false;
        }
        // While there are two holders, stay with the first.
        if self.followed.is_none_or(|followed| followed.node == holder) || now >= cx.transmitter.sees_holder_until {
            self.follow(cx, holder, received.heartbeat);
            self.successor = received.report.successor;
        }
    }

    /// `heartbeat` is the holder's, when its message came by UDP.
    fn follow(&mut self, cx: &mut Context, holder: Node, heartbeat: Option<Duration>) {
        let now = cx.now();
        if self.followed.is_some_and(|followed| followed.node != holder) {
            self.lose_holder(cx);
        }
        let is_read_late = self.followed.is_some_and(|it| !it.is_overdue && now >= cx.transmitter.sees_holder_until);
        weigh_backlog(cx, holder, is_read_late);
        let mut followed = self.followed.unwrap_or_else(|| {
            cx.log(Change::Following(holder));
            let announced = self.announced.take().filter(|(mac, _)| *mac == holder.mac);
            let check = AnswerCheck::new(cx, announced.map(|(_, vips)| vips).unwrap_or_default());
            Followed { node: holder, since: now, udp_until: now, is_overdue: false, check }
        });
        // A holder that does not see this node will soon stop sending it heartbeats.
        if let Some(heartbeat) = heartbeat.filter(|_| cx.way_to(holder.address) == Via::Udp) {
            followed.udp_until = now + Intervals { heartbeat }.overdue();
        }
        let extra_gap = cx.peers.get(holder.address).map_or(Duration::ZERO, |peer| peer.extra_gap);
        self.presence_overdue = PRESENCE_OVERDUE + extra_gap;
        let overdue = if now < followed.udp_until { followed.udp_until } else { now + self.presence_overdue };
        cx.transmitter.sees_holder_until = overdue;
        self.search.expect(Some(Target { mac: holder.mac, vip: VipIndex::LEAD }), overdue);
        (self.followed, self.cause) = (Some(Followed { is_overdue: false, ..followed }), Gain::Silence(holder));
        (self.waiting, self.override_pending, self.expiry) = (None, None, None);
    }

    /// The holder is overdue, and another node has reported since that it holds the VIP. This node has most likely
    /// missed the end of a move, and a claim would draw answers from a holder that has just spent its budget (P9).
    pub(super) fn follow_later_holder(&mut self, cx: &mut Context) {
        let overdue = self.followed.filter(|it| it.is_overdue).and_then(|it| cx.peers.get(it.node.address));
        let Some(last_seen) = overdue.map(|peer| peer.last_seen) else { return };
        let is_later = |peer: &&Peer| {
            peer.is_working_holder() && peer.last_seen > last_seen && cx.now() - peer.last_seen < PRESENCE_OVERDUE
        };
        let Some(&later) = cx.peers.iter().find(is_later) else { return };
        self.follow(cx, later.node, None);
        self.successor = later.report.successor;
        cx.timer.again();
    }

    /// The holder has gone silent. If it was checked only in slots, other groups may not notice for a long time.
    pub(super) fn lose_holder(&mut self, cx: &mut Context) {
        let followed = self.followed.take().filter(|_| self.presence_overdue > PRESENCE_OVERDUE);
        if let Some(mac) = followed.map(|followed| followed.node.mac).or(self.foreign_holder()) {
            cx.warn_other_groups(Warning::HolderSilent(mac));
        }
    }

    /// Another group has found `mac` silent. If this one is waiting for a slot to check that host, it probes now.
    pub fn suspect(&mut self, cx: &mut Context, mac: Mac) {
        let now = cx.now();
        let awaits_slot = match self.followed {
            Some(followed) => {
                followed.node.mac == mac && (followed.udp_until..cx.transmitter.sees_holder_until).contains(&now)
            }
            None => matches!(self.search.finding, Finding::Alive(target) if target.mac == mac),
        };
        if awaits_slot && !self.search.is_under_way() {
            cx.transmitter.sees_holder_until = now;
            self.search.probe_now(now);
        }
    }

    fn holder_resigned(&mut self, cx: &mut Context) {
        let now = cx.now();
        // Leave a successor the time for which its "go" is valid, but do not put off a search that is due or under way.
        if !self.search.is_under_way() {
            self.search.expect(None, cx.transmitter.sees_holder_until.clamp(now, now + cx.intervals.heartbeat));
        }
        (self.followed, self.cause, cx.transmitter.sees_holder_until) = (None, Gain::Vacant, now);
        self.expiry = None;
        let successor =
            cx.peers.iter().find(|peer| peer.is_working_holder() && now - peer.last_seen < cx.intervals.heartbeat);
        if let Some(&successor) = successor {
            self.follow(cx, successor.node, None);
            self.successor = successor.report.successor;
        }
    }

    fn accept(&mut self, cx: &mut Context, received: &Received, ticket: Ticket) {
        // An offer that comes as a frame has a copy on each link. One that is read after a stall must not make "go" valid again.
        if self.accepted.is_some_and(|(from, known, _)| (from, known) == (received.from, ticket)) {
            return;
        }
        // The node that offers may not know that there is a second holder, but this one does (P2).
        let holds =
            |peer: &Peer| peer.is_working_holder() && cx.now() - peer.last_seen < PRESENCE_OVERDUE + peer.extra_gap;
        if cx.peers.iter().any(|peer| peer.node != received.from && holds(peer)) {
            return;
        }
        let frames = FIRST_FRAMES + usize::from(received.via == Via::Link);
        // The search for a lost link has used some of the budget.
        let is_for_lost_link = cx.report().links.shortfall < received.report.links.shortfall;
        if cx.is_able()
            && cx.has_room(frames, if is_for_lost_link { Urgency::Vital } else { Urgency::Urgent })
            && cx.send_to(received.from, received.via, Some(Note::Accept(ticket)))
        {
            self.accepted = Some((received.from, ticket, cx.now()));
        }
    }

    fn go(&mut self, cx: &mut Context, received: &Received, ticket: Ticket) -> Option<Promotion> {
        let (_, _, accepted) = self.accepted.take_if(|offer| (offer.0, offer.1) == (received.from, ticket))?;
        if self.followed.is_some() || !cx.is_able() {
            return None;
        }
        let gain = Gain::HandedOver(received.from);
        let supported_until = match received.ballot {
            // The support was measured after the acknowledgement, so counting from then errs on the safe side.
            Some(Ballot::Support(remaining)) => Some(accepted + remaining),
            _ => None,
        };
        let supported = cx.quorum.is_none() || supported_until > Some(cx.now());
        let verified = cx.unverified.next_to_probe().is_none();
        if cx.now() - accepted <= cx.intervals.go_valid() && supported && verified && !cx.requires_lease() {
            return Some(Promotion { gain, supported_until });
        }
        self.search.assume_silence(cx.now());
        (self.cause, self.precedence) = (gain, Precedence::Invited);
        None
    }

    pub fn on_answer(&mut self, cx: &mut Context, from: Target) {
        if !self.counts(cx, from) {
            return;
        }
        let sees_holder = cx.now() < cx.transmitter.sees_holder_until;
        if let Some(followed) = self.followed.as_mut().filter(|it| sees_holder && it.check.awaits(from.vip)) {
            followed.check.prove(cx, followed.node, from.vip);
            return note_owner(cx, from);
        }
        if !self.search.answer(cx.now(), from) {
            return;
        }
        note_owner(cx, from);
        // An answer to a broadcast stops a claim. It may come from a cache, so it does not show that the host is up.
        self.withdraw_claim(cx);
        self.listen_in_full(cx);
        if matches!(self.search.finding, Finding::Alive(_)) {
            if self.vote_requested {
                self.vote_refused = Some(cx.now());
            }
            self.on_vip_in_use(cx);
            self.clear_leftover(cx);
        }
    }

    pub fn on_vip_echoed(&mut self, cx: &mut Context, vip: VipIndex) {
        self.expiry.iter_mut().for_each(|expiry| expiry.on_reply(vip));
        if self.search.doubt_expiry(cx.now()) {
            self.withdraw_claim(cx);
        }
    }

    /// Handles an unmarked announcement. It is from a new holder whose presence probe is about to follow, or from a
    /// foreign host.
    pub fn on_announcement(&mut self, cx: &mut Context, from: Target) {
        cx.peers.may_hold(from.mac);
        self.search.began_to_hold(cx.now(), from.mac);
        note_owner(cx, from);
        match &mut self.followed {
            Some(followed) if followed.node.mac == from.mac => followed.check.prove(cx, followed.node, from.vip),
            _ => {
                self.announced.take_if(|(mac, _)| *mac != from.mac);
                self.announced.get_or_insert((from.mac, VipSet::default())).1.insert(from.vip);
            }
        }
        let known = match self.search.finding {
            Finding::Alive(target) => target.mac == from.mac,
            Finding::Nothing => cx.now() < cx.transmitter.sees_holder_until || self.adopting,
            Finding::Silence => false,
        };
        if !known && self.counts(cx, from) {
            self.on_vip_in_use(cx);
            self.search.announced(from, cx.now() + PRESENCE_OVERDUE);
        }
    }

    fn counts(&mut self, cx: &mut Context, from: Target) -> bool {
        match cx.identify(from.mac) {
            Answerer::Vipd => true,
            Answerer::ForeignHost => self.host_to_override(cx).is_none(),
            Answerer::ProxyingStandby(_) | Answerer::Gateway => false,
        }
    }
}

/// Messages that this node was too slow to read may be the last of a holder that has failed since. It objects to no
/// claim on their strength, until the holder has answered its reply.
fn weigh_backlog(cx: &mut Context, holder: Node, is_read_late: bool) {
    let (now, lasts) = (cx.now(), cx.intervals.tenths(20));
    let confirmed = cx.peers.get(holder.address).and_then(|peer| peer.confirmed);
    let doubts_until = &mut cx.transmitter.doubts_holder_until;
    if now >= *doubts_until && is_read_late {
        *doubts_until = now + lasts;
    } else if confirmed.is_some_and(|sent| sent + lasts >= *doubts_until) {
        *doubts_until = now.min(*doubts_until);
    }
}

/// A host has shown that it has one of the VIPs.
fn note_owner(cx: &mut Context, Target { mac, vip }: Target) {
    let is_a_nodes_own = cx.peers.get(cx.settings.vips[usize::from(vip.0)]).is_some();
    match cx.identify(mac) {
        Answerer::Vipd if !is_a_nodes_own => cx.unverified.clear(vip),
        Answerer::Vipd | Answerer::ForeignHost => cx.unverified.insert(vip),
        Answerer::ProxyingStandby(_) | Answerer::Gateway => {}
    }
}
