//! Why a call to the cloud failed.

use hyper::StatusCode;
use serde_json::Value;

use crate::config::ConfigError;
use crate::http::dial::excerpt;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The credentials or the settings are wrong.
    #[error(transparent)]
    ConfigError(#[from] ConfigError),
    /// The cloud has no port for this machine.
    #[error(transparent)]
    NotAMember(ConfigError),
    /// Trying again with the same credentials may lock the account.
    #[error("Keystone refused the credentials in {origin}: {reason}\n  {}", LOGIN_ADVICE)]
    Login { origin: String, reason: String },
    /// No answer came, or a malformed one.
    #[error("{0}")]
    Unavailable(String),
    #[error("{} answered {}: {}", .0.service, .0.status, .0.message)]
    Refused(Refusal),
}

const LOGIN_ADVICE: &str = "Check the secret and the domains, that the user has a role in the project, \
                            and that an application credential has not expired.";

/// An HTTP error, with the service's own message.
#[derive(Debug)]
pub struct Refusal {
    pub service: String,
    pub status: StatusCode,
    /// Neutron's name for the exception, such as `OverQuota`.
    pub kind: String,
    pub message: String,
}

impl Refusal {
    /// Each service wraps its message in an object of another name. A proxy before it may answer with a page.
    pub fn new(service: String, status: StatusCode, body: &[u8]) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = body.as_object().and_then(|wrapper| wrapper.values().find(|error| error["message"].is_string()));
        let field = |name: &str| Some(excerpt(error?[name].as_str()?));
        let message = field("message").unwrap_or_else(|| "no reason was given".into());
        Self { service, status, kind: field("type").unwrap_or_default(), message }
    }
}
