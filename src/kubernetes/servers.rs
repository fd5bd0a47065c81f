//! In which order to try the API servers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::discovery::Discovered;
use super::{Api, Credential, CredentialLoader, Discovery, Target};
use crate::config::KubeAccess;
use crate::http::dial::host_of;

/// The most API servers that one read may ask.
const MAX_SERVERS: usize = 24;

/// A VIP is never dialled. This node and its peers may run API servers.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    pub vips: Vec<IpAddr>,
    pub own: Vec<IpAddr>,
    pub peers: Vec<IpAddr>,
}

/// A place where an API server may be.
#[derive(Clone)]
pub struct Candidate {
    pub api: Arc<Api>,
    /// It is on this node.
    pub is_local: bool,
}

/// One user's list of servers.
pub struct ServerList {
    access: KubeAccess,
    pub credentials: CredentialLoader,
    pub discovery: Arc<Discovery>,
    candidates: Vec<Candidate>,
}

impl ServerList {
    pub fn new(access: &KubeAccess) -> Self {
        let (credentials, discovery) = (CredentialLoader::new(access), Discovery::shared(access));
        Self { access: access.clone(), credentials, discovery, candidates: Vec::new() }
    }

    /// The servers to try, best first, or why there is no credential. Each keeps its `Arc` while the credential lasts.
    pub fn candidates(&mut self, addresses: &Addresses) -> Result<&[Candidate], String> {
        let credential = self.credentials.current()?;
        let candidate = |target| {
            let is_local = is_local(&target, &self.access, addresses);
            let mut apis = self.candidates.iter().map(|known| &known.api);
            let known = apis.find(|api| api.target == target && Arc::ptr_eq(&api.credential, &credential));
            let api = known.cloned().unwrap_or_else(|| Arc::new(Api::new(target, credential.clone())));
            Candidate { api, is_local }
        };
        let targets = targets(&self.access, &credential, addresses, &self.discovery.found());
        self.candidates = targets.into_iter().map(candidate).collect();
        Ok(&self.candidates)
    }
}

fn is_local(target: &Target, access: &KubeAccess, addresses: &Addresses) -> bool {
    let is_own = |address: IpAddr| address.is_loopback() || addresses.own.contains(&address);
    access.control_plane && matches!(target, Target::Address(address) if is_own(address.ip()))
}

fn targets(access: &KubeAccess, credential: &Credential, addresses: &Addresses, found: &Discovered) -> Vec<Target> {
    let on_port = |address: &IpAddr| SocketAddr::new(*address, access.port);
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let local = loopback[..1].iter().chain(&addresses.own).chain(&loopback[1..]).map(on_port);
    let known = found.endpoints.iter().copied().chain(found.nodes.iter().flat_map(|node| &node.addresses).map(on_port));
    let peers = addresses.peers.iter().map(on_port);
    let candidates: Vec<_> = match access.control_plane {
        true => local.chain(known).chain(peers).collect(),
        false => known.chain(local).chain(peers).collect(),
    };

    let mut targets = Vec::new();
    for address in candidates {
        let target = Target::Address(address);
        // Anyone on the link can pose as a peer, so only a verified server is shown the credential.
        let trusted = credential.verifies_servers() || is_local(&target, access, addresses);
        if trusted && !addresses.vips.contains(&address.ip()) && !targets.contains(&target) {
            targets.push(target);
        }
    }
    targets.truncate(MAX_SERVERS - 1);
    if let Some(url) = &credential.server
        && host_of(url).parse().ok().is_none_or(|host| !addresses.vips.contains(&host))
    {
        let position = if access.control_plane { targets.len() } else { 0 };
        targets.insert(position, Target::Configured { url: url.clone(), avoid: addresses.vips.clone() });
    }
    targets
}
