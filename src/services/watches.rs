//! Feeds the cache from the API. While a watch is down, the cache stays as it was.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use super::cache::Cache;
use super::dynamic::dhcp_clients::unix_time;
use super::node::{Fitness, Node, Unfitness};
use super::owned;
use super::service::Service;
use super::shared::{Component, Shared};
use super::slice::Slice;
use super::subnets;
use crate::base::jitter;
use crate::config::LeaseName;
use crate::election::assign::SyncState;
use crate::kubernetes::{Event, Key, NoBody, NodeBody, Object, Reflector, WatchError, leases_in};

const NOT_HEADLESS: &str = "labelSelector=%21service.kubernetes.io%2Fheadless";
const RETRY_FORBIDDEN_EVERY: Duration = Duration::from_secs(5);
const POLL_LEASE_EVERY: Duration = Duration::from_secs(1);

pub fn one_lease(LeaseName { namespace, name }: &LeaseName) -> Reflector {
    Reflector::of_one(&leases_in(namespace), name, Some(POLL_LEASE_EVERY))
}

pub async fn run(shared: Arc<Shared>) {
    let (shared, kube_vip) = (&*shared, &shared.settings.kube_vip);
    let leases: Vec<(Reflector, Option<&LeaseName>)> = match kube_vip.own_leases {
        Some(_) if shared.settings.namespace.is_none() => {
            let all = "/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.namespace%21%3Dkube-node-lease";
            vec![(Reflector::new(all), None)]
        }
        own => {
            let is_covered =
                |it: &LeaseName| own.is_some() && shared.settings.namespace.as_ref() == Some(&it.namespace);
            let common = kube_vip.leases.iter().filter(|it| !is_covered(it)).map(|it| (one_lease(it), Some(it)));
            let own =
                own.map(|_| (Reflector::new(&collection(shared, "/apis/coordination.k8s.io/v1", "leases")), None));
            common.chain(own).collect()
        }
    };
    let components =
        [Component::Services, Component::Endpoints].into_iter().chain((0..leases.len()).map(Component::Leases));
    shared.lock().sync_states.extend(components.map(|component| (component, SyncState::Missing)));
    let leases =
        leases.into_iter().enumerate().map(|(index, (reflector, name))| self::leases(shared, index, reflector, name));
    let leases = join_all(Vec::from_iter(leases));
    tokio::join!(
        own_node(shared),
        services(shared),
        endpoints(shared),
        namespaces(shared),
        leases,
        subnets::run(shared),
        owned::run(shared)
    );
}

fn collection(shared: &Shared, group: &str, kind: &str) -> String {
    match &shared.settings.namespace {
        Some(namespace) => format!("{group}/namespaces/{namespace}/{kind}"),
        None => format!("{group}/{kind}"),
    }
}

/// Returns whether the watch was not current before.
pub fn mark_synced(shared: &Shared, component: Component) -> bool {
    let is_change = {
        let mut state = shared.lock();
        let before = state.sync_states.insert(component, SyncState::Current);
        shared.publish(&mut state);
        before != Some(SyncState::Current)
    };
    shared.set_error(component, None);
    if matches!(component, Component::OwnNode | Component::Nodes | Component::LocalNetwork) {
        shared.check_own_node();
    }
    is_change
}

fn mark_lost(shared: &Shared, component: Component, what: &str, error: WatchError) {
    if let Some(why) = error.why {
        shared.set_error(component, Some(format!("cannot watch the {what}: {why}")));
    }
    let mut state = shared.lock();
    if let Some(sync_state @ SyncState::Current) = state.sync_states.get_mut(&component) {
        *sync_state = SyncState::Stale;
    }
    shared.publish(&mut state);
}

/// Only a pool's selector needs their labels.
async fn namespaces(shared: &Shared) {
    let set = |cache: &mut Cache, key: Key, namespace: Option<Object<NoBody>>| {
        cache.set_namespace(key.trim_start_matches('/'), namespace.map(|it| it.metadata.labels.into_iter().collect()));
    };
    if shared.settings.may_select_namespaces() {
        owned::follow(shared, Component::Namespaces, "/api/v1/namespaces".into(), set).await;
    }
}

async fn services(shared: &Shared) {
    let mut reflector = Reflector::new(&collection(shared, "/api/v1", "services"));
    let mut lists_asked = shared.lists_asked.subscribe();
    loop {
        let asked = *lists_asked.borrow_and_update();
        reflector.list_again();
        let mut handle = |event| match event {
            Event::Put(key, object) => {
                let service = Service::read(object, &shared.settings);
                let mut state = shared.lock();
                if service.as_ref().is_some_and(|service| service.dynamic.is_some()) {
                    state.cache.set_unix_time(unix_time());
                    shared.wake_resolver.notify_one();
                    shared.wake_dhcp.notify_one();
                }
                state.cache.set_service(&key, service);
                state.is_relisting = true;
            }
            Event::Deleted(key) => shared.lock().cache.set_service(&key, None),
            Event::Synced(_) => {
                shared.lock().is_relisting = false;
                mark_synced(shared, Component::Services);
                shared.lists_done.send_if_modified(|done| std::mem::replace(done, asked) != asked);
                if shared.lock().cache.is_contended() {
                    shared.wake_renewer.notify_one();
                }
            }
            Event::Lost(error) => mark_lost(shared, Component::Services, "Services", error),
        };
        tokio::select! {
            () = reflector.follow(shared.server.subscribe(), &mut handle) => {}
            _ = lists_asked.changed() => {}
        }
    }
}

/// Older roles of kube-vip may read Endpoints but not EndpointSlices, and the oldest may read neither. The first kind
/// that can be watched is kept to.
async fn endpoints(shared: &Shared) {
    let kinds = [("EndpointSlices", "/apis/discovery.k8s.io/v1"), ("Endpoints", "/api/v1")];
    for (attempt, (kind, group)) in kinds.into_iter().cycle().enumerate() {
        let mut reflector =
            Reflector::new(&format!("{}?{NOT_HEADLESS}", collection(shared, group, &kind.to_lowercase())));
        let (refused, mut has_read) = (tokio::sync::Notify::new(), false);
        let mut handle = |event| match event {
            Event::Put(key, object) => shared.lock().cache.set_slice(&key, Slice::read(object)),
            Event::Deleted(key) => shared.lock().cache.set_slice(&key, None),
            Event::Synced(_) => {
                has_read = true;
                shared.lock().cache.set_endpoints_forbidden(false);
                mark_synced(shared, Component::Endpoints);
            }
            Event::Lost(error) if error.forbidden && !has_read => {
                shared.lock().cache.clear_slices();
                if attempt == 1 {
                    warn!(
                        "the role allows neither EndpointSlices nor Endpoints to be watched, so a Service's address \
                         may go to a node without its pods. Allow list and watch on EndpointSlices"
                    );
                    shared.lock().cache.set_endpoints_forbidden(true);
                    mark_synced(shared, Component::Endpoints);
                }
                refused.notify_one();
            }
            Event::Lost(error) => mark_lost(shared, Component::Endpoints, kind, error),
        };
        tokio::select! {
            () = reflector.follow(shared.server.subscribe(), &mut handle) => {}
            () = refused.notified() => {}
        }
        if attempt % 2 == 1 {
            sleep(jitter(RETRY_FORBIDDEN_EVERY)).await;
        }
    }
}

/// A node that may not read its Node counts as fit.
async fn own_node(shared: &Shared) {
    shared.lock().sync_states.insert(Component::OwnNode, SyncState::Missing);
    let mut reflector = Reflector::of_one("/api/v1/nodes", &shared.node_name, None);
    let mut handle = |event: Event<NodeBody>| {
        let node = match event {
            Event::Put(_, node) => Some(Node::read(&node, &shared.settings)),
            Event::Deleted(_) => None,
            Event::Synced(_) | Event::Lost(WatchError { why: Some(_), busy: false, .. }) => {
                mark_synced(shared, Component::OwnNode);
                return;
            }
            Event::Lost(_) => return,
        };
        let cache = &mut shared.lock().cache;
        let before = cache.nodes.own_unfitness();
        cache.set_own_node(node);
        match cache.nodes.own_unfitness() {
            unchanged if unchanged == before => {}
            None => info!("this Node is fit to announce Services again"),
            Some(why @ Unfitness::Labelled) => warn!(
                "this node holds no Service's address, as its Node {why}. Remove that, or add --services-on-excluded-nodes"
            ),
            Some(why) if why.fitness() == Fitness::Excluded => {
                warn!("this node holds no Service's address, as its Node {why}")
            }
            Some(why) => warn!("this node leaves the Services' addresses to other nodes, as its Node {why}"),
        }
    };
    reflector.follow(shared.server.subscribe(), &mut handle).await;
}

async fn leases(shared: &Shared, index: usize, mut reflector: Reflector, name: Option<&LeaseName>) {
    let component = Component::Leases(index);
    let set = |key, lease| {
        if shared.lock().cache.set_lease(Instant::now(), &key, lease) {
            shared.wake_renewer.notify_one();
        }
    };
    let mut has_read = false;
    let mut handle = |event| match (event, name) {
        (Event::Put(key, object), _) => set(key, Some(shared.lease_writer().read(&object))),
        (Event::Deleted(key), _) => set(key, None),
        (Event::Synced(_), _) => {
            has_read = true;
            if mark_synced(shared, component) {
                shared.lock().cache.resume_leases(Instant::now());
            }
        }
        // The later ones are where older versions keep it, and a role may cover only the first.
        (Event::Lost(error), Some(name)) if error.forbidden && !has_read && index > 0 => {
            shared.lock().cache.ignore_lease(&name.to_string());
            mark_synced(shared, component);
        }
        (Event::Lost(error), None) if error.forbidden && !has_read => {
            if mark_synced(shared, component) {
                warn!(
                    "the role does not allow Leases to be watched, so vipd cannot see which Services a kube-vip \
                     serves. If one still runs, allow list and watch on Leases"
                );
            }
        }
        (Event::Lost(error), _) => mark_lost(shared, component, "Leases of kube-vip", error),
    };
    reflector.follow(shared.server.subscribe(), &mut handle).await;
}
