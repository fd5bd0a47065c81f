//! Checks that settings can run on this node, before anything is started or stopped for them.

use super::SetupError;
use super::group::link_settings;
use crate::config::{Group, Services};
use crate::net::topology::Topology;
use crate::net::{self, placement};

/// Checks the privileges, the choice of links, and that no VIP is the node's own address. It changes nothing.
pub fn verify(groups: &[&Group], services: Option<&Services>) -> Result<(), SetupError> {
    // The local proxy alone needs no privileges.
    if groups.is_empty() && services.is_none() {
        return Ok(());
    }
    net::check_capabilities()?;
    let topology = Topology::read().map_err(net::Error::during("list the node's links"))?;
    let verify = |links, is_routed| match is_routed {
        true => placement::verify_routed(&links, &topology),
        false => placement::verify(&links, &topology),
    };
    for group in groups {
        verify(link_settings(group), group.routed.is_some())?;
    }
    if let Some(Services { interface, announcer, .. }) = services {
        verify(net::Settings { interface: interface.clone(), ..net::Settings::default() }, announcer.is_some())?;
    }
    Ok(())
}
