//! Keeps a drain through a reload, a restart and a reboot.
//!
//! Each drained thing has a file in `drained-NODE` under `--state-dir`, so that a node's processes can share it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::config::{Group, Settings};

/// Something that is drained.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drained {
    /// Also what is added to the settings later.
    Node,
    Services,
    Group {
        name: String,
        vips: Vec<IpAddr>,
    },
}

impl Drained {
    pub fn group(group: &Group) -> Self {
        Self::Group { name: group.name.clone(), vips: group.election.vips.clone() }
    }

    /// A group stays the same one for as long as it keeps its name or one of its VIPs.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Group { name, vips }, Self::Group { name: other_name, vips: other_vips }) => {
                name == other_name || vips.iter().any(|vip| other_vips.contains(vip))
            }
            _ => *self == Self::Node || self == other,
        }
    }

    fn file_name(&self) -> String {
        match self {
            Self::Node => "node.json".into(),
            Self::Services => "services.json".into(),
            Self::Group { vips, .. } => format!("{}.json", vips[0]),
        }
    }
}

/// This node's drains on the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedDrains {
    state_directory: PathBuf,
    directory: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write to {}: {cause}", state_directory.display())]
pub struct SaveError {
    state_directory: PathBuf,
    cause: io::Error,
}

impl SavedDrains {
    pub fn of(settings: &Settings) -> Self {
        Self::new(&settings.state_directory, &settings.node_name)
    }

    fn new(state_directory: &Path, node_name: &str) -> Self {
        const UNSAFE_IN_A_NAME: &AsciiSet = &CONTROLS.add(b'/').add(b'%');
        let name = format!("drained-{}", utf8_percent_encode(node_name, UNSAFE_IN_A_NAME));
        Self { state_directory: state_directory.to_owned(), directory: state_directory.join(name) }
    }

    /// A drain that cannot be read is logged, and must not keep the daemon from starting.
    pub fn list(&self) -> Vec<Drained> {
        let read = |path: PathBuf| {
            read(&path).inspect_err(|why| warn!("ignoring the saved drain {}: {why}", path.display())).ok()
        };
        let files = self.files().inspect_err(|why| warn!("cannot read {}: {why}", self.directory.display()));
        files.unwrap_or_default().into_iter().filter_map(read).collect()
    }

    pub fn covers(&self, what: &Drained) -> bool {
        self.list().iter().any(|drained| drained.covers(what))
    }

    pub async fn add(&self, what: Drained) -> Result<(), SaveError> {
        self.change(move |saved| saved.write(&what)).await
    }

    /// Ends every drain that covers `what`, and every one that it covers.
    pub async fn remove(&self, what: Drained) -> Result<(), SaveError> {
        self.change(move |saved| saved.delete(&what)).await
    }

    /// For a drain that no command is waiting for, such as that of a group with a new name.
    pub async fn add_or_warn(&self, what: Drained) {
        if let Err(why) = self.add(what).await {
            warn!("the drain will end when vipd restarts: {why}");
        }
    }

    async fn change(&self, change: impl FnOnce(&Self) -> io::Result<()> + Send + 'static) -> Result<(), SaveError> {
        let saved = self.clone();
        let outcome = spawn_blocking(move || change(&saved)).await.unwrap_or_else(|panic| Err(panic.into()));
        outcome.map_err(|cause| SaveError { state_directory: self.state_directory.clone(), cause })
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        let Some(entries) = unless(io::ErrorKind::NotFound, fs::read_dir(&self.directory))? else {
            return Ok(Vec::new());
        };
        let paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        Ok(paths.into_iter().filter(|path| path.extension().is_some_and(|it| it == "json")).collect())
    }

    /// Directories above `--state-dir` are not created. The image has no `/var/lib`, so in a container with no volume
    /// this fails, where it would otherwise save a file that the next container lacks.
    fn write(&self, what: &Drained) -> io::Result<()> {
        for directory in [&self.state_directory, &self.directory] {
            unless(io::ErrorKind::AlreadyExists, fs::create_dir(directory))?;
        }
        replace_file(&self.directory.join(what.file_name()), what)?;
        [&self.directory, &self.state_directory].into_iter().try_for_each(|it| File::open(it)?.sync_all())
    }

    fn delete(&self, what: &Drained) -> io::Result<()> {
        let ends = |drained: Drained| drained.covers(what) || what.covers(&drained);
        for path in self.files()?.into_iter().filter(|path| read(path).map_or(*what == Drained::Node, ends)) {
            unless(io::ErrorKind::NotFound, fs::remove_file(path))?;
            File::open(&self.directory)?.sync_all()?;
        }
        Ok(())
    }
}

/// Writes JSON at one stroke. Several groups and processes may write one file at once.
pub fn replace_file(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension(fastrand::u64(..).to_string());
    let mut file = File::create_new(&draft)?;
    let written = file.write_all(&serde_json::to_vec(value)?).and_then(|()| file.sync_all());
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

fn read(path: &Path) -> io::Result<Drained> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Turns one kind of error into `None`.
pub fn unless<T>(kind: io::ErrorKind, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(name: &str, hosts: &[u8]) -> Drained {
        Drained::Group { name: name.into(), vips: hosts.iter().map(|host| [192, 0, 2, *host].into()).collect() }
    }

    #[tokio::test]
    async fn a_drain_follows_its_group_and_ends_under_the_groups_new_name() {
        let directory = tempfile::tempdir().unwrap();
        let saved = SavedDrains::new(directory.path(), "../a");
        saved.add(group("web", &[1, 2])).await.unwrap();
        assert!(saved.covers(&group("web", &[9])) && saved.covers(&group("www", &[2])));
        assert!(!saved.covers(&group("db", &[3])) && !saved.covers(&Drained::Services));
        assert_eq!(SavedDrains::new(directory.path(), "b").list(), []);

        saved.remove(group("www", &[2])).await.unwrap();
        assert_eq!(saved.list(), []);
    }

    #[tokio::test]
    async fn the_nodes_drain_ends_with_any_undrain_and_its_undrain_ends_all() {
        let directory = tempfile::tempdir().unwrap();
        let saved = SavedDrains::new(&directory.path().join("vipd"), "a");
        for what in [Drained::Node, Drained::Services, group("web", &[1])] {
            saved.add(what).await.unwrap();
        }
        assert!(saved.covers(&group("new", &[9])));
        saved.remove(group("web", &[1])).await.unwrap();
        fs::write(saved.directory.join("damaged.json"), "{").unwrap();
        assert_eq!(saved.list(), [Drained::Services]);

        saved.remove(Drained::Node).await.unwrap();
        assert!(saved.files().unwrap().is_empty());
    }

    #[tokio::test]
    async fn with_nowhere_to_write_a_drain_fails_and_an_undrain_does_not() {
        let directory = tempfile::tempdir().unwrap();
        let saved = SavedDrains::new(&directory.path().join("lib/vipd"), "a");
        assert!(saved.add(Drained::Node).await.is_err_and(|why| why.to_string().contains("lib/vipd")));
        saved.remove(Drained::Node).await.unwrap();
    }
}
