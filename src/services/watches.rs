//! Feeds the cache from the API. While a watch is down, the cache stays as it was.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tracing::{info, warn};

use super::service::Service;
use super::shared::{Part, Shared};
use super::slice::Slice;
use super::{lease, owned};
use crate::config::LeaseName;
use crate::election::assign::SyncState;
use crate::kubernetes::{ApiError, Change, Mirror, escape};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const NOT_HEADLESS: &str = "labelSelector=%21service.kubernetes.io%2Fheadless";
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// For an object whose metadata is enough.
#[derive(Deserialize)]
pub struct Nothing {}

#[allow(clippy::large_enum_variant, reason = "each is passed to one call, and never stored")]
pub enum News<Body> {
    Change(Change<Body>),
    /// The watch is down, and is being opened again.
    Lost(Loss),
}

pub struct Loss {
    /// `None` while there is no server to ask.
    pub why: Option<String>,
    pub forbidden: bool,
}

/// Follows a selection on whichever server is in use, for ever.
pub async fn follow<Body: DeserializeOwned>(
    shared: &Shared,
    mirror: &mut Mirror,
    tell: &mut (dyn FnMut(News<Body>) + Send),
) {
    let mut in_use = shared.server.subscribe();
    loop {
        let server = in_use.borrow_and_update().clone();
        let watching = async {
            let Some(server) = server else {
                // A resumed watch cannot say when it has caught up.
                mirror.list_again();
                tell(News::Lost(Loss { why: None, forbidden: false }));
                return std::future::pending().await;
            };
            let mut pause = FIRST_PAUSE;
            loop {
                let opened = Instant::now();
                let error: ApiError = mirror.follow(&server.api, &mut |change| tell(News::Change(change))).await;
                let forbidden = error.status() == Some(StatusCode::FORBIDDEN);
                tell(News::Lost(Loss { why: Some(format!("{} {error}", server.api.target)), forbidden }));
                pause = if opened.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
                sleep(pause).await;
            }
        };
        tokio::select! {
            () = watching => {}
            _ = in_use.changed() => {}
        }
        if let Some(server) = &*in_use.borrow() {
            mirror.meet_server_at(server.version);
        }
    }
}

pub fn one_lease(LeaseName { namespace, name }: &LeaseName) -> Mirror {
    Mirror::of_one(&lease::collection(namespace), name)
}

pub async fn run(shared: Arc<Shared>) {
    let (shared, kube_vip) = (&*shared, &shared.settings.kube_vip);
    let leases: Vec<(Mirror, Option<&LeaseName>)> = match kube_vip.own_leases {
        Some(_) if shared.settings.namespace.is_none() => {
            let all = "/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.namespace%21%3Dkube-node-lease";
            vec![(Mirror::new(all), None)]
        }
        own => {
            let is_covered =
                |it: &LeaseName| own.is_some() && shared.settings.namespace.as_ref() == Some(&it.namespace);
            let common = kube_vip.leases.iter().filter(|it| !is_covered(it)).map(|it| (one_lease(it), Some(it)));
            let own = own.map(|_| (Mirror::new(&collection(shared, "/apis/coordination.k8s.io/v1", "leases")), None));
            common.chain(own).collect()
        }
    };
    let parts = [Part::Services, Part::Endpoints].into_iter().chain((0..leases.len()).map(Part::Leases));
    shared.lock().sights.extend(parts.map(|part| (part, SyncState::Missing)));
    let leases =
        leases.into_iter().enumerate().map(|(index, (mirror, name))| self::leases(shared, index, mirror, name));
    let leases = join_all(Vec::from_iter(leases));
    tokio::join!(own_node(shared), services(shared), endpoints(shared), leases, owned::run(shared));
}

fn collection(shared: &Shared, group: &str, kind: &str) -> String {
    match &shared.settings.namespace {
        Some(namespace) => format!("{group}/namespaces/{namespace}/{kind}"),
        None => format!("{group}/{kind}"),
    }
}

/// Returns whether the watch was not current before.
pub fn whole(shared: &Shared, part: Part) -> bool {
    let is_news = {
        let mut state = shared.lock();
        let before = state.sights.insert(part, SyncState::Current);
        shared.publish(&mut state);
        before != Some(SyncState::Current)
    };
    shared.set_trouble(part, None);
    is_news
}

fn lost(shared: &Shared, part: Part, what: &str, loss: Loss) {
    if let Some(why) = loss.why {
        shared.set_trouble(part, Some(format!("cannot watch the {what}: {why}")));
    }
    let mut state = shared.lock();
    if let Some(sync_state @ SyncState::Current) = state.sights.get_mut(&part) {
        *sync_state = SyncState::Stale;
    }
    shared.publish(&mut state);
}

async fn services(shared: &Shared) {
    let mut mirror = Mirror::new(&collection(shared, "/api/v1", "services"));
    let mut lists_asked = shared.lists_asked.subscribe();
    loop {
        let asked = *lists_asked.borrow_and_update();
        mirror.list_again();
        let mut tell = |news| match news {
            News::Change(Change::Put(key, object)) => {
                let service = Service::read(object, &shared.settings);
                let mut state = shared.lock();
                state.cache.set_service(&key, service);
                state.torn = true;
            }
            News::Change(Change::Gone(key)) => shared.lock().cache.set_service(&key, None),
            News::Change(Change::Whole) => {
                shared.lock().torn = false;
                whole(shared, Part::Services);
                shared.lists_done.send_if_modified(|done| std::mem::replace(done, asked) != asked);
                if shared.lock().cache.is_contested() {
                    shared.wake_keeper.notify_one();
                }
            }
            News::Lost(loss) => lost(shared, Part::Services, "Services", loss),
        };
        tokio::select! {
            () = follow(shared, &mut mirror, &mut tell) => {}
            _ = lists_asked.changed() => {}
        }
    }
}

/// Older roles of kube-vip may read Endpoints but not EndpointSlices, and the oldest may read neither. The first kind
/// that can be watched is kept to.
async fn endpoints(shared: &Shared) {
    let kinds = [("EndpointSlices", "/apis/discovery.k8s.io/v1"), ("Endpoints", "/api/v1")];
    for (attempt, (kind, group)) in kinds.into_iter().cycle().enumerate() {
        let mut mirror = Mirror::new(&format!("{}?{NOT_HEADLESS}", collection(shared, group, &kind.to_lowercase())));
        let (refused, mut has_read) = (tokio::sync::Notify::new(), false);
        let mut tell = |news| match news {
            News::Change(Change::Put(key, object)) => shared.lock().cache.set_slice(&key, Slice::read(object)),
            News::Change(Change::Gone(key)) => shared.lock().cache.set_slice(&key, None),
            News::Change(Change::Whole) => {
                has_read = true;
                shared.lock().cache.set_endpoints_forbidden(false);
                whole(shared, Part::Endpoints);
            }
            News::Lost(loss) if loss.forbidden && !has_read => {
                shared.lock().cache.clear_slices();
                if attempt == 1 {
                    warn!(
                        "the role allows neither EndpointSlices nor Endpoints to be watched, so a Service's address \
                         may go to a node without its pods. Allow list and watch on EndpointSlices"
                    );
                    shared.lock().cache.set_endpoints_forbidden(true);
                    whole(shared, Part::Endpoints);
                }
                refused.notify_one();
            }
            News::Lost(loss) => lost(shared, Part::Endpoints, kind, loss),
        };
        tokio::select! {
            () = follow(shared, &mut mirror, &mut tell) => {}
            () = refused.notified() => {}
        }
        if attempt % 2 == 1 {
            sleep(LONGEST_PAUSE).await;
        }
    }
}

/// A node that may not read its Node, or has none, is not excluded.
async fn own_node(shared: &Shared) {
    if shared.settings.on_excluded_nodes {
        return;
    }
    shared.lock().sights.insert(Part::OwnNode, SyncState::Missing);
    let mut mirror = Mirror::new(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", escape(&shared.node_name)));
    let mut told = false;
    let mut tell = |news: News<Nothing>| {
        let excluded = match news {
            News::Change(Change::Put(_, node)) => node.metadata.labels.contains_key(EXCLUDED),
            News::Change(Change::Gone(_)) => false,
            News::Change(Change::Whole) | News::Lost(Loss { why: Some(_), .. }) => {
                whole(shared, Part::OwnNode);
                return;
            }
            News::Lost(_) => return,
        };
        match (std::mem::replace(&mut told, excluded), excluded) {
            (false, true) => warn!(
                "this node holds no Service's address, as its Node has the label {EXCLUDED}. \
                 Remove that, or add --services-on-excluded-nodes"
            ),
            (true, false) => info!("this node is no longer excluded from load balancers"),
            _ => return,
        }
        shared.tell_excluded(excluded);
    };
    follow(shared, &mut mirror, &mut tell).await;
}

async fn leases(shared: &Shared, index: usize, mut mirror: Mirror, name: Option<&LeaseName>) {
    let part = Part::Leases(index);
    let set = |key, lease| {
        if shared.lock().cache.set_lease(Instant::now(), &key, lease) {
            shared.wake_keeper.notify_one();
        }
    };
    let mut has_read = false;
    let mut tell = |news| match (news, name) {
        (News::Change(Change::Put(key, object)), _) => set(key, Some(shared.signatory().read(&object))),
        (News::Change(Change::Gone(key)), _) => set(key, None),
        (News::Change(Change::Whole), _) => {
            has_read = true;
            if whole(shared, part) {
                shared.lock().cache.resume_leases(Instant::now());
            }
        }
        // The later ones are where older versions keep it, and a role may cover only the first.
        (News::Lost(loss), Some(name)) if loss.forbidden && !has_read && index > 0 => {
            shared.lock().cache.waive_lease(&name.to_string());
            whole(shared, part);
        }
        (News::Lost(loss), None) if loss.forbidden && !has_read => {
            if whole(shared, part) {
                warn!(
                    "the role does not allow Leases to be watched, so vipd cannot see which Services a kube-vip \
                     serves. If one still runs, allow list and watch on Leases"
                );
            }
        }
        (News::Lost(loss), _) => lost(shared, part, "Leases of kube-vip", loss),
    };
    follow(shared, &mut mirror, &mut tell).await;
}
