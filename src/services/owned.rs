//! Learns which addresses belong to something other than a Service: from the cluster, and from this node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cache::{Cache, Owned, Owner, Source};
use super::node::Node;
use super::shared::{Component, Shared};
use super::watches;
use crate::election::assign::SyncState;
use crate::kubernetes::{
    ENDPOINTS, Event, GROUP_LABEL, GROUP_VIPS, Key, NoBody, NodeBody, Object, Reflector, WatchError, endpoints_of,
    escape, leases_in,
};

/// Where groups keep their Leases by default.
const SYSTEM_NAMESPACE: &str = "kube-system";
/// The most addresses that are read from one Node or Lease.
const MAX_ADDRESSES: usize = 1024;

/// What this node knows of its own network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalNetwork {
    /// Every address on its links.
    pub addresses: Arc<BTreeSet<IpAddr>>,
    pub own: BTreeSet<IpAddr>,
    pub gateways: BTreeSet<IpAddr>,
    pub broadcasts: BTreeSet<IpAddr>,
    /// The names of its links.
    pub links: BTreeSet<String>,
    pub subnets: BTreeSet<IpNet>,
    /// The VIPs of the vipd groups on this node and on its links.
    pub vips: BTreeSet<IpAddr>,
    /// kube-proxy runs in IPVS mode.
    pub ipvs_mode: bool,
    /// The node has listened for long enough to have heard every group that has a holder.
    pub has_listened: bool,
}

/// No address is announced before each of these sources has been read, or has turned out to be forbidden.
pub async fn run(shared: &Shared) {
    // A tenant can write Leases in its own namespace, so only those in the administrator's are believed.
    let namespaces = BTreeSet::from([SYSTEM_NAMESPACE, &shared.settings.lease.namespace]);
    let leases = namespaces.into_iter().enumerate().map(|(index, namespace)| {
        let selection = format!("{}?labelSelector={}", leases_in(namespace), escape(GROUP_LABEL));
        follow(shared, Component::GroupLeases(index), selection, owned(Source::Lease, vips_of))
    });
    let set_node = |cache: &mut Cache, key: Key, node: Option<Object<NodeBody>>| {
        cache.set_node(key.trim_start_matches('/'), node.as_ref().map(|node| Node::read(node, &shared.settings)));
        cache.set_owned(Source::Node(key), node.map(addresses_of).unwrap_or_default());
    };
    tokio::join!(
        this_node(shared),
        follow(shared, Component::Nodes, "/api/v1/nodes".into(), set_node),
        follow(shared, Component::ApiServers, ENDPOINTS.into(), owned(Source::Endpoints, api_servers_of)),
        join_all(Vec::from_iter(leases)),
    );
}

async fn this_node(shared: &Shared) {
    shared.lock().sync_states.insert(Component::LocalNetwork, SyncState::Missing);
    let (mut local, mut sync_state) = (shared.local_network.clone(), shared.sync_state.subscribe());
    let mut vips = BTreeSet::new();
    loop {
        let (network, is_current) =
            (local.borrow_and_update().clone(), *sync_state.borrow_and_update() == SyncState::Current);
        if let Some(network) = network {
            // A control plane that is down is silent for as long as the API is, and will need its VIP again.
            if is_current {
                vips.clear();
            }
            vips.extend(&network.vips);
            let owned = (Owner::NodeAlias.of(network.own))
                .chain(Owner::Gateway.of(network.gateways))
                .chain(Owner::Subnet.of(network.broadcasts))
                .chain(Owner::GroupOnLink.of(vips.clone()));
            shared.lock().cache.set_owned(Source::ThisNode, owned.collect());
            shared.lock().cache.set_heard_vips(network.vips);
            shared.lock().cache.set_local_addresses(network.addresses);
            shared.lock().cache.set_links(network.links, network.subnets);
            shared.lock().cache.set_ipvs_mode(network.ipvs_mode);
            watches::mark_synced(shared, Component::LocalNetwork);
            shared.has_listened.send_replace(network.has_listened);
        }
        tokio::select! {
            Ok(()) = local.changed() => {}
            _ = sync_state.changed() => {}
        }
    }
}

fn owned<Body>(
    source: fn(Key) -> Source,
    read: fn(Object<Body>) -> Vec<Owned>,
) -> impl Fn(&mut Cache, Key, Option<Object<Body>>) + Sync {
    move |cache, key, object| cache.set_owned(source(key), object.map(read).unwrap_or_default())
}

/// Keeps the cache up to date with one selection of objects. The role need not allow it to be read.
pub(super) async fn follow<Body: DeserializeOwned>(
    shared: &Shared,
    component: Component,
    selection: String,
    set: impl Fn(&mut Cache, Key, Option<Object<Body>>) + Sync,
) {
    shared.lock().sync_states.insert(component, SyncState::Missing);
    let mut handle = |event| match event {
        Event::Put(key, object) => set(&mut shared.lock().cache, key, Some(object)),
        Event::Deleted(key) => set(&mut shared.lock().cache, key, None),
        Event::Synced(_) | Event::Lost(WatchError { forbidden: true, .. }) => {
            _ = watches::mark_synced(shared, component)
        }
        Event::Lost(WatchError { why, .. }) => {
            shared.set_error(component, why.map(|why| format!("cannot watch {selection}: {why}")));
        }
    };
    Reflector::optional(&selection).follow(shared.server.subscribe(), &mut handle).await;
}

/// A kubelet without `--node-ip` reports the first address of its link. Linux lists the newest IPv6 address first, so
/// that may be one that the node only holds for a Service.
fn addresses_of(node: Object<NodeBody>) -> Vec<Owned> {
    let mut owned: Vec<Owned> = Vec::new();
    for (kind, address) in node.body.addresses().take(MAX_ADDRESSES) {
        let is_first_ipv4 = address.is_ipv4() && !owned.iter().any(|it| it.owner == Owner::Node);
        let owner = if kind == "InternalIP" && is_first_ipv4 { Owner::Node } else { Owner::NodeAlias };
        owned.push(Owned { address, owner });
    }
    owned
}

fn api_servers_of(endpoints: Object<Value>) -> Vec<Owned> {
    Owner::ApiServer.of(endpoints_of(&endpoints.body).iter().map(|server| server.ip())).collect()
}

fn vips_of(lease: Object<NoBody>) -> Vec<Owned> {
    let vips = lease.metadata.annotations.get(GROUP_VIPS).into_iter().flat_map(|list| list.split(','));
    Owner::Group.of(vips.filter_map(|vip| vip.parse().ok()).take(MAX_ADDRESSES)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_nodes_first_internal_ipv4_address_is_sure_to_be_its_own() {
        let listed = [
            ("InternalIP", "2001:db8::64", Owner::NodeAlias),
            ("ExternalIP", "203.0.113.1", Owner::NodeAlias),
            ("InternalIP", "192.0.2.11", Owner::Node),
            ("InternalIP", "192.0.2.100", Owner::NodeAlias),
        ];
        let addresses = listed.map(|(kind, address, _)| json!({ "type": kind, "address": address }));
        let node = serde_json::from_value(json!({ "metadata": {}, "status": { "addresses": addresses } })).unwrap();
        let expected = listed.map(|(_, address, owner)| Owned { address: address.parse().unwrap(), owner });
        assert_eq!(addresses_of(node), expected);
    }
}
