//! The command line, with one file for each command.

mod completions;
mod demo;
mod doctor;
mod drain;
mod groups;
mod holds;
mod man;
mod manager;
mod manifest;
mod r#move;
mod openstack;
mod ready;
mod reload;
mod run;
mod scripts;
mod status;
mod style;
mod translate;
mod wait;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anstyle::Style;
use anyhow::anyhow;
use clap::{Parser, Subcommand};

use crate::config::ConfigError;
use crate::driver::SetupError;

/// Keeps a virtual IP on exactly one healthy node.
#[derive(Parser)]
#[command(name = "vipd", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Status(status::Arguments),
    Holds(holds::Arguments),
    Ready(ready::Arguments),
    Wait(wait::Arguments),
    Doctor(doctor::Arguments),
    Move(r#move::Arguments),
    /// Move the VIP off this node and keep it off until `undrain`, for as long as another node can hold it
    Drain(drain::Arguments),
    /// Let this node hold the VIP again
    Undrain(drain::Arguments),
    Reload(reload::Arguments),
    /// Watch three daemons fail over on a private network. It needs no root, and changes nothing on this machine
    Demo,
    Manager(manager::Arguments),
    Translate(translate::Arguments),
    Manifest(manifest::Arguments),
    Openstack(openstack::Arguments),
    Completions(completions::Arguments),
    #[command(hide = true)]
    Man(man::Arguments),
    #[command(hide = true)]
    Scripts(scripts::Arguments),
}

fn dispatch(arguments: Vec<OsString>) -> anyhow::Result<()> {
    if let Some(command_line) = manifest::KubeVipCommandLine::recognise(&arguments) {
        return command_line.run();
    }
    match Cli::parse_from(arguments).command {
        Command::Run(arguments) => run::run(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Holds(arguments) => holds::run(arguments),
        Command::Ready(arguments) => ready::run(arguments),
        Command::Wait(arguments) => wait::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Move(arguments) => r#move::run(arguments),
        Command::Drain(arguments) => drain::drain(arguments),
        Command::Undrain(arguments) => drain::undrain(arguments),
        Command::Reload(arguments) => reload::run(arguments),
        Command::Demo => demo::run(),
        Command::Manager(arguments) => manager::run(arguments),
        Command::Translate(arguments) => translate::run(arguments),
        Command::Manifest(arguments) => manifest::run(arguments),
        Command::Openstack(arguments) => openstack::run(arguments),
        Command::Completions(arguments) => completions::run(arguments),
        Command::Scripts(arguments) => scripts::run(arguments),
        Command::Man(arguments) => man::run(arguments),
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let outcome = dispatch(manager::adapt(std::env::args_os().collect()));
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // The reader of the output, such as `head`, has closed the pipe.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if error.is::<holds::NotHolder>() {
        return ExitCode::from(3);
    }
    print_to_stderr("error", style::BAD, &error);
    let is_usage = error.is::<ConfigError>() || error.downcast_ref().is_some_and(SetupError::is_usage);
    ExitCode::from(if is_usage { 2 } else { 1 })
}

fn print_to_stderr(label: &str, style: Style, message: impl std::fmt::Display) {
    let style = style.bold();
    let _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {message}");
}

fn warn(message: impl std::fmt::Display) {
    print_to_stderr("warning", style::WARNING, message);
}

/// Runs a command's work on this thread. What is still blocked at its end, such as a name lookup, is abandoned.
///
/// Tokio panics if it cannot start a thread for blocking work and has none. So one is started now and kept, and
/// work waits for it whenever the system refuses more.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let trial = thread::Builder::new().spawn(|| ()).map_err(|error| {
        anyhow!("cannot start a thread: {error}\n  Raise the limit on processes (TasksMax, pids.max or ulimit -u).")
    })?;
    let _ = trial.join();
    block_on_sockets(async {
        tokio::task::spawn_blocking(|| ()).await?;
        work.await
    })
}

/// Like [`block_on`], for work that only uses sockets and timers. It needs no second thread.
fn block_on_sockets<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().thread_keep_alive(Duration::MAX).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
