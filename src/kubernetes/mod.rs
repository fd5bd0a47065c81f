//! The client for the Kubernetes API. It reaches a server without the VIP, the ClusterIP or DNS.
//!
//! ```text
//! Credentials ──► Credential ──► Pool, one for each server      shared by the whole process
//!                                  ▲
//! ServerList ───────────────────► Api ◄── Reflector, Lease, Readyz      one for each user, with its own deadlines
//! ```

mod api;
mod credential;
mod credentials;
mod discovery;
mod lease;
mod node;
mod object;
mod plugin;
mod pool;
mod readyz;
mod reflector;
mod servers;

pub use api::{Api, ApiError, escape, patiently, within};
pub use credential::Credential;
pub use credentials::Credentials;
pub use discovery::{Discovery, ENDPOINTS, endpoints_of};
pub use lease::{GROUP_LABEL, GROUP_MARK, GROUP_VIPS, Lease, leases_in};
pub use node::{NodeBody, annotations, label_value, patch_labels};
pub use object::{Key, List, Metadata, NoBody, Object};
pub use pool::Target;
pub use readyz::{Readyz, judge_page};
pub use reflector::{Event, InUse, Reflector, WatchError};
pub use servers::{Addresses, Candidate, ServerList};
