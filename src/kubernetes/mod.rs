//! Reaching a Kubernetes API server without the VIP, the ClusterIP or DNS. The Lease, `/readyz` and the Services share it.

mod api;
mod credential;
mod endpoints;
mod mirror;
mod node;
mod servers;

pub use api::{Api, ApiError, Target, escape, resource_version, within};
pub use credential::{Credential, Credentials};
pub use endpoints::{ENDPOINTS, endpoints_of};
pub use mirror::{Change, Key, List, Metadata, Mirror, Object};
pub use node::{annotations, label_value};
pub use servers::{Addresses, ControlPlane, Discovered, discover, targets};

/// The label on a group's Lease, by which the Services of any vipd in the cluster find it.
pub const GROUP_LABEL: &str = "vipd/group";
/// The annotation on that Lease which lists the group's VIPs, with commas.
pub const GROUP_VIPS: &str = "vipd/vips";
