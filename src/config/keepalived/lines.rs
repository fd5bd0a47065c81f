//! Reads the lines of a `keepalived.conf`, and applies `include`, `@host` conditions and `$NAME=` definitions.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::words::without_comment;
use crate::config::translation::{Place, Remarks};
use crate::config::{ConfigError, read};

/// For includes within includes, and definitions within definitions.
const MAX_DEPTH: usize = 16;
/// The most that a file may grow to with its includes and definitions.
const MAX_BYTES: usize = 4 << 20;
const MAX_LINE_BYTES: usize = 16 << 10;
const MAX_FILES: usize = 1024;

pub struct Line {
    pub place: Place,
    pub text: String,
}

/// `config_id` is what `@host` lines are compared with.
pub fn read(path: &Path, text: &str, config_id: &str, remarks: &mut Remarks) -> Result<Vec<Line>, ConfigError> {
    let definitions = [("_INSTANCE", config_id), ("_HASH", "#"), ("_BANG", "!")];
    let definitions = definitions.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let mut reader = Reader { config_id, definitions, lines: Vec::new(), bytes: 0, files: 0, remarks };
    reader.add_file(path, text, 0)?;
    Ok(reader.lines)
}

struct Reader<'a> {
    config_id: &'a str,
    definitions: HashMap<String, String>,
    lines: Vec<Line>,
    bytes: usize,
    files: usize,
    remarks: &'a mut Remarks,
}

impl Reader<'_> {
    fn add_file(&mut self, path: &Path, text: &str, depth: usize) -> Result<(), ConfigError> {
        let file: Arc<Path> = path.into();
        let mut lines = (1..).zip(text.lines().map(without_comment));
        while let Some((line, mut text)) = lines.next() {
            // A definition goes on for as long as its lines end in a backslash.
            while text.starts_with('$') && text.ends_with('\\') {
                text.pop();
                text.push('\n');
                text.extend(lines.next().map(|(_, next)| next));
            }
            self.add_line(&Place { file: file.clone(), line }, &text, depth)?;
        }
        Ok(())
    }

    fn add_line(&mut self, place: &Place, text: &str, depth: usize) -> Result<(), ConfigError> {
        self.bytes += text.len() + 1;
        if depth > MAX_DEPTH || self.bytes > MAX_BYTES || self.files > MAX_FILES || text.len() > MAX_LINE_BYTES {
            let fix = "Check that no file includes itself, and that no definition refers to itself.";
            return Err(place.error("this line expands beyond the size of any real file").note(fix));
        }
        let text = text.trim();
        let (first, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if let Some(condition) = first.strip_prefix('@') {
            let id = self.config_id;
            let applies = condition.strip_prefix('^').map_or(condition == id, |other| other != id);
            let whole_file = Place { line: 1, ..place.clone() };
            self.remarks
                .note(&whole_file, format!("Its @ lines are read as on the host {id}. --config-id names another."));
            return if applies { self.add_line(place, rest, depth + 1) } else { Ok(()) };
        }
        if let Some((name, value)) = text.strip_prefix('$').and_then(|text| text.split_once('='))
            && name.chars().all(is_in_name)
        {
            self.definitions.insert(name.to_owned(), value.trim().to_owned());
        } else if first.starts_with("~SEQ") || first.starts_with("~LST") {
            self.remarks.lose(place, "A ~SEQ or ~LST line", "Write out the lines that it stands for.");
        } else if let Some(expanded) = self.substitute(place, text) {
            expanded.lines().try_for_each(|line| self.add_line(place, line, depth + 1))?;
        } else if matches!(first.strip_prefix("include"), Some("" | "r" | "m" | "w" | "b" | "a")) {
            self.include(place, rest.trim().trim_matches('"'), depth)?;
        } else if !text.is_empty() {
            self.lines.push(Line { place: place.clone(), text: text.to_owned() });
        }
        Ok(())
    }

    /// Replaces each `${NAME}`, and each `$NAME` before a space. `None` if the text has none that is defined.
    fn substitute(&self, place: &Place, text: &str) -> Option<String> {
        let directory = std::path::absolute(&place.file).ok();
        let directory = directory.as_deref().and_then(Path::parent).and_then(Path::to_str);
        let value_of = |name: &str| if name == "_PWD" { directory } else { self.definitions.get(name).map(|it| &**it) };
        let mut parts = text.split('$');
        let (mut expanded, mut has_changed) = (parts.next()?.to_owned(), false);
        for part in parts {
            let reference = match part.strip_prefix('{') {
                Some(braced) => braced.split_once('}'),
                None => Some(part.split_at(part.find(char::is_whitespace).unwrap_or(part.len()))),
            };
            match reference.and_then(|(name, rest)| Some([value_of(name)?, rest])) {
                Some(replacement) if expanded.len() < MAX_BYTES => {
                    expanded.extend(replacement);
                    has_changed = true;
                }
                _ => expanded.extend(["$", part]),
            }
        }
        has_changed.then_some(expanded)
    }

    fn include(&mut self, place: &Place, pattern: &str, depth: usize) -> Result<(), ConfigError> {
        let pattern = place.file.parent().unwrap_or(Path::new("")).join(pattern);
        let Some(paths) = files_matching(&pattern) else {
            let why = "Its files are not on this machine, or its pattern has more than one * in the file's name.";
            self.remarks.lose(place, "include", why);
            return Ok(());
        };
        for path in paths {
            let text = read::text(&path).map_err(|why| place.error("cannot read an included file").note(why))?;
            self.files += 1;
            self.add_file(&path, &text, depth + 1)?;
        }
        Ok(())
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

/// In the order of their names. `None` if the pattern cannot be followed.
fn files_matching(pattern: &Path) -> Option<Vec<PathBuf>> {
    let name = pattern.file_name()?.to_str()?;
    let Some((start, end)) = name.split_once('*') else { return pattern.is_file().then(|| vec![pattern.to_owned()]) };
    if name.replacen('*', "", 1).contains(['*', '?', '[', '{']) {
        return None;
    }
    let matches = |name: &str| !name.starts_with('.') && name.strip_prefix(start).is_some_and(|it| it.ends_with(end));
    let entries = fs::read_dir(Path::new(".").join(pattern.parent()?)).ok()?.flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| matches(name));
    let mut paths = Vec::from_iter(names.map(|name| pattern.with_file_name(name)).filter(|path| path.is_file()));
    paths.sort();
    Some(paths)
}
