//! Checks and records every received message, in either role.

use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::port::extra_gap;
use super::transmit::Via;
use crate::election::timing::{BEACON_TIMEOUT, UDP_WORKS_FOR};
use crate::election::{Ballot, Datagram, LinkIndex, LinkReport, Message, Node, Note, Report, Role, Stamp};

/// A peer whose readiness is newer than this has most likely just started, and has not looked for absent peers yet.
const JUST_STARTED_TENTHS: u8 = 10;

/// A peer's message that is neither out of date nor from a node outside `--peers`.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub from: Node,
    pub via: Via,
    pub report: Report,
    pub note: Option<Note>,
    pub ballot: Option<Ballot>,
    /// Only a datagram gives the sender's heartbeat.
    pub heartbeat: Option<Duration>,
    /// This is the first message from the sender in its current role.
    pub is_new_role: bool,
    /// This is the first frame of a node that has just started, or has just released the VIP.
    pub is_newcomer: bool,
}

impl Context {
    pub fn receive_frame(&mut self, from: Node, mut message: Message, link: LinkIndex) -> Option<Received> {
        // This note shows that the lost probes reached the kernel, which its copies on other links do not.
        message.note.take_if(|note| *note == Note::Unanswered && link != LinkIndex::LEAD);
        let was_live = self.peers.get(from.address).is_some_and(|peer| peer.is_live(self.now()));
        let received = self.admit(from, Some(link), message)?;
        let misses_me = self.transmitter.role == Role::Holder && !received.report.sees_holder && !received.report.deaf;
        if self.port.is_shared() && (!was_live || received.is_new_role || misses_me) {
            self.report_before_slot();
        }
        if misses_me && self.report().links != LinkReport::default() {
            // The heartbeats may be lost with one link, while this frame came by another.
            self.report_on_link_unless_just_done();
        }
        let is_newcomer = !was_live || (received.is_new_role && received.report.role == Role::Standby);
        Some(Received { is_newcomer, ..received })
    }

    /// Rule 3: tells a newcomer whether there is a holder.
    pub fn greet(&mut self, newcomer: &Received) {
        self.send(newcomer.from.address, None, None);
        self.transmitter.owes_beacon |= !newcomer.report.sees_holder && self.transmitter.sees_holder(self.now());
    }

    pub fn receive_datagram(&mut self, from: Node, datagram: &Datagram) -> Option<Received> {
        let now = self.now();
        if let Some(quorum) = &mut self.quorum {
            quorum.learn_heartbeat(from.address, datagram.heartbeat);
        }
        let saw_holder = self.peers.get(from.address).is_some_and(|peer| peer.report.sees_holder);
        let received = self.admit(from, None, datagram.message)?;
        let sent = datagram.echo.and_then(|echo| self.transmitter.sent(now, echo));
        let peer = self.peers.get_mut(from.address)?;
        let worked = peer.udp_works(now);
        let had_recent_datagram =
            peer.stamp.replace((datagram.stamp, now)).is_some_and(|(_, at)| now - at < UDP_WORKS_FOR);
        peer.confirmed = sent.map(|sent| peer.confirmed.map_or(sent, |known| known.max(sent)));
        // Reply at once until UDP is confirmed in both directions, so that it takes only two round trips.
        let is_confirming = !had_recent_datagram || peer.udp_works(now) != worked;
        let doubts_me = self.transmitter.role == Role::Holder && saw_holder && !received.report.sees_holder;
        if is_confirming || doubts_me {
            self.send(from.address, None, None);
        }
        if let (Some(quorum), Some(sent)) = (&mut self.quorum, sent) {
            quorum.answered(now, from.address, sent, true);
            if datagram.ballot == Some(Ballot::Vote) {
                quorum.count_vote(now, from.address, sent);
            }
        }
        Some(Received { ballot: datagram.ballot, heartbeat: Some(datagram.heartbeat), ..received })
    }

    /// `link` is the one on which a frame came.
    fn admit(&mut self, from: Node, link: Option<LinkIndex>, Message { report, note }: Message) -> Option<Received> {
        let (now, via) = (self.now(), if link.is_some() { Via::Link } else { Via::Udp });
        let answers_heartbeats = self.way_to(from.address) == Via::Udp;
        let extra_gap = if answers_heartbeats { Duration::ZERO } else { extra_gap(report.slowdown) };
        let next_within = if answers_heartbeats { self.intervals.reply_window() } else { BEACON_TIMEOUT + extra_gap };
        self.reception.expect_by(now + next_within);
        if self.link.me().is_none() || !self.admits(from.address) {
            return None;
        }
        self.link.record_traffic(now);
        let known = self.peers.get(from.address).map(|peer| (peer.report.instance, peer.report.epoch));
        if known.is_none() {
            self.transmitter.met_peer(now);
            // A listed peer may have sent before it saw this node's MAC, and then its kernel asked this node's for it.
            if !self.settings.peers.is_empty() && report.steady_for >= JUST_STARTED_TENTHS {
                self.count_reply(from.address.is_ipv4());
            }
        }
        let was_unheard = self.peers.get(from.address).map(|peer| peer.report.links.unheard).unwrap_or_default();
        let peer = self.peers.record(now, from, report)?;
        peer.extra_gap = extra_gap;
        peer.hearing.record(now, report.links.round, link);
        // If only one broadcast was lost, another one ends the peer's doubt.
        if !report.links.unheard.without(was_unheard).without(self.links.unheard).is_empty() {
            self.report_on_link_now();
        }
        if let Some(quorum) = self.quorum.as_mut().filter(|_| report.role == Role::Holder) {
            quorum.reserve_vote(now, from.address);
        }
        let is_new_role = known != Some((report.instance, report.epoch));
        Some(Received { from, via, report, note, ballot: None, heartbeat: None, is_new_role, is_newcomer: false })
    }

    pub fn on_echo_reply(&mut self, from: IpAddr, stamp: Stamp) {
        let now = self.now();
        if let (Some(quorum), Some(sent)) = (&mut self.quorum, self.transmitter.sent(now, stamp)) {
            quorum.answered(now, from, sent, false);
        }
    }

    /// Whether the Lease's owner has reported that it is not the holder, since the Lease was seen to name it.
    pub fn denies_holding(&self, owner: IpAddr) -> bool {
        self.peers.get(owner).is_some_and(|peer| {
            peer.is_live(self.now()) && peer.report.role != Role::Holder && peer.last_seen > self.lease.owner_since
        })
    }
}
