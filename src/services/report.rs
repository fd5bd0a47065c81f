//! What `status` and the metrics show of the Services. Fields are only ever added.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Mismatch;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The API server in use.
    pub server: Option<String>,
    /// Why the Services cannot be read or written.
    pub trouble: Option<String>,
    /// This node gives out addresses and writes to Services.
    pub leading: bool,
    /// How many Services are vipd's to serve.
    pub count: usize,
    /// How many of them have a problem, by its reason.
    pub unserved: BTreeMap<String, usize>,
    /// Why this node announces nothing, or only what no other node may.
    pub unfit: Option<String>,
    pub mismatch: Option<Mismatch>,
    pub pools: Vec<PoolReport>,
    pub pool_problems: Vec<Mismatch>,
    /// In the order of their names.
    pub services: Vec<ServiceReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolReport {
    /// A pool with several ranges has a report for each. A `--pool` has no name.
    pub name: Option<String>,
    /// `FIRST-LAST`.
    pub range: String,
    pub namespace: Option<String>,
    pub size: u64,
    pub used: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceReport {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// What its owner must put right.
    pub problem: Option<String>,
    /// Why vipd does not announce it, although nothing is wrong with it.
    pub note: Option<String>,
}
