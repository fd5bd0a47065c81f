//! The client for the Kubernetes API. It reaches a server without the VIP, the ClusterIP or DNS.
//!
//! ```text
//! CredentialLoader ──► Credential ──► Pool, one for each server      shared by the whole process
//!                                      ▲
//! ServerList ───────────────────────► Api ◄── Reflector, Lease, Readyz      one for each user
//! ```

mod api;
mod credential;
mod discovery;
mod kept_connection;
mod lease;
mod loader;
mod node;
mod object;
mod plugin;
mod pool;
mod readyz;
mod reflector;
mod servers;

pub use api::{Api, ApiError, MAX_RETRIES, escape, retry_while_busy, within};
pub use credential::Credential;
pub use discovery::{Discovery, ENDPOINTS, endpoints_of};
pub use lease::{GROUP_LABEL, GROUP_MARK, GROUP_VIPS, Lease, leases_in};
pub use loader::CredentialLoader;
pub use node::{NodeBody, annotations, label_value, patch_labels};
pub use object::{Key, List, Metadata, NoBody, Object};
pub use pool::Target;
pub use readyz::{Readyz, judge_page};
pub use reflector::{Event, InUse, Reflector, WatchError};
pub use servers::{Addresses, Candidate, ServerList};
