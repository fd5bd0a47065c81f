//! The member: replicates the leader's table, and takes and releases addresses to match it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::held::HeldAddresses;
use super::moves::MoveQueue;
use super::reachability::Reachability;
use super::table::Replica;
use super::{BATCH, Beacon, Change, Correction, CorrectionKind, Datagram, Eligibility, Entry, MAX_CORRECTIONS};
use super::{MemberInfo, MoveRequest, Owner, Report, Session, Update, Version};
use crate::base::{BootTime, Mac};
use crate::election::timing::KERNEL_OUTLIVES_DAEMON;
use crate::election::{Loss, Node, Stamp};

/// How long an address that was assigned may be missing from this node's own list of Services, before it is refused.
const WATCH_MAY_LAG: Duration = Duration::from_secs(1);

/// The state that is reset when a new session begins.
#[derive(Default)]
struct SessionState {
    /// The new replica, until it is complete for the first time or the leader accepts the old one.
    new_replica: Option<Replica>,
    replicated: Version,
    applied: Version,
    /// The replica has reached the latest version that the last update named.
    is_current: bool,
    last_update: Option<Stamp>,
    may_take_until: BootTime,
    to_take: BTreeSet<IpAddr>,
    /// Addresses that were assigned to this node before its own watch showed them, and until when it waits for that.
    awaited: BTreeMap<IpAddr, BootTime>,
    refused: BTreeSet<IpAddr>,
    corrections: BTreeMap<IpAddr, CorrectionKind>,
    /// They end with the session, so that none is carried out long after its command has given up.
    moves: MoveQueue,
    report_at: BootTime,
}

#[derive(Default)]
pub struct Member {
    pub held: HeldAddresses,
    pub replica: Replica,
    pub reachability: Reachability,
    /// When the replica was last complete.
    pub replicated_at: Option<BootTime>,
    pub leader_probe_address: Option<IpAddr>,
    /// Updates that echo an earlier report may name a probe address that the leader has released.
    probe_address_gone: BootTime,
    /// Counts the times that it lost addresses which neither the leader nor the Services had taken from it.
    pub losses: u16,
    session: u32,
    state: SessionState,
    /// Addresses that have changed in the table, on the link or in the Services.
    changed: BTreeSet<IpAddr>,
    /// Reports ask for a rebalance until the leader echoes one from this time or later.
    rebalance_asked: Option<BootTime>,
}

impl Member {
    pub fn new(seed: u32) -> Self {
        let mut member = Self { session: seed, losses: seed as u16, ..Self::default() };
        member.begin_session();
        member
    }

    pub fn session(&self) -> Session {
        Session(self.session)
    }

    /// Keeps the held addresses, but gives up the right to take any that were assigned so far.
    pub fn begin_session(&mut self) {
        self.session = self.session.wrapping_add(1);
        self.state = SessionState { new_replica: Some(Replica::default()), ..SessionState::default() };
    }

    pub fn is_settled(&self) -> bool {
        let SessionState { is_current, to_take, awaited, corrections, moves, .. } = &self.state;
        let is_busy =
            self.rebalance_asked.is_some() || !(to_take.is_empty() && awaited.is_empty() && corrections.is_empty());
        *is_current && !is_busy && moves.is_empty() && self.replica.is_settled()
    }

    pub fn reconsider(&mut self, address: IpAddr) {
        self.changed.insert(address);
    }

    pub fn reconsider_held(&mut self) {
        self.changed.extend(self.held.addresses());
    }

    pub fn report_now(&mut self) {
        self.state.report_at = BootTime::default();
    }

    pub fn ask_for_rebalance(&mut self, now: BootTime) {
        self.rebalance_asked = Some(now);
        self.report_now();
    }

    pub fn ask_for_move(&mut self, request: MoveRequest) {
        self.state.moves.push(request);
        self.report_now();
    }

    pub fn forget_leader_probe_address(&mut self, now: BootTime) {
        (self.leader_probe_address, self.probe_address_gone) = (None, now);
    }

    /// Returns whether the update was accepted: it belongs to this session, and is in order.
    pub fn handle_update(&mut self, cx: &Context, update: Update) -> bool {
        let (state, echo) = (&mut self.state, BootTime::from_nanos(update.echo.0));
        let overtaken = state.last_update.is_some_and(|last| update.stamp.0 < last.0);
        let (is_first, skips) = (state.last_update.is_none(), update.after > state.replicated);
        if update.session.0 != self.session || overtaken || (skips && !is_first) || echo > cx.now() {
            return false;
        }
        if skips {
            // The leader has recognised the replica. A copy would have this node look at each of its addresses again.
            (state.new_replica, state.replicated) = (None, update.after);
            self.changed.extend(self.held.addresses());
            self.changed.extend(cx.link.me().into_iter().flat_map(|me| self.replica.addresses_of(me.address)));
        }
        state.moves.acknowledge(echo);
        (state.last_update, state.may_take_until) = (Some(update.stamp), echo + cx.intervals.may_take_for());
        self.leader_probe_address = update.probe_address.filter(|_| echo >= self.probe_address_gone);
        self.rebalance_asked.take_if(|asked| *asked <= echo);
        if update.through > state.replicated {
            (state.replicated, state.report_at) = (update.through, cx.now());
            update.entries.into_iter().for_each(|entry| self.replicate(cx, entry));
        }
        self.state.is_current = self.state.replicated >= update.latest;
        if self.state.is_current {
            self.replicated_at = Some(echo);
            if let Some(complete) = self.state.new_replica.take() {
                self.replica = complete;
                self.reconsider_held();
            }
        }
        true
    }

    fn replicate(&mut self, cx: &Context, entry: Entry) {
        if let Entry::Address(address, owner) = entry
            && owner != self.replica.owners.get(&address).copied()
        {
            self.reachability.moved(cx.now(), address, owner);
        }
        let replica = self.state.new_replica.as_mut().unwrap_or(&mut self.replica);
        if let Entry::Address(address, owner) = entry {
            let is_mine = |owner| matches!(owner, Some(Owner::Member(node, _)) if cx.is_me(node));
            let concerns_me =
                is_mine(owner) || is_mine(replica.owners.get(&address).copied()) || self.held.has(address);
            if concerns_me {
                self.changed.insert(address);
                self.state.refused.remove(&address);
                self.state.corrections.remove(&address);
            }
        }
        replica.write(entry);
    }

    /// The kernel refused `address`.
    pub fn refuse(&mut self, cx: &mut Context, address: IpAddr) {
        self.state.refused.insert(address);
        self.release(cx, address);
    }

    pub fn release(&mut self, cx: &mut Context, address: IpAddr) {
        self.lose(cx, vec![address]);
        self.reconsider(address);
        // It may have been the probe address.
        self.report_now();
    }

    fn lose(&mut self, cx: &mut Context, addresses: Vec<IpAddr>) {
        self.held.release(cx, addresses);
        self.losses = self.losses.wrapping_add(1);
    }

    /// Another host announced `address`. A member that is not in touch with a leader releases it, unless that host may
    /// be deaf.
    pub fn handle_conflict(&mut self, cx: &mut Context, rival: Mac, address: IpAddr, in_touch: bool) {
        // A host that answers each announcement with its own is not deaf, whatever it last said.
        let may_be_deaf = cx.reception.may_be_deaf(cx.now(), rival) && !self.held.is_disputed(cx.now(), address);
        if in_touch || may_be_deaf {
            self.held.defend(cx.now(), address);
        } else if self.held.has(address) {
            self.lose(cx, vec![address]);
            self.begin_session();
        }
    }

    pub fn drop_all(&mut self, cx: &mut Context, why: Loss) {
        if !self.held.is_empty() {
            cx.tell(Change::Dropped(self.held.len(), why));
            self.lose(cx, self.held.addresses().collect());
        }
        self.begin_session();
    }

    /// Releases at once what is no longer this node's, and notes what it is to take.
    pub fn apply_table(&mut self, cx: &mut Context) {
        if !self.state.is_current {
            return;
        }
        for (address, _) in self.state.awaited.extract_if(.., |_, until| cx.timer.due(*until)) {
            self.changed.insert(address);
            self.state.refused.insert(address);
        }
        let mut lost = Vec::new();
        for address in mem::take(&mut self.changed) {
            if !self.may_keep(cx, address) && self.held.has(address) {
                lost.push(address);
            }
        }
        let held_twice = lost.iter().any(|address| matches!(self.replica.owners.get(address), Some(Owner::Member(..))));
        self.held.release(cx, lost);
        if held_twice {
            cx.beacon(Beacon::AnnounceAgain);
        }
        if self.state.corrections.is_empty() && self.state.applied < self.state.replicated {
            self.state.applied = self.state.replicated;
            self.report_now();
        }
    }

    fn may_keep(&mut self, cx: &Context, address: IpAddr) -> bool {
        let (state, has) = (&mut self.state, self.held.has(address));
        state.to_take.remove(&address);
        state.awaited.remove(&address);
        state.corrections.remove(&address);
        let kind = match self.replica.owners.get(&address) {
            None => return !cx.is_unwanted(address),
            Some(Owner::Nobody | Owner::Releasing(_)) => return false,
            Some(Owner::Member(node, _)) if !cx.is_me(*node) => return false,
            Some(Owner::Unknown | Owner::ForeignHost(_)) if has => CorrectionKind::Held,
            Some(Owner::Unknown | Owner::ForeignHost(_)) => return true,
            Some(Owner::Member(..)) if self.held.holds(address) => return true,
            Some(Owner::Member(..)) if state.refused.contains(&address) => CorrectionKind::Refused,
            Some(Owner::Member(_, assigned_in)) if assigned_in.0 != self.session && !has => CorrectionKind::Missing,
            Some(Owner::Member(..)) if has || cx.wanted.contains_key(&address) => {
                state.to_take.insert(address);
                return true;
            }
            Some(Owner::Member(..)) => {
                state.awaited.insert(address, cx.now() + WATCH_MAY_LAG);
                return true;
            }
        };
        state.corrections.insert(address, kind);
        state.report_at = cx.now();
        true
    }

    /// After a long time without an update, a member releases what its own list of Services forbids. By then, the
    /// leader no longer relies on its probe address.
    pub fn release_without_leader(&mut self, cx: &mut Context, last_update: BootTime) {
        if self.changed.is_empty() || !cx.timer.due(last_update + KERNEL_OUTLIVES_DAEMON) {
            return;
        }
        let is_lost = |address: &IpAddr| cx.forbids(*address, &cx.settings.name);
        let lost = mem::take(&mut self.changed).into_iter().filter(is_lost).collect();
        self.held.release(cx, lost);
        self.begin_session();
    }

    /// Takes one batch a turn.
    pub fn take(&mut self, cx: &mut Context) {
        let SessionState { is_current, to_take, may_take_until, .. } = &mut self.state;
        if *is_current && !to_take.is_empty() && cx.now() < *may_take_until {
            let batch = (0..BATCH).map_while(|_| to_take.pop_first()).collect();
            self.held.take(cx, batch, *may_take_until);
            if !to_take.is_empty() {
                // Its echo gives the next batches more time.
                self.report_now();
            }
        }
    }

    pub fn refresh(&mut self, cx: &mut Context) {
        self.held.refresh(cx, self.state.is_current && !self.state.to_take.is_empty());
    }

    pub fn report(&mut self, cx: &mut Context, me: Node, leader: IpAddr, eligibility: Eligibility) {
        let state = &mut self.state;
        if !cx.timer.every(&mut state.report_at, cx.intervals.heartbeat) {
            return;
        }
        let own = state.corrections.iter().map(|(&address, &kind)| Correction { address, kind });
        let mut corrections = Vec::from_iter(own.take(MAX_CORRECTIONS));
        if state.is_current {
            corrections.extend(self.reachability.corrections(MAX_CORRECTIONS - corrections.len()));
        }
        let report = Report {
            session: Session(self.session),
            stamp: cx.stamp(),
            echo: state.last_update,
            info: MemberInfo { mac: me.mac, name: cx.settings.name.clone() },
            eligibility,
            replicated: state.replicated,
            applied: state.applied,
            probe_address: self.held.probe_address(),
            wants_rebalance: self.rebalance_asked.is_some(),
            corrections,
            digest: state.last_update.is_none().then(|| self.replica.digest()),
            wants_move: state.moves.report(cx.now()),
        };
        cx.send(leader, Datagram::Report(report));
    }
}
