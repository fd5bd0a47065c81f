//! The manual's links, and the pages that the code and the shipped files name, must lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn pages() -> Vec<PathBuf> {
    let at_the_top = ["README.md", "ARCHITECTURE.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(PathBuf::from);
    let all = ["docs", "deploy"].into_iter().flat_map(|directory| files_under(directory.as_ref())).chain(at_the_top);
    all.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// The page without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

fn exists(file: &Path, anchor: &str) -> bool {
    file.exists() && (anchor.is_empty() || anchors(file).iter().any(|it| it == anchor))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = prose(&page);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !exists(&file, anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_that_the_code_names_exists() {
    let mut broken = Vec::new();
    for file in ["src", "benches", "tests", "deploy"].into_iter().flat_map(|it| files_under(it.as_ref())) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        let words = text.split(|it: char| !it.is_alphanumeric() && !"/-_.".contains(it));
        let named =
            words.map(|word| word.trim_end_matches('.')).filter(|it| it.starts_with("docs/") && it.ends_with(".md"));
        broken.extend(named.filter(|page| !exists(page.as_ref(), "")).map(|it| format!("{}: {it}", file.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = prose("docs/README.md".as_ref());
    let pages = pages().into_iter().filter_map(|page| Some(page.strip_prefix("docs").ok()?.display().to_string()));
    let missing = Vec::from_iter(pages.filter(|page| page != "README.md" && !index.contains(&format!("]({page})"))));
    assert!(missing.is_empty(), "docs/README.md does not list {missing:?}");
}
