//! Requests to one API server. Bodies are bounded here, and callers set the deadlines.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::stream::{self, Stream};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONNECTION, CONTENT_TYPE, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode, Uri};
use kube::client::{AuthError, Body};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::Credential;
use crate::http::dial::DialError;

/// Every distribution puts this name in its API servers' certificates. Few put 127.0.0.1 there.
const TLS_NAME: &str = "kubernetes";
/// Any one object fits. The API server sends at most 2 MiB to etcd, and JSON spells a byte such as `<` in six.
const MAX_BODY_BYTES: usize = 16 << 20;
/// The server ends each watch after this long. One that lasts longer has lost its server.
const WATCH_FOR: Duration = Duration::from_secs(300);
const WATCH_GRACE: Duration = Duration::from_secs(10);

/// A resolver or a credential plugin that hangs cannot be cancelled, so it may tie up only this many threads.
static BLOCKING: Semaphore = Semaphore::const_new(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Address(SocketAddr),
    /// The credential's own server. It is not dialled at any address in `avoid`.
    Configured {
        url: Uri,
        avoid: Vec<IpAddr>,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Configured { url, .. } => write!(out, "{}:{}", url.host().unwrap_or_default(), port_of(url)),
        }
    }
}

/// Each reads as a sentence after the server's name.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot be asked: {0}")]
    Setup(String),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("answered {status}: {message}")]
    Status { status: StatusCode, message: String },
    #[error("sent an answer that {0}")]
    Garbled(&'static str),
    #[error("sent an answer that is larger than 16 MiB")]
    TooLarge,
    #[error("did not answer in time")]
    Late,
}

impl ApiError {
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(StatusCode::NOT_FOUND)
    }
}

pub async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    tokio::time::timeout(deadline, call).await.unwrap_or(Err(ApiError::Late))
}

/// Keeps a name one segment of a URL, whatever is in it.
pub fn escape(name: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    name.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") }).collect()
}

/// One server, asked with one credential. It connects when first used.
pub struct Api {
    pub target: Target,
    pub credential: Arc<Credential>,
    client: Mutex<Option<kube::Client>>,
}

impl Api {
    pub fn new(target: Target, credential: Arc<Credential>) -> Self {
        Self { target, credential, client: Mutex::new(None) }
    }

    /// Closes idle connections, and looks a name up again at the next request.
    pub fn disconnect(&self) {
        *self.client.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Asks for a page of text, on a connection of its own.
    pub async fn probe(&self, path: &str) -> Result<(StatusCode, String), ApiError> {
        self.text(Request::get(path).header(CONNECTION, "close")).await
    }

    /// Asks for a page of text, and keeps the connection for the next.
    pub async fn page(&self, path: &str) -> Result<(StatusCode, String), ApiError> {
        self.text(Request::get(path)).await
    }

    async fn text(&self, request: hyper::http::request::Builder) -> Result<(StatusCode, String), ApiError> {
        let response = self.send(request, Vec::new()).await?;
        let status = response.status();
        Ok((status, String::from_utf8_lossy(&collect(response).await?).into_owned()))
    }

    pub async fn get(&self, path: &str) -> Result<Value, ApiError> {
        parse(&collect(self.call(Method::GET, path, Vec::new()).await?).await?)
    }

    pub async fn get_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        let bytes = collect(self.call(Method::GET, path, Vec::new()).await?).await?;
        serde_json::from_slice(&bytes).map_err(|_| ApiError::Garbled("is not of the kind asked for"))
    }

    /// Opens a watch on `selection`, a collection's path and query, for the changes after `version`.
    pub(super) async fn watch(&self, selection: &str, version: u64) -> Result<Events, ApiError> {
        let seconds = WATCH_FOR.as_secs();
        let path = format!("{selection}&watch=true&resourceVersion={version}&timeoutSeconds={seconds}");
        let body = self.call(Method::GET, &path, Vec::new()).await?.into_body();
        Ok(Events { body, unread: Vec::new(), until: tokio::time::Instant::now() + WATCH_FOR + WATCH_GRACE })
    }

    /// A `PATCH` is a JSON merge patch.
    pub async fn write(&self, method: Method, path: &str, object: &Value) -> Result<Value, ApiError> {
        parse(&collect(self.call(method, path, object.to_string().into_bytes()).await?).await?)
    }

    /// Yields what `selection`, a collection's path and query, holds now and again after every change, along with
    /// its resource version. `keep` cuts each object down. The stream ends with the watch.
    pub async fn follow<T: Clone>(
        &self,
        selection: &str,
        keep: fn(Value) -> T,
    ) -> Result<impl Stream<Item = (u64, Vec<T>)> + use<T>, ApiError> {
        let mut list = self.get(selection).await?;
        let version = resource_version(&list)?;
        let items = list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        let objects: Vec<_> = items.into_iter().map(|object| (name_of(&object), keep(object))).collect();
        let watch = Watch { events: self.watch(selection, version).await?, objects, keep };
        let listed = stream::iter([(version, watch.objects())]);
        let changes = stream::unfold(watch, move |mut watch| async move {
            let version = watch.next_change().await?;
            Some(((version, watch.objects()), watch))
        });
        Ok(futures_util::StreamExt::chain(listed, changes))
    }

    async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Body>, ApiError> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(method).uri(path);
        let response = self.send(request.header(ACCEPT, "application/json").header(CONTENT_TYPE, kind), body).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let answer = parse(&collect(response).await?).unwrap_or_default();
        let message = crate::http::dial::excerpt(answer["message"].as_str().unwrap_or("no reason given"));
        Err(ApiError::Status { status, message })
    }

    async fn send(&self, request: hyper::http::request::Builder, body: Vec<u8>) -> Result<Response<Body>, ApiError> {
        let request = request.header(USER_AGENT, crate::http::dial::USER_AGENT).body(Body::from(body));
        let request = request.map_err(|error| ApiError::Setup(error.to_string()))?;
        self.client().await?.send(request).await.map_err(|error| match error {
            kube::Error::Auth(_) => setup_error(error),
            other => DialError::from_cause(&other).into(),
        })
    }

    async fn client(&self) -> Result<kube::Client, ApiError> {
        if let Some(client) = &*self.client.lock().unwrap_or_else(PoisonError::into_inner) {
            return Ok(client.clone());
        }
        let (target, config) = (self.target.clone(), self.credential.config.clone());
        let runs_plugin = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
        let client = if runs_plugin || matches!(target, Target::Configured { .. }) {
            let permit = BLOCKING.acquire().await;
            let building = tokio::task::spawn_blocking(move || (build(&target, config), permit));
            building.await.map_err(|error| ApiError::Setup(error.to_string()))?.0?
        } else {
            build(&target, config)?
        };
        *self.client.lock().unwrap_or_else(PoisonError::into_inner) = Some(client.clone());
        Ok(client)
    }
}

/// Blocks if the target is a name, or the credential comes from a plugin.
fn build(target: &Target, mut config: kube::Config) -> Result<kube::Client, ApiError> {
    let (url, name) = match target {
        Target::Address(address) => (format!("https://{address}"), TLS_NAME),
        Target::Configured { url, avoid } => {
            let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
            let found = (host, port_of(url)).to_socket_addrs();
            let mut found = found.map_err(|_| ApiError::Setup("its name does not resolve".into()))?;
            let address = found.find(|address| !avoid.contains(&address.ip().to_canonical()));
            let address = address.ok_or_else(|| ApiError::Setup("it is the VIP".into()))?;
            (format!("{}://{address}{}", url.scheme_str().unwrap_or("https"), url.path()), host)
        }
    };
    config.cluster_url = url.parse().map_err(|_| ApiError::Setup("its URL is not valid".into()))?;
    config.tls_server_name.get_or_insert_with(|| name.to_owned());
    config.proxy_url = None;
    config.default_retry = false;
    kube::Client::try_from(config).map_err(setup_error)
}

fn setup_error(error: kube::Error) -> ApiError {
    ApiError::Setup(match error {
        // The messages of these two quote the plugin's output, which may hold a token.
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => {
            format!("the credential plugin failed ({})", out.status)
        }
        kube::Error::Auth(AuthError::AuthExecParse(_)) => "the credential plugin printed no credential".into(),
        other => format!("the credential is not usable ({other})"),
    })
}

fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 })
}

async fn collect(response: Response<Body>) -> Result<Bytes, ApiError> {
    let body = Limited::new(response.into_body(), MAX_BODY_BYTES).collect().await;
    match body {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(ApiError::TooLarge),
        Err(_) => Err(ApiError::Garbled("was cut short")),
    }
}

fn parse(bytes: &[u8]) -> Result<Value, ApiError> {
    serde_json::from_slice(bytes).ok().filter(Value::is_object).ok_or(ApiError::Garbled("is not a JSON object"))
}

fn name_of(object: &Value) -> String {
    object["metadata"]["name"].as_str().unwrap_or_default().to_owned()
}

/// Kubernetes numbers the versions of one kind of object in the order of its writes.
pub fn resource_version(object: &Value) -> Result<u64, ApiError> {
    let version = object["metadata"]["resourceVersion"].as_str().and_then(|version| version.parse().ok());
    version.ok_or(ApiError::Garbled("has no resource version"))
}

/// An open watch, and the objects as of its last event.
struct Watch<T> {
    events: Events,
    objects: Vec<(String, T)>,
    keep: fn(Value) -> T,
}

impl<T: Clone> Watch<T> {
    fn objects(&self) -> Vec<T> {
        self.objects.iter().map(|(_, object)| object.clone()).collect()
    }

    /// Applies one event. Any error ends the watch, since the cure is always to list again.
    async fn next_change(&mut self) -> Option<u64> {
        let mut event = parse(&self.events.next().await?).ok()?;
        let object = event.get_mut("object")?.take();
        let (version, name) = (resource_version(&object).ok()?, name_of(&object));
        self.objects.retain(|(known, _)| *known != name);
        match event["type"].as_str()? {
            "ADDED" | "MODIFIED" => self.objects.push((name, (self.keep)(object))),
            "DELETED" => {}
            _ => return None,
        }
        Some(version)
    }
}

/// The lines of an open watch.
pub(super) struct Events {
    body: Body,
    unread: Vec<u8>,
    until: tokio::time::Instant,
}

impl Events {
    /// `None` when the watch has ended, for whatever reason.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        tokio::time::timeout_at(self.until, self.next_line()).await.ok()?
    }

    async fn next_line(&mut self) -> Option<Vec<u8>> {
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
