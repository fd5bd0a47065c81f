//! The settings of WireGuard tunnels, from wg-quick's files and from a Secret.
//!
//! A key may have been typed in any field, so no error here repeats a value.

mod secret;
#[cfg(test)]
pub mod tests;
mod tunnel;
mod wg_quick;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

pub use self::secret::{Entry, entries_of};
pub use self::tunnel::{Endpoint, Tunnel};
use super::keys::*;
use super::launch::PLACEHOLDER_FILE;
use super::values::Values;
use super::{ConfigError, Group, KubeAccess, ObjectName, parse, read, store};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireGuard {
    /// Those of the files.
    pub tunnels: Vec<Tunnel>,
    /// It has more, which may change at any time.
    pub secret: Option<(ObjectName, KubeAccess)>,
    /// Every address needs a tunnel.
    pub is_required: bool,
    /// Another program's WireGuard link is replaced if it has a tunnel's name.
    pub replaces_links: bool,
    /// The groups' lowest VIPs.
    pub leads: Vec<IpAddr>,
    /// All of the groups' VIPs.
    pub vips: Vec<IpAddr>,
}

/// Which addresses lack a tunnel that they need.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MissingTunnels {
    /// If every address needs a tunnel, those that have one.
    pub all_but: Option<BTreeSet<IpAddr>>,
    /// The addresses whose entries in the Secret cannot be used, each with the reason.
    pub unusable: BTreeMap<IpAddr, String>,
}

impl MissingTunnels {
    pub fn why(&self, address: IpAddr) -> Option<String> {
        let is_missing = self.all_but.as_ref().is_some_and(|present| !present.contains(&address));
        let missing = is_missing.then(|| format!("no WireGuard tunnel has the address {address}: add one for it"));
        self.unusable.get(&address).cloned().or(missing)
    }
}

pub(super) fn build(
    values: &Values,
    groups: &[Group],
    warnings: &mut Vec<String>,
) -> Result<Option<WireGuard>, ConfigError> {
    let secret = values.optional(&WIREGUARD_SECRET, parse::object_name("kube-system/wireguard"))?;
    let paths = values.list(&WIREGUARD_CONFIG, parse::path)?;
    if secret.is_none() && paths.is_empty() {
        return Ok(None);
    }
    let has_services = values.switch(&SERVICES)?;
    let mut tunnels = Vec::new();
    for path in paths.iter().filter(|path| *path != Path::new(PLACEHOLDER_FILE)) {
        let mut ignored = Vec::new();
        let tunnel = read::text(path).and_then(|text| {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let tunnel = wg_quick::parse(&name, &text, &mut ignored)?;
            tunnel.check_beside(&tunnels)?;
            check_follows_an_election(&tunnel, groups, has_services).map(|()| tunnel)
        });
        let what = || format!("cannot use {} for {}", path.display(), values.spelling(&WIREGUARD_CONFIG));
        tunnels.push(tunnel.map_err(|why| ConfigError::new(what()).note(why))?);
        warnings.extend(ignored.into_iter().map(|warning| format!("{}: {warning}", path.display())));
    }
    Ok(Some(WireGuard {
        tunnels,
        secret: secret.map(|name| store::kube_access(values).map(|access| (name, access))).transpose()?,
        is_required: values.switch(&WIREGUARD_ONLY)?,
        replaces_links: values.switch(&KUBE_VIP_LEFTOVERS)?,
        leads: groups.iter().map(Group::lead).collect(),
        vips: groups.iter().flat_map(|group| group.election.vips.clone()).collect(),
    }))
}

fn check_follows_an_election(tunnel: &Tunnel, groups: &[Group], has_services: bool) -> Result<(), String> {
    let address = tunnel.address();
    match groups.iter().find(|group| group.has_vip(address)) {
        Some(group) if group.routed.is_some() => Err(format!(
            "Several nodes may have {address}, as it is announced by a route, and a tunnel can end on only one."
        )),
        None if !has_services => Err(format!("Its first Address is not a VIP. Add --vip {address}")),
        _ => Ok(()),
    }
}
