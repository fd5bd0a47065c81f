//! All the pools of an installation, from its settings and from its ConfigMap.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use super::bgp_peers::{self, ListedPeer};
use super::cloud_provider::{self, CloudProvider};
use super::fields::Fields;
use super::pool::{Applicant, Form, Pool};
use super::range::Range;
use crate::config::ConfigError;
use crate::config::error::quoted;
use crate::config::keys::{POOL, POOLS};
use crate::config::values::Values;
use crate::config::yaml::{self, Node};

/// The key of the ConfigMap that has vipd's own form.
pub const DOCUMENT: &str = "vipd.yaml";
const DOCUMENT_KEYS: &[&str] = &["pools", "bgp-peers"];
const MAX_RANGES: usize = 4096;
/// A copy of the ConfigMap must fit in an object's annotations, which hold 256 KiB.
const MAX_CONFIG_MAP_BYTES: usize = 200 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pools {
    /// In the order in which they were written.
    pub list: Vec<Pool>,
    pub cloud_provider: CloudProvider,
    pub bgp_peers: Vec<ListedPeer>,
    /// What is legal in the ConfigMap, and yet has no effect.
    pub warnings: Vec<String>,
}

impl Pools {
    pub(super) fn from_settings(values: &Values) -> Result<Self, ConfigError> {
        let plain = Self { list: values.list(&POOL, Pool::parse)?, ..Self::default() };
        let plain = plain.checked().map_err(|error| error.within(values.spelling(&POOL)))?;
        plain.with(Self { list: values.yaml(&POOLS, Pool::read)?, ..Self::default() })
    }

    /// Reads the `data` of a ConfigMap: kube-vip-cloud-provider's keys, and [`DOCUMENT`].
    pub fn from_config_map(data: &BTreeMap<String, String>) -> Result<Self, ConfigError> {
        let bytes = serde_json::json!(data).to_string().len();
        if bytes > MAX_CONFIG_MAP_BYTES {
            return Err(ConfigError::new(format!("it has {} KiB of data", bytes >> 10))
                .note(format!("The most is {} KiB. Is it the right ConfigMap?", MAX_CONFIG_MAP_BYTES >> 10)));
        }
        let text = data.get(DOCUMENT).map_or("", |text| text.trim_start_matches('\u{feff}'));
        let own = match yaml::parse_one(DOCUMENT, text)? {
            Some(document) => Self::read_document(&document)?,
            None => Self::default(),
        };
        own.with(cloud_provider::read(data)?)
    }

    fn read_document(document: &Node) -> Result<Self, ConfigError> {
        let fields = Fields::of(document, DOCUMENT, DOCUMENT_KEYS)?;
        let list = fields.items("pools").iter().map(Pool::read).collect::<Result<_, _>>()?;
        let pools = Self { list, bgp_peers: bgp_peers::read_all(fields.items("bgp-peers"))?, ..Self::default() };
        pools.check_peer_names().map(|()| pools)
    }

    /// Both together. Only `later` may have kube-vip-cloud-provider's settings.
    pub fn with(mut self, later: Self) -> Result<Self, ConfigError> {
        self.list.extend(later.list);
        self.bgp_peers.extend(later.bgp_peers);
        self.warnings.extend(later.warnings);
        Self { cloud_provider: later.cloud_provider, ..self }.checked()
    }

    fn checked(self) -> Result<Self, ConfigError> {
        let mut names = HashSet::new();
        if let Some(twin) = self.list.iter().find(|pool| pool.form != Form::Plain && !names.insert(&pool.name)) {
            return Err(ConfigError::new(format!("two pools are named {}", quoted(&twin.name))).note("Rename one."));
        }
        self.check_ranges()?;
        Ok(self)
    }

    fn check_ranges(&self) -> Result<(), ConfigError> {
        let mut ranges = Vec::from_iter(self.list.iter().flat_map(|pool| pool.ranges.iter().map(move |it| (it, pool))));
        if ranges.len() > MAX_RANGES {
            return Err(ConfigError::new(format!("the pools have {} ranges", ranges.len()))
                .note(format!("The most is {MAX_RANGES}. Write neighbouring addresses as one range.")));
        }
        ranges.sort_by_key(|(range, _)| *range);
        for (index, &(lower, pool)) in ranges.iter().enumerate() {
            let mut overlapping = ranges[index + 1..].iter().take_while(|(upper, _)| lower.contains(upper.first));
            if let Some(&(upper, other)) = overlapping.find(|(_, other)| !may_overlap(pool, other)) {
                let [lower, upper] = [describe(lower, pool), describe(upper, other)];
                return Err(ConfigError::new(format!("{lower} and {upper} overlap"))
                    .note("Make them distinct. Namespaces may share a pool if each names the whole of it."));
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range> {
        self.list.iter().flat_map(|pool| &pool.ranges)
    }

    /// Whether any pool says how it is announced.
    pub(super) fn choose_announcing(&self) -> bool {
        self.list.iter().any(|pool| pool.announcing.is_some())
    }

    /// The pool that says how an address is announced. Pools that overlap never differ in that.
    pub fn containing(&self, address: IpAddr) -> Option<&Pool> {
        self.list.iter().find(|pool| pool.contains(address))
    }

    /// The pools that a Service may have an address from, each with its index, in the order in which they are tried.
    pub fn usable_by(&self, applicant: Applicant) -> impl Iterator<Item = (usize, &Pool)> + use<'_> {
        let has_own = self.list.iter().any(|pool| pool.is_exclusive && pool.admits(applicant));
        let is_withheld = move |pool: &Pool| has_own && pool.is_open_to_all() && !pool.is_exclusive;
        let all = self.list.iter().enumerate();
        let mut usable = Vec::from_iter(all.filter(|(_, pool)| pool.admits(applicant) && !is_withheld(pool)));
        usable.sort_by_key(|(_, pool)| (pool.priority.is_none(), pool.priority, pool.is_open_to_all()));
        usable.into_iter()
    }
}

fn may_overlap(one: &Pool, other: &Pool) -> bool {
    match (one.form, other.form) {
        (Form::CloudProvider, Form::CloudProvider) => true,
        (Form::Plain, Form::Plain) => one.name == other.name && one.namespaces != other.namespaces,
        _ => false,
    }
}

fn describe(range: &Range, pool: &Pool) -> String {
    if pool.form == Form::Plain { range.to_string() } else { format!("{range} in pool {}", quoted(&pool.name)) }
}
