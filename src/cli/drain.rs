//! `vipd drain` and `vipd undrain`. They are about the node, so they apply to all its groups unless one is named.

use super::groups::Choice;
use crate::daemon::control::Request;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
}

pub fn drain(arguments: Arguments) -> anyhow::Result<()> {
    send(&arguments, &Request::Drain { whole_node: arguments.choice.named().is_none() })
}

pub fn undrain(arguments: Arguments) -> anyhow::Result<()> {
    send(&arguments, &Request::Undrain { whole_node: arguments.choice.named().is_none() })
}

fn send(arguments: &Arguments, request: &Request) -> anyhow::Result<()> {
    super::block_on_sockets(async { arguments.choice.find().await?.send(request).await })
}
