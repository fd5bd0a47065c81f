//! A logged-in client that lists resources and changes them.

use hyper::body::Bytes;
use hyper::header::IF_MATCH;
use hyper::{Method, Request, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::credentials::Credentials;
use super::error::Error;
use super::http::{Answer, Http};
use super::keystone::Session;
use super::resources::{Named, Resource, Service};
use crate::config::{ConfigError, quoted};
use crate::http::dial::excerpt;

const MAX_PAGES: usize = 1000;
const MAX_ITEMS: usize = 100_000;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// One request to a service.
#[derive(Debug)]
pub struct Call {
    service: Service,
    method: Method,
    /// What follows the service's address and version.
    path: String,
    body: Option<Value>,
    revision: Option<u64>,
}

impl Call {
    fn new<T: Resource>(method: Method, rest: &str, fields: Option<Value>) -> Self {
        let body = fields.map(|fields| serde_json::json!({ T::SINGULAR: fields }));
        Self { service: T::SERVICE, method, path: format!("{}{rest}", T::PATH), body, revision: None }
    }

    pub fn create<T: Resource>(fields: Value) -> Self {
        Self::new::<T>(Method::POST, "", Some(fields))
    }

    /// It fails with 412 if the resource is no longer at `revision`.
    pub fn update<T: Resource>(id: &str, revision: Option<u64>, fields: Value) -> Self {
        Self { revision, ..Self::new::<T>(Method::PUT, &format!("/{}", encode(id)), Some(fields)) }
    }

    pub fn delete<T: Resource>(id: &str, revision: Option<u64>) -> Self {
        Self { revision, ..Self::new::<T>(Method::DELETE, &format!("/{}", encode(id)), None) }
    }

    pub fn tag<T: Resource>(id: &str, tag: &str) -> Self {
        Self::new::<T>(Method::PUT, &format!("/{}/tags/{}", encode(id), encode(tag)), None)
    }

    pub fn untag<T: Resource>(id: &str, tag: &str) -> Self {
        Self { method: Method::DELETE, ..Self::tag::<T>(id, tag) }
    }
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub struct Cloud {
    pub credentials: Credentials,
    http: Http,
    session: Session,
}

impl Cloud {
    pub async fn log_in(credentials: Credentials) -> Result<Self, Error> {
        let built = spawn_blocking(move || Http::new(&credentials).map(|http| (http, credentials))).await;
        let (http, credentials) = built.map_err(|error| Error::Unavailable(error.to_string()))??;
        Ok(Self { session: Session::open(&http, &credentials).await?, credentials, http })
    }

    /// A token is used until it is refused. So no clock is trusted, and one that was revoked is replaced too.
    pub async fn call(&mut self, call: &Call) -> Result<Answer, Error> {
        match self.send(call).await {
            Err(Error::Refused(refusal)) if refusal.status == StatusCode::UNAUTHORIZED => {
                self.session = Session::open(&self.http, &self.credentials).await?;
                self.send(call).await
            }
            outcome => outcome,
        }
    }

    async fn send(&self, call: &Call) -> Result<Answer, Error> {
        let url = format!("{}/{}", self.root(call.service)?, call.path);
        let mut request = Request::builder().method(&call.method).uri(url).header("x-auth-token", &self.session.token);
        if let Some(revision) = call.revision {
            request = request.header(IF_MATCH, format!("revision_number={revision}"));
        }
        let body = call.body.as_ref().map_or_else(Bytes::new, |body| body.to_string().into());
        self.http.send(&format!("{:?}", call.service), request, body).await
    }

    fn root(&self, service: Service) -> Result<String, ConfigError> {
        let listed = |kind| self.session.catalog.url(kind, &self.credentials).map(str::to_owned);
        let neutron = match (service, &self.credentials.network_endpoint) {
            (Service::Nova, _) => return Ok(listed("compute")?.trim_end_matches('/').to_owned()),
            (Service::Neutron, Some(url)) => url.to_string(),
            (Service::Neutron, None) => listed("network")?,
        };
        Ok(format!("{}/v2.0", neutron.trim_end_matches('/').trim_end_matches("/v2.0")))
    }

    /// Every page of a list.
    pub async fn list<T: Resource>(&mut self, filters: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        let filters: Vec<_> = filters.iter().map(|(name, value)| format!("{name}={}", encode(value))).collect();
        let (plural, mut query, mut items) = (format!("{}s", T::SINGULAR), filters.join("&"), Vec::new());
        for _ in 0..MAX_PAGES {
            let answer = self.call(&Call::new::<T>(Method::GET, &format!("?{query}"), None)).await?;
            let page: Value = answer.json()?;
            let more = Vec::<T>::deserialize(&page[&plural]).map_err(|error| answer.malformed(error))?;
            let next = next_query(&page[format!("{plural}_links")]);
            items.extend(more);
            match next {
                None => return Ok(items),
                Some(next) if next == query || items.len() > MAX_ITEMS => break,
                Some(next) => query = next.to_owned(),
            }
        }
        Err(Error::Unavailable(format!("{:?}'s list of {plural} does not end", T::SERVICE)))
    }

    /// The one resource that has this ID or this name.
    pub async fn find<T: Named>(&mut self, wanted: &str) -> Result<T, Error> {
        let mut found = if is_uuid(wanted) { self.list::<T>(&[("id", wanted)]).await? } else { Vec::new() };
        if found.is_empty() {
            found = self.list(&[("name", &T::name_filter(wanted))]).await?;
            found.retain(|it| it.name() == wanted);
        }
        let (noun, wanted) = (T::SINGULAR.replace('_', " "), quoted(wanted));
        let ids = excerpt(&found.iter().map(Named::id).collect::<Vec<_>>().join(", "));
        match (found.pop(), found.is_empty()) {
            (Some(one), true) => Ok(one),
            (Some(_), false) => {
                Err(ConfigError::new(format!("more than one {noun} is named {wanted}"))
                    .note(format!("Give its ID: {ids}")))?
            }
            (None, _) => Err(ConfigError::new(format!("there is no {noun} {wanted} in this project and region"))
                .note(format!("See those that there are: openstack {noun} list")))?,
        }
    }
}

/// Only the link's query is used. Behind a proxy its scheme and host are often wrong, and the token must not go there.
fn next_query(links: &Value) -> Option<&str> {
    let next = links.as_array()?.iter().find(|link| link["rel"] == "next")?;
    Some(next["href"].as_str()?.split_once('?')?.1)
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.chars().all(|it| it == '-' || it.is_ascii_hexdigit())
}
