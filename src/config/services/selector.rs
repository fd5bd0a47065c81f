//! Label selectors, written as for `kubectl --selector`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kube::core::{Expression, SelectorExt};

const MAX_BYTES: usize = 16 << 10;
const FORMS: &str = "Write a selector as for kubectl, such as rack=a, tier!=web, zone in (a,b), gpu or !gpu. \
                     A comma between them means that all must hold.";

pub type Labels = BTreeMap<String, String>;

/// One or more selectors, of which any must match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector(Vec<kube::core::Selector>);

impl Selector {
    /// Empty text matches everything.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("It has {} bytes, and the most is {MAX_BYTES}.", text.len()));
        }
        let mut is_in_brackets = false;
        let terms = text.split(|letter| {
            is_in_brackets = letter == '(' || is_in_brackets && letter != ')';
            letter == ',' && !is_in_brackets
        });
        let terms = terms.filter(|_| !text.trim().is_empty());
        let all: Option<kube::core::Selector> = terms.map(expression).collect();
        Ok(Self(vec![all.ok_or(FORMS)?]))
    }

    /// Returns `None` if there are none.
    pub fn any_of(selectors: Vec<Self>) -> Option<Self> {
        (!selectors.is_empty()).then(|| Self(selectors.into_iter().flat_map(|selector| selector.0).collect()))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().any(|selector| selector.matches(labels))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&Vec::from_iter(self.0.iter().map(ToString::to_string)).join(" or "))
    }
}

fn expression(term: &str) -> Option<Expression> {
    let term = term.trim();
    if let Some((head, list)) = term.split_once('(') {
        let values: BTreeSet<String> = list.strip_suffix(')')?.split(',').map(value).collect::<Option<_>>()?;
        return match head.trim_end().split_once(char::is_whitespace).map(|(name, word)| (name, word.trim()))? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(text)?));
    }
    match (term.split_once("==").or(term.split_once('=')), term.strip_prefix('!')) {
        (Some((name, text)), _) => Some(Expression::Equal(key(name)?, value(text)?)),
        (None, Some(name)) => Some(Expression::DoesNotExist(key(name)?)),
        (None, None) => Some(Expression::Exists(key(term)?)),
    }
}

fn key(text: &str) -> Option<String> {
    let text = text.trim();
    text.splitn(2, '/').all(|part| !part.is_empty() && is_word(part)).then(|| text.to_owned())
}

fn value(text: &str) -> Option<String> {
    is_word(text.trim()).then(|| text.trim().to_owned())
}

fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}
