//! `vipd run`

use std::env;
use std::io::{self, Write};

use tracing::{info, warn};

use crate::base::logging;
use crate::config::{Group, Layer, Loaded, Sources};
use crate::{daemon, scripts};

/// Keep a VIP on one healthy node. Run the same command on each
#[derive(clap::Args)]
#[command(after_help = "Each flag is also a variable (--node-name is VIPD_NODE_NAME) and a key in the file of \
                        --config (node-name). A flag wins over a variable, and a variable over the file.")]
pub struct Arguments {
    /// Check the settings, print those in effect, and exit. The node's links and privileges are not looked at
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    settings: Layer,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let sources = Sources::new(arguments.settings, env::vars_os())?;
    if arguments.dry_run { dry_run(&sources) } else { serve(sources) }
}

pub(super) fn dry_run(sources: &Sources) -> anyhow::Result<()> {
    let Loaded { settings, warnings, description, .. } = sources.load()?;
    let commands = || settings.groups.iter().chain(&settings.dhcp_groups).flat_map(Group::commands);
    let obstacles = scripts::obstacles_before_start(commands());
    let unsafe_files = scripts::unsafe_files(commands(), sources.file()?.as_deref());
    warnings.iter().chain(&obstacles).chain(&unsafe_files).for_each(super::warn);
    Ok(io::stdout().write_all(description.as_bytes())?)
}

pub(super) fn serve(sources: Sources) -> anyhow::Result<()> {
    let loaded = sources.load()?;
    let Loaded { settings, warnings, .. } = &loaded;
    logging::start(settings.log)?;
    let outcome = super::block_on(async {
        daemon::verify(settings).await?;
        info!(node = %settings.node_name, "vipd {} is starting", env!("CARGO_PKG_VERSION"));
        warnings.iter().for_each(|warning| warn!("{warning}"));
        Ok(daemon::run(sources, &loaded).await?)
    });
    logging::flush();
    outcome
}
