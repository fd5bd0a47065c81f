//! Rule 14: finds a port that has carrier but does not forward, while nodes still hear each other by another way.
//!
//! Every message counts the sender's broadcasts, so a receiver knows when one is missing on a link. That does not show
//! whose port is at fault. So both nodes ask a witness there, which is the gateway or another host. A node that gets no
//! answer reports that it cannot serve that link's VIPs. If neither gets one, their counts are equal and nothing moves.

use std::time::Duration;

use super::budget::Urgency;
use super::context::Context;
use super::peers::Peer;
use super::port::Slot;
use super::search::PROBES;
use crate::base::BootTime;
use crate::election::timing::REPORT_EVERY;
use crate::election::{Ask, LinkIndex, LinkReport, LinkSet, MAX_LINKS, Role, Shortfall, VipIndex};

/// The least time that a broadcast has to arrive, and a witness to answer, however short the heartbeat.
const SHORTEST_WAIT: Duration = Duration::from_millis(30);

/// How the group lies on this node's links. The default is one working link, on which the node has its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    /// How many VIPs the node can put on each link. All are zero if frames and datagrams share one link, as its
    /// failure is then plain silence.
    pub watched: [u16; MAX_LINKS],
    pub down: LinkSet,
    /// What the kernel shows to be wrong.
    pub shortfall: Shortfall,
    /// Some of `--peers` are outside the lead link's subnets, so frames may never reach them.
    pub has_remote_peers: bool,
    /// Some are outside all of this node's subnets.
    pub has_routed_peers: bool,
    /// Two of the links are VLANs of one switch port, which has one frame budget for both.
    pub has_trunk: bool,
}

/// Which of one peer's broadcasts have reached this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hearing {
    round: Option<u8>,
    missing_since: [Option<BootTime>; MAX_LINKS],
    /// Some frame of its has arrived, so it shares a link with this node.
    pub shares_link: bool,
}

impl Hearing {
    /// Records a message, which came as a frame on `link` or else as a datagram.
    pub fn record(&mut self, now: BootTime, round: Option<u8>, link: Option<LinkIndex>) {
        match self.round.zip(round) {
            Some((known, round)) if round.wrapping_sub(known).cast_signed() <= 0 => {}
            Some(_) => {
                self.round = round;
                self.missing_since.iter_mut().for_each(|since| _ = since.get_or_insert(now));
            }
            None => self.round = round,
        }
        if let Some(link) = link {
            (self.missing_since[link.position()], self.shares_link) = (None, true);
        }
    }
}

/// A link on which broadcasts do not pass both ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Doubt {
    verdict: Verdict,
    unanswered: u8,
    asked: BootTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Verdict {
    #[default]
    Open,
    Works,
    Lost,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkWatch {
    pub layout: Layout,
    round: u8,
    pub unheard: LinkSet,
    doubts: [Option<Doubt>; MAX_LINKS],
    /// A link or an address that has just gone may be back in a moment, so the holder keeps the group until then.
    pub settles_at: BootTime,
}

impl LinkWatch {
    pub fn is_active(&self) -> bool {
        self.layout.watched != [0; MAX_LINKS]
    }

    fn links(&self) -> impl Iterator<Item = LinkIndex> + use<> {
        let watched = self.layout.watched;
        LinkIndex::all().filter(move |link| watched[link.position()] > 0)
    }

    pub fn count_broadcast(&mut self) {
        self.round = self.round.wrapping_add(1);
    }

    pub fn has_trouble(&self) -> bool {
        self.layout.shortfall.vips > 0 || self.doubts.iter().any(Option::is_some)
    }

    pub fn awaits_verdict(&self) -> bool {
        self.doubts.iter().flatten().any(|doubt| doubt.verdict == Verdict::Open)
    }

    fn working(&self) -> impl Iterator<Item = LinkIndex> {
        self.links().filter(|link| self.doubts[link.position()].is_none())
    }

    /// What a frame that is sent on every link costs the busiest port.
    pub fn copies(&self) -> usize {
        1 + usize::from(self.layout.has_trunk)
    }

    /// Whether a reply on this link is charged to the budget. Where each link has a port of its own, one stands for all.
    pub fn is_charged(&self, link: LinkIndex) -> bool {
        self.layout.has_trunk || self.working().next().is_none_or(|first| first == link)
    }

    /// What the nth probe for a VIP asks. Those for the lead VIP go on every link, but a trunk's budget has no room for
    /// that, so there the links take turns.
    pub fn probe(&self, vip: VipIndex, nth: u8) -> Ask {
        let takes_turns = self.layout.has_trunk && vip == VipIndex::LEAD;
        let turn = usize::from(nth).checked_rem(self.working().count()).filter(|_| takes_turns);
        turn.and_then(|turn| self.working().nth(turn)).map_or(Ask::Vip(vip), Ask::FirstVipOn)
    }

    /// Whether a standby sends beacons twice a second. A trunk's budget has room for that only during a fault.
    pub fn needs_beacons(&self) -> bool {
        self.is_active() && (!self.layout.has_trunk || self.has_trouble())
    }

    pub fn witness_answered(&mut self, link: LinkIndex) {
        if let Some(doubt) = &mut self.doubts[link.position()] {
            (doubt.verdict, doubt.unanswered) = (Verdict::Works, 0);
        }
    }

    /// While the verdict is open, a holder counts a link as working and a standby counts it as lost. So the group moves
    /// only when both verdicts are in.
    pub fn report(&self, role: Role) -> LinkReport {
        let Layout { watched, down, shortfall, .. } = self.layout;
        let is_lost = |doubt: Doubt| match doubt.verdict {
            Verdict::Open => role != Role::Holder,
            Verdict::Works => false,
            Verdict::Lost => true,
        };
        let lost = self.doubts.iter().zip(watched).filter(|(doubt, _)| doubt.is_some_and(is_lost));
        let shortfall = Shortfall { vips: shortfall.vips + lost.map(|(_, vips)| vips).sum::<u16>(), ..shortfall };
        LinkReport { round: self.is_active().then_some(self.round), down, unheard: self.unheard, shortfall }
    }
}

impl Context {
    pub fn change_layout(&mut self, layout: Layout) {
        if layout.shortfall > self.links.layout.shortfall {
            self.links.settles_at = self.now() + self.intervals.tenths(20);
        }
        (self.links.layout, self.port.has_trunk) = (layout, layout.has_trunk);
        self.links.unheard = LinkSet::default();
        for (doubt, vips) in self.links.doubts.iter_mut().zip(layout.watched) {
            doubt.take_if(|_| vips == 0);
        }
    }

    fn link_wait(&self) -> Duration {
        self.intervals.probe_wait().max(SHORTEST_WAIT)
    }

    /// Works out which links are in doubt, and which of those are lost.
    pub fn review_links(&mut self) {
        let (now, wait) = (self.now(), self.link_wait());
        // A standby compares itself with the holder, and a holder with the standbys.
        let is_holder = |peer: &Peer| peer.report.role == Role::Holder;
        let follows = self.transmitter.role != Role::Holder && self.peers.live(now).any(is_holder);
        self.links.unheard = LinkSet::default();
        for link in self.links.links() {
            let sends_there = |report: LinkReport| report.round.is_some() && !report.down.contains(link);
            let (mut is_expected, mut is_heard, mut is_mutual) = (false, false, false);
            for peer in self.peers.live(now).filter(|it| is_holder(it) == follows && sends_there(it.report.links)) {
                let missing_since = peer.hearing.missing_since[link.position()];
                let is_missed = missing_since.is_some_and(|since| self.timer.due(since + wait));
                is_expected = true;
                is_heard |= !is_missed;
                is_mutual |= !is_missed && !peer.report.links.unheard.contains(link);
            }
            if is_expected && !is_heard {
                self.links.unheard.insert(link);
            }
            let doubt = &mut self.links.doubts[link.position()];
            *doubt = (is_expected && !is_mutual).then(|| doubt.unwrap_or_default());
            if let Some(doubt) = doubt.as_mut().filter(|it| it.unanswered >= PROBES && self.timer.due(it.asked + wait))
            {
                doubt.verdict = Verdict::Lost;
            }
        }
    }

    /// Asks a witness on each link that is in doubt: a few times at once, and then once a second.
    pub fn ask_witnesses(&mut self) {
        self.due(self.links.settles_at);
        for link in self.links.links() {
            let Some(doubt) = self.links.doubts[link.position()] else { continue };
            let (next, urgency) = match (doubt.verdict, doubt.unanswered) {
                (Verdict::Open, 0..PROBES) => (doubt.asked + self.link_wait(), Urgency::Urgent),
                (Verdict::Works, 1..PROBES) => (doubt.asked + self.link_wait(), Urgency::Routine),
                _ => (self.port.next_frame(Slot::GatewayLookup, doubt.asked, REPORT_EVERY), Urgency::Routine),
            };
            if self.due(next) && self.has_room(1, urgency) {
                self.frame(None, Ask::Witness(link), None);
                let (unanswered, asked) = (doubt.unanswered.saturating_add(1), self.now());
                self.links.doubts[link.position()] = Some(Doubt { unanswered, asked, ..doubt });
                self.timer.again();
            }
        }
    }

    /// Whether a link of this node's or of the peer's is down or in doubt.
    pub fn has_link_trouble(&self, peer: &Peer) -> bool {
        self.links.has_trouble() || peer.report.links.has_trouble()
    }

    /// Whether the peer has been heard only by UDP, and may be on another link.
    pub fn is_remote(&self, peer: &Peer) -> bool {
        self.links.layout.has_remote_peers && !peer.hearing.shares_link
    }
}
