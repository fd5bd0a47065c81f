//! Runs a user's program, for `exec:` checks and for hooks.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;

use crate::base::children::ProcessGroup;
use crate::config::Command;
use crate::http::dial::excerpt;

/// How much of the end of a program's output is kept.
const TAIL_BYTES: usize = 1024;
/// How many pipes are kept open for children in the background. A check that left one each time would otherwise use up
/// the daemon's descriptors.
static BACKGROUND_PIPES: Semaphore = Semaphore::const_new(128);

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot run {program}: {error}")]
    CannotRun { program: String, error: io::Error },
    #[error("{program} failed ({status}){}{last_line}", if last_line.is_empty() { "" } else { ": " })]
    Failed { program: String, status: ExitStatus, last_line: String },
    #[error("{program} did not finish in {}, and was killed", humantime::format_duration(*deadline))]
    TimedOut { program: String, deadline: Duration },
}

/// Runs the program in a process group of its own. The whole group is killed at the deadline, or if this future
/// is dropped. What the program leaves running after it has exited is left alone.
pub async fn run_command(command: &Command, env: &[(&str, String)], deadline: Duration) -> Result<(), CommandError> {
    let program = command.program.clone();
    match tokio::time::timeout(deadline, run(command, env)).await {
        Ok(Ok((status, _))) if status.success() => Ok(()),
        Ok(Ok((status, tail))) => {
            let last_line = excerpt(String::from_utf8_lossy(&tail).trim_end().lines().last().unwrap_or_default());
            Err(CommandError::Failed { program, status, last_line })
        }
        Ok(Err(error)) => Err(CommandError::CannotRun { program, error }),
        Err(_) => Err(CommandError::TimedOut { program, deadline }),
    }
}

async fn run(command: &Command, env: &[(&str, String)]) -> io::Result<(ExitStatus, Vec<u8>)> {
    let (reader, writer) = io::pipe()?;
    let mut output = pipe::Receiver::from_owned_fd(reader.into())?;
    let mut group = ProcessGroup::spawn(
        tokio::process::Command::new(&command.program)
            .args(&command.arguments)
            .env_remove("NOTIFY_SOCKET")
            .envs(env.iter().map(|(name, value)| (name, value)))
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer),
    )?;
    let mut tail = Vec::new();
    let status = tokio::select! {
        status = group.wait() => status?,
        () = keep_tail(&mut output, &mut tail) => return Ok((group.wait().await?, tail)),
    };
    // The last output may still be in the pipe, and a child left in the background may hold it open.
    if tokio::time::timeout(Duration::from_millis(10), keep_tail(&mut output, &mut tail)).await.is_err()
        && let Ok(permit) = BACKGROUND_PIPES.try_acquire()
    {
        // Closing the pipe would kill that child with SIGPIPE.
        tokio::spawn(async move {
            keep_tail(&mut output, &mut Vec::new()).await;
            drop(permit);
        });
    }
    Ok((status, tail))
}

async fn keep_tail(output: &mut pipe::Receiver, tail: &mut Vec<u8>) {
    let mut chunk = vec![0; 4096];
    while let Ok(length @ 1..) = output.read(&mut chunk).await {
        tail.extend_from_slice(&chunk[..length]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
}
