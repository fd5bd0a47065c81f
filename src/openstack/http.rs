//! JSON over HTTP, with a deadline and a limit on size. No redirect is followed, so a secret goes only where it is sent.

use std::time::Duration;

use hyper::Response;
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use hyper::http::request::Builder;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::credentials::Credentials;
use super::error::{Error, Refusal};
use crate::config::ConfigError;
use crate::http::dial::{Connection, DialError, authority_of, excerpt, read_body};
use crate::http::tls::{self, Tls, Trust};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(30);
const JSON: &str = "application/json";

pub struct Http(Tls);

impl Http {
    /// Reads files, so it may block. It keeps no connection, as servers close idle ones just as they are used again.
    pub fn new(credentials: &Credentials) -> Result<Self, ConfigError> {
        let tls = tls(credentials)
            .map_err(|why| ConfigError::new(format!("cannot set up TLS for {}", credentials.origin)).note(why))?;
        Ok(Self(tls))
    }

    /// Any status but success is an error. `service` is a name such as Neutron.
    pub async fn send(&self, service: &str, request: Builder, body: Bytes) -> Result<Answer, Error> {
        let url = request.uri_ref().cloned().unwrap_or_default();
        let service = format!("{service} at {}", authority_of(&url));
        let unavailable = |why: String| Error::Unavailable(format!("{service} {why}"));
        let request = request.header(ACCEPT, JSON);
        let request = if body.is_empty() { request } else { request.header(CONTENT_TYPE, JSON) };
        let exchange = async {
            let connection = timeout(CONNECT_DEADLINE, Connection::open(&url, &self.0)).await;
            let mut connection = connection.unwrap_or(Err(DialError::Other("connecting timed out".into())))?;
            read_body(connection.send(request, body).await?).await
        };
        let late = |_| Err(format!("did not answer in {}", humantime::format_duration(DEADLINE)));
        let response =
            timeout(DEADLINE, exchange).await.map_or_else(late, |it| it.map_err(explain)).map_err(unavailable)?;
        match response.headers().get(LOCATION).and_then(|to| to.to_str().ok()) {
            _ if response.status().is_success() => Ok(Answer { service, response }),
            Some(to) => Err(unavailable(format!("redirects to {}. Use that address in its place", excerpt(to)))),
            None => Err(Error::Refused(Refusal::new(service, response.status(), response.body()))),
        }
    }
}

pub struct Answer {
    service: String,
    pub response: Response<Bytes>,
}

impl Answer {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(self.response.body()).map_err(|error| self.malformed(error))
    }

    pub fn malformed(&self, why: impl ToString) -> Error {
        Error::Unavailable(format!(
            "{} gave an answer that is not its API's: {}",
            self.service,
            excerpt(&why.to_string())
        ))
    }
}

fn explain(error: DialError) -> String {
    match error {
        DialError::Tls(why) if why.contains("UnknownIssuer") => {
            "has a certificate from an unknown authority. Name the authority's file: --openstack-ca-file FILE".into()
        }
        other => other.to_string(),
    }
}

fn tls(Credentials { tls: files, .. }: &Credentials) -> Result<Tls, String> {
    let mut roots = tls::system_roots();
    if let Some(file) = files.ca_file.as_ref().filter(|_| !files.insecure) {
        roots.extend(tls::read_roots(file)?);
    }
    let identity = files.identity.as_ref().map(|(certificate, key)| {
        let identity = tls::identity(&tls::read_pem(certificate)?, &tls::read_pem(key)?);
        identity.map_err(|why| format!("{} {why}", certificate.display()))
    });
    Ok(Tls::new(if files.insecure { Trust::Anyone } else { Trust::Roots(roots) }, identity.transpose()?))
}
