//! How well this node receives from its link: whether it hears any host at all, and whether packets are being lost.
//!
//! A node that receives nothing cannot tell whether it is the last one alive, or deaf. It takes every address either
//! way, which is harmless until it announces them. So it first looks for proof that it can hear, and tells the others
//! when it has none.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use super::MAX_MEMBERS;
use crate::base::{BootTime, Mac};
use crate::election::common::timer::Timer;
use crate::election::timing::Intervals;

/// How long announcements wait for a gateway that has stopped answering. They go out in the end, as there may be clients
/// that have the MAC of a dead node and never ask again.
const GATEWAY_WAIT: Duration = Duration::from_secs(20);
const LONGEST_ASKING_GAP: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(1);
/// A leader without members expects no traffic, so it takes this long to call itself isolated.
const QUIET_LINK: Duration = Duration::from_secs(2);
/// How long another node counts as isolated after it last said so.
const ISOLATION_REMEMBERED: Duration = Duration::from_secs(2);
/// How long the link counts as lossy after a heartbeat was lost.
const LOSS_REMEMBERED: Duration = Duration::from_secs(10);

pub struct Reception {
    intervals: Intervals,
    host_heard: BootTime,
    datagram_heard: Option<BootTime>,
    lossy_until: BootTime,
    test: Option<ReceiveTest>,
    announce_from: BootTime,
    /// The other nodes that say that they hear nobody, and until when that is believed.
    isolated_nodes: BTreeMap<Mac, BootTime>,
}

/// This node took addresses while it heard nobody, and has heard nobody since.
struct ReceiveTest {
    since: BootTime,
    has_gateway: bool,
    ask_at: BootTime,
    ask_gap: Duration,
    has_warned: bool,
}

impl Reception {
    pub fn new(intervals: Intervals) -> Self {
        let never = BootTime::default();
        Self {
            intervals,
            host_heard: never,
            datagram_heard: None,
            lossy_until: never,
            test: None,
            announce_from: never,
            isolated_nodes: BTreeMap::new(),
        }
    }

    /// A frame came from another host, on the link where the nodes meet.
    pub fn heard_host(&mut self, now: BootTime) {
        self.host_heard = now;
        if let Some(test) = self.test.take() {
            // After a long silence there may be another leader, which needs a moment to make itself known.
            let was_cut_off = test.has_gateway && now - test.since > self.intervals.reply_window();
            self.announce_from = if was_cut_off { now + self.intervals.pause() } else { now };
        }
    }

    pub fn heard_datagram(&mut self, now: BootTime) {
        self.datagram_heard = Some(now);
        self.heard_host(now);
    }

    /// Whether some host was heard within the last heartbeat.
    pub fn hears(&self, now: BootTime) -> bool {
        now - self.host_heard < self.intervals.overdue()
    }

    /// This node is taking addresses. Unless it hears somebody, it may only think them free because it is deaf.
    pub fn start_test(&mut self, now: BootTime, has_gateway: bool) {
        if self.test.is_none() && !self.hears(now) {
            self.test = Some(ReceiveTest {
                since: now,
                has_gateway,
                ask_at: now,
                ask_gap: self.intervals.probe_wait(),
                has_warned: false,
            });
            // With no gateway to ask, the wait only lets the other nodes learn first that this one is isolated.
            self.announce_from = now + if has_gateway { GATEWAY_WAIT } else { self.intervals.tenths(1) };
        }
    }

    /// Returns true once in a test, when the gateway has been silent for too long to put it down to loss.
    pub fn should_warn(&mut self, now: BootTime) -> bool {
        let overdue = self.test.as_mut().filter(|test| test.has_gateway && now - test.since > WARN_AFTER);
        overdue.is_some_and(|test| !mem::replace(&mut test.has_warned, true))
    }

    pub fn should_ask_gateway(&mut self, timer: &mut Timer) -> bool {
        let Some(test) = self.test.as_mut().filter(|test| test.has_gateway) else { return false };
        let is_due = timer.every(&mut test.ask_at, test.ask_gap);
        if is_due {
            test.ask_gap = (test.ask_gap * 2).min(LONGEST_ASKING_GAP);
        }
        is_due
    }

    /// No address may be announced before this.
    pub fn announce_from(&self) -> BootTime {
        self.announce_from
    }

    /// Whether the gateway is being asked and has not answered.
    pub fn gateway_is_silent(&self) -> bool {
        self.test.as_ref().is_some_and(|test| test.has_gateway)
    }

    /// Whether a leader that has listened `since` then must say that it hears nobody.
    pub fn is_isolated(&self, timer: &mut Timer, since: BootTime) -> bool {
        let had_members = self.datagram_heard.is_some_and(|at| self.host_heard - at < self.intervals.reply_window());
        let limit = if had_members { self.intervals.reply_window() } else { QUIET_LINK };
        let announces_untested = self.test.as_ref().is_some_and(|test| !test.has_gateway);
        announces_untested || timer.due(self.host_heard.max(since) + limit)
    }

    /// Another leader's beacon said whether it hears nobody.
    pub fn note_leader(&mut self, now: BootTime, mac: Mac, is_isolated: bool) {
        self.isolated_nodes.retain(|other, until| *other != mac && now < *until);
        if is_isolated && self.isolated_nodes.len() < MAX_MEMBERS {
            self.isolated_nodes.insert(mac, now + ISOLATION_REMEMBERED);
        }
    }

    /// Whether the node with this MAC says that it hears nobody.
    pub fn may_be_deaf(&self, now: BootTime, mac: Mac) -> bool {
        self.isolated_nodes.get(&mac).is_some_and(|until| now < *until)
    }

    /// A heartbeat went missing, and its sender turned out to be alive.
    pub fn note_loss(&mut self, now: BootTime) {
        self.lossy_until = now + LOSS_REMEMBERED;
    }

    pub fn is_lossy(&self, now: BootTime) -> bool {
        now < self.lossy_until
    }

    /// How many probes or claims must go unanswered, if `usual` are enough on a link that loses nothing.
    pub fn attempts(&self, now: BootTime, usual: u8) -> u8 {
        if self.is_lossy(now) { usual * 3 } else { usual }
    }
}
