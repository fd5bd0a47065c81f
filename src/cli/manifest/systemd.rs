//! The unit that the package installs, with another command line.

use std::path::Path;

use super::quote;
use crate::config::Launch;

const UNIT: &str = include_str!("../../../deploy/systemd/vipd.service");
const OWN_USER: &str = "\
# If a user named vipd exists it is used, and can be given the key file.
User=vipd
DynamicUser=yes
";
const ROOT: &str = "\
# Only root can read a kubeconfig such as admin.conf. It has no capabilities but these.
User=root
";

pub fn unit(binary: &str, launch: &Launch) -> String {
    let unit = if !launch.kubeconfigs().is_empty() {
        UNIT.replace(OWN_USER, ROOT)
    } else if launch.clouds().next().is_some() {
        UNIT.replace(OWN_USER, &ROOT.replace("a kubeconfig such as admin.conf", "the OpenStack credentials"))
    } else {
        UNIT.to_owned()
    };
    let flags: String = launch.flags.iter().map(|flag| format!(" {}", quote::for_systemd(flag))).collect();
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
