//! Lists in messages.

use std::fmt::Display;

/// The first `shown` items, apart by commas, and how many more there are.
pub fn list_some(items: &[impl Display], shown: usize) -> String {
    let first = Vec::from_iter(items.iter().take(shown).map(ToString::to_string)).join(", ");
    if items.len() > shown { format!("{first} and {} more", items.len() - shown) } else { first }
}
