//! The status schema: the JSON of `vipd status --json` and of the control socket, and the metrics made from it.
//!
//! Fields are only ever added. Missing ones take their defaults, so that a command and a daemon of different versions
//! understand each other.

mod dhcp;
mod group;
pub mod metrics;
mod openstack;
mod proxy;
mod routing;
mod services;
mod wireguard;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::dhcp::*;
pub use self::group::*;
pub use self::openstack::*;
pub use self::proxy::*;
pub use self::routing::*;
pub use self::services::*;
pub use self::wireguard::*;
pub use crate::driver::services::Problem;

/// A thread that takes longer than this to answer counts as stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(3);

/// The status of what a process runs besides its groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessStatus {
    pub node: String,
    pub daemon: Instance,
    /// Why the daemon's last reload failed.
    pub reload_error: Option<String>,
    pub local_proxy: Option<LocalProxyStatus>,
    pub services: Option<ServicesStatus>,
    /// One for each family of each group that has `--dhcp`.
    pub dhcp: Vec<DhcpStatus>,
    pub wireguard: Option<WireGuardStatus>,
}

/// One vipd process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Instance {
    /// The active daemon cannot see the pid of a spare in another container.
    pub pid: Option<u32>,
    pub version: String,
}

impl Instance {
    pub fn this() -> Self {
        Self { pid: Some(std::process::id()), version: env!("CARGO_PKG_VERSION").into() }
    }
}

fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}
