//! The commands that a group runs when this node's state changes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::keys::*;
use super::options::Options;
use super::values::Values;
use super::{Command, ConfigError, command, parse};

/// What may stand in front of a hook's command.
pub(super) const OPTIONS: &[&str] = &["user"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub kind: HookKind,
    pub command: Command,
    pub timeout: Duration,
}

/// When a hook runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HookKind {
    /// When the node gains or loses the VIP.
    Change,
    Holder,
    Standby,
    Fault,
    Stop,
    /// In each of the four states, with keepalived's arguments.
    Notify,
}

impl HookKind {
    /// In the order in which they run for one change.
    pub(super) const ALL: [Self; 6] =
        [Self::Change, Self::Holder, Self::Standby, Self::Fault, Self::Stop, Self::Notify];

    pub(super) fn key(self) -> &'static Key {
        match self {
            Self::Change => &ON_CHANGE,
            Self::Holder => &ON_HOLDER,
            Self::Standby => &ON_STANDBY,
            Self::Fault => &ON_FAULT,
            Self::Stop => &ON_STOP,
            Self::Notify => &NOTIFY,
        }
    }

    /// The setting's name.
    pub fn name(self) -> &'static str {
        self.key().name
    }
}

pub fn build(values: &Values) -> Result<Vec<Hook>, ConfigError> {
    let mut hooks = Vec::new();
    for kind in HookKind::ALL {
        let Some(command) = values.optional(kind.key(), written)? else { continue };
        let timeouts = Duration::from_millis(10)..=Duration::from_secs(3600);
        let timeout = values.get(&ON_CHANGE_TIMEOUT, parse::duration(timeouts))?;
        hooks.push(Hook { kind, command: command::with_default_user(command, values)?, timeout });
    }
    Ok(hooks)
}

fn written(text: &str) -> Result<Command, String> {
    let (options, text) = Options::split(text, OPTIONS)?;
    Ok(Command { user: options.get("user", command::user)?, ..command::parse(text)? })
}
