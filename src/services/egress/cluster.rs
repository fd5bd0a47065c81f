//! Asks the API for the cluster's networks and this node's pods. It only lists, as kube-vip's role may not watch Pods.

use std::net::IpAddr;

use hyper::StatusCode;
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::{Labels, parse};
use crate::kubernetes::{Api, ApiError, Event, Object, Reflector, escape};

const SERVICE_CIDRS: &str = "/apis/networking.k8s.io/v1/servicecidrs";
/// Only an administrator can make a Pod in this namespace.
const CONTROLLER_MANAGERS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=component%3Dkube-controller-manager";

/// One that has addresses of its own.
pub struct Pod {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}

/// What the cluster says of its networks, beside the Nodes' `podCIDRs`.
#[derive(Default)]
pub struct Networks {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
}

/// The fields of a Pod and of a ServiceCIDR.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    host_network: bool,
    containers: Vec<Container>,
    cidrs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    command: Vec<String>,
    args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

pub async fn pods(api: &Api, namespace: &str, node_name: &str) -> Result<Vec<Pod>, ApiError> {
    let (namespace, node_name) = (escape(namespace), escape(node_name));
    let selection = format!("/api/v1/namespaces/{namespace}/pods?fieldSelector=spec.nodeName%3D{node_name}");
    let read = |Object { metadata, body: Body { spec, status } }| {
        // A pod that has ended still shows its address, which another may have by now.
        let has_ended = matches!(&*status.phase, "Succeeded" | "Failed");
        let addresses = status.pod_ips.iter().filter_map(|it| parse::unicast(&it.ip).ok()).collect();
        (!spec.host_network && !has_ended).then(|| Pod { labels: metadata.labels.into_iter().collect(), addresses })
    };
    list(api, &selection, read).await
}

/// The controller manager's flags cover a cluster without ServiceCIDRs, and a CNI that ignores the Nodes' `podCIDRs`.
pub async fn networks(api: &Api) -> Result<Networks, ApiError> {
    let ranges = if_allowed(list(api, SERVICE_CIDRS, |it: Object<Body>| Some(it.body.spec.cidrs)).await)?;
    let managers = if_allowed(list(api, CONTROLLER_MANAGERS, |it: Object<Body>| Some(it.body.spec.containers)).await)?;
    let flag = |name: &'static str| {
        let words = managers.iter().flatten().flat_map(|container| container.command.iter().chain(&container.args));
        words.filter_map(move |word| word.strip_prefix(name)).flat_map(|list| list.split(','))
    };
    let services = ranges.iter().flatten().map(String::as_str).chain(flag("--service-cluster-ip-range="));
    Ok(Networks {
        pods: flag("--cluster-cidr=").filter_map(|text| parse::network(text).ok()).collect(),
        services: services.filter_map(|text| parse::network(text).ok()).collect(),
    })
}

fn if_allowed<T>(outcome: Result<Vec<T>, ApiError>) -> Result<Vec<T>, ApiError> {
    match outcome {
        Err(error) if error.is_not_found() || error.status() == Some(StatusCode::FORBIDDEN) => Ok(Vec::new()),
        outcome => outcome,
    }
}

async fn list<B: DeserializeOwned, T: Send>(
    api: &Api,
    selection: &str,
    read: fn(Object<B>) -> Option<T>,
) -> Result<Vec<T>, ApiError> {
    let mut found = Vec::new();
    let mut handle = |event| {
        if let Event::Put(_, object) = event {
            found.extend(read(object));
        }
    };
    Reflector::new(selection).list(api, &mut handle).await?;
    Ok(found)
}
