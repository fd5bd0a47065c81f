//! How far `vipd wait` has got: one line on a terminal, and the whole account at a timeout.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use tokio::time::sleep;

const CLEAR_LINE: &str = "\r\x1b[K";
/// The terminal cuts a long line short, as a wrapped one could not be cleared.
const NO_WRAP: [&str; 2] = ["\x1b[?7l", "\x1b[?7h"];

/// A step that has not passed.
pub struct Missing {
    /// What should be so.
    pub step: String,
    pub why: String,
}

pub struct Progress {
    started: Instant,
    on_terminal: bool,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    done: Vec<String>,
    missing: Option<Missing>,
    /// The last failure, which explains a count that never gets to its end.
    setback: Option<String>,
    has_ended_a_round: bool,
}

impl Progress {
    pub fn start() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { started: Instant::now(), on_terminal: io::stderr().is_terminal() && !is_dumb, state: RefCell::default() }
    }

    /// A step begins. What an earlier round found says more, so this counts only in the first.
    pub fn trying(&self, done: &[String], step: &str) {
        let mut state = self.state.borrow_mut();
        if !state.has_ended_a_round {
            (state.done, state.missing) =
                (done.to_vec(), Some(Missing { step: step.into(), why: "no answer yet".into() }));
        }
    }

    pub fn stuck(&self, done: Vec<String>, missing: Missing) {
        let setback = Some(missing.why.clone());
        self.state.replace(State { done, missing: Some(missing), setback, has_ended_a_round: true });
    }

    pub fn counting(&self, done: Vec<String>, passes: u32, wanted: u32) {
        let setback = self.state.take().setback;
        let before = setback.as_ref().map(|why| format!(". Before that: {why}")).unwrap_or_default();
        let missing =
            Missing { step: format!("all passes {wanted} times running"), why: format!("{passes} so far{before}") };
        self.state.replace(State { done, missing: Some(missing), setback, has_ended_a_round: true });
    }

    pub async fn show(&self) -> Infallible {
        loop {
            if let Some(Missing { step, why }) = self.state.borrow().missing.as_ref().filter(|_| self.on_terminal) {
                let (seconds, [off, on]) = (self.started.elapsed().as_secs(), NO_WRAP);
                let line = format!(
                    "{CLEAR_LINE}{off}{seconds}s  waiting until {step}: {}{on}",
                    crate::http::dial::excerpt(why)
                );
                let _ = io::stderr().write_all(line.as_bytes());
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    pub fn clear(&self) {
        if self.on_terminal {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }

    pub fn account(&self) -> String {
        let state = self.state.borrow();
        let done = state.done.iter().map(|step| format!("  done     {step}"));
        let missing = state.missing.iter().map(|Missing { step, why }| format!("  missing  {step}\n           {why}"));
        done.chain(missing).collect::<Vec<_>>().join("\n")
    }
}
