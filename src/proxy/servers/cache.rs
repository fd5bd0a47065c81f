//! The file in which the servers outlast a reboot: one address and port a line. It is only a hint, as every server is
//! checked, so whatever cannot be read is passed over.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use super::members::Members;
use super::search::SearchState;

const FILE: &str = "api-servers";
const MAX_BYTES: u64 = 16 << 10;
const RETRY_EVERY: Duration = Duration::from_secs(10);

pub fn read(directory: &Path) -> Vec<SocketAddr> {
    let (path, mut bytes) = (directory.join(FILE), Vec::new());
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).lines().filter_map(|line| line.trim().parse().ok()).collect()
}

/// A power cut leaves the old file or the new.
fn write(directory: &Path, servers: &[SocketAddr]) -> io::Result<()> {
    let draft = directory.join(FILE).with_extension("new");
    fs::create_dir_all(directory)?;
    let _ = fs::remove_file(&draft);
    let mut file = File::create_new(&draft)?;
    file.write_all(servers.iter().map(|server| format!("{server}\n")).collect::<String>().as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, directory.join(FILE))?;
    File::open(directory)?.sync_all()
}

/// Writes the members whenever they differ from what is `saved`.
pub async fn keep(
    directory: Option<&Path>,
    mut saved: Vec<SocketAddr>,
    state: &SearchState,
    mut members: watch::Receiver<Members>,
) {
    state.update(|found| found.cache_error = None);
    let Some(directory) = directory else { return std::future::pending().await };
    loop {
        let mut servers: Vec<_> = members.borrow_and_update().all().map(|(address, _)| address).collect();
        servers.sort();
        if servers != saved {
            let (place, list) = (directory.to_owned(), servers.clone());
            let written = spawn_blocking(move || write(&place, &list)).await.unwrap_or_else(|error| Err(error.into()));
            if let Err(error) = written {
                let why = format!("{} cannot be written: {error}", directory.display());
                if state.found.borrow().cache_error.is_none() {
                    warn!("after a reboot only the seeds will be known, as {why}. See --local-proxy-cache.");
                }
                state.update(|found| found.cache_error = Some(why));
                sleep(RETRY_EVERY).await;
                continue;
            }
            saved = servers;
        }
        state.update(|found| found.cache_error = None);
        let _ = members.changed().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_and_damage_costs_only_its_lines() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("not/there/yet");
        let servers: [SocketAddr; 2] = ["192.0.2.1:6443", "[2001:db8::1]:443"].map(|text| text.parse().unwrap());
        assert_eq!(read(&directory), []);
        write(&directory, &servers).unwrap();
        assert_eq!(read(&directory), servers);
        let edited = b"192.0.2.1:6443 \r\n# note\r\n\0\xff\r\n\r\n\t[2001:db8::1]:443";
        fs::write(directory.join(FILE), edited).unwrap();
        assert_eq!(read(&directory), servers);
    }
}
