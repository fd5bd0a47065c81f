//! Rule 9: a failing node gives up the VIP only if a healthier node can take it.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::{Outcome, Readiness, Report};

/// A stalled etcd fails every node's `/readyz`, and they do not all recover at the same moment.
pub const STRUGGLE_TOLERATED: Duration = Duration::from_secs(10);
const TENTH: Duration = Duration::from_millis(100);

/// What this node's checks have returned so far.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Health {
    checked: bool,
    pub readiness: Readiness,
    /// When `readiness` last changed.
    pub since: BootTime,
    passed: Option<BootTime>,
    /// The first of the failures since the last pass.
    failing_since: BootTime,
    downs_in_a_row: u8,
}

impl Health {
    /// A node with a check is not ready until it has passed.
    pub fn new(now: BootTime, checked: bool) -> Self {
        let readiness = if checked { Readiness::Failed } else { Readiness::Ready };
        Self { checked, readiness, since: now, passed: None, failing_since: now, downs_in_a_row: 0 }
    }

    pub fn observe(&mut self, now: BootTime, outcome: Outcome) {
        let readiness = match outcome {
            Outcome::Passed => Readiness::Ready,
            Outcome::Unauthorised => Readiness::Unsure,
            Outcome::Struggling | Outcome::Down => Readiness::Failed,
        };
        if self.is_ready() {
            self.failing_since = now;
        }
        if outcome == Outcome::Passed {
            self.passed = Some(now);
        }
        if readiness != self.readiness {
            (self.readiness, self.since) = (readiness, now);
        }
        self.downs_in_a_row = if outcome == Outcome::Down { self.downs_in_a_row.saturating_add(1) } else { 0 };
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// The service is gone for certain, and not merely slow.
    pub fn is_down(&self) -> bool {
        self.downs_in_a_row >= 2
    }

    /// [`Report::steady_for`], rounded down.
    pub fn steady_for(&self, now: BootTime) -> u8 {
        u8::try_from((now - self.since).as_millis() / TENTH.as_millis()).unwrap_or(u8::MAX)
    }

    /// [`Report::passed_ago`], rounded up.
    pub fn passed_ago(&self, now: BootTime) -> u8 {
        match self.passed {
            Some(passed) => u8::try_from((now - passed).as_millis().div_ceil(TENTH.as_millis())).unwrap_or(u8::MAX),
            None if self.checked => u8::MAX,
            None => 0,
        }
    }

    /// Whether this node's health is a reason to move the VIP to the node that made `report` at `received`.
    pub fn is_worse_than(&self, now: BootTime, report: &Report, received: BootTime) -> bool {
        if self.is_ready() {
            return false;
        }
        let has_lasted =
            now - self.failing_since >= STRUGGLE_TOLERATED && TENTH * report.steady_for.into() >= STRUGGLE_TOLERATED;
        let passed_since = received - TENTH * report.passed_ago.into() > self.failing_since;
        match report.readiness {
            Readiness::Ready => passed_since && (self.is_down() || has_lasted),
            Readiness::Unsure => self.is_down() && has_lasted,
            Readiness::Failed => false,
        }
    }
}
