//! One pool: its addresses, which Services may have them, and where they are announced.

use std::net::IpAddr;

use super::fields::{Fields, name};
use super::range::{Range, number};
use super::{Announcing, Labels, Selector};
use crate::base::Family;
use crate::config::yaml::Node;
use crate::config::{ConfigError, Vlan, parse, quoted};

const KEYS: &[&str] = &[
    "name",
    "addresses",
    "auto-assign",
    "avoid-buggy-ips",
    "namespaces",
    "namespace-selector",
    "service-selector",
    "priority",
    "exclusive",
    "node-selector",
    "interfaces",
    "vlan",
    "announce",
    "bgp",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// That of a `--pool` is its range, and that of one of kube-vip-cloud-provider's is its key.
    pub name: String,
    pub form: Form,
    /// Sorted.
    pub ranges: Vec<Range>,
    /// The families in which its addresses come from a DHCP server.
    pub dhcp: Vec<Family>,
    /// It is only for Services that name it, or one of its addresses.
    pub is_manual: bool,
    /// The lowest is tried first.
    pub priority: Option<u32>,
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
    pub service_selector: Option<Selector>,
    /// The Services that it admits use no pool that is open to all.
    pub is_exclusive: bool,
    /// Addresses are given out from the highest down.
    pub descends: bool,
    pub node_selector: Option<Selector>,
    /// Its addresses go on the first of these links that a node has.
    pub interfaces: Vec<String>,
    /// vipd creates this link, which is then the only one of `interfaces`.
    pub vlan: Option<Vlan>,
    /// `None` is as the settings say.
    pub announcing: Option<Announcing>,
}

/// How a pool was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// An entry of `pools`.
    #[default]
    Named,
    /// An item of `--pool`.
    Plain,
    /// A key in kube-vip-cloud-provider's ConfigMap.
    CloudProvider,
}

/// One item of a pool's addresses.
enum Addresses {
    Range(Range),
    Dhcp(Family),
}

impl Addresses {
    fn parse(text: &str) -> Result<Self, String> {
        match &*text.trim().to_ascii_lowercase() {
            "dhcp" => Ok(Self::Dhcp(Family::V4)),
            "dhcp6" => Ok(Self::Dhcp(Family::V6)),
            _ => Range::parse(text).map(Self::Range),
        }
    }

    fn split(items: Vec<Self>) -> (Vec<Range>, Vec<Family>) {
        let (mut ranges, mut dhcp) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Self::Range(range) => ranges.push(range),
                Self::Dhcp(family) => dhcp.push(family),
            }
        }
        (ranges, dhcp)
    }
}

/// What decides whether a pool admits a Service.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    pub namespace: &'a str,
    /// `None` while the Namespace has not been read.
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
}

impl Pool {
    /// An item of `--pool`: a range, with `NAMESPACE=` in front if it is for that namespace.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (namespace, text) = match text.split_once('=') {
            Some((namespace, rest)) => (Some(parse::namespace(namespace)?), rest),
            None => (None, text),
        };
        let (ranges, dhcp) = Addresses::split(vec![Addresses::parse(text)?]);
        Ok(Self {
            name: ranges.first().map_or_else(|| text.trim().to_ascii_lowercase(), Range::to_string),
            form: Form::Plain,
            ranges,
            dhcp,
            is_exclusive: namespace.is_some(),
            namespaces: namespace.into_iter().collect(),
            ..Self::default()
        })
    }

    /// An entry of `pools`.
    pub(super) fn read(node: &Node) -> Result<Self, ConfigError> {
        if let Some(text) = node.as_text() {
            return Err(ConfigError::new(format!("a named pool cannot be {}", quoted(text)))
                .note("Write it as `{name: lan, addresses: 192.0.2.16/28}`. Addresses alone go in --pool."));
        }
        let fields = Fields::of(node, "pool", KEYS)?;
        let (mut ranges, dhcp) = Addresses::split(fields.list("addresses", Addresses::parse)?);
        if ranges.is_empty() && dhcp.is_empty() {
            return Err(fields.missing("addresses"));
        }
        let by_range = ["node-selector", "announce", "bgp"].into_iter().find(|key| fields.node(key).is_some());
        if let Some(key) = by_range.filter(|_| !dhcp.is_empty()) {
            return Err(fields.error(node, format!("{key} does not apply to addresses from DHCP")).note("Remove it."));
        }
        ranges.sort();
        if let Some(avoids_ends) = fields.optional("avoid-buggy-ips", parse::boolean)? {
            ranges.iter_mut().for_each(|range| range.avoids_ends = avoids_ends);
        }
        let vlan = fields.optional("vlan", Vlan::parse)?;
        let mut interfaces = fields.list("interfaces", parse::link)?;
        if vlan.is_some() && !interfaces.is_empty() {
            return Err(fields
                .error(node, "has both `vlan` and `interfaces`")
                .note("Each names its link. Remove either."));
        }
        interfaces.extend(vlan.as_ref().map(Vlan::to_string));
        Ok(Self {
            name: fields.required("name", name)?,
            form: Form::Named,
            ranges,
            dhcp,
            is_manual: fields.optional("auto-assign", parse::boolean)? == Some(false),
            priority: fields.optional("priority", parse::number(1..=u32::MAX))?,
            namespaces: fields.list("namespaces", parse::namespace)?,
            namespace_selector: fields.selector("namespace-selector")?,
            service_selector: fields.selector("service-selector")?,
            is_exclusive: fields.optional("exclusive", parse::boolean)? == Some(true),
            descends: false,
            node_selector: fields.selector("node-selector")?,
            interfaces,
            vlan,
            announcing: Announcing::read(&fields)?,
        })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(address))
    }

    pub fn ranges_of(&self, family: Family) -> impl DoubleEndedIterator<Item = &Range> {
        self.ranges.iter().filter(move |range| range.family() == family)
    }

    pub fn is_open_to_all(&self) -> bool {
        self.namespaces.is_empty() && self.namespace_selector.is_none() && self.service_selector.is_none()
    }

    pub fn admits(&self, applicant: Applicant) -> bool {
        let is_listed = self.namespaces.iter().any(|namespace| namespace == applicant.namespace);
        let admits_namespace = match &self.namespace_selector {
            Some(selector) => is_listed || applicant.namespace_labels.is_some_and(|labels| selector.matches(labels)),
            None => is_listed || self.namespaces.is_empty(),
        };
        admits_namespace && self.service_selector.as_ref().is_none_or(|selector| selector.matches(applicant.labels))
    }

    /// The addresses that are given out unasked, in order: first those that follow `after`, and then the rest.
    pub fn addresses(&self, family: Family, after: Option<IpAddr>) -> Box<dyn Iterator<Item = IpAddr> + '_> {
        let part = |from, to| self.ranges_of(family).flat_map(move |range| range.addresses(from..=to));
        match (self.descends, after.map(number)) {
            (false, None) => Box::new(part(0, u128::MAX)),
            (true, None) => Box::new(part(0, u128::MAX).rev()),
            (false, Some(after)) => Box::new(part(after.saturating_add(1), u128::MAX).chain(part(0, after))),
            (true, Some(after)) => Box::new(part(0, after.saturating_sub(1)).rev().chain(part(after, u128::MAX).rev())),
        }
    }
}
