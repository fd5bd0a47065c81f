//! Settings after validation: whatever these types can hold, the daemon can run.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;

use super::{Check, Command, Hook, LocalProxy, OpenStack, Routed, Services, Vip};
use crate::base::Mac;
use crate::base::logging::Log;
use crate::election;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub node_name: String,
    pub peer_port: u16,
    /// The first key signs peer datagrams, and any of them is accepted. There are at most two.
    pub keys: Vec<Secret>,
    pub key_rotation: Option<KeyRotation>,
    pub wake_clients: bool,
    /// Where drains and DHCP leases are saved.
    pub state_directory: PathBuf,
    /// Where `/metrics` and `/healthz` are served.
    pub metrics_address: Option<SocketAddr>,
    /// Where `/healthz` alone is served.
    pub health_address: Option<SocketAddr>,
    pub log: Log,
    /// Empty if only the local proxy or the Services run.
    pub groups: Vec<Group>,
    /// These have no VIPs, and cannot run as they are. See [`Self::with_leases`].
    pub dhcp_groups: Vec<Group>,
    pub local_proxy: Option<LocalProxy>,
    pub services: Option<Services>,
    pub wireguard: Option<super::wireguard::WireGuard>,
}

/// The key files are followed, and need no reload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRotation {
    pub files: Vec<PathBuf>,
    /// How much later than this node's the other nodes' files may change.
    pub delay: Duration,
}

/// VIPs that move together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// For logs, `status` and metrics. It is the lead VIP unless the file names the group.
    pub name: String,
    pub election: election::Settings,
    /// The election's VIPs in the same order, with their prefixes and links.
    pub vips: Vec<Vip>,
    /// The link for the VIPs that name none.
    pub interface: Option<String>,
    pub ignore_macs: Vec<Mac>,
    pub checks: Vec<Check>,
    pub store: Option<Store>,
    /// In the order in which they run for one change.
    pub hooks: Vec<Hook>,
    pub balance: Option<super::Balance>,
    /// The `lease_name` under which to serve kube-vip's metrics too.
    pub kube_vip_metrics: Option<String>,
    /// `None` for a group that is announced on its link, by ARP or NDP.
    pub routed: Option<Routed>,
    pub openstack: Option<OpenStack>,
    pub dhcp: Option<super::dhcp::Dhcp>,
}

impl Group {
    /// The lowest VIP, by which nodes and commands know the group.
    pub fn lead(&self) -> IpAddr {
        self.election.vips[0]
    }

    pub fn has_vip(&self, address: IpAddr) -> bool {
        self.election.vips.binary_search(&address).is_ok()
    }

    /// How its store or its check reaches the Kubernetes API.
    pub fn kube_access(&self) -> Option<&KubeAccess> {
        match &self.store {
            Some(Store::Kubernetes { access, .. }) => Some(access),
            _ => self.checks.iter().find_map(Check::kube_access),
        }
    }

    /// What its checks and hooks run.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.checks.iter().filter_map(Check::command).chain(self.hooks.iter().map(|hook| &hook.command))
    }

    /// The Leases that it elects on, if its store is Kubernetes. The older one comes first.
    pub fn leases(&self) -> Vec<&LeaseName> {
        match &self.store {
            Some(Store::Kubernetes { lease, older_lease, .. }) => older_lease.iter().chain([lease]).collect(),
            _ => Vec::new(),
        }
    }

    /// Like [`Self::kube_access`], but only if the VIPs are the control plane's.
    pub fn control_plane(&self) -> Option<&KubeAccess> {
        self.kube_access().filter(|access| access.control_plane)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Store {
    Kubernetes {
        access: KubeAccess,
        lease: LeaseName,
        /// Where kube-vip before v1.1.0 keeps the Lease, if that is not `lease`.
        older_lease: Option<LeaseName>,
        /// Label the holder's Node with `kube-vip.io/has-ip` and this address.
        node_label: Option<IpAddr>,
    },
    Etcd(Etcd),
}

/// How to reach the Kubernetes API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeAccess {
    /// The first that holds a kubeconfig is used. With none, the pod's service account is.
    pub kubeconfigs: Vec<PathBuf>,
    /// Replaces the kubeconfig's server. It has its scheme.
    pub server: Option<Uri>,
    /// The port of the API servers.
    pub port: u16,
    /// This is a control-plane node, so there is a local API server to try first.
    pub control_plane: bool,
}

pub type LeaseName = ObjectName;

/// Names a Kubernetes object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ObjectName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Etcd {
    /// Each has its scheme, `http` or `https`.
    pub endpoints: Vec<String>,
    /// The prefix of the election's keys, without the final slash.
    pub election: String,
    /// The election's name in kube-vip before v1.1.0, if that is not `election`.
    pub older_election: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// The certificate's file and the key's.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The user and the password.
    pub login: Option<(String, Secret)>,
    /// Nothing but etcd keeps two nodes from holding the VIP, so another node's key is left until it has expired.
    pub waits_for_expiry: bool,
}

/// Bytes that must never reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

impl Secret {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<secret>")
    }
}
