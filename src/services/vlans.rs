//! Keeps the VLAN links that Services and pools name. Every node has them, as each link has an election of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::cache::ServiceEvent;
use super::events;
use super::service::{Problem, UNSUPPORTED, annotation};
use super::shared::Shared;
use crate::config::{Services, Vlan, quoted};
use crate::election::assign::SyncState;
use crate::kubernetes::{Key, Metadata};
use crate::net::vlans::{self, Changes};

const ANNOTATIONS: [&str; 2] = ["vipd/vlan", "kube-vip.io/serviceVLAN"];
const REVIEW_EVERY: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_secs(3);

/// What a Service's annotations say of a VLAN.
#[derive(Default)]
pub struct VlanRequest {
    pub vlan: Option<Box<Vlan>>,
    /// A bad value is taken for a link's name too, so that a typo does not put the address on the default link.
    pub link: Option<String>,
    pub problem: Option<Problem>,
}

impl VlanRequest {
    pub fn read(metadata: &Metadata, settings: &Services) -> Self {
        let found = ANNOTATIONS.iter().find_map(|name| Some((name, annotation(metadata, name)?)));
        let Some((name, text)) = found else { return Self::default() };
        if !settings.allows_vlans {
            let why = format!("{name} is set, but Services may not name VLANs. Start vipd with --services-vlans");
            return Self { problem: Some(Problem::new(UNSUPPORTED, why)), ..Self::default() };
        }
        match Vlan::parse(text) {
            Ok(vlan) => Self { link: Some(vlan.to_string()), vlan: Some(vlan.into()), problem: None },
            Err(fix) => {
                let problem = Problem::new("BadRequest", format!("{name} cannot be {}. {fix}", quoted(text)));
                Self { vlan: None, link: Some(text.into()), problem: Some(problem) }
            }
        }
    }
}

pub async fn run(shared: Arc<Shared>) {
    let _ = shared.sync_state.subscribe().wait_for(|sync_state| *sync_state != SyncState::Missing).await;
    // The first turn removes what an earlier vipd left.
    let (mut applied, mut retry_at, mut reported) = (Vec::new(), Some(Instant::now()), Reported::new());
    loop {
        let needed = Some(shared.lock()).filter(|state| !state.is_relisting).map(|state| state.cache.needed_vlans());
        if let Some(needed) = needed
            && (needed != applied || retry_at.map_or_else(|| lacks_any(&shared, &needed), |at| at <= Instant::now()))
        {
            let changes = reconcile(&shared, needed.iter().map(|(vlan, _)| vlan.clone()).collect()).await;
            let is_done = changes.as_ref().is_ok_and(|it| it.failed.is_empty() && !it.has_leftovers);
            retry_at = (!is_done).then(|| Instant::now() + RETRY_EVERY);
            if let Ok(changes) = changes {
                report(&shared, &needed, changes.failed, &mut reported).await;
            }
            applied = needed;
        }
        match applied.is_empty() && retry_at.is_none() {
            true => shared.wake_vlans.notified().await,
            false => sleep(REVIEW_EVERY).await,
        }
    }
}

/// Call it once the addresses are gone from this node.
pub async fn remove(shared: &Shared) {
    let _ = reconcile(shared, Vec::new()).await;
}

/// Whether something else has removed a link.
fn lacks_any(shared: &Shared, needed: &[(Vlan, Key)]) -> bool {
    let network = shared.local_network.borrow();
    network.as_ref().is_some_and(|network| needed.iter().any(|(vlan, _)| !network.links.contains(&vlan.to_string())))
}

async fn reconcile(shared: &Shared, needed: Vec<Vlan>) -> io::Result<Changes> {
    let (installation, (reply, answer)) = (shared.settings.installation, tokio::sync::oneshot::channel());
    // Unlike `spawn_blocking`, this neither panics nor waits for ever if no thread can be started.
    std::thread::Builder::new()
        .name("vlans".into())
        .spawn(move || reply.send(vlans::reconcile(&needed, installation)))?;
    let changes = answer.await.map_err(io::Error::other)??;
    changes.created.iter().for_each(|vlan| info!("created the link {vlan}"));
    changes.removed.iter().for_each(|name| info!("removed the link {name}"));
    Ok(changes)
}

/// Each failure as it was last reported: the Service, the reason, and whether this node led.
type Reported = BTreeMap<Vlan, (Key, String, bool)>;

/// Every node logs its own failures. Only the leader's become events, as the nodes mostly fail alike.
async fn report(shared: &Shared, needed: &[(Vlan, Key)], mut failed: BTreeMap<Vlan, String>, reported: &mut Reported) {
    let (before, is_leading) = (std::mem::take(reported), *shared.leading.borrow());
    for (vlan, key) in needed {
        let Some(why) = failed.remove(vlan) else { continue };
        let message = format!("{} cannot have the link {vlan}: {why}", shared.node_name);
        reported.insert(vlan.clone(), (key.clone(), why, is_leading));
        if before.get(vlan) == reported.get(vlan) {
            continue;
        }
        match is_leading {
            true => {
                events::report(shared, key, &ServiceEvent { is_warning: true, reason: "NoVlan".into(), message }).await
            }
            false => warn!("Service {key}: {message}"),
        }
    }
}
