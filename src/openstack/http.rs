//! JSON over HTTP, with a deadline and a limit on size. No redirect is followed, so a secret goes only where it is sent.

use std::time::Duration;

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONTENT_TYPE, LOCATION, USER_AGENT};
use hyper::http::request::Builder;
use hyper::{Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::credentials::Credentials;
use super::error::{Error, Refusal};
use crate::config::ConfigError;
use crate::http::dial::{self, DialError, excerpt};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_BODY: usize = 16 << 20;
const JSON: &str = "application/json";

pub struct Http(Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Http {
    /// Reads files, so it may block. It keeps no connection, as servers close idle ones just as they are used again.
    pub fn new(credentials: &Credentials) -> Result<Self, ConfigError> {
        let tls = tls(credentials)
            .map_err(|why| ConfigError::new(format!("cannot set up TLS for {}", credentials.origin)).note(why))?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_connect_timeout(Some(CONNECT_DEADLINE));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        Ok(Self(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector.wrap_connector(tcp))))
    }

    /// Any status but success is an error. `service` is a name such as Neutron.
    pub async fn send(&self, service: &str, request: Builder, body: Bytes) -> Result<Answer, Error> {
        let service =
            format!("{service} at {}", request.uri_ref().and_then(Uri::authority).map_or("", |at| at.as_str()));
        let unavailable = |why: String| Error::Unavailable(format!("{service} {why}"));
        let request = request.header(USER_AGENT, dial::USER_AGENT).header(ACCEPT, JSON);
        let request = if body.is_empty() { request } else { request.header(CONTENT_TYPE, JSON) };
        let request =
            request.body(Full::new(body)).map_err(|error| unavailable(format!("cannot be asked: {error}")))?;
        let exchange = async {
            let (head, body) = self.0.request(request).await.map_err(|error| explain(&error))?.into_parts();
            let body =
                Limited::new(body, MAX_BODY).collect().await.map_err(|error| match error.is::<LengthLimitError>() {
                    true => format!("answered with more than {} MiB", MAX_BODY >> 20),
                    false => explain(&*error),
                })?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let late = |_| Err(format!("did not answer in {}", humantime::format_duration(DEADLINE)));
        let response = timeout(DEADLINE, exchange).await.unwrap_or_else(late).map_err(unavailable)?;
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
        serde_json::from_slice(self.response.body()).map_err(|error| self.senseless(error))
    }

    pub fn senseless(&self, why: impl ToString) -> Error {
        Error::Unavailable(format!(
            "{} gave an answer that is not its API's: {}",
            self.service,
            excerpt(&why.to_string())
        ))
    }
}

fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    match DialError::from_cause(error) {
        DialError::Tls(why) if why.contains("UnknownIssuer") => {
            "has a certificate from an unknown authority. Name the authority's file: --openstack-ca-file FILE".into()
        }
        other => other.to_string(),
    }
}

/// kube builds it, as rustls has no verifier for `insecure`.
fn tls(credentials: &Credentials) -> Result<ClientConfig, String> {
    let (tls, mut config) = (&credentials.tls, kube::Config::new(credentials.auth_url.clone()));
    let mut roots = dial::system_roots();
    if let Some(file) = tls.ca_file.as_ref().filter(|_| !tls.insecure) {
        roots.extend(dial::read_roots(file)?);
    }
    if let Some((certificate, key)) = &tls.identity {
        config.auth_info.client_certificate = Some(certificate.display().to_string());
        config.auth_info.client_key = Some(key.display().to_string());
    }
    config.root_cert = Some(roots);
    config.accept_invalid_certs = tls.insecure;
    config.rustls_client_config().map_err(|error| error.to_string())
}
