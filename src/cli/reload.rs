//! `vipd reload`

use std::io::{self, Write};

use anyhow::{anyhow, bail};

use crate::config::ConfigError;
use crate::daemon::control::{self, ControlAddress, Reloaded, Reply, Request};

/// Make the daemon read its settings again, and report what changed or the mistake
#[derive(clap::Args)]
pub struct Arguments {
    /// Only the daemon with this process ID. Without it, every daemon on this node
    #[arg(long)]
    pid: Option<u32>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async {
        let mut failure = None;
        for daemon in find(arguments.pid).await? {
            if let Err(error) = reload(daemon).await
                && let Some(earlier) = failure.replace(error)
            {
                super::print_to_stderr("error", super::style::BAD, earlier);
            }
        }
        failure.map_or(Ok(()), Err)
    })
}

async fn find(pid: Option<u32>) -> anyhow::Result<Vec<ControlAddress>> {
    let mut daemons = Vec::new();
    for socket in control::daemons().map_err(|error| anyhow!("cannot list the sockets in /proc: {error}"))? {
        match control::pid_of(socket).await {
            Ok(found) if pid.is_none() || found == pid => daemons.push(socket),
            Ok(_) => {}
            // Any user can open such a socket, and must not be able to make the command fail by it.
            Err(error) => super::warn(error),
        }
    }
    if daemons.is_empty() {
        let which = pid.map(|pid| format!(" with process ID {pid}")).unwrap_or_default();
        bail!(
            "no vipd{which} is running here\n  \
             Run this on a node, in the network namespace of its `vipd run`. Send an older vipd SIGHUP instead."
        );
    }
    Ok(daemons)
}

async fn reload(daemon: ControlAddress) -> anyhow::Result<()> {
    match control::ask(daemon, &Request::Reload).await? {
        Reply::Reloaded(Reloaded { changes, warnings, failures }) => {
            warnings.iter().for_each(super::warn);
            let extent = if failures.is_empty() { "the settings" } else { "some of the settings" };
            let changes: String = changes.iter().map(|change| format!("\n  {change}")).collect();
            let _ = writeln!(io::stdout(), "reloaded {extent}{changes}");
            if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("\nerror: "))) }
        }
        Reply::Refused(why) => bail!(ConfigError::new(why).note("Nothing was changed, and vipd runs on as before.")),
        Reply::Failed(why) => bail!(why),
        _ => bail!("the daemon's answer is not that of a reload"),
    }
}
