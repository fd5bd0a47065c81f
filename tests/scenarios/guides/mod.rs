//! The guides' files and commands, run as they are printed.

mod keepalived;
mod machine;
mod metallb_on_kubernetes;
mod standalone;

use std::env;

use crate::lab::*;

/// Runs shell commands on a host, with `vipd` and `kubectl` on the path, and returns their output. They must succeed.
#[track_caller]
fn sh(host: &Host, script: &str) -> String {
    host.note(format!("$ {}", script.trim_end()));
    let directories = [vipd_path().parent().unwrap().to_owned(), "bin".into()];
    let usual = env::var_os("PATH").unwrap_or_default();
    let path = directories.into_iter().chain(env::split_paths(&usual)).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut command = host.command("timeout");
    command.args([&TIMEOUT.as_secs().to_string(), "bash", "-eo", "pipefail", "-c", script]);
    command.env("PATH", env::join_paths(path).unwrap()).env("KUBECONFIG", "admin.conf").env("HOME", ".");
    host.run(&mut command).expect_success()
}

/// A file as a guide prints it, without the comment that names it.
fn without_title(file: &str) -> &str {
    file.split_once('\n').unwrap().1
}
