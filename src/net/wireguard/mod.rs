//! One WireGuard tunnel in the kernel: its link, its routing and its peer.
//!
//! Every node has the link, so that a takeover need not wait for it. Only the holder's has a route and a peer.

mod device;
#[cfg(test)]
mod in_a_namespace;
mod link;
mod routing;
mod rules;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use self::device::Device;
use self::link::Link;
pub use self::routing::Routing;
use super::netlink::Netlink;
use super::nftables::{self, Fingerprint};
use crate::config::wireguard::Tunnel;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this node's kernel has no WireGuard: load the module `wireguard`")]
    NoModule,
    #[error("another program's link has that name: remove it with `ip link del`, or rename the tunnel")]
    ForeignLink,
    #[error("its UDP port {0} is in use on this node: choose another")]
    PortInUse(u16),
    #[error(transparent)]
    Nftables(#[from] nftables::Refusal),
    #[error("the kernel says: {0}")]
    Kernel(#[from] io::Error),
}

/// Its methods may wait for other programs, so keep them off an election's thread.
pub struct KernelTunnel {
    settings: Tunnel,
    endpoint: SocketAddr,
    /// `None` until the link has been found or made.
    routing: Option<Arc<Routing>>,
    /// The nftables table as this process last wrote it.
    written: Option<Fingerprint>,
}

impl KernelTunnel {
    /// Changes nothing.
    pub fn new(settings: Tunnel, endpoint: SocketAddr) -> Self {
        Self { settings, endpoint, routing: None, written: None }
    }

    /// Makes or repairs all that a standby needs. The result is the same `Arc` for as long as it is valid.
    ///
    /// Several vipds on a node may know a tunnel, as a spare does. While another holds it, this changes nothing.
    pub fn prepare(&mut self, is_held: bool, replaces_link: bool) -> Result<Arc<Routing>, Error> {
        let netlink = Netlink::route()?;
        let link = Link::find_or_create(&self.settings.name, replaces_link, &netlink)?;
        let device = Device::open(link.index)?;
        let before = device.read()?;
        if let Some(of_deleted_link) = self.routing.take_if(|it| it.link != link.index && it.port != before.port) {
            self.written = None;
            of_deleted_link.uninstall(&netlink)?;
        }
        let found = self.routing_for(link.index, before.port);
        if !is_held && found.has_route(&netlink) {
            return Ok(found);
        }
        if !is_held && before.peer.is_some() {
            device.disconnect()?;
        }
        link.configure(self.settings.mtu, &netlink)?;
        if let Some(port) = self.settings.listen_port.filter(|port| *port != before.port) {
            // Without its rules, a tunnel with a peer could send although this node does not hold it.
            device.disconnect()?;
            found.uninstall(&netlink)?;
            device.listen_on(port)?;
        }
        let now = device.read()?;
        let routing = self.routing_for(link.index, now.port);
        routing.install(&netlink)?;
        if now.mark != routing.encrypted_mark() {
            device.set_mark(routing.encrypted_mark())?;
        }
        self.write_rules(&routing, is_held)?;
        Ok(routing)
    }

    fn routing_for(&mut self, link: u32, port: u16) -> Arc<Routing> {
        let has_ipv6 = self.endpoint.is_ipv6() || self.settings.addresses.iter().any(IpAddr::is_ipv6);
        if self.routing.take_if(|routing| (routing.link, routing.port) != (link, port)).is_some() {
            self.written = None;
        }
        self.routing.get_or_insert_with(|| Arc::new(Routing::new(link, port, has_ipv6))).clone()
    }

    /// Only the holder replaces a table that differs from its own, or two vipds would do so in turn for ever.
    fn write_rules(&mut self, routing: &Routing, is_held: bool) -> Result<(), Error> {
        let table = rules::table(&self.settings.name)?;
        let found = table.fingerprint();
        if self.written.is_none() || found.is_none() || is_held && found != self.written {
            rules::write(&table, &self.settings, routing.reply_mark())?;
            self.written = table.fingerprint();
        }
        Ok(())
    }

    fn device(&self) -> io::Result<Device> {
        Device::open(self.routing.as_ref().ok_or(io::ErrorKind::NotFound)?.link)
    }

    /// Gives the link its key and its peer, and begins a handshake now.
    pub fn connect(&self) -> io::Result<()> {
        self.device()?.connect(&self.settings, self.endpoint)
    }

    /// How many authentic bytes the peer has sent, handshakes included. `None` while the link has no peer.
    pub fn received(&self) -> io::Result<Option<u64>> {
        Ok(self.device()?.read()?.peer.map(|peer| peer.received))
    }

    /// Removes all that [`Self::prepare`] made, unless another vipd on this node holds the tunnel or will take it over.
    pub fn remove(self, is_held: bool) -> Result<(), Error> {
        let netlink = Netlink::route()?;
        let Some(routing) = self.routing.filter(|routing| is_held || !routing.has_route(&netlink)) else {
            return Ok(());
        };
        link::delete(routing.link, &netlink)?;
        routing.uninstall(&netlink)?;
        Ok(rules::table(&self.settings.name)?.delete()?)
    }
}
