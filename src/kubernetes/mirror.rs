//! Follows a collection of any size without keeping its objects: a list in pages, and then a watch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::{Api, ApiError, escape, within};

const PAGE: usize = 250;
const PAGE_DEADLINE: Duration = Duration::from_secs(20);
const OPEN_DEADLINE: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_secs(1);
const REOPEN_AT_MOST_EVERY: Duration = Duration::from_secs(1);

/// `NAMESPACE/NAME`. The namespace of a Node is empty.
pub type Key = Arc<str>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    pub labels: HashMap<String, String>,
    pub annotations: HashMap<String, String>,
    /// Only in a list that has more pages.
    r#continue: String,
}

impl Metadata {
    pub fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }
}

/// As much of an object as its reader needs. `Body` has the fields beside `metadata`.
#[derive(Debug, Deserialize)]
pub struct Object<Body> {
    #[serde(default)]
    pub metadata: Metadata,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Deserialize)]
pub struct List<Body> {
    pub metadata: Metadata,
    #[serde(default = "Option::default")]
    pub items: Option<Vec<Object<Body>>>,
}

#[derive(Deserialize)]
struct Event<T> {
    r#type: String,
    object: T,
}

#[allow(clippy::large_enum_variant, reason = "each is passed to one call, and never stored")]
pub enum Change<Body> {
    Put(Key, Object<Body>),
    /// Also told of an object that was deleted while no watch was open.
    Gone(Key),
    /// What has been told so far is the whole collection, as it was at one moment, and the watch is open.
    Whole,
}

pub struct Mirror {
    /// A collection's path and query, ending in `?` or `&`.
    selection: String,
    /// The last list that each object was in, or came after.
    known: HashMap<Key, u32>,
    lists: u32,
    /// Where a watch may resume.
    version: Option<u64>,
    /// The path of the one object that is selected, if that is so.
    only_object: Option<String>,
}

impl Mirror {
    pub fn new(selection: &str) -> Self {
        let selection = format!("{selection}{}", if selection.contains('?') { '&' } else { '?' });
        Self { selection, known: HashMap::new(), lists: 0, version: None, only_object: None }
    }

    /// Follows one object of a collection. If the role allows no watch, it is read once a second.
    pub fn of_one(collection: &str, name: &str) -> Self {
        let name = escape(name);
        let only_object = Some(format!("{collection}/{name}"));
        Self { only_object, ..Self::new(&format!("{collection}?fieldSelector=metadata.name%3D{name}")) }
    }

    /// Makes the next [`Mirror::follow`] begin with a list, which shows every write made before it.
    pub fn list_again(&mut self) {
        self.version = None;
    }

    /// A server whose store is behind this mirror was restored from a backup, and would never catch up with a watch.
    pub fn meet_server_at(&mut self, version: u64) {
        self.version = self.version.filter(|own| *own <= version);
    }

    /// Runs until the server fails, and lists again when next called. If it is cancelled instead, it resumes.
    pub async fn follow<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        tell: &mut (dyn FnMut(Change<Body>) + Send),
    ) -> ApiError {
        loop {
            let opened = Instant::now();
            if let Err(error) = self.watch(api, tell).await {
                self.list_again();
                return match self.only_object.clone() {
                    Some(path) if error.status() == Some(StatusCode::FORBIDDEN) => self.poll(api, &path, tell).await,
                    _ => error,
                };
            }
            sleep_until(opened + REOPEN_AT_MOST_EVERY).await;
        }
    }

    async fn poll<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        path: &str,
        tell: &mut (dyn FnMut(Change<Body>) + Send),
    ) -> ApiError {
        loop {
            match within(OPEN_DEADLINE, api.get_as(path)).await {
                Ok(object) => self.put(object, tell),
                Err(error) if error.is_not_found() => self.known.drain().for_each(|(key, _)| tell(Change::Gone(key))),
                Err(error) => return error,
            }
            tell(Change::Whole);
            sleep(POLL_EVERY).await;
        }
    }

    async fn list<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        tell: &mut (dyn FnMut(Change<Body>) + Send),
    ) -> Result<u64, ApiError> {
        self.lists = self.lists.wrapping_add(1);
        let (mut limit, mut next) = (PAGE, String::new());
        loop {
            let path = format!("{}limit={limit}&continue={}", self.selection, escape(&next));
            let page: List<Option<Body>> = match within(PAGE_DEADLINE, api.get_as(&path)).await {
                Err(ApiError::TooLarge) if limit > 1 => {
                    limit = limit.div_ceil(4);
                    continue;
                }
                page => page?,
            };
            page.items.into_iter().flatten().for_each(|object| self.put(object, tell));
            if page.metadata.r#continue.is_empty() {
                self.known.extract_if(|_, list| *list != self.lists).for_each(|(key, _)| tell(Change::Gone(key)));
                return Ok(page.metadata.version());
            }
            (limit, next) = (PAGE.min(2 * limit), page.metadata.r#continue);
        }
    }

    async fn watch<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        tell: &mut (dyn FnMut(Change<Body>) + Send),
    ) -> Result<(), ApiError> {
        let version = match self.version {
            Some(version) => version,
            None => self.list(api, tell).await?,
        };
        self.version = Some(version);
        let selection = format!("{}allowWatchBookmarks=true", self.selection);
        let mut events = within(OPEN_DEADLINE, api.watch(&selection, version)).await?;
        tell(Change::Whole);
        while let Some(line) = events.next().await {
            let event =
                serde_json::from_slice::<Event<Object<Option<Body>>>>(&line).ok().filter(|it| it.r#type != "ERROR");
            let Some(Event { r#type, object }) = event else {
                // Usually 410: the server has forgotten the changes since this version.
                return Err(ApiError::Garbled("ends the watch"));
            };
            self.version = Some(object.metadata.version());
            match r#type.as_str() {
                "ADDED" | "MODIFIED" => self.put(object, tell),
                "DELETED" => {
                    self.known.remove(&key_of(&object.metadata));
                    tell(Change::Gone(key_of(&object.metadata)));
                }
                _ => continue,
            }
            tell(Change::Whole);
        }
        Ok(())
    }

    /// An object whose body could not be read is skipped, so that it costs the others nothing.
    fn put<Body>(&mut self, object: Object<Option<Body>>, tell: &mut (dyn FnMut(Change<Body>) + Send)) {
        let entry = self.known.entry(key_of(&object.metadata)).insert_entry(self.lists);
        match object.body {
            Some(body) => tell(Change::Put(entry.key().clone(), Object { metadata: object.metadata, body })),
            None => warn!("skipping {} in {}, as a field has an unexpected type", entry.key(), self.selection),
        }
    }
}

fn key_of(metadata: &Metadata) -> Key {
    format!("{}/{}", metadata.namespace, metadata.name).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Deserialize)]
    struct Port {
        port: u16,
    }

    #[test]
    fn an_object_that_cannot_be_read_is_skipped_and_the_others_are_told() {
        let deep = format!("{}{}", r#"{"f:a":"#.repeat(1000), "1".to_owned() + &"}".repeat(1000));
        let list = format!(
            r#"{{"metadata": {{}}, "items": [
                {{"metadata": {{"name": "odd"}}, "port": -1}},
                {{"metadata": {{"name": "deep", "managedFields": [{deep}]}}, "port": 80}}
            ]}}"#
        );
        let list: List<Option<Port>> = serde_json::from_str(&list).unwrap();
        let (mut mirror, mut told) = (Mirror::new("/ports"), Vec::new());
        for object in list.items.unwrap() {
            mirror.put(object, &mut |change| {
                if let Change::Put(key, object) = change {
                    told.push(format!("{key} {}", object.body.port));
                }
            });
        }
        assert_eq!(told, ["/deep 80"]);
    }
}
