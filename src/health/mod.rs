//! Health checks. They only observe: the election decides what an [`Outcome`] is worth.

mod command;
mod http;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::base::{Registry, Task};
use crate::config::{Check, CheckTarget, Command};
use crate::election::Outcome;
use crate::http::dial::DialError;
use crate::http::status::CheckResult;
use crate::kubernetes::Readyz;

pub use command::{CommandError, run_command};

/// Checks until dropped, never twice at once, and reports every outcome with its reason.
///
/// Groups that have the same network check share one. A command runs for each group, as it may have side effects.
pub async fn run(check: Check, report: impl Fn(Outcome, &str) + Send + 'static) {
    static RUNNING: Registry<Check, SharedCheck> = Registry::new();
    if let CheckTarget::Exec(_) = check.target {
        return repeat(check, move |result| report(result.outcome, &result.reason)).await;
    }
    let shared = RUNNING.get_or_create(&check, || {
        let (sender, latest) = watch::channel(None);
        SharedCheck { latest, _task: Task::spawn(repeat(check.clone(), move |it| _ = sender.send(Some(it)))) }
    });
    let mut latest = shared.latest.clone();
    while latest.changed().await.is_ok() {
        if let Some(result) = &*latest.borrow() {
            report(result.outcome, &result.reason);
        }
    }
}

struct SharedCheck {
    /// It is never read, so a clone begins with the latest result.
    latest: watch::Receiver<Option<CheckResult>>,
    _task: Task,
}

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

enum Checker {
    Readyz(Box<Readyz>),
    Tcp { host: String, port: u16 },
    Http(Box<http::Http>),
    Exec(Command),
}

impl Checker {
    fn new(target: CheckTarget) -> Self {
        match target {
            CheckTarget::Readyz(access) => Self::Readyz(Box::new(Readyz::new(&access))),
            CheckTarget::ApiServer(access) => Self::Readyz(Box::new(Readyz::of_named_server(&access))),
            CheckTarget::Tcp { host, port } => Self::Tcp { host, port },
            CheckTarget::Http { url, ca_file, insecure } => {
                Self::Http(Box::new(http::Http::new(url, ca_file, insecure)))
            }
            CheckTarget::Exec(command) => Self::Exec(command),
        }
    }

    async fn check(&mut self, deadline: Duration) -> CheckResult {
        let (subject, result) = match self {
            Self::Readyz(readyz) => ("/readyz".to_owned(), timeout(deadline, readyz.check()).await),
            Self::Tcp { host, port } => (endpoint(host, *port), timeout(deadline, connect(host, *port)).await),
            Self::Http(http) => (http.subject(), timeout(deadline, http.check()).await),
            Self::Exec(command) => return execute(command, deadline).await,
        };
        let CheckResult { outcome, reason } = result.unwrap_or_else(|_| {
            CheckResult::new(Outcome::Struggling, format!("did not answer in {}", humantime::format_duration(deadline)))
        });
        CheckResult::new(outcome, format!("{subject} {reason}"))
    }
}

fn endpoint(host: &str, port: u16) -> String {
    if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

async fn connect(host: &str, port: u16) -> CheckResult {
    match TcpStream::connect((host.trim_matches(['[', ']']), port)).await {
        Ok(_) => CheckResult::new(Outcome::Passed, "accepted the connection"),
        Err(error) => CheckResult::new(Outcome::Down, DialError::from_cause(&error)),
    }
}

async fn execute(command: &Command, deadline: Duration) -> CheckResult {
    match run_command(command, &[], deadline).await {
        Ok(()) => CheckResult::new(Outcome::Passed, format!("{} succeeded", command.program)),
        Err(error @ CommandError::TimedOut { .. }) => CheckResult::new(Outcome::Struggling, error),
        Err(error) => CheckResult::new(Outcome::Down, error),
    }
}
