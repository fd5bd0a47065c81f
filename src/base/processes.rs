//! The programs that run in this network namespace, as far as `/proc` shows them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Process {
    pub name: &'static str,
    arguments: Vec<String>,
    /// Its directory in `/proc`.
    directory: PathBuf,
}

impl Process {
    /// Where a path on its command line leads.
    pub fn path_of(&self, argument: &str) -> PathBuf {
        self.directory.join("cwd").join(argument)
    }

    /// The last value of a flag such as `--cluster-cidr`.
    pub fn flag(&self, flag: &str) -> Option<&str> {
        self.arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.strip_prefix(flag)? {
            "" => self.arguments.get(index + 1).map(String::as_str),
            joined => joined.strip_prefix('='),
        })
    }
}

pub fn named(names: &[&'static str]) -> Vec<Process> {
    // Each namespace has its own inode here, and unlike `ns/net` any user may read it.
    let namespace = |process: &Path| fs::metadata(process.join("net/unix")).ok().map(|file| file.ino());
    let here = namespace(Path::new("/proc/self"));
    let read = |process: &Path| {
        let line = fs::read(process.join("cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split('\0');
        let program = words.next()?.rsplit('/').next()?;
        let name = names.iter().find(|name| **name == program).filter(|_| namespace(process) == here)?;
        Some(Process { name, arguments: words.map(str::to_owned).collect(), directory: process.to_owned() })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| read(&entry.path())).collect()
}
