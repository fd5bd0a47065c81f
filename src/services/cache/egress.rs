//! Which Services may use an address for egress, where it must then be, and the plan for this node.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Cache, namespace};
use crate::base::Family;
use crate::base::egress::{Filter, KubeVipChains, Plan, Rules, Translation, is_in};
use crate::config::Egress;
use crate::election::assign::{Eligible, NodeName};
use crate::kubernetes::Key;
use crate::services::egress::{Listed, Networks, problem};
use crate::services::published::Medium;
use crate::services::service::{Problem, Service};

/// The most that one node has. The oldest Services come first.
const MAX_TRANSLATIONS: usize = 1024;
/// The most of one Service on one node.
const MAX_PODS: usize = 1000;
/// A cloud's metadata service and a node's DNS cache are there, and they know the node only by its own address.
const LINK_LOCAL: [&str; 2] = ["169.254.0.0/16", "fe80::/10"];

#[derive(Default)]
pub struct EgressUsers {
    /// The Services that use each wanted address for egress.
    by_address: BTreeMap<IpAddr, Vec<Key>>,
    /// The namespaces whose pods may have changed.
    changed: BTreeSet<String>,
    /// The plan may have changed.
    pub is_outdated: bool,
}

impl Service {
    pub(super) fn wants_egress_from(&self, address: IpAddr) -> bool {
        self.egress.as_ref().is_some_and(|request| request.families.contains(&Family::of(address)))
    }

    /// An outside host may trust the address. So another namespace needs the first Service's consent to send from it.
    fn may_send_from_address_of(&self, key: &str, (first_key, first): (&Key, &Self)) -> bool {
        namespace(key) == namespace(first_key) || self.sharing_key.is_some() && self.sharing_key == first.sharing_key
    }
}

/// Those of an address's sharers that use it for egress.
pub(super) fn egress_users<'a>(sharers: &[(&'a Key, &'a Service)], address: IpAddr) -> Vec<(&'a Key, &'a Service)> {
    let uses = |(key, service): &(&Key, &Service)| {
        service.wants_egress_from(address) && service.may_send_from_address_of(key, sharers[0])
    };
    sharers.iter().copied().filter(uses).collect()
}

impl Cache {
    /// What stands in the way of a Service's egress. It is served all the same.
    pub(super) fn egress_problem(&self, key: &Key, service: &Service, addresses: &[IpAddr]) -> Option<Problem> {
        let of_address = |address: &IpAddr| {
            if self.is_vip(*address) {
                return Some(format!("{address}, a group's VIP, cannot follow the pods. Egress needs another address"));
            }
            let first = *self.sharers(*address).first()?;
            (!service.may_send_from_address_of(key, first))
                .then(|| format!("{} had {address} first. For egress, give both the same vipd/sharing-key", first.0))
        };
        let obstacle = || addresses.iter().filter(|it| service.wants_egress_from(**it)).find_map(of_address);
        service.egress.as_ref()?.problem.clone().or_else(|| obstacle().map(problem))
    }

    /// The nodes whose pods do not serve. A pod may need its egress to become ready.
    pub(super) fn unready_nodes(&self, key: &Key) -> impl Iterator<Item = &NodeName> {
        self.slices_of.get(key).into_iter().flatten().flat_map(|slice| &self.slices[slice].unready_nodes)
    }

    /// Routers spread the replies over all nodes that have a route, and only one knows the connection. So a routed
    /// address is announced by one node: the one that the Service names, while no other is fitter.
    pub(super) fn one_node_if_routed(&self, address: IpAddr, service: &Service, eligible: Eligible) -> Eligible {
        let pool = self.pools.containing(address).and_then(|pool| pool.announcing.as_ref());
        let (true, Eligible::Only(nodes)) = (self.announcing_by(pool).routed, &eligible) else { return eligible };
        let shown = service.published.announcements();
        let is_named = |node: &NodeName| {
            shown.iter().any(|it| it.address == address && it.medium == Medium::Route && it.node == *node)
        };
        let best = nodes.iter().min_by_key(|node| (self.nodes.fitness_of(node), !is_named(node)));
        Eligible::Only(best.into_iter().cloned().collect())
    }

    /// Call it for each address that was dirty.
    pub(super) fn review_egress(&mut self, address: IpAddr, has_egress: bool) {
        let users = if has_egress { egress_users(&self.sharers(address), address) } else { Vec::new() };
        let users = Vec::from_iter(users.into_iter().map(|(key, _)| key.clone()));
        let before = self.egress.by_address.remove(&address);
        let newcomers = users.iter().filter(|key| before.as_ref().is_none_or(|before| !before.contains(key)));
        self.egress.changed.extend(newcomers.map(|key| namespace(key).into()));
        self.egress.is_outdated |= before.is_some() || has_egress;
        self.egress.by_address.extend(has_egress.then_some((address, users)));
    }

    /// Call it for every change to a Service's slices, even in the fields that vipd does not keep.
    pub(super) fn note_pods_changed(&mut self, key: &Key) {
        if self.services.get(key).is_some_and(|service| service.egress.is_some()) {
            self.egress.changed.insert(namespace(key).into());
            self.egress.is_outdated = true;
        }
    }

    /// The Nodes decide what is inside the cluster, and which of them routes an address.
    pub(super) fn note_nodes_changed(&mut self) {
        self.dirty_addresses.extend(self.egress.by_address.keys());
    }

    /// Each use of an address by a Service that may have a pod on this node.
    fn local_uses(&self) -> impl Iterator<Item = (IpAddr, &Key, &Service, &Arc<Filter>)> {
        let uses = self.egress.by_address.iter().flat_map(|(address, keys)| keys.iter().map(|key| (*address, key)));
        uses.filter_map(|(address, key)| {
            let mut nodes = self.endpoints(key).filter_map(|it| it.node.as_ref()).chain(self.unready_nodes(key));
            let is_local = self.endpoints_forbidden || nodes.any(|node| *node == self.nodes.own_name);
            let service = &**self.services.get(key).filter(|_| is_local)?;
            Some((address, key, service, service.egress.as_ref()?.filter.as_ref()?))
        })
    }

    /// The namespaces whose pods the plan needs, and those whose pods may have changed since the last call.
    pub fn take_egress_namespaces(&mut self) -> (BTreeSet<String>, BTreeSet<String>) {
        self.egress.is_outdated = false;
        let changed = mem::take(&mut self.egress.changed);
        (self.local_uses().map(|(_, key, ..)| namespace(key).into()).collect(), changed)
    }

    pub fn egress_plan(&self, listed: &Listed) -> Plan {
        let Some(settings) = &self.settings.egress else { return Plan::default() };
        let services = self.egress.by_address.values().flatten().filter_map(|key| self.services.get(key));
        let service_uids = BTreeSet::from_iter(services.filter_map(|it| Some(it.egress.as_ref()?.uid.clone())));
        let table = settings.kube_vip_table.clone().filter(|_| !service_uids.is_empty());
        let mut plan = Plan { kube_vip: table.map(|table| KubeVipChains { table, service_uids }), ..Plan::default() };

        let mut translations = self.translations(listed);
        let Some(networks) = listed.networks.as_ref().filter(|_| !translations.is_empty()) else { return plan };
        if translations.len() > MAX_TRANSLATIONS {
            translations.truncate(MAX_TRANSLATIONS);
            plan.problem =
                Some(format!("egress is limited to the {MAX_TRANSLATIONS} oldest uses of an address on a node"));
        }
        let pod_networks = self.pod_networks(settings, networks);
        if let Some(pod) = translations.iter().flat_map(|it| &it.pods).find(|pod| !is_in(&pod_networks, **pod)) {
            plan.problem = Some(format!(
                "the pod at {pod} is in no known pod network, so its connections to other pods may also leave from its \
                 Service's address. Name the network with --egress-pod-network"
            ));
        }
        let services =
            if settings.service_networks.is_empty() { &networks.services } else { &settings.service_networks };
        let nodes = self.nodes.iter().flat_map(|(_, node)| &node.addresses).copied().map(IpNet::from);
        let link_local = LINK_LOCAL.iter().filter_map(|network| network.parse::<IpNet>().ok());
        let cluster = pod_networks.into_iter().chain(services.iter().copied()).chain(nodes).chain(link_local);
        Plan { rules: Rules { translations, cluster: IpNet::aggregate(&cluster.collect()) }, ..plan }
    }

    fn pod_networks(&self, settings: &Egress, networks: &Networks) -> Vec<IpNet> {
        if !settings.pod_networks.is_empty() {
            return settings.pod_networks.clone();
        }
        let of_nodes = self.nodes.iter().flat_map(|(_, node)| &node.pod_networks);
        IpNet::aggregate(&of_nodes.chain(&networks.pods).copied().collect())
    }

    fn translations(&self, listed: &Listed) -> Vec<Translation> {
        let mut uses = Vec::from_iter(self.local_uses());
        uses.sort_by_key(|(_, key, service, _)| (service.created, *key));
        let translation = |(address, key, service, filter): (IpAddr, &Key, &Service, &Arc<Filter>)| {
            let pods = listed.pods.get(namespace(key))?.iter();
            let selected =
                pods.filter(|pod| service.local_pods.iter().all(|(name, it)| pod.labels.get(name) == Some(it)));
            let is_usable = |pod: &IpAddr| Family::of(*pod) == Family::of(address) && self.owners.get(*pod).is_none();
            let pods =
                BTreeSet::from_iter(selected.flat_map(|pod| &pod.addresses).copied().filter(is_usable).take(MAX_PODS));
            (!pods.is_empty()).then(|| Translation { address, pods, filter: filter.clone() })
        };
        uses.into_iter().filter_map(translation).collect()
    }
}
