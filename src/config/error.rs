//! Errors in settings, worded for the person who typed them.

use std::fmt;

/// What is wrong, then the cause and the fix on lines of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    what: String,
    notes: Vec<String>,
}

impl ConfigError {
    pub fn new(what: impl Into<String>) -> Self {
        Self { what: what.into(), notes: Vec::new() }
    }

    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    pub(super) fn in_group(self, name: &str) -> Self {
        self.within(format_args!("group {name}"))
    }

    /// Puts the place of the mistake in front.
    pub(super) fn within(self, place: impl fmt::Display) -> Self {
        Self { what: format!("{place}: {}", self.what), ..self }
    }

    /// The cause and the fix on one line, for an event or a status.
    pub fn one_line(&self) -> String {
        format!("{}. {}", self.what, self.notes.join(" ")).trim_end_matches([' ', '.']).to_owned()
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.what)?;
        self.notes.iter().try_for_each(|note| write!(out, "\n  {note}"))
    }
}

impl std::error::Error for ConfigError {}

/// The candidate that `typed` was most likely meant to be.
pub fn nearest<T: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = T>) -> Option<T> {
    let letters = |text: &str| -> String {
        text.chars().filter(char::is_ascii_alphanumeric).take(64).map(|letter| letter.to_ascii_lowercase()).collect()
    };
    let typed = letters(typed);
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&typed, &letters(name.as_ref())), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// A user's text as an error may repeat it: quoted, short, and without the password of a URL.
pub fn quoted(text: &str) -> String {
    const LONGEST: usize = 100;
    let shown = match text.rsplit_once('@') {
        Some((login, rest)) if login.contains(':') => format!("...@{rest}"),
        _ => text.to_owned(),
    };
    match shown.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &shown[..end]),
        None => format!("{shown:?}"),
    }
}
