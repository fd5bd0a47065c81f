//! The leader: admits members, replicates the table to them, and resolves conflicts with other leaders. What it writes
//! in the table is decided in `assignment`.

mod assignment;
mod expiring;
mod liveness;
mod lookups;
mod member_state;
mod moves;
mod offers;
mod presence;
mod spread;
mod sweep;
mod unreachable;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use self::assignment::{Pending, Refusals, Reported};
use self::liveness::Startup;
use self::lookups::{Effort, Lookups};
use self::member_state::MemberState;
use self::moves::Moves;
use self::offers::Offers;
use self::presence::Presence;
use self::unreachable::Retries;
use super::context::Context;
use super::held::HeldAddresses;
use super::leader_election::Heard;
use super::table::{Replica, Table};
use super::timing::PROBE_FIRST_FOR;
use super::{Beacon, Cause, Change, Datagram, Entry, MAX_MEMBERS, Outcome, Owner, Precedence, Report, Update, Version};
use crate::base::{BootTime, Mac};
use crate::election::Node;
use crate::election::timing::PEER_LIVES_FOR;

/// What a new leader knew as a member.
pub struct Inherited<'a> {
    pub replica: &'a Replica,
    pub is_recent: bool,
    /// The last update from the previous leader.
    pub predecessor: Option<Heard>,
    /// The predecessor's probe address.
    pub probe_address: Option<IpAddr>,
    /// How many probes for it went unanswered during the claim.
    pub unanswered_probes: u8,
}

pub struct Leader {
    me: Node,
    since: BootTime,
    table: Table,
    /// The table's version once it had all inherited entries.
    inherited_version: Version,
    predecessor: Option<IpAddr>,
    members: BTreeMap<IpAddr, MemberState>,
    /// The members that are sent an update in this turn.
    to_update: BTreeSet<IpAddr>,
    successor: Option<IpAddr>,
    /// The address that its updates name, for the successor to probe.
    probe_address: Option<IpAddr>,

    presence: Presence,
    last_turn: BootTime,
    paused_until: BootTime,
    /// Until this time, members may hold what another leader assigned, so only a probe shows that an address is free.
    probe_first_until: BootTime,

    liveness_check_at: BootTime,
    startup: Startup,
    /// Since when the successor's list of Services has been more current than this node's.
    successor_fresher_since: Option<BootTime>,

    lookups: Lookups,
    pending: Pending,
    moves: Moves,
    offers: Offers,
    refusals: Refusals,
    /// The addresses for which their present holders do not answer.
    unanswered: BTreeSet<IpAddr>,
    retries: Retries,
    reported: Reported,
}

impl Leader {
    pub fn new(cx: &mut Context, me: Node, inherited: &Inherited<'_>) -> Self {
        let now = cx.now();
        let mut leader = Self {
            me,
            since: now,
            table: Table::from_replica(inherited.replica),
            inherited_version: Version::default(),
            predecessor: inherited.predecessor.map(|heard| heard.from),
            members: BTreeMap::new(),
            to_update: BTreeSet::new(),
            successor: None,
            probe_address: None,
            presence: Presence::new(cx),
            last_turn: now,
            paused_until: now,
            probe_first_until: if inherited.is_recent { now } else { now + PEER_LIVES_FOR },
            liveness_check_at: now,
            startup: Startup::Replicating,
            successor_fresher_since: None,
            lookups: Lookups::default(),
            pending: Pending { to_review: cx.wanted.keys().copied().collect(), review_all: true, ..Pending::default() },
            moves: Moves::default(),
            offers: Offers::default(),
            refusals: Refusals::default(),
            unanswered: BTreeSet::new(),
            retries: Retries::default(),
            reported: Reported::default(),
        };
        if !cx.volunteers.is_empty() {
            // The replica may lack the predecessor's last offers, and a volunteer cannot say that it has taken one.
            leader.probe_first_until = now + PROBE_FIRST_FOR;
        }
        leader.inherit(cx, inherited);
        leader
    }

    fn inherit(&mut self, cx: &mut Context, inherited: &Inherited<'_>) {
        for (&node, info) in &inherited.replica.members {
            let mut member = MemberState::new(cx, info.clone(), cx.now());
            member.has_joined = true;
            if let Some(heard) = inherited.predecessor.filter(|heard| heard.from == node) {
                member.inherited_from(cx, heard.at, inherited);
            }
            self.members.insert(node, member);
        }
        for (&address, &owner) in &inherited.replica.owners {
            match owner {
                Owner::Member(node, _) if inherited.is_recent && self.members.contains_key(&node) => {
                    self.track_owner(cx, address, Some(owner));
                }
                Owner::Nobody if inherited.is_recent => self.track_owner(cx, address, Some(owner)),
                _ => {
                    if matches!(owner, Owner::Member(node, _) if Some(node) == self.predecessor) {
                        self.depart(cx, address, Cause::Silent);
                    }
                    self.look_up(cx, address, Effort::Thorough);
                }
            }
        }
        self.inherited_version = self.table.latest;
    }

    pub fn set_mac(&mut self, mac: Mac) {
        self.me.mac = mac;
    }

    pub fn reconsider(&mut self, address: IpAddr) {
        self.pending.to_review.insert(address);
    }

    pub fn reconsider_all(&mut self) {
        self.pending.review_all = true;
    }

    /// Where the table has `address`, once this node's own `replica` has caught up and unless it is moving.
    pub fn outcome(&self, cx: &Context, address: IpAddr, replica: &Replica) -> Option<Outcome> {
        match self.table.owner(address).filter(|owner| replica.owners.get(&address) == Some(owner))? {
            Owner::Member(node, _) => {
                let name = self.members.get(&node)?.info.name.clone();
                Some(if self.unanswered.contains(&address) { Outcome::Unreachable(name) } else { Outcome::Held(name) })
            }
            Owner::Nobody => Some(Outcome::Nowhere),
            Owner::ForeignHost(mac) => {
                Some(cx.volunteers.with_mac(mac).map_or(Outcome::ForeignHost(mac), |it| Outcome::Held(it.name.clone())))
            }
            Owner::Unknown | Owner::Releasing(_) => None,
        }
    }

    fn member_with_mac(&self, mac: Mac) -> Option<(IpAddr, &MemberState)> {
        self.members.iter().find(|(_, member)| member.info.mac == mac).map(|(node, member)| (*node, member))
    }

    pub fn is_responsive(&self, cx: &Context, node: IpAddr) -> bool {
        self.members.get(&node).is_some_and(|member| member.responsive(cx).is_some())
    }

    /// This node has `address` for another purpose, and so counts as a foreign host.
    pub fn occupies(&mut self, address: IpAddr) {
        self.lookups.confirm(self.me.mac, address);
    }

    pub fn answered(&mut self, cx: &mut Context, mac: Mac, address: IpAddr) {
        let answerer = self.member_with_mac(mac).map(|(node, _)| node);
        if answerer.is_none() && cx.link.gateway == Some(mac) {
            return;
        }
        if let Some(Owner::Member(node, _)) = self.table.owner(address) {
            // On another link a member has another MAC, so any that is no other member's is taken for it.
            if answerer.is_none_or(|answerer| answerer == node) {
                self.members.entry(node).and_modify(|member| member.kernel_answered(cx, node, Node { address, mac }));
            }
        } else {
            self.lookups.answered(cx, mac, address);
        }
        if answerer == Some(address)
            && let Some(expiring) = self.members.get_mut(&address).and_then(|member| member.expiring.as_mut())
        {
            expiring.handle_answer(address);
            self.liveness_check_at = cx.now();
        }
    }

    pub fn handle_echo_reply(&mut self, address: IpAddr) {
        if let Some(Owner::Member(node, _)) = self.table.owner(address)
            && let Some(expiring) = self.members.get_mut(&node).and_then(|member| member.expiring.as_mut())
        {
            expiring.handle_echo_reply(address);
        }
    }

    pub fn handle_report(&mut self, cx: &mut Context, from: IpAddr, mut report: Report) {
        let member = self.members.get(&from);
        let last = member.and_then(|member| member.last_report).filter(|last| last.session == report.session);
        let sent = member.filter(|_| last.is_some()).map_or(Version::default(), |member| member.sent);
        if last.is_some_and(|last| last.is_broken(cx)) || report.replicated.max(report.applied) > sent {
            return cx.send(from, Datagram::Unknown(report.session));
        }
        if let Some(version) = report.digest.and_then(|digest| self.table.version_of(digest)) {
            report.replicated = version;
        }
        let overtaken = last.is_some_and(|last| report.stamp.0 < last.stamp.0 || report.replicated < last.replicated);
        if overtaken || (member.is_none() && self.members.len() >= MAX_MEMBERS) {
            return;
        }
        if member.is_none() {
            self.startup.joined(cx);
            if report.probe_address.is_some() {
                // It joins with addresses, which another leader may have assigned.
                self.probe_first_until = cx.now() + PROBE_FIRST_FOR;
            }
        }
        if member.is_none_or(|member| member.info != report.info) {
            self.table.write(Entry::Member(from, Some(report.info.clone())));
        }
        let admitted = cx.now() + cx.intervals.admission_delay();
        let member = self.members.entry(from).or_insert_with(|| MemberState::new(cx, report.info.clone(), admitted));
        let before = member.summary(cx, self.inherited_version);
        member.record_report(cx, &report);
        member.sent = sent;
        if member.summary(cx, self.inherited_version) != before {
            self.liveness_check_at = cx.now();
        }
        if report.echo.is_some() && !mem::replace(&mut member.has_joined, true) && from != self.me.address {
            cx.tell(Change::Joined(report.info.name.clone()));
        }
        self.to_update.insert(from);
        if report.wants_rebalance {
            self.pending.rebalance = Some(usize::MAX);
            self.members.values_mut().for_each(|member| member.unreachable.clear());
        }
        if let Some(request) = report.wants_move {
            self.moves.ask(request);
        }
        for &correction in &report.corrections {
            self.apply_correction(cx, from, &report, correction);
        }
    }

    fn precedence(&self, cx: &Context) -> Precedence {
        // The echo decides, as reports that were queued while this node was stalled arrive as if they were new.
        let follows = |member: &MemberState| {
            cx.within(cx.intervals.reply_window(), member.last_report.and_then(|last| last.echo))
        };
        let followers =
            self.members.iter().filter(|(node, member)| **node != self.me.address && follows(member)).count();
        let saturate = |count: u64| u16::try_from(count).unwrap_or(u16::MAX);
        Precedence { followers: saturate(followers as u64), serving_for: saturate((cx.now() - self.since).as_secs()) }
    }

    /// Handles another node's beacon, and returns whether that is a leader with higher precedence (rule 7).
    pub fn yields_to(&mut self, cx: &Context, from: IpAddr, beacon: Beacon) -> bool {
        if matches!(beacon, Beacon::Presence(_) | Beacon::Claim(_) | Beacon::Resigned | Beacon::Isolated) {
            self.presence.send_soon(cx);
        }
        if matches!(beacon, Beacon::Presence(_) | Beacon::Resigned) {
            self.suspect_rival(cx);
        }
        if beacon == Beacon::Isolated {
            // That node has every address. It may be deaf for long, so this one does not wait for it to resign.
            self.probe_first_until = cx.now() + PROBE_FIRST_FOR;
        }
        let key = |precedence: Precedence, address| (precedence.followers, precedence.serving_for, Reverse(address));
        matches!(beacon, Beacon::Presence(theirs) if key(theirs, from) > key(self.precedence(cx), self.me.address))
    }

    /// Another node may have been the leader, so this one pauses and discards what its probes have shown.
    fn suspect_rival(&mut self, cx: &Context) {
        (self.paused_until, self.probe_first_until) = (cx.now() + cx.intervals.pause(), cx.now() + PROBE_FIRST_FOR);
        self.lookups.start_over();
        self.offers.wait_again(cx);
        self.members.values_mut().for_each(MemberState::forget_probes);
    }

    pub fn is_paused(&mut self, cx: &mut Context) -> bool {
        if cx.now() - mem::replace(&mut self.last_turn, cx.now()) > cx.intervals.in_touch() {
            self.presence.was_stalled(cx.now());
            self.suspect_rival(cx);
        }
        !cx.timer.due(self.paused_until)
    }

    pub fn turn(&mut self, cx: &mut Context, held: &HeldAddresses) {
        let is_paused = self.is_paused(cx);
        if self.presence.is_due(cx) {
            cx.beacon(if self.presence.is_isolated { Beacon::Isolated } else { Beacon::Presence(self.precedence(cx)) });
        }
        if !is_paused {
            self.check_liveness(cx);
            self.assign_addresses(cx);
        }
        self.choose_probe_address(cx, held);
        self.send_updates(cx);
    }

    /// A successor that probed a released address would take this node's kernel for dead. Updates may be lost, so a
    /// beacon says that the probe address is gone.
    fn choose_probe_address(&mut self, cx: &mut Context, held: &HeldAddresses) {
        if self.probe_address.take_if(|named| !held.holds(*named)).is_some() {
            cx.beacon(Beacon::ProbeAddressGone);
        }
        self.probe_address = self.probe_address.or(held.probe_address());
    }

    fn successor(&self) -> Option<&MemberState> {
        self.members.get(&self.successor?)
    }

    /// The successor is sent each change at once, and the others those that concern them. The rest waits for a report.
    fn send_updates(&mut self, cx: &mut Context) {
        let is_behind = |successor: &MemberState| {
            successor.sent < self.table.latest
                && successor.last_report.is_some_and(|it| it.replicated == successor.sent)
        };
        if self.successor().is_some_and(is_behind) {
            self.to_update.extend(self.successor);
        }
        if !cx.reception.hears(cx.now()) {
            // This node may be deaf, and then its decisions are wrong. A member that reports is still answered.
            self.to_update.retain(|to| *to == self.me.address);
        }
        for to in mem::take(&mut self.to_update) {
            let Some(member) = self.members.get_mut(&to) else { continue };
            let Some(last) = member.last_report else { continue };
            let (entries, through) = self.table.changes_after(last.replicated);
            member.sent = member.sent.max(through);
            let update = Update {
                session: last.session,
                stamp: cx.stamp(),
                echo: last.stamp,
                rank: member.rank,
                probe_address: self.probe_address,
                after: last.replicated,
                through,
                latest: self.table.latest,
                entries,
            };
            cx.send(to, Datagram::Update(update));
        }
    }
}
