//! `vipd move`

use std::net::IpAddr;

use super::groups::{Choice, Found, names};
use crate::config::ConfigError;
use crate::daemon::control::Request;
use crate::status::ProcessStatus;

/// Hand the VIP to another node. It can be run on any node
#[derive(clap::Args)]
pub struct Arguments {
    /// The new holder's name or address. Without it, the best standby
    node: Option<String>,
    /// Move this Service's addresses instead, or only this address of a Service
    #[arg(long, value_name = "NAMESPACE/NAME|ADDRESS", conflicts_with = "rebalance")]
    service: Option<String>,
    /// Spread the Services' addresses evenly over the nodes instead
    #[arg(long, conflicts_with = "node")]
    rebalance: bool,
    /// Move the VIP even if a node with --preempt-after will take it back
    #[arg(long, conflicts_with_all = ["service", "rebalance"])]
    force: bool,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async {
        if arguments.rebalance {
            return rebalance().await;
        }
        if let Some(service) = &arguments.service {
            return move_service(service, arguments.node).await;
        }
        let mut found = arguments.choice.find().await?;
        found.processes.clear();
        if found.groups.is_empty() && found.errors.is_empty() {
            anyhow::bail!(
                "the vipd here keeps no VIP\n  Run this on a node whose vipd has --vip. For Services, there are `vipd move --service` and `vipd move --rebalance`."
            );
        }
        if found.groups.len() + found.errors.len() > 1 {
            let fix = format!("Say which to move with --group: {}", names(&found.groups));
            return Err(ConfigError::new("this node runs several groups").note(fix).into());
        }
        found.send(&Request::Move { to: arguments.node, force: arguments.force }).await
    })
}

async fn rebalance() -> anyhow::Result<()> {
    find_services().await?.send(&Request::Rebalance).await
}

async fn move_service(service: &str, to: Option<String>) -> anyhow::Result<()> {
    let mut found = find_services().await?;
    found.processes.retain(|(_, process)| !addresses_of(service, process).is_empty());
    let Some((_, process)) = found.processes.first() else {
        found.outcome()?;
        let error = ConfigError::new(format!("{service:?} is no Service that has an address from the vipd here"));
        return Err(error.note("Give NAMESPACE/NAME or an address, as `vipd status` lists them.").into());
    };
    let addresses = addresses_of(service, process);
    found.send(&Request::MoveService { addresses, to }).await
}

/// The addresses that `--service` means. As for kubectl, a bare name is in the namespace `default`.
fn addresses_of(wanted: &str, process: &ProcessStatus) -> Vec<IpAddr> {
    let mut services = process.services.iter().flat_map(|status| &status.services);
    if let Ok(address) = wanted.parse() {
        let is_served = services.flat_map(|service| &service.addresses).any(|it| it.address == address);
        return Vec::from_iter(is_served.then_some(address));
    }
    let service =
        services.find(|service| service.name == wanted || service.name.strip_prefix("default/") == Some(wanted));
    service.iter().flat_map(|service| &service.addresses).map(|it| it.address).collect()
}

/// The processes on this node that serve Services.
async fn find_services() -> anyhow::Result<Found> {
    let mut found = Choice::default().find().await?;
    found.groups.clear();
    found.processes.retain(|(_, process)| process.services.is_some());
    if found.processes.is_empty() && found.errors.is_empty() {
        anyhow::bail!("the vipd here serves no Services\n  Run this on a node whose vipd has --services.");
    }
    Ok(found)
}
