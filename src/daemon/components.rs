//! What runs once for the whole process, beside the groups or with none.
//!
//! The supervisor owns the [`Components`]. The control socket, the metrics and the watchdog see them through [`Handles`].

use super::drains::{Drained, SavedDrains};
use super::leases::{self, Leases};
use super::services::{self, Services};
use crate::config::Settings;
use crate::driver::{SetupError, Shared};
use crate::proxy::local::{self, LocalProxy};
use crate::status::{Instance, LocalProxyStatus, ProcessStatus, WireGuardStatus};
use crate::wireguard::{self, Tunnels};

#[derive(Default)]
pub struct Components {
    node_name: String,
    local_proxy: Option<LocalProxy>,
    services: Option<Services>,
    /// The supervisor applies the settings to these itself, as its groups depend on them.
    pub leases: Leases,
    wireguard: Option<wireguard::Runner>,
}

impl Components {
    /// Starts, changes and stops components until they are as `settings` says. It is called at the start and on each reload.
    pub async fn apply(&mut self, settings: &Settings, shared: &Shared) -> Result<(), SetupError> {
        self.node_name.clone_from(&settings.node_name);
        LocalProxy::apply(&mut self.local_proxy, settings.local_proxy.as_ref())?;
        let tunnels = wireguard::Runner::apply(&mut self.wireguard, settings.wireguard.as_ref(), &shared.tunnels);
        tunnels.await.map_err(SetupError::Thread)?;
        let had_services = self.services.is_some();
        Services::apply(&mut self.services, settings.services.as_ref(), shared).await?;
        let saved = SavedDrains::of(settings);
        if let Some(services) = self.services.as_ref().filter(|_| !had_services && saved.covers(&Drained::Services)) {
            // Nothing has been awaited since they started, so they have announced nothing yet.
            services.handle().drain(true);
            saved.add_or_warn(Drained::Services).await;
        }
        Ok(())
    }

    pub fn handles(&self) -> Handles {
        Handles {
            node_name: self.node_name.clone(),
            local_proxy: self.local_proxy.as_ref().map(LocalProxy::handle),
            services: self.services.as_ref().map(Services::handle),
            leases: self.leases.handles(),
            tunnels: self.wireguard.as_ref().map(|runner| runner.tunnels.clone()),
        }
    }

    /// Runs before the groups stop, and is quick.
    pub async fn hand_over_in_place(&self) {
        if let Some(services) = &self.services {
            services.hand_over_in_place().await;
        }
    }

    /// Runs while the groups stop.
    pub async fn stop(&self) {
        if let Some(services) = &self.services {
            services.stop().await;
        }
    }

    /// Runs once the groups have stopped, as the node needs the local proxy to the last.
    pub async fn finish(self) {
        if let Some(services) = self.services {
            services.finish().await;
        }
        if let Some(wireguard) = self.wireguard {
            wireguard.stop().await;
        }
        if let Some(proxy) = self.local_proxy {
            proxy.stop().await;
        }
    }
}

#[derive(Clone, Default)]
pub struct Handles {
    node_name: String,
    local_proxy: Option<local::Handle>,
    services: Option<services::Handle>,
    pub leases: Vec<leases::Handle>,
    tunnels: Option<Tunnels>,
}

impl Handles {
    pub fn is_empty(&self) -> bool {
        self.local_proxy.is_none() && self.services.is_none() && self.leases.is_empty() && self.tunnels.is_none()
    }

    /// It lists each Service only if `listed`. The error names a component whose thread is stuck.
    pub async fn status(&self, listed: bool) -> Result<ProcessStatus, String> {
        let mut status = ProcessStatus { node: self.node_name.clone(), daemon: Instance::this(), ..Default::default() };
        status.dhcp = self.leases.iter().map(leases::Handle::status).collect();
        if let Some(proxy) = &self.local_proxy {
            status.local_proxy = Some(LocalProxyStatus::of(proxy).await.ok_or("the local proxy")?);
        }
        if let Some(services) = &self.services {
            status.services = Some(services.status(listed).await.ok_or("the Services' thread")?);
        }
        status.wireguard = self.tunnels.as_ref().map(|tunnels| WireGuardStatus::of(&tunnels.report()));
        Ok(status)
    }

    /// The Services, even if this instance is only their spare.
    pub fn services(&self) -> Option<&services::Handle> {
        self.services.as_ref()
    }

    /// The Services, unless this instance has none or is only their spare.
    pub async fn active_services(&self) -> Option<&services::Handle> {
        let services = self.services.as_ref()?;
        services.status(false).await.is_none_or(|status| !status.spare).then_some(services)
    }
}
