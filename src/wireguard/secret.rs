//! Reads the Secret from whichever API server answers.

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::StatusCode;
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use crate::base::first_answer;
use crate::config::ObjectName;
use crate::config::wireguard::{Entry, WireGuard, entries_of};
use crate::kubernetes::{Addresses, ApiError, Candidate, ServerList, escape, within};

const DEADLINE: Duration = Duration::from_secs(3);
const HEAD_START: Duration = Duration::from_millis(250);

pub struct Unreadable {
    pub why: String,
    /// A server said that the Secret is missing or forbidden, or gave one that is not valid.
    pub was_answered: bool,
}

pub struct SecretReader {
    name: ObjectName,
    servers: ServerList,
    addresses: Addresses,
    warnings: Vec<String>,
}

impl SecretReader {
    pub fn new(settings: &WireGuard) -> Option<Self> {
        let (name, access) = settings.secret.as_ref()?;
        let addresses = Addresses { vips: settings.vips.clone(), ..Addresses::default() };
        Some(Self { name: name.clone(), servers: ServerList::new(access), addresses, warnings: Vec::new() })
    }

    pub async fn read(&mut self) -> Result<Vec<Entry>, Unreadable> {
        let (name, mut warnings) = (self.name.clone(), Vec::new());
        let entries = self.fetch().await.and_then(|secret| {
            let data = Option::<BTreeMap<String, ByteString>>::deserialize(&secret["data"]).ok().flatten();
            entries_of(&data.unwrap_or_default(), &mut warnings).map_err(|why| Unreadable { why, was_answered: true })
        });
        let entries =
            entries.map_err(|it| Unreadable { why: format!("cannot use the Secret {name}: {}", it.why), ..it })?;
        warnings.iter().filter(|it| !self.warnings.contains(it)).for_each(|it| warn!("in the Secret {name}, {it}"));
        self.warnings = warnings;
        Ok(entries)
    }

    async fn fetch(&mut self) -> Result<Value, Unreadable> {
        let path = format!("/api/v1/namespaces/{}/secrets/{}", escape(&self.name.namespace), escape(&self.name.name));
        let candidates = self.servers.candidates(&self.addresses).map(<[Candidate]>::to_vec);
        let candidates = candidates.map_err(|why| Unreadable { why, was_answered: false })?;
        let attempts = candidates.iter().map(|server| within(DEADLINE, server.api.get(&path))).collect();
        let errors = match first_answer(attempts, HEAD_START).await {
            Ok((index, secret)) => {
                self.servers.discovery.server_answered(&candidates[index].api);
                return Ok(secret);
            }
            Err(errors) => errors,
        };
        let is_answer =
            |error: &ApiError| matches!(error.status(), Some(StatusCode::NOT_FOUND | StatusCode::FORBIDDEN));
        let failures = || candidates.iter().map(|server| &server.api).zip(&errors);
        failures().filter(|(_, error)| error.status().is_none()).for_each(|(api, _)| api.disconnect());
        Err(match failures().min_by_key(|(_, error)| !is_answer(error)) {
            Some((api, error)) => Unreadable { why: format!("{} {error}", api.target), was_answered: is_answer(error) },
            None => Unreadable { why: "no API server is known".into(), was_answered: false },
        })
    }
}
