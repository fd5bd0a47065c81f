//! The fields of a Service that decide its addresses.

use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::dynamic::{Binding, Dynamic, KUBE_VIP_ADDRESSES, Request};
use super::egress;
use super::ignored::IgnoredAnnotation;
use super::published::{ANNOTATION, Published, Reason, Verdict};
use super::upnp::{UpnpRequest, gateway_addresses};
use super::vlans::VlanRequest;
use crate::base::Family;
use crate::config::{self, Labels, OwnLeases, Services, Vlan};
use crate::election::assign::NodeName;
use crate::http::dial::excerpt;
use crate::kubernetes::{Key, Metadata, Object};

/// The condition that shows a Service's [`Problem`], or else its [`Verdict`].
pub const CONDITION: &str = "vipd/Served";
/// The condition that records when a Service began to share the address of a newer one.
pub const JOINED: &str = "vipd/JoinedAddress";
pub const HOST: &str = "kube-vip.io/vipHost";
pub const INTERFACE: &str = "kube-vip.io/serviceInterface";
/// In each of these lists of annotations, the first that is set counts.
const REQUESTS: [&str; 4] =
    ["vipd/addresses", KUBE_VIP_ADDRESSES, "metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];
const POOLS: [&str; 3] = ["vipd/pool", "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const SHARING_KEYS: [&str; 3] =
    ["vipd/sharing-key", "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
/// A cloud controller puts it on a Service, so as to delete the Service's load balancer first.
pub const CLEANUP_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// The `ipMode` of an address in the status that kube-proxy must leave alone.
pub const PROXY_MODE: &str = "Proxy";
pub const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub version: u64,
    /// Seconds since 1970. The older Service wins a conflict. One that has joined a newer Service's address is only as
    /// old as its [`JOINED`] condition.
    pub created: i64,
    pub role: Role,
    /// What is wrong with it, whatever the other Services are.
    pub spec_problem: Option<Problem>,
    /// The cache adds those that its names and leases stand for.
    pub requested: Vec<IpAddr>,
    pub dynamic: Option<Box<Dynamic>>,
    /// The request is `spec.loadBalancerIP`, which says nothing of the other family.
    pub requests_one_family: bool,
    /// The pool that it asks for.
    pub pool: Option<Box<str>>,
    /// Services with the same key have agreed to share an address.
    pub sharing_key: Option<Box<str>>,
    /// They are kept only if a pool may select by them.
    pub labels: Labels,
    pub families: Vec<Family>,
    pub needs_both_families: bool,
    /// Sorted.
    pub ports: Vec<Port>,
    /// Its addresses must be where its pods are, for `externalTrafficPolicy: Local` or for egress.
    pub local: bool,
    /// The selector of such a Service's pods.
    pub local_pods: Labels,
    pub egress: Option<Box<egress::Request>>,
    pub needs_endpoints: bool,
    pub filtered: bool,
    pub interface: Option<Arc<str>>,
    /// vipd creates this link, which is then the `interface`.
    pub vlan: Option<Box<Vlan>>,
    pub upnp: Option<Box<UpnpRequest>>,
    /// The Lease that kube-vip elects on for this Service alone.
    pub lease: Option<Key>,

    /// The addresses in its status.
    pub assigned: Vec<IpAddr>,
    /// The status lists each of them with the Service's current ports, and no gateway that has stopped forwarding them.
    pub lists_ports: bool,
    /// It has addresses, and each is listed with ports. vipd and kube-vip write them so, and other controllers do not.
    pub status_has_ports: bool,
    /// The problem in its status.
    pub status_problem: Option<Problem>,
    /// Empty for a Service of another class.
    pub published: Published,
    pub host: Option<NodeName>,
    pub ignored: Vec<IgnoredAnnotation>,
    /// It has been deleted, and waits for the [`CLEANUP_FINALIZER`] of this controller.
    pub cleanup: Option<Cleanup>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    /// It has nothing to clean up and may be gone, so vipd removes its finalizer.
    KubeVipCloudProvider,
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Served,
    /// It needs a feature that vipd lacks, so only its problem is written.
    Unsupported,
    /// It belongs to another controller. Its addresses count as in use.
    Foreign,
    /// It is no longer a LoadBalancer, and still shows what vipd wrote.
    Former,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// One word, for programs.
    pub reason: Box<str>,
    pub message: Box<str>,
}

impl Problem {
    pub fn new(reason: &str, message: impl AsRef<str>) -> Self {
        Self { reason: reason.into(), message: excerpt(message.as_ref()).trim_end().into() }
    }
}

/// Reads a family as the API names it.
pub fn family(name: &str) -> Family {
    if name == "IPv6" { Family::V6 } else { Family::V4 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Port {
    #[serde(default)]
    pub protocol: Protocol,
    #[serde(rename = "port")]
    pub number: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Udp,
    Sctp,
    #[default]
    #[serde(other)]
    Tcp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: String,
    load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: String,
    ip_families: Vec<String>,
    ip_family_policy: String,
    external_traffic_policy: String,
    selector: Labels,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: LoadBalancer,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Vec<Ingress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ingress {
    ip: String,
    #[serde(rename = "ipMode")]
    mode: String,
    ports: Vec<PortStatus>,
}

/// The API checks nothing here, so the number may be no port's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PortStatus {
    port: i64,
    protocol: Protocol,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "lastTransitionTime")]
    since: Option<String>,
    r#type: String,
    reason: String,
    message: String,
}

impl Service {
    /// Returns `None` for a Service that affects no address.
    pub fn read(
        Object { metadata, body: Body { mut spec, status } }: Object<Body>,
        settings: &Services,
    ) -> Option<Self> {
        let condition = status.conditions.iter().find(|condition| condition.r#type == CONDITION);
        let verdict = condition.and_then(|it| Some(Verdict::new(Reason::named(&it.reason)?, &it.message)));
        let status_problem = condition.filter(|_| verdict.is_none()).map(|it| Problem::new(&it.reason, &it.message));
        let published = Published::new(metadata.annotations.get(ANNOTATION).map(String::as_str), verdict);
        let version = metadata.version();
        let cleanup = cleanup(&metadata);
        let binding = |family| {
            let condition = status.conditions.iter().find(|it| it.r#type == Binding::condition_type(family))?;
            Binding::read(family, &condition.reason, &condition.message)
        };
        let recorded = Vec::from_iter(Family::BOTH.into_iter().filter_map(binding));
        if spec.r#type != "LoadBalancer" {
            let dynamic = Dynamic::new(Request::default(), recorded);
            let cleanup = cleanup.filter(|cleanup| *cleanup == Cleanup::KubeVipCloudProvider);
            return (condition.is_some() || published.annotation.is_some() || cleanup.is_some() || dynamic.is_some())
                .then(|| Self {
                    dynamic,
                    cleanup,
                    version,
                    role: Role::Former,
                    status_problem,
                    published,
                    ..Self::default()
                });
        }
        let is_set = |name| annotation(&metadata, name) == Some("true");
        // MetalLB moves no Service whose annotation contradicts its spec, and kube-vip goes by the spec.
        let in_spec = &spec.load_balancer_ip;
        let has_spec_address = !in_spec.is_empty() && status.load_balancer.ingress.iter().any(|it| it.ip == *in_spec);
        let annotated = first_annotation(&metadata, &REQUESTS).filter(|(name, list)| {
            !(name.starts_with("metallb.") && has_spec_address) || list.split(',').any(|it| it.trim() == in_spec)
        });
        let (source, request) = annotated.unwrap_or(("spec.loadBalancerIP", &spec.load_balancer_ip));
        let families = Vec::from_iter(spec.ip_families.iter().map(|name| family(name)));
        let families = if families.is_empty() { vec![Family::V4] } else { families };
        let (request, spec_problem) = match Request::read(source, request, &metadata, &families) {
            Ok(request) if request.dhcp.is_some() && !settings.writes_status => {
                let why = "a DHCP lease is kept in the Service's status, and vipd's settings forbid it to write there";
                (Request::default(), Some(Problem::new(UNSUPPORTED, why)))
            }
            Ok(request) => (request, None),
            Err(problem) => (Request::default(), Some(problem)),
        };
        let VlanRequest { vlan, link, problem: vlan_problem } = VlanRequest::read(&metadata, settings);
        let link = link.as_deref().or(annotation(&metadata, INTERFACE));
        let spec_problem = spec_problem.or(vlan_problem);
        let spec_problem = egress::left_to_kube_vip(&metadata, settings).or(spec_problem);
        let role = match &spec_problem {
            _ if !settings.classes.contains(&spec.load_balancer_class) || is_set("kube-vip.io/ignore") => Role::Foreign,
            Some(spec_problem) if &*spec_problem.reason == UNSUPPORTED => Role::Unsupported,
            _ => Role::Served,
        };
        let has_own_lease = settings.kube_vip.own_leases.is_some_and(|which| {
            role == Role::Served && (which == OwnLeases::All || is_set("kube-vip.io/forcePerServiceElection"))
        });
        let second = |time: &Option<String>| time.as_ref()?.parse().ok().map(Timestamp::as_second);
        let joined = status.conditions.iter().find(|condition| condition.r#type == JOINED);
        let skips_endpoints = annotation(&metadata, "kube-vip.io/allow-reconcile-without-endpoints")
            .is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let egress = egress::Request::read(&metadata, &spec.selector, settings);
        let local =
            spec.external_traffic_policy == "Local" || egress.as_ref().is_some_and(|it| !it.families.is_empty());
        let keeps_labels =
            settings.config_map.is_some() || settings.pools.list.iter().any(|pool| pool.service_selector.is_some());
        spec.ports.sort();
        let ingress = &status.load_balancer.ingress;
        let ports = || spec.ports.iter().map(|port| (i64::from(port.number), port.protocol));
        let upnp = UpnpRequest::read(&metadata).filter(|_| role == Role::Served);
        let may_be_gateways = |it: &Ingress| role == Role::Served && (upnp.is_some() || it.mode == PROXY_MODE);
        let listed = ingress.iter().filter_map(|it| Some((config::parse::unicast(&it.ip).ok()?, may_be_gateways(it))));
        let listed = Vec::from_iter(listed.take(MAX_ADDRESSES));
        // The status is all that shows which addresses several names stand for.
        let has_several_names = !request.names.is_empty() && request.names.len() + request.addresses.len() > 1;
        let named = ingress.iter().filter(|it| has_several_names && it.mode != PROXY_MODE);
        let mut own = Vec::from_iter(named.filter_map(|it| it.ip.parse::<IpAddr>().ok()));
        own.extend(recorded.iter().map(|binding| binding.lease.address).chain(request.addresses.iter().copied()));
        let gateways = gateway_addresses(&listed, &own, families != [Family::V6]);
        let assigned = listed.iter().map(|(address, _)| *address).filter(|it| !gateways.contains(it)).collect();
        let has_stale_gateway = !gateways.is_empty() && (upnp.is_none() || !settings.upnp);
        Some(Self {
            version,
            created: second(&metadata.creation_timestamp).max(joined.and_then(|it| second(&it.since))).unwrap_or(0),
            role,
            spec_problem,
            requested: request.addresses.clone(),
            dynamic: Dynamic::new(request, recorded),
            requests_one_family: annotated.is_none(),
            needs_both_families: spec.ip_family_policy == "RequireDualStack",
            pool: first_annotation(&metadata, &POOLS).map(|(_, name)| name.into()),
            sharing_key: first_annotation(&metadata, &SHARING_KEYS).map(|(_, key)| key.into()),
            labels: if keeps_labels { metadata.labels.clone().into_iter().collect() } else { Labels::new() },
            local,
            local_pods: if local { spec.selector } else { Labels::new() },
            egress,
            needs_endpoints: settings.need_endpoints && !skips_endpoints,
            filtered: settings.filter_ports && !is_set("kube-vip.io/ignore-service-security"),
            interface: link.map(|link| excerpt(link).into()),
            vlan: vlan.filter(|_| role == Role::Served),
            upnp: upnp.map(|request| UpnpRequest { shown: gateways, ..request }.into()),
            lease: has_own_lease.then(|| lease(&metadata)),
            assigned,
            lists_ports: !has_stale_gateway
                && ingress.iter().all(|it| it.ports.iter().map(|port| (port.port, port.protocol)).eq(ports())),
            status_has_ports: !ingress.is_empty() && ingress.iter().all(|it| !it.ports.is_empty()),
            status_problem,
            published: if settings.classes.contains(&spec.load_balancer_class) {
                published
            } else {
                Published::default()
            },
            ignored: if role == Role::Served {
                IgnoredAnnotation::all_in(&metadata, has_own_lease)
            } else {
                Vec::new()
            },
            host: annotation(&metadata, HOST).filter(|_| settings.kube_vip.names_host).map(NodeName::from),
            families,
            ports: spec.ports,
            cleanup,
        })
    }

    pub fn has_problem(&self, reason: &str) -> bool {
        self.status_problem.as_ref().is_some_and(|problem| &*problem.reason == reason)
    }

    /// A port that both Services have.
    pub fn common_port(&self, other: &Self) -> Option<Port> {
        self.ports.iter().copied().find(|port| other.ports.binary_search(port).is_ok())
    }

    /// A Service whose request cannot be read is taken to ask for what it has, so that a typo costs it nothing.
    pub fn asks_for(&self, address: IpAddr) -> bool {
        self.requested.contains(&address) || self.spec_problem.is_some() && self.assigned.contains(&address)
    }

    /// Its request, if that is for a name or for DHCP.
    pub fn dynamic_request(&self) -> Option<&Request> {
        self.dynamic.as_ref().map(|dynamic| &dynamic.request).filter(|request| request.is_dynamic())
    }

    pub fn recorded_leases(&self) -> &[Binding] {
        self.dynamic.as_ref().map_or(&[], |dynamic| &dynamic.recorded)
    }

    /// The addresses in its status, without those whose leases have ended.
    pub fn assigned_in_force(&self) -> Vec<IpAddr> {
        let has_lapsed = |address: &IpAddr| self.dynamic.as_ref().is_some_and(|it| it.found.lapsed.contains(address));
        self.assigned.iter().copied().filter(|address| !has_lapsed(address)).collect()
    }

    pub fn asks_for_nothing(&self) -> bool {
        self.chosen().is_empty() && self.dynamic_request().is_none()
    }

    /// Its addresses where vipd has no pools: those that it asks for, else those that it has.
    pub fn chosen(&self) -> Vec<IpAddr> {
        match self.requested[..] {
            _ if self.dynamic_request().is_some() => self.requested.clone(),
            [] => self.assigned.clone(),
            [only] if self.requests_one_family && self.assigned.contains(&only) => self.assigned.clone(),
            _ => self.requested.clone(),
        }
    }
}

pub const UNSUPPORTED: &str = "Unsupported";

pub fn annotation<'a>(metadata: &'a Metadata, name: &str) -> Option<&'a str> {
    metadata.annotations.get(name).map(|text| text.trim()).filter(|text| !text.is_empty())
}

/// As in MetalLB, an annotation under its new prefix hides the one under its old prefix even if it is empty.
pub fn first_annotation<'a>(metadata: &'a Metadata, names: &[&'static str]) -> Option<(&'static str, &'a str)> {
    let is_hidden = |name: &str| {
        let newer = name.strip_prefix("metallb.universe.tf/").map(|rest| format!("metallb.io/{rest}"));
        newer.is_some_and(|newer| metadata.annotations.contains_key(&newer))
    };
    names.iter().find_map(|&name| Some((name, annotation(metadata, name).filter(|_| !is_hidden(name))?)))
}

fn cleanup(metadata: &Metadata) -> Option<Cleanup> {
    let waits = metadata.deletion_timestamp.is_some() && metadata.finalizers.iter().any(|it| it == CLEANUP_FINALIZER);
    let is_kube_vips = metadata.labels.get("implementation").is_some_and(|name| name == "kube-vip");
    waits.then_some(if is_kube_vips { Cleanup::KubeVipCloudProvider } else { Cleanup::Unknown })
}

fn lease(metadata: &Metadata) -> Key {
    let Metadata { namespace, name, .. } = metadata;
    match annotation(metadata, "kube-vip.io/leaseName") {
        Some(whole) if whole.contains('/') => whole.into(),
        Some(lease) => format!("{namespace}/{lease}").into(),
        None => format!("{namespace}/kubevip-{name}").into(),
    }
}
