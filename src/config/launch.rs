//! Validates the settings that go into a manifest, which may be written on a machine that is not a node.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::error::quoted;
use super::file::File;
use super::keys::{
    self, API_SERVER, BGP_PEER, CONFIG, CONTROL_PLANE, DHCP, KUBECONFIG, Key, NODE_NAME, SERVICES_ON_EXCLUDED_NODES,
    SERVICES_RESERVED, Shape, VIP,
};
use super::layer::{Entry, Origin};
use super::local_proxy::{KUBELET_CERTIFICATE, KUBELET_CONF};
use super::{
    CloudAccess, Command, ConfigError, Group, KubeAccess, LeaseName, Loaded, LocalProxy, ObjectName, Services,
    Settings, Sources, Store, parse,
};

/// Replaces a file that only the nodes have. Its 36 characters are a valid key or password.
pub(super) const PLACEHOLDER_FILE: &str = "/proc/sys/kernel/random/boot_id";
const PLACEHOLDER_VIP: &str = "192.0.2.100";

/// A checked command line for `vipd run`, and what it needs of a node.
pub struct Launch {
    pub flags: Vec<String>,
    /// The files that the flags name, and those that the file of `--config` does.
    pub files: Vec<PathBuf>,
    pub control_plane: bool,
    /// The node's name is given, and so is the same wherever this runs.
    pub names_node: bool,
    pub warnings: Vec<String>,
    names_state_directory: bool,
    settings: Settings,
}

pub struct WithWorkers {
    pub control_plane: Launch,
    pub workers: Launch,
}

impl Launch {
    /// Of the files that the settings name, only that of `--config` and those named in it must be on this machine.
    pub fn new(sources: &Sources) -> Result<Self, ConfigError> {
        let given: Vec<&Entry> = keys::all().filter_map(|key| sources.entry(key)).collect();
        for entry in &given {
            if let Some(path) = paths(entry).find(|path| path.is_relative()) {
                return Err(ConfigError::new(format!("{entry} cannot be {}", quoted(&path.to_string_lossy())))
                    .note("A manifest has no working directory. Give the file's whole path on the nodes."));
            }
        }
        let Loaded { mut settings, warnings, .. } = with_placeholder_files(sources).load()?;
        // What a group needs of a node does not depend on its addresses.
        settings.groups.extend(settings.dhcp_groups.clone());

        let file = sources.entry(&CONFIG).and_then(|entry| paths(entry).next()).map(File::load).transpose()?;
        let layers = file.iter().flat_map(|file| file.groups.iter().chain([&file.top]));
        let in_file = layers.flat_map(|layer| &layer.entries).filter(|entry| sources.entry(entry.key).is_none());
        let entries: Vec<&Entry> = given.iter().copied().chain(in_file).collect();
        let values = |key: &'static Key| entries.iter().filter(move |it| it.key == key).flat_map(|it| &it.items);
        Ok(Self {
            flags: given.iter().copied().flat_map(flags).collect(),
            files: entries.iter().copied().flat_map(paths).map(Path::to_owned).collect(),
            control_plane: values(&CONTROL_PLANE).any(|value| parse::boolean(value) == Ok(true)),
            names_node: values(&NODE_NAME).next().is_some(),
            names_state_directory: values(&keys::STATE_DIR).next().is_some(),
            warnings,
            settings,
        })
    }

    /// Like [`Self::new`], for output that does not depend on the VIP, so the user may leave the VIP out.
    pub fn with_any_vip(sources: &Sources) -> Result<Self, ConfigError> {
        let mut sources = sources.clone();
        if !sources.selects_workload() {
            sources.flags.entries.push(Entry::new(&VIP, [PLACEHOLDER_VIP], Origin::Default));
        }
        Self::new(&sources)
    }

    /// Splits the settings of a control plane that also serves Services into its own and the workers'.
    ///
    /// The workers get all that the Services read, and reach the API as any pod does. A control plane then holds no
    /// Service's address if its Node is excluded from load balancers.
    pub fn with_workers(sources: &Sources) -> Result<WithWorkers, ConfigError> {
        let given = Self::new(sources)?;
        if !(given.has_vip() && given.control_plane && given.services().is_some()) {
            return Err(ConfigError::new("--services-on-workers needs --vip, --control-plane and --services")
                .note("Add them. Without --control-plane, the one DaemonSet runs on the workers already."));
        }
        if sources.entry(&CONFIG).is_some() {
            return Err(ConfigError::new("--services-on-workers cannot take the workers' settings from --config")
                .note("Give the settings as flags, or make the workers' DaemonSet from a file of its own."));
        }
        let (mut control_plane, mut workers) = (sources.clone(), sources.clone());
        if sources.entry(&SERVICES_ON_EXCLUDED_NODES).is_none() {
            control_plane.flags.entries.push(Entry::new(&SERVICES_ON_EXCLUDED_NODES, ["false"], Origin::Flag));
        }
        let reserved = Vec::from_iter(given.services().iter().flat_map(|it| &it.reserved).map(ToString::to_string));
        workers.remove(&[&VIP, &DHCP, &CONTROL_PLANE, &KUBECONFIG, &API_SERVER, &SERVICES_RESERVED]);
        workers.flags.entries.push(Entry::new(&SERVICES_RESERVED, reserved.iter().map(String::as_str), Origin::Flag));
        workers.remove(&with_placeholder_files(&workers).load()?.unused);
        Ok(WithWorkers { control_plane: Self::new(&control_plane)?, workers: Self::new(&workers)? })
    }

    pub fn leases(&self) -> Vec<LeaseName> {
        self.settings.groups.iter().flat_map(Group::leases).cloned().collect()
    }

    /// Where each group with `--openstack` has its credentials.
    pub fn clouds(&self) -> impl Iterator<Item = &CloudAccess> {
        self.settings.groups.iter().filter_map(|group| Some(&group.openstack.as_ref()?.access))
    }

    pub fn labels_node(&self) -> bool {
        self.settings.groups.iter().any(|it| matches!(it.store, Some(Store::Kubernetes { node_label: Some(_), .. })))
    }

    pub fn local_proxy(&self) -> Option<&LocalProxy> {
        self.settings.local_proxy.as_ref()
    }

    /// The local proxy's cache, and `--state-dir` if it is given or is to hold a DHCP lease.
    pub fn writable_directories(&self) -> BTreeSet<&Path> {
        let cache = self.local_proxy().and_then(|proxy| proxy.cache.as_deref());
        let has_state = self.names_state_directory || !self.settings.dhcp_groups.is_empty();
        cache.into_iter().chain(has_state.then_some(&*self.settings.state_directory)).collect()
    }

    pub fn services(&self) -> Option<&Services> {
        self.settings.services.as_ref()
    }

    pub fn wireguard_secret(&self) -> Option<&(ObjectName, KubeAccess)> {
        self.settings.wireguard.as_ref()?.secret.as_ref()
    }

    /// Whether it needs the API for something other than a group's Lease.
    pub fn reads_the_api(&self) -> bool {
        self.local_proxy().is_some() || self.services().is_some() || self.wireguard_secret().is_some()
    }

    pub fn has_vip(&self) -> bool {
        !self.settings.groups.is_empty()
    }

    /// A proxy alone holds no address, so it needs no capability and may run on any node.
    pub fn is_only_a_proxy(&self) -> bool {
        !self.has_vip() && self.services().is_none() && self.local_proxy().is_some()
    }

    /// The kubeconfigs in use, and the certificate file that a kubelet's kubeconfig refers to.
    pub fn kubeconfigs(&self) -> Vec<PathBuf> {
        let mut accesses: Vec<&KubeAccess> = Vec::from_iter(self.local_proxy().map(|proxy| &proxy.access));
        accesses.extend(self.services().map(|services| &services.access));
        accesses.extend(self.wireguard_secret().map(|(_, access)| access));
        for group in &self.settings.groups {
            if let Some(Store::Kubernetes { access, .. }) = &group.store {
                accesses.push(access);
            }
            accesses.extend(group.checks.iter().filter_map(|check| check.kube_access()));
        }
        let mut files: Vec<PathBuf> = accesses.into_iter().flat_map(|access| access.kubeconfigs.clone()).collect();
        if files.contains(&KUBELET_CONF.into()) {
            files.push(KUBELET_CERTIFICATE.into());
        }
        files
    }

    /// What checks and hooks run.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.settings.groups.iter().flat_map(Group::commands)
    }
}

impl Sources {
    pub(super) fn entry(&self, key: &Key) -> Option<&Entry> {
        self.flags.get(key).or_else(|| self.variables.get(key))
    }

    fn remove(&mut self, keys: &[&Key]) {
        for layer in [&mut self.flags, &mut self.variables] {
            layer.entries.retain(|entry| !keys.contains(&entry.key));
        }
    }
}

/// The files that one item of a setting names.
fn files_in<'a>(key: &Key, item: &'a str) -> Vec<&'a str> {
    match key {
        key if key.placeholder == "FILE" => vec![item],
        key if *key == BGP_PEER => item.split('+').filter_map(|option| option.strip_prefix("password-file=")).collect(),
        _ => Vec::new(),
    }
}

fn paths(entry: &Entry) -> impl Iterator<Item = &Path> {
    entry.items.iter().flat_map(|item| files_in(entry.key, item)).map(Path::new)
}

fn with_placeholder_files(sources: &Sources) -> Sources {
    let mut sources = sources.clone();
    let entries = [&mut sources.flags, &mut sources.variables].into_iter().flat_map(|layer| &mut layer.entries);
    entries.filter(|entry| ![&CONFIG, &KUBECONFIG].contains(&entry.key)).for_each(use_placeholder_files);
    sources
}

pub(super) fn use_placeholder_files(Entry { key, items, .. }: &mut Entry) {
    for item in items {
        let files = files_in(key, item).into_iter();
        *item = files.fold(item.clone(), |item, file| item.replacen(file, PLACEHOLDER_FILE, 1));
    }
}

/// Each value is joined to its flag, so that none can be taken for a flag itself.
fn flags(entry: &Entry) -> Vec<String> {
    let name = entry.key.name;
    match entry.items.as_slice() {
        [] => vec![format!("--{name}=")],
        [item] if entry.key.shape == Shape::Switch && parse::boolean(item) == Ok(true) => vec![format!("--{name}")],
        items => items.iter().map(|item| format!("--{name}={item}")).collect(),
    }
}
