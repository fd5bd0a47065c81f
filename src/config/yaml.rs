//! Reads YAML into a tree that keeps each scalar as it was typed, and its line.
//!
//! Which type a value has is for its setting to say, so `interface: no` names a link and `node-name: 010` a node.

use std::collections::HashMap;
use std::path::Path;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::error::{ConfigError, quoted};
use super::read;

const MAX_DEPTH: usize = 32;
const NOT_A_COMMENT: &str =
    "In YAML a comment starts with #, not with !. If the ! belongs to a value, put that in quotes.";
/// The most that a file may grow to when its aliases are expanded, in rough bytes.
const MAX_WEIGHT: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Each node has the line of its key.
    Map(Vec<(String, Node)>),
}

impl Node {
    /// What these keys, joined by dots, lead to.
    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, wanted| match &node.value {
            Value::Map(pairs) => pairs.iter().find(|(key, _)| key == wanted).map(|(_, node)| node),
            _ => None,
        })
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        self.at(path)?.as_text()
    }

    /// Empty if there is no list there.
    pub fn list(&self, path: &str) -> &[Self] {
        if let Some(Self { value: Value::List(nodes), .. }) = self.at(path) { nodes } else { &[] }
    }

    /// The items of a list. Anything else is a list of one.
    pub fn items(&self) -> &[Self] {
        if let Value::List(nodes) = &self.value { nodes } else { std::slice::from_ref(self) }
    }

    /// JSON, which reads back as the same YAML.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Text(text) => text.as_str().into(),
            Value::List(nodes) => nodes.iter().map(Self::to_json).collect(),
            Value::Map(pairs) => pairs.iter().map(|(key, node)| (key.as_str(), node.to_json())).collect(),
        }
    }

    /// Its rough size in bytes, and its depth.
    fn measure(&self) -> (usize, usize) {
        let add = |(weight, depth): (usize, usize), key: &str, node: &Node| {
            let inner = node.measure();
            (weight + key.len() + inner.0, depth.max(inner.1 + 1))
        };
        let own = (size_of::<Self>(), 0);
        match &self.value {
            Value::Null => own,
            Value::Text(text) => (own.0 + text.len(), 0),
            Value::List(nodes) => nodes.iter().fold(own, |sum, node| add(sum, "", node)),
            Value::Map(pairs) => pairs.iter().fold(own, |sum, (key, node)| add(sum, key, node)),
        }
    }
}

/// Returns the documents of a file, without the empty ones.
pub fn load(path: &Path) -> Result<Vec<Node>, ConfigError> {
    let text = read::text(path).map_err(|why| ConfigError::new(format!("cannot read {}", path.display())).note(why))?;
    parse(path, &text)
}

/// Like [`load`], for text that has been read already. Errors call it `name`.
pub fn parse(name: &Path, text: &str) -> Result<Vec<Node>, ConfigError> {
    documents(text).map_err(|SyntaxError { line, why }| {
        ConfigError::new(format!("{} is not valid YAML at line {line}", name.display())).note(why)
    })
}

/// Like [`parse`], for text that has one document, or none.
pub fn parse_one(name: &str, text: &str) -> Result<Option<Node>, ConfigError> {
    let mut documents = parse(name.as_ref(), text)?;
    match documents.get(1) {
        Some(second) => Err(ConfigError::new(format!("{name} has a second YAML document at line {}", second.line))
            .note("Remove the `---`.")),
        None => Ok(documents.pop()),
    }
}

struct SyntaxError {
    line: usize,
    why: String,
}

fn error_at(line: usize, why: impl Into<String>) -> SyntaxError {
    SyntaxError { line, why: why.into() }
}

/// A comment in keepalived's style makes the parser fail on its line, or on the next.
fn syntax_error(text: &str, line: usize, why: impl Into<String>) -> SyntaxError {
    let mut suspects = (1..).zip(text.lines()).skip(line.saturating_sub(2)).take(2);
    match suspects.find(|(_, text)| text.trim_start().starts_with('!')) {
        Some((line, _)) => error_at(line, NOT_A_COMMENT),
        None => error_at(line, why),
    }
}

/// A list or a map whose end has not been read yet.
struct Open {
    anchor: usize,
    line: usize,
    nodes: Vec<Node>,
}

fn documents(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let mut documents = Vec::new();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut weight = 0;
    for next in Parser::new_from_str(text) {
        let (event, span) = next.map_err(|error| syntax_error(text, error.marker().line(), error.info()))?;
        let line = span.start.line();
        // To YAML, `! priority: 150` is a setting with a tag, while its writer meant to turn it off.
        if event.tag().is_some_and(|tag| tag.to_string().starts_with('!')) {
            return Err(error_at(line, NOT_A_COMMENT));
        }
        let anchor = event.anchor_id().unwrap_or(0);
        let too_deep = || error_at(line, format!("It is nested more than {MAX_DEPTH} deep."));
        let (anchor, node) = match event {
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() == MAX_DEPTH => return Err(too_deep()),
            Event::SequenceStart(..) | Event::MappingStart(..) => {
                open.push(Open { anchor, line, nodes: Vec::new() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { anchor, line, nodes }) = open.pop() else { continue };
                let value = if event == Event::SequenceEnd { Value::List(nodes) } else { map(nodes)? };
                (anchor, Node { line, value })
            }
            Event::Scalar(text, ScalarStyle::Plain, ..) if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") => {
                (anchor, Node { line, value: Value::Null })
            }
            Event::Scalar(text, ..) => (anchor, Node { line, value: Value::Text(text.into_owned()) }),
            Event::Alias(anchor) => {
                let node = anchors.get(&anchor).ok_or_else(|| error_at(line, "An alias refers to itself."))?;
                let (size, depth) = node.measure();
                weight += size;
                if open.len() + depth > MAX_DEPTH {
                    return Err(too_deep());
                }
                (0, node.clone())
            }
            _ => continue,
        };
        if anchor != 0 {
            weight += node.measure().0;
            anchors.insert(anchor, node.clone());
        }
        if weight > MAX_WEIGHT {
            return Err(error_at(line, format!("Its aliases expand to more than {} MiB.", MAX_WEIGHT >> 20)));
        }
        match open.last_mut() {
            Some(parent) => parent.nodes.push(node),
            None if matches!(node.value, Value::Null) => {}
            None => documents.push(node),
        }
    }
    Ok(documents)
}

/// Pairs keys with values, and expands `<<`.
fn map(nodes: Vec<Node>) -> Result<Value, SyntaxError> {
    let (mut pairs, mut merged, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
    let mut nodes = nodes.into_iter();
    while let (Some(Node { line, value: key }), Some(Node { value, .. })) = (nodes.next(), nodes.next()) {
        let Value::Text(key) = key else { return Err(error_at(line, "A key must be plain text.")) };
        match (key.as_str(), value) {
            ("<<", Value::List(maps)) => merged.extend(maps),
            ("<<", value) => merged.push(Node { line, value }),
            (_, value) => {
                if let Some(first) = lines.insert(key.clone(), line) {
                    return Err(error_at(line, format!("The key {} is on line {first} too. Keep one.", quoted(&key))));
                }
                pairs.push((key, Node { line, value }));
            }
        }
    }
    for node in merged {
        let Value::Map(more) = node.value else { return Err(error_at(node.line, "Only maps can be merged.")) };
        pairs.extend(more.into_iter().filter(|(key, node)| lines.insert(key.clone(), node.line).is_none()));
    }
    Ok(Value::Map(pairs))
}
