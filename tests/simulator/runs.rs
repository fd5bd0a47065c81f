//! What both simulators do with seeds: run many at once, and run them on an election that was broken on purpose.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, fs, thread};

const FAILURES_SHOWN: usize = 20;
/// The seeds that have to find a breakage.
const SEEDS: &str = "0..20000";

/// The first tenth of the usual seeds, unless `SIM_SEEDS` is `all` for all of them, one seed, or `FIRST..END`.
fn chosen_seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = env::var("SIM_SEEDS") else { return usual.start..usual.end / 10 };
    if text == "all" {
        return usual;
    }
    let number = |text: &str| text.trim().parse::<u64>().expect("SIM_SEEDS is all, a number, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

/// `play` gives the promise that a seed breaks, and `explain` its timeline.
pub fn assert_no_seed_fails(
    usual: Range<u64>,
    play: impl Fn(u64) -> Option<String> + Sync,
    explain: impl Fn(u64) -> Vec<String>,
) {
    let seeds = chosen_seeds(usual);
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end || failures.lock().unwrap().len() >= FAILURES_SHOWN {
                return;
            }
            if let Some(why) = play(seed) {
                failures.lock().unwrap().push((seed, why));
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    if let Some(&(first, _)) = failures.first() {
        println!("{}\n", explain(first).join("\n"));
        failures.iter().for_each(|(seed, why)| println!("seed {seed}: {why}"));
        panic!("repeat the first with SIM_SEEDS={first}, and add SIM_PACKETS=1 to see every packet");
    }
    println!("seeds {seeds:?} kept every promise");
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

/// Replaces `right` by `wrong` in a copy of the election's `file`, builds the simulator around the copy, and expects a
/// seed to fail with `failure`.
pub fn assert_caught(file: &str, right: &str, wrong: &str, failure: &str) {
    let simulator = build_with_replacement(file, right, wrong);
    let run = Command::new(&simulator).arg("no_seed_breaks_a_promise").env("SIM_SEEDS", SEEDS).output().unwrap();
    let report = String::from_utf8_lossy(&run.stdout);
    let caught = report.lines().find(|line| line.starts_with("seed ") && line.contains(failure));
    println!("{}", caught.unwrap_or_else(|| panic!("no seed of {SEEDS} failed with `{failure}`:\n{report}")));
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
