//! Rule 9: a failing node gives up the VIP only if a healthier node can take it.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::{Ineligible, Outcome, Readiness, Report, Settings};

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
    /// `None` until the first check has ended.
    latest: Option<Outcome>,
    /// The first failure was enough, as `fall` is 1.
    fell_at_once: bool,
    weight: i16,
    /// When `weight` last rose.
    pub weight_rose: BootTime,
}

impl Health {
    /// A node with a check is not ready until it has passed, and a witness never is.
    pub fn new(now: BootTime, settings: &Settings) -> Self {
        let checked = settings.checked || settings.witness;
        let readiness = if checked { Readiness::Failed } else { Readiness::Ready };
        Self {
            checked,
            readiness,
            since: now,
            passed: None,
            failing_since: now,
            latest: None,
            fell_at_once: false,
            weight: 0,
            weight_rose: now,
        }
    }

    pub fn observe(&mut self, now: BootTime, outcome: Outcome) {
        let readiness = match outcome {
            Outcome::Passed => Readiness::Ready,
            Outcome::Unauthorised => Readiness::Unsure,
            Outcome::Failing | Outcome::Struggling | Outcome::Down => Readiness::Failed,
        };
        if self.is_ready() {
            (self.failing_since, self.fell_at_once) = (now, outcome == Outcome::Down);
        }
        if outcome == Outcome::Passed {
            self.passed = Some(now);
        }
        if readiness != self.readiness {
            (self.readiness, self.since) = (readiness, now);
        }
        self.latest = Some(outcome);
    }

    pub fn set_weight(&mut self, now: BootTime, weight: i16) {
        if weight > self.weight {
            self.weight_rose = now;
        }
        self.weight = weight;
    }

    /// The node's priority, with the weights of its checks.
    pub fn priority(&self, settings: &Settings) -> u8 {
        i16::from(settings.priority).saturating_add(self.weight).clamp(0, u8::MAX.into()) as u8
    }

    /// The node has just started, so neither its readiness nor its priority is known.
    pub fn awaits_first_result(&self) -> bool {
        self.checked && self.latest.is_none()
    }

    /// Why this node may not take the VIP even if no other node can.
    pub fn bars_taking(&self, settings: &Settings) -> Option<Ineligible> {
        match settings.witness {
            true => Some(Ineligible::Witness),
            false => (settings.check_required && !self.is_ready()).then_some(Ineligible::CheckFails),
        }
    }

    /// Why it may not keep the VIP either.
    pub fn bars_holding(&self, now: BootTime, settings: &Settings) -> Option<Ineligible> {
        let has_failed = self.is_down() || self.has_struggled_too_long(now);
        self.bars_taking(settings).filter(|why| *why == Ineligible::Witness || has_failed)
    }

    fn has_struggled_too_long(&self, now: BootTime) -> bool {
        matches!(self.latest, Some(Outcome::Unauthorised | Outcome::Struggling | Outcome::Down))
            && now - self.failing_since >= STRUGGLE_TOLERATED
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// The service is gone for certain, and not merely slow.
    pub fn is_down(&self) -> bool {
        self.latest == Some(Outcome::Down)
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
        let has_lasted = self.has_struggled_too_long(now) && TENTH * report.steady_for.into() >= STRUGGLE_TOLERATED;
        let passed_since = received - TENTH * report.passed_ago.into() > self.failing_since;
        match report.readiness {
            Readiness::Ready => (passed_since || self.fell_at_once) && (self.is_down() || has_lasted),
            Readiness::Unsure => self.is_down() && has_lasted,
            Readiness::Failed => false,
        }
    }
}
