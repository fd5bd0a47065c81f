//! What a program and its children use, from `/proc`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::Process;

impl Process {
    /// A field of `smaps_rollup`, such as `Pss` or `Anonymous`.
    pub fn memory_kib(&self, field: &str) -> u64 {
        let of_one = |process: PathBuf| {
            let rollup = fs::read_to_string(process.join("smaps_rollup")).unwrap();
            first_number(rollup.split_once(&format!("\n{field}:")).unwrap().1)
        };
        group_members(self.id()).into_iter().map(of_one).sum()
    }

    /// The time on a CPU of the threads that exist now, to the nanosecond.
    pub fn cpu_time(&self) -> Duration {
        let threads = group_members(self.id()).into_iter().flat_map(|process| entries(process.join("task")));
        let statistics = threads.filter_map(|thread| fs::read_to_string(thread.join("schedstat")).ok());
        Duration::from_nanos(statistics.map(|line| first_number(&line)).sum())
    }

    pub fn descriptors(&self) -> usize {
        group_members(self.id()).into_iter().map(|process| entries(process.join("fd")).len()).sum()
    }
}

/// The directories of the processes in a process group.
fn group_members(group: u32) -> Vec<PathBuf> {
    let is_member = |process: &PathBuf| {
        let stat = fs::read_to_string(process.join("stat")).unwrap_or_default();
        // The state, the parent and the group follow the name.
        stat.rsplit_once(')').is_some_and(|(_, rest)| rest.split_whitespace().nth(2) == Some(&group.to_string()))
    };
    entries("/proc".into()).into_iter().filter(is_member).collect()
}

fn entries(directory: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn first_number(text: &str) -> u64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
