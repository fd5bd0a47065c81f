//! The status of the WireGuard tunnels. It has no keys.

use serde::{Deserialize, Serialize};

use super::Problem;
use crate::wireguard::{Report, TunnelReport};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WireGuardStatus {
    pub tunnels: Vec<TunnelReport>,
    pub problems: Vec<Problem>,
}

impl WireGuardStatus {
    pub fn of(Report { tunnels, problems, .. }: &Report) -> Self {
        let messages = problems.iter().chain(tunnels.iter().filter_map(|tunnel| tunnel.problem.as_ref()));
        Self {
            tunnels: tunnels.clone(),
            problems: messages.map(|message| Problem::new("wireguard", message)).collect(),
        }
    }
}
