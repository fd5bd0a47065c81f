//! Gives a lease back when the last node's settings no longer ask for it. A stop or a restart never does.

use std::sync::{Arc, Mutex};
use std::{fs, io};

use tokio::task::spawn_blocking;
use tracing::info;

use super::keeper::Plan;
use crate::base::logging::about;
use crate::dhcp::{Clients, Lease, Start};
use crate::driver::group::link_settings;
use crate::net::udp::Keyring;
use crate::net::{self, Inspection, Prober};

const PROBES: usize = 3;

/// A lease that a reload has removed from this node's settings.
pub struct Removed {
    pub(super) plan: Arc<Plan>,
    pub(super) lease: Lease,
    pub(super) clients: Arc<Mutex<Clients>>,
    pub(super) keys: Keyring,
}

impl Removed {
    /// Call it once this node's group has stopped.
    pub async fn release_if_unused(self) {
        let file = self.plan.file.clone();
        let _ = spawn_blocking(move || fs::remove_file(file)).await;
        if self.is_in_use().await.is_ok_and(|is_in_use| !is_in_use) {
            let address = self.lease.address;
            self.plan.start_client(&self.clients, Start::Keeping(self.lease.clone())).release().await;
            info!(parent: &about(&self.plan.group.name), "released the DHCP lease of {address}, which no node uses");
        }
    }

    /// The address may have become a fixed VIP, or another instance on this node may have taken it over.
    async fn is_in_use(&self) -> io::Result<bool> {
        let address = self.lease.address;
        let settings = link_settings(&self.plan.group.with_addresses(&[address]));
        let home = Inspection::read(settings.clone())?.home(address);
        let Some((link, me)) = home.and_then(|home| Some((home.index, home.me?))) else { return Ok(true) };
        let mut prober = Prober::open(link, me, address)?;
        for _ in 0..PROBES {
            prober.ask(None, address).await?;
        }
        let is_here = net::locate(&settings).map_or(true, |places| places.iter().any(|place| place.held));
        Ok(is_here || !prober.answerers(address).is_empty() || self.plan.peers(self.keys.clone()).ask().await.is_some())
    }
}
