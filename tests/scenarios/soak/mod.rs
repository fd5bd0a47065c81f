//! Random faults, one after another, in many labs at once. A client of each lab judges every fault.
//!
//! `setup` lists the kinds of lab, `testbed` builds one, `fault` has the faults and what each may cost a client, `run`
//! inflicts and judges them, and `report` prints the figures.

mod fault;
mod flood;
mod report;
mod run;
mod settle;
mod setup;
mod testbed;

use std::str::FromStr;
use std::sync::atomic::AtomicU32;
use std::time::Instant;
use std::{env, thread};

use self::report::Report;
use self::run::Run;
use self::setup::{SETUPS, Setup};
use crate::lab::*;

#[test]
fn a_few_random_faults_break_no_promise() {
    soak(&Setup::named("ipv4,ipv6,dual-stack,quorum"), 24, 1);
}

#[test]
#[ignore = "takes two cores for about 10 minutes"]
fn two_thousand_random_faults_break_no_promise() {
    let all = || SETUPS.iter().flat_map(|setup| vec![setup; setup.labs]).collect();
    let labs = env::var("LAB_SETUPS").map_or_else(|_| all(), |names| Setup::named(&names));
    allow_labs(labs.len().max(16));
    allow_clusters(labs.len().max(4));
    soak(&labs, number("LAB_FAULTS", 2000), number("LAB_SEED", 1));
}

fn number<T: FromStr>(variable: &str, default: T) -> T {
    env::var(variable).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

/// Each lab takes the next of the faults as soon as it has recovered from its last.
fn soak(labs: &[&'static Setup], faults: u32, seed: u64) {
    let (start, remaining) = (Instant::now(), AtomicU32::new(faults));
    // An API server that starts takes a core, so the faults wait for every lab.
    let runs = in_parallel(labs.iter().zip(0..), |(setup, number)| Run::start(setup, seed << 8 | number));
    let report = Report { seed, labs: in_parallel(runs, |run| run.endure(&remaining)), took: start.elapsed() };
    println!("{report}");
    assert_eq!(report.failures().count(), 0, "the soak failed with LAB_SEED={seed}");
}

fn in_parallel<I: Send, O: Send>(inputs: impl IntoIterator<Item = I>, work: impl Fn(I) -> O + Sync) -> Vec<O> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(inputs.into_iter().map(|input| scope.spawn(|| work(input))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
