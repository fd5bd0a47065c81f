//! What the labs measured, as Markdown tables.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::fault::Fault;

/// The most that a daemon's anonymous memory may grow.
const GROWTH_KIB: u64 = 256;

pub struct Report {
    pub seed: u64,
    pub labs: Vec<LabReport>,
    pub took: Duration,
}

pub struct LabReport {
    setup: &'static str,
    pub outcomes: Vec<Outcome>,
    /// What the daemon that is never restarted used, before each fault and after the last.
    pub usage: Vec<Usage>,
    pub failures: Vec<String>,
}

pub struct Outcome {
    pub fault: Fault,
    /// The victim was serving the client.
    pub hit_a_flow: bool,
    pub moved: bool,
    /// The longest of any flow, from the fault's beginning until the lab had recovered.
    pub outage: Duration,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub kib: u64,
    pub descriptors: usize,
}

/// The columns of the table of outages.
const CLASSES: [(&str, &[Fault]); 5] = [
    ("Planned", &[Fault::Restart, Fault::Move, Fault::Drain, Fault::FailedCheck]),
    ("Power or carrier", &[Fault::PowerLoss, Fault::CarrierLoss]),
    ("Kill or freeze", &[Fault::Kill, Fault::Freeze]),
    ("Deaf or mute", &[Fault::Deaf, Fault::Mute]),
    ("Partition", &[Fault::Partition, Fault::PartitionInwards, Fault::PartitionOutwards]),
];

impl LabReport {
    pub fn new(setup: &'static str) -> Self {
        Self { setup, outcomes: Vec::new(), usage: Vec::new(), failures: Vec::new() }
    }

    /// How far the least use in the last quarter exceeds the most in the first half. Use goes up and down with the
    /// node's role, and only a leak keeps it up.
    fn growth(&self) -> Usage {
        let (early, late) = (&self.usage[..self.usage.len().div_ceil(2)], &self.usage[self.usage.len() * 3 / 4..]);
        let of = |measure: fn(&Usage) -> u64| {
            late.iter().map(measure).min().unwrap_or(0).saturating_sub(early.iter().map(measure).max().unwrap_or(0))
        };
        Usage { kib: of(|usage| usage.kib), descriptors: of(|usage| usage.descriptors as u64) as usize }
    }

    pub fn assert_no_leak(&self) {
        let Usage { kib, descriptors } = self.growth();
        assert!(kib <= GROWTH_KIB && descriptors == 0, "a daemon gained {kib} KiB and {descriptors} descriptors");
    }
}

impl Report {
    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.labs.iter().flat_map(|lab| &lab.failures)
    }

    fn write_faults(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for outcome in self.labs.iter().flat_map(|lab| &lab.outcomes) {
            kinds.entry(outcome.fault).or_default().push(outcome);
        }
        writeln!(out, "| Fault | Count | Moves | Outage |\n|---|--:|--:|--:|")?;
        for (fault, outcomes) in kinds {
            writeln!(
                out,
                "| {fault:?} | {} | {} | {} |",
                outcomes.len(),
                moves(&outcomes),
                outages(&outcomes, &[fault])
            )?;
        }
        Ok(())
    }

    fn write_setups(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let classes = CLASSES.map(|(name, _)| name).join(" | ");
        writeln!(out, "| Set-up | Faults | Moves | {classes} | Growth |\n|---|{}", "--:|".repeat(CLASSES.len() + 3))?;
        for labs in self.labs.chunk_by(|one, other| one.setup == other.setup) {
            let outcomes = Vec::from_iter(labs.iter().flat_map(|lab| &lab.outcomes));
            let by_class = CLASSES.map(|(_, faults)| outages(&outcomes, faults)).join(" | ");
            let growth = labs.iter().map(|lab| lab.growth().kib).max().unwrap_or(0);
            let (setup, faults, moves) = (labs[0].setup, outcomes.len(), moves(&outcomes));
            writeln!(out, "| {setup} | {faults} | {moves} | {by_class} | {growth} KiB |")?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = Vec::from_iter(self.labs.iter().flat_map(|lab| &lab.outcomes));
        let one_way = all.iter().filter(|outcome| outcome.fault.is_one_way()).count();
        let (seed, labs, seconds) = (self.seed, self.labs.len(), self.took.as_secs());
        let (faults, moves, failures) = (all.len(), moves(&all), self.failures().count());
        writeln!(out, "\nSeed {seed}, {labs} labs, {seconds} s: {faults} faults, of which {one_way} passed one way.")?;
        writeln!(out, "{moves} moved the client to another node. There were {failures} failures.\n")?;
        writeln!(out, "Outages are in ms, as median (worst), for the faults of a node that was serving the client.")?;
        let of_others = all.iter().filter(|outcome| !outcome.hit_a_flow).map(|outcome| outcome.outage.as_millis());
        let worst = of_others.max().unwrap_or(0);
        writeln!(out, "The client asks every 10 ms. Its worst outage for a fault of another node was {worst} ms.\n")?;
        self.write_faults(out)?;
        writeln!(out)?;
        self.write_setups(out)?;
        self.failures().try_for_each(|failure| write!(out, "\nFAILED: {failure}"))
    }
}

fn moves(outcomes: &[&Outcome]) -> usize {
    outcomes.iter().filter(|outcome| outcome.moved).count()
}

fn outages(outcomes: &[&Outcome], faults: &[Fault]) -> String {
    let counts = |outcome: &&&Outcome| outcome.hit_a_flow && faults.contains(&outcome.fault);
    let mut lengths = Vec::from_iter(outcomes.iter().filter(counts).map(|outcome| outcome.outage.as_millis()));
    lengths.sort();
    lengths.last().map_or("-".into(), |worst| format!("{} ({worst})", lengths[lengths.len() / 2]))
}
