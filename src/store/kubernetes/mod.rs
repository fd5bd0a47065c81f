//! The Kubernetes Lease, shared with client-go's leader election.

mod label;
mod lease;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use hyper::{Method, StatusCode};
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::backend::{Backend, Changes, Claim, Entry, Failure, Place, Server};
use super::state::Shared;
use crate::config::{KubeAccess, LeaseName};
use crate::election::{Owner, Record};
use crate::kubernetes::{Api, ApiError, ControlPlane, Credentials, Discovered, discover, escape, targets};

/// The server in use, for the tasks on the side.
type InUse = watch::Receiver<Option<ApiServer>>;

pub struct Kubernetes {
    access: KubeAccess,
    credentials: Credentials,
    leases: Arc<Leases>,
    shared: Arc<Shared>,
    servers: Vec<ApiServer>,
    discovered: watch::Receiver<Discovered>,
    in_use: watch::Sender<Option<ApiServer>>,
    holds_lease: watch::Sender<bool>,
    _tasks: JoinSet<()>,
}

struct Leases {
    names: Vec<LeaseName>,
    node_name: String,
    shared: Arc<Shared>,
}

impl Kubernetes {
    pub fn start(
        access: &KubeAccess,
        names: Vec<LeaseName>,
        node_label: Option<IpAddr>,
        node_name: &str,
        shared: Arc<Shared>,
    ) -> Self {
        let (in_use, holds_lease) = (watch::Sender::new(None), watch::Sender::new(false));
        let (found, discovered) = watch::channel(Discovered::default());
        let mut tasks = JoinSet::new();
        let (facts, own_name) = (shared.clone(), node_name.to_owned());
        tasks.spawn(discover(in_use.subscribe(), found, move |nodes| {
            let mut facts = facts.lock();
            let own = |address| facts.addresses.own.contains(address);
            let is_me = |node: &ControlPlane| node.name.eq_ignore_ascii_case(&own_name);
            facts.only_control_plane = matches!(nodes, [node] if is_me(node) || node.addresses.iter().any(own));
        }));
        if let Some(vip) = node_label {
            let labelling = label::keep(in_use.subscribe(), holds_lease.subscribe(), node_name.to_owned(), vip);
            tasks.spawn(labelling.in_current_span());
        }
        Self {
            access: access.clone(),
            credentials: Credentials::new(access),
            leases: Arc::new(Leases { names, node_name: node_name.to_owned(), shared: shared.clone() }),
            shared,
            servers: Vec::new(),
            discovered,
            in_use,
            holds_lease,
            _tasks: tasks,
        }
    }
}

impl Backend for Kubernetes {
    type Server = ApiServer;

    fn places(&self) -> Vec<String> {
        self.leases.names.iter().map(LeaseName::to_string).collect()
    }

    async fn servers(&mut self) -> Result<Vec<ApiServer>, String> {
        let credential = self.credentials.current().await?;
        let server = |(target, local)| {
            let same =
                |known: &&ApiServer| known.api.target == target && Arc::ptr_eq(&known.api.credential, &credential);
            self.servers.iter().find(same).cloned().unwrap_or_else(|| ApiServer {
                api: Arc::new(Api::new(target, credential.clone())),
                leases: self.leases.clone(),
                local,
            })
        };
        let addresses = self.shared.lock().addresses.clone();
        let targets = targets(&self.access, &credential, &addresses, &self.discovered.borrow());
        self.servers = targets.into_iter().map(server).collect();
        Ok(self.servers.clone())
    }

    fn observe(&mut self, server: &ApiServer, record: &Record) {
        self.in_use.send_if_modified(|in_use| in_use.replace(server.clone()).as_ref() != Some(server));
        let holds = matches!(record.owner, Owner::Vipd(holder) if self.shared.lock().addresses.own.contains(&holder));
        self.holds_lease.send_if_modified(|held| std::mem::replace(held, holds) != holds);
    }
}

#[derive(Clone)]
pub struct ApiServer {
    api: Arc<Api>,
    leases: Arc<Leases>,
    local: bool,
}

impl AsRef<Api> for ApiServer {
    fn as_ref(&self) -> &Api {
        &self.api
    }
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

impl ApiServer {
    /// The path of the Lease's collection, and its name there.
    fn locate(&self, place: Place) -> (String, String) {
        let LeaseName { namespace, name } = &self.leases.names[place];
        (format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", escape(namespace)), escape(name))
    }
}

impl Server for ApiServer {
    /// The whole Lease, so that a write keeps what vipd does not know.
    type Basis = Value;

    fn is_local(&self) -> bool {
        self.local
    }

    fn disconnect(&self) {
        self.api.disconnect();
    }

    async fn read(&self, place: Place) -> Result<Entry<Value>, Failure> {
        let (collection, name) = self.locate(place);
        match self.api.get(&format!("{collection}/{name}")).await {
            Ok(object) => Ok(lease::interpret(object, &self.leases.node_name)?),
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(Entry::absent(0)),
            Err(error) => Err(error.into()),
        }
    }

    async fn watch(&self, place: Place) -> Result<Changes<Value>, Failure> {
        let (collection, name) = self.locate(place);
        let changes = self.api.follow(&format!("{collection}?fieldSelector=metadata.name%3D{name}"), |it| it).await?;
        let leases = self.leases.clone();
        let entries = changes.filter_map(move |(as_of, mut objects)| {
            std::future::ready(match objects.pop() {
                Some(object) => lease::interpret(object, &leases.node_name).ok(),
                None => Some(Entry::absent(as_of)),
            })
        });
        Ok(entries.boxed())
    }

    async fn write(&self, place: Place, over: &Entry<Value>, claim: Option<Claim>) -> Result<Entry<Value>, Failure> {
        let Leases { names, node_name, shared } = &*self.leases;
        let mut object =
            lease::rewrite(&over.basis, &names[place], claim.map(|claim| (&**node_name, claim)), Timestamp::now());
        lease::publish_vips(&mut object, &shared.lock().addresses.vips);
        let (collection, name) = self.locate(place);
        let creating = over.owner == Owner::Absent;
        let (method, path) =
            if creating { (Method::POST, collection) } else { (Method::PUT, format!("{collection}/{name}")) };
        match self.api.write(method, &path, &object).await {
            Ok(object) => Ok(lease::interpret(object, node_name)?),
            Err(error) => Err(match error.status() {
                Some(StatusCode::CONFLICT) => Failure::Conflict,
                Some(StatusCode::NOT_FOUND) if !creating => Failure::Conflict,
                _ => error.into(),
            }),
        }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error.status() {
            Some(status) if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
                Self::Denied(error.to_string())
            }
            _ => Self::Broken(error.to_string()),
        }
    }
}
