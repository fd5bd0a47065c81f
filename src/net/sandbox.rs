//! A network of its own for a unit test that needs the kernel. Such tests go in a module named `in_a_namespace`,
//! and are marked `#[ignore]`, as plain `cargo test` must need no privilege. `tests/run` runs them.
//!
//! A socket that a test drops may close a moment later, as a program that another test is starting has a copy until
//! its `exec`. So wait for what follows from a close.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};

/// How long a wait lasts before the test fails.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Moves the calling thread into a new network namespace, which has only a loopback link.
pub fn enter() {
    unshare(CloneFlags::CLONE_NEWNET).expect("this test needs a user namespace or root: use tests/run");
    ip("link set dev lo up");
}

/// Runs `ip` in the calling thread's namespace, and returns what it printed.
pub fn ip(arguments: &str) -> String {
    run("ip", arguments)
}

/// The same for `nft`.
pub fn nft(arguments: &str) -> String {
    run("nft", arguments)
}

/// What an administrator keeps in `/etc/nftables.conf`.
pub struct SavedRuleset(tempfile::NamedTempFile);

impl SavedRuleset {
    /// Saves the first output of `nft list ruleset` that `is_complete`.
    pub fn when(mut is_complete: impl FnMut(&str) -> bool) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        wait_until("the ruleset is complete", || {
            let ruleset = nft("list ruleset");
            std::fs::write(&file, &ruleset).unwrap();
            is_complete(&ruleset)
        });
        Self(file)
    }

    pub fn load(&self) {
        nft(&format!("--file {}", self.0.path().display()));
    }

    /// Flushes and loads in one transaction, as a firewall's reload does.
    pub fn load_after_flush(&self) {
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, format!("flush ruleset\ninclude {:?}\n", self.0.path())).unwrap();
        Self(script).load();
    }
}

fn run(program: &str, arguments: &str) -> String {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let output = Command::new(program).env("PATH", path).args(arguments.split(' ')).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {program}, which tests/run installs: {error}"));
    assert!(output.status.success(), "{program} {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
