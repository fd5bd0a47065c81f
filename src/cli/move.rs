//! `vipd move`

use super::groups::{Choice, names};
use crate::config::ConfigError;
use crate::daemon::control::Request;

/// Hand the VIP to another node. It can be run on any node
#[derive(clap::Args)]
pub struct Arguments {
    /// The new holder's name or address. Without it, the best standby
    node: Option<String>,
    /// Spread the Services' addresses evenly over the nodes instead
    #[arg(long, conflicts_with = "node")]
    rebalance: bool,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async {
        if arguments.rebalance {
            return rebalance().await;
        }
        let mut found = arguments.choice.find().await?;
        found.processes.clear();
        if found.groups.is_empty() && found.errors.is_empty() {
            anyhow::bail!(
                "the vipd here keeps no VIP\n  Run this on a node whose vipd has --vip. For Services, there is `vipd move --rebalance`."
            );
        }
        if found.groups.len() + found.errors.len() > 1 {
            let fix = format!("Say which to move with --group: {}", names(&found.groups));
            return Err(ConfigError::new("this node runs several groups").note(fix).into());
        }
        found.send(&Request::Move { to: arguments.node }).await
    })
}

async fn rebalance() -> anyhow::Result<()> {
    let mut found = Choice::default().find().await?;
    found.groups.clear();
    found.processes.retain(|(_, process)| process.services.is_some());
    if found.processes.is_empty() && found.errors.is_empty() {
        anyhow::bail!("the vipd here serves no Services\n  Run this on a node whose vipd has --services.");
    }
    found.send(&Request::Rebalance).await
}
