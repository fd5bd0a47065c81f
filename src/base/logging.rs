//! Logs on standard error. Lines wait in a bounded queue for a thread of their own, so a reader that
//! has stalled costs lines and never delays the election.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{env, panic, process, thread};

use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, error, error_span, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

const MAX_WAITING_LINES: usize = 1024;
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Log {
    pub format: LogFormat,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// Starts logging, and makes a panic in any thread end the process: a daemon that lived on
/// without one of its parts would look healthy.
pub fn start(log: Log) -> io::Result<()> {
    let (sender, lines) = mpsc::sync_channel(MAX_WAITING_LINES);
    thread::Builder::new().name("log".into()).spawn(|| write_lines(lines))?;

    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let lines = fmt::layer().with_target(false).with_writer(move || Queue(sender.clone()));
    let lines = match log.format {
        LogFormat::Text => lines.with_ansi(colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let (filter, handle) = reload::Layer::new(filter(log.level));
    tracing_subscriber::registry().with(filter).with(lines).try_init().map_err(io::Error::other)?;
    FILTER.get_or_init(|| handle);

    panic::set_hook(Box::new(|panic| {
        error!("exiting because of a bug in vipd: {}", one_line(panic));
        flush();
        process::exit(1);
    }));
    Ok(())
}

pub fn set_level(level: Level) {
    if let Some(handle) = FILTER.get() {
        let _ = handle.reload(filter(level));
    }
}

/// Libraries report each failed attempt, where vipd reports a change once. Their own debug output
/// may hold credentials, so it is never shown.
fn filter(level: Level) -> Targets {
    let libraries = if level >= Level::DEBUG { LevelFilter::WARN } else { LevelFilter::OFF };
    // kube's client would repeat an error, with no cause, at every check of a server that is down.
    let quiet = ("kube_client::client::builder", LevelFilter::OFF);
    Targets::new().with_default(libraries).with_targets([quiet]).with_target("vipd", level)
}

/// Waits briefly for the queue to be written.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_DEADLINE;
    while UNWRITTEN.load(Ordering::Acquire) > 0 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// Marks lines as being about one group, whatever the level.
pub fn about(group: &str) -> Span {
    error_span!("group", name = %group)
}

/// Folds a message of several lines into one.
pub fn one_line(message: impl ToString) -> String {
    let mut folded = String::new();
    for line in message.to_string().lines() {
        if !folded.is_empty() {
            folded += if folded.ends_with(['.', ':', '?']) { " " } else { ". " };
        }
        folded += line.trim();
    }
    folded
}

/// Passes lines to the log thread. The formatter writes each line whole, in one call.
struct Queue(SyncSender<Vec<u8>>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        UNWRITTEN.fetch_add(1, Ordering::Release);
        if self.0.try_send(line.to_vec()).is_err() {
            UNWRITTEN.fetch_sub(1, Ordering::Release);
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines(lines: Receiver<Vec<u8>>) {
    let mut reported = 0;
    for line in lines {
        let _ = io::stderr().write_all(&line);
        let caught_up = UNWRITTEN.fetch_sub(1, Ordering::Release) == 1;
        let dropped = dropped_lines();
        if caught_up && dropped > reported {
            warn!("{} log lines were dropped, as standard error was not being read", dropped - reported);
            reported = dropped;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Logging belongs to the process, so the test runs itself again.
    #[test]
    fn a_panic_in_any_thread_is_logged_and_ends_the_process() {
        if env::var_os("IS_THE_CHILD").is_some() {
            start(Log { format: LogFormat::Json, level: Level::ERROR }).unwrap();
            let _ = thread::spawn(|| panic!("on purpose")).join();
            return;
        }
        let mut child = process::Command::new(env::current_exe().unwrap());
        let output =
            child.args(["--exact", thread::current().name().unwrap()]).env("IS_THE_CHILD", "1").output().unwrap();
        let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
        assert!(line["message"].as_str().unwrap().ends_with("on purpose"), "{line}");
        assert_eq!(output.status.code(), Some(1));
    }
}
