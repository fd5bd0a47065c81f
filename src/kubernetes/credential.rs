//! Who vipd is to the API, and which servers it trusts. The user's fields are read as client-go reads them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::request::Builder;
use hyper::{HeaderMap, Response, StatusCode, Uri};
use k8s_openapi::ByteString;
use k8s_openapi::jiff::Timestamp;
use kube::config::AuthInfo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::plugin::Plugin;
use super::pool::Pool;
use super::{ApiError, Target};
use crate::base::{Registry, lock};
use crate::http::dial::Connection;
use crate::http::tls::{self, Certificate, Tls, Trust};

/// How long a health check waits for a credential plugin.
const CHECK_LOGIN_DEADLINE: Duration = Duration::from_millis(500);

/// What a kubeconfig or a service account says about the servers.
pub struct Cluster {
    pub server: Option<Uri>,
    pub authority: Option<Certificate>,
    pub trust: Trust,
    pub tls_name: Option<String>,
}

/// The one API client of all who log in this way: it owns their connections, and runs their plugin.
pub struct Credential {
    /// The server that came with the credential. It is often the VIP or the ClusterIP.
    pub server: Option<Uri>,
    /// The first certificate authority that it names.
    pub authority: Option<Certificate>,
    trust: Trust,
    tls_name: Option<String>,
    /// Or why the user's entry cannot be used. The server and its authority are still of use then.
    login: Result<Arc<Login>, String>,
    plugin: Option<Plugin>,
    pools: Registry<Target, Pool>,
}

impl Credential {
    pub(super) fn new(Cluster { server, authority, trust, tls_name }: Cluster, user: &AuthInfo) -> Self {
        let login = Login::of_user(user, &trust).map(Arc::new);
        // A plugin is not run if the user has any other credential.
        let anonymous = login.as_ref().ok().filter(|login| !login.is_identified);
        let plugin =
            user.exec.clone().zip(anonymous).map(|(exec, base)| Plugin::new(exec, base.clone(), trust.clone()));
        Self { server, authority, trust, tls_name, login, plugin, pools: Registry::new() }
    }

    /// No identity and no trust. It has no secret to lose, and `/readyz` is public by default.
    pub fn anonymous() -> Self {
        Self::new(Cluster { server: None, authority: None, trust: Trust::Anyone, tls_name: None }, &AuthInfo::default())
    }

    /// Whether an impostor would be found out before it saw the credential.
    pub fn verifies_servers(&self) -> bool {
        matches!(self.trust, Trust::Roots(_))
    }

    pub(super) fn pool(&self, target: &Target) -> Arc<Pool> {
        self.pools.get_or_create(&target.server(), || Pool::new(self.tls_name.clone()))
    }

    pub(super) async fn login(&self) -> Result<Arc<Login>, ApiError> {
        match &self.plugin {
            Some(plugin) => plugin.login().await.map_err(ApiError::Setup),
            None => self.without_plugin(),
        }
    }

    /// A slow plugin says nothing about a server's health, so a check goes ahead without it.
    pub(super) async fn login_for_check(&self) -> Result<Arc<Login>, ApiError> {
        timeout(CHECK_LOGIN_DEADLINE, self.login()).await.unwrap_or_else(|_| self.without_plugin())
    }

    fn without_plugin(&self) -> Result<Arc<Login>, ApiError> {
        self.login.clone().map_err(|why| ApiError::Setup(format!("the credential is not usable: {why}")))
    }
}

/// What a request presents to the server.
pub struct Login {
    pub tls: Tls,
    pub headers: HeaderMap,
    expires: Option<Timestamp>,
    is_identified: bool,
    token_file: Option<PathBuf>,
    /// The last token that was read from the file. It is used while the file cannot be read.
    file_token: Mutex<Option<HeaderValue>>,
    was_refused: AtomicBool,
}

impl Login {
    pub fn new(tls: Tls, headers: HeaderMap, expires: Option<Timestamp>) -> Self {
        let (file_token, was_refused) = Default::default();
        Self { tls, headers, expires, is_identified: false, token_file: None, file_token, was_refused }
    }

    fn of_user(user: &AuthInfo, trust: &Trust) -> Result<Self, String> {
        let mut headers = impersonation(user).ok_or("a name in `as` or the fields like it is not valid")?;
        // kube reveals the secret fields only by serialising them. An empty field counts as absent.
        let user = json!(user);
        let field = |name: &str| user[name].as_str().filter(|text| !text.is_empty());
        let provider = &user["auth-provider"]["config"];
        let token = field("token").or(provider["id-token"].as_str()).or(provider["access-token"].as_str());
        if let Some(token) = token {
            headers.insert(AUTHORIZATION, authorization("Bearer", token)?);
        } else if let Some(name) = field("username") {
            let pair = ByteString(format!("{name}:{}", field("password").unwrap_or_default()).into());
            headers.insert(AUTHORIZATION, authorization("Basic", json!(pair).as_str().unwrap_or_default())?);
        } else if !user["auth-provider"].is_null() {
            return Err("its auth-provider has no token. Replace it with an exec plugin".into());
        }
        let identity = match pem(&user, "client-certificate")? {
            Some(certificate) => {
                let name = field("client-certificate").unwrap_or("in the kubeconfig");
                let identity = tls::identity(&certificate, &pem(&user, "client-key")?.unwrap_or_default());
                Some(identity.map_err(|why| format!("the client certificate {name} {why}"))?)
            }
            None => None,
        };
        let token_file = field("tokenFile").map(PathBuf::from);
        let is_identified = identity.is_some() || token_file.is_some() || headers.contains_key(AUTHORIZATION);
        Ok(Self { is_identified, token_file, ..Self::new(Tls::new(trust.clone(), identity), headers, None) })
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|at| at <= Timestamp::now())
    }

    /// Whether a server has answered it with 401.
    pub fn was_refused(&self) -> bool {
        self.was_refused.load(Ordering::Relaxed)
    }

    pub async fn send(
        &self,
        connection: &mut Connection,
        mut request: Builder,
        body: Bytes,
    ) -> Result<Response<Incoming>, ApiError> {
        if let Some(headers) = request.headers_mut() {
            headers.extend(self.headers.clone());
            if let Some(path) = &self.token_file {
                match self.read_token(path) {
                    Ok(token) => _ = headers.insert(AUTHORIZATION, token),
                    Err(_) if headers.contains_key(AUTHORIZATION) => {}
                    Err(why) => return Err(ApiError::Setup(why)),
                }
            }
        }
        let response = connection.send(request, body).await?;
        self.was_refused.fetch_or(response.status() == StatusCode::UNAUTHORIZED, Ordering::Relaxed);
        Ok(response)
    }

    /// The file is read for each request, so a new token is used at once and no watch has to end for it.
    fn read_token(&self, path: &Path) -> Result<HeaderValue, String> {
        let token = tls::read_pem(path).and_then(|bytes| authorization("Bearer", &String::from_utf8_lossy(&bytes)));
        let mut last = lock(&self.file_token);
        token.map(|token| last.insert(token).clone()).or_else(|why| last.clone().ok_or(why))
    }
}

pub fn authorization(scheme: &str, token: &str) -> Result<HeaderValue, String> {
    let value = HeaderValue::try_from(format!("{scheme} {}", token.trim())).ok().filter(|_| !token.trim().is_empty());
    let mut value = value.ok_or("the token is empty, or is more than one line")?;
    value.set_sensitive(true);
    Ok(value)
}

/// What the field `NAME-data` holds in base64, or else the file that the field `NAME` names.
fn pem(user: &Value, name: &str) -> Result<Option<Vec<u8>>, String> {
    let data = serde_json::from_value(json!(user[format!("{name}-data")].as_str().map(|text| text.replace('\n', ""))));
    let ByteString(data) = data.map_err(|_| format!("{name}-data is not base64"))?;
    match user[name].as_str().filter(|path| !path.is_empty()) {
        _ if !data.is_empty() => Ok(Some(data)),
        path => path.map(|path| tls::read_pem(Path::new(path))).transpose(),
    }
}

fn impersonation(user: &AuthInfo) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    let mut add = |name: &str, values: &[String]| {
        let name = HeaderName::try_from(format!("impersonate-{name}")).ok()?;
        values.iter().try_for_each(|value| headers.try_append(&name, value.parse().ok()?).ok().map(drop))
    };
    add("user", user.impersonate.as_slice())?;
    add("uid", user.impersonate_uid.as_slice())?;
    add("group", user.impersonate_groups.as_deref().unwrap_or_default())?;
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        add(&format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), values)?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_refused_login_is_used_until_a_run_of_the_plugin_replaces_it() {
        let directory = tempfile::tempdir().unwrap();
        // The second run fails.
        let script = r#"cd "$0"; echo >> runs; n=$(wc -l < runs); [ $n != 2 ] && echo "status: {token: t$n}""#;
        let user = json!({ "exec": { "command": "sh", "args": ["-c", script, directory.path()] } });
        let cluster = Cluster { server: None, authority: None, trust: Trust::Anyone, tls_name: None };
        let credential = Credential::new(cluster, &serde_json::from_value(user).unwrap());
        let first = credential.login().await.unwrap();
        first.was_refused.store(true, Ordering::Relaxed);
        for _ in 0..3000 {
            let login = credential.login().now_or_never().expect("it waited for the plugin").unwrap();
            if !Arc::ptr_eq(&login, &first) {
                return assert_eq!(login.headers[AUTHORIZATION], "Bearer t3");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("the login was never replaced");
    }
}
