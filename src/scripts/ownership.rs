//! Finds files through which another user could run commands as root.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};

use rustix::process::{Uid, geteuid};

use super::obstacle;
use crate::config::Command;

const STICKY: u32 = 0o1000;
/// The kernel follows 40, but here a link can be met more than once.
const MAX_LINKS: usize = 256;

/// What others can change, among the programs that a root daemon runs as itself and the settings file that gives a
/// command a user. For a command whose user is root, [`obstacle::find_for`] refuses such a program.
pub fn unsafe_files<'a>(commands: impl IntoIterator<Item = &'a Command>, settings: Option<&Path>) -> Vec<String> {
    let commands = Vec::from_iter(commands);
    let is_daemon_root = !commands.is_empty() && geteuid().is_root() && obstacle::packaged_account().is_none();
    let runs_as_root = |command: &&&Command| is_daemon_root && command.user.is_none();
    let mut found = Vec::from_iter(commands.iter().filter(runs_as_root).filter_map(|command| {
        let why = require_safe_program(&obstacle::find(&command.program).ok()?).err()?;
        Some(format!("{} runs as root, but {why}", command.program))
    }));
    let settings = settings.filter(|path| path.is_file() && commands.iter().any(|command| command.user.is_some()));
    let refusal = settings.and_then(|path| open_settings(path, Uid::ROOT).err());
    found.extend(refusal.map(|why| format!("vipd-scripts would refuse the commands that have a user, as {why}")));
    found.sort();
    found.dedup();
    found
}

/// Judges the file and every directory above it, and likewise the target of each symbolic link among those.
pub(super) fn require_safe_program(program: &Path) -> Result<(), String> {
    // In a user namespace, the host's root has another number.
    let root = fs::metadata("/").map_or(0, |metadata| metadata.uid());
    let mut unjudged = Vec::from_iter(path::absolute(program));
    for _ in 0..MAX_LINKS {
        let Some(path) = unjudged.pop() else { return Ok(()) };
        // A slash at the end would hide a link.
        for path in path.components().as_path().ancestors() {
            let Ok(metadata) = fs::symlink_metadata(path) else { continue };
            // A link's mode means nothing, and in a directory such as /tmp nobody can replace another's file.
            let is_mode_harmless = metadata.is_symlink() || (metadata.is_dir() && metadata.mode() & STICKY != 0);
            if !(is_mode_harmless && [0, root].contains(&metadata.uid())) {
                require_sole_ownership(path, &metadata, Uid::from_raw(root))?;
            }
            unjudged.extend(fs::read_link(path).map(|target| path.with_file_name(target)));
        }
    }
    Err("its symbolic links form a loop. Check the path".into())
}

/// Opens the file if only root and `reader` can change it, as whoever can change it can run anything as `reader`.
pub fn open_settings(path: &Path, reader: Uid) -> Result<File, String> {
    let unreadable = |error| format!("it cannot read {}: {error}", path.display());
    let (given, real) = (path::absolute(path).map_err(unreadable)?, fs::canonicalize(path).map_err(unreadable)?);
    for directory in [real.parent(), given.parent()].into_iter().flatten() {
        require_sole_ownership(directory, &fs::metadata(directory).map_err(unreadable)?, reader)?;
    }
    // The open file is judged, because the owner of a directory further up could put another at its path.
    let file = File::open(&real).map_err(unreadable)?;
    require_sole_ownership(&real, &file.metadata().map_err(unreadable)?, reader)?;
    Ok(file)
}

fn require_sole_ownership(path: &Path, metadata: &Metadata, trusted: Uid) -> Result<(), String> {
    let others_write = if metadata.gid() == 0 { 0o002 } else { 0o022 };
    if ![0, trusted.as_raw()].contains(&metadata.uid()) || metadata.mode() & others_write != 0 {
        let path = path.display();
        return Err(match metadata.is_dir() {
            true => format!("not only root can change {path}. Use a directory that only root can write to"),
            false => format!("not only root can change {path}. Run: chown root {path}; chmod go-w {path}"),
        });
    }
    Ok(())
}
