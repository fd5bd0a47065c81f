//! Hands each event to the part that it concerns, and gives the parts their turns.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::leader::{HolderState, Leader};
use super::member::Member;
use super::succession::Succession;
use super::{
    Action, Beacon, Change, Datagram, Event, Fitness, MAX_ADDRESSES, NodeName, Place, Settings, SyncState, View,
};
use crate::base::BootTime;
use crate::election::common::timer::Timer;
use crate::election::timing::REFRESH_EVERY;
use crate::election::{LinkState, Loss, Node};

/// A node that is stopping releases whatever it could not hand over in this time.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    StoppingBy(BootTime),
    Stopped,
}

/// One node's part in spreading addresses. Call [`handle`](Self::handle) with each event, carry out the actions in
/// order, and send [`Event::Timeout`] at the [`deadline`](Self::deadline).
pub struct Election {
    cx: Context,
    member: Member,
    succession: Succession,
    leader: Option<Leader>,
    drained: bool,
    excluded: bool,
    life: Life,
    started: BootTime,
    /// When the last turn asked for the next.
    turn_due: BootTime,
}

impl Election {
    /// `seed` must differ from that of this node's previous process.
    pub fn new(settings: Settings, seed: u32, now: BootTime) -> Self {
        Self {
            cx: Context::new(settings, now),
            member: Member::new(seed),
            succession: Succession::default(),
            leader: None,
            drained: false,
            excluded: false,
            life: Life::Running,
            started: now,
            turn_due: now,
        }
    }

    /// Takes one event and appends what must be done, in order.
    pub fn handle(&mut self, now: BootTime, event: Event, actions: &mut Vec<Action>) {
        if self.life == Life::Stopped {
            return;
        }
        let fitness = self.fitness();
        self.cx.timer = Timer::new(now, if event == Event::Timeout { REFRESH_EVERY } else { Duration::ZERO });
        self.note(event);
        if self.fitness() != fitness {
            self.member.report_now();
        }
        actions.append(&mut self.cx.actions);
    }

    /// When [`Event::Timeout`] is next due.
    pub fn deadline(&self) -> Option<BootTime> {
        (self.life != Life::Stopped).then_some(self.cx.timer.next)
    }

    pub fn view(&self) -> View {
        View {
            leader: self.succession.leader,
            leading: self.leader.is_some(),
            mute: self.succession.mute,
            fitness: self.fitness(),
            held: self.member.hand.len(),
            settled: self.succession.is_in_touch(&self.cx) && self.member.is_settled(),
            members: self.member.copy.member_views(),
        }
    }

    pub fn place(&self, address: IpAddr) -> Place {
        if self.holds(address) { Place::On(self.cx.settings.name.clone()) } else { self.member.copy.place(address) }
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.member.hand.holds(address)
    }

    /// On the leader, each member that was not heard to answer for an address, with one such address.
    pub fn unreachable_members(&self) -> impl Iterator<Item = (NodeName, IpAddr)> {
        self.leader.iter().flat_map(Leader::unreachable_members)
    }

    fn fitness(&self) -> Fitness {
        match self.cx.sync_state {
            _ if self.excluded || self.life != Life::Running => Fitness::Leaving,
            SyncState::Missing => Fitness::Starting,
            _ if self.drained => Fitness::Drained,
            SyncState::Stale => Fitness::Blind,
            SyncState::Current => Fitness::Fit,
        }
    }

    fn note(&mut self, event: Event) {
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
                    cx.wanted.insert(address, eligible);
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
                member.reconsider_hand();
                self.leader.iter_mut().for_each(Leader::reconsider_all);
            }
            Event::Excluded(excluded) => self.excluded = excluded,
            Event::Beacon { from, beacon } => self.hear(from, beacon),
            Event::Datagram { from, datagram } if !cx.is_me(from) => {
                cx.reception.heard_datagram(now);
                self.receive(from, datagram);
            }
            Event::Datagram { .. } => {}
            Event::Answer { mac, address } => {
                member.reachability.heard(cx, &member.copy, mac, address);
                self.leader.iter_mut().for_each(|leader| leader.answered(cx, mac, address))
            }
            Event::Occupied(address) => self.leader.iter_mut().for_each(|leader| leader.occupies(address)),
            Event::Announcement { mac, address } => {
                member.reachability.heard(cx, &member.copy, mac, address);
                member.contest(cx, mac, address, self.leader.is_some() || self.succession.is_in_touch(cx));
            }
            Event::Solicited(address) => member.hand.solicited(now, address),
            Event::Found(address) => {
                member.hand.found(address);
                member.reconsider(address);
            }
            Event::Gone(address) => {
                member.hand.gone(address);
                member.reconsider(address);
            }
            Event::Refused(address) => member.refuse(cx, address),
            Event::NotTaken(address) => member.let_go(cx, address),
            Event::RefreshLate => member.drop_all(cx, Loss::Lapsed),
            Event::Drain(drained) => self.drained = drained,
            Event::Rebalance => member.ask_for_rebalance(now),
            Event::Stop if self.life == Life::Running => self.life = Life::StoppingBy(now + HAND_OVER_WITHIN),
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
        if before.is_some() && before != self.cx.link.me() {
            self.member.drop_all(&mut self.cx, loss_by(state));
            if self.leader.take().is_some() {
                self.cx.tell(Change::Leading(false));
            }
            self.succession = Succession::default();
        }
    }

    fn hear(&mut self, Node { address: from, mac }: Node, beacon: Beacon) {
        let Some(me) = self.cx.link.me().filter(|me| me.address != from) else { return };
        self.cx.heard_host();
        match beacon {
            Beacon::Presence(_) => self.cx.reception.note_leader(self.cx.now(), mac, false),
            Beacon::Isolated => self.cx.reception.note_leader(self.cx.now(), mac, true),
            Beacon::AnnounceAgain => self.member.hand.announce_all(),
            Beacon::WitnessGone => self.member.forget_leader_witness(self.cx.now()),
            _ => {}
        }
        if let Some(leader) = &mut self.leader {
            if !leader.yields_to(&self.cx, from, beacon) {
                return;
            }
            self.resign();
        }
        let fitness = self.fitness();
        self.succession.hear(&mut self.cx, me, fitness, from, beacon);
    }

    fn receive(&mut self, from: IpAddr, datagram: Datagram) {
        match (datagram, &mut self.leader) {
            (Datagram::Report(report), Some(leader)) => leader.read(&mut self.cx, from, report),
            (Datagram::Report(_), None) => {}
            _ if self.succession.leader != Some(from) => {}
            (Datagram::Page(page), _) => {
                let place = page.place;
                if self.member.read(&self.cx, page) {
                    self.succession.paged(&mut self.cx, from, place);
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
        self.succession.step_back(&self.cx);
        self.member.begin_session();
    }

    fn turn(&mut self) {
        let (now, link) = (self.cx.now(), self.cx.link.state);
        if self.member.hand.has_lapsed(now) {
            self.member.drop_all(&mut self.cx, Loss::Lapsed);
        }
        match self.cx.link.me() {
            Some(me) => self.turn_on_the_link(me),
            None => self.member.drop_all(&mut self.cx, loss_by(link)),
        }
        if let Life::StoppingBy(deadline) = self.life {
            self.try_to_stop(deadline);
        }
        self.turn_due = self.cx.timer.next;
    }

    fn turn_on_the_link(&mut self, me: Node) {
        let (now, fitness) = (self.cx.now(), self.fitness());
        let Context { link, reception, timer, .. } = &mut self.cx;
        if link.should_ask_gateway(timer) || reception.should_ask_gateway(timer) {
            self.cx.link.asked_gateway(now);
            self.cx.actions.push(Action::AskGateway);
            self.cx.timer.again();
        }
        if self.cx.reception.should_warn(now) {
            self.cx.tell(Change::HearsNobody);
        }
        if self.leader.is_none() {
            self.look_for_leader(me, fitness);
        }

        let (cx, member) = (&mut self.cx, &mut self.member);
        member.obey(cx);
        member.fend_for_itself(cx, self.succession.last_page.map_or(self.started, |(_, at)| at));
        member.hand.announce(cx);
        if let Some(leader) = self.succession.leader {
            member.report(cx, me, leader, fitness);
        }
        if !self.leader.as_mut().is_some_and(|leader| leader.is_paused(cx)) {
            member.take(cx);
        }
        member.hand.refresh(cx);

        self.deliver_to_self(me);
        if let Some(leader) = &mut self.leader {
            leader.turn(&mut self.cx, &self.member.hand);
            if leader.is_outshone(&mut self.cx) {
                self.resign();
            }
        }
        self.deliver_to_self(me);
        self.check_reachability(me);
    }

    fn check_reachability(&mut self, me: Node) {
        let is_watched = |cx: &Context, holder| match &self.leader {
            _ if holder == me.address => false,
            Some(leader) => leader.is_prompt(cx, holder),
            None => self.succession.is_successor_of(cx, holder),
        };
        self.member.reachability.turn(&mut self.cx, &self.member.copy, is_watched);
    }

    fn deliver_to_self(&mut self, me: Node) {
        for datagram in mem::take(&mut self.cx.loopback) {
            self.receive(me.address, datagram);
            self.cx.timer.again();
        }
    }

    fn look_for_leader(&mut self, me: Node, fitness: Fitness) {
        let (cx, succession, member) = (&mut self.cx, &mut self.succession, &mut self.member);
        if cx.now() - self.turn_due > cx.intervals.stall() {
            succession.was_stalled(cx);
        }
        if succession.turns_to_another(cx) {
            member.begin_session();
        }
        succession.cope_without_pages(cx, !member.hand.is_empty());
        if self.life == Life::Running && succession.wins_claim(cx, fitness) {
            let holder_state = HolderState {
                book: &member.copy,
                is_recent: cx.within(cx.intervals.copy_keeps_for(), member.copied_at),
                predecessor: succession.last_page.map(|(leader, _)| leader),
                witness: member.leader_witness,
            };
            self.leader = Some(Leader::new(cx, me, &holder_state));
            succession.follow(cx, me.address);
            member.begin_session();
        }
    }

    fn try_to_stop(&mut self, deadline: BootTime) {
        let cx = &mut self.cx;
        let has_more_to_do = match &self.leader {
            Some(leader) => !self.member.hand.is_empty() || !leader.can_be_spared(cx),
            None => !self.member.hand.is_empty() && self.succession.is_in_touch(cx),
        };
        if has_more_to_do && !cx.timer.due(deadline) {
            return;
        }
        self.member.drop_all(cx, Loss::Stopping);
        if self.leader.is_some() {
            self.resign();
        }
        self.cx.actions.push(Action::Stopped);
        self.life = Life::Stopped;
    }
}

fn loss_by(state: LinkState) -> Loss {
    if state == LinkState::NoCarrier { Loss::NoCarrier } else { Loss::NoAddress }
}
