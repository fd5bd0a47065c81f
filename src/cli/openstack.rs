//! `vipd openstack`

use std::env;
use std::io::Write;

use anstyle::AnsiColor;
use anyhow::bail;
use clap::Arg;

use crate::config::{ConfigError, Group, Layer, Sources};
use crate::driver::group::link_settings;
use crate::openstack::{self, Error, Members, Mode, Pass, Report, State, Wanted};

/// Prepare an OpenStack cloud for a VIP: its port, the nodes' allowed-address-pairs, a floating IP
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Reserve each VIP as a port, and add its pair to this node's port. It is safe to run on every node at once
    #[command(mut_args = adapt_flag)]
    Ensure(Changing),
    /// Report each piece that is missing, and change nothing
    #[command(mut_args = adapt_flag)]
    Check(Target),
    /// Remove this node's pairs. What vipd made goes too, once nothing else uses it
    #[command(mut_args = adapt_flag)]
    Remove(Changing),
}

#[derive(clap::Args)]
struct Changing {
    /// Print what would be changed, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// A node's port, in place of this node's. It may be repeated
    #[arg(long, value_name = "NAME|ID", value_parser = name)]
    port: Vec<String>,
    /// A node's server, in place of this node. It may be repeated
    #[arg(long, value_name = "NAME|ID", value_parser = name)]
    server: Vec<String>,
    /// The VIP's network. With no port or server, the VIP is reserved for nodes that are yet to be made
    #[arg(long, value_name = "NAME|ID", value_parser = name)]
    network: Option<String>,
    #[command(flatten)]
    settings: Layer,
}

/// Every flag of `vipd run` is accepted, so that its command line can be reused. The help shows those that matter
/// here, and they may go without their `openstack-`.
fn adapt_flag(flag: Arg) -> Arg {
    let name = flag.get_id().to_string();
    match name.strip_prefix("openstack-") {
        Some("interval") => flag.hide(true),
        Some(short) => flag.visible_alias(short.to_owned()),
        None if flag.get_help_heading().is_none() => flag,
        None => flag.hide(!["vip", "interface", "config", "peer-port"].contains(&name.as_str())),
    }
}

/// An empty filter would match everything.
fn name(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("give a name or an ID") } else { Ok(text.trim().to_owned()) }
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mode = |dry_run| if dry_run { Mode::DryRun } else { Mode::Apply };
    let (removing, mode, target) = match arguments.action {
        Action::Ensure(Changing { dry_run, target }) => (false, mode(dry_run), target),
        Action::Check(target) => (false, Mode::Check, target),
        Action::Remove(Changing { dry_run, target }) => (true, mode(dry_run), target),
    };
    let settings = Sources::new(target.settings.clone(), env::vars_os())?.load_for_openstack()?.settings;
    super::block_on(async {
        let mut wrong = 0;
        for group in &settings.groups {
            let Some(openstack) = &group.openstack else { continue };
            let wanted = Wanted::new(group, target.members(group), settings.peer_port);
            let mut cloud = openstack::connect(&openstack.access)
                .await
                .map_err(unwrap_config_error)?
                .ok_or_else(openstack::none_found)?;
            let mut report = Report::default();
            let pass = Pass::new(&mut cloud, mode, &mut report);
            let outcome = if removing { pass.remove(&wanted).await } else { pass.ensure(&wanted).await };
            print(&report);
            outcome.map_err(unwrap_config_error)?;
            wrong += report.entries.iter().filter(|entry| entry.is_wrong()).count();
        }
        let pieces = if wrong == 1 { "1 piece is".into() } else { format!("{wrong} pieces are") };
        match mode {
            _ if wrong == 0 => Ok(()),
            Mode::Check => bail!("{pieces} missing or wrong\n  `vipd openstack ensure` makes what is missing."),
            Mode::DryRun | Mode::Apply => bail!("{pieces} still wrong"),
        }
    })
}

impl Target {
    fn members(&self, group: &Group) -> Members {
        if self.port.is_empty() && self.server.is_empty() && self.network.is_none() {
            return Members::ThisNode(link_settings(group));
        }
        Members::Named { ports: self.port.clone(), servers: self.server.clone(), network: self.network.clone() }
    }
}

/// A bare [`ConfigError`] gives the exit code of bad settings.
fn unwrap_config_error(error: Error) -> anyhow::Error {
    match error {
        Error::ConfigError(error) | Error::NotAMember(error) => anyhow::Error::new::<ConfigError>(error),
        other => other.into(),
    }
}

/// A closed pipe must not hide a failure, so it is not an error here.
fn print(report: &Report) {
    let mut out = anstream::stdout();
    for entry in &report.entries {
        let (label, colour) = match entry.state {
            State::Fine => ("ok", AnsiColor::Green),
            State::Changed => ("changed", AnsiColor::Cyan),
            State::Planned => ("would", AnsiColor::Cyan),
            State::Kept => ("kept", AnsiColor::Yellow),
            State::Doubtful => ("warning", AnsiColor::Yellow),
            State::Missing => ("missing", AnsiColor::Red),
            State::Failed => ("failed", AnsiColor::Red),
        };
        let style = colour.on_default();
        let advice = entry.advice.as_ref().map(|advice| format!("\n{:9}{advice}", "")).unwrap_or_default();
        let _ = writeln!(out, "{style}{label:8}{style:#} {}{advice}", entry.text);
    }
}
