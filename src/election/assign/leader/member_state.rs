//! What the leader knows of one member, and how it decides whether a silent one is dead (rule 3).

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::Inherited;
use super::expiring::Expiring;
use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::assign::timing::{ADDRESSES_OUTLIVE_ANSWER, ADDRESSES_OUTLIVE_DAEMON};
use crate::election::assign::{Action, Change, Eligibility, MemberInfo, Probe, Report, Session, Version};
use crate::election::timing::{KERNEL_OUTLIVES_DAEMON, KERNEL_PROBE_EVERY, PEER_LIVES_FOR};
use crate::election::{Node, Stamp};

/// The slower probes that follow the quick ones on a lossy link.
const PROBES_FOR_LOSS: u8 = 4;

/// What the leader keeps of a member's last report.
#[derive(Clone, Copy)]
pub struct LastReport {
    pub session: Session,
    pub stamp: Stamp,
    pub at: BootTime,
    /// When the last update that the member had read was sent.
    pub echo: Option<BootTime>,
    /// When this session began.
    pub since: BootTime,
    pub eligibility: Eligibility,
    pub replicated: Version,
    pub applied: Version,
}

impl LastReport {
    /// Whether datagrams have not passed both ways for so long that the session is over.
    pub fn is_broken(&self, cx: &Context) -> bool {
        cx.now() - self.echo.unwrap_or(self.since).min(self.at) > cx.intervals.session_ends()
    }
}

/// The probes for a silent member's probe address.
#[derive(Default)]
struct ProbeState {
    unanswered: u8,
    probe_at: BootTime,
    answered: Option<BootTime>,
    answers: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    /// Its kernel answers for none of its addresses.
    Dead,
    /// Only a probe for each address can tell.
    Unknown,
}

pub struct MemberState {
    pub info: MemberInfo,
    /// None until a member that was inherited reports.
    pub last_report: Option<LastReport>,
    pub probe_address: Option<IpAddr>,
    /// It may be assigned addresses from this time.
    pub admitted: BootTime,
    /// Its eligibility, if it was responsive and admitted at the last liveness check.
    pub available: Option<Eligibility>,
    pub rank: u8,
    pub assigned: BTreeSet<IpAddr>,
    /// What it is to release, and the version that says so.
    pub releasing: BTreeMap<IpAddr, Version>,
    /// What it is to release once fewer are being released.
    pub queued: BTreeSet<IpAddr>,
    /// The addresses for which it was not heard to answer when it held them.
    pub unreachable: BTreeSet<IpAddr>,
    /// It has been responsive, so its joining and leaving are logged.
    pub has_joined: bool,
    /// The highest version that any update of this session reached.
    pub sent: Version,
    /// Its daemon is silent, and its kernel has answered since.
    pub expiring: Option<Expiring>,
    /// When its daemon was last heard. For the previous leader, that was before this one took over.
    last_heard: BootTime,
    silent_since: BootTime,
    pub probes_from: BootTime,
    probes: ProbeState,
}

impl MemberState {
    pub fn new(cx: &Context, info: MemberInfo, admitted: BootTime) -> Self {
        Self {
            info,
            last_report: None,
            probe_address: None,
            admitted,
            available: None,
            rank: u8::MAX,
            assigned: BTreeSet::new(),
            releasing: BTreeMap::new(),
            queued: BTreeSet::new(),
            unreachable: BTreeSet::new(),
            has_joined: false,
            sent: Version::default(),
            expiring: None,
            last_heard: cx.now(),
            silent_since: cx.now(),
            probes_from: cx.now() + cx.intervals.overdue(),
            probes: ProbeState::default(),
        }
    }

    /// This member was the leader, and has been silent for long enough to be replaced.
    pub fn inherited_from(&mut self, cx: &Context, last_heard: BootTime, inherited: &Inherited<'_>) {
        (self.last_heard, self.probe_address, self.probes_from) = (last_heard, inherited.probe_address, cx.now());
        self.probes.unanswered = inherited.unanswered_probes;
    }

    /// What a liveness check would see. One runs as soon as this changes.
    pub fn summary(&self, cx: &Context, inherited_version: Version) -> Option<(Eligibility, bool)> {
        self.responsive(cx).map(|last| (last.eligibility, last.applied >= inherited_version))
    }

    pub fn record_report(&mut self, cx: &mut Context, report: &Report) {
        let now = cx.now();
        let Report { session, stamp, eligibility, replicated, applied, .. } = *report;
        let echo = report.echo.map(|echo| BootTime::from_nanos(echo.0));
        let last = self.last_report.filter(|last| last.session == session);
        let since = last.map_or(now, |last| last.since);
        let reads_updates = now - echo.unwrap_or(since) <= cx.intervals.heartbeat_lost();
        let lost_a_report = last.is_some_and(|last| now - last.at > cx.intervals.heartbeat_lost());
        let lost_an_update = last.is_some() && reads_updates && now > self.probes_from + cx.intervals.tenths(5);
        if (lost_a_report || lost_an_update) && cx.link.me().is_none_or(|me| me.mac != report.info.mac) {
            cx.reception.note_loss(now);
        }
        // A member that reports and reads no updates may be deaf, so its probe address is probed as if it were silent.
        if reads_updates || cx.reception.is_lossy(now) || self.probe_address != report.probe_address {
            (self.probes, self.probes_from) = (ProbeState::default(), now + cx.intervals.overdue());
        }
        self.last_report = Some(LastReport { session, stamp, at: now, echo, since, eligibility, replicated, applied });
        (self.probe_address, self.silent_since) = (report.probe_address, now);
        (self.expiring, self.last_heard) = (None, now);
        self.info = report.info.clone();
    }

    /// Its last report, if that is recent and shows that updates reach it.
    pub fn responsive(&self, cx: &Context) -> Option<LastReport> {
        let is_recent = |last: &LastReport| cx.within(cx.intervals.reply_window(), Some(last.at));
        self.last_report.filter(|last| {
            is_recent(last) && cx.within(cx.intervals.reply_window() + cx.intervals.heartbeat, last.echo)
        })
    }

    /// Whether it has missed a report and is late with the next. It may still count as responsive.
    pub fn is_silent(&self, cx: &Context) -> bool {
        !cx.within(cx.intervals.in_touch(), Some(self.silent_since))
    }

    /// Whether its daemon or its kernel has been heard since `time`.
    pub fn was_heard_since(&self, time: BootTime) -> bool {
        self.last_report.map(|last| last.at).max(self.probes.answered) >= Some(time)
    }

    /// Whether it is responsive, and has applied the table up to `version`.
    pub fn has_applied(&self, cx: &Context, version: Version) -> bool {
        self.responsive(cx).is_some_and(|last| last.applied >= version)
    }

    /// This member, whose own address is `node`, answered for one that is assigned to it.
    pub fn kernel_answered(&mut self, cx: &mut Context, node: IpAddr, Node { address, mac }: Node) {
        self.expiring.iter_mut().for_each(|expiring| expiring.handle_answer(address));
        if self.probes.unanswered > 0 && self.probe_address == Some(address) {
            let member = Node { address: node, mac: self.info.mac };
            self.expiring.get_or_insert_with(|| Expiring::new(member, mac, self.last_heard));
            let answers = self.probes.answers + 1;
            self.probes = ProbeState {
                unanswered: 0,
                probe_at: cx.now() + KERNEL_PROBE_EVERY,
                answered: Some(cx.now()),
                answers,
            };
            // A heartbeat that is merely late is not logged.
            if answers == 3 {
                cx.tell(Change::Absent(self.info.name.clone()));
            }
        }
    }

    /// Probes that went unanswered while the leader was stalled show nothing.
    pub fn forget_probes(&mut self) {
        self.probes.unanswered = 0;
        self.expiring.iter_mut().for_each(Expiring::cancel_sweep);
    }

    /// The addresses that have just been found to have expired. They must be assigned again in this turn.
    pub fn find_expired(&mut self, cx: &mut Context) -> BTreeSet<IpAddr> {
        let expired = self.expiring.as_mut().map(|expiring| expiring.turn(cx, &self.assigned)).unwrap_or_default();
        if self.probe_address.is_some_and(|address| expired.contains(&address)) {
            self.probe_address = self.assigned.difference(&expired).next().copied();
            self.probes.unanswered = 0;
        }
        expired
    }

    /// Probes one address of a silent member, until its liveness is decided.
    pub fn probe_if_silent(&mut self, cx: &mut Context) -> Option<Liveness> {
        if !cx.timer.due(self.probes_from) {
            return None;
        }
        if self.assigned.is_empty() && self.releasing.is_empty() {
            return cx.timer.due(self.silent_since + PEER_LIVES_FOR).then_some(Liveness::Unknown);
        }
        let Some(address) = self.probe_address.filter(|address| self.assigned.contains(address)) else {
            return cx.timer.due(self.silent_since + cx.intervals.reply_window()).then_some(Liveness::Unknown);
        };
        if !cx.timer.due(self.probes.probe_at) {
            return None;
        }
        let quick = cx.quick_probes();
        if self.probes.unanswered >= quick + if cx.reception.is_lossy(cx.now()) { PROBES_FOR_LOSS } else { 0 } {
            // Lifetimes do not all end at once, so a kernel that was alive may still answer for others.
            let all_end =
                |answered| (self.silent_since + ADDRESSES_OUTLIVE_DAEMON).max(answered + ADDRESSES_OUTLIVE_ANSWER);
            if self.probes.answered.is_none_or(|answered| cx.now() >= all_end(answered)) {
                return Some(Liveness::Dead);
            }
        }
        if cx.now() - self.silent_since > KERNEL_OUTLIVES_DAEMON {
            // The daemon runs, but is not heard. From now on it counts as a foreign host.
            return Some(Liveness::Unknown);
        }
        if let Some(expiring) = self.expiring.as_mut().filter(|_| self.probes.unanswered == 1) {
            // Where echoes do not pass, this is the first sign of expiry.
            expiring.start_sweep(cx, self.assigned.clone());
        }
        self.probes.unanswered = self.probes.unanswered.saturating_add(1);
        let wait = if self.probes.unanswered <= quick { cx.quick_probe_gap() } else { KERNEL_PROBE_EVERY / 3 };
        cx.timer.every(&mut self.probes.probe_at, wait);
        cx.actions.push(Action::Probe(vec![Probe { address, to: Some(self.info.mac) }]));
        None
    }
}
