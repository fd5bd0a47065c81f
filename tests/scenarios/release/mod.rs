//! What the last release offers must go on working, and its nodes must work beside ours.
//!
//! The files in `tests/data/release/pinned` were recorded from that release. This build may add to them, and may take
//! nothing away. `docs/internals/testing.md` says how to record them again.

mod beside_release;
mod command_line;
mod deploy;
#[cfg(feature = "etcd")]
mod on_etcd;
mod on_kubernetes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::Value;

use crate::lab::*;

type Lines = BTreeSet<String>;

fn data_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/release").join(name)
}

/// Waits until `observe` gives every line of the pinned file. With `LAB_PIN` set, it writes the file first.
#[track_caller]
fn assert_pinned(name: &str, mut observe: impl FnMut() -> Lines) {
    let path = data_path(&format!("pinned/{name}.txt"));
    if env::var_os("LAB_PIN").is_some() {
        fs::write(&path, String::from_iter(observe().into_iter().map(|line| line + "\n"))).unwrap();
    }
    let pinned = Lines::from_iter(fs::read_to_string(&path).unwrap().lines().map(String::from));
    assert!(!pinned.is_empty(), "{} is empty", path.display());
    let start = Instant::now();
    loop {
        let observed = observe();
        let missing = Vec::from_iter(pinned.difference(&observed));
        if missing.is_empty() {
            return;
        }
        let added = Vec::from_iter(observed.difference(&pinned));
        assert!(start.elapsed() < TIMEOUT, "of {name}, this build lacks {missing:#?}\nand adds {added:#?}");
        thread::sleep(millis(500));
    }
}

/// Calls `visit` with the path and the value of everything in a JSON document. A path has no array indexes.
fn walk(path: &str, value: &Value, visit: &mut impl FnMut(&str, &Value)) {
    visit(path, value);
    match value {
        Value::Array(items) => items.iter().for_each(|item| walk(&format!("{path}[]"), item, visit)),
        Value::Object(fields) => fields.iter().for_each(|(name, field)| walk(&format!("{path}.{name}"), field, visit)),
        _ => {}
    }
}

/// A line `PATH = VALUE` for each plain value in the document.
fn values(label: &str, document: &Value) -> Lines {
    let mut lines = Lines::new();
    walk(label, document, &mut |path, value| {
        if !value.is_array() && !value.is_object() {
            lines.insert(format!("{path} = {value}"));
        }
    });
    lines
}
