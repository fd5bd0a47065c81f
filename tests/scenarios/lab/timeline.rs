//! Every program's log, every fault and every change that was seen, in order of time.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// How many of each source's latest lines are printed, so that a talkative program buries nothing.
const LINES_PER_SOURCE: usize = 150;

#[derive(Clone)]
pub struct Timeline {
    start: Instant,
    lines: Arc<Mutex<Vec<Line>>>,
}

#[derive(Clone)]
struct Line {
    at: Instant,
    source: String,
    text: String,
}

impl Timeline {
    pub fn new() -> Self {
        Self { start: Instant::now(), lines: Arc::default() }
    }

    pub fn start(&self) -> Instant {
        self.start
    }

    /// A copy without the earlier lines.
    pub fn since(&self, since: Instant) -> Self {
        let lines = self.lines.lock().unwrap().iter().filter(|line| line.at >= since).cloned().collect();
        Self { start: self.start, lines: Arc::new(Mutex::new(lines)) }
    }

    pub fn note(&self, source: &str, text: impl Into<String>) {
        self.note_at(Instant::now(), source, text);
    }

    pub fn note_at(&self, at: Instant, source: &str, text: impl Into<String>) {
        self.lines.lock().unwrap().push(Line { at, source: source.to_owned(), text: text.into() });
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.lines.lock().unwrap().clone();
        lines.sort_by_key(|line| line.at);
        let mut remaining = std::collections::HashMap::<&str, usize>::new();
        for line in &lines {
            *remaining.entry(&line.source).or_default() += 1;
        }
        let width = remaining.keys().map(|source| source.len()).max().unwrap_or(0);
        writeln!(out, "--- the lab's timeline, with the last {LINES_PER_SOURCE} lines of each source ---")?;
        for Line { at, source, text } in &lines {
            let remaining = remaining.entry(source).or_default();
            if *remaining <= LINES_PER_SOURCE {
                writeln!(out, "{:8.3}  {source:width$}  {text}", (*at - self.start).as_secs_f64())?;
            }
            *remaining -= 1;
        }
        Ok(())
    }
}
