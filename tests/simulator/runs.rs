//! What both simulators do with seeds: run many at once, and run them on an election that was broken on purpose.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, fmt, fs, thread};

/// The seeds that have to find a breakage.
const SEEDS: &str = "0..200000";

/// The first tenth of the usual seeds, unless `SIM_SEEDS` is `all` for all of them, one seed, or `FIRST..END`.
fn chosen_seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = env::var("SIM_SEEDS") else { return usual.start..usual.end / 10 };
    if text == "all" {
        return usual;
    }
    let number = |text: &str| text.trim().parse::<u64>().expect("SIM_SEEDS is all, a number, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

/// What the seeds that have ended so far have shown.
#[derive(Default)]
struct Results {
    seeds: u64,
    /// The seeds that failed, by the kind of failure.
    failures: BTreeMap<String, Vec<u64>>,
}

impl Results {
    fn record(&mut self, seed: u64, failure: Option<&str>) {
        self.seeds += 1;
        if let Some(why) = failure {
            println!("seed {seed}: {why}");
            self.failures.entry(kind_of(why)).or_default().push(seed);
        }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} run, {} failed", self.seeds, self.failures.values().flatten().count())?;
        self.failures.iter().try_for_each(|(kind, seeds)| write!(out, "; {} of `{kind}`", seeds.len()))
    }
}

/// The first clause of a failure, without its nodes, addresses and counts.
fn kind_of(why: &str) -> String {
    let words = why.split([',', '[']).next().unwrap_or(why).split_whitespace();
    let is_particular = |word: &str| word.contains(|it: char| it.is_ascii_digit()) && !word.starts_with('P');
    words.map(|word| if is_particular(word) { "_" } else { word }).collect::<Vec<_>>().join(" ")
}

/// `play` gives the promise that a seed breaks, and `explain` its timeline. The run goes on past failures, unless one
/// contains the text in `SIM_UNTIL`. It prints its totals now and then, so they are known even if it is cut off.
pub fn assert_no_seed_fails(
    usual: Range<u64>,
    play: impl Fn(u64) -> Option<String> + Sync + RefUnwindSafe,
    explain: impl Fn(u64) -> Vec<String>,
) {
    let (seeds, until) = (chosen_seeds(usual), env::var("SIM_UNTIL").ok());
    let (next, results) = (AtomicU64::new(seeds.start), Mutex::new(Results::default()));
    let report_every = ((seeds.end - seeds.start) / 100).max(1000);
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < seeds.end) {
            let failure = catch_unwind(|| play(seed)).unwrap_or_else(|_| Some("a panic".to_owned()));
            let mut results = results.lock().unwrap();
            results.record(seed, failure.as_deref());
            if results.seeds.is_multiple_of(report_every) {
                println!("so far: {results}");
            }
            if failure.zip(until.as_ref()).is_some_and(|(why, until)| why.contains(until)) {
                next.store(seeds.end, Ordering::Relaxed);
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = env::var("SIM_THREADS").map_or(cores, |text| text.parse().expect("SIM_THREADS is a number"));
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let results = results.into_inner().unwrap();
    println!("total of {seeds:?}: {results}");
    if let Some(&first) = results.failures.values().flatten().min() {
        println!("\n{}", explain(first).join("\n"));
        panic!("{results}. Repeat the first with SIM_SEEDS={first}, and add SIM_PACKETS=1 to see every packet");
    }
}

fn copy_sources(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_sources(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

/// Replaces `right` by `wrong` in a copy of the election's `file`, builds the simulator around the copy, and expects
/// each of `tests` to find a seed that fails with `failure`.
pub fn assert_caught_by(tests: &[&str], file: &str, right: &str, wrong: &str, failure: &str) {
    let simulator = build_with_replacement(file, right, wrong);
    for test in tests {
        let run = Command::new(&simulator).arg(test).env("SIM_SEEDS", SEEDS).env("SIM_UNTIL", failure).output();
        let report = String::from_utf8(run.unwrap().stdout).unwrap();
        let caught = report.lines().find(|line| line.starts_with("seed ") && line.contains(failure));
        let caught = caught.unwrap_or_else(|| panic!("{test}: no seed of {SEEDS} failed with `{failure}`:\n{report}"));
        println!("{test}: {caught}");
    }
    fs::remove_file(&simulator).unwrap();
}

/// The builds take turns in one directory, so that the compiler reuses all but the changed code.
fn build_with_replacement(file: &str, right: &str, wrong: &str) -> PathBuf {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let crate_name = env!("CARGO_CRATE_NAME");
    let workspace =
        Path::new(option_env!("CARGO_TARGET_TMPDIR").unwrap_or("/tmp")).join(format!("{crate_name}-broken"));
    for directory in ["src/base", "src/election", "tests/simulator", "tests/assign"] {
        copy_sources(Path::new(directory), &workspace.join(directory));
    }
    let file = workspace.join("src/election").join(file);
    let source = fs::read_to_string(&file).unwrap();
    assert_eq!(source.matches(right).count(), 1, "{} no longer has exactly one `{right}`", file.display());
    fs::write(&file, source.replace(right, wrong)).unwrap();

    let build = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--test", "-Copt-level=1", "-Cincremental=cache", "--cap-lints=allow", "-osimulator"])
        .arg(format!("tests/{crate_name}/main.rs"))
        .current_dir(&workspace)
        .env("CARGO_CRATE_NAME", crate_name)
        .output()
        .unwrap();
    assert!(build.status.success(), "{}", String::from_utf8_lossy(&build.stderr));
    let simulator = workspace.join(thread::current().name().unwrap_or("breakage").replace(':', "-"));
    fs::rename(workspace.join("simulator"), &simulator).unwrap();
    simulator
}
