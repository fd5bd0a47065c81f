//! Runs a command as a child of this process.

use std::io::{self, ErrorKind};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use humantime::format_duration;
use rustix::io::ioctl_fionread;
use tokio::io::{AsyncReadExt, copy, sink};
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::account::Account;
use super::{Notice, obstacle};
use crate::base::children::ProcessGroup;
use crate::config::{Command, User};
use crate::http::dial::excerpt;

/// How many lines of one run are passed on.
const MAX_LINES: usize = 100;
/// The rest of a longer line is dropped.
const MAX_LINE_BYTES: usize = 1024;
/// How many pipes are kept open for children in the background. A check that left one each time would otherwise use up
/// the daemon's descriptors.
static BACKGROUND_PIPES: Semaphore = Semaphore::const_new(128);

/// Runs the program in a process group of its own. The whole group is killed at the deadline, or if this future
/// is dropped. What the program leaves running after it has exited is left alone.
pub async fn run(
    command: &Command,
    notice: Option<&Notice>,
    deadline: Duration,
    on_line: impl FnMut(String),
) -> Result<(), String> {
    let program = &command.program;
    let mut output = Output { on_line, lines: 0, unfinished: Vec::new(), last_line: String::new() };
    let ending = timeout(deadline, run_to_end(command, notice, &mut output)).await;
    output.end_line();
    match ending {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) if output.last_line.is_empty() => Err(format!("{program} failed ({status})")),
        Ok(Ok(status)) => Err(format!("{program} failed ({status}): {}", output.last_line)),
        Ok(Err(error)) => {
            // The kernel's error for a missing interpreter, say, would seem to be about the script.
            obstacle::verify(command).await?;
            Err(match &command.user {
                Some(user) if error.kind() == ErrorKind::PermissionDenied => {
                    format!("cannot run {program} as {user}: that needs root, or vipd-scripts.service")
                }
                _ => format!("cannot run {program}: {error}"),
            })
        }
        Err(_) => Err(format!("{program} did not finish in {}, and was killed", format_duration(deadline))),
    }
}

/// A text that has an error of [`run`] in it, up to where that quotes the program's output. `None` if it quotes none.
pub fn without_output(text: &str) -> Option<&str> {
    let status = text.find(" failed (")?;
    Some(&text[..=status + text[status..].find("): ")?])
}

async fn run_to_end(
    command: &Command,
    notice: Option<&Notice>,
    output: &mut Output<impl FnMut(String)>,
) -> io::Result<ExitStatus> {
    let (reader, writer) = io::pipe()?;
    let mut pipe = pipe::Receiver::from_owned_fd(reader.into())?;
    let mut group = ProcessGroup::spawn(
        prepare(command, notice).await?.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer),
    )?;
    let status = tokio::select! {
        status = group.wait() => status?,
        () = output.read(&mut pipe) => return group.wait().await,
    };
    // The last output may still be in the pipe. Its end may never come, as a child in the background can hold it open.
    let mut rest = vec![0; ioctl_fionread(&pipe)? as usize];
    pipe.read_exact(&mut rest).await?;
    output.add(&rest);
    if let Ok(permit) = BACKGROUND_PIPES.try_acquire() {
        // Closing the pipe would kill that child with SIGPIPE.
        tokio::spawn(async move {
            let _ = copy(&mut pipe, &mut sink()).await;
            drop(permit);
        });
    }
    Ok(status)
}

async fn prepare(command: &Command, notice: Option<&Notice>) -> io::Result<tokio::process::Command> {
    let mut child = match (command.program.clone(), command.user.clone()) {
        (program, None) => tokio::process::Command::new(program),
        (program, Some(user)) => {
            spawn_blocking(move || prepare_as(&user, &program)).await?.map_err(io::Error::other)?
        }
    };
    child.args(&command.arguments).env_remove("NOTIFY_SOCKET");
    if let Some(notice) = notice {
        child.args(notice.arguments()).envs(notice.variables());
    }
    Ok(child)
}

/// The child gets the path that was examined, as a second search of PATH could find another file.
fn prepare_as(user: &User, program: &str) -> Result<tokio::process::Command, String> {
    let account = Account::look_up(user)?;
    let mut child = tokio::process::Command::new(obstacle::find_for(program, Some(&account))?);
    let Account { name, uid, gid, home } = account;
    child.arg0(program).uid(uid).gid(gid).env("HOME", home).env("USER", &name).env("LOGNAME", &name);
    Ok(child)
}

/// Cuts a program's output into lines that are fit for a log.
struct Output<F> {
    on_line: F,
    lines: usize,
    unfinished: Vec<u8>,
    last_line: String,
}

impl<F: FnMut(String)> Output<F> {
    async fn read(&mut self, pipe: &mut pipe::Receiver) {
        let mut chunk = vec![0; 4096];
        while let Ok(length @ 1..) = pipe.read(&mut chunk).await {
            self.add(&chunk[..length]);
            // A program that prints without end must not keep the thread from its other work.
            tokio::task::yield_now().await;
        }
    }

    fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte == b'\n' {
                self.end_line();
            } else if self.unfinished.len() < MAX_LINE_BYTES {
                self.unfinished.push(byte);
            }
        }
    }

    fn end_line(&mut self) {
        let line = excerpt(&String::from_utf8_lossy(&self.unfinished));
        self.unfinished.clear();
        if line.is_empty() {
            return;
        }
        self.lines += 1;
        if self.lines <= MAX_LINES {
            (self.on_line)(line.clone());
        } else if self.lines == MAX_LINES + 1 {
            (self.on_line)(format!("(the output after {MAX_LINES} lines is left out)"));
        }
        self.last_line = line;
    }
}
