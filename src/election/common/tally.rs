//! `rise` and `fall`: turns one check's results into what the election is told.

use crate::election::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Thresholds {
    /// How many passes in a row end a failure.
    pub rise: u16,
    /// How many failures in a row make the service down.
    pub fall: u16,
    /// Only a refusal counts towards `fall`. That is for `/readyz`, which a stalled etcd fails on every node at once.
    pub is_patient: bool,
    /// The first pass is not enough: `rise` applies from the start.
    pub starts_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tally {
    thresholds: Thresholds,
    state: State,
    passes: u16,
    failures: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum State {
    NoResult,
    /// It has not been up yet. A holder that was restarted in place still gets its `fall` failures.
    Starting,
    Up,
    Down,
}

impl Tally {
    pub fn new(thresholds: Thresholds) -> Self {
        let state = if thresholds.starts_failed { State::Starting } else { State::NoResult };
        Self { thresholds, state, passes: 0, failures: 0 }
    }

    /// Goes on from the results so far, with these thresholds.
    pub fn with_thresholds(self, thresholds: Thresholds) -> Self {
        Self { thresholds, ..self }
    }

    pub fn count(&mut self, result: Outcome) -> Outcome {
        let Thresholds { rise, fall, is_patient, .. } = self.thresholds;
        let has_passed = result == Outcome::Passed;
        let has_failed = !has_passed && (result == Outcome::Down || !is_patient);
        self.passes = if has_passed { self.passes.saturating_add(1) } else { 0 };
        self.failures = if has_failed { self.failures.saturating_add(1) } else { 0 };
        self.state = match self.state {
            _ if self.passes >= rise => State::Up,
            _ if self.failures >= fall => State::Down,
            State::NoResult if has_passed => State::Up,
            State::NoResult => State::Starting,
            state => state,
        };
        match self.state {
            _ if !has_passed && !has_failed => result,
            State::Up if has_passed => Outcome::Passed,
            State::Down => Outcome::Down,
            State::NoResult | State::Starting | State::Up => Outcome::Failing,
        }
    }

    /// It has passed, and has not failed `fall` times in a row since.
    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Thresholds = Thresholds { rise: 2, fall: 3, is_patient: false, starts_failed: false };

    /// Each letter is the initial of an outcome.
    fn told(thresholds: Thresholds, results: &str) -> String {
        let outcomes = [Outcome::Passed, Outcome::Unauthorised, Outcome::Failing, Outcome::Struggling, Outcome::Down];
        let initial = |outcome: Outcome| format!("{outcome:?}").remove(0);
        let outcome = |letter| outcomes.into_iter().find(|outcome| initial(*outcome) == letter).unwrap();
        let mut tally = Tally::new(thresholds);
        results.chars().map(|letter| initial(tally.count(outcome(letter)))).collect()
    }

    #[test]
    fn failures_of_any_kind_count_towards_fall() {
        assert_eq!(told(PLAIN, "PSUPSUDS"), "PFFPFFDD");
    }

    #[test]
    fn a_service_that_is_down_stays_so_until_it_has_passed_rise_times() {
        assert_eq!(told(PLAIN, "PDDDPDPDPP"), "PFFDDDDDDP");
    }

    #[test]
    fn the_first_pass_is_enough_only_if_it_is_the_first_result() {
        assert_eq!(told(PLAIN, "DPP"), "FFP");
        assert_eq!(told(Thresholds { starts_failed: true, ..PLAIN }, "PP"), "FP");
    }

    #[test]
    fn a_patient_check_counts_only_refusals() {
        let patient = Thresholds { rise: 1, fall: 2, is_patient: true, ..PLAIN };
        assert_eq!(told(patient, "PSSSUDSDDP"), "PSSSUFSFDP");
    }
}
