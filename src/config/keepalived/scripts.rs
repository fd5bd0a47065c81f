//! Scripts, their users, and the `notify` hooks.

use serde::Serialize;

use super::statement::Statement;
use super::words;
use crate::config::ConfigError;
use crate::config::translation::{Remarks, is_default};

/// keepalived lets a hook run for ever. vipd runs hooks in order, so one that hangs must end some time.
const HOOK_TIMEOUT: &str = "5m";

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Hooks {
    #[serde(skip_serializing_if = "is_default")]
    on_holder: Option<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    on_standby: Option<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    on_fault: Option<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    on_stop: Option<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    notify: Option<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    on_change_timeout: Option<&'static str>,
}

#[derive(PartialEq, Serialize)]
#[serde(untagged)]
enum Hook {
    Command(String),
    WithUser { command: String, user: String },
}

impl Hooks {
    /// `owners` are an instance, or the instances of a sync group and then the group.
    pub fn read(owners: &[&Statement], remarks: &mut Remarks) -> Result<Self, ConfigError> {
        let mut hooks = Self {
            on_holder: hook("notify_master", owners, remarks)?,
            on_standby: hook("notify_backup", owners, remarks)?,
            on_fault: hook("notify_fault", owners, remarks)?,
            on_stop: hook("notify_stop", owners, remarks)?,
            notify: hook("notify", owners, remarks)?,
            on_change_timeout: None,
        };
        hooks.on_change_timeout = (!is_default(&hooks)).then_some(HOOK_TIMEOUT);
        Ok(hooks)
    }
}

/// A group has one hook of each kind, so a shell runs the scripts of a sync group in turn.
fn hook(keyword: &str, owners: &[&Statement], remarks: &mut Remarks) -> Result<Option<Hook>, ConfigError> {
    let names_its_owner = keyword == "notify" && owners.len() > 1;
    let (mut commands, mut common_user) = (Vec::new(), None);
    for owner in owners {
        let statements = owner.all(keyword);
        let Some((statement, repeats)) = statements.split_first() else { continue };
        for repeat in repeats {
            remarks.note(&repeat.place, format!("{keyword} is left out: keepalived runs only the first in a block."));
        }
        let Ok(user) = user(statement.arguments.get(1..).unwrap_or_default()) else {
            let why = "keepalived takes the word after the script for a user, and so ignores this line";
            remarks.note(&statement.place, format!("{keyword} is left out: {why}."));
            continue;
        };
        if *common_user.get_or_insert_with(|| user.clone()) != user {
            remarks.lose(&statement.place, keyword, "The sync group has such a script for another user already.");
            continue;
        }
        let mut command = command(statement, remarks)?;
        if names_its_owner {
            let kind = if owner.keyword == "vrrp_instance" { "INSTANCE" } else { "GROUP" };
            command += &format!(r#" {} "$3" "$4""#, join(statement, [kind, owner.name()])?);
        }
        if !commands.contains(&command) {
            commands.push(command);
        }
    }
    let command = match &commands[..] {
        [] => return Ok(None),
        [command] if !names_its_owner => command.clone(),
        _ => join(owners[0], ["sh", "-c", &commands.join("; "), "sh"])?,
    };
    Ok(Some(match common_user.flatten() {
        Some(user) => Hook::WithUser { command, user },
        None => Hook::Command(command),
    }))
}

/// The script that is this statement's first argument, as a command for vipd.
pub fn command(statement: &Statement, remarks: &mut Remarks) -> Result<String, ConfigError> {
    let Some(words) = words::of_command(statement.name()).filter(|words| !words.is_empty()) else {
        return Err(statement.place.error("the script is missing, or has an open quote").note("Name a program."));
    };
    // This is the one form that keepalived leaves to a shell.
    if words[0].starts_with(['<', '>']) {
        return join(statement, ["bash", "-c", statement.name()]);
    }
    if words.iter().any(|word| word.starts_with(['|', '&', ';', '<', '>']) || word.starts_with("2>")) {
        let text =
            "keepalived 2 runs no shell, so |, && and > are plain arguments here. For a shell, write sh -c '...'.";
        remarks.note(&statement.place, text);
    }
    join(statement, words.iter().map(String::as_str))
}

pub fn join<'a>(statement: &Statement, words: impl IntoIterator<Item = &'a str>) -> Result<String, ConfigError> {
    shlex::try_join(words).map_err(|_| statement.place.error("the script has a NUL byte").note("Remove it."))
}

/// Turns `USER [GROUP]` into `USER[:GROUP]`.
pub fn user(words: &[String]) -> Result<Option<String>, String> {
    let names =
        Vec::from_iter(words.iter().take(2).map(|name| name.trim_start_matches(':')).filter(|it| !it.is_empty()));
    match names.iter().flat_map(|name| name.chars()).all(|letter| letter.is_alphanumeric() || "-_.".contains(letter)) {
        true => Ok((!names.is_empty()).then(|| names.join(":"))),
        false => Err("Name a user, and perhaps a group.".into()),
    }
}

/// The user that a setting of this block names.
pub fn user_in(block: &Statement, keyword: &str) -> Result<Option<String>, ConfigError> {
    let setting = block.get(keyword);
    setting.map_or(Ok(None), |setting| setting.parse(keyword, setting.name(), |_| user(&setting.arguments)))
}
