//! Finds what would keep a command from starting, without running it.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::process::geteuid;
use tokio::task::spawn_blocking;

use super::account::Account;
use super::ownership::require_safe_program;
use crate::config::{Command, User};

/// As far as the kernel reads a file to learn how to run it.
const HEAD_BYTES: u64 = 256;
const MISSING: &str = "it does not exist. Check the path";

/// For a command that this process would run.
pub async fn verify(command: &Command) -> Result<(), String> {
    let command = command.clone();
    spawn_blocking(move || examine(&command, None)).await.map_err(|error| error.to_string())?
}

/// For a daemon that does not run yet. If root asks and the package's user exists, the daemon is taken to run as that.
pub fn obstacles_before_start<'a>(commands: impl IntoIterator<Item = &'a Command>) -> Vec<String> {
    let mut commands = commands.into_iter().peekable();
    let daemon = commands.peek().filter(|_| geteuid().is_root()).and_then(|_| packaged_account());
    let mut obstacles = Vec::from_iter(commands.filter_map(|command| examine(command, daemon.as_ref()).err()));
    obstacles.sort();
    obstacles.dedup();
    obstacles
}

/// The user that the shipped unit runs the daemon as, if this node has it.
pub(super) fn packaged_account() -> Option<Account> {
    Account::look_up(&User { name: "vipd".into(), group: None }).ok()
}

fn examine(command: &Command, daemon: Option<&Account>) -> Result<(), String> {
    let explain = |why| format!("cannot run {}: {why}", command.program);
    let named = command.user.as_ref().map(Account::look_up).transpose().map_err(explain)?;
    let path = find_for(&command.program, named.as_ref()).map_err(explain)?;
    examine_file(&path, named.as_ref().or(daemon)).map_err(explain)
}

/// Like [`find`], but if the command names root as its user, refuses a program that another user can change.
pub(super) fn find_for(program: &str, named: Option<&Account>) -> Result<PathBuf, String> {
    let path = find(program)?;
    if named.is_some_and(|account| account.uid == 0) {
        // In a directory such as /tmp, anyone could still create it.
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Err(MISSING.into());
        }
        require_safe_program(&path).map_err(|why| format!("it would run as root, but {why}"))?;
    }
    Ok(path)
}

pub(super) fn find(program: &str) -> Result<PathBuf, String> {
    if program.contains('/') {
        return Ok(program.into());
    }
    let directories = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let found = env::split_paths(&directories).map(|directory| directory.join(program)).find(|path| path.is_file());
    found.ok_or_else(|| "it is in no directory of PATH. Install it, or write its whole path".into())
}

/// With no account, this process is the one to run it.
fn examine_file(path: &Path, account: Option<&Account>) -> Result<(), String> {
    let forbidden = || {
        let user = account.map_or("the daemon's user".into(), |account| format!("the user {}", account.name));
        format!("{user} may not reach, read or execute it. Change its mode or its place, or set script-user")
    };
    let metadata = match fs::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(MISSING.into()),
        Err(_) if account.is_some() => return Ok(()),
        Err(_) => return Err(forbidden()),
    };
    if !metadata.is_file() {
        return Err("it is not a file. Check the path".into());
    }
    if metadata.mode() & 0o111 == 0 {
        return Err("it is not executable. Run chmod +x on it".into());
    }
    let mut head = Vec::new();
    let is_read = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head)).is_ok();
    let first_line = head.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
    let needed = if first_line.is_some() { Access::READ_OK | Access::EXEC_OK } else { Access::EXEC_OK };
    if !account.map_or_else(|| access(path, needed).is_ok(), |account| may_use(account, path, needed)) {
        return Err(forbidden());
    }
    match first_line {
        Some(line) => examine_interpreter(line),
        None if is_read && !head.starts_with(b"\x7fELF") => Err("its first line must be one such as #!/bin/sh".into()),
        None => Ok(()),
    }
}

fn examine_interpreter(line: &[u8]) -> Result<(), String> {
    if line.ends_with(b"\r") {
        return Err("its lines end in CRLF. Save it with Unix line endings".into());
    }
    let interpreter = line.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    match Path::new(OsStr::from_bytes(interpreter)) {
        interpreter if interpreter.exists() => Ok(()),
        interpreter => Err(format!("its interpreter {interpreter:?} does not exist. Install that")),
    }
}

/// Judges by the modes of the file and of the directories above it.
fn may_use(account: &Account, path: &Path, needed: Access) -> bool {
    let allows = |metadata: Metadata, needed: Access| {
        let shift = match (metadata.uid() == account.uid, metadata.gid() == account.gid) {
            (true, _) => 6,
            (false, true) => 3,
            (false, false) => 0,
        };
        (metadata.mode() >> shift) & needed.bits() == needed.bits()
    };
    let needs = [needed].into_iter().chain(std::iter::repeat(Access::EXEC_OK));
    account.uid == 0
        || path.ancestors().zip(needs).all(|(path, needed)| fs::metadata(path).ok().is_none_or(|it| allows(it, needed)))
}
