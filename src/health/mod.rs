//! Health checks. They only observe: the election decides what an [`Outcome`] is worth.

mod children;
mod command;
mod http;
mod readyz;
#[cfg(test)]
mod tests;

use std::time::Duration;

use hyper::StatusCode;
use tokio::net::TcpStream;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::config::{Check, CheckTarget, Command};
use crate::election::Outcome;
use crate::http::dial::DialError;

pub use children::reap_orphans;
pub use command::{CommandError, run_command};
pub use readyz::judge_page;

/// Checks until dropped, never twice at once, and tells every outcome with its reason.
pub async fn run(check: Check, tell: impl Fn(Outcome, &str) + Send + 'static) {
    let mut checker = Checker::new(check.target);
    let mut ticks = interval(check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let Verdict(outcome, why) = checker.check(check.timeout).await;
        tell(outcome, &why);
    }
}

/// What an API server's answer means, as a sentence after the server's name.
pub fn explain_readyz(status: StatusCode, page: &str) -> String {
    readyz::judge_page(status, page).1
}

/// An outcome, and why in words.
#[derive(Debug)]
pub struct Verdict(pub Outcome, pub String);

enum Checker {
    Readyz(Box<readyz::Readyz>),
    Tcp { host: String, port: u16 },
    Http(Box<http::Http>),
    Exec(Command),
}

impl Checker {
    fn new(target: CheckTarget) -> Self {
        match target {
            CheckTarget::Readyz(access) => Self::Readyz(Box::new(readyz::Readyz::new(&access))),
            CheckTarget::ApiServer(access) => Self::Readyz(Box::new(readyz::Readyz::of_named_server(&access))),
            CheckTarget::Tcp { host, port } => Self::Tcp { host, port },
            CheckTarget::Http { url, ca_file, insecure } => {
                Self::Http(Box::new(http::Http::new(url, ca_file, insecure)))
            }
            CheckTarget::Exec(command) => Self::Exec(command),
        }
    }

    async fn check(&mut self, deadline: Duration) -> Verdict {
        let (subject, verdict) = match self {
            Self::Readyz(readyz) => ("/readyz".to_owned(), timeout(deadline, readyz.check()).await),
            Self::Tcp { host, port } => (endpoint(host, *port), timeout(deadline, connect(host, *port)).await),
            Self::Http(http) => (http.subject(), timeout(deadline, http.check()).await),
            Self::Exec(command) => return execute(command, deadline).await,
        };
        let Verdict(outcome, what) = verdict.unwrap_or_else(|_| {
            Verdict(Outcome::Struggling, format!("did not answer in {}", humantime::format_duration(deadline)))
        });
        Verdict(outcome, format!("{subject} {what}"))
    }
}

fn endpoint(host: &str, port: u16) -> String {
    if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

async fn connect(host: &str, port: u16) -> Verdict {
    match TcpStream::connect((host.trim_matches(['[', ']']), port)).await {
        Ok(_) => Verdict(Outcome::Passed, "accepted the connection".into()),
        Err(error) => Verdict(Outcome::Down, DialError::from_cause(&error).to_string()),
    }
}

async fn execute(command: &Command, deadline: Duration) -> Verdict {
    match run_command(command, &[], deadline).await {
        Ok(()) => Verdict(Outcome::Passed, format!("{} succeeded", command.program)),
        Err(error @ CommandError::TimedOut { .. }) => Verdict(Outcome::Struggling, error.to_string()),
        Err(error) => Verdict(Outcome::Down, error.to_string()),
    }
}

/// A redirect that is not followed passes, as it does for the kubelet.
fn judge_status(status: StatusCode) -> Verdict {
    let outcome = match status.as_u16() {
        200..=399 => Outcome::Passed,
        401 | 403 => Outcome::Unauthorised,
        408 | 429 | 500..=599 => Outcome::Struggling,
        _ => Outcome::Down,
    };
    Verdict(outcome, format!("answered {status}"))
}
