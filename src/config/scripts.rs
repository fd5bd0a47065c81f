//! The part of the settings that `vipd scripts` reads: the commands that have a user.

use std::path::PathBuf;

use super::file::File;
use super::keys::*;
use super::values::Values;
use super::{Command, ConfigError, HookKind, Sources, checks, hooks, load, parse};

#[derive(Debug, Default)]
pub struct Scripts {
    pub node_name: String,
    pub scripts: Vec<Script>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Script {
    pub command: Command,
    /// `None` for a check.
    pub hook: Option<HookKind>,
    /// The group's name, if the settings give it one.
    pub group: Option<String>,
}

impl Sources {
    /// The file of `--config`.
    pub fn file(&self) -> Result<Option<PathBuf>, ConfigError> {
        Values::new([&self.flags, &self.variables]).optional(&CONFIG, parse::path)
    }

    /// `text` is what [`Self::file`] holds. Unlike [`Self::load`], this opens no file and looks up no name.
    pub fn scripts(&self, text: &str) -> Result<Scripts, ConfigError> {
        let file = self.file()?.map(|path| File::parse(&path, text)).transpose()?.unwrap_or_default();
        let with = |group| Values::new([&self.flags, &self.variables, group, &file.top]);
        let groups = if file.groups.is_empty() { std::slice::from_ref(&file.top) } else { &file.groups };
        let mut scripts = Vec::new();
        for values in groups.iter().map(with) {
            let group = values.optional(&NAME, parse::word(63))?;
            let checks = checks::commands(&values)?.into_iter().map(|command| (command, None));
            let hooks = hooks::build(&values)?.into_iter().map(|hook| (hook.command, Some(hook.kind)));
            let with_a_user = checks.chain(hooks).filter(|(command, _)| command.user.is_some());
            scripts.extend(with_a_user.map(|(command, hook)| Script { command, hook, group: group.clone() }));
        }
        Ok(Scripts { node_name: load::node_name(&with(&file.top))?, scripts })
    }
}
