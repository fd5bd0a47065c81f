//! Running vipd on a node, and the faults of its process.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use serde_json::Value;

use super::{Finished, Host, Lab, Process, wait_for};

/// The binary under test: the one that Cargo built, unless `LAB_VIPD` names another.
pub fn vipd_path() -> PathBuf {
    // Programs start in the lab's directory, where a relative path would mean another file.
    let absolute = |path| std::path::absolute(path).expect("LAB_VIPD must be a path");
    env::var_os("LAB_VIPD").map_or(env!("CARGO_BIN_EXE_vipd").into(), absolute)
}

impl Lab {
    /// Starts vipd on every node.
    pub fn start_all(&self) {
        for node in self.nodes() {
            node.start();
        }
    }
}

impl Host {
    /// Starts `vipd run` with the lab's VIPs and flags.
    pub fn start(&self) -> Process {
        self.start_with([""; 0])
    }

    /// Starts `vipd run` with the lab's VIPs and flags, and these.
    pub fn start_with(&self, flags: impl IntoIterator<Item = impl Into<String>>) -> Process {
        self.start_daemon(self.run_command().args(flags.into_iter().map(Into::into)))
    }

    /// `vipd run` with the lab's VIPs and flags, not yet started.
    pub fn run_command(&self) -> Command {
        let world = self.world();
        let mut command = self.command(vipd_path());
        command.arg("run");
        for vip in &world.vips {
            command.args(["--vip", &vip.to_string()]);
        }
        command.args(&world.flags);
        command
    }

    /// Starts any program as the one that [`Host::daemon`] and the faults below mean.
    pub fn start_daemon(&self, command: &mut Command) -> Process {
        let daemon = self.spawn(command);
        // A real node does not share its cores with ten labs. Benchmarks compare programs as they come.
        if env!("CARGO_CRATE_NAME") == "scenarios" {
            daemon.raise_priority();
        }
        *self.daemon_slot().lock().unwrap() = Some(daemon.clone());
        daemon
    }

    /// The daemon that was started last.
    pub fn daemon(&self) -> Process {
        let daemon = self.daemon_slot().lock().unwrap().clone();
        daemon.unwrap_or_else(|| panic!("no daemon was started on {self}"))
    }

    pub fn has_daemon(&self) -> bool {
        self.daemon_slot().lock().unwrap().as_ref().is_some_and(Process::is_running)
    }

    /// Runs a `vipd` command such as `["move", "b"]` on this node, to its end.
    pub fn vipd(&self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Finished {
        self.run(self.command(vipd_path()).args(arguments.into_iter().map(Into::into)))
    }

    /// `vipd status --json`, once the daemon answers.
    #[track_caller]
    pub fn status(&self) -> Value {
        wait_for(&format!("{self} reports its status"), || {
            serde_json::from_str(&self.vipd(["status", "--json"]).stdout).ok()
        })
    }

    /// Whether this node's daemon hears the other's, in this role.
    pub fn hears(&self, other: &Host, role: &str) -> bool {
        let status = self.status();
        let mut nodes = status["groups"][0]["nodes"].as_array().into_iter().flatten();
        nodes.any(|node| node["mac"] == other.mac().to_string() && node["role"] == role)
    }

    /// Waits until `vipd status` says `text`, and returns all that it says.
    #[track_caller]
    pub fn wait_for_status(&self, text: &str) -> String {
        let mut last = String::new();
        wait_for(&format!("the status of {self} says {text:?}"), || {
            let status = self.vipd(["status"]).stdout;
            if status.lines().next() != last.lines().next() {
                self.note(format!("status: {status}"));
            }
            last = status;
            last.contains(text).then(|| last.clone())
        })
    }

    /// Sends the daemon SIGTERM and waits for its exit.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.daemon().terminate()
    }

    /// `kill -9` for the daemon. The node and its kernel live on.
    pub fn kill(&self) {
        self.daemon().kill();
    }

    pub fn freeze(&self) {
        self.daemon().freeze();
    }

    pub fn thaw(&self) {
        self.daemon().thaw();
    }
}
