//! Reads the BGP peers' passwords from the Secret that has the ConfigMap's name.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::ByteString;
use serde::Deserialize;

use super::shared::{Component, Shared};
use crate::config::{BgpPeer, ObjectName, Secret};
use crate::kubernetes::{Event, Reflector, WatchError, escape};

#[derive(Deserialize)]
struct SecretBody {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

/// A node asks for the Secret only once one of its own routers has a password.
pub async fn run(shared: Arc<Shared>) {
    let Some(ObjectName { namespace, name }) = &shared.settings.config_map else { return };
    let _ = shared.needs_passwords.subscribe().wait_for(|is_needed| *is_needed).await;
    let add = |passwords| {
        let mut state = shared.lock();
        state.cache.add_passwords(passwords);
        shared.publish(&mut state);
    };
    let mut handle = |event: Event<SecretBody>| match event {
        Event::Put(_, secret) => {
            add(secret.body.data.into_iter().filter_map(|(key, value)| Some((key, password(&value.0)?))).collect())
        }
        Event::Deleted(_) => {}
        Event::Synced(_) | Event::Lost(WatchError { forbidden: true, .. }) => {
            add(BTreeMap::new());
            shared.set_error(Component::Passwords, None);
        }
        Event::Lost(WatchError { why, .. }) => {
            let why = why.map(|why| format!("cannot watch the Secret {namespace}/{name}: {why}"));
            shared.set_error(Component::Passwords, why);
        }
    };
    let selection = format!("/api/v1/namespaces/{namespace}/secrets?fieldSelector=metadata.name%3D{}", escape(name));
    Reflector::new(&selection).follow(shared.server.subscribe(), &mut handle).await;
}

/// A Secret that was made from a file has the file's last line end.
fn password(value: &[u8]) -> Option<Secret> {
    let line = value.strip_suffix(b"\n").map_or(value, |line| line.strip_suffix(b"\r").unwrap_or(line));
    (1..=BgpPeer::MAX_PASSWORD).contains(&line.len()).then(|| Secret::new(line))
}
