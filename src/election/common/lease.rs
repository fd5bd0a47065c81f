//! Rule 6: what this node knows of the Lease, and the writes it makes.

use std::net::IpAddr;
use std::time::Duration;

use super::timer::Timer;
use crate::base::BootTime;
use crate::election::{LeaseTimes, Owner, Record, StoreEvent, Write};

/// A frozen holder's address ends within this time of its last refresh.
const FROZEN_HOLDER: Duration = Duration::from_secs(6);
/// How long a starting node waits for the store's first answer.
const FIRST_ANSWER_WAIT: Duration = Duration::from_millis(1500);
/// The store counts as unreadable if it has been silent for this long after a renewal was due.
const SILENCE_TOLERATED: Duration = Duration::from_secs(5);
const RENEWAL_SLACK: Duration = Duration::from_secs(1);
const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(50);
const PREDECESSORS: usize = 4;

/// The state of the Lease, as this node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LeaseState {
    /// The store has only just been asked.
    Unknown,
    /// There is no store, or it does not answer.
    Unreadable,
    /// Absent, released, expired, or written under this node's name by another program.
    Free,
    Mine,
    /// Live, and marked by the vipd at this address.
    Peer(IpAddr),
    /// Live, and not vipd's.
    Foreign,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    times: Option<LeaseTimes>,
    /// `--require lease`.
    required: bool,
    /// The address that this node writes into the Lease to mark it as vipd's.
    pub me: Option<IpAddr>,
    unknown_until: BootTime,
    record: Option<Record>,
    /// When the store last answered, unless it has failed to since.
    answered: Option<BootTime>,
    /// For how much of the time up to `answered` the store answered and the record was not renewed.
    idle: Duration,
    /// When the record was first seen to name this owner for this term.
    pub owner_since: BootTime,
    /// This node saw the owner write, so the record is not left over from an outage.
    pub owner_is_active: bool,
    /// The holder of a Lease that was deleted may not know, so with `--require lease` nobody takes it before this time.
    barred_until: BootTime,
    highest_term: Option<u64>,
    writing: Option<(Write, BootTime)>,
    next_write: BootTime,
    /// When a write last failed, and how many have in a row although reads worked.
    write_failed: Option<(BootTime, u32)>,
    /// With `--require lease`, the VIP may be held until then.
    pub supported_until: Option<BootTime>,
    /// This node should give the Lease up as soon as it can.
    pub releasing: bool,
    /// Nodes seen holding the VIP since the Lease last named the holder. Their Lease may be overwritten early.
    predecessors: [Option<IpAddr>; PREDECESSORS],
}

impl Lease {
    pub fn new(now: BootTime, times: Option<LeaseTimes>, required: bool) -> Self {
        Self {
            times,
            required,
            me: None,
            unknown_until: if times.is_some() { now + FIRST_ANSWER_WAIT } else { now },
            record: None,
            answered: None,
            idle: Duration::ZERO,
            owner_since: now,
            owner_is_active: false,
            barred_until: now,
            highest_term: None,
            writing: None,
            next_write: now,
            write_failed: None,
            supported_until: None,
            releasing: false,
            predecessors: [None; PREDECESSORS],
        }
    }

    pub fn handle(&mut self, now: BootTime, event: StoreEvent) {
        let Some(times) = self.times else { return };
        self.unknown_until = self.unknown_until.min(now);
        match event {
            StoreEvent::Read(record) => self.read(now, record),
            StoreEvent::Unavailable => {
                self.answered = None;
                self.write_failed = self.write_failed.map(|(failed, _)| (failed, 0));
            }
            StoreEvent::Written(record) => {
                self.read(now, record);
                self.write_failed = None;
                if let Some((Write::Hold { .. }, sent)) = self.writing.take() {
                    self.supported_until = (!self.releasing).then(|| sent + times.renew_deadline);
                    self.next_write = if self.releasing { now } else { sent + times.renew_every };
                    self.forget_predecessors();
                }
            }
            StoreEvent::Conflict => {
                self.writing = None;
                self.next_write = now + RETRY_AFTER_CONFLICT;
            }
            StoreEvent::WriteFailed => {
                self.next_write = self.writing.take().map_or(now, |(_, sent)| sent + times.renew_every / 2);
                self.write_failed = Some((now, self.write_failed.map_or(0, |(_, failures)| (failures + 1).min(3))));
            }
        }
    }

    fn read(&mut self, now: BootTime, record: Record) {
        let old = self.record;
        let watched = self.is_readable(now);
        if let Some(old) = old.filter(|_| self.required && record.owner == Owner::Absent && self.names_another()) {
            self.barred_until = now + old.duration.unwrap_or_default().saturating_sub(self.idle);
        }
        let same_tenure = old.is_some_and(|old| (old.owner, old.term) == (record.owner, record.term));
        let renewed = !same_tenure || old.is_some_and(|old| old.renewal != record.renewal);
        if !same_tenure {
            (self.owner_since, self.owner_is_active) = (now, record.duration.is_none());
            self.next_write = self.next_write.min(now);
        }
        self.owner_is_active |= renewed && watched;
        self.idle = if renewed { Duration::ZERO } else { self.idle_at(now) };
        if record.owner != Owner::Absent {
            self.highest_term = self.highest_term.max(Some(record.term));
        }
        (self.record, self.answered) = (Some(record), Some(now));
        if self.names_another() {
            self.supported_until = None;
        }
    }

    fn is_readable(&self, now: BootTime) -> bool {
        let (Some(answered), Some(times)) = (self.answered, self.times) else { return false };
        now - answered <= times.renew_every + SILENCE_TOLERATED
    }

    /// Whether a recent write failed, so that the store counts as not answering. A standby cannot find out that writes
    /// work again, so it assumes so after a wait, which doubles with each failure.
    pub fn refuses_writes(&self, now: BootTime) -> bool {
        self.write_failed.is_some_and(|(failed, failures)| now - failed < SILENCE_TOLERATED * (1 << failures))
    }

    pub fn answers(&self, now: BootTime) -> bool {
        self.is_readable(now) && !self.refuses_writes(now)
    }

    fn idle_at(&self, now: BootTime) -> Duration {
        self.idle + self.answered.filter(|_| self.is_readable(now)).map_or(Duration::ZERO, |answered| now - answered)
    }

    fn idle_for(&self, timer: &mut Timer, duration: Duration) -> bool {
        timer.due(timer.now + duration.saturating_sub(self.idle_at(timer.now)))
    }

    pub fn state(&self, timer: &mut Timer) -> LeaseState {
        if !timer.due(self.unknown_until) {
            return LeaseState::Unknown;
        }
        let Some(record) = self.record.filter(|_| self.is_readable(timer.now)) else { return LeaseState::Unreadable };
        if !timer.due(self.barred_until) && record.owner == Owner::Absent {
            return LeaseState::Foreign;
        }
        match record.owner {
            Owner::Absent | Owner::Released | Owner::SameName => LeaseState::Free,
            _ if record.duration.is_some_and(|duration| self.idle_for(timer, duration)) => LeaseState::Free,
            Owner::Vipd(_) if self.is_mine() => LeaseState::Mine,
            Owner::Vipd(address) => LeaseState::Peer(address),
            Owner::Foreign => LeaseState::Foreign,
        }
    }

    pub fn missed_renewal(&self, timer: &mut Timer) -> bool {
        self.times.is_some_and(|times| self.idle_for(timer, times.renew_every + RENEWAL_SLACK))
    }

    /// The owner and term when the Lease was last read.
    pub fn tenure(&self) -> Option<(Owner, u64)> {
        self.record.map(|record| (record.owner, record.term))
    }

    pub fn is_mine(&self) -> bool {
        matches!(self.tenure(), Some((Owner::Vipd(address), _)) if Some(address) == self.me)
    }

    pub fn names_another(&self) -> bool {
        matches!(self.tenure(), Some((Owner::Vipd(_) | Owner::Foreign, _))) && !self.is_mine()
    }

    /// Notes that the node at `address` reports that it holds the VIP.
    pub fn record_holder(&mut self, address: IpAddr) {
        if matches!(self.tenure(), Some((Owner::Vipd(owner), _)) if owner == address) {
            self.forget_predecessors();
        }
        if !self.predecessors.contains(&Some(address)) {
            self.predecessors.rotate_right(1);
            self.predecessors[0] = Some(address);
        }
    }

    pub fn may_succeed(&self, address: IpAddr) -> bool {
        !self.required && self.predecessors.contains(&Some(address))
    }

    /// Without this, two nodes that cannot see each other would take the Lease from each other for ever.
    pub fn forget_predecessors(&mut self) {
        self.predecessors = [None; PREDECESSORS];
    }

    /// A write is under way, or a release has yet to be made.
    pub fn is_busy(&self) -> bool {
        self.writing.is_some() || self.releasing
    }

    pub fn can_write(&self, timer: &mut Timer) -> bool {
        self.writing.is_none() && self.is_readable(timer.now) && timer.due(self.next_write)
    }

    /// The write that acquires or renews the Lease, if one is due. The caller must have checked that it is allowed.
    pub fn hold(&mut self, timer: &mut Timer) -> Option<Write> {
        let (record, times, address) = (self.record?, self.times?, self.me?);
        if !self.can_write(timer) {
            return None;
        }
        let term = match record.owner {
            Owner::Absent => self.highest_term.map_or(0, |term| term.saturating_add(1)),
            owner if owner == Owner::SameName || self.is_mine() => record.term,
            _ => record.term.saturating_add(1),
        };
        let at_least = if self.required { times.renew_deadline + FROZEN_HOLDER } else { Duration::ZERO };
        let write = Write::Hold { over: record.revision, address, term, duration: times.duration.max(at_least) };
        self.writing = Some((write, timer.now));
        Some(write)
    }

    /// Call only when the VIP is off the link.
    pub fn start_releasing(&mut self, now: BootTime) {
        (self.releasing, self.supported_until, self.next_write) = (true, None, now);
    }

    /// The write that gives the Lease up, if one is due.
    pub fn release(&mut self, timer: &mut Timer) -> Option<Write> {
        if !self.releasing || self.writing.is_some() {
            return None;
        }
        if !self.is_mine() || !self.answers(timer.now) {
            self.releasing = false;
        }
        if !self.releasing || !self.can_write(timer) {
            return None;
        }
        let write = Write::Release { over: self.record?.revision };
        self.writing = Some((write, timer.now));
        Some(write)
    }
}
