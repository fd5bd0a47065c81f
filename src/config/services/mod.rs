//! The settings of `--services`.

mod announcing;
mod bgp_peers;
mod cloud_provider;
mod egress;
mod fields;
mod installation;
mod pool;
mod pools;
mod range;
mod selector;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

pub use self::announcing::Announcing;
pub use self::bgp_peers::ListedPeer;
pub use self::egress::Egress;
pub use self::installation::Installation;
pub use self::pool::{Applicant, Form, Pool};
pub use self::pools::Pools;
pub use self::selector::{Labels, Selector};
use super::keys::*;
use super::routed::peer::PeerDefaults;
use super::values::Values;
use super::{Announcer, ConfigError, Group, KubeAccess, LeaseName, ObjectName, parse, routed, store};
use crate::base::Mac;
use crate::election::LeaseTimes;
use crate::wire::datagram::HEARTBEATS;

/// Stands for a Service that names no class.
pub const NO_CLASS: &str = "none";
/// `vipd manager` serves it by default, where `vipd run` serves the class `vipd`.
pub const KUBE_VIP_CLASS: &str = "kube-vip.io/kube-vip-class";
const POOLS_SUFFIX: &str = "-pools";
const SUBNETS_SUFFIX: &str = "-subnets";
const SETTINGS_SUFFIX: &str = "-settings";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Services {
    pub access: KubeAccess,
    /// `None` is every namespace.
    pub namespace: Option<String>,
    /// The values of `loadBalancerClass` that are served, sorted. `None` is a Service without one.
    pub classes: Vec<Option<String>>,
    /// Those of the flags and the file.
    pub pools: Pools,
    /// It has more pools, which may change at any time.
    pub config_map: Option<ObjectName>,
    /// Without pools, Services of any namespace share an address if each asks for it.
    pub shares_freely: bool,
    /// The groups' VIPs and `--services-reserved`. A Service may share one, but does not cause it to be announced.
    pub reserved: Vec<IpAddr>,
    /// Those by which the groups lease their VIPs.
    pub reserved_host_names: Vec<String>,
    /// Elects the node that writes to Services, where there is no link to elect on.
    pub lease: LeaseName,
    pub lease_times: LeaseTimes,
    pub installation: Installation,
    /// Without one, it is learnt from the cluster.
    pub realm: Option<String>,
    pub writes_status: bool,
    /// A Service with no serving endpoint is not announced, whatever its traffic policy.
    pub need_endpoints: bool,
    /// With `need_endpoints`, a `Cluster` Service is announced even if none of its endpoints serves.
    pub counts_unready_endpoints: bool,
    /// Label the Node with the Services that it announces, as kube-vip does.
    pub labels_node: bool,
    pub on_excluded_nodes: bool,
    pub follow_cordon: bool,
    pub filter_ports: bool,
    /// A Service may name a VLAN. That lets the VLAN's hosts reach the node, so it is the operator's choice.
    pub allows_vlans: bool,
    pub egress: Option<Egress>,
    /// A Service may have the gateway forward its ports.
    pub upnp: bool,
    pub kube_vip: BesideKubeVip,

    /// How an address is announced unless its pool says otherwise. `None` is on the link, by ARP and NDP.
    pub announcer: Option<Announcer>,
    pub routed_addresses: routed::AddressRules,
    /// For the ConfigMap's routers.
    peer_defaults: PeerDefaults,
    pub interface: Option<String>,
    /// With `--services-interface auto`, the link for an address that lies in no link's subnet.
    pub fallback_interface: Option<String>,
    pub prefix_lengths: super::PrefixLengths,
    pub ignore_macs: Vec<Mac>,
    pub heartbeat: Duration,
    /// The most ARP and NDP frames a second.
    pub rate: Option<NonZeroU32>,
    /// How long after the last node became ready the addresses are spread evenly again. `None` is never.
    pub rebalance_after: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BesideKubeVip {
    /// Where kube-vip's versions keep the one Lease for all Services.
    pub leases: Vec<LeaseName>,
    /// Which Services kube-vip gives a Lease of their own.
    pub own_leases: Option<OwnLeases>,
    /// A Service may name one of these as its own, to be where the group's VIP is.
    pub group_leases: Vec<LeaseName>,
    /// Write `kube-vip.io/vipHost`.
    pub names_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnLeases {
    All,
    Annotated,
}

impl Services {
    /// Whether vipd gives out addresses. If not, it serves those that Services ask for or that others assign.
    pub fn allocates(&self) -> bool {
        !self.pools.is_empty() || self.config_map.is_some()
    }

    pub fn may_select_namespaces(&self) -> bool {
        self.config_map.is_some() || self.pools.list.iter().any(|pool| pool.namespace_selector.is_some())
    }

    pub fn default_announcing(&self) -> &'static Announcing {
        if self.announcer.is_some() { &Announcing::ROUTED } else { &Announcing::ON_LINK }
    }

    /// Whether a pool may be announced otherwise than the settings say, now or after an edit.
    pub fn pools_choose_announcing(&self) -> bool {
        self.config_map.is_some() || self.pools.choose_announcing()
    }

    pub fn may_route(&self) -> bool {
        self.announcer.is_some() || self.pools_choose_announcing()
    }

    pub fn may_be_on_link(&self) -> bool {
        self.announcer.is_none() || self.pools_choose_announcing()
    }

    /// Those in the settings that are announced on a link.
    pub fn pools_on_link(&self) -> impl Iterator<Item = &Pool> {
        self.pools.list.iter().filter(|pool| pool.announcing.as_ref().unwrap_or(self.default_announcing()).on_link)
    }

    pub fn first_address_on_link(&self) -> Option<IpAddr> {
        Some(self.pools_on_link().next()?.ranges.first()?.first)
    }

    /// Where the leader records which pools it has, for the other nodes.
    pub fn settings_lease(&self) -> LeaseName {
        LeaseName { name: format!("{}{SETTINGS_SUFFIX}", self.lease.name), ..self.lease.clone() }
    }

    /// Where nodes that share no link learn of each other's subnets.
    pub fn subnets_lease(&self) -> LeaseName {
        LeaseName { name: format!("{}{SUBNETS_SUFFIX}", self.lease.name), ..self.lease.clone() }
    }

    /// Where allocations are recorded before they are made.
    pub fn pools_lease(&self) -> LeaseName {
        LeaseName { name: format!("{}{POOLS_SUFFIX}", self.lease.name), ..self.lease.clone() }
    }
}

pub fn build(values: &Values, groups: &[Group], warnings: &mut Vec<String>) -> Result<Option<Services>, ConfigError> {
    if !values.switch(&SERVICES)? {
        return Ok(None);
    }
    let mut reserved = values.list(&SERVICES_RESERVED, super::vips::address_of)?;
    reserved.extend(groups.iter().flat_map(|group| &group.election.vips));
    let announcer = routed::announcer(values, &reserved, warnings)?;
    routed::check_services_share_sessions(announcer.as_ref(), groups)?;
    let on_link = announcer.is_none();

    let (pools, writes_status) = (Pools::from_settings(values)?, values.switch(&SERVICES_STATUS)?);
    if let Some(key) = [&POOL, &POOLS, &CONFIG_MAP].into_iter().find(|key| values.is_set(key) && !writes_status) {
        let (pool, status) = (values.spelling(key), values.spelling(&SERVICES_STATUS));
        return Err(ConfigError::new(format!("{pool} is given, but {status} forbids writing to Services"))
            .note("A Service's status is where its address is kept. Remove either."));
    }
    let mut classes = values.list(&SERVICES_CLASS, |text| match text {
        _ if text.eq_ignore_ascii_case(NO_CLASS) => Ok(None),
        class => parse::word(317)(class).map(Some),
    })?;
    classes.sort();
    classes.dedup();
    let access = store::kube_access(values)?;
    let on_excluded_nodes = access.control_plane.to_string();
    let (interface, fallback_interface) = match values.optional(&SERVICES_INTERFACE, parse::link)? {
        Some(link) if link == "auto" && on_link => (None, values.optional(&INTERFACE, parse::link)?),
        Some(link) => (Some(link).filter(|link| link != "auto"), None),
        None => (values.optional(&INTERFACE, parse::link)?, None),
    };
    let pools_choose = values.is_set(&CONFIG_MAP) || pools.choose_announcing();
    let (may_be_on_link, may_route) = (on_link || pools_choose, !on_link || pools_choose);
    let rate = if may_be_on_link { super::group::announce_rate(values)? } else { None };
    let prefix_lengths =
        if may_be_on_link { values.list(&SERVICES_PREFIX_LENGTH, parse::number(0..=128))? } else { Vec::new() };
    let namespace = values.optional(&SERVICES_NAMESPACE, parse::namespace)?;
    let lease = values.get(&SERVICES_LEASE, |text| match parse::lease(text)? {
        lease if lease.name.len() > 200 => Err("Choose a name of at most 200 characters.".into()),
        lease => Ok(lease),
    })?;
    let has_own_lease = Some(&*lease.to_string()) != SERVICES_LEASE.default;
    let has_default_classes = matches!(&classes[..], [None, Some(class)] if class == "vipd" || class == KUBE_VIP_CLASS);
    let has_own_services = namespace.is_some() || !has_default_classes;
    let peer_defaults =
        if values.is_set(&CONFIG_MAP) { PeerDefaults::read(values, &reserved)? } else { PeerDefaults::default() };
    Ok(Some(Services {
        access,
        namespace,
        classes,
        pools,
        config_map: values.optional(&CONFIG_MAP, parse::object_name("kube-system/kubevip"))?,
        shares_freely: values.switch(&KUBE_VIP_FREE_SHARING)?,
        reserved,
        reserved_host_names: groups.iter().filter_map(|group| Some(group.dhcp.as_ref()?.host_name.clone())).collect(),
        installation: if has_own_lease && has_own_services {
            Installation::of(&lease)
        } else {
            Installation::default()
        },
        lease,
        lease_times: store::lease_times(values)?,
        realm: values.optional(&SERVICES_REALM, parse::word(253))?,
        writes_status,
        need_endpoints: values.switch(&SERVICES_NEED_ENDPOINTS)?,
        counts_unready_endpoints: values.switch(&KUBE_VIP_UNREADY_ENDPOINTS)?,
        labels_node: values.switch(&KUBE_VIP_SERVICE_LABELS)?,
        on_excluded_nodes: values.get_or(&SERVICES_ON_EXCLUDED_NODES, Some(&on_excluded_nodes), parse::boolean)?,
        follow_cordon: values.switch(&FOLLOW_CORDON)?,
        filter_ports: values.switch(&SERVICES_PORT_FILTER)?,
        allows_vlans: values.switch(&SERVICES_VLANS)?,
        egress: egress::build(values)?,
        upnp: values.switch(&SERVICES_UPNP)?,
        kube_vip: if on_link { beside_kube_vip(values, groups)? } else { BesideKubeVip::default() },
        announcer,
        peer_defaults,
        routed_addresses: if may_route { routed::address_rules(values)? } else { Default::default() },
        interface,
        fallback_interface,
        prefix_lengths: super::PrefixLengths::new(&prefix_lengths),
        ignore_macs: values.list(&IGNORE_MAC, parse::mac)?,
        heartbeat: values.get(&HEARTBEAT, parse::duration(HEARTBEATS))?,
        rate,
        rebalance_after: values.optional(&SERVICES_REBALANCE_AFTER, parse::duration(Duration::ZERO..=parse::DAY))?,
    }))
}

fn beside_kube_vip(values: &Values, groups: &[Group]) -> Result<BesideKubeVip, ConfigError> {
    let choices = [("all", OwnLeases::All), ("annotated", OwnLeases::Annotated)];
    Ok(BesideKubeVip {
        group_leases: groups.iter().flat_map(Group::leases).cloned().collect(),
        leases: values.list(&KUBE_VIP_SERVICES_LEASE, parse::lease)?,
        own_leases: values.optional(&KUBE_VIP_SERVICE_ELECTION, parse::choice(&choices))?,
        names_host: values.switch(&KUBE_VIP_HOST_ANNOTATION)?,
    })
}
