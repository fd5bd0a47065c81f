//! Holds the source to what `ARCHITECTURE.md` says of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const ARCHITECTURE: &str = include_str!("../ARCHITECTURE.md");

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// Each folder in the table, with those that it may import.
fn layers() -> BTreeMap<&'static str, BTreeSet<&'static str>> {
    let mut layers = BTreeMap::new();
    for row in ARCHITECTURE.lines().filter(|line| line.starts_with("| `")) {
        let [_, folder, _, imports, _] = Vec::from_iter(row.split('|'))[..] else { panic!("not a row: {row}") };
        let above = BTreeSet::from_iter(layers.keys().copied());
        let imports = if imports.trim() == "all above" { above.clone() } else { quoted(imports).collect() };
        assert!(imports.is_subset(&above), "{folder} may import only folders that are listed above it");
        layers.insert(quoted(folder).next().unwrap(), imports);
    }
    layers
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() { entries(path).flat_map(|entry| files(&entry)).collect() } else { vec![path.to_owned()] }
}

/// The module that a file defines, such as `["daemon", "server"]`.
fn module_of(file: &Path) -> Vec<String> {
    let path = file.strip_prefix(src()).unwrap().with_extension("");
    path.iter().map(|name| name.to_str().unwrap().to_owned()).filter(|name| name != "mod").collect()
}

/// The full path of everything that a file's code names through `crate::` or `super::`. Its unit tests are left out.
fn imports(file: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| !(line.starts_with("mod ") && line.ends_with('{')));
    let code = Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
    let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
    let mut found = Vec::new();
    for (start, _) in starts.filter(|(start, _)| !code[..*start].ends_with("::")) {
        expand(&mut code[start..].chars().peekable(), module_of(file), &mut found);
    }
    found
}

/// Reads one path, such as `super::{a, b::c}`, and adds each path that it stands for to `found`.
fn expand(text: &mut std::iter::Peekable<std::str::Chars>, mut path: Vec<String>, found: &mut Vec<Vec<String>>) {
    loop {
        while text.next_if(|next| next.is_whitespace() || *next == ':').is_some() {}
        if text.next_if_eq(&'{').is_some() {
            loop {
                expand(text, path.clone(), found);
                if text.find(|next| matches!(next, ',' | '}')) != Some(',') {
                    return;
                }
            }
        }
        let name =
            String::from_iter(std::iter::from_fn(|| text.next_if(|next| next.is_alphanumeric() || *next == '_')));
        match name.as_str() {
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" | "" => {}
            _ => path.push(name),
        }
        if text.peek() != Some(&':') {
            return found.push(path);
        }
    }
}

#[test]
fn the_table_lists_every_folder_and_no_file_lies_loose() {
    let present =
        BTreeSet::from_iter(entries(&src()).map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()));
    assert_eq!(present, layers().into_keys().chain(["lib.rs", "main.rs"]).map(String::from).collect());
}

#[test]
fn each_folder_imports_only_what_its_row_allows() {
    let mut seen = 0;
    for (folder, allowed) in layers() {
        for file in files(&src().join(folder)) {
            for import in imports(&file).iter().filter_map(|path| path.first()).filter(|first| *first != folder) {
                assert!(allowed.contains(import.as_str()), "{} must not import {import}", file.display());
                seen += 1;
            }
        }
    }
    assert!(seen > 100, "only {seen} imports were found");
}

#[test]
fn the_daemons_modules_form_no_circle() {
    let mut uses = BTreeMap::<String, BTreeSet<String>>::new();
    for file in files(&src().join("daemon")) {
        let Some(module) = module_of(&file).get(1).cloned() else { continue };
        let in_daemon = imports(&file).into_iter().filter(|path| path.first().is_some_and(|first| first == "daemon"));
        let others = in_daemon.filter_map(|path| path.get(1).cloned()).filter(|other| *other != module);
        uses.entry(module.clone()).or_default().extend(others);
    }
    assert!(uses["supervisor"].contains("active_group"));
    while let Some((leaf, _)) = uses.iter().find(|(_, used)| used.iter().all(|other| !uses.contains_key(other))) {
        uses.remove(&leaf.clone());
    }
    assert_eq!(uses, BTreeMap::new(), "some of these import each other");
}

#[test]
fn the_elections_do_no_io_and_read_no_clock() {
    for file in files(&src().join("election")) {
        let text = fs::read_to_string(&file).unwrap();
        for name in ["std::io", "std::fs", "std::thread", "Instant", "SystemTime", "tokio", "tracing"] {
            assert!(!text.contains(name), "{} must not use {name}", file.display());
        }
    }
}

#[test]
fn every_file_that_the_page_names_exists() {
    for file in quoted(ARCHITECTURE).filter(|text| text.ends_with(".rs") && text.contains('/')) {
        assert!(src().join(file).exists() || src().join("..").join(file).exists(), "{file} does not exist");
    }
}
