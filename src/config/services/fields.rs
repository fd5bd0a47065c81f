//! Reads the keys of one YAML map, such as a pool, with errors that say where the mistake is.

use std::fmt::Display;

use super::Selector;
use crate::config::error::{ConfigError, nearest, quoted};
use crate::config::yaml::{Node, Value};

/// Reads the name of a pool, a router or a password.
pub fn name(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("Choose a name.".into()) } else { crate::config::parse::word(253)(text) }
}

pub struct Fields<'a> {
    map: &'a Node,
    /// What errors call the map, such as `pool "dmz"`.
    what: String,
}

impl<'a> Fields<'a> {
    /// `kind` is a noun, such as `pool`. A key that is not among `keys` is an error.
    pub fn of(map: &'a Node, kind: &str, keys: &[&str]) -> Result<Self, ConfigError> {
        let what = map.text("name").map_or_else(|| kind.to_owned(), |name| format!("{kind} {}", quoted(name)));
        let fields = Self { map, what };
        let all_keys = || format!("The keys are {}.", keys.join(", "));
        let Value::Map(pairs) = &map.value else {
            let fix = "Write each as a key, a colon, a space and a value.";
            return Err(fields.error(map, "expected settings").note(fix).note(all_keys()));
        };
        let Some((name, node)) = pairs.iter().find(|(name, _)| !keys.contains(&name.as_str())) else {
            return Ok(fields);
        };
        let fix = nearest(name, keys).map_or_else(all_keys, |guess| format!("Did you mean `{guess}`?"));
        Err(fields.error(node, format!("unknown key {}", quoted(name))).note(fix))
    }

    /// Text that is all on one line, as in a flag, needs no line number.
    pub fn error(&self, node: &Node, what: impl Display) -> ConfigError {
        let line = if node.line > 1 { format!(" (line {})", node.line) } else { String::new() };
        ConfigError::new(format!("{}: {what}{line}", self.what))
    }

    /// A key with no value counts as absent.
    pub fn node(&self, key: &str) -> Option<&'a Node> {
        self.map.at(key).filter(|node| !matches!(node.value, Value::Null))
    }

    /// The items of a list. Anything else is a list of one.
    pub fn items(&self, key: &str) -> &'a [Node] {
        self.node(key).map_or(&[], Node::items)
    }

    pub fn optional<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, ConfigError> {
        self.node(key).map(|node| self.parse(key, node, self.text(key, node)?, &parse)).transpose()
    }

    pub fn required<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, ConfigError> {
        self.optional(key, parse)?.ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> ConfigError {
        self.error(self.map, format!("{key} is missing")).note(format!("Add `{key}:` and its value."))
    }

    /// A list, or text with commas.
    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, ConfigError> {
        let mut list = Vec::new();
        for node in self.items(key) {
            for text in self.text(key, node)?.split(',').filter(|text| !text.trim().is_empty()) {
                list.push(self.parse(key, node, text, &parse)?);
            }
        }
        Ok(list)
    }

    /// A selector, or a list of them of which any must match.
    pub fn selector(&self, key: &str) -> Result<Option<Selector>, ConfigError> {
        let read = |node: &'a Node| {
            // A key with no value is refused, as it would otherwise select everything.
            let text = node.as_text().ok_or_else(|| {
                self.error(node, format!("{key} takes a selector or a list of them"))
                    .note("Write it in quotes, as for kubectl: \"rack=a,!gpu\"")
            })?;
            self.parse(key, node, text, Selector::parse)
        };
        let nodes = self.map.at(key).map_or(&[][..], Node::items);
        Ok(Selector::any_of(nodes.iter().map(read).collect::<Result<_, _>>()?))
    }

    fn text(&self, key: &str, node: &'a Node) -> Result<&'a str, ConfigError> {
        let fix = "Write plain text, in quotes if it has brackets or `: `, or ends in a colon.";
        node.as_text().ok_or_else(|| self.error(node, format!("{key} has the wrong form")).note(fix))
    }

    fn parse<T>(
        &self,
        key: &str,
        node: &Node,
        text: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, ConfigError> {
        parse(text.trim()).map_err(|why| self.error(node, format!("{key} cannot be {}", quoted(text.trim()))).note(why))
    }
}
