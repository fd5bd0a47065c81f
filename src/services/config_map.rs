//! Follows `--config-map`, and gives its pools to the cache.
//!
//! While the ConfigMap has a mistake, is missing, may not be read or removes a pool that is still needed, its last good
//! version stays in force. A node that starts meanwhile finds that version in the [settings record](super::settings_record).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::cache::ServiceEvent;
use super::settings_record::{self, Recorded, Version};
use super::shared::{Component, Shared};
use super::{Mismatch, events, watches};
use crate::base::list_some;
use crate::config::{ObjectName, Pools};
use crate::election::assign::SyncState;
use crate::kubernetes::{Event, Object, Reflector, WatchError, escape};

/// For a role that allows the ConfigMap to be read, but not watched.
const POLL_EVERY: Duration = Duration::from_secs(1);
/// How often an edit that removes a pool in use is tried again.
const RETRY_EVERY: Duration = Duration::from_secs(1);
const POOL_IN_USE: &str = "PoolInUse";

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Body {
    data: BTreeMap<String, String>,
}

/// What the API has said of the ConfigMap.
#[derive(Clone, PartialEq)]
enum Found {
    Present(Box<Object<Body>>),
    Missing,
    Forbidden,
}

/// Why the ConfigMap as it stands is not in force.
struct Fault {
    /// The event's reason.
    reason: &'static str,
    message: String,
}

/// What the leader is to say of the ConfigMap in an event.
#[derive(Clone, PartialEq)]
struct News {
    uid: String,
    event: ServiceEvent,
}

pub async fn run(shared: Arc<Shared>) {
    let shared = &*shared;
    let (recorded, in_force) = (watch::Sender::new(None), watch::Sender::new(None));
    let follow = async {
        let Some(name) = &shared.settings.config_map else {
            in_force.send_replace(Some(None));
            return;
        };
        shared.lock().sync_states.insert(Component::ConfigMap, SyncState::Missing);
        let (found, news) = (watch::Sender::new(None), watch::Sender::new(None));
        let reader = Reader { shared, name, good: None, uid: String::new(), last_event: None };
        let applying = reader.run(found.subscribe(), recorded.subscribe(), &in_force, &news);
        tokio::join!(watch_config_map(shared, name, &found), applying, post_events(shared, name, news.subscribe()));
    };
    tokio::join!(follow, settings_record::run(shared, &recorded, in_force.subscribe()));
}

async fn watch_config_map(shared: &Shared, name: &ObjectName, found: &watch::Sender<Option<Found>>) {
    let collection = format!("/api/v1/namespaces/{}/configmaps", escape(&name.namespace));
    let mut latest = Found::Missing;
    let report = |new: &Found| {
        shared.set_error(Component::ConfigMap, None);
        found.send_if_modified(|old| old.replace(new.clone()).as_ref() != Some(new));
    };
    let mut handle = |event| match event {
        Event::Put(_, object) => latest = Found::Present(Box::new(object)),
        Event::Deleted(_) => latest = Found::Missing,
        Event::Synced(_) => report(&latest),
        Event::Lost(WatchError { forbidden: true, .. }) => report(&Found::Forbidden),
        Event::Lost(WatchError { why, .. }) => {
            shared.set_error(Component::ConfigMap, why.map(|why| format!("cannot watch the ConfigMap {name}: {why}")));
        }
    };
    Reflector::of_one(&collection, &name.name, Some(POLL_EVERY)).follow(shared.server.subscribe(), &mut handle).await;
}

struct Reader<'a> {
    shared: &'a Shared,
    name: &'a ObjectName,
    good: Option<Good>,
    /// It is kept when the ConfigMap is deleted, for the event.
    uid: String,
    last_event: Option<ServiceEvent>,
}

/// The version that is in force, with its pools added to those of the settings.
struct Good {
    version: Version,
    pools: Pools,
}

impl Reader<'_> {
    async fn run(
        mut self,
        mut found: watch::Receiver<Option<Found>>,
        mut recorded: watch::Receiver<Option<Recorded>>,
        in_force: &watch::Sender<Option<Option<Version>>>,
        news: &watch::Sender<Option<News>>,
    ) {
        // The Services decide whether a pool may be removed.
        let _ = self.shared.lists_done.subscribe().wait_for(|done| *done > 0).await;
        loop {
            let mut waits_for_services = false;
            let known = found.borrow_and_update().clone().zip(recorded.borrow_and_update().clone());
            if let Some((found, recorded)) = known {
                let recorded = recorded.record.and_then(|record| record.config_map);
                if self.good.is_none() {
                    self.fall_back_on(recorded.clone());
                }
                let fault = self.read(&found).err();
                if let Some(fault) = &fault {
                    waits_for_services = fault.reason == POOL_IN_USE;
                    self.fall_back_on(recorded);
                }
                self.apply(&found, fault.as_ref());
                in_force.send_replace(Some(self.good.as_ref().map(|good| good.version.clone())));
                if let Some(event) = self.new_event(fault) {
                    if event.is_warning {
                        warn!("{}", event.message)
                    } else {
                        info!("{}", event.message)
                    }
                    news.send_replace(Some(News { uid: self.uid.clone(), event }));
                }
            }
            tokio::select! {
                _ = found.changed() => {}
                _ = recorded.changed() => {}
                () = sleep(RETRY_EVERY), if waits_for_services => {}
            }
        }
    }

    fn read(&mut self, found: &Found) -> Result<(), Fault> {
        let name = self.name;
        let fault = |reason, what: &str| Fault { reason, message: format!("the ConfigMap {name} {what}") };
        match found {
            Found::Missing => Err(fault("ConfigMapMissing", "does not exist")),
            Found::Forbidden => {
                Err(fault("ConfigMapForbidden", "may not be read: allow vipd to get, list and watch it"))
            }
            Found::Present(object) => {
                self.uid.clone_from(&object.metadata.uid);
                let (number, data) = (object.metadata.version(), object.body.data.clone());
                let version = Version { name: name.to_string(), number, data };
                let new =
                    self.parse(version).map_err(|why| fault("InvalidSettings", &format!("has a mistake: {why}")))?;
                if let Some(old) = &self.good {
                    let outcome = self.shared.lock().cache.check_removals(&old.pools, &new.pools);
                    outcome.map_err(|why| fault(POOL_IN_USE, &why))?;
                }
                self.adopt(new);
                Ok(())
            }
        }
    }

    fn parse(&self, version: Version) -> Result<Good, String> {
        let settings = &self.shared.settings;
        let pools = Pools::from_config_map(&version.data).and_then(|it| settings.pools.clone().with(it));
        let pools = pools.and_then(|it| settings.check_bgp_peers(&it.bgp_peers).map(|()| it));
        Ok(Good { version, pools: pools.map_err(|error| error.one_line())? })
    }

    fn adopt(&mut self, new: Good) {
        if self.good.as_ref().is_none_or(|old| old.version.data != new.version.data) {
            info!("read version {} of the ConfigMap {}", new.version.number, self.name);
        }
        self.good = Some(new);
    }

    /// Takes the leader's last good version, unless this node has seen a later one.
    fn fall_back_on(&mut self, recorded: Option<Version>) {
        let is_later = |version: &Version| self.good.as_ref().is_none_or(|good| good.version.number < version.number);
        if let Some(version) = recorded.filter(|version| version.name == self.name.to_string() && is_later(version)) {
            // It may not go with this node's own pools, and is then no better than the ConfigMap.
            if let Ok(good) = self.parse(version) {
                self.adopt(good);
            }
        }
    }

    fn apply(&self, found: &Found, fault: Option<&Fault>) {
        let own = &self.shared.settings.pools;
        // A ConfigMap that cannot be read may have a pool that a Service should get in place of one from the settings.
        let is_needed = *found != Found::Missing || own.is_empty();
        let missing = fault.filter(|_| self.good.is_none() && is_needed).map(|fault| fault.message.clone());
        {
            let mut state = self.shared.lock();
            state.cache.set_pools(self.good.as_ref().map_or(own, |good| &good.pools).clone(), missing);
            state.config_map_fault = fault.map(|fault| Mismatch { kind: "config_map", message: self.explain(fault) });
        }
        watches::mark_synced(self.shared, Component::ConfigMap);
    }

    fn explain(&self, Fault { message, .. }: &Fault) -> String {
        if self.good.is_some() { format!("{message}. Its last good settings stay in force") } else { message.clone() }
    }

    /// There is one for each new fault or warning, and one when the last has gone.
    fn new_event(&mut self, fault: Option<Fault>) -> Option<ServiceEvent> {
        let event = |reason: &str, message| ServiceEvent { is_warning: true, reason: reason.into(), message };
        let warnings = self.good.as_ref().map_or(&[][..], |good| &good.pools.warnings);
        let warning = match fault {
            Some(fault) => Some(event(fault.reason, self.explain(&fault))),
            None if warnings.is_empty() => None,
            None => {
                let some = list_some(warnings, 3);
                Some(event("IgnoredSettings", format!("in the ConfigMap {}, {some}", self.name)))
            }
        };
        let all_clear =
            ServiceEvent { is_warning: false, ..event("Applied", format!("the ConfigMap {} is in force", self.name)) };
        (std::mem::replace(&mut self.last_event, warning.clone()) != warning).then(|| warning.unwrap_or(all_clear))
    }
}

/// Only the leader posts them, so that an edit causes one event and not one from each node.
async fn post_events(shared: &Shared, name: &ObjectName, mut news: watch::Receiver<Option<News>>) {
    let mut leading = shared.leading.subscribe();
    while news.changed().await.is_ok() {
        // A node that comes to lead later repeats a warning that still stands.
        let is_warning = news.borrow().as_ref().is_some_and(|news| news.event.is_warning);
        if !is_warning && !*leading.borrow() {
            continue;
        }
        let _ = leading.wait_for(|leading| *leading).await;
        let latest = news.borrow_and_update().clone().filter(|news| news.event.is_warning == is_warning);
        if let Some(News { uid, event }) = latest {
            let metadata = json!({ "namespace": name.namespace, "name": name.name, "uid": uid });
            let object = json!({ "kind": "ConfigMap", "metadata": metadata });
            events::post(shared, &object, &event).await;
        }
    }
}
