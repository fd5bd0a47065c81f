//! `vipd holds`

use std::io::{self, Write};

use super::groups::Choice;
use crate::status::{GroupStatus, Role};

/// Tell a script whether this node holds the VIP: exit 0 if it does, 3 if not, and 1 if no daemon answers
#[derive(clap::Args)]
pub struct Arguments {
    /// Print nothing but errors
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    choice: Choice,
}

/// The answer "no". It has an exit code of its own, so that a script can tell it from a failure.
#[derive(Debug, thiserror::Error)]
#[error("this node does not hold the VIP")]
pub struct NotHolder;

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let group = super::block_on_sockets(async {
        let found = arguments.choice.find().await?;
        let unleased = found.unleased().next().filter(|_| found.groups.is_empty() && found.errors.is_empty());
        match unleased.map(|lease| lease.group.clone()) {
            Some(name) => Ok(GroupStatus { name, role: Role::Standby, ..GroupStatus::default() }),
            None => found.into_one_group(),
        }
    })?;
    let GroupStatus { name, role, holder, .. } = group;
    let answer = match holder {
        _ if role == Role::Holder => format!("this node holds {name}"),
        Some(holder) => format!("this node does not hold {name}: {} does", holder.name),
        None => format!("this node does not hold {name}"),
    };
    if !arguments.quiet {
        // The exit code is the answer, even if the pipe is closed.
        let _ = writeln!(io::stdout(), "{}", answer.replace(char::is_control, " "));
    }
    if role == Role::Holder { Ok(()) } else { Err(NotHolder.into()) }
}
