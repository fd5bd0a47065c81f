//! Logs in with Identity API v3, and finds the other services in its catalog.

use hyper::body::Bytes;
use hyper::header::HeaderValue;
use hyper::{Request, StatusCode, Uri};
use serde_json::Value;

use super::catalog::Catalog;
use super::credentials::Credentials;
use super::error::Error;
use super::http::Http;

pub struct Session {
    pub token: HeaderValue,
    pub catalog: Catalog,
}

impl Session {
    pub async fn open(http: &Http, credentials: &Credentials) -> Result<Self, Error> {
        let request = Request::post(tokens_url(&credentials.auth_url));
        let answer = match http.send("Keystone", request, Bytes::copy_from_slice(credentials.login.expose())).await {
            Err(Error::Refused(refusal)) if refusal.status == StatusCode::UNAUTHORIZED => {
                return Err(Error::Login { origin: credentials.origin.clone(), reason: refusal.message });
            }
            other => other?,
        };
        let token = answer.response.headers().get("x-subject-token");
        let mut token = token.cloned().ok_or_else(|| answer.malformed("it has no token"))?;
        token.set_sensitive(true);
        Ok(Self { token, catalog: Catalog::read(&answer.json::<Value>()?["token"]["catalog"]) })
    }
}

/// `auth_url` is written with or without a version.
fn tokens_url(auth_url: &Uri) -> String {
    let url = auth_url.to_string();
    let url = url.trim_end_matches('/');
    let root = ["/v3/auth/tokens", "/v3", "/v2.0"].iter().find_map(|version| url.strip_suffix(version));
    format!("{}/v3/auth/tokens", root.unwrap_or(url))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_added_once() {
        for end in ["", "/", "/v3", "/v3/", "/v2.0", "/v3/auth/tokens"] {
            for root in ["https://cloud.example:5000", "https://cloud.example/identity"] {
                assert_eq!(tokens_url(&format!("{root}{end}").parse().unwrap()), format!("{root}/v3/auth/tokens"));
            }
        }
    }
}
