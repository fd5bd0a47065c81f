//! Child processes, and the orphans that the kernel gives to vipd when it is a container's first process.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};
use tokio::process::{Child, ChildStdout, Command};
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::lock;

/// The id of each [`ProcessGroup`]'s leader, with its exit status if [`reap_orphans`] collected that.
static LEADERS: Mutex<BTreeMap<i32, Option<ExitStatus>>> = Mutex::new(BTreeMap::new());

/// A child that leads a process group. If this is dropped while the child runs, the whole group is killed.
pub struct ProcessGroup {
    leader: Child,
    id: i32,
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let leader = command.process_group(0).spawn()?;
        let id = leader.id().ok_or_else(|| io::Error::other("the child has no process id"))?.cast_signed();
        lock(&LEADERS).insert(id, None);
        Ok(Self { leader, id })
    }

    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.leader.stdout.take()
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.leader.wait().await.or_else(|error| lock(&LEADERS).get(&self.id).copied().flatten().ok_or(error))
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // Once the leader has been reaped, its id may pass to another process.
        let is_reaped = lock(&LEADERS).remove(&self.id).flatten().is_some() || self.leader.id().is_none();
        if let Some(group) = Pid::from_raw(self.id).filter(|_| !is_reaped) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// If vipd is process 1, reaps whatever its commands leave behind, until this is dropped. Run it on the main thread.
pub async fn reap_orphans() {
    if std::process::id() != 1 {
        return;
    }
    let mut exits = match signal(SignalKind::child()) {
        Ok(exits) => exits,
        Err(error) => return warn!("cannot watch for processes that end, so zombies may remain: {error}"),
    };
    // Orphans go to the main thread. The children of other threads are left to those.
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    loop {
        while let Ok(Some((pid, status))) = wait(options) {
            if let Some(collected) = lock(&LEADERS).get_mut(&pid.as_raw_pid()) {
                *collected = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        exits.recv().await;
    }
}
