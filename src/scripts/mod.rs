//! Runs the commands of checks and hooks. [`run`] is the way in.
//!
//! A command with no user is the daemon's child. So is one with a user, unless [`SOCKET_VARIABLE`] names the socket of
//! a [`runner`]. The systemd unit sets it, as the daemon's sandbox lets it become no other user.

mod account;
mod notice;
mod obstacle;
mod ownership;
mod process;
mod protocol;
pub mod runner;
#[cfg(test)]
mod tests;

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub use self::notice::{Notice, State};
pub use self::obstacle::obstacles_before_start;
pub use self::ownership::unsafe_files;
pub use self::process::without_output;
use self::protocol::Request;
use crate::config::Command;

const SOCKET_VARIABLE: &str = "SCRIPT_SOCKET";

/// Runs a check, or with a notice a hook, and passes on the first lines of its output as they come. It is killed at the
/// timeout, or if this future is dropped. The error is a sentence that starts with the program or with "cannot".
pub async fn run(
    command: &Command,
    notice: Option<&Notice>,
    timeout: Duration,
    on_line: impl FnMut(String),
) -> Result<(), String> {
    match runner_socket(command) {
        Some(socket) => {
            let request = Request::Run { command: command.clone(), notice: notice.cloned(), timeout };
            protocol::ask(&socket, &request, on_line).await
        }
        None => process::run(command, notice, timeout, on_line).await,
    }
}

/// Whether an error of [`run`] means that the program gave no answer, as it could not be run.
pub fn could_not_run(error: &str) -> bool {
    error.starts_with("cannot run ")
}

/// Why this daemon could not run the command now, as far as that shows without running it.
pub async fn obstacle(command: &Command) -> Option<String> {
    match runner_socket(command) {
        Some(socket) => protocol::ask(&socket, &Request::Verify(command.clone()), drop).await.err(),
        None => obstacle::verify(command).await.err(),
    }
}

fn runner_socket(command: &Command) -> Option<PathBuf> {
    env::var_os(SOCKET_VARIABLE).filter(|path| command.user.is_some() && !path.is_empty()).map(PathBuf::from)
}
