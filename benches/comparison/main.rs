//! Measures vipd, keepalived and kube-vip in the same labs, and rewrites the results in `docs/internals/benchmarks.md`,
//! which also describes the method.

#[path = "../../tests/scenarios/lab/mod.rs"]
pub mod lab;

mod clients;
mod idle;
mod plot;
mod relay;
mod report;
mod results;
mod setup;
mod targets;
mod testbed;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use clap::{Parser, ValueEnum};

use results::Results;
use setup::Setup;
use testbed::{Api, Testbed};
use trial::Fault;

const FULL_TRIALS: usize = 20;
/// Labs at a time while outages of a millisecond are measured, and while the trials mostly wait.
const QUIET_LABS: usize = 10;
const BUSY_LABS: usize = 30;

/// Compares vipd with keepalived, and with the kube-vip that KUBE_VIP_BIN names.
#[derive(Parser)]
struct Options {
    /// Trials in each cell
    #[arg(long, default_value_t = FULL_TRIALS)]
    trials: usize,
    /// Only these programs
    #[arg(long, value_delimiter = ',')]
    only: Vec<Setup>,
    /// Only these faults
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Leave out memory, idle CPU and API requests
    #[arg(long)]
    no_idle: bool,
    /// Leave out the waits of idle TCP clients and watches
    #[arg(long)]
    no_clients: bool,
    /// Leave out the outage of datagrams, the time with two answerers, and the start
    #[arg(long)]
    no_outage: bool,
    /// Rewrite docs/internals/benchmarks.md even after a partial run
    #[arg(long)]
    write: bool,
    /// Cargo passes this to benchmarks, and leaves it out when it only tests them.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    let options = Options::parse();
    let mut setups = chosen(&options.only);
    setups.retain(|setup| setup.binary().is_some());
    assert!(!setups.is_empty(), "none of those programs is installed");

    let start = Instant::now();
    lab::allow_labs(BUSY_LABS + 1);
    let api = setups.iter().any(|setup| setup.uses_api()).then(Api::start);
    let results = Mutex::new(Results::default());
    if !options.no_idle {
        eprintln!("Watching idle daemons for a minute");
        results.lock().unwrap().idle = idle::measure(&setups, api.as_ref());
    }

    let faults = chosen(&options.faults);
    let cells = setups.iter().flat_map(|&setup| faults.iter().map(move |&fault| (setup, fault)));
    let cells = cells.filter(|&(setup, fault)| fault.concerns(setup) && !options.no_outage);
    let (quick, slow): (Vec<_>, Vec<_>) = cells.partition(|&(setup, fault)| fault.needs_quiet(setup));
    for (cells, labs) in [(quick, QUIET_LABS), (slow, BUSY_LABS)] {
        // Round by round, so that whatever else the machine does falls on all the programs alike.
        let trials = cells.repeat(options.trials);
        eprintln!("{:4.0} s: {} trials, {labs} at a time", start.elapsed().as_secs_f32(), trials.len());
        run_side_by_side(&trials, labs, api.as_ref(), |testbed, setup, fault| {
            let trial = trial::run(testbed, setup, fault);
            results.lock().unwrap().record(setup, fault, trial);
        });
    }
    if !options.no_clients {
        eprintln!("{:4.0} s: idle clients and watches", start.elapsed().as_secs_f32());
        let api = api.unwrap_or_else(Api::start);
        results.lock().unwrap().clients = clients::measure(&setups, &faults, options.trials, &api);
    }

    let is_full = options.trials >= FULL_TRIALS && options.only.is_empty() && options.faults.is_empty();
    let has_every_part = !(options.no_idle || options.no_clients || options.no_outage);
    // The daemon that Cargo builds for a benchmark is not the one that is shipped.
    let is_chosen_build = env::var_os("LAB_VIPD").is_some();
    let directory = if options.write || (is_full && has_every_part && is_chosen_build) {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/internals")
    } else {
        PathBuf::from(env!("CARGO_TARGET_TMPDIR"))
    };
    report::publish(&results.into_inner().unwrap(), options.trials, &directory);
    eprintln!("{:4.0} s: wrote benchmarks.md and its plot in {}", start.elapsed().as_secs_f32(), directory.display());
}

/// No choice means all.
fn chosen<T: ValueEnum>(choice: &[T]) -> Vec<T> {
    if choice.is_empty() { T::value_variants() } else { choice }.to_vec()
}

fn run_side_by_side(
    trials: &[(Setup, Fault)],
    labs: usize,
    api: Option<&Api>,
    run: impl Fn(&Testbed, Setup, Fault) + Sync,
) {
    let queue = Mutex::new(trials.iter());
    let run = &run;
    let next = || queue.lock().unwrap().next().copied();
    thread::scope(|scope| {
        // Building a lab takes CPU, so all are built before the first trial.
        let testbeds: Vec<_> = (0..labs.min(trials.len())).map(|_| Testbed::build(api)).collect();
        for testbed in testbeds {
            scope.spawn(move || {
                while let Some((setup, fault)) = next() {
                    run(&testbed, setup, fault);
                }
            });
        }
    });
}
