//! Settings as text, from one source: the flags, the variables, or a part of the file.

use std::ffi::OsString;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches};

use super::Secret;
use super::error::{ConfigError, nearest};
use super::keys::{self, Key, Scope, Shape};
use crate::election::MAX_VIPS;

/// Every group has its own copy of what it inherits, so these limit the memory that a file can need.
const MAX_GROUP_ITEMS: usize = 256;
const MAX_GROUP_BYTES: usize = 16 << 10;
const MAX_VIP_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default)]
pub struct Layer {
    pub(super) entries: Vec<Entry>,
    /// kube-vip has passwords among its settings, where vipd names files. Each of these replaces the file of its name.
    pub(super) passwords: Vec<(String, Secret)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub key: &'static Key,
    /// With no items, the entry cancels what a lower layer says.
    pub items: Vec<String>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Flag,
    Variable,
    File {
        path: Arc<Path>,
        line: usize,
    },
    /// Translated from the setting of kube-vip that has this name.
    KubeVip(String),
    Default,
}

impl Entry {
    pub fn new<'a>(key: &'static Key, texts: impl IntoIterator<Item = &'a str>, origin: Origin) -> Self {
        let separates = |letter: char| match key.shape {
            Shape::List => letter == ',' || letter.is_whitespace(),
            Shape::Files => letter == ',' && origin == Origin::Variable,
            Shape::Switch | Shape::One | Shape::Texts => false,
        };
        let items = texts.into_iter().flat_map(|text| text.split(separates)).map(str::trim);
        Self { key, items: items.filter(|item| !item.is_empty()).map(str::to_owned).collect(), origin }
    }

    /// Refuses a setting of a group that is far larger than any real one.
    pub fn check_size(&self) -> Result<(), ConfigError> {
        let (items, bytes) = (self.items.len(), self.items.iter().map(String::len).sum::<usize>());
        let (most_items, most_bytes) =
            if *self.key == keys::VIP { (MAX_VIPS, MAX_VIP_BYTES) } else { (MAX_GROUP_ITEMS, MAX_GROUP_BYTES) };
        match keys::scope(self.key) {
            Scope::Group if items > most_items => Err(ConfigError::new(format!("{self} has {items} values"))
                .note(format!("A group has at most {most_items} of them. Is it the right text?"))),
            Scope::Group if bytes > most_bytes => Err(ConfigError::new(format!("{self} has {bytes} bytes"))
                .note(format!("This setting of a group has at most {most_bytes}. Put a long command in a script."))),
            Scope::Group | Scope::Process => Ok(()),
        }
    }
}

/// Names the setting as the user wrote it.
impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Flag => write!(out, "--{}", self.key.name),
            Origin::Variable => out.write_str(&self.key.variable()),
            Origin::File { path, line } => write!(out, "{} ({}, line {line})", self.key.name, path.display()),
            Origin::KubeVip(spelling) => out.write_str(spelling),
            Origin::Default => write!(out, "the default --{}", self.key.name),
        }
    }
}

impl Layer {
    pub(super) fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key.name == key.name)
    }

    /// The flags that would give this layer, each with its value unless it is a switch that is on.
    pub fn flags(&self) -> impl Iterator<Item = (String, Option<&str>)> {
        let entries = keys::all().filter_map(|key| self.get(key));
        entries.flat_map(|Entry { key, items, .. }| {
            items.iter().map(|item| match (key.shape, item.as_str()) {
                (Shape::Switch, "true") => (format!("--{}", key.name), None),
                (Shape::Switch, _) => (format!("--{}={item}", key.name), None),
                (_, item) => (format!("--{}", key.name), Some(item)),
            })
        })
    }

    /// The files that [`Layer::flags`] names and that do not exist yet.
    pub fn password_files(&self) -> impl Iterator<Item = &str> {
        self.passwords.iter().map(|(path, _)| path.as_str())
    }

    /// Reads the `VIPD_*` variables. An empty one is unset, and an unknown one causes a warning.
    pub(super) fn from_variables(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let mut layer = Self::default();
        for (name, value) in variables {
            let name = name.to_string_lossy();
            if !name.starts_with("VIPD_") || describes_a_service(&name, &value.to_string_lossy()) {
                continue;
            }
            let Some(key) = keys::all().find(|key| key.variable() == name) else {
                let guess = nearest(&name["VIPD_".len()..], keys::all().map(|key| key.name));
                let guess = keys::all().find(|key| Some(key.name) == guess);
                let hint = guess.map(|key| format!(" Did you mean {}?", key.variable())).unwrap_or_default();
                warnings.push(format!("{name} is not a setting, and is ignored.{hint}"));
                continue;
            };
            let value = value.to_str().ok_or_else(|| ConfigError::new(format!("{name} is not UTF-8 text")))?;
            let entry = Entry::new(key, [value], Origin::Variable);
            if !entry.items.is_empty() {
                layer.entries.push(entry);
            }
        }
        Ok(layer)
    }
}

/// Kubernetes gives each pod variables for the Services of its namespace. One named `vipd-peer`, say,
/// yields `VIPD_PEER_SERVICE_HOST` and even `VIPD_PEER_PORT=udp://10.96.0.7:7446`.
fn describes_a_service(name: &str, value: &str) -> bool {
    let words: Vec<&str> = name.split('_').collect();
    let is_url = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    (name.ends_with("_PORT") && is_url)
        || words.windows(2).any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(|three| matches!(three, ["PORT", _, "TCP" | "UDP" | "SCTP"]))
}

fn flag(key: &'static Key) -> Arg {
    let help = match key.default {
        Some(default) => format!("{} [default: {default}]", key.help),
        None => key.help.to_owned(),
    };
    let flag = Arg::new(key.name).long(key.name).value_name(key.placeholder).help(help);
    let flag = if key.placeholder == "FILE" { flag.value_hint(clap::ValueHint::FilePath) } else { flag };
    match key.shape {
        Shape::Switch => flag.num_args(0..=1).require_equals(true).default_missing_value("true"),
        Shape::One if key.placeholder == keys::YAML => flag.allow_hyphen_values(true),
        Shape::One => flag.allow_negative_numbers(true),
        Shape::List => flag.num_args(1..).action(ArgAction::Append),
        Shape::Files | Shape::Texts => flag.action(ArgAction::Append),
    }
}

/// Flatten a `Layer` into a command to give it every setting as a flag.
impl clap::Args for Layer {
    fn augment_args(command: clap::Command) -> clap::Command {
        keys::SECTIONS.iter().fold(command, |command, section| {
            command.args(section.keys.iter().map(|key| flag(key).help_heading(section.title)))
        })
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Layer {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let entries = keys::all().filter_map(|key| {
            let texts = matches.get_many::<String>(key.name)?;
            Some(Entry::new(key, texts.map(String::as_str), Origin::Flag))
        });
        Ok(Self { entries: entries.collect(), ..Self::default() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
