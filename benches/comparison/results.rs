//! What was measured.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::setup::Setup;
use crate::trial::Fault;

/// How long something lasted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Span {
    Ended(Duration),
    Endless,
}

impl Span {
    pub fn new(length: Duration, endless: bool) -> Self {
        if endless { Self::Endless } else { Self::Ended(length) }
    }

    pub fn millis(self) -> f64 {
        match self {
            Self::Ended(length) => length.as_secs_f64() * 1000.0,
            Self::Endless => f64::INFINITY,
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.millis() {
            0.0 => write!(out, "0"),
            f64::INFINITY => write!(out, "never ends"),
            millis if millis < 20.0 => write!(out, "{millis:.1} ms"),
            millis if millis < 999.5 => write!(out, "{millis:.0} ms"),
            millis => write!(out, "{:.1} s", millis / 1000.0),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub start_to_vip: Duration,
    pub outage: Span,
    pub two_answerers: Span,
}

/// The costliest of the three nodes, except that the requests are those of all three.
#[derive(Clone, Copy)]
pub struct Idle {
    pub pss_mib: f64,
    pub cpu_percent: f64,
    pub requests_a_minute: f64,
}

#[derive(Clone, Copy)]
pub struct Summary {
    /// The higher of the middle two, when the count is even.
    pub median: Span,
    pub worst: Span,
    pub trials: usize,
}

impl Summary {
    fn of(spans: impl IntoIterator<Item = Span>) -> Option<Self> {
        let mut spans = Vec::from_iter(spans);
        spans.sort();
        Some(Self { worst: *spans.last()?, median: spans[spans.len() / 2], trials: spans.len() })
    }
}

#[derive(Default)]
pub struct Results {
    trials: BTreeMap<(Setup, Fault), Vec<Trial>>,
    /// Trials in which the daemons did not settle before the fault.
    pub unsettled: Vec<(Setup, Fault)>,
    pub idle: BTreeMap<Setup, Idle>,
    pub clients: ClientResults,
}

impl Results {
    pub fn record(&mut self, setup: Setup, fault: Fault, trial: Option<Trial>) {
        match trial {
            Some(trial) => self.trials.entry((setup, fault)).or_default().push(trial),
            None => self.unsettled.push((setup, fault)),
        }
    }

    pub fn outage(&self, setup: Setup, fault: Fault) -> Option<Summary> {
        self.summarise(setup, fault, |trial| trial.outage)
    }

    pub fn two_answerers(&self, setup: Setup, fault: Fault) -> Option<Summary> {
        self.summarise(setup, fault, |trial| trial.two_answerers)
    }

    /// From the trials of a planned stop, which are quiet for every setup.
    pub fn start_to_vip(&self, setup: Setup) -> Option<Summary> {
        self.summarise(setup, Fault::PlannedStop, |trial| Span::Ended(trial.start_to_vip))
    }

    fn summarise(&self, setup: Setup, fault: Fault, span: fn(&Trial) -> Span) -> Option<Summary> {
        Summary::of(self.trials.get(&(setup, fault))?.iter().map(span))
    }
}

/// How long two clients that send nothing waited, from the fault on.
#[derive(Clone, Copy)]
pub struct Waits {
    /// Until the new holder had answered a bare TCP client.
    pub idle: Span,
    /// Until a client-go informer had a Pod that was written after the failover.
    pub watch: Span,
}

#[derive(Default)]
pub struct ClientResults {
    waits: BTreeMap<(Setup, Fault), Vec<Waits>>,
    crowds: BTreeMap<Fault, Vec<Span>>,
    /// Trials in which the daemons or the clients did not settle before the fault.
    pub unsettled: Vec<(Setup, Fault)>,
}

impl ClientResults {
    pub fn record(&mut self, setup: Setup, fault: Fault, waits: Option<Waits>) {
        match waits {
            Some(waits) => self.waits.entry((setup, fault)).or_default().push(waits),
            None => self.unsettled.push((setup, fault)),
        }
    }

    pub fn record_crowd(&mut self, fault: Fault, span: Option<Span>) {
        match span {
            Some(span) => self.crowds.entry(fault).or_default().push(span),
            None => self.unsettled.push((Setup::Vipd, fault)),
        }
    }

    pub fn idle(&self, setup: Setup, fault: Fault) -> Option<Summary> {
        Summary::of(self.waits.get(&(setup, fault))?.iter().map(|waits| waits.idle))
    }

    pub fn watch(&self, setup: Setup, fault: Fault) -> Option<Summary> {
        Summary::of(self.waits.get(&(setup, fault))?.iter().map(|waits| waits.watch))
    }

    /// Until vipd had reset the last of 10,000 connections.
    pub fn crowd(&self, fault: Fault) -> Option<Summary> {
        Summary::of(self.crowds.get(&fault)?.iter().copied())
    }
}
