//! kube-vip's settings, translated into vipd's. Its names appear here and nowhere else.
//!
//! `input` reads an [`Invocation`] as kube-vip would, `table` says what becomes of each setting, and
//! [`translate`] makes a [`Layer`](super::Layer) of native ones, which is then validated like any other.

#[cfg(test)]
mod coverage;
mod generator;
mod input;
mod manifest;
mod routed;
mod services;
pub(super) mod table;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeMap;
use std::{env, fs};

pub use generator::{Generation, is_flag, takes_value};
pub use translate::translate;

/// All that `kube-vip manager` is started with.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// What follows `manager`.
    pub arguments: Vec<String>,
    /// If a name is repeated, the last value counts.
    pub variables: Vec<(String, String)>,
    /// The namespace of the pod's service account. A static pod has none.
    pub namespace: Option<String>,
    /// This Node's annotations, once they have been read for the setting `annotation`.
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Invocation {
    pub fn of_this_process(arguments: Vec<String>) -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let namespace = fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace").ok();
        Self {
            arguments,
            variables: env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
            namespace: namespace.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()),
            annotations: None,
        }
    }

    /// An empty variable is unset.
    fn variable(&self, name: &str) -> Option<&str> {
        let (_, value) = self.variables.iter().rfind(|(known, _)| known == name)?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }
}
