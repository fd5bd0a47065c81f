//! Runs `--local-proxy`: a relay from an address of this node to the best API server.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;

use super::{Relay, RelayHandle, Search, Servers, View};
use crate::config;

const STUCK_AFTER: Duration = Duration::from_secs(3);

pub struct LocalProxy {
    settings: config::LocalProxy,
    servers: Servers,
    relay: Relay,
}

impl LocalProxy {
    /// Connections survive every change but that of the address.
    pub fn apply(running: &mut Option<Self>, wanted: Option<&config::LocalProxy>) -> io::Result<()> {
        match (running.as_mut(), wanted) {
            (_, None) => *running = None,
            (None, Some(wanted)) => {
                let servers = Servers::start(search(wanted));
                let relay = Relay::start(wanted.address, wanted.max_connections, servers.view())?;
                *running = Some(Self { settings: wanted.clone(), servers, relay });
            }
            (Some(proxy), Some(wanted)) => {
                if wanted.address != proxy.settings.address {
                    proxy.relay = Relay::start(wanted.address, wanted.max_connections, proxy.servers.view())?;
                } else if wanted.max_connections != proxy.settings.max_connections {
                    proxy.relay.set_max_connections(wanted.max_connections);
                }
                proxy.servers.change(search(wanted));
                proxy.settings = wanted.clone();
            }
        }
        Ok(())
    }

    pub fn handle(&self) -> Handle {
        Handle { address: self.settings.address, view: self.servers.view(), relay: self.relay.handle() }
    }

    pub async fn stop(self) {
        let _ = timeout(STUCK_AFTER, self.relay.stop()).await;
    }
}

fn search(settings: &config::LocalProxy) -> Search {
    let config::LocalProxy { address, access, seeds, cache, .. } = settings.clone();
    Search { access, seeds, cache, proxy: Some(address) }
}

#[derive(Clone)]
pub struct Handle {
    pub address: SocketAddr,
    pub view: View,
    pub relay: RelayHandle,
}
