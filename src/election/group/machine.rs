//! Routes each event to the role that the node is in, and changes roles.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::budget::Urgency;
use super::context::Context;
use super::holder::Holder;
use super::move_request::MoveRequest;
use super::peers::Answerer;
use super::receive::Received;
use super::search::Target;
use super::standby::{Promotion, Standby};
use super::unverified::Unverified;
use crate::base::BootTime;
use crate::election::common::timer::Timer;
use crate::election::timing::{LINGER, REPORT_EVERY};
use crate::election::{
    Action, Change, Event, HolderState, LinkIndex, LinkState, Loss, MoveError, Node, Note, PeerView, Settings, Start,
    Stop, View, Warning,
};

/// How long a node leaves the VIP to others after its kernel refused the address.
const ABSTENTION: Duration = Duration::from_secs(5);
/// A standby ignores a stall this short, as everything that arrived is still in the sockets. On a busy node with a
/// short heartbeat every wake-up is that late, and a standby that restarted its search each time would never take over.
const IGNORED_STALL: Duration = Duration::from_millis(50);
/// A stop waits this long at most, for a successor and then for the store.
const STOP_AT_MOST: Duration = Duration::from_millis(2500);

/// One node's state machine for one group.
///
/// Call [`handle`](Self::handle) with [`Event::Link`] first, and then with whatever happens. Carry out the actions
/// in order after each call. When [`deadline`](Self::deadline) has come, deliver all waiting input, and then
/// [`Event::Timeout`]. The same events at the same times always give the same actions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Election {
    cx: Context,
    state: State,
    move_request: Option<MoveRequest>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    /// Nothing is known of the link yet.
    Starting(Start),
    Standby(Standby),
    Holder(Holder),
    Stopped,
}

impl State {
    fn has_address(&self) -> bool {
        match self {
            Self::Standby(standby) => standby.adopting,
            Self::Holder(_) => true,
            Self::Starting(_) | Self::Stopped => false,
        }
    }
}

impl Election {
    /// `seed` is random, and distinguishes this run's messages from those of any other.
    pub fn new(settings: Settings, start: Start, seed: u64, now: BootTime) -> Self {
        Self { cx: Context::new(settings, seed, now), state: State::Starting(start), move_request: None }
    }

    /// When [`Event::Timeout`] is next due. Never later than the moment when a holder must let go (P3).
    pub fn deadline(&self) -> BootTime {
        self.cx.timer.next
    }

    /// Takes one event and appends what must be done, in order.
    pub fn handle(&mut self, now: BootTime, event: Event, actions: &mut Vec<Action>) {
        mem::swap(&mut self.cx.actions, actions);
        let late = now - self.deadline();
        self.cx.timer = Timer::new(now, REPORT_EVERY);
        if late > self.cx.intervals.stall() {
            self.stalled(late);
        }
        self.as_holder(Holder::check_expiry);
        self.dispatch(event);
        if event != Event::Timeout {
            // Silence is evaluated only on a timeout, after everything that has arrived has been delivered.
            self.cx.timer.again();
        }
        mem::swap(&mut self.cx.actions, actions);
    }

    fn dispatch(&mut self, event: Event) {
        let (now, cx) = (self.cx.now(), &mut self.cx);
        match event {
            Event::Timeout => self.advance(),
            Event::Link(link) => self.link_changed(link),
            Event::Layout(layout) => self.changing_rank(|cx| cx.change_layout(layout)),
            Event::LinkReturned => self.as_holder(Holder::put_back),
            Event::PortShared(port) => cx.share_port(port),
            Event::Warned(warning) => self.warned(warning),
            Event::HostSeen => cx.link.record_traffic(now),
            Event::GatewayAnswered(mac) => {
                cx.link.record_traffic(now);
                cx.link.gateway = Some(mac);
                cx.on_gateway_answer();
                self.changing_rank(|cx| cx.links.witness_answered(LinkIndex::LEAD));
            }
            Event::WitnessAnswered(link) => self.changing_rank(|cx| cx.links.witness_answered(link)),
            Event::Marked { from, message, asks, link } => {
                if asks.is_some() && cx.links.is_charged(link) {
                    cx.count_reply(self.state.has_address());
                }
                let received = cx.receive_frame(from, message, link);
                self.on_message(received);
            }
            Event::Datagram { from, datagram } => {
                let received = cx.receive_datagram(from, &datagram);
                self.on_message(received);
            }
            Event::Answer { mac, vip } => self.on_answer(Target { mac, vip }),
            Event::Announcement { mac, vip } => match &mut self.state {
                State::Standby(standby) => standby.on_announcement(cx, Target { mac, vip }),
                State::Holder(holder) => holder.on_announcement(cx, Target { mac, vip }),
                State::Starting(_) | State::Stopped => {}
            },
            Event::Solicited { mac, vip } => {
                if let State::Holder(holder) = &mut self.state {
                    holder.solicited(cx, Target { mac, vip });
                }
            }
            Event::HolderHasSameVips => cx.unverified.clear_all(),
            Event::HolderHasOtherVips => cx.unverified = Unverified::new(cx.settings.vips.len()),
            Event::VipsChanged => {
                if let State::Holder(holder) = &mut self.state {
                    holder.add_new_vips(cx);
                }
            }
            Event::EchoRequest { from } => {
                cx.quorum.iter_mut().for_each(|quorum| quorum.reserve_vote(now, from));
                self.withdraw_claim();
            }
            Event::EchoReply { from, stamp } => {
                cx.on_echo_reply(from, stamp);
                cx.remote_answer(from).into_iter().for_each(|answer| self.on_answer(answer));
            }
            Event::VipEchoed(vip) => {
                if let State::Standby(standby) = &mut self.state {
                    standby.on_vip_echoed(cx, vip);
                }
            }
            Event::Check(outcome) => self.changing_rank(|cx| cx.health.observe(now, outcome)),
            Event::Weight(weight) => self.changing_rank(|cx| cx.health.set_weight(now, weight)),
            Event::Drain(drained) => self.changing_rank(|cx| cx.drained = drained),
            Event::Store(event) => cx.lease.handle(now, event),
            Event::AddressGone => match &mut self.state {
                State::Standby(standby) => standby.address_gone(cx),
                _ => self.as_holder(Holder::address_gone),
            },
            Event::Rewired => {
                cx.unreachable = false;
                if let State::Holder(holder) = &mut self.state {
                    holder.announce_again(cx);
                }
            }
            Event::RefreshLate => self.demote(Loss::Lapsed),
            Event::AddressRefused => {
                cx.abstains_until = now + ABSTENTION;
                self.demote(Loss::AddressRefused);
            }
            Event::Move { to } => self.start_move(to),
            Event::Stop(stop) => self.stop(stop),
        }
    }

    fn as_holder(&mut self, step: impl FnOnce(&mut Holder, &mut Context) -> Option<Loss>) {
        if let State::Holder(holder) = &mut self.state
            && let Some(loss) = step(holder, &mut self.cx)
        {
            self.demote(loss);
        }
    }

    fn as_standby(&mut self, step: impl FnOnce(&mut Standby, &mut Context) -> Option<Promotion>) {
        if let State::Standby(standby) = &mut self.state
            && let Some(promotion) = step(standby, &mut self.cx)
        {
            self.state = State::Holder(Holder::take(&mut self.cx, promotion));
            self.cx.timer.again();
        }
    }

    fn demote(&mut self, loss: Loss) {
        let (State::Holder(holder), cx) = (&self.state, &mut self.cx) else { return };
        let may_linger = cx.settings.require.is_none() && !cx.settings.check_required;
        if loss == Loss::Stopping && matches!(cx.stopping, Some((Stop::LeaveAlone, _))) && may_linger {
            cx.act(Action::Linger(LINGER));
            cx.log(Change::Lingering(LINGER));
            return self.finish(None);
        }
        holder.let_go(cx, loss);
        cx.timer.again();
        self.state = State::Standby(Standby::after(cx, loss));
    }

    fn stalled(&mut self, late: Duration) {
        let now = self.cx.now();
        self.cx.stalled = Some(now);
        match &mut self.state {
            State::Holder(holder) => {
                self.cx.reception.stalled(late);
                holder.stalled();
            }
            State::Standby(standby) if late > IGNORED_STALL => {
                self.cx.quorum.iter_mut().for_each(|quorum| quorum.stalled(now));
                standby.stalled(&mut self.cx);
            }
            State::Standby(_) | State::Starting(_) | State::Stopped => {}
        }
    }

    fn warned(&mut self, warning: Warning) {
        let (now, cx) = (self.cx.now(), &mut self.cx);
        let is_new = cx.warnings.recent(now).all(|known| known != warning);
        cx.warnings.record(now, warning);
        match (warning, &mut self.state) {
            // A presence probe finds this group's rival, if it has one too.
            (Warning::Rival, State::Holder(_)) if is_new => cx.report_on_link_now(),
            (Warning::HolderSilent(mac), State::Standby(standby)) if is_new => standby.suspect(cx, mac),
            _ => {}
        }
    }

    fn withdraw_claim(&mut self) {
        if let State::Standby(standby) = &mut self.state {
            standby.withdraw_claim(&mut self.cx);
        }
    }

    /// Two claimants must agree on which is better, so a claim does not survive a change of rank.
    fn changing_rank(&mut self, change: impl FnOnce(&mut Context)) {
        let before = self.cx.rank();
        change(&mut self.cx);
        if self.cx.rank() != before {
            self.withdraw_claim();
        }
    }

    fn link_changed(&mut self, link: LinkState) {
        let (now, before) = (self.cx.now(), self.cx.link.me());
        self.changing_rank(|cx| cx.link.change(now, link));
        let cx = &mut self.cx;
        if let Some(me) = cx.link.me() {
            cx.quorum.iter_mut().for_each(|quorum| quorum.set_me(me.address));
            if let Some(old) = cx.lease.me.replace(me.address).filter(|old| *old != me.address) {
                cx.lease.record_holder(old);
            }
        }
        if let State::Starting(start) = self.state {
            self.state = begin(cx, start);
        }
        match (link, &mut self.state) {
            (_, State::Standby(standby)) => standby.link_changed(cx),
            (LinkState::NoCarrier, _) => self.demote(Loss::NoCarrier),
            (LinkState::NoAddress, _) => self.demote(Loss::NoAddress),
            (LinkState::Up { me, .. }, State::Holder(holder)) if before.is_some_and(|old| old.mac != me.mac) => {
                holder.announce_again(cx);
            }
            (LinkState::Up { .. }, _) => {}
        }
        if before.is_none() {
            self.cx.report_on_link_now();
            if self.cx.links.layout.has_remote_peers {
                self.cx.report_by_udp_now();
            }
        }
    }

    fn review_links(&mut self) {
        if self.cx.links.is_active() {
            self.changing_rank(Context::review_links);
        }
    }

    fn on_message(&mut self, received: Option<Received>) {
        let Some(received) = received else { return };
        self.review_links();
        self.as_holder(|holder, cx| holder.on_message(cx, &received));
        // A holder that has just released the VIP handles the same message again, as a standby.
        self.as_standby(|standby, cx| standby.on_message(cx, &received));
        if received.is_newcomer {
            self.cx.greet(&received);
        }
    }

    fn on_answer(&mut self, from: Target) {
        let cx = &mut self.cx;
        cx.link.record_traffic(cx.now());
        cx.peers.answered(from.mac);
        match cx.identify(from.mac) {
            Answerer::ProxyingStandby(standby) => cx.conflict(from.mac, from.vip, Some(standby)),
            Answerer::ForeignHost => cx.link.doubt_gateway(),
            Answerer::Vipd | Answerer::Gateway => {}
        }
        match &mut self.state {
            State::Standby(standby) => standby.on_answer(cx, from),
            _ => self.as_holder(|holder, cx| holder.on_answer(cx, from)),
        }
    }

    /// Does whatever is due.
    fn advance(&mut self) {
        self.review_links();
        self.advance_move();
        self.as_holder(Holder::advance);
        self.as_standby(Standby::advance);
        let (now, cx) = (self.cx.now(), &mut self.cx);
        cx.peers.forget_the_silent(now);
        if matches!(self.state, State::Starting(_) | State::Stopped) {
            return;
        }
        cx.identify_gateway();
        cx.ask_witnesses();
        let State::Standby(standby) = &self.state else { return };
        if cx.link.me().is_some() {
            // A claimant would take a routine report for the reply that it is waiting for.
            if !standby.owes_reply() && cx.udp_report_is_due() {
                cx.send_to_all(None);
            }
            cx.report_on_link();
        }
        let release = cx.lease.release(&mut cx.timer);
        cx.actions.extend(release.map(Action::Write));
        if cx.stopping.is_some_and(|(_, asked)| !cx.lease.releasing || cx.due(asked + STOP_AT_MOST)) {
            self.finish(None);
        }
    }

    fn holder(&self) -> Option<(Node, BootTime)> {
        match &self.state {
            State::Holder(_) => self.cx.link.me().map(|me| (me, self.cx.transmitter.tenure_changed)),
            State::Standby(standby) => standby.followed.map(|followed| (followed.node, followed.since)),
            State::Starting(_) | State::Stopped => None,
        }
    }

    fn start_move(&mut self, to: Option<IpAddr>) {
        let busy = self.move_request.is_some() || self.cx.stopping.is_some();
        let holder = self.holder().map(|(node, _)| node);
        match if busy { Err(MoveError::Busy) } else { MoveRequest::new(&self.cx, holder, to) } {
            Ok(move_request) => self.move_request = Some(move_request),
            Err(error) => self.cx.act(Action::Moved(Err(error))),
        }
    }

    fn advance_move(&mut self) {
        let holder = self.holder().map(|(node, _)| node);
        let (Some(move_request), cx) = (&mut self.move_request, &mut self.cx) else { return };
        if let Some(outcome) = move_request.outcome(cx, holder) {
            self.move_request = None;
            cx.act(Action::Moved(outcome));
        } else if holder == Some(move_request.from) && move_request.request_is_due(cx) {
            let to = move_request.to.map(Into::into);
            match &mut self.state {
                State::Holder(holder) => holder.request_move(cx, to),
                _ => _ = cx.send_to(move_request.from, cx.way_to(move_request.from.address), Some(Note::Move(to))),
            }
        }
    }

    fn stop(&mut self, stop: Stop) {
        let now = self.cx.now();
        if self.cx.stopping.is_some() {
            return;
        }
        self.cx.stopping = Some((stop, now));
        self.withdraw_claim();
        match &self.state {
            State::Holder(holder) if stop == Stop::InPlace => self.finish(Some(holder.holder_state(&self.cx))),
            State::Starting(Start::Inherited(holder_state)) => self.finish(Some(*holder_state)),
            State::Starting(_) => self.finish(None),
            State::Standby(_) if stop == Stop::InPlace => self.finish(None),
            State::Standby(_) | State::Holder(_) | State::Stopped => {}
        }
    }

    fn finish(&mut self, holder_state: Option<HolderState>) {
        if self.move_request.take().is_some() {
            self.cx.act(Action::Moved(Err(MoveError::Busy)));
        }
        self.cx.act(Action::Stopped(holder_state));
        self.state = State::Stopped;
    }

    pub fn view(&self, now: BootTime) -> View {
        let cx = &self.cx;
        let peers = cx.peers.iter().map(|peer| PeerView {
            node: peer.node,
            report: peer.report,
            last_seen: peer.last_seen,
            live: peer.is_live(now),
            udp: peer.udp_works(now),
        });
        View {
            link: cx.link.state,
            role: cx.transmitter.role,
            readiness: cx.health.readiness,
            priority: Some(cx.health.priority(&cx.settings)),
            drained: cx.drained,
            holder: self.holder(),
            reaches_holder: matches!(&self.state, State::Standby(standby) if standby.reaches_holder(cx)),
            waiting: if let State::Standby(standby) = &self.state { standby.waiting } else { None },
            conflicts: cx.current_conflicts(now),
            link_faults: cx.link_faults(now),
            store_answers: cx.lease.answers(now),
            holds_lease: cx.lease.is_mine(),
            peers: peers.collect(),
        }
    }
}

/// Rule 10. With `--require`, no Lease or majority supports a VIP found on the link, so it is never adopted.
fn begin(cx: &mut Context, start: Start) -> State {
    // The instance before this one has used some of the frame budget, and may have used all of it.
    let spent = match start {
        Start::Clean => 0,
        Start::Leftover => 4,
        Start::Inherited(_) => Urgency::Urgent as usize,
    };
    cx.budget.spend(cx.now(), spent);
    match start {
        Start::Clean => State::Standby(Standby::new(cx.now())),
        Start::Inherited(holder_state) => State::Holder(Holder::inherit(cx, holder_state)),
        Start::Leftover if cx.settings.require.is_none() && !cx.settings.witness => {
            State::Standby(Standby::adopting(cx))
        }
        Start::Leftover => {
            cx.act(Action::Release);
            cx.log(Change::LeftoverCleared);
            State::Standby(Standby::new(cx.now()))
        }
    }
}
