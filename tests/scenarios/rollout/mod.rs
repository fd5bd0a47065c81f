//! Rollouts. The scenarios play the DaemonSet controller: they start a new daemon beside the old one, and stop the old one
//! only once `vipd ready` passes.

mod bgp;
mod keys;
mod links;
mod on_kubernetes;

use std::fs;

use crate::lab::*;

/// Runs `vipd ready` for one of the node's daemons.
pub fn probe(node: &Host, daemon: &Process) -> Finished {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let ids = status.lines().find(|line| line.starts_with("NSpid:")).unwrap();
    node.vipd(["ready", "--pid", ids.split_whitespace().last().unwrap()])
}

#[track_caller]
pub fn wait_until_ready(node: &Host, daemon: &Process) {
    wait_until(&format!("the daemon on {node} is ready"), || probe(node, daemon).succeeded());
}

/// Waits until the daemon gives this reason. It must not be ready before.
#[track_caller]
pub fn wait_until_unready(node: &Host, daemon: &Process, reason: &str) {
    wait_until(&format!("the daemon on {node} says {reason:?}"), || {
        let finished = probe(node, daemon);
        assert_eq!(finished.code, Some(1), "{finished:?}");
        finished.stderr.contains(reason)
    });
}

/// The new daemon says why it cannot serve, and is then removed as by a rollback.
#[track_caller]
pub fn assert_halts(node: &Host, new: Process, reason: &str) {
    wait_until_unready(node, &new, reason);
    new.wait_for_log(reason);
    node.wait_for_status(reason);
    assert!(new.terminate().success());
}

/// Returns the new daemon, once it has replaced the old one.
#[track_caller]
pub fn replace(node: &Host, old: &Process, new: Process) -> Process {
    wait_until_ready(node, &new);
    assert!(old.terminate().success());
    new
}

/// Starts `vipd run` with only these flags.
fn run(node: &Host, flags: &str) -> Process {
    node.start_daemon(node.command(vipd_path()).arg("run").args(flags.split_whitespace()))
}
