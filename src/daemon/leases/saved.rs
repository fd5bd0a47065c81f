//! Keeps a lease in `--state-dir`, for nodes that all start while the server is down.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::daemon::drains::{replace_file, unless};
use crate::dhcp::{Lease, State};

/// It may have expired, and then says only which address to ask for.
pub async fn read(file: PathBuf) -> Option<Lease> {
    let path = file.clone();
    let read = move || -> io::Result<Option<Lease>> {
        let bytes = unless(io::ErrorKind::NotFound, fs::read(path))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    };
    let lease = spawn_blocking(read).await.ok()?;
    lease.inspect_err(|why| warn!("ignoring the saved DHCP lease {}: {why}", file.display())).ok()?
}

/// Saves each renewal. A lease that has ended is saved as expired.
pub async fn keep_saving(file: PathBuf, mut states: watch::Receiver<State>) {
    let (mut saved, mut has_warned) = (None::<Lease>, false);
    while states.changed().await.is_ok() {
        let lease = states.borrow_and_update().lease.clone();
        let lease = lease.or_else(|| saved.clone().map(|lease| Lease { expires: 0, ..lease }));
        let Some(lease) = lease.filter(|lease| Some(lease) != saved.as_ref()) else { continue };
        let (path, lease) = (file.clone(), saved.insert(lease).clone());
        if let Ok(Err(why)) = spawn_blocking(move || write(&path, &lease)).await
            && !std::mem::replace(&mut has_warned, true)
        {
            warn!(
                "cannot save the DHCP lease in {}: {why}. After a restart, this node needs the server or another node. \
                 A pod needs a hostPath volume there",
                file.display()
            );
        }
    }
}

fn write(file: &Path, lease: &Lease) -> io::Result<()> {
    if let Some(directory) = file.parent() {
        unless(io::ErrorKind::AlreadyExists, fs::create_dir(directory))?;
    }
    replace_file(file, lease)
}
