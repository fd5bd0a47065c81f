//! What the checks found, and what they could not look at. It is also the JSON, whose fields are only ever added.

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub checked: Vec<&'static str>,
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Finding {
    /// A stable name in snake case, which `docs/reference/troubleshooting.md` lists.
    pub kind: String,
    /// What is wrong, as a clause with no full stop.
    pub summary: String,
    /// What was seen, one fact each.
    pub evidence: Vec<String>,
    /// What to do, in sentences.
    pub fix: String,
}

impl Finding {
    pub fn new(kind: &str, summary: impl Into<String>) -> Self {
        Self { kind: kind.into(), summary: summary.into(), evidence: Vec::new(), fix: String::new() }
    }

    pub fn seen(mut self, fact: impl Into<String>) -> Self {
        self.evidence.push(fact.into());
        self
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Skipped {
    pub check: &'static str,
    pub why: String,
}

/// Groups share a node and a cluster, so each method ignores what it has been told before.
impl Report {
    pub fn found(&mut self, finding: Finding) {
        add(&mut self.findings, finding);
    }

    /// A daemon that has just started, or a move, shows problems for a moment. This keeps those that have lasted.
    pub fn found_twice(&mut self, before: &[Finding], now: Vec<Finding>) {
        let lasting = now.into_iter().filter(|now| before.iter().any(|before| before.summary == now.summary));
        lasting.for_each(|finding| self.found(finding));
    }

    /// The check ran, whatever it found.
    pub fn checked(&mut self, check: &'static str) {
        add(&mut self.checked, check);
    }

    /// The check applies to these settings, but could not run. That is no finding.
    pub fn skipped(&mut self, check: &'static str, why: impl Into<String>) {
        add(&mut self.skipped, Skipped { check, why: why.into() });
    }
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
