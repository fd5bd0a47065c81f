//! Chooses what a pod sees of its node: the files that the settings name, and as little else as possible.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::config::{ADMIN_CONF, ConfigError, KUBELET_CONF};

const KUBEADM_DIRECTORY: &str = "/etc/kubernetes";
/// kubeadm may write these after the pod has started, and the VIP must not wait for them.
const ADMIN_KUBECONFIGS: [&str; 2] = [ADMIN_CONF, "/etc/kubernetes/super-admin.conf"];
/// Where kubeadm keeps the cluster's keys, and the copies of etcd's data that it makes at an upgrade.
const MASKED: [&str; 2] = ["/etc/kubernetes/pki", "/etc/kubernetes/tmp"];
/// The empty directory that covers each of those. It lies inside, so that the kubelet creates both: a container cannot
/// start if a mount point is missing from a read-only mount.
const MASK: &str = ".vipd-empty";

/// Where distributions keep a cluster's keys, or tokens and data that give them away.
const SECRET_DIRECTORIES: [&str; 15] = [
    "/etc/etcd",
    "/etc/kubernetes/pki",
    "/etc/kubernetes/ssl",
    "/etc/kubernetes/tmp",
    "/etc/pki/tls/private",
    "/etc/rancher/k3s",
    "/etc/rancher/rke2",
    "/etc/ssl/etcd",
    "/etc/ssl/private",
    "/var/lib/etcd",
    "/var/lib/k0s/pki",
    "/var/lib/kubelet/pods",
    "/var/lib/rancher/k3s/server",
    "/var/lib/rancher/rke2/server",
    "/var/snap/microk8s",
];

/// A path of the node, and where the container sees it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Mount {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub is_directory: bool,
    pub is_read_only: bool,
}

impl Mount {
    fn file(path: &Path) -> Self {
        Self { path: path.to_owned(), host_path: path.to_owned(), is_directory: false, is_read_only: true }
    }

    fn directory(path: &Path) -> Self {
        Self { is_directory: true, ..Self::file(path) }
    }

    /// Whether `other` adds nothing to this mount.
    fn shows(&self, other: &Self) -> bool {
        other.path.starts_with(&self.path) && !other.path.ancestors().any(is_secret)
    }
}

/// A mounted file must exist first, and hides its own replacement. So each file's directory is mounted, unless that
/// would show the pod secrets or other programs' files.
pub fn for_files<'a>(files: impl Iterator<Item = &'a PathBuf>) -> Result<Vec<Mount>, ConfigError> {
    let mut wanted = BTreeSet::new();
    for file in files {
        let file = whole_path(file)?;
        let is_admin_kubeconfig = ADMIN_KUBECONFIGS.iter().any(|known| file == Path::new(known));
        let directory = file.parent().filter(|directory| is_admin_kubeconfig || !is_shared(directory));
        wanted.insert(directory.map_or_else(|| Mount::file(&file), Mount::directory));
    }
    let mut mounts: Vec<Mount> = Vec::new();
    for mount in wanted {
        if !mounts.iter().any(|outer| outer.shows(&mount)) {
            mounts.push(mount);
        }
    }
    // A kubelet has its kubeconfig before it starts any pod, and kubeadm and kubectl edit that file in place.
    for Mount { path, .. } in mounts.iter().filter(|it| !it.is_directory && it.path != Path::new(KUBELET_CONF)) {
        crate::cli::warn(format_args!(
            "{} is mounted alone: it must exist before the pod starts, and a replacement will not be seen. \
             Give it a directory of its own, such as /etc/vipd.",
            path.display()
        ));
    }
    if mounts.iter().any(|mount| mount.path == Path::new(KUBEADM_DIRECTORY)) {
        // The container runtime has to create the mount points of files that are mounted over a mask.
        let is_read_only = !mounts.iter().any(|mount| !mount.is_directory && mount.path.starts_with(KUBEADM_DIRECTORY));
        let mask = |path: &Path| Mount { host_path: path.join(MASK), is_read_only, ..Mount::directory(path) };
        mounts.extend(MASKED.map(Path::new).map(mask));
        mounts.sort();
    }
    Ok(mounts)
}

/// The pod writes to this directory, so it must hold nothing else.
pub fn for_writing(directory: &Path, others: &[Mount]) -> Result<Mount, ConfigError> {
    let directory = whole_path(directory)?;
    let overlaps = |other: &Mount| other.path.starts_with(&directory) || directory.starts_with(&other.path);
    if is_shared(&directory) || directory.starts_with(KUBEADM_DIRECTORY) || others.iter().any(overlaps) {
        return Err(ConfigError::new(format!("a pod must not write to {}, which has other uses", directory.display()))
            .note("Give --local-proxy-cache or --state-dir a directory of its own, such as /var/lib/vipd."));
    }
    Ok(Mount { is_read_only: false, ..Mount::directory(&directory) })
}

fn whole_path(path: &Path) -> Result<PathBuf, ConfigError> {
    if path.is_relative() || path.components().any(|part| part == Component::ParentDir) {
        return Err(ConfigError::new(format!("a pod cannot mount {}", path.display()))
            .note("Give the file's whole path on the nodes, without `..`."));
    }
    Ok(path.components().collect())
}

fn is_secret(directory: &Path) -> bool {
    SECRET_DIRECTORIES.iter().any(|secret| directory == Path::new(secret))
}

/// Whether it holds much that is not vipd's, such as `/etc`, or lies above or within a directory of secrets.
fn is_shared(directory: &Path) -> bool {
    directory.components().count() <= 2
        || ["/etc/ssl/certs", "/var/run"].iter().any(|shared| directory == Path::new(shared))
        || directory.ancestors().any(is_secret)
        || SECRET_DIRECTORIES.iter().any(|secret| Path::new(secret).starts_with(directory))
}
