//! The options in front of a check or a hook, as in `fall=3 user=root exec:/usr/local/bin/check`.

use super::error::{nearest, quoted};

pub struct Options<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Options<'a> {
    /// Returns the leading `NAME=VALUE` words, and the text after them.
    pub fn split(mut text: &'a str, known: &[&'static str]) -> Result<(Self, &'a str), String> {
        let mut options = Vec::new();
        loop {
            let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            let is_a_name = |name: &str| name.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-');
            let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_a_name(name)) else {
                return Ok((Self(options), text));
            };
            if !known.contains(&name) {
                return Err(format!("There is no option {}. {}", quoted(name), hint(name, known)));
            }
            if options.iter().any(|(earlier, _)| *earlier == name) {
                return Err(format!("{name} is given twice. Keep one."));
            }
            options.push((name, value));
            text = rest.trim_start();
        }
    }

    pub fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
        let Some((_, value)) = self.0.iter().find(|(known, _)| *known == name) else { return Ok(None) };
        parse(value).map(Some).map_err(|why| format!("{name} cannot be {}. {why}", quoted(value)))
    }
}

/// What to write in place of an unknown name.
pub fn hint(unknown: &str, known: &[&'static str]) -> String {
    match nearest(unknown, known.iter().copied()) {
        Some(guess) => format!("Did you mean {guess}?"),
        None => format!("Choose from: {}.", known.join(", ")),
    }
}
