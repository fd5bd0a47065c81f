//! Learns from the cluster where its API servers are. A missing right only leaves fewer to try.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use super::{Api, Event, InUse, NodeBody, Object, Reflector};
use crate::base::{Registry, Task, lock};
use crate::config::KubeAccess;

/// The endpoints of the Service `default/kubernetes`, which are the cluster's own list of its API servers.
pub const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints?fieldSelector=metadata.name%3Dkubernetes";
const NODES: &str = "/api/v1/nodes?labelSelector=node-role.kubernetes.io%2Fcontrol-plane";
/// The watches stay on a server until no user has had an answer from it for this long.
const LEAVE_AFTER: Duration = Duration::from_secs(4);

/// It is kept while the API is away, which is when it is needed.
#[derive(Default)]
pub struct Discovered {
    pub endpoints: Vec<SocketAddr>,
    /// The control-plane Nodes.
    pub nodes: Vec<Node>,
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

/// Two watches, which all groups and the Services share if they reach the API in the same way.
pub struct Discovery {
    in_use: watch::Sender<Option<InUse>>,
    last_answer: Mutex<Instant>,
    found: watch::Receiver<Discovered>,
    _task: Task,
}

impl Discovery {
    pub fn shared(access: &KubeAccess) -> Arc<Self> {
        static RUNNING: Registry<KubeAccess, Discovery> = Registry::new();
        RUNNING.get_or_create(access, || {
            let ((in_use, server), (sender, found)) = (watch::channel(None), watch::channel(Discovered::default()));
            let task = Task::spawn(async move {
                let set_endpoints = |lists: Vec<Vec<_>>| sender.send_modify(|found| found.endpoints = lists.concat());
                let endpoints = follow(server.clone(), ENDPOINTS, |it| endpoints_of(&it.body), set_endpoints);
                let nodes = follow(server, NODES, node_of, |nodes| sender.send_modify(|found| found.nodes = nodes));
                tokio::join!(endpoints, nodes);
            });
            Self { in_use, last_answer: Mutex::new(Instant::now()), found, _task: task }
        })
    }

    /// Each user calls this whenever a server answers it, so that the watches run on one that works.
    pub fn server_answered(&self, api: &Arc<Api>) {
        let mut last_answer = lock(&self.last_answer);
        self.in_use.send_if_modified(|in_use| {
            let is_same = in_use.as_ref().is_some_and(|current| current.api.is_same(api));
            let moves = !is_same && (in_use.is_none() || last_answer.elapsed() > LEAVE_AFTER);
            if moves {
                *in_use = Some(InUse { api: api.clone(), version: 0 });
            }
            if moves || is_same {
                *last_answer = Instant::now();
            }
            moves
        });
    }

    /// Ends the watches on this server, as their connections may be dead. The next answer restarts them.
    pub fn server_left(&self, api: &Api) {
        self.in_use.send_if_modified(|in_use| in_use.take_if(|current| current.api.is_same(api)).is_some());
    }

    pub fn found(&self) -> watch::Ref<'_, Discovered> {
        self.found.borrow()
    }
}

/// Passes the whole selection to `update` after each change. `keep` cuts each object down.
async fn follow<Body: DeserializeOwned, T: Clone + Send>(
    in_use: watch::Receiver<Option<InUse>>,
    selection: &str,
    keep: fn(Object<Body>) -> T,
    update: impl Fn(Vec<T>) + Send + Sync,
) {
    let mut objects = BTreeMap::new();
    let mut handle = |event| match event {
        Event::Put(key, object) => _ = objects.insert(key, keep(object)),
        Event::Deleted(key) => _ = objects.remove(&key),
        Event::Synced(_) => update(objects.values().cloned().collect()),
        Event::Lost(_) => {}
    };
    Reflector::optional(selection).follow(in_use, &mut handle).await;
}

fn node_of(Object { metadata, body }: Object<NodeBody>) -> Node {
    let internal = body.addresses().filter(|(kind, _)| *kind == "InternalIP");
    Node { name: metadata.name, addresses: internal.map(|(_, address)| address).collect() }
}

pub fn endpoints_of(object: &Value) -> Vec<SocketAddr> {
    let mut endpoints = Vec::new();
    for subset in object["subsets"].as_array().into_iter().flatten() {
        let Some(port) = subset["ports"][0]["port"].as_u64().and_then(|port| port.try_into().ok()) else { continue };
        let addresses = subset["addresses"].as_array().into_iter().flatten();
        let addresses = addresses.filter_map(|address| address["ip"].as_str()?.parse().ok());
        endpoints.extend(addresses.map(|address| SocketAddr::new(address, port)));
    }
    endpoints
}
