//! Looks settings up through the layers, and remembers which were read.
//!
//! The settings that were read are the ones in effect. `--dry-run` prints them, and any other causes a warning.

use std::cell::RefCell;
use std::fmt::Write;

use super::error::{ConfigError, quoted};
use super::keys::{self, Key, Shape};
use super::layer::{Entry, Layer, Origin};
use super::yaml::{self, Node};
use super::{Secret, parse, read};

pub struct Values<'a> {
    /// The first layer that has a key wins.
    layers: Vec<&'a Layer>,
    read: RefCell<Vec<Entry>>,
}

impl<'a> Values<'a> {
    pub fn new(layers: impl IntoIterator<Item = &'a Layer>) -> Self {
        Self { layers: layers.into_iter().collect(), read: RefCell::default() }
    }

    fn entry(&self, key: &Key) -> Option<&Entry> {
        self.layers.iter().find_map(|layer| layer.get(key)).filter(|entry| !entry.items.is_empty())
    }

    pub fn is_set(&self, key: &Key) -> bool {
        self.entry(key).is_some()
    }

    /// The setting as the user wrote it, for a message.
    pub fn spelling(&self, key: &Key) -> String {
        self.entry(key).map_or_else(|| format!("--{}", key.name), Entry::to_string)
    }

    /// Every item of a setting, with a default that depends on other settings.
    pub fn list_or<T>(
        &self,
        key: &'static Key,
        default: Option<&str>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, ConfigError> {
        let entry = self.entry(key).cloned().unwrap_or_else(|| Entry::new(key, default, Origin::Default));
        entry.check_size()?;
        let parse_item = |(index, item): (usize, &String)| {
            parse(item).map_err(|why| {
                // A password with a comma or a space has been split, so any item up to the last `@` may be part of it.
                let login_end = entry.items.iter().rposition(|item| item.contains('@')).filter(|end| *end >= index);
                let (shown, why) = match login_end.filter(|_| key.shape == Shape::List) {
                    Some(end) => (entry.items[..=end].join(","), parse(&entry.items[end]).err().unwrap_or(why)),
                    None => (item.clone(), why),
                };
                ConfigError::new(format!("{entry} cannot be {}", quoted(&shown))).note(why)
            })
        };
        let parsed = entry.items.iter().enumerate().map(parse_item).collect();
        self.read.borrow_mut().push(entry);
        parsed
    }

    pub fn list<T>(&self, key: &'static Key, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, ConfigError> {
        self.list_or(key, key.default, parse)
    }

    pub fn optional<T>(
        &self,
        key: &'static Key,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        Ok(self.list(key, parse)?.pop())
    }

    pub fn get_or<T>(
        &self,
        key: &'static Key,
        default: Option<&str>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, ConfigError> {
        self.list_or(key, default, parse)?.pop().ok_or_else(|| {
            ConfigError::new(format!("--{} is missing", key.name))
                .note(format!("Add --{} {}", key.name, key.placeholder))
        })
    }

    /// Reads a setting that has a default, or is required.
    pub fn get<T>(&self, key: &'static Key, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, ConfigError> {
        self.get_or(key, key.default, parse)
    }

    /// Reads each item of a setting whose value is a YAML list.
    pub fn yaml<T>(
        &self,
        key: &'static Key,
        read: impl Fn(&Node) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        let (text, spelling) = (self.optional(key, |text| Ok(text.to_owned()))?, self.spelling(key));
        let list = yaml::parse_one(&spelling, &text.unwrap_or_default())?;
        list.iter().flat_map(Node::items).map(|node| read(node).map_err(|error| error.within(&spelling))).collect()
    }

    pub fn switch(&self, key: &'static Key) -> Result<bool, ConfigError> {
        Ok(self.optional(key, parse::boolean)?.unwrap_or(false))
    }

    /// The contents of a password's file, or what a layer holds in its place.
    pub fn password(&self, path: &str) -> Result<Secret, String> {
        let held = self.layers.iter().flat_map(|layer| &layer.passwords).find(|(name, _)| name == path);
        held.map_or_else(|| read::password(path.as_ref()), |(_, password)| Ok(password.clone()))
    }

    pub fn was_read(&self, key: &Key) -> bool {
        self.read.borrow().iter().any(|entry| entry.key == key)
    }

    /// The settings in effect as lines of YAML, each with where it came from.
    pub fn describe(&self) -> Vec<String> {
        let read = self.read.borrow();
        let in_order = keys::all().filter_map(|key| read.iter().find(|entry| entry.key == key));
        in_order.filter(|entry| !entry.items.is_empty() && *entry.key != keys::CONFIG).map(describe).collect()
    }

    /// A line of YAML with no value for each setting of `top` that these layers cancel.
    pub fn cancellations(&self, top: &Self) -> Vec<String> {
        let is_cancelled = |key: &&Key| top.is_set(key) && top.was_read(key) && !self.is_set(key);
        let has_default = |key: &Key| self.read.borrow().iter().any(|it| it.key == key && !it.items.is_empty());
        keys::all().filter(is_cancelled).filter(|key| !has_default(key)).map(|key| format!("{}:", key.name)).collect()
    }
}

fn describe(entry: &Entry) -> String {
    let is_json =
        |item: &str| entry.key.placeholder == keys::YAML && serde_json::from_str::<serde_json::Value>(item).is_ok();
    let items = entry
        .items
        .iter()
        .map(|item| if is_json(item) { item.replace('\n', " ") } else { scalar(item) })
        .collect::<Vec<_>>()
        .join(", ");
    let mut line = match entry.key.shape {
        Shape::Switch => format!("{}: {}", entry.key.name, parse::boolean(&items) == Ok(true)),
        Shape::One | Shape::Texts if entry.items.len() == 1 => format!("{}: {items}", entry.key.name),
        Shape::One | Shape::List | Shape::Files | Shape::Texts => format!("{}: [{items}]", entry.key.name),
    };
    let _ = match entry.origin {
        Origin::Default => write!(line, "  # default"),
        Origin::Flag | Origin::Variable | Origin::KubeVip(_) => write!(line, "  # {entry}"),
        Origin::File { .. } => Ok(()),
    };
    line
}

/// Text as a YAML scalar that reads back the same.
fn scalar(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "./-_".contains(letter))
        && !text.starts_with('-')
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}
