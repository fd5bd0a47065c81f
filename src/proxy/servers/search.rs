//! Joins the cluster's list, the cache and the seeds into one list of servers, and keeps a check running for each.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout};
use tracing::{Instrument, info};

use super::members::Members;
use super::{Found, Health, Search, Server, Source, cache, check, discover, seeds};
use crate::kubernetes::{Credential, CredentialLoader};

const LOOK_AT_FILES_EVERY: Duration = Duration::from_secs(1);
const LOOK_AT_LINKS_EVERY: Duration = Duration::from_secs(10);

/// What the tasks of one search share.
#[derive(Clone)]
pub struct SearchState {
    pub found: watch::Sender<Found>,
    pub recheck: watch::Sender<()>,
    /// Or why there is none.
    pub credential: watch::Receiver<Result<Arc<Credential>, String>>,
}

impl SearchState {
    /// The credential, unless an impostor at an address that the user did not give could steal it.
    pub fn credential_for(&self, server: &Server) -> Result<Arc<Credential>, String> {
        let credential = self.credential.borrow().clone()?;
        match credential.verifies_servers() || server.local || server.source == Source::Seed {
            true => Ok(credential),
            false => Err("the kubeconfig does not verify servers, so it is shown only to seeds".into()),
        }
    }

    /// Wakes those who watch only if `change` changed something.
    pub fn update(&self, change: impl FnOnce(&mut Found)) {
        self.found.send_if_modified(|found| {
            let before = found.clone();
            change(found);
            *found != before
        });
    }
}

pub async fn run(mut searches: watch::Receiver<Search>, found: watch::Sender<Found>, recheck: watch::Sender<()>) {
    let members = watch::Sender::<Members>::default();
    loop {
        let search = searches.borrow_and_update().clone();
        let remembered = search.cache.as_deref().map(cache::read).unwrap_or_default();
        members.send_modify(|members| members.remember(&remembered, Instant::now()));

        let credentials = CredentialLoader::new(&search.access);
        let credential = watch::Sender::new(credentials.current());
        let state = SearchState { found: found.clone(), recheck: recheck.clone(), credential: credential.subscribe() };
        let seeds = watch::Sender::default();
        tokio::select! {
            biased;
            _ = searches.changed() => {}
            () = follow_files(credentials, &credential) => {}
            () = seeds::follow(&search, &state, &seeds) => {}
            () = keep_list(&search, &state, members.subscribe(), seeds.subscribe()) => {}
            () = discover::follow(&state, &members) => {}
            () = cache::keep(search.cache.as_deref(), remembered, &state, members.subscribe()) => {}
        }
    }
}

async fn follow_files(credentials: CredentialLoader, shared: &watch::Sender<Result<Arc<Credential>, String>>) {
    loop {
        tokio::time::sleep(LOOK_AT_FILES_EVERY).await;
        let new = credentials.current();
        shared.send_if_modified(|old| {
            let is_same = old.as_ref().map(Arc::as_ptr) == new.as_ref().map(Arc::as_ptr);
            *old = new;
            !is_same
        });
    }
}

async fn keep_list(
    search: &Search,
    state: &SearchState,
    mut members: watch::Receiver<Members>,
    mut seeds: watch::Receiver<Vec<SocketAddr>>,
) {
    let (mut tasks, mut checks) = (JoinSet::new(), BTreeMap::<SocketAddr, AbortHandle>::new());
    loop {
        let mut servers = list(search, &members.borrow_and_update(), &seeds.borrow_and_update(), &own_addresses());
        checks.retain(|address, check| {
            let stays = servers.iter().any(|server| server.address == *address);
            if !stays {
                check.abort();
            }
            stays
        });
        while tasks.try_join_next().is_some() {}
        for &Server { address, .. } in &servers {
            let check = || tasks.spawn(check::follow(address, state.clone()).in_current_span());
            checks.entry(address).or_insert_with(check);
        }
        state.update(|found| {
            for server in &mut servers {
                match found.servers.iter().find(|old| server.is_at(old.address)) {
                    Some(old) => (server.health, server.why) = (old.health, old.why.clone()),
                    None if server.source == Source::Cluster => info!("learnt of the API server {}", server.address),
                    None => {}
                }
            }
            found.servers = servers;
        });
        let change = async {
            tokio::select! { _ = members.changed() => {}, _ = seeds.changed() => {} }
        };
        let _ = timeout(LOOK_AT_LINKS_EVERY, change).await;
    }
}

fn list(search: &Search, members: &Members, seeds: &[SocketAddr], own: &[IpAddr]) -> Vec<Server> {
    let is_own = |address: SocketAddr| address.ip().is_loopback() || own.contains(&address.ip());
    let is_the_proxy = |address: SocketAddr| {
        search.proxy.is_some_and(|proxy| {
            let is_wildcard = proxy.ip().is_unspecified() || address.ip().is_loopback();
            address == proxy || (address.port() == proxy.port() && is_wildcard && is_own(address))
        })
    };
    let loopback = (SocketAddr::from((Ipv4Addr::LOCALHOST, search.access.port)), Source::Loopback);
    let seeds = seeds.iter().map(|seed| (*seed, Source::Seed));

    let mut servers: Vec<Server> = Vec::new();
    for (address, source) in members.all().chain([loopback]).chain(seeds) {
        if !is_the_proxy(address) && !servers.iter().any(|known| known.is_at(address)) {
            let local = source != Source::Seed && is_own(address);
            servers.push(Server {
                address,
                local,
                source,
                health: Health::Unchecked,
                why: "is not checked yet".into(),
            });
        }
    }
    servers.sort_by_key(|server| (server.source == Source::Seed, server.address));
    servers
}

fn own_addresses() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| entry.address);
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    addresses.filter_map(ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::KubeAccess;

    fn listed(proxy: &str, cluster: &[&str], seeds: &[&str]) -> Vec<String> {
        let parse = |all: &[&str]| all.iter().map(|text| text.parse().unwrap()).collect::<Vec<SocketAddr>>();
        let access = KubeAccess { kubeconfigs: Vec::new(), server: None, port: 6443, control_plane: false };
        let search = Search { access, seeds: Vec::new(), cache: None, proxy: proxy.parse().ok() };
        let mut members = Members::default();
        members.set_listed(&parse(cluster), Instant::now());
        let own = ["192.0.2.11", "192.0.2.100"].map(|text| text.parse().unwrap());
        let servers = list(&search, &members, &parse(seeds), &own);
        servers.iter().map(|it| format!("{}{}", it.address, if it.local { " local" } else { "" })).collect()
    }

    #[test]
    fn the_local_server_is_listed_once_and_a_vip_on_this_node_is_not_it() {
        assert_eq!(listed("", &[], &["192.0.2.100:6443"]), ["127.0.0.1:6443 local", "192.0.2.100:6443"]);
        assert_eq!(
            listed("", &["192.0.2.12:6443", "192.0.2.11:6443"], &["192.0.2.12:6443", "[::1]:6443"]),
            ["192.0.2.11:6443 local", "192.0.2.12:6443"]
        );
    }

    #[test]
    fn the_proxy_is_never_its_own_server() {
        let seeds = ["127.0.0.1:7445", "[::1]:7445", "192.0.2.11:7445", "192.0.2.12:7445"];
        assert_eq!(listed("0.0.0.0:7445", &[], &seeds), ["127.0.0.1:6443 local", "192.0.2.12:7445"]);
        assert_eq!(listed("127.0.0.1:6443", &["192.0.2.12:6443"], &["127.0.0.1:6443"]), ["192.0.2.12:6443"]);
    }
}
