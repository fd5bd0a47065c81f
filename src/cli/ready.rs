//! `vipd ready`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::daemon::control::{self, ControlAddress, Reply, Request};

/// A spare that is frozen must not hold up `vipd status`.
const OBJECTIONS_DEADLINE: Duration = Duration::from_millis(500);

/// Exit 0 once the daemon has shown that it can serve, no worse than any that it is to replace. Otherwise say why not
#[derive(clap::Args)]
pub struct Arguments {
    /// Only the daemon with this process ID. Without it, every daemon in this container, or on this node
    #[arg(long)]
    pid: Option<u32>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async {
        // The other pod of a rollout shares the network, but its process has no ID here.
        let is_meant = |pid: Option<u32>| pid.is_some() && arguments.pid.is_none_or(|wanted| pid == Some(wanted));
        let mut daemons: Vec<ControlAddress> = Vec::new();
        for daemon in control::daemons()? {
            daemons.extend(control::pid_of(daemon).await.is_ok_and(is_meant).then_some(daemon));
        }
        if daemons.is_empty() {
            bail!("not ready: no such vipd is running here");
        }
        for daemon in daemons {
            match control::ask(daemon, &Request::Ready).await? {
                Reply::Done(_) => {}
                Reply::Failed(why) => bail!("not ready: {}", why.replace(char::is_control, " ")),
                _ => bail!("the daemon's answer does not fit the request"),
            }
        }
        // The exit code is the answer, even if the pipe is closed.
        let _ = writeln!(io::stdout(), "ready");
        Ok(())
    })
}

/// Why the new daemons on this node are not ready to replace those that run.
pub async fn objections() -> Vec<String> {
    let ask =
        async |daemon: ControlAddress| match timeout(OBJECTIONS_DEADLINE, control::ask(daemon, &Request::Objections))
            .await
        {
            Ok(Ok(Reply::Objections(objections))) => objections,
            _ => Vec::new(),
        };
    join_all(control::daemons().unwrap_or_default().into_iter().map(ask)).await.concat()
}
