//! `process:` checks.

use std::{fs, io};

use tokio::task::spawn_blocking;

use crate::election::Outcome;
use crate::http::status::CheckResult;

/// The kernel keeps this much of a process's name.
const NAME_BYTES: usize = 15;

pub async fn check(name: &str) -> CheckResult {
    let name = Vec::from_iter(name.bytes().take(NAME_BYTES));
    match spawn_blocking(move || is_running(&name)).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(true) => CheckResult::new(Outcome::Passed, "is running"),
        Ok(false) => CheckResult::new(Outcome::Down, "is not running"),
        Err(error) => CheckResult::new(Outcome::Down, format!("cannot be looked for in /proc: {error}")),
    }
}

fn is_running(name: &[u8]) -> io::Result<bool> {
    let mut stats = fs::read_dir("/proc")?.flatten().filter_map(|entry| fs::read(entry.path().join("stat")).ok());
    Ok(stats.any(|stat| name_unless_ended(&stat) == Some(name)))
}

/// The file starts with `PID (NAME) STATE`, and the name may have brackets of its own.
fn name_unless_ended(stat: &[u8]) -> Option<&[u8]> {
    let (start, end) = (stat.iter().position(|&byte| byte == b'(')?, stat.iter().rposition(|&byte| byte == b')')?);
    stat.get(start + 1..end).filter(|_| !matches!(stat.get(end + 2), Some(b'Z' | b'X')))
}
