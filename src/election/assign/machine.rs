//! Passes each event to the component that it concerns, and runs the components at each timeout.

use std::mem;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use super::context::Context;
use super::leader::{Inherited, Leader};
use super::leader_election::LeaderElection;
use super::member::Member;
use super::predecessor::PredecessorProbes;
use super::volunteering::Volunteering;
use super::volunteers::VolunteerChanges;
use super::{
    Action, Beacon, Change, Datagram, Eligibility, Event, Location, MAX_ADDRESSES, MoveRefusal, MoveRequest, NodeName,
    Outcome, Owner, Probe, Settings, SyncState, View,
};
use crate::base::BootTime;
use crate::election::common::timer::Timer;
use crate::election::timing::REFRESH_EVERY;
use crate::election::{LinkState, Loss, Node};

/// A node that is stopping releases whatever it could not hand over in this time.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunState {
    Running,
    StoppingBy(BootTime),
    Stopped,
}

/// One node's state machine. Call [`handle`](Self::handle) with each event, carry out the actions in order, and send
/// [`Event::Timeout`] at the [`deadline`](Self::deadline).
pub struct Election {
    cx: Context,
    member: Member,
    volunteering: Volunteering,
    leader_election: LeaderElection,
    predecessor_probes: PredecessorProbes,
    leader: Option<Leader>,
    drained: bool,
    excluded: bool,
    run_state: RunState,
    started: BootTime,
    /// The deadline that the last turn set.
    turn_due: BootTime,
}

impl Election {
    /// `seed` must differ from that of this node's previous process.
    pub fn new(settings: Settings, seed: u32, now: BootTime) -> Self {
        Self {
            cx: Context::new(settings, now),
            member: Member::new(seed),
            volunteering: Volunteering::default(),
            leader_election: LeaderElection::default(),
            predecessor_probes: PredecessorProbes::default(),
            leader: None,
            drained: false,
            excluded: false,
            run_state: RunState::Running,
            started: now,
            turn_due: now,
        }
    }

    /// Takes one event and appends what must be done, in order.
    pub fn handle(&mut self, now: BootTime, event: Event, actions: &mut Vec<Action>) {
        if self.run_state == RunState::Stopped {
            return;
        }
        let eligibility = self.eligibility();
        self.cx.timer = Timer::new(now, if event == Event::Timeout { REFRESH_EVERY } else { Duration::ZERO });
        self.dispatch(event);
        if self.eligibility() != eligibility {
            self.member.report_now();
        }
        actions.append(&mut self.cx.actions);
    }

    /// When [`Event::Timeout`] is next due.
    pub fn deadline(&self) -> Option<BootTime> {
        (self.run_state != RunState::Stopped).then_some(self.cx.timer.next)
    }

    /// Replaces [`Settings::rate`].
    pub fn set_rate(&mut self, rate: NonZeroU32) {
        self.cx.set_rate(rate);
    }

    pub fn view(&self) -> View {
        View {
            leader: self.leader_election.leader,
            leading: self.leader.is_some(),
            no_udp: self.leader_election.no_udp,
            eligibility: self.eligibility(),
            held: self.member.held.len(),
            settled: self.leader_election.is_in_touch(&self.cx) && self.member.is_settled(),
            members: self.member.replica.member_views(),
        }
    }

    pub fn location(&self, address: IpAddr) -> Location {
        match self.member.replica.location(address) {
            _ if self.holds(address) => Location::On(self.cx.settings.name.clone()),
            host @ Location::ForeignHost(mac) => {
                self.cx.volunteers.with_mac(mac).map_or(host, |it| Location::On(it.name.clone()))
            }
            location => location,
        }
    }

    /// On the leader, where `address` has ended up. `None` while it moves, and until its new holder has been heard.
    pub fn outcome(&self, address: IpAddr) -> Option<Outcome> {
        let outcome = self.leader.as_ref()?.outcome(&self.cx, address, &self.member.replica)?;
        let is_sure = match (&outcome, self.member.replica.owners.get(&address)) {
            (Outcome::Held(_), Some(Owner::Member(node, _))) if self.cx.is_me(*node) => self.holds(address),
            (Outcome::Held(_), _) => !self.member.reachability.is_in_doubt(address),
            _ => true,
        };
        is_sure.then_some(outcome)
    }

    pub fn is_wanted(&self, address: IpAddr) -> bool {
        self.cx.wanted.contains_key(&address)
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.member.held.holds(address)
    }

    /// The request for an [`Event::Move`] of `address`, to the member with this name or address, or else to any other.
    pub fn check_move(&self, address: IpAddr, to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        if !self.leader_election.is_in_touch(&self.cx) {
            return Err(MoveRefusal::NoLeader);
        }
        MoveRequest::check(&self.cx, &self.member.replica, address, to)
    }

    /// On the leader, each member that was not heard to answer for an address, with one such address.
    pub fn unreachable_members(&self) -> impl Iterator<Item = (NodeName, IpAddr)> {
        self.leader.iter().flat_map(Leader::unreachable_members)
    }

    fn eligibility(&self) -> Eligibility {
        match self.cx.sync_state {
            _ if self.excluded || self.run_state != RunState::Running => Eligibility::Leaving,
            SyncState::Missing => Eligibility::Starting,
            _ if self.drained => Eligibility::Drained,
            SyncState::Stale => Eligibility::Stale,
            SyncState::Current => Eligibility::Ready,
        }
    }

    fn dispatch(&mut self, event: Event) {
        let (cx, member) = (&mut self.cx, &mut self.member);
        let now = cx.now();
        match event {
            Event::Timeout => self.turn(),
            Event::Link(state) => self.link_changed(state),
            Event::HostHeard => cx.heard_host(),
            Event::GatewayAnswered(mac) => {
                cx.heard_host();
                cx.link.gateway = Some(mac);
            }
            Event::Wanted(address, eligible) => {
                if cx.wanted.len() < MAX_ADDRESSES || cx.wanted.contains_key(&address) {
                    cx.want(address, eligible);
                    self.reconsider(address);
                }
            }
            Event::Preferred(address, names) if names.is_empty() => _ = cx.preferred.remove(&address),
            Event::Preferred(address, names) => _ = cx.preferred.insert(address, names),
            Event::Unwanted(address) => {
                cx.preferred.remove(&address);
                cx.wanted.remove(&address);
                self.reconsider(address);
            }
            Event::SyncState(sync_state) => {
                cx.sync_state = sync_state;
                member.reconsider_held();
                self.leader.iter_mut().for_each(Leader::reconsider_all);
            }
            Event::Excluded(excluded) => self.excluded = excluded,
            Event::Beacon { from, beacon } => self.handle_beacon(from, beacon),
            Event::Datagram { from, datagram } if !cx.is_me(from) => {
                cx.reception.heard_datagram(now);
                self.handle_datagram(from, datagram);
            }
            Event::Datagram { .. } => {}
            Event::Answer { mac, address } => {
                self.predecessor_probes.handle_answer(address);
                member.reachability.heard(cx, &member.replica, mac, address);
                self.leader.iter_mut().for_each(|leader| leader.answered(cx, mac, address))
            }
            Event::EchoReply(address) => self.leader.iter_mut().for_each(|leader| leader.handle_echo_reply(address)),
            Event::Occupied(address) => self.leader.iter_mut().for_each(|leader| leader.occupies(address)),
            Event::Announcement { mac, address } => {
                member.reachability.heard(cx, &member.replica, mac, address);
                member.handle_conflict(cx, mac, address, self.leader.is_some() || self.leader_election.is_in_touch(cx));
                self.leader.iter_mut().for_each(|leader| leader.handle_announcement(cx, mac, address));
            }
            Event::Solicited(address) | Event::Rewired(address) => member.held.solicited(now, address),
            Event::Found(address) => {
                member.held.found(address);
                member.reconsider(address);
            }
            Event::Gone(address) => {
                member.held.gone(address);
                member.reconsider(address);
            }
            Event::Refused(address) => member.refuse(cx, address),
            Event::NotTaken(address) => member.release(cx, address),
            Event::RefreshLate => member.drop_all(cx, Loss::Lapsed),
            Event::Drain(drained) => self.drained = drained,
            Event::Rebalance => member.ask_for_rebalance(now),
            Event::Move(request) => member.ask_for_move(request),
            Event::Stop if self.run_state == RunState::Running => {
                self.run_state = RunState::StoppingBy(now + HAND_OVER_WITHIN)
            }
            Event::Stop => {}
        }
    }

    fn reconsider(&mut self, address: IpAddr) {
        self.member.reconsider(address);
        self.leader.iter_mut().for_each(|leader| leader.reconsider(address));
    }

    fn link_changed(&mut self, state: LinkState) {
        let (before, now) = (self.cx.link.me(), self.cx.now());
        self.cx.link.change(now, state);
        if let Some((before, me)) = before.zip(self.cx.link.me())
            && before.address == me.address
        {
            // At most the MAC is new, and the next report tells the leader.
            self.leader.iter_mut().for_each(|leader| leader.set_mac(me.mac));
            self.member.report_now();
        } else if before.is_some() {
            self.member.drop_all(&mut self.cx, loss_reason(state));
            if self.leader.take().is_some() {
                self.cx.tell(Change::Leading(false));
            }
            self.leader_election = LeaderElection::default();
        }
    }

    fn handle_beacon(&mut self, Node { address: from, mac }: Node, beacon: Beacon) {
        let Some(me) = self.cx.link.me().filter(|me| me.address != from) else { return };
        self.cx.heard_host();
        let is_from_leader = self.leader_election.leader == Some(from);
        let is_for_me = |node| node == me.address && is_from_leader && self.leader_election.is_volunteer;
        if matches!(beacon, Beacon::Claim(_) | Beacon::Resigned)
            || matches!(beacon, Beacon::Presence(_)) && !is_from_leader
        {
            self.volunteering.forget_offers();
        }
        match beacon {
            Beacon::Volunteer(report) => self.cx.volunteers.heard(self.cx.now(), Node { address: from, mac }, report),
            Beacon::Offer { address, to } if is_for_me(to) => self.volunteering.handle_offer(&self.cx, address),
            Beacon::Revoke { address, from } if is_for_me(from) => {
                self.volunteering.handle_revocation(&mut self.cx, &mut self.member, address)
            }
            Beacon::Presence(_) => self.cx.reception.note_leader(self.cx.now(), mac, false),
            Beacon::Isolated => self.cx.reception.note_leader(self.cx.now(), mac, true),
            Beacon::AnnounceAgain => self.member.held.announce_all(),
            Beacon::ProbeAddressGone => self.member.forget_leader_probe_address(self.cx.now()),
            _ => {}
        }
        if let Some(leader) = &mut self.leader {
            if !leader.yields_to(&self.cx, from, beacon) {
                return;
            }
            self.resign();
        }
        let eligibility = self.eligibility();
        self.leader_election.handle_beacon(&mut self.cx, me, eligibility, from, beacon);
    }

    fn handle_datagram(&mut self, from: IpAddr, datagram: Datagram) {
        match (datagram, &mut self.leader) {
            (Datagram::Report(report), Some(leader)) => leader.handle_report(&mut self.cx, from, report),
            (Datagram::Report(_), None) => {}
            _ if self.leader_election.leader != Some(from) => {}
            (Datagram::Update(update), _) => {
                let rank = update.rank;
                if self.member.handle_update(&self.cx, update) {
                    self.leader_election.record_update(&mut self.cx, from, rank);
                }
            }
            (Datagram::Unknown(session), _) if session == self.member.session() => self.member.begin_session(),
            (Datagram::Unknown(_), _) => {}
        }
    }

    fn resign(&mut self) {
        self.leader = None;
        self.cx.beacon(Beacon::Resigned);
        self.cx.tell(Change::Leading(false));
        self.leader_election.resigned(&self.cx);
        self.member.begin_session();
    }

    fn turn(&mut self) {
        let (now, link) = (self.cx.now(), self.cx.link.state);
        if self.member.held.has_lapsed(now) {
            self.member.drop_all(&mut self.cx, Loss::Lapsed);
        }
        match self.cx.link.me() {
            Some(me) => self.turn_on_the_link(me),
            None => self.member.drop_all(&mut self.cx, loss_reason(link)),
        }
        if let RunState::StoppingBy(deadline) = self.run_state {
            self.try_to_stop(deadline);
        }
        self.turn_due = self.cx.timer.next;
    }

    fn turn_on_the_link(&mut self, me: Node) {
        let (now, eligibility) = (self.cx.now(), self.eligibility());
        let Context { link, reception, timer, .. } = &mut self.cx;
        if link.should_ask_gateway(timer) || reception.should_ask_gateway(timer) {
            self.cx.link.asked_gateway(now);
            self.cx.actions.push(Action::AskGateway);
            self.cx.timer.again();
        }
        if self.cx.reception.should_warn(now) {
            self.cx.tell(Change::HearsNobody);
        }
        self.cx.volunteers.turn(&mut self.cx.timer, &self.cx.wanted);
        if self.leader.is_none() {
            self.cx.volunteers.changes = VolunteerChanges::default();
            self.look_for_leader(me, eligibility);
        }

        let (cx, member) = (&mut self.cx, &mut self.member);
        member.apply_table(cx);
        member.release_without_leader(cx, self.leader_election.last_update.map_or(self.started, |update| update.at));
        member.held.announce(cx);
        if let Some(leader) = self.leader_election.leader {
            member.report(cx, me, leader, eligibility);
        }
        if self.leader_election.is_volunteer && self.leader.is_none() {
            self.volunteering.turn(cx, member, eligibility);
        } else {
            self.volunteering.forget_offers();
        }
        if !self.leader.as_mut().is_some_and(|leader| leader.is_paused(cx)) {
            member.take(cx);
        }
        member.refresh(cx);

        self.deliver_to_self(me);
        if let Some(leader) = &mut self.leader {
            leader.turn(&mut self.cx, &self.member.held);
            if leader.should_resign(&mut self.cx) {
                self.resign();
            }
        }
        self.deliver_to_self(me);
        self.check_reachability(me);
    }

    fn check_reachability(&mut self, me: Node) {
        let is_watched = |cx: &Context, holder| match &self.leader {
            _ if holder == me.address => false,
            Some(leader) => leader.is_responsive(cx, holder),
            None => self.leader_election.is_successor_of(cx, holder),
        };
        self.member.reachability.turn(&mut self.cx, &self.member.replica, is_watched);
    }

    fn deliver_to_self(&mut self, me: Node) {
        for datagram in mem::take(&mut self.cx.loopback) {
            self.handle_datagram(me.address, datagram);
            self.cx.timer.again();
        }
    }

    fn look_for_leader(&mut self, me: Node, eligibility: Eligibility) {
        let (cx, leader_election, member) = (&mut self.cx, &mut self.leader_election, &mut self.member);
        if cx.now() - self.turn_due > cx.intervals.stall() {
            leader_election.was_stalled(cx);
        }
        if leader_election.switch_leader(cx) {
            member.begin_session();
        }
        leader_election.check_missing_updates(cx, !member.held.is_empty());
        let is_recent = cx.within(cx.intervals.replica_valid_for(), member.replicated_at);
        if !leader_election.is_claiming() {
            self.predecessor_probes = PredecessorProbes::default();
        }
        if self.run_state == RunState::Running && leader_election.wins_claim(cx, eligibility) {
            let inherited = Inherited {
                replica: &member.replica,
                is_recent,
                predecessor: leader_election.last_update,
                probe_address: member.leader_probe_address,
                unanswered_probes: self.predecessor_probes.unanswered(member.leader_probe_address),
            };
            self.leader = Some(Leader::new(cx, me, &inherited));
            leader_election.follow(cx, me.address);
            member.begin_session();
        } else if leader_election.is_claiming()
            && is_recent
            && let Some(address) = member.leader_probe_address
            && let Some(leader) = leader_election.last_update.and_then(|last| member.replica.members.get(&last.from))
        {
            self.predecessor_probes.turn(cx, Probe { address, to: Some(leader.mac) });
        }
    }

    fn try_to_stop(&mut self, deadline: BootTime) {
        let cx = &mut self.cx;
        let has_more_to_do = match &self.leader {
            Some(leader) => !self.member.held.is_empty() || !leader.may_stop(cx),
            None => !self.member.held.is_empty() && self.leader_election.is_in_touch(cx),
        };
        if has_more_to_do && !cx.timer.due(deadline) {
            return;
        }
        self.member.drop_all(cx, Loss::Stopping);
        if self.leader_election.is_volunteer {
            cx.beacon(Beacon::Volunteer(Volunteering::report(cx, &self.member, Eligibility::Leaving)));
        }
        if self.leader.is_some() {
            self.resign();
        }
        self.cx.actions.push(Action::Stopped);
        self.run_state = RunState::Stopped;
    }
}

fn loss_reason(state: LinkState) -> Loss {
    if state == LinkState::NoCarrier { Loss::NoCarrier } else { Loss::NoAddress }
}
