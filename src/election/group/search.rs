//! Rules 3 and 4: finding out by probes whether anything answers for the VIP.
//!
//! A broadcast only finds a MAC, since a switch may answer it from a cache. A unicast probe to that MAC shows that the
//! host is up.

use std::time::Duration;

use super::budget::{Urgency, WINDOW};
use super::context::Context;
use super::port::Slot;
use crate::base::{BootTime, Mac};
use crate::election::timing::{KERNEL_PROBE_EVERY, REPORT_EVERY};
use crate::election::{Ask, ExpiryWatch, VipIndex};

pub const PROBES: u8 = 3;
const ANSWERS_A_SECOND: usize = 4;
/// How much later a heartbeat must be to cause a probe, after so many probes were answered in the last second. On a busy
/// node with a short heartbeat, false alarms would otherwise use up the frames that a real failure needs.
const MARGINS_AFTER_FALSE_ALARMS: [Duration; ANSWERS_A_SECOND] =
    [Duration::ZERO, Duration::ZERO, Duration::from_millis(20), Duration::from_millis(60)];
/// A MAC that failed its unicast probes is ignored for this long when it answers a broadcast.
const IGNORED_FOR: Duration = Duration::from_secs(2);
const MAX_IGNORED: usize = 8;

/// What the probes have shown so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Finding {
    Nothing,
    Alive(Target),
    Silence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub mac: Mac,
    pub vip: VipIndex,
}

/// How long a node waits between probes, so that the answers to all standbys together fit the holder's budget.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// Before its first probe.
    pub delay: Duration,
    /// After a probe that was answered.
    pub period: Duration,
    /// A claimant is waiting for this node's vote, so the first probe waits for nothing.
    pub is_for_vote: bool,
}

impl Turn {
    pub fn new(delay: Duration, period: Duration) -> Self {
        Self { delay, period, is_for_vote: false }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Search {
    pub finding: Finding,
    /// Where probes go. Without one, they are broadcast.
    target: Option<Target>,
    /// The target that has stopped answering echoes when its address was due to expire. One probe confirms that.
    expired: Option<Target>,
    /// The first in rank starts probing then, and the others in their turn.
    not_before: BootTime,
    /// Probes since the host last answered or reported.
    unanswered: u8,
    probed: Option<BootTime>,
    /// The latest answers, newest first. Each spends a frame of the answerer's budget.
    answers: [Option<BootTime>; ANSWERS_A_SECOND],
    /// A holder that has just taken or announced the VIP has little budget left, so it is not probed again until then.
    no_probe_until: BootTime,
    ignored: [Option<(Mac, BootTime)>; MAX_IGNORED],
}

impl Search {
    pub fn new(not_before: BootTime) -> Self {
        let (finding, ignored) = (Finding::Nothing, [None; MAX_IGNORED]);
        Self {
            finding,
            target: None,
            expired: None,
            not_before,
            unanswered: 0,
            probed: None,
            answers: [None; ANSWERS_A_SECOND],
            no_probe_until: not_before - WINDOW,
            ignored,
        }
    }

    /// Restarts the search at `not_before`, unless something new arrives by then.
    pub fn expect(&mut self, target: Option<Target>, not_before: BootTime) {
        (self.finding, self.target, self.not_before) = (Finding::Nothing, target, not_before);
        (self.unanswered, self.probed, self.expired) = (0, None, None);
    }

    pub fn probe_now(&mut self, now: BootTime) {
        self.expect(self.target, now);
    }

    /// Like [`expect`](Self::expect), but a stream of announcements cannot put the probes off for ever.
    pub fn announced(&mut self, from: Target, not_before: BootTime) {
        if self.target.is_none_or(|target| target.mac != from.mac) {
            self.expect(Some(from), not_before);
        }
    }

    /// `mac` has just announced or reported that it holds the VIP, whatever it failed to answer before.
    pub fn began_to_hold(&mut self, now: BootTime, mac: Mac) {
        self.no_probe_until = now + WINDOW;
        self.stop_ignoring(mac);
    }

    pub fn stop_ignoring(&mut self, mac: Mac) {
        for slot in &mut self.ignored {
            slot.take_if(|(ignored, _)| *ignored == mac);
        }
    }

    /// Delays the next probe of a node that both answers and claims, as it does while it adopts the VIP.
    pub fn delay_probes(&mut self, now: BootTime, mac: Mac) {
        if self.target.is_some_and(|target| target.mac == mac) {
            self.no_probe_until = now + WINDOW;
        }
    }

    pub fn is_delayed(&self, now: BootTime) -> bool {
        now < self.no_probe_until
    }

    /// Restarts the count of unanswered probes, as their answers may have been missed during a stall.
    pub fn forget_silence(&mut self, now: BootTime) {
        if self.unanswered > 0 || self.finding == Finding::Silence {
            self.expect(self.target, now);
        }
    }

    /// The holder itself reported that the address is gone.
    pub fn assume_silence(&mut self, now: BootTime) {
        self.expect(None, now);
        (self.finding, self.probed) = (Finding::Silence, Some(now));
    }

    /// Echoes have stood in for the first probes. They go on until the VIP is taken, and so stand in for the rest too.
    pub fn expect_expiry(&mut self) {
        self.expired = self.target;
    }

    /// An echo was answered after all, so only the usual probes will do. Returns whether its expiry had been expected.
    pub fn doubt_expiry(&mut self, now: BootTime) -> bool {
        let Some(target) = self.expired.take() else { return false };
        if self.finding == Finding::Silence {
            self.stop_ignoring(target.mac);
            self.expect(Some(target), now);
        }
        true
    }

    pub fn is_under_way(&self) -> bool {
        self.unanswered > 0 && self.finding != Finding::Silence
    }

    /// Whether at least one probe has had its time and not been answered.
    pub fn has_missed(&self, cx: &Context) -> bool {
        let waited = self.probed.is_some_and(|probed| cx.now() - probed >= cx.intervals.probe_wait());
        self.finding == Finding::Silence || self.unanswered > 1 || (self.unanswered == 1 && waited)
    }

    /// Records an answer, and returns whether it may show that the host is up.
    pub fn answer(&mut self, now: BootTime, from: Target) -> bool {
        match self.target {
            Some(target) if target.mac != from.mac => return false,
            Some(target) if self.probed.is_some() => {
                (self.finding, self.unanswered, self.expired) = (Finding::Alive(target), 0, None);
            }
            Some(_) => {}
            None if self.ignored.iter().flatten().any(|&(mac, until)| mac == from.mac && now < until) => {
                return false;
            }
            None => self.expect(Some(from), now),
        }
        self.answers.rotate_right(1);
        self.answers[0] = Some(now);
        true
    }

    /// When the answering node's budget has room for another answer.
    fn next_answer_allowed(&self, now: BootTime, period: Duration) -> BootTime {
        let [Some(newest), .., oldest] = self.answers else { return now };
        if now - newest >= period.max(WINDOW) {
            return now;
        }
        // After a heartbeat that was only late, the successor must still be able to probe at once for a real failure.
        let daemon_came_back =
            self.finding == Finding::Nothing && self.not_before > newest && period <= KERNEL_PROBE_EVERY;
        let false_alarms = self.answers.iter().flatten().filter(|answer| now - **answer < WINDOW).count();
        let margin = MARGINS_AFTER_FALSE_ALARMS.get(false_alarms).copied().unwrap_or_default();
        let paced = if daemon_came_back { self.not_before + margin } else { newest + period };
        paced.max(self.no_probe_until).max(oldest.map_or(now, |oldest| oldest + WINDOW))
    }

    /// Sends the next probe if it is due.
    pub fn advance(&mut self, cx: &mut Context, Turn { delay, period, is_for_vote }: Turn, uses_slots: bool) {
        // A large group's other VIPs are verified later, all at once.
        let vips = if cx.settings.is_large() { 1 } else { cx.settings.vips.len() as u8 };
        let (needed, wait) = match (self.expired, self.target) {
            (Some(_), _) => (1, cx.intervals.probe_wait().min(ExpiryWatch::period(cx.intervals))),
            (None, Some(_)) => (PROBES, cx.intervals.probe_wait()),
            // A broadcast search asks once for each of the other VIPs too.
            (None, None) => (PROBES + vips - 1, cx.intervals.probe_wait()),
        };
        let next = match self.probed {
            // A VIP that no node may take stays vacant indefinitely, so these probes count as routine (rule 13).
            Some(probed) if self.finding == Finding::Silence => {
                cx.port.next_frame(Slot::Presence, probed, period.max(REPORT_EVERY))
            }
            Some(probed) if self.unanswered > 0 => probed + wait,
            _ if is_for_vote || self.expired.is_some() => cx.now(),
            // A foreign host may keep the VIP indefinitely, so these probes count as routine (rule 13).
            Some(probed) if uses_slots => cx.port.next_frame(Slot::Presence, probed, period),
            _ => (self.not_before + delay).max(self.next_answer_allowed(cx.now(), period)),
        };
        if !cx.due(next) {
            return;
        }
        if self.finding != Finding::Silence && self.unanswered >= needed {
            if let Some(Target { mac, .. }) = self.target.take() {
                self.ignored.rotate_right(1);
                self.ignored[0] = Some((mac, cx.now() + IGNORED_FOR));
            }
            self.finding = Finding::Silence;
        } else if cx.has_room(1, if self.finding == Finding::Silence { Urgency::Routine } else { Urgency::Urgent }) {
            let vip = match self.target {
                Some(target) => target.vip,
                None if self.finding == Finding::Silence => VipIndex((self.unanswered % vips).into()),
                None => VipIndex((vips - 1).saturating_sub(self.unanswered).into()),
            };
            if self.target.is_none() {
                cx.unverified.clear(vip);
            }
            cx.frame(self.target.map(|target| target.mac), cx.links.probe(vip, self.unanswered), None);
            self.target.inspect(|target| cx.probe_remote(target.mac));
            (self.unanswered, self.probed) = (self.unanswered.wrapping_add(1), Some(cx.now()));
            cx.due(cx.now() + wait);
        }
    }

    /// Broadcasts the probe that carries a claim.
    pub fn probe_for_claim(&mut self, cx: &mut Context) {
        cx.frame(None, Ask::Vip(VipIndex::LEAD), None);
        self.probed = Some(cx.now());
    }
}
