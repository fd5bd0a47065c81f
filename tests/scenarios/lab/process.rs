//! Programs that run on a lab's hosts.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group, setpriority_pgrp};

use super::{Host, Timeline, wait_for, wait_until};

/// The priority that `deploy/systemd/vipd.service` gives vipd.
pub const DAEMON_NICENESS: i32 = -10;

/// A handle on a program that runs in the background. Dropping it leaves the program running.
#[derive(Clone)]
pub struct Process {
    /// The host's name and the program's.
    label: String,
    pid: Pid,
    child: Arc<Mutex<Child>>,
    log: Arc<Mutex<String>>,
    timeline: Timeline,
}

impl Process {
    pub(super) fn spawn(host: &Host, command: &mut Command) -> Self {
        let program = Path::new(command.get_program()).file_name().unwrap().to_string_lossy();
        let label = format!("{host} {program}");
        let (output, writer) = io::pipe().unwrap();
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).process_group(0);
        let child = spawn_on(host, command);
        // The command holds the pipe open until it is given something else.
        command.stdout(Stdio::null()).stderr(Stdio::null());

        let process = Self {
            label,
            pid: Pid::from_child(&child),
            child: Arc::new(Mutex::new(child)),
            log: Arc::default(),
            timeline: host.world().timeline.clone(),
        };
        let arguments: Vec<_> = command.get_args().map(|argument| argument.to_string_lossy()).collect();
        process.note(format!("* started: {}", arguments.join(" ")));
        let reader = process.clone();
        thread::spawn(move || reader.collect(output));
        process
    }

    fn collect(&self, output: PipeReader) {
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            self.log.lock().unwrap().extend([&line, "\n"]);
            self.note(line);
        }
    }

    /// The id under which the test process sees it, in `/proc` too.
    pub fn id(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// Gives its process group [`DAEMON_NICENESS`], if this user may.
    pub fn raise_priority(&self) {
        setpriority_pgrp(Some(self.pid), DAEMON_NICENESS).ok();
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} logs {text:?}", self.label), || self.log.lock().unwrap().contains(text));
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        wait_for(&format!("{} exits", self.label), || self.exit_status())
    }

    /// Signals the program but not its children.
    pub fn signal(&self, signal: Signal) {
        self.note(format!("* sent {signal:?}"));
        self.send(kill_process, signal);
    }

    /// Sends SIGTERM and waits for the exit.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// `kill -9`, for its whole process group.
    pub fn kill(&self) {
        self.note("* killed");
        self.destroy();
    }

    /// SIGSTOP, for its whole process group.
    pub fn freeze(&self) {
        self.note("* frozen");
        self.send(kill_process_group, Signal::STOP);
    }

    pub fn thaw(&self) {
        self.note("* thawed");
        self.send(kill_process_group, Signal::CONT);
    }

    pub(super) fn destroy(&self) {
        // Stopped first, so that no child reacts to its parent's death.
        self.send(kill_process_group, Signal::STOP);
        self.send(kill_process_group, Signal::KILL);
        self.child.lock().unwrap().wait().unwrap();
    }

    fn send(&self, kill: fn(Pid, Signal) -> rustix::io::Result<()>, signal: Signal) {
        // Once the child is reaped, its id may be another's.
        let mut child = self.child.lock().unwrap();
        if child.try_wait().unwrap().is_none() {
            kill(self.pid, signal).ok();
        }
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    fn note(&self, text: impl Into<String>) {
        self.timeline.note(&self.label, text);
    }
}

/// What a program left when it ended.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub(super) fn run(host: &Host, command: &mut Command, input: &str) -> Self {
        let mut child = spawn_on(host, command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        child.stdin.take().unwrap().write_all(input.as_bytes()).ok();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Returns the standard output of a program that must have succeeded.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert!(self.succeeded(), "exit code {:?}\n{}{}", self.code, self.stdout, self.stderr);
        self.stdout
    }
}

fn spawn_on(host: &Host, command: &mut Command) -> Child {
    let world = host.world();
    let child = host.enter(|| {
        world.processes.adopt_children();
        command.spawn()
    });
    child.unwrap_or_else(|error| panic!("cannot start {:?} on {host}: {error}", command.get_program()))
}
