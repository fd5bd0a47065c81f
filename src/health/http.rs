//! `http://` and `https://` checks. Only the status counts, so the body is never read.

use std::path::PathBuf;

use http_body_util::Empty;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONNECTION, LOCATION, USER_AGENT};
use hyper::{Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use kube::client::ConfigExt;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rustls::ClientConfig;

use super::{Verdict, judge_status};
use crate::election::Outcome;
use crate::http::dial::{self, DialError, excerpt};

/// For one check, with its redirects. The kubelet has the same limit.
const MAX_REQUESTS: usize = 10;
/// What servers put in a `Location`, although a URL may not contain it.
const NOT_IN_A_URL: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');

type HttpClient = Client<HttpsConnector<HttpConnector>, Empty<Bytes>>;

pub struct Http {
    url: Uri,
    ca_file: Option<PathBuf>,
    insecure: bool,
    client: Option<HttpClient>,
}

impl Http {
    pub fn new(url: Uri, ca_file: Option<PathBuf>, insecure: bool) -> Self {
        Self { url, ca_file, insecure, client: None }
    }

    pub fn subject(&self) -> String {
        without_secrets(&self.url)
    }

    pub async fn check(&mut self) -> Verdict {
        let mut url = self.url.clone();
        for _ in 0..MAX_REQUESTS {
            let Verdict(outcome, what) = match self.get(&url).await {
                Ok(response) => match redirect(&url, &response) {
                    Some(next) => {
                        url = next;
                        continue;
                    }
                    None => judge_status(response.status()),
                },
                Err(why) => Verdict(Outcome::Down, why),
            };
            return match url == self.url {
                true => Verdict(outcome, what),
                false => Verdict(outcome, format!("redirects to {}, which {what}", excerpt(&without_secrets(&url)))),
            };
        }
        Verdict(Outcome::Down, format!("redirected {MAX_REQUESTS} times without an answer"))
    }

    async fn get(&mut self, url: &Uri) -> Result<Response<Incoming>, String> {
        let client = match &self.client {
            Some(client) => client,
            None => self.client.insert(client(self.tls()?)),
        };
        let request = Request::get(url).header(USER_AGENT, dial::USER_AGENT).header(CONNECTION, "close");
        let request = request.body(Empty::new()).map_err(|error| format!("cannot be asked: {error}"))?;
        let response = client.request(request).await.map_err(|error| DialError::from_cause(&error));
        if let Err(DialError::Tls(_)) = response {
            // The authority may have been replaced, so read its file again next time.
            self.client = None;
        }
        response.map_err(|error| error.to_string())
    }

    /// kube builds it, as rustls has no verifier for `insecure`.
    fn tls(&self) -> Result<ClientConfig, String> {
        let verified = self.url.scheme_str() == Some("https") && !self.insecure;
        let mut roots = if verified { dial::system_roots() } else { Vec::new() };
        if let Some(path) = self.ca_file.as_ref().filter(|_| verified) {
            roots.extend(dial::read_roots(path).map_err(|why| format!("cannot be verified: {why}"))?);
        }
        let mut config = kube::Config::new(self.url.clone());
        config.root_cert = Some(roots);
        // An `http://` check trusts its server anyway, so it does too if that redirects to `https://`.
        config.accept_invalid_certs = !verified;
        config.rustls_client_config().map_err(|error| format!("cannot be asked: {error}"))
    }
}

/// The URL without its user and query, which may be secret.
fn without_secrets(url: &Uri) -> String {
    let (scheme, host) = (url.scheme_str().unwrap_or("http"), url.host().unwrap_or_default());
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{scheme}://{host}{port}{}", url.path())
}

/// Where the response leads, if that is on the same host. Another host would say nothing about this node.
fn redirect(from: &Uri, response: &Response<Incoming>) -> Option<Uri> {
    let is_redirect = matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308);
    let location = response.headers().get(LOCATION).filter(|_| is_redirect)?;
    let [base, location] = [without_secrets(from).as_bytes(), location.as_bytes()]
        .map(|text| percent_encode(text, NOT_IN_A_URL).to_string());
    let next = UriReferenceStr::new(&location).ok()?.resolve_against(UriAbsoluteStr::new(&base).ok()?);
    let next: Uri = next.to_string().parse().ok()?;
    let is_local = next.host()?.eq_ignore_ascii_case(from.host()?);
    (is_local && matches!(next.scheme_str(), Some("http" | "https"))).then_some(next)
}

/// It keeps no connection, as an old one would hide a closed listener. TLS sessions are resumed instead.
fn client(tls: ClientConfig) -> HttpClient {
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector)
}
