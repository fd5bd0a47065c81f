//! What the status of an answer means for a health check.

use hyper::StatusCode;

use crate::election::Outcome;

#[derive(Clone, Debug)]
pub struct CheckResult {
    pub outcome: Outcome,
    /// It reads as a sentence after the name of what was checked.
    pub reason: String,
}

impl CheckResult {
    pub fn new(outcome: Outcome, reason: impl ToString) -> Self {
        Self { outcome, reason: reason.to_string() }
    }

    /// A redirect that is not followed passes, as it does for the kubelet.
    pub fn of_status(status: StatusCode) -> Self {
        let outcome = match status.as_u16() {
            200..=399 => Outcome::Passed,
            401 | 403 => Outcome::Unauthorised,
            408 | 429 | 500..=599 => Outcome::Struggling,
            _ => Outcome::Down,
        };
        Self::new(outcome, format!("answered {status}"))
    }
}
