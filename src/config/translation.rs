//! What `vipd translate` makes of another program's settings: a YAML file, and remarks on what differs.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::ConfigError;

#[derive(Debug)]
pub struct Translation {
    pub yaml: String,
    pub remarks: Remarks,
}

/// A line of the input.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: usize,
}

impl Place {
    pub fn error(&self, what: impl fmt::Display) -> ConfigError {
        ConfigError::new(format!("{self}: {what}"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file.display(), self.line)
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remark {
    pub place: Place,
    pub text: String,
}

/// Each list is in the order of the input. A remark names a setting, and never repeats a password.
#[derive(Debug, Default)]
pub struct Remarks {
    /// Settings whose effect the translation lacks.
    pub losses: BTreeSet<Remark>,
    /// What the user should know or do, though no effect is lost.
    pub notes: BTreeSet<Remark>,
}

impl Remarks {
    pub(super) fn lose(&mut self, place: &Place, setting: &str, why: &str) {
        self.losses.insert(Remark { place: place.clone(), text: format!("{setting} is not carried over. {why}") });
    }

    pub(super) fn note(&mut self, place: &Place, text: impl Into<String>) {
        self.notes.insert(Remark { place: place.clone(), text: text.into() });
    }
}

/// Long values stay on one line, so that a command can be read and copied.
pub(super) fn to_yaml(value: &impl Serialize) -> Result<String, ConfigError> {
    let options = serde_saphyr::ser_options! { compact_list_indent: false, folded_wrap_chars: 1 << 20 };
    serde_saphyr::to_string_with_options(value, options)
        .map_err(|error| ConfigError::new("cannot write the translation").note(error.to_string()))
}

/// For `skip_serializing_if`.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The error for a translation that vipd itself would not load.
pub(super) fn refused(error: &ConfigError) -> ConfigError {
    ConfigError::new(format!("vipd would refuse the translation: {error}"))
        .note("Change that setting in the input, and translate it again.")
}
