//! Reaching the Kubernetes API, and what several checks want to know from it.

mod nodes;
mod rights;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use hyper::{Method, StatusCode, Uri};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use self::nodes::Node;
use super::{Case, Finding, Report};
use crate::config::{Group, KubeAccess, LeaseName, Store};
use crate::kubernetes::{Api, ApiError, CredentialLoader, ENDPOINTS, Lease, Target, endpoints_of, within};

const CHECK: &str = "the cluster";
const DEADLINE: Duration = Duration::from_secs(10);
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// Longer than kube-vip or vipd leaves between renewals by default.
const RENEWAL_WAIT: Duration = Duration::from_secs(5);

pub struct Cluster {
    api: Api,
    /// Every API server that the cluster lists.
    pub servers: Vec<SocketAddr>,
    nodes: Result<Vec<Node>, String>,
}

/// Groups usually share a cluster, which is then read once.
#[derive(Default)]
pub struct Clusters(Vec<(KubeAccess, Option<Cluster>)>);

impl Clusters {
    /// `None` if there is no cluster, or it does not answer.
    pub async fn reach(
        &mut self,
        case: &Case<'_>,
        access: Option<&KubeAccess>,
        report: &mut Report,
    ) -> Option<&Cluster> {
        let access = access?;
        if self.0.iter().all(|(known, _)| known != access) {
            self.0.push((access.clone(), Cluster::reach(case, access, report).await));
        }
        self.0.iter().find(|(known, _)| known == access)?.1.as_ref()
    }
}

impl Cluster {
    /// Before `kubeadm init` there is no credential and no server, so neither is a finding.
    async fn reach(case: &Case<'_>, access: &KubeAccess, report: &mut Report) -> Option<Self> {
        let credential = CredentialLoader::new(access).current();
        let credential =
            credential.inspect_err(|why| report.skipped(CHECK, format!("{why}. Give --kubeconfig"))).ok()?;
        let mut failures = Vec::new();
        for target in targets(case, access, credential.server.as_ref()) {
            let api = Api::new(target, credential.clone());
            let endpoints = match within(FIRST_ANSWER, api.get(ENDPOINTS)).await {
                Ok(endpoints) => endpoints,
                Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => Value::Null,
                Err(error) if error.status() == Some(StatusCode::UNAUTHORIZED) => {
                    report.found(
                        Finding::new("credential_refused", "the API does not accept the credential")
                            .seen(format!("{} {error}", api.target))
                            .fix(
                                "It has expired, or is another cluster's. Renew it: `kubeadm certs renew admin.conf`.",
                            ),
                    );
                    return None;
                }
                Err(error) => {
                    failures.push(format!("{} {error}", api.target));
                    continue;
                }
            };
            let mut cluster = Self { api, servers: servers(&endpoints), nodes: Ok(Vec::new()) };
            cluster.nodes = nodes::read(&cluster).await;
            return Some(cluster);
        }
        failures.dedup();
        report.skipped(CHECK, if failures.is_empty() { "no API server is known".into() } else { failures.join("; ") });
        None
    }

    pub async fn examine(&self, case: &Case<'_>, group: &Group, report: &mut Report) {
        nodes::examine(self, group, report).await;
        rights::examine(self, case, group, report).await;
    }

    pub async fn get(&self, path: &str) -> Result<Value, String> {
        self.in_time(self.api.get(path)).await
    }

    async fn post(&self, path: &str, object: &Value) -> Result<Value, String> {
        self.in_time(self.api.write(Method::POST, path, object)).await
    }

    async fn in_time(&self, request: impl Future<Output = Result<Value, ApiError>>) -> Result<Value, String> {
        within(DEADLINE, request).await.map_err(|why| format!("{} {why}", self.api.target))
    }

    pub fn nodes(&self) -> &[Node] {
        self.nodes.as_deref().unwrap_or_default()
    }

    pub fn addresses_of(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        let named = self.nodes().iter().filter(move |node| node.name.eq_ignore_ascii_case(name));
        named.flat_map(|node| node.addresses.iter().map(|(_, address)| *address))
    }

    /// Whoever is renewing the group's Lease. It waits to see a renewal, as no two machines' clocks are compared.
    pub async fn lease_holder(&self, group: &Group) -> Option<String> {
        let read = async || {
            let mut found = Vec::new();
            for name in leases(group) {
                found.extend(
                    within(DEADLINE, Lease::read(&self.api, &name.to_string())).await.ok().filter(Lease::exists),
                );
            }
            found
        };
        let (first, until) = (read().await, Instant::now() + RENEWAL_WAIT);
        while !first.is_empty() && Instant::now() < until {
            sleep(Duration::from_millis(500)).await;
            if let Some(renewed) = read().await.into_iter().find(|new| first.iter().all(|old| old.body != new.body)) {
                return renewed.holder().map(str::to_owned);
            }
        }
        None
    }
}

/// The server's own address comes last, asked by another name in case its certificate lacks that address.
fn targets(case: &Case<'_>, access: &KubeAccess, server: Option<&Uri>) -> Vec<Target> {
    let local = access.control_plane.then_some((Ipv4Addr::LOCALHOST, access.port).into());
    let mut stores = case
        .groups()
        .iter()
        .filter(|group| group.kube_access() == Some(access))
        .filter_map(|group| case.status(group)?.store.as_ref());
    let in_use = stores.find_map(|store| store.server.as_ref()?.parse().ok());
    let vips = case.groups().iter().flat_map(|group| &group.election.vips);
    let avoid: Vec<IpAddr> = vips.copied().filter(IpAddr::is_ipv6).collect();
    let bare = server.and_then(|url| url.authority()?.as_str().parse::<SocketAddr>().ok());
    let bare = bare.filter(|address| !avoid.contains(&address.ip())).map(Target::Address);
    let configured = server.cloned().map(|url| Target::Configured { url, avoid });
    local.into_iter().chain(in_use).map(Target::Address).chain(configured).chain(bare).collect()
}

fn leases(group: &Group) -> Vec<&LeaseName> {
    match &group.store {
        Some(Store::Kubernetes { lease, older_lease, .. }) => older_lease.iter().chain([lease]).collect(),
        _ => Vec::new(),
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn servers(endpoints: &Value) -> Vec<SocketAddr> {
    items(&endpoints["items"]).flat_map(endpoints_of).collect()
}
