//! The files and commands that a page of the manual prints, for scenarios that run them as they are.

use std::fs;
use std::path::Path;

/// A page, or a section of one.
pub struct Page(String);

impl Page {
    /// `name` is relative to `docs`.
    pub fn read(name: &str) -> Self {
        Self(fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name)).unwrap())
    }

    /// From this heading of the second level to the next.
    #[track_caller]
    pub fn section(&self, heading: &str) -> Self {
        let found = self.0.split("\n## ").find(|section| section.lines().next() == Some(heading));
        Self(found.unwrap_or_else(|| panic!("the page has no section {heading:?}")).to_owned())
    }

    /// The code blocks in this language, in order.
    pub fn blocks(&self, language: &str) -> Vec<String> {
        self.all_blocks().filter(|(marked, _)| *marked == language).map(|(_, code)| code.to_owned()).collect()
    }

    /// The code block whose first line is a comment with this path.
    #[track_caller]
    pub fn file(&self, path: &str) -> String {
        let found = self.all_blocks().find(|(_, code)| code.lines().next() == Some(&format!("# {path}")));
        found.unwrap_or_else(|| panic!("the page has no file {path}")).1.to_owned()
    }

    fn all_blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
    }
}
