//! Finds a service in Keystone's catalog, as keystoneauth and gophercloud do.
//!
//! Clouds differ in the fields that they fill in, so an entry that lacks one is skipped, and the others still count.

use std::collections::BTreeSet;

use serde_json::Value;

use super::credentials::Credentials;
use crate::config::ConfigError;
use crate::http::dial::excerpt;

pub struct Catalog {
    endpoints: Vec<Endpoint>,
}

struct Endpoint {
    /// The type of its service, such as `network`.
    kind: String,
    interface: String,
    /// Its `region_id` and its `region`. Either may be missing, and they may differ.
    region_names: Vec<String>,
    url: String,
}

impl Endpoint {
    fn read(service: &Value, endpoint: &Value) -> Option<Self> {
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        Some(Self {
            kind: text(&service["type"])?,
            interface: text(&endpoint["interface"])?,
            region_names: ["region_id", "region"].into_iter().filter_map(|field| text(&endpoint[field])).collect(),
            url: text(&endpoint["url"])?,
        })
    }

    fn describe(&self) -> String {
        format!("{} in {}", self.interface, self.region_names.first().map_or("no region", String::as_str))
    }
}

impl Catalog {
    pub fn read(services: &Value) -> Self {
        let endpoints = services.as_array().into_iter().flatten().flat_map(|service| {
            let listed = service["endpoints"].as_array().into_iter().flatten();
            listed.filter_map(|endpoint| Endpoint::read(service, endpoint))
        });
        Self { endpoints: endpoints.collect() }
    }

    /// The address of the service of this type. Of several that fit, it is the first.
    pub fn url(&self, kind: &str, credentials: &Credentials) -> Result<&str, ConfigError> {
        let Credentials { origin, region, interface, .. } = credentials;
        let of_kind = || self.endpoints.iter().filter(|endpoint| endpoint.kind == kind);
        let is_in_region = |it: &Endpoint| region.as_ref().is_none_or(|region| it.region_names.contains(region));
        if let Some(first) = of_kind().find(|it| it.interface == *interface && is_in_region(it)) {
            return Ok(&first.url);
        }
        let listed = Vec::from_iter(of_kind().map(Endpoint::describe).collect::<BTreeSet<_>>());
        if listed.is_empty() {
            return Err(ConfigError::new(format!("the cloud's catalog has no {kind} service")));
        }
        let region = region.as_ref().map(|region| format!(" in {region}")).unwrap_or_default();
        Err(ConfigError::new(format!("the cloud has no {interface} {kind} endpoint{region}"))
            .note(format!("It has: {}. Set region_name and interface in {origin}.", excerpt(&listed.join(", ")))))
    }
}
