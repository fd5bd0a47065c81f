//! Measures vipd and keepalived with many groups, and on nodes with many routes, links or addresses.
//! `docs/internals/benchmarks.md` describes the method and has the results.

#[path = "../../tests/scenarios/lab/mod.rs"]
pub mod lab;

mod case;
mod program;
mod releases;
mod report;
mod trial;

use std::env;

use clap::Parser;

use case::Case;
use lab::secs;
use program::Program;
use trial::Trial;

/// Measures many groups, and nodes with many routes, links or addresses. LAB_VIPD names the daemon.
#[derive(Parser)]
struct Options {
    /// GROUPSxVIPS, or 16 groups of one VIP beside routes=N, links=N or addresses=N
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "8x1,256x1,6x32,1x100,1x1000,routes=500000,links=250,addresses=6000"
    )]
    cases: Vec<Case>,
    /// The programs
    #[arg(long, value_delimiter = ',', default_value = "vipd,keepalived")]
    only: Vec<Program>,
    /// Seconds for which each cost at rest is measured
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..))]
    rest: u64,
    /// Seconds that a program has for each step
    #[arg(long, default_value_t = 30)]
    timeout: u64,
    /// Cargo passes this to benchmarks, and leaves it out when it only tests them.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    let Options { cases, only: mut programs, rest, timeout, .. } = Options::parse();
    if programs.contains(&Program::Keepalived) && lab::find_program("keepalived").is_none() {
        eprintln!("keepalived is not installed, so it is not measured");
        programs.retain(|program| *program != Program::Keepalived);
    }
    report::print_header();
    for case in cases {
        for &program in &programs {
            report::print_row(case, program, &Trial::run(case, program, secs(rest), secs(timeout)));
        }
    }
}
