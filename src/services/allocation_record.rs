//! Keeps two leaders from giving out one address.
//!
//! Kubernetes has no transaction across Services, so a leader first records its grants in one Lease, by
//! compare-and-swap, and only then writes them to the Services. A grant is for one version of its Service, and the
//! write names that version, so it is void once the Service has changed.
//!
//! A leader that did not make the last entry reads the Lease and then lists the Services. Every earlier grant is then
//! in that list, void, or still in the Lease, where it stays reserved. If another leader makes an entry meanwhile, the
//! next compare-and-swap fails.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::json;

use super::cache::Grants;
use crate::kubernetes::{Api, ApiError, Lease, retry_while_busy};

const GRANTS: &str = "vipd/grants";
/// Where the search of each pool stands, so that the next leader does not begin with the freed addresses.
const LAST_GIVEN: &str = "vipd/last-given";
/// Leaves room in the Lease for the grants. Any further pools are searched from their last address in use.
const MAX_LAST_GIVEN: usize = 1024;
const DEADLINE: Duration = Duration::from_secs(5);

pub struct AllocationRecord(Lease);

impl AllocationRecord {
    pub async fn read(api: &Api, key: &str) -> Result<Self, ApiError> {
        retry_while_busy(DEADLINE, || Lease::read(api, key)).await.map(Self)
    }

    pub fn grants(&self) -> Grants {
        self.0.metadata.annotations.get(GRANTS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn last_given(&self) -> Vec<IpAddr> {
        let list = self.0.metadata.annotations.get(LAST_GIVEN).into_iter().flat_map(|list| list.split(','));
        list.filter_map(|address| address.parse().ok()).take(MAX_LAST_GIVEN).collect()
    }

    /// After a failure the Lease may or may not have been written, so it must be read again.
    pub async fn write(mut self, api: &Api, grants: &Grants, last_given: &[IpAddr]) -> Result<Self, ApiError> {
        let last_given = Vec::from_iter(last_given.iter().take(MAX_LAST_GIVEN).map(IpAddr::to_string));
        self.0.metadata.annotations.insert(LAST_GIVEN.into(), last_given.join(","));
        self.0.metadata.annotations.insert(GRANTS.into(), json!(grants).to_string());
        retry_while_busy(DEADLINE, || self.0.write(api)).await.map(Self)
    }
}
