//! The tree of a `keepalived.conf`. Each statement remembers whether it was used, so that none is dropped in silence.

use std::cell::Cell;
use std::time::Duration;

use super::lines::Line;
use super::words::{self, Word};
use crate::config::translation::Place;
use crate::config::{ConfigError, parse, quoted};

const MAX_DEPTH: usize = 16;
/// What follows these keywords is a password, and is dropped as the line is read.
const SECRET_KEYWORDS: [&str; 2] = ["auth_pass", "key"];

/// A keyword, its arguments, and perhaps a block in braces. In a list, such as `virtual_ipaddress`, each item is one.
pub struct Statement {
    pub place: Place,
    pub keyword: String,
    pub arguments: Vec<String>,
    pub block: Vec<Statement>,
    is_used: Cell<bool>,
}

impl Statement {
    fn new(place: &Place, keyword: String) -> Self {
        Self { place: place.clone(), keyword, arguments: Vec::new(), block: Vec::new(), is_used: Cell::new(false) }
    }

    /// A statement whose block is the whole file.
    pub fn root(start: &Place, lines: &[Line]) -> Result<Self, ConfigError> {
        let mut current = Self::new(start, String::new());
        let mut enclosing = Vec::new();
        for Line { place, text } in lines {
            let mut starts_statement = true;
            for Word { text, is_quoted } in tokens(place, text)? {
                let is_brace = !is_quoted && matches!(text.as_str(), "{" | "}");
                match current.block.last_mut() {
                    Some(last) if !is_brace && !starts_statement => last.arguments.push(text),
                    _ if !is_brace => current.block.push(Self::new(place, text)),
                    _ if text == "{" => {
                        let Some(opened) = current.block.pop().filter(|_| enclosing.len() < MAX_DEPTH) else {
                            return Err(place.error("this { is out of place").note("Check the braces above it."));
                        };
                        enclosing.push(std::mem::replace(&mut current, opened));
                    }
                    // keepalived passes over a brace that closes nothing.
                    _ => {
                        if let Some(outer) = enclosing.pop() {
                            let closed = std::mem::replace(&mut current, outer);
                            current.block.push(closed);
                        }
                    }
                }
                starts_statement = is_brace;
            }
        }
        match enclosing.is_empty() {
            true => Ok(current),
            false => Err(current.place.error("the block that starts here does not end").note("Add its }.")),
        }
    }

    /// The statements of its block that have this keyword. They count as used.
    pub fn all(&self, keyword: &str) -> Vec<&Self> {
        let found = Vec::from_iter(self.block.iter().filter(|statement| statement.keyword == keyword));
        found.iter().for_each(|statement| statement.is_used.set(true));
        found
    }

    /// The last of them, which is the one that keepalived obeys.
    pub fn get(&self, keyword: &str) -> Option<&Self> {
        self.all(keyword).pop()
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.get(keyword).is_some()
    }

    /// The items of the lists that have this keyword.
    pub fn items(&self, keyword: &str) -> Vec<&Self> {
        let items = Vec::from_iter(self.all(keyword).into_iter().flat_map(|list| &list.block));
        items.iter().for_each(|item| item.is_used.set(true));
        items
    }

    /// The outermost statements under this one that nothing has used.
    pub fn unused(&self) -> Vec<&Self> {
        self.block.iter().flat_map(|inner| if inner.is_used.get() { inner.unused() } else { vec![inner] }).collect()
    }

    /// Counts everything under this statement as used.
    pub fn use_all(&self) {
        self.is_used.set(true);
        self.block.iter().for_each(Self::use_all);
    }

    /// The first argument, which is the name of a block or the value of a setting.
    pub fn name(&self) -> &str {
        self.arguments.first().map_or("", String::as_str)
    }

    pub fn is_off(&self) -> bool {
        matches!(self.name(), "0" | "off" | "false" | "no")
    }

    pub fn has_argument(&self, word: &str) -> bool {
        self.arguments.iter().any(|argument| argument == word)
    }

    /// The argument that follows this one, such as the link after `dev`.
    pub fn argument_after(&self, word: &str) -> Option<&str> {
        self.arguments.iter().skip_while(|argument| *argument != word).nth(1).map(String::as_str)
    }

    /// The value of a setting in its block.
    pub fn value<T>(&self, keyword: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, ConfigError> {
        self.get(keyword).map(|setting| setting.parse(keyword, setting.name(), parse)).transpose()
    }

    /// Parses one of this statement's words. An error calls it `what`.
    pub fn parse<T>(
        &self,
        what: &str,
        word: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, ConfigError> {
        parse(word).map_err(|why| self.place.error(format!("{what} cannot be {}", quoted(word))).note(why))
    }
}

/// A time in seconds, which may have a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = time.filter(|time| *time <= parse::DAY).ok_or("Write a number of seconds, up to a day.")?;
    Ok(Duration::from_millis((time.as_secs_f64() * 1000.0).round() as u64))
}

/// The words of a line, with a brace that touches the last one, as in `VI_1{`, made a word of its own.
fn tokens(place: &Place, line: &str) -> Result<Vec<Word>, ConfigError> {
    let plain = |text: &str| Word { text: text.to_owned(), is_quoted: false };
    let typed = Vec::from_iter(line.split_whitespace());
    let follows_block_start = |at: usize| at == 0 || typed[at - 1].ends_with('{') || typed[0].starts_with("auth");
    if let Some(at) = (0..typed.len()).find(|at| SECRET_KEYWORDS.contains(&typed[*at]) && follows_block_start(*at)) {
        let closing = typed[at + 1..].iter().skip(1).filter(|word| **word == "}");
        return Ok(typed[..=at].iter().chain(closing).map(|word| plain(word)).collect());
    }
    let mut words = words::of_line(line).ok_or_else(|| place.error("a quote is not closed").note("Close it."))?;
    if words.iter().any(|word| !word.is_quoted && (word.text.contains("{{") || word.text.contains("{%"))) {
        return Err(place.error("this is a template").note("Translate the file as it is on the node, filled in."));
    }
    if let Some(last) =
        words.last_mut().filter(|last| !last.is_quoted && last.text.len() > 1 && last.text.ends_with('{'))
    {
        last.text.pop();
        words.push(plain("{"));
    }
    Ok(words)
}
