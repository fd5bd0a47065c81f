//! Follows a collection of any size without keeping its objects: a list in pages, and then a watch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};
use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::warn;

use super::api::{Busy, Class, retry_and_report};
use super::{Api, ApiError, Key, List, Object, escape};
use crate::base::{Backoff, jitter};
use crate::http::dial::{DialError, MAX_BODY_BYTES};

const PAGE: usize = 250;
const PAGE_DEADLINE: Duration = Duration::from_secs(20);
const OPEN_DEADLINE: Duration = Duration::from_secs(10);
/// The server ends each watch after this long. One that lasts longer has lost its server.
const WATCH_FOR: Duration = Duration::from_secs(300);
const WATCH_GRACE: Duration = Duration::from_secs(10);
const REOPEN_AT_MOST_EVERY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const OPTIONAL_RETRY_EVERY: Duration = Duration::from_secs(60);
/// The right to watch may have been granted by then.
const POLLS_BEFORE_WATCHING: usize = 60;

#[allow(clippy::large_enum_variant, reason = "each is passed to one call, and never stored")]
pub enum Event<Body> {
    Put(Key, Object<Body>),
    /// Also reported for an object that was deleted while no watch was open.
    Deleted(Key),
    /// The events so far add up to the whole collection as it was at this resource version, and the watch is open.
    Synced(u64),
    /// The watch is down, and will be opened again. The objects reported so far still count.
    Lost(WatchError),
}

pub struct WatchError {
    /// `None` while there is no server to ask.
    pub why: Option<String>,
    pub forbidden: bool,
    /// The server has asked for a pause, after which the reflector goes on where it was.
    pub busy: bool,
}

type Handler<'a, Body> = &'a mut (dyn FnMut(Event<Body>) + Send);

/// A server that answered.
#[derive(Clone)]
pub struct InUse {
    pub api: Arc<Api>,
    /// The resource version of its answer, or 0 to make every reflector list again.
    pub version: u64,
}

pub struct Reflector {
    /// A collection's path and query, ending in `?` or `&`.
    selection: String,
    /// The last list that each object was in, or came after.
    known: HashMap<Key, u32>,
    lists: u32,
    /// Where a watch may resume.
    version: Option<u64>,
    polling: Option<Polling>,
    is_optional: bool,
}

#[derive(Clone)]
struct Polling {
    path: String,
    every: Duration,
}

impl Reflector {
    pub fn new(selection: &str) -> Self {
        let selection = format!("{selection}{}", if selection.contains('?') { '&' } else { '?' });
        Self { selection, known: HashMap::new(), lists: 0, version: None, polling: None, is_optional: false }
    }

    /// For a selection that a role need not allow. If that is forbidden, it is tried only once a minute.
    pub fn optional(selection: &str) -> Self {
        Self { is_optional: true, ..Self::new(selection) }
    }

    /// Follows one object of a collection. If the role allows no watch, the object is read at `poll_every`, if given.
    pub fn of_one(collection: &str, name: &str, poll_every: Option<Duration>) -> Self {
        let name = escape(name);
        let polling = poll_every.map(|every| Polling { path: format!("{collection}/{name}"), every });
        Self { polling, ..Self::new(&format!("{collection}?fieldSelector=metadata.name%3D{name}")) }
    }

    /// Makes the next run begin with a list, which shows every write made before it.
    pub fn list_again(&mut self) {
        self.version = None;
    }

    /// Runs on whichever server is in use, and retries after failures, until it is dropped.
    pub async fn follow<Body: DeserializeOwned>(
        &mut self,
        mut in_use: watch::Receiver<Option<InUse>>,
        handle: Handler<'_, Body>,
    ) {
        loop {
            let server = in_use.borrow_and_update().clone();
            tokio::select! {
                () = self.keep_running(server, handle) => {}
                Ok(()) = in_use.changed() => {}
            }
            // A server whose version is behind was restored from a backup, and would never catch up with a watch.
            self.version = self.version.filter(|own| in_use.borrow().as_ref().is_some_and(|new| *own <= new.version));
        }
    }

    async fn keep_running<Body: DeserializeOwned>(&mut self, server: Option<InUse>, handle: Handler<'_, Body>) {
        let Some(InUse { api, .. }) = server else {
            // A resumed watch cannot say when it has caught up.
            self.list_again();
            handle(Event::Lost(WatchError { why: None, forbidden: false, busy: false }));
            return std::future::pending().await;
        };
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let started = Instant::now();
            let error = self.run(&api, handle).await;
            let forbidden = error.status() == Some(StatusCode::FORBIDDEN);
            handle(Event::Lost(WatchError { why: Some(format!("{} {error}", api.target)), forbidden, busy: false }));
            if started.elapsed() > LONGEST_PAUSE {
                backoff.reset();
            }
            sleep(if forbidden && self.is_optional { jitter(OPTIONAL_RETRY_EVERY) } else { backoff.next_pause() })
                .await;
        }
    }

    /// Runs until the server fails, and lists again when next called. If it is cancelled instead, it resumes.
    /// While it waits for a busy server it reports the watch as lost, and then goes on where it was.
    pub async fn run<Body: DeserializeOwned>(&mut self, api: &Api, handle: Handler<'_, Body>) -> ApiError {
        loop {
            let reopen_at = Instant::now() + REOPEN_AT_MOST_EVERY;
            match self.watch(api, handle).await {
                Ok(()) => sleep_until(reopen_at).await,
                Err(error) => {
                    self.list_again();
                    let polling = self.polling.clone().filter(|_| error.status() == Some(StatusCode::FORBIDDEN));
                    let Some(polling) = polling else { return error };
                    if let Err(error) = self.poll(api, &polling, handle).await {
                        return error;
                    }
                }
            }
        }
    }

    async fn poll<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        polling: &Polling,
        handle: Handler<'_, Body>,
    ) -> Result<(), ApiError> {
        // The object may be a Lease, whose renewal depends on this read.
        let read = || api.call(Class::Lease, Method::GET, &polling.path, Bytes::new());
        for _ in 0..POLLS_BEFORE_WATCHING {
            match retry_and_report(OPEN_DEADLINE, read, |busy| handle(paused(api, busy))).await {
                Ok(object) => self.put(object, handle),
                Err(error) if error.is_not_found() => self.known.drain().for_each(|it| handle(Event::Deleted(it.0))),
                Err(error) => return Err(error),
            }
            handle(Event::Synced(0));
            sleep(polling.every).await;
        }
        Ok(())
    }

    /// Reports every object once, and returns the version of the list.
    pub async fn list<Body: DeserializeOwned>(
        &mut self,
        api: &Api,
        handle: Handler<'_, Body>,
    ) -> Result<u64, ApiError> {
        self.lists = self.lists.wrapping_add(1);
        let (mut limit, mut next) = (PAGE, String::new());
        loop {
            let path = format!("{}limit={limit}&continue={}", self.selection, escape(&next));
            let page = retry_and_report(PAGE_DEADLINE, || api.get_as(&path), |busy| handle(paused(api, busy))).await;
            let page: List<Option<Body>> = match page {
                Err(ApiError::Dial(DialError::TooLarge)) if limit > 1 => {
                    limit = limit.div_ceil(4);
                    continue;
                }
                page => page?,
            };
            page.items.into_iter().flatten().for_each(|object| self.put(object, handle));
            if page.metadata.r#continue.is_empty() {
                self.known.extract_if(|_, list| *list != self.lists).for_each(|(key, _)| handle(Event::Deleted(key)));
                return Ok(page.metadata.version());
            }
            (limit, next) = (PAGE.min(2 * limit), page.metadata.r#continue);
        }
    }

    /// Succeeds if the watch has ended and can be resumed.
    async fn watch<Body: DeserializeOwned>(&mut self, api: &Api, handle: Handler<'_, Body>) -> Result<(), ApiError> {
        let version = match self.version {
            Some(version) => version,
            None => self.list(api, handle).await?,
        };
        self.version = Some(version);
        let (selection, seconds) = (&self.selection, WATCH_FOR.as_secs());
        let path = format!(
            "{selection}allowWatchBookmarks=true&watch=true&resourceVersion={version}&timeoutSeconds={seconds}"
        );
        let body = retry_and_report(OPEN_DEADLINE, || api.stream(&path), |busy| handle(paused(api, busy))).await?;
        let mut lines = Lines { body, unread: Vec::new() };
        let until = Instant::now() + WATCH_FOR + WATCH_GRACE;
        handle(Event::Synced(version));
        while let Ok(Some(line)) = timeout_at(until, lines.next()).await {
            let parsed = serde_json::from_slice::<Line<Option<Body>>>(&line).ok().filter(|it| it.r#type != "ERROR");
            let Some(Line { r#type, object }) = parsed else {
                // It is usually 410: the server has forgotten the changes since this version.
                let ApiError::Busy(busy) = error_in(&line) else { return Err(ApiError::Garbled("ends the watch")) };
                handle(paused(api, &busy));
                sleep_until(busy.until).await;
                break;
            };
            let version = *self.version.insert(object.metadata.version());
            match r#type.as_str() {
                "ADDED" | "MODIFIED" => self.put(object, handle),
                "DELETED" => {
                    self.known.remove(&object.metadata.key());
                    handle(Event::Deleted(object.metadata.key()));
                }
                _ => continue,
            }
            handle(Event::Synced(version));
        }
        Ok(())
    }

    /// An object whose body could not be read is skipped, so that it costs the others nothing.
    fn put<Body>(&mut self, object: Object<Option<Body>>, handle: Handler<'_, Body>) {
        let entry = self.known.entry(object.metadata.key()).insert_entry(self.lists);
        match object.body {
            Some(body) => handle(Event::Put(entry.key().clone(), Object { metadata: object.metadata, body })),
            None => warn!("skipping {} in {}, as a field has an unexpected type", entry.key(), self.selection),
        }
    }
}

fn paused<Body>(api: &Api, busy: &Busy) -> Event<Body> {
    Event::Lost(WatchError { why: Some(format!("{} {busy}", api.target)), forbidden: false, busy: true })
}

/// One line of a watch.
#[derive(Deserialize)]
struct Line<Body> {
    r#type: String,
    object: Object<Body>,
}

/// Only 429 lets a watch resume after an error event, as in client-go.
fn error_in(line: &[u8]) -> ApiError {
    let status = &serde_json::from_slice::<Value>(line).unwrap_or_default()["object"];
    let code = if status["code"] == 429 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::GONE };
    ApiError::of_status(code, status["message"].as_str(), status["details"]["retryAfterSeconds"].as_u64())
}

struct Lines {
    body: Incoming,
    unread: Vec<u8>,
}

impl Lines {
    /// `None` when the watch has ended, for whatever reason.
    async fn next(&mut self) -> Option<Vec<u8>> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                let rest = self.unread.split_off(searched + end + 1);
                return Some(std::mem::replace(&mut self.unread, rest));
            }
            searched = self.unread.len();
            if searched > MAX_BODY_BYTES {
                return None;
            }
            self.unread.extend_from_slice(self.body.frame().await?.ok()?.data_ref()?);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Deserialize)]
    struct Port {
        port: u16,
    }

    #[test]
    fn an_object_that_cannot_be_read_is_skipped_and_the_others_are_reported() {
        let deep = format!("{}{}", r#"{"f:a":"#.repeat(1000), "1".to_owned() + &"}".repeat(1000));
        let list = format!(
            r#"{{"metadata": {{}}, "items": [
                {{"metadata": {{"name": "odd"}}, "port": -1}},
                {{"metadata": {{"name": "deep", "managedFields": [{deep}]}}, "port": 80}}
            ]}}"#
        );
        let list: List<Option<Port>> = serde_json::from_str(&list).unwrap();
        let (mut reflector, mut reported) = (Reflector::new("/ports"), Vec::new());
        for object in list.items.unwrap() {
            reflector.put(object, &mut |event| {
                if let Event::Put(key, object) = event {
                    reported.push(format!("{key} {}", object.body.port));
                }
            });
        }
        assert_eq!(reported, ["/deep 80"]);
    }
}
