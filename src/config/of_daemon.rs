//! A running daemon's settings, read back from its description by a command that may not see its files.

use std::path::Path;

use super::file::File;
use super::keys::*;
use super::launch::use_placeholder_files;
use super::{ConfigError, Layer, Settings, Sources};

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

/// The settings that say which addresses a daemon serves, where, and together with whom.
static COMPARED: [&Key; 23] = [
    &VIP,
    &DNS_FAMILY,
    &INTERFACE,
    &NAME,
    &DHCP,
    &DHCP_FAMILY,
    &CONTROL_PLANE,
    &LEASE,
    &PEER_PORT,
    &KEY_FILE,
    &BGP_AS,
    &BGP_PEER,
    &BGP_SOURCE,
    &BGP_INTERFACE,
    &ROUTE_TABLE,
    &SERVICES,
    &CONFIG_MAP,
    &SERVICES_CLASS,
    &SERVICES_NAMESPACE,
    &SERVICES_INTERFACE,
    &SERVICES_LEASE,
    &ETCD,
    &ETCD_ELECTION,
];

impl Settings {
    /// Reads what a rollout compares from the description of a daemon of any release, which has a line for each
    /// setting. The rest keep their defaults, and keys and passwords are placeholders.
    pub fn of_another_daemon(description: &str) -> Result<Self, ConfigError> {
        let is_compared = |line: &&str| {
            let name = line.trim_start_matches([' ', '-']).split(':').next().unwrap_or_default();
            name == "groups" || COMPARED.iter().any(|key| key.name == name)
        };
        // A group's dash stays even if its first setting does not.
        let lines = description.lines();
        let kept =
            lines.filter_map(|line| Some(line).filter(is_compared).or(line.starts_with("  - ").then_some("  -")));
        let text = Vec::from_iter(kept).join("\n");
        Ok(Sources::new(Layer::default(), [])?.over_daemon(&text)?.load()?.settings)
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_read_although_its_first_setting_is_not_compared() {
        let description = "groups:\n  - priority: 7\n    vip: [192.0.2.1]\n  - vip: [192.0.2.2]\n";
        assert_eq!(Settings::of_another_daemon(description).unwrap().groups.len(), 2);
    }
}
