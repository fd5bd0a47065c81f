//! `http://` and `https://` checks. Only the status counts, so the body is never read.

use std::path::PathBuf;

use hyper::body::{Bytes, Incoming};
use hyper::header::{CONNECTION, LOCATION};
use hyper::{Request, Response, Uri};
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::election::Outcome;
use crate::http::dial::{Connection, DialError, authority_of, excerpt};
use crate::http::status::CheckResult;
use crate::http::tls::{self, Tls, Trust};

/// For one check, with its redirects. The kubelet has the same limit.
const MAX_REQUESTS: usize = 10;
/// What servers put in a `Location`, although a URL may not contain it.
const NOT_IN_A_URL: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');

pub struct Http {
    url: Uri,
    ca_file: Option<PathBuf>,
    insecure: bool,
    tls: Option<Tls>,
}

impl Http {
    pub fn new(url: Uri, ca_file: Option<PathBuf>, insecure: bool) -> Self {
        Self { url, ca_file, insecure, tls: None }
    }

    pub fn subject(&self) -> String {
        without_secrets(&self.url)
    }

    pub async fn check(&mut self) -> CheckResult {
        let mut url = self.url.clone();
        for _ in 0..MAX_REQUESTS {
            let mut result = match self.get(&url).await {
                Ok(response) => match redirect(&url, &response) {
                    Some(next) => {
                        url = next;
                        continue;
                    }
                    None => CheckResult::of_status(response.status()),
                },
                Err(why) => CheckResult::new(Outcome::Down, why),
            };
            if url != self.url {
                result.reason = format!("redirects to {}, which {}", excerpt(&without_secrets(&url)), result.reason);
            }
            return result;
        }
        CheckResult::new(Outcome::Down, format!("redirected {MAX_REQUESTS} times without an answer"))
    }

    /// It keeps no connection, as an old one would hide a closed listener. TLS sessions are resumed instead.
    async fn get(&mut self, url: &Uri) -> Result<Response<Incoming>, String> {
        let tls = match &self.tls {
            Some(tls) => tls,
            None => self.tls.insert(Tls::new(self.trust()?, None)),
        };
        let request = Request::get(url).header(CONNECTION, "close");
        let response = async { Connection::open(url, tls).await?.send(request, Bytes::new()).await }.await;
        if let Err(DialError::Tls(_)) = response {
            // The authority may have been replaced, so read its file again next time.
            self.tls = None;
        }
        response.map_err(|error| error.to_string())
    }

    fn trust(&self) -> Result<Trust, String> {
        // An `http://` check trusts its server anyway, so it does too if that redirects to `https://`.
        if self.insecure || self.url.scheme_str() != Some("https") {
            return Ok(Trust::Anyone);
        }
        let mut roots = tls::system_roots();
        if let Some(path) = &self.ca_file {
            roots.extend(tls::read_roots(path).map_err(|why| format!("cannot be verified: {why}"))?);
        }
        Ok(Trust::Roots(roots))
    }
}

/// The URL without its user and query, which may be secret.
fn without_secrets(url: &Uri) -> String {
    format!("{}://{}{}", url.scheme_str().unwrap_or("http"), authority_of(url), url.path())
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
