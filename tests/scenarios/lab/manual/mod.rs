//! The files and commands that a page of the manual prints, for scenarios that run them as they are.

mod machine;

use std::path::Path;
use std::{env, fs};

pub use self::machine::Machine;
use super::*;

/// Runs shell commands on a host, with `vipd` and `kubectl` on the path, and returns their output. They must succeed.
#[track_caller]
pub fn sh(host: &Host, script: &str) -> String {
    host.note(format!("$ {}", script.trim_end()));
    let directories = [vipd_path().parent().unwrap().to_owned(), "bin".into()];
    let usual = env::var_os("PATH").unwrap_or_default();
    let path = directories.into_iter().chain(env::split_paths(&usual)).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut command = host.command("timeout");
    command.args([&TIMEOUT.as_secs().to_string(), "bash", "-eo", "pipefail", "-c", script]);
    command.env("PATH", env::join_paths(path).unwrap()).env("KUBECONFIG", "admin.conf").env("HOME", ".");
    host.run(&mut command).expect_success()
}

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
