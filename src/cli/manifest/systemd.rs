//! The units that the package installs, with another command line.

use std::path::{Path, PathBuf};

use super::quote;
use crate::config::Launch;

const UNIT: &str = include_str!("../../../deploy/systemd/vipd.service");
const SCRIPTS_SERVICE: &str = include_str!("../../../deploy/systemd/vipd-scripts.service");
const SCRIPTS_SOCKET: &str = include_str!("../../../deploy/systemd/vipd-scripts.socket");
/// What `ProtectHome=yes` hides.
const HOMES: [&str; 3] = ["/root", "/home", "/run/user"];
const OWN_USER: &str = "\
# If a user named vipd exists it is used, and can be given the key file.
User=vipd
DynamicUser=yes
";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Unit {
    #[value(name = "vipd.service")]
    Daemon,
    #[value(name = "vipd-scripts.service")]
    ScriptsService,
    #[value(name = "vipd-scripts.socket")]
    ScriptsSocket,
}

pub fn unit(unit: Unit, binary: &str, launch: &Launch) -> String {
    let flags: String = launch.flags.iter().map(|flag| format!(" {}", quote::for_systemd(flag))).collect();
    match unit {
        Unit::Daemon => daemon(binary, &flags, launch),
        Unit::ScriptsService => SCRIPTS_SERVICE
            .replace("/usr/bin/vipd scripts --config /etc/vipd/vipd.yaml", &format!("{binary} scripts{flags}")),
        Unit::ScriptsSocket if only_for_root(launch).is_some() => {
            SCRIPTS_SOCKET.replace("SocketGroup=vipd", "SocketGroup=root")
        }
        Unit::ScriptsSocket => SCRIPTS_SOCKET.to_owned(),
    }
}

fn daemon(binary: &str, flags: &str, launch: &Launch) -> String {
    warn_of_commands(launch);
    let mut unit = UNIT.to_owned();
    if let Some(what) = only_for_root(launch) {
        unit = unit
            .replace(OWN_USER, &format!("# Only root can read {what}. It has no capabilities but these.\nUser=root\n"));
    }
    if files_in_homes(launch).next().is_some() {
        unit = unit.replace("ProtectHome=yes", "ProtectHome=read-only");
    }
    // Without this capability, even root cannot read another user's private file.
    if files_in_homes(launch).any(|file| !file.starts_with("/root")) {
        unit = unit.replace("CAP_NET_BIND_SERVICE", "CAP_NET_BIND_SERVICE CAP_DAC_READ_SEARCH");
    }
    let is_allowed = |line: &String| UNIT.contains(line);
    let writable: String =
        launch.writable_directories().into_iter().map(allow_writing).filter(|it| !is_allowed(it)).collect();
    let line = |line: &str| match line.starts_with("ExecStart=") {
        true => format!("ExecStart={binary} run{flags}\n{writable}"),
        false if line.starts_with("ExecReload=") => format!("ExecReload={binary} reload --pid $MAINPID\n"),
        false => format!("{line}\n"),
    };
    unit.lines().map(line).collect()
}

/// What the daemon reads that its own user cannot.
fn only_for_root(launch: &Launch) -> Option<&'static str> {
    if !launch.kubeconfigs().is_empty() {
        Some("a kubeconfig such as admin.conf")
    } else if launch.clouds().next().is_some() {
        Some("the OpenStack credentials")
    } else {
        files_in_homes(launch).next().map(|_| "a file in a home directory")
    }
}

fn files_in_homes(launch: &Launch) -> impl Iterator<Item = &PathBuf> {
    launch.files.iter().filter(|file| is_in_a_home(file))
}

fn is_in_a_home(path: &Path) -> bool {
    HOMES.iter().any(|home| path.starts_with(home))
}

fn warn_of_commands(launch: &Launch) {
    for command in launch.commands().filter(|it| it.user.is_none() && is_in_a_home(it.program.as_ref())) {
        let program = &command.program;
        crate::cli::warn(format_args!("the unit hides home directories. Move {program}, or add --script-user."));
    }
    if launch.commands().any(|command| command.user.is_some()) {
        let user = if only_for_root(launch).is_some() { "" } else { ", and run: useradd --system vipd" };
        crate::cli::warn(format_args!(
            "commands that have a user need two more units. Print them with --unit vipd-scripts.service and \
             --unit vipd-scripts.socket{user}"
        ));
    }
}

/// The unit's line that lets vipd write to this directory.
fn allow_writing(directory: &Path) -> String {
    let path = directory.to_string_lossy();
    let is_plain = path.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter));
    match path.strip_prefix("/var/lib/").map(|name| name.trim_matches('/')) {
        Some(name) if is_plain && !name.is_empty() => format!("StateDirectory={name}\n"),
        _ => {
            crate::cli::warn(format_args!(
                "the unit cannot write to {path}. Create it, and add it to ReadWritePaths=."
            ));
            String::new()
        }
    }
}

/// systemd does not take quotes and escapes in a program's path as it does in the arguments.
pub fn binary(text: &str) -> Result<String, &'static str> {
    match text.starts_with('/') && quote::for_systemd(text) == text {
        true => Ok(text.to_owned()),
        false => Err("write a whole path of letters, digits and plain punctuation, such as /usr/local/bin/vipd"),
    }
}
