//! The holder: refreshes the address, sends heartbeats and presence probes, and releases the VIP when a rule requires
//! it.

mod announcements;
mod handover;
mod reclaim;
mod rivals;

use std::time::Duration;

use self::announcements::Announcements;
pub use self::handover::is_fit;
use self::handover::{Handover, Offer};
use self::rivals::Challenger;
use super::context::Context;
use super::peers::Answerer;
use super::quorum;
use super::receive::Received;
use super::search::Target;
use super::standby::Promotion;
use super::transmit::Via;
use crate::base::BootTime;
use crate::election::timing::{BEACON_TIMEOUT, LAPSES_AFTER, REFRESH_EVERY};
use crate::election::{
    Action, Ask, Ballot, Change, Gain, HolderState, Loss, Node, Note, Owner, Role, Tag, VipIndex, Warning,
};

/// The frames that a new holder sends at once: both forms of announcement, and a presence probe.
pub const FIRST_FRAMES: usize = 3;
/// How long a stopping holder goes on offering the VIP to standbys that do not take it.
const STOP_OFFERS_FOR: Duration = Duration::from_millis(1500);
/// The same for a holder that may not keep the VIP.
const INELIGIBLE_OFFERS_FOR: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    refreshed: BootTime,
    announcements: Announcements,
    handover: Handover,
    /// The offer that was acknowledged, from the decision to release the VIP until "go" is sent.
    acknowledged: Option<Offer>,
    /// With `--require quorum`: the support ran out during a stall, and new votes are being asked for until then.
    asking_until: Option<BootTime>,
    /// The Lease's owner and term when this holder last had no reason to yield. Any other pair is newer.
    lease_found: Option<(Owner, u64)>,
    /// The holder whose silence made this node take the VIP.
    silent_predecessor: Option<Node>,
    rival_seen: Option<BootTime>,
    /// Since when a rival that is not deaf has stayed, although this holder prevails over it.
    ignored_since: Option<BootTime>,
    /// When another node last reported that it holds the VIP, or that it had until now.
    contested: Option<BootTime>,
    challenger: Option<Challenger>,
    /// When another host's announcement was last countered.
    last_countered: Option<BootTime>,
    /// Which of the VIPs after the first was last probed for other hosts, and when.
    last_probe: (VipIndex, BootTime),
    ineligible_since: Option<BootTime>,
}

impl Holder {
    fn new(cx: &mut Context, announcements: Announcements, supported_until: Option<BootTime>) -> Self {
        let now = cx.now();
        cx.transmitter.set_role(now, Role::Holder);
        cx.lease.releasing = false;
        cx.unverified.clear_all();
        if let Some(quorum) = &mut cx.quorum {
            quorum.start_holding(now, supported_until.unwrap_or(now));
        }
        Self {
            refreshed: now,
            announcements,
            handover: Handover::default(),
            acknowledged: None,
            asking_until: None,
            lease_found: cx.lease.tenure(),
            silent_predecessor: None,
            rival_seen: None,
            ignored_since: None,
            contested: None,
            challenger: None,
            last_countered: None,
            last_probe: (VipIndex::LEAD, now),
            ineligible_since: None,
        }
    }

    /// The hot path: the address and its announcement come before anything else.
    pub fn take(cx: &mut Context, Promotion { gain, supported_until }: Promotion) -> Self {
        let now = cx.now();
        let announcements =
            if gain == Gain::Adopted { Announcements::routine(now) } else { Announcements::urgent(now) };
        let mut holder = Self::new(cx, announcements, supported_until);
        if let Gain::Silence(predecessor) = gain {
            holder.silent_predecessor = Some(predecessor);
        }
        cx.act(Action::Take);
        holder.announcements.advance(cx);
        holder.send_reports(cx);
        cx.log(Change::Gained(gain));
        if gain != Gain::Adopted {
            cx.warn_other_groups(Warning::Takeover);
        }
        holder
    }

    pub fn inherit(cx: &mut Context, holder_state: HolderState) -> Self {
        // Support that lasts longer than a majority can give came from a Lease, under other settings.
        let by_majority =
            holder_state.supported_until.filter(|until| *until <= cx.now() + quorum::support(cx.intervals));
        let holder = Self::new(cx, Announcements::routine(cx.now() + REFRESH_EVERY), by_majority);
        cx.transmitter.tenure_changed = holder_state.since;
        cx.lease.supported_until = holder_state.supported_until;
        // This node sent nothing between the two instances, which to its peers is the same as a stall.
        cx.stalled = Some(cx.now());
        cx.reception.expect_by(cx.now() + BEACON_TIMEOUT);
        cx.report_by_udp_now();
        cx.log(Change::Gained(Gain::Inherited));
        Self { refreshed: holder_state.refreshed, ..holder }
    }

    pub fn holder_state(&self, cx: &Context) -> HolderState {
        let supported_until = cx.quorum.as_ref().map(|quorum| quorum.supported_until).or(cx.lease.supported_until);
        HolderState { since: cx.transmitter.tenure_changed, refreshed: self.refreshed, supported_until }
    }

    /// Takes the address off the link, and only then sends "go" to a successor.
    pub fn let_go(&self, cx: &mut Context, loss: Loss) {
        let now = cx.now();
        cx.act(Action::Release);
        cx.transmitter.set_role(now, Role::Standby);
        if let Some(Offer { to, via, ticket, .. }) = self.acknowledged {
            let support = cx.quorum.as_ref().map(|quorum| Ballot::Support(quorum.supported_until - now));
            cx.peers.may_hold(to.mac);
            match via {
                Via::Udp => cx.send(to.address, Some(Note::Go(ticket)), support),
                Via::Link => cx.frame(Some(to.mac), Ask::Nothing, Some(Note::Go(ticket))),
            }
        }
        if let Some(quorum) = &mut cx.quorum {
            quorum.stop_holding(now);
            if self.acknowledged.is_some() {
                quorum.hand_over(now);
            }
        }
        // A vipd successor overwrites the Lease, and releasing it would let a kube-vip in first.
        let succeeded = self.acknowledged.is_some() || cx.peers.candidates(now).next().is_some();
        if cx.requires_lease()
            || (!succeeded
                && matches!(loss, Loss::Stopping | Loss::NoCarrier | Loss::AddressRefused | Loss::Ineligible(_)))
        {
            cx.lease.start_releasing(now);
        }
        if loss == Loss::LeaseTaken {
            cx.lease.forget_predecessors();
        }
        cx.log(Change::Lost(loss));
        // A link that is back in a moment keeps its connections.
        if !matches!(loss, Loss::NoAddress | Loss::NoCarrier) {
            cx.act(Action::ResetConnections);
        }
    }

    /// Checks that the address, the Lease and the majority have not expired (rule 1 and P3). This runs before every
    /// event, because no late event can undo an expiry.
    pub fn check_expiry(&mut self, cx: &mut Context) -> Option<Loss> {
        let now = cx.now();
        if cx.due(self.refreshed + LAPSES_AFTER) {
            return Some(Loss::Lapsed);
        }
        if cx.requires_lease() && cx.lease.supported_until.is_none_or(|until| cx.due(until)) {
            return Some(if cx.lease.names_another() { Loss::LeaseTaken } else { Loss::LeaseNotRenewed });
        }
        let quorum = cx.quorum.as_mut()?;
        if let Some(supported_until) = quorum.elected().filter(|_| self.asking_until.is_some()) {
            quorum.start_holding(now, supported_until);
            self.asking_until = None;
        }
        if !cx.timer.due(self.asking_until.unwrap_or(quorum.supported_until)) {
            return None;
        }
        let Some(woke) = cx.stalled.filter(|_| cx.was_just_stalled()) else { return Some(Loss::NoQuorum) };
        self.asking_until = Some(woke + quorum::support(cx.intervals));
        cx.report_by_udp_now();
        None
    }

    pub fn stalled(&mut self) {
        self.handover.withdraw();
        self.ignored_since = None;
    }

    pub fn announce_again(&mut self, cx: &mut Context) {
        self.announcements.restart(cx.now());
    }

    /// Rule 10: a refresh adds the VIPs that the last instance did not have, so it is brought forward.
    pub fn add_new_vips(&mut self, cx: &mut Context) {
        if self.asking_until.is_none() {
            cx.act(Action::Refresh { by: self.refreshed + LAPSES_AFTER });
            self.refreshed = cx.now();
        }
        self.announce_again(cx);
    }

    pub fn solicited(&mut self, cx: &mut Context, Target { mac, vip }: Target) {
        if cx.peers.iter().any(|peer| peer.node.mac == mac) {
            self.announcements.reclaim.solicited_by_peer(cx.now(), vip);
        } else if cx.identify(mac) != Answerer::Gateway {
            self.announcements.reclaim.solicited_by_foreign_host(cx.now(), vip);
        }
    }

    pub fn request_move(&mut self, cx: &mut Context, to: Option<Tag>) {
        self.handover.request(cx.now(), to);
    }

    /// Somebody else removed the address. After a stall, another node may have taken it since.
    pub fn address_gone(&mut self, cx: &mut Context) -> Option<Loss> {
        let loss = self.put_back(cx);
        if loss.is_none() {
            cx.log(Change::Restored);
        }
        loss
    }

    /// Adds and announces the VIPs again.
    pub fn put_back(&mut self, cx: &mut Context) -> Option<Loss> {
        if cx.was_just_stalled() || self.asking_until.is_some() {
            return Some(Loss::Lapsed);
        }
        self.refreshed = cx.now();
        cx.act(Action::Take);
        self.announcements.restart(cx.now());
        self.announcements.advance(cx);
        None
    }

    pub fn on_message(&mut self, cx: &mut Context, received: &Received) -> Option<Loss> {
        if received.report.role == Role::Holder || received.note == Some(Note::AnnounceAgain) {
            self.contested = Some(cx.now());
        }
        match received.note {
            Some(Note::AnnounceAgain) => self.announce_again(cx),
            Some(Note::Move(to)) => self.request_move(cx, to),
            Some(Note::Unanswered) => self.handover.on_unanswered(cx),
            Some(Note::SecondHolder) => return self.on_late_objection(cx),
            Some(Note::Answered) => self.handover.on_answered(cx),
            _ => {}
        }
        if received.report.role == Role::Holder {
            return self.on_rival_report(cx, received);
        }
        // In IPv6 the kernel's answers follow its neighbour entry, which may have the claimant's old MAC. NDP needs no budget.
        if received.report.role == Role::Claimant && received.is_new_role && cx.settings.vips[0].is_ipv6() {
            cx.frame(None, Ask::Vip(VipIndex::LEAD), None);
        }
        self.acknowledged = self.handover.accepted(cx, received);
        self.acknowledged.map(|Offer { to, cause, .. }| Loss::HandedOver { to, cause })
    }

    /// Does whatever is due.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Loss> {
        let now = cx.now();
        if let Some(loss) = self.check_expiry(cx).or_else(|| self.keep_lease(cx)) {
            return Some(loss);
        }
        let confirmed = self.asking_until.is_none();
        if confirmed && cx.due(cx.port.next_tick(self.refreshed, REFRESH_EVERY)) {
            cx.act(Action::Refresh { by: self.refreshed + LAPSES_AFTER });
            self.refreshed = now;
            cx.due(cx.port.next_tick(now, REFRESH_EVERY));
        }
        self.send_reports(cx);
        self.watch_rivals(cx);
        if !confirmed {
            return None;
        }
        self.announcements.advance(cx);
        let has_successor = self.handover.advance(cx);
        if !self.announcements.is_waiting_for_budget(cx) {
            cx.check_reception();
            self.probe_other_vips(cx);
        }
        self.check_eligibility(cx, has_successor).or_else(|| {
            let (_, asked) = cx.stopping?;
            (!has_successor || cx.due(asked + STOP_OFFERS_FOR)).then_some(Loss::Stopping)
        })
    }

    /// Rule 9: with `--check-required`, and on a witness, the VIP goes whether or not another node takes it.
    fn check_eligibility(&mut self, cx: &mut Context, has_successor: bool) -> Option<Loss> {
        let why = cx.health.bars_holding(cx.now(), &cx.settings);
        self.ineligible_since = why.map(|_| self.ineligible_since.unwrap_or(cx.now()));
        let (why, since) = why.zip(self.ineligible_since)?;
        (!has_successor || cx.due(since + INELIGIBLE_OFFERS_FOR)).then_some(Loss::Ineligible(why))
    }

    /// Sends the heartbeat and the presence probe when they are due.
    fn send_reports(&mut self, cx: &mut Context) {
        let now = cx.now();
        let prompt = cx.intervals.reply_window();
        let successor = cx.peers.candidates(now).max_by_key(|peer| {
            let stopped_answering =
                peer.udp_works(now) && now - peer.last_seen.max(cx.transmitter.tenure_changed) > prompt;
            (!stopped_answering, !peer.report.unreachable, peer.rank())
        });
        cx.transmitter.successor = successor.map(|peer| peer.node.address.into());
        if cx.udp_report_is_due() {
            let ballot = cx.quorum.as_mut().filter(|_| self.asking_until.is_some()).map(|quorum| {
                quorum.ask(now);
                Ballot::Ask
            });
            cx.send_to_all(ballot);
            // An echo reply from a peer's kernel counts towards the current holder's majority, so a stalled peer costs
            // it nothing. But an echo that has crossed a router does not bind that peer's vote.
            let stamp = cx.transmitter.stamp(now);
            let missing = cx.quorum.iter().filter(|_| !cx.links.layout.has_routed_peers).flat_map(|it| it.missing(now));
            cx.actions.extend(missing.map(|to| Action::Echo { to, stamp }));
        }
        cx.report_on_link();
    }
}
