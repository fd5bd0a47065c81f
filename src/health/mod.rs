//! Health checks. They only observe: the election decides what an [`Outcome`] is worth.

mod checker;
mod http;
mod process;
#[cfg(test)]
mod tests;

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};

use self::checker::Checker;
use crate::base::{Registry, Task};
use crate::config::{Check, CheckTarget};
use crate::election::{Outcome, Tally};
use crate::http::status::CheckResult;
use crate::scripts;

/// What is known of one of a group's checks.
#[derive(Clone, Debug)]
pub struct CheckState {
    pub name: Option<String>,
    pub weight: i16,
    pub is_local_readyz: bool,
    /// What its results so far amount to, and the latest one's reason. `None` until the first has come.
    pub result: Option<CheckResult>,
    /// It has passed, and has not failed `fall` times in a row since.
    pub is_up: bool,
    tally: Tally,
}

/// What a group's checks had counted when it stopped, so that a reload does not reset `rise` and `fall`.
#[derive(Default)]
pub struct History {
    pub checks: Vec<Check>,
    pub states: Vec<CheckState>,
}

impl History {
    /// A check whose options were edited goes on too, as long as it asks the same question.
    fn tally_for(&self, check: &Check) -> Tally {
        let earlier = self.checks.iter().zip(&self.states);
        let alike = earlier.filter(|(old, _)| old.target == check.target && old.is_reversed == check.is_reversed);
        match alike.max_by_key(|(old, _)| *old == check) {
            Some((_, state)) => state.tally.with_thresholds(check.thresholds),
            None => Tally::new(check.thresholds),
        }
    }
}

/// The worst result among the checks that decide readiness.
pub fn worst<'a>(checks: impl IntoIterator<Item = &'a CheckState>) -> CheckResult {
    let results = checks.into_iter().filter(|check| check.weight == 0).filter_map(|check| check.result.as_ref());
    let worst = results.max_by_key(|result| result.outcome).cloned();
    worst.unwrap_or_else(|| CheckResult::new(Outcome::Passed, "no check decides against it"))
}

/// What the checks add to the priority.
pub fn weight(checks: &[CheckState]) -> i16 {
    checks.iter().filter(|check| check.weight_applies()).map(|check| check.weight).sum()
}

/// Runs a group's checks until dropped. After each result, it reports all their states and whether that result was a
/// failure. It reports nothing while the node would be ready but for a check that has yet to end for the first time.
pub async fn run(checks: Vec<Check>, history: History, report: impl Fn(&[CheckState], bool)) {
    let (sender, mut results) = mpsc::unbounded_channel();
    let running = join_all(checks.iter().enumerate().map(|(index, check)| {
        let sender = sender.clone();
        run_one(check.clone(), move |result| _ = sender.send((index, result)))
    }));
    let counting = async {
        let mut states = Vec::from_iter(checks.iter().map(|check| CheckState::new(check, history.tally_for(check))));
        while let Some((index, result)) = results.recv().await {
            let has_failed = states[index].record(&checks[index], result);
            if states.iter().all(|state| state.result.is_some()) || worst(&states).outcome != Outcome::Passed {
                report(&states, has_failed);
            }
        }
    };
    tokio::join!(running, counting);
}

impl CheckState {
    fn new(check: &Check, tally: Tally) -> Self {
        let is_local_readyz = matches!(check.target, CheckTarget::Readyz(_));
        Self { name: check.name.clone(), weight: check.weight, is_local_readyz, result: None, is_up: false, tally }
    }

    pub fn weight_applies(&self) -> bool {
        self.result.is_some() && self.is_up == (self.weight > 0)
    }

    /// Returns whether the result counts as a failure.
    fn record(&mut self, check: &Check, result: CheckResult) -> bool {
        // A command that cannot be run says nothing of its target, so it fails either way.
        let is_reversed = check.is_reversed && !scripts::could_not_run(&result.reason);
        let (found, remark) = match (is_reversed, result.outcome) {
            (false, outcome) => (outcome, ""),
            (true, Outcome::Passed) => (Outcome::Down, ", and the check is reversed"),
            (true, _) => (Outcome::Passed, ", and the check is reversed"),
        };
        let outcome = self.tally.count(found);
        let name = self.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        let mut reason = format!("{name}{}{remark}", result.reason);
        if found == Outcome::Passed && outcome != Outcome::Passed {
            reason += &format!(", but has yet to pass {} times in a row", check.thresholds.rise);
        }
        (self.result, self.is_up) = (Some(CheckResult { outcome, reason }), self.tally.is_up());
        found != Outcome::Passed
    }
}

/// Groups that have the same check share one, but a command runs for each group, as it may have side effects.
async fn run_one(check: Check, report: impl Fn(CheckResult)) {
    static RUNNING: Registry<Check, SharedCheck> = Registry::new();
    if check.command().is_some() {
        return repeat(check, report).await;
    }
    let shared = RUNNING.get_or_create(&check, || {
        let (sender, latest) = watch::channel(None);
        SharedCheck { latest, _task: Task::spawn(repeat(check.clone(), move |it| _ = sender.send(Some(it)))) }
    });
    let mut latest = shared.latest.clone();
    while latest.changed().await.is_ok() {
        latest.borrow().clone().into_iter().for_each(&report);
    }
}

struct SharedCheck {
    /// It is never read, so a clone begins with the latest result.
    latest: watch::Receiver<Option<CheckResult>>,
    _task: Task,
}

/// It never runs the check twice at once.
async fn repeat(check: Check, report: impl Fn(CheckResult)) {
    let mut checker = Checker::new(check.target);
    let mut ticks = interval(check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let result = checker.check(check.timeout).await;
        report(result);
    }
}
