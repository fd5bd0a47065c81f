//! One run of a check, of any kind.

use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{http, process};
use crate::config::{CheckTarget, Command};
use crate::election::Outcome;
use crate::http::dial::DialError;
use crate::http::status::CheckResult;
use crate::kubernetes::Readyz;
use crate::net::carrier::{self, Carrier};
use crate::scripts;

pub enum Checker {
    Readyz(Box<Readyz>),
    Tcp { host: String, port: u16 },
    Http(Box<http::Http>),
    Exec(Command),
    Link(String),
    Process(String),
}

impl Checker {
    pub fn new(target: CheckTarget) -> Self {
        match target {
            CheckTarget::Readyz(access) => Self::Readyz(Box::new(Readyz::new(&access))),
            CheckTarget::ApiServer(access) => Self::Readyz(Box::new(Readyz::of_named_server(&access))),
            CheckTarget::Tcp { host, port } => Self::Tcp { host, port },
            CheckTarget::Http { url, ca_file, insecure } => {
                Self::Http(Box::new(http::Http::new(url, ca_file, insecure)))
            }
            CheckTarget::Exec(command) => Self::Exec(command),
            CheckTarget::Link(name) => Self::Link(name),
            CheckTarget::Process(name) => Self::Process(name),
        }
    }

    pub async fn check(&mut self, deadline: Duration) -> CheckResult {
        let (subject, result) = match self {
            Self::Readyz(readyz) => ("/readyz".to_owned(), timeout(deadline, readyz.check()).await),
            Self::Tcp { host, port } => (endpoint(host, *port), timeout(deadline, connect(host, *port)).await),
            Self::Http(http) => (http.subject(), timeout(deadline, http.check()).await),
            Self::Link(name) => (format!("the link {name}"), Ok(link(name))),
            Self::Process(name) => (format!("the process {name}"), timeout(deadline, process::check(name)).await),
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

fn link(name: &str) -> CheckResult {
    match carrier::of(name) {
        Ok(Carrier::Present) => CheckResult::new(Outcome::Passed, "has carrier"),
        Ok(Carrier::Absent) => CheckResult::new(Outcome::Down, "is down or has no carrier"),
        Ok(Carrier::NoSuchLink) => CheckResult::new(Outcome::Down, "does not exist"),
        Err(error) => CheckResult::new(Outcome::Down, format!("cannot be looked up: {error}")),
    }
}

async fn execute(command: &Command, deadline: Duration) -> CheckResult {
    let lacks_rights = |why: &str| ["not permitted", "Permission denied"].iter().any(|words| why.contains(words));
    match scripts::run(command, None, deadline, drop).await {
        Ok(()) => CheckResult::new(Outcome::Passed, format!("{} succeeded", command.program)),
        Err(why) if command.user.is_none() && lacks_rights(&why) => {
            CheckResult::new(Outcome::Down, format!("{why} (set script-user to run it as another user)"))
        }
        Err(why) => CheckResult::new(Outcome::Down, why),
    }
}
