//! The Kubernetes side of `--services`: which addresses are wanted, and on which nodes they may be. Start at [`start`].
//!
//! ```text
//!              watches                    Update
//! API server ───────────► Cache ───────────────► the daemon, on every node
//!     ▲                       │
//!     ├── writer, renewer ◄───┤  on the leader: addresses from the pools, status, and kube-vip's Leases
//!     └── publisher ◄─────────┘  on a node that has an Observation: where each address is announced
//! ```
//!
//! The [`cache`] does no I/O. A Service's status is the only lasting record of its address.

mod allocation_record;
mod cache;
mod config_map;
mod connection;
mod dynamic;
mod egress;
mod events;
mod ignored;
mod labels;
mod lease;
mod lease_renewer;
mod node;
mod owned;
mod passwords;
mod published;
mod publisher;
mod report;
mod service;
mod settings_record;
mod shared;
mod slice;
mod subnet_record;
mod subnets;
mod upnp;
mod vlans;
mod watches;
mod writer;

use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::base::egress::{Flush, Plan};
use crate::config::wireguard::MissingTunnels;
use crate::config::{Announcing, ListedSession, Services};
use crate::election::assign::{Departure, Eligible, NodeName, Outcome, SyncState};
use crate::kubernetes::Addresses;
pub use cache::Mismatch;
pub use node::Fitness;
pub use owned::LocalNetwork;
pub use report::{PoolReport, Report, ServiceReport};
pub use service::{Port, Protocol};
use shared::Shared;
pub use subnet_record::{Attachment, MainLeader, SubnetRecord, Witness};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    /// The same on all nodes that serve the same Services, and on no others. It comes once, before all else.
    Realm(u64),
    /// Sent again whenever it changes. An address that belongs to something else, such as a VIP, is never wanted.
    Wanted(IpAddr, DesiredState),
    Unwanted(IpAddr),
    /// It is unwanted because its DHCP lease has ended, which is certain even while the API is down.
    Expired(IpAddr),
    /// It is [`SyncState::Missing`] at first, and changes after the first list's addresses.
    SyncState(SyncState),
    /// It comes before the first list's addresses, and then whenever it changes.
    Fitness(Fitness),
    /// It too comes before the first list's addresses.
    Subnets(Arc<SubnetRecord>),
    /// Whether any pool or address is announced on a link. It comes after the addresses that it concerns.
    UsesLink(bool),
    /// All of this node's sessions with the ConfigMap's routers.
    BgpPeers(Vec<ListedSession>),
    /// It first comes after the first list's addresses.
    Egress(Arc<Plan>),
}

/// What this node has seen of where the addresses are announced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// This node leads the link of this address.
    OnLink { address: IpAddr, outcome: Outcome, departure: Option<Departure> },
    /// It no longer does, so what it said of the address is void.
    NotLeading(IpAddr),
    /// This node routes the address, unless there is an obstacle.
    Route { address: IpAddr, obstacle: Option<&'static str> },
    /// This node has taken over as leader from that one.
    PreviousLeader(NodeName),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredState {
    pub eligible: Eligible,
    /// The nodes that also suit the Services of other namespaces on this address, if that is a narrower choice.
    pub preferred: Vec<NodeName>,
    /// This node is a [last resort](Fitness::LastResort), and no fit node is known to route the address.
    pub lacks_fit_node: bool,
    /// What the address's pool says. `None` is as the settings say.
    pub announcing: Option<Announcing>,
    /// The link that a Service names, in place of the one in the settings. `auto` chooses by subnet.
    pub interface: Option<Arc<str>>,
    /// The only ports that may be reached, sorted. `None` leaves the address unfiltered.
    pub ports: Option<Vec<Port>>,
    /// Some pods' outgoing connections are to leave from it.
    pub has_egress: bool,
    pub flush: Option<Arc<Flush>>,
}

/// Starts following the Services, on the current runtime. `notify` must neither block nor call the handle.
///
/// Those of `already_wanted` that no Service has are reported as unwanted once the Services have been listed.
pub fn start(
    settings: &Services,
    node_name: &str,
    already_wanted: Vec<IpAddr>,
    local_network: watch::Receiver<Option<LocalNetwork>>,
    notify: impl Fn(Update) + Send + Sync + 'static,
) -> ServicesHandle {
    let shared = Arc::new(Shared::new(settings, node_name, already_wanted, local_network, Box::new(notify)));
    let mut tasks = JoinSet::new();
    tasks.spawn(connection::run(shared.clone()).in_current_span());
    tasks.spawn(watches::run(shared.clone()).in_current_span());
    tasks.spawn(config_map::run(shared.clone()).in_current_span());
    tasks.spawn(lease_renewer::run(shared.clone()).in_current_span());
    tasks.spawn(writer::run(shared.clone()).in_current_span());
    tasks.spawn(publisher::run(shared.clone()).in_current_span());
    tasks.spawn(events::run(shared.clone()).in_current_span());
    tasks.spawn(passwords::run(shared.clone()).in_current_span());
    tasks.spawn(egress::run(shared.clone()).in_current_span());
    tasks.spawn(upnp::run(shared.clone()).in_current_span());
    tasks.spawn(vlans::run(shared.clone()).in_current_span());
    tasks.spawn(dynamic::resolver::run(shared.clone()).in_current_span());
    if settings.writes_status {
        tasks.spawn(dynamic::dhcp_clients::run(shared.clone()).in_current_span());
    }
    if settings.labels_node {
        tasks.spawn(labels::run(shared.clone()).in_current_span());
    }
    ServicesHandle { shared, tasks }
}

/// Dropping it ends every task, and leaves the Leases as they are.
pub struct ServicesHandle {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

impl ServicesHandle {
    /// While any pool is on a link, the node that assigns the addresses there also writes to Services. Otherwise a
    /// Lease decides.
    pub fn set_leading(&self, leading: bool) {
        self.shared.set_leads_link(leading);
    }

    pub fn set_missing_tunnels(&self, missing: &MissingTunnels) {
        let mut state = self.shared.lock();
        state.cache.set_missing_tunnels(missing);
        self.shared.publish(&mut state);
    }

    pub fn set_attachment(&self, attachment: Attachment) {
        self.shared.attachment.send_replace(attachment);
    }

    pub fn observe(&self, observations: Vec<Observation>) {
        let (now, mut state) = (Timestamp::now(), self.shared.lock());
        observations.into_iter().for_each(|observation| state.cache.observe(now, observation));
        self.shared.publish(&mut state);
    }

    /// The addresses that this node announces. Only the Node's labels need them.
    pub fn set_held(&self, held: Vec<IpAddr>) {
        self.shared.held.send_replace(held);
    }

    /// This node and its peers may run API servers.
    pub fn set_addresses(&self, own: &[IpAddr], peers: &[IpAddr]) {
        self.shared.addresses.send_replace(Addresses { vips: Vec::new(), own: own.to_vec(), peers: peers.to_vec() });
    }

    /// Its cost grows with the Services, so it is not for the election's thread.
    pub fn report(&self) -> Report {
        self.shared.report(true)
    }

    /// A report that does not list the Services.
    pub fn summary(&self) -> Report {
        self.shared.report(false)
    }

    /// Releases the Leases that no other vipd will carry on with. Call it once the addresses are gone from this node.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        tokio::join!(
            lease_renewer::resign(&self.shared),
            subnets::resign(&self.shared),
            labels::remove(&self.shared),
            vlans::remove(&self.shared),
            publisher::retract(&self.shared)
        );
    }
}
