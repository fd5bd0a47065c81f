//! What the leader knows of one member, and how it judges one that is silent (rule 3).

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::base::BootTime;
use crate::election::Stamp;
use crate::election::assign::context::Context;
use crate::election::assign::timing::{SHARE_OUTLIVES_DAEMON, SHARE_OUTLIVES_WITNESS};
use crate::election::assign::{Action, Change, Fitness, Probe, Profile, Report, Session, Version};
use crate::election::timing::{KERNEL_OUTLIVES_DAEMON, KERNEL_PROBE_EVERY, PEER_LIVES_FOR};

/// The probes in quick succession that a silent member's witness may leave unanswered. With fewer, the first moments of
/// loss on a link could cost a healthy member its share.
const PROBES: u8 = 6;
/// The slower probes that follow them on a lossy link.
const PROBES_FOR_LOSS: u8 = 4;

/// The part of a member's last report that outlasts it.
#[derive(Clone, Copy)]
pub struct Contact {
    pub session: Session,
    pub stamp: Stamp,
    pub at: BootTime,
    /// When the last page that it had read was sent.
    pub echo: Option<BootTime>,
    /// When this session began.
    pub since: BootTime,
    pub fitness: Fitness,
    pub copied: Version,
    pub obeyed: Version,
}

impl Contact {
    /// Whether datagrams have not passed both ways for so long that the session is over.
    pub fn is_broken(&self, cx: &Context) -> bool {
        cx.now() - self.echo.unwrap_or(self.since).min(self.at) > cx.intervals.session_ends()
    }
}

/// The probes for a silent member's witness.
#[derive(Default)]
struct Vigil {
    unanswered: u8,
    probe_at: BootTime,
    answered: Option<BootTime>,
    answers: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Its kernel answers for none of its addresses.
    Gone,
    /// Only a probe for each address can tell.
    Unsure,
}

pub struct Seat {
    pub profile: Profile,
    /// None until a member that was inherited reports.
    pub contact: Option<Contact>,
    pub witness: Option<IpAddr>,
    /// It may be dealt addresses from then.
    pub admitted: BootTime,
    /// Its fitness, if it was prompt and admitted when the leader last looked.
    pub offers: Option<Fitness>,
    pub place: u8,
    pub share: BTreeSet<IpAddr>,
    /// What it is to release, and the version that says so.
    pub leaving: BTreeMap<IpAddr, Version>,
    /// What it is to release when it has fewer on the way.
    pub queued: BTreeSet<IpAddr>,
    /// The addresses for which it was not heard to answer when it held them.
    pub unreachable: BTreeSet<IpAddr>,
    /// It has been prompt, so its coming and going are news.
    pub has_joined: bool,
    /// The furthest that any page of this session went.
    pub sent: Version,
    silent_since: BootTime,
    pub probes_from: BootTime,
    vigil: Vigil,
}

impl Seat {
    pub fn new(cx: &Context, profile: Profile, admitted: BootTime) -> Self {
        Self {
            profile,
            contact: None,
            witness: None,
            admitted,
            offers: None,
            place: u8::MAX,
            share: BTreeSet::new(),
            leaving: BTreeMap::new(),
            queued: BTreeSet::new(),
            unreachable: BTreeSet::new(),
            has_joined: false,
            sent: Version::default(),
            silent_since: cx.now(),
            probes_from: cx.now() + cx.intervals.overdue(),
            vigil: Vigil::default(),
        }
    }

    /// This member was the leader, and has been silent for long enough to be succeeded.
    pub fn inherited_from(&mut self, cx: &Context, witness: Option<IpAddr>) {
        (self.witness, self.probes_from) = (witness, cx.now());
    }

    /// What a roll call would see. One is held as soon as this changes.
    pub fn summary(&self, cx: &Context, founded: Version) -> Option<(Fitness, bool)> {
        self.prompt(cx).map(|contact| (contact.fitness, contact.obeyed >= founded))
    }

    pub fn heard(&mut self, cx: &mut Context, report: &Report) {
        let now = cx.now();
        let Report { session, stamp, fitness, copied, obeyed, .. } = *report;
        let echo = report.echo.map(|echo| BootTime::from_nanos(echo.0));
        let last = self.contact.filter(|last| last.session == session);
        let since = last.map_or(now, |last| last.since);
        let reads_pages = now - echo.unwrap_or(since) <= cx.intervals.heartbeat_lost();
        let lost_a_report = last.is_some_and(|last| now - last.at > cx.intervals.heartbeat_lost());
        let lost_a_page = last.is_some() && reads_pages && now > self.probes_from + cx.intervals.tenths(5);
        if (lost_a_report || lost_a_page) && cx.link.me().is_none_or(|me| me.mac != report.profile.mac) {
            cx.reception.note_loss(now);
        }
        // A member that reports and reads no pages may be deaf, so its witness is probed as if it were silent.
        if reads_pages || cx.reception.is_lossy(now) || self.witness != report.witness {
            (self.vigil, self.probes_from) = (Vigil::default(), now + cx.intervals.overdue());
        }
        self.contact = Some(Contact { session, stamp, at: now, echo, since, fitness, copied, obeyed });
        (self.witness, self.silent_since) = (report.witness, now);
        self.profile = report.profile.clone();
    }

    /// Its last report, if that is recent and shows that pages reach it.
    pub fn prompt(&self, cx: &Context) -> Option<Contact> {
        let is_recent = |contact: &Contact| cx.within(cx.intervals.reply_window(), Some(contact.at));
        self.contact.filter(|contact| {
            is_recent(contact) && cx.within(cx.intervals.reply_window() + cx.intervals.heartbeat, contact.echo)
        })
    }

    /// Whether it is prompt, and has acted on the ledger as far as `version`.
    pub fn has_obeyed(&self, cx: &Context, version: Version) -> bool {
        self.prompt(cx).is_some_and(|contact| contact.obeyed >= version)
    }

    pub fn kernel_answered(&mut self, cx: &mut Context, address: IpAddr) {
        if self.vigil.unanswered > 0 && self.witness == Some(address) {
            let answers = self.vigil.answers + 1;
            self.vigil =
                Vigil { unanswered: 0, probe_at: cx.now() + KERNEL_PROBE_EVERY, answered: Some(cx.now()), answers };
            // A heartbeat that is merely late is not worth a line.
            if answers == 3 {
                cx.tell(Change::Absent(self.profile.name.clone()));
            }
        }
    }

    /// Probes that went unanswered while the leader was stalled show nothing.
    pub fn forget_probes(&mut self) {
        self.vigil.unanswered = 0;
    }

    /// Probes a silent member's witness, one address for all, until there is a verdict.
    pub fn judge(&mut self, cx: &mut Context) -> Option<Verdict> {
        if !cx.timer.due(self.probes_from) {
            return None;
        }
        if self.share.is_empty() && self.leaving.is_empty() {
            return cx.timer.due(self.silent_since + PEER_LIVES_FOR).then_some(Verdict::Unsure);
        }
        let Some(witness) = self.witness.filter(|witness| self.share.contains(witness)) else {
            return cx.timer.due(self.silent_since + cx.intervals.reply_window()).then_some(Verdict::Unsure);
        };
        if !cx.timer.due(self.vigil.probe_at) {
            return None;
        }
        // A switch that limits the rate of ARP gets half as many in the same time.
        let quick = if cx.settings.rate.is_some() { PROBES / 2 } else { PROBES };
        if self.vigil.unanswered >= quick + if cx.reception.is_lossy(cx.now()) { PROBES_FOR_LOSS } else { 0 } {
            // Lifetimes do not all end at once, so a kernel that was alive may still answer for others.
            let all_end = |answered| (self.silent_since + SHARE_OUTLIVES_DAEMON).max(answered + SHARE_OUTLIVES_WITNESS);
            if self.vigil.answered.is_none_or(|answered| cx.now() >= all_end(answered)) {
                return Some(Verdict::Gone);
            }
        }
        if cx.now() - self.silent_since > KERNEL_OUTLIVES_DAEMON {
            // The daemon runs, but is not heard. It is a stranger now.
            return Some(Verdict::Unsure);
        }
        self.vigil.unanswered = self.vigil.unanswered.saturating_add(1);
        let wait = if self.vigil.unanswered <= quick {
            cx.intervals.probe_wait() * 3 / quick.into()
        } else {
            KERNEL_PROBE_EVERY / 3
        };
        cx.timer.every(&mut self.vigil.probe_at, wait);
        cx.actions.push(Action::Probe(vec![Probe { address: witness, to: Some(self.profile.mac) }]));
        None
    }
}
