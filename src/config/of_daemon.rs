//! A running daemon's settings, read back from its description by a command that may not see its files.

use std::path::Path;

use super::file::File;
use super::keys::*;
use super::launch::use_placeholder_files;
use super::{ConfigError, Sources};

/// The files of these settings may be in the daemon's container alone, and matter only to the daemon.
static PRIVATE: [&Key; 9] = [
    &KEY_FILE,
    &CHECK_CA_FILE,
    &ETCD_CA_FILE,
    &ETCD_CERT_FILE,
    &ETCD_KEY_FILE,
    &ETCD_PASSWORD_FILE,
    &BGP_PASSWORD_FILE,
    &BGP_PEER,
    &WIREGUARD_CONFIG,
];

impl Sources {
    /// Whether the flags or variables say what to run, or name a file that does.
    pub fn selects_workload(&self) -> bool {
        [&VIP, &DHCP, &LOCAL_PROXY, &SERVICES, &CONFIG].into_iter().any(|key| self.entry(key).is_some())
    }

    /// Puts a daemon's [`description`](super::Loaded::description) in the place of the file.
    pub fn over_daemon(&self, description: &str) -> Result<Self, ConfigError> {
        let mut file = File::parse(Path::new("the daemon's settings"), description)
            .map_err(|error| error.note("Run the `vipd doctor` of the daemon's version."))?;
        let entries = file.groups.iter_mut().chain([&mut file.top]).flat_map(|layer| &mut layer.entries);
        entries.filter(|entry| PRIVATE.contains(&entry.key)).for_each(use_placeholder_files);
        let mut sources = self.clone();
        sources.default_file = file;
        Ok(sources)
    }
}
