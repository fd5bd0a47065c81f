//! `vipd scripts`

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::{env, io};

use rustix::net::sockopt::socket_acceptconn;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::base::logging::{self, Log, LogFormat};
use crate::config::{ConfigError, Layer, Sources};
use crate::scripts::runner;

/// Run the checks and hooks that have a user, for the daemon. systemd starts it with the settings of `vipd run`
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Layer,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let sources = Sources::new(arguments.settings, env::vars_os())?;
    if socket_acceptconn(io::stdin()) != Ok(true) {
        return Err(ConfigError::new("standard input is not a listening socket")
            .note("This command is for systemd. Run: systemctl start vipd-scripts.socket")
            .into());
    }
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    logging::start(Log { format: LogFormat::Text, level: Level::INFO })?;
    let outcome = super::block_on(async {
        // Ending in order kills the commands that are under way.
        let mut terminated = signal(SignalKind::terminate())?;
        tokio::select! {
            () = runner::serve(listener.try_into()?, sources) => {}
            _ = terminated.recv() => {}
        }
        Ok(())
    });
    logging::flush();
    outcome
}
