//! The Kubernetes Lease, shared with client-go's leader election.

mod label;
mod mark;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::{mpsc, watch};

use super::backend::{Backend, Changes, Claim, Entry, Failure, Server};
use super::state::SharedState;
use crate::base::Task;
use crate::config::{KubeAccess, LeaseName};
use crate::election::{Owner, Record};
use crate::kubernetes::{Api, ApiError, Candidate, Event, Lease, Reflector, ServerList, leases_in};
use label::Observed;

pub struct Kubernetes {
    servers: ServerList,
    common: Arc<Common>,
    observed: watch::Sender<Option<Observed>>,
    _labeller: Option<Task>,
}

struct Common {
    lease: LeaseName,
    node_name: String,
    shared: Arc<SharedState>,
}

impl Kubernetes {
    pub fn start(
        access: &KubeAccess,
        lease: &LeaseName,
        node_label: Option<IpAddr>,
        node_name: &str,
        shared: Arc<SharedState>,
    ) -> Self {
        let observed = watch::Sender::new(None);
        Self {
            servers: ServerList::new(access),
            common: Arc::new(Common { lease: lease.clone(), node_name: node_name.to_owned(), shared }),
            _labeller: node_label.map(|vip| Task::spawn(label::run(observed.subscribe(), node_name.to_owned(), vip))),
            observed,
        }
    }
}

impl Backend for Kubernetes {
    type Server = ApiServer;

    fn name(&self) -> String {
        self.common.lease.to_string()
    }

    fn servers(&mut self) -> Result<Vec<ApiServer>, String> {
        let addresses = self.common.shared.lock().addresses.clone();
        let server = |Candidate { api, is_local }| ApiServer { api, is_local, common: self.common.clone() };
        Ok(self.servers.candidates(&addresses)?.iter().cloned().map(server).collect())
    }

    fn observe(&mut self, ApiServer { api, .. }: &ApiServer, record: &Record) {
        self.servers.discovery.server_answered(api);
        let is_own = |address| self.common.shared.lock().addresses.own.contains(&address);
        let holds_lease = matches!(record.owner, Owner::Vipd(holder) if is_own(holder));
        self.observed.send_if_modified(|observed| {
            let old = observed.replace(Observed { api: api.clone(), holds_lease });
            old.is_none_or(|old| old.holds_lease != holds_lease || !old.api.is_same(api))
        });
    }
}

#[derive(Clone)]
pub struct ApiServer {
    api: Arc<Api>,
    is_local: bool,
    common: Arc<Common>,
}

impl PartialEq for ApiServer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.api, &other.api)
    }
}

impl fmt::Display for ApiServer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.api.target.fmt(out)
    }
}

impl Server for ApiServer {
    /// The whole Lease, so that a write keeps what vipd does not know.
    type Basis = Lease;

    fn is_local(&self) -> bool {
        self.is_local
    }

    fn disconnect(&self) {
        self.api.disconnect();
    }

    async fn read(&self) -> Result<Entry<Lease>, Failure> {
        let lease = Lease::read(&self.api, &self.common.lease.to_string()).await?;
        Ok(mark::interpret(lease, &self.common.node_name))
    }

    async fn watch(&self) -> Result<Changes<Lease>, Failure> {
        let (Self { api, common, .. }, (sender, mut entries)) = (self.clone(), mpsc::unbounded_channel());
        let running = async move {
            let mut latest = None;
            let mut handle = |event| match event {
                Event::Put(_, lease) => latest = Some(mark::interpret(lease, &common.node_name)),
                Event::Deleted(_) => latest = None,
                Event::Lost(_) => {}
                Event::Synced(version) => _ = sender.send(latest.clone().unwrap_or_else(|| Entry::absent(version))),
            };
            let mut reflector = Reflector::of_one(&leases_in(&common.lease.namespace), &common.lease.name, None);
            let error = reflector.run(&api, &mut handle).await;
            tracing::debug!("asked to watch, {} {error}", api.target);
            stream::empty()
        };
        // The reflector runs while the stream is polled, and the stream ends when it fails.
        Ok(stream::select(stream::once(running).flatten(), stream::poll_fn(move |cx| entries.poll_recv(cx))).boxed())
    }

    async fn write(&self, over: &Entry<Lease>, claim: Option<Claim>) -> Result<Entry<Lease>, Failure> {
        let Common { lease: name, node_name, shared } = &*self.common;
        let mut lease = if over.basis.exists() { over.basis.clone() } else { Lease::absent(&name.to_string()) };
        mark::rewrite(&mut lease, node_name, claim, Timestamp::now());
        mark::publish_vips(&mut lease, &shared.lock().addresses.vips);
        match lease.write(&self.api).await {
            Ok(written) => Ok(mark::interpret(written, node_name)),
            Err(error) if error.status() == Some(StatusCode::CONFLICT) => Err(Failure::Conflict),
            Err(error) if error.is_not_found() && lease.exists() => Err(Failure::Conflict),
            Err(error) => Err(error.into()),
        }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error.status() {
            _ if matches!(error, ApiError::Busy(_)) => Self::Busy(error.to_string()),
            Some(status) if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
                Self::Denied(error.to_string())
            }
            _ => Self::Broken(error.to_string()),
        }
    }
}
