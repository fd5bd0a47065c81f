//! `vipd status`

mod dhcp;
mod group;
mod local_proxy;
mod services;
mod wireguard;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use serde::Serialize;

use super::groups::{Choice, Found};
use super::style::{BAD, PLAIN, styled};
use crate::base::logging::one_line;
use crate::status::{GroupStatus, ProcessStatus};

/// Show who holds the VIP, why, and how each node is
#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON. With --watch, one line each time
    #[arg(long)]
    json: bool,
    /// Show it again twice a second, until interrupted
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Default, Serialize)]
struct Document {
    groups: Vec<GroupStatus>,
    processes: Vec<ProcessStatus>,
    /// Why a new daemon on this node is not ready to replace one that runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rollout_halted: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// In JSON, each group and process has its own.
    #[serde(skip)]
    reload_errors: Vec<String>,
}

impl Document {
    async fn of(found: &Found) -> Self {
        let processes = found.processes.iter().map(|(_, status)| status.clone()).collect();
        let reload_errors = found.reload_errors().into_iter().map(one_line).collect();
        let rollout_halted = super::ready::objections().await;
        Self { groups: found.groups.clone(), processes, rollout_halted, error: None, reload_errors }
    }

    fn render(&self) -> String {
        let mut sections = Vec::from_iter(self.groups.iter().map(group::render));
        for process in &self.processes {
            sections.extend(process.dhcp.iter().map(dhcp::render));
            sections.extend(process.local_proxy.as_ref().map(local_proxy::render));
            sections.extend(process.services.as_ref().map(services::render));
            sections.extend(process.wireguard.as_ref().map(wireguard::render));
        }
        let failed_reload = |why| format!("{}: {}\n", styled("The last reload failed", BAD), styled(why, PLAIN));
        sections.extend(self.reload_errors.iter().map(failed_reload));
        let heading = || styled("A new vipd is not ready to take over", BAD);
        sections.extend(self.rollout_halted.iter().map(|why| format!("{}: {}\n", heading(), styled(why, PLAIN))));
        sections.join("\n")
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async {
        if arguments.watch {
            return watch(&arguments).await;
        }
        let found = arguments.choice.find().await?;
        let text = match arguments.json {
            true => serde_json::to_string_pretty(&Document::of(&found).await)? + "\n",
            false => Document::of(&found).await.render(),
        };
        anstream::stdout().write_all(text.as_bytes())?;
        found.outcome()
    })
}

/// Continues after errors, since a restart of the daemon is one of the things that people watch.
async fn watch(arguments: &Arguments) -> anyhow::Result<()> {
    const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";
    loop {
        let (mut document, outcome) = match arguments.choice.find().await {
            Ok(found) => (Document::of(&found).await, found.outcome()),
            Err(error) => (Document::default(), Err(error)),
        };
        document.error = outcome.err().map(|error| error.to_string());
        let text = match arguments.json {
            true => serde_json::to_string(&document)?,
            false => document.render() + document.error.as_deref().unwrap_or_default(),
        };
        if !arguments.json && io::stdout().is_terminal() {
            io::stdout().write_all(CLEAR_SCREEN)?;
        }
        writeln!(anstream::stdout(), "{text}")?;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
