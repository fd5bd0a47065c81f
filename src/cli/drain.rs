//! `vipd drain` and `vipd undrain`. They are about the node, so they apply to all its groups unless one is named.

use super::groups::Choice;
use crate::daemon::control::Request;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
}

pub fn drain(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async { arguments.choice.find().await?.tell(&Request::Drain).await })
}

pub fn undrain(arguments: Arguments) -> anyhow::Result<()> {
    super::block_on_sockets(async { arguments.choice.find().await?.tell(&Request::Undrain).await })
}
