//! Keeps two leaders from giving out one address.
//!
//! Kubernetes has no transaction across Services, so a leader first records its grants in one Lease, by
//! compare-and-swap, and only then writes them to the Services. A grant is for one version of its Service, and the write
//! names that version, so it is void once the Service has changed.
//!
//! A leader that did not make the last entry reads the Lease and then lists the Services. Every earlier grant is then
//! in that list, void, or still in the Lease, where it stays reserved. If another leader makes an entry meanwhile, the
//! next compare-and-swap fails.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::cache::Grants;
use super::lease;
use crate::kubernetes::{Api, ApiError};

const GRANTS: &str = "vipd/grants";

#[derive(PartialEq, Eq)]
pub struct Journal {
    key: String,
    lease: Value,
}

impl Journal {
    pub async fn read(api: &Api, key: String) -> Result<Self, ApiError> {
        let lease = match api.get(&lease::path(&key)).await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => lease::blank(&key),
            lease => lease?,
        };
        Ok(Self { key, lease })
    }

    pub fn grants(&self) -> Grants {
        let text = self.lease["metadata"]["annotations"][GRANTS].as_str().unwrap_or_default();
        serde_json::from_str(text).unwrap_or_default()
    }

    /// After a failure the Lease may or may not have been written, so the journal must be read again.
    pub async fn record(mut self, api: &Api, grants: &Grants) -> Result<Self, ApiError> {
        lease::annotate(&mut self.lease, GRANTS, json!(grants).to_string());
        self.lease = lease::put(api, &self.key, &self.lease).await?;
        Ok(self)
    }
}
