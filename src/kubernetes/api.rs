//! Requests to one API server. Bodies are bounded here, and callers set the deadlines.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use hyper::http::request::Builder;
use hyper::{Method, Request, Response, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep_until, timeout};

use super::credential::Login;
use super::pool::Pool;
use super::{Credential, Target};
use crate::base::{jitter, lock};
use crate::http::dial::{Connection, DialError, excerpt, read_body};
use crate::http::tls::Tls;

/// How often [`retry_while_busy`] asks a busy server again. client-go has the same limit.
pub const MAX_RETRIES: usize = 10;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;
/// What a server that was told to stop says with its 429. Another server should be asked at once.
pub(super) const SHUTTING_DOWN: &str = "is shutting down";

/// Each reads as a sentence after the server's name.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot be asked: {0}")]
    Setup(String),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("answered {status}: {message}")]
    Status { status: StatusCode, message: String },
    #[error(transparent)]
    Busy(Busy),
    #[error("sent an answer that {0}")]
    Garbled(&'static str),
    #[error("did not answer in time")]
    Late,
}

/// An answer that asks the client to come back later.
#[derive(Clone, Debug, thiserror::Error)]
#[error("answered {status}: {message}")]
pub struct Busy {
    status: StatusCode,
    message: String,
    pub until: Instant,
}

impl ApiError {
    /// As for client-go, `retry_after` counts only with 429 or a server's error. A 429 without it means one second.
    pub(super) fn of_status(status: StatusCode, message: Option<&str>, retry_after: Option<u64>) -> Self {
        let message = excerpt(message.filter(|text| !text.is_empty()).unwrap_or("no reason given"));
        let seconds = match status {
            StatusCode::TOO_MANY_REQUESTS => retry_after.or(Some(1)),
            _ => retry_after.filter(|_| status.is_server_error()),
        };
        let Some(seconds) = seconds.filter(|_| !message.contains(SHUTTING_DOWN)) else {
            return Self::Status { status, message };
        };
        // Up to a third is added at random, so that the nodes do not all come back together.
        let wait = Duration::from_secs(seconds.clamp(1, MAX_RETRY_AFTER_SECONDS));
        Self::Busy(Busy { status, message, until: Instant::now() + jitter(wait * 4 / 3) })
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status { status, .. } | Self::Busy(Busy { status, .. }) => Some(*status),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(StatusCode::NOT_FOUND)
    }
}

pub async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout(deadline, call).await.unwrap_or(Err(ApiError::Late))
}

/// Like [`within`], but if the server is busy, waits for as long as it asks and calls again.
pub async fn retry_while_busy<T, Call: Future<Output = Result<T, ApiError>>>(
    deadline: Duration,
    call: impl Fn() -> Call,
) -> Result<T, ApiError> {
    retry_and_report(deadline, call, |_| {}).await
}

/// Like [`retry_while_busy`], and calls `report` before each wait.
pub(super) async fn retry_and_report<T, Call: Future<Output = Result<T, ApiError>>>(
    deadline: Duration,
    call: impl Fn() -> Call,
    mut report: impl FnMut(&Busy),
) -> Result<T, ApiError> {
    for _ in 0..MAX_RETRIES {
        let busy = match within(deadline, call()).await {
            Err(ApiError::Busy(busy)) => busy,
            answer => return answer,
        };
        report(&busy);
        sleep_until(busy.until).await;
    }
    within(deadline, call()).await
}

/// Keeps a name one segment of a URL, whatever is in it.
pub fn escape(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(name, RESERVED).to_string()
}

/// Each class has its own queue, and its own pause after a busy answer, so that a list does not hold up a renewal.
#[derive(Clone, Copy)]
pub(super) enum Class {
    /// A request for a single Lease.
    Lease,
    Other,
}

/// One user's handle on one server. It connects when first used.
///
/// After a busy answer, its requests of that [`Class`] fail at once until the pause ends. Health pages are exempt.
pub struct Api {
    pub target: Target,
    pub credential: Arc<Credential>,
    pool: Arc<Pool>,
    lease_busy: Mutex<Option<Busy>>,
    other_busy: Mutex<Option<Busy>>,
}

impl Api {
    pub fn new(target: Target, credential: Arc<Credential>) -> Self {
        let pool = credential.pool(&target);
        Self { target, credential, pool, lease_busy: Mutex::default(), other_busy: Mutex::default() }
    }

    /// Whether both lead to the same server with the same credential.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }

    /// Closes idle connections, and looks a name up again at the next request.
    pub fn disconnect(&self) {
        self.pool.clear();
    }

    /// Asks for a health page on a new connection, since a kept one would hide a closed listener.
    pub async fn probe(&self, path: &str) -> Result<(StatusCode, String), ApiError> {
        let login = self.credential.login_for_check().await?;
        self.page_on(&mut self.connect(&login.tls).await?, &login, path).await
    }

    /// A new connection, which is not returned to the pool.
    pub(super) async fn connect(&self, tls: &Tls) -> Result<Connection, ApiError> {
        self.pool.connect(&self.target, tls).await
    }

    pub(super) async fn page_on(
        &self,
        connection: &mut Connection,
        login: &Login,
        path: &str,
    ) -> Result<(StatusCode, String), ApiError> {
        let response = login.send(connection, self.request(Method::GET, path)?, Bytes::new()).await?;
        Ok(text(&read_body(response).await?))
    }

    /// Asks for a health page, and keeps the connection. It never queues behind other requests.
    pub async fn page(&self, path: &str) -> Result<(StatusCode, String), ApiError> {
        let login = self.credential.login_for_check().await?;
        let (connection, response) = self.send(&login, self.request(Method::GET, path)?, Bytes::new()).await?;
        Ok(text(&self.finish(&login, connection, response).await?))
    }

    pub async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.get_as(path).await.map(Value::Object)
    }

    pub async fn get_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.call(Class::Other, Method::GET, path, Bytes::new()).await
    }

    /// A `PATCH` is a JSON merge patch.
    pub async fn write(&self, method: Method, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.call::<Map<_, _>>(Class::Other, method, path, object.to_string().into()).await.map(Value::Object)
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        class: Class,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<T, ApiError> {
        let login = self.credential.login().await?;
        let _turn = match class {
            Class::Lease => self.pool.lease_requests.acquire().await,
            Class::Other => self.pool.other_requests.acquire().await,
        };
        let (connection, response) = self.begin(class, &login, method, path, body).await?;
        let response = self.finish(&login, connection, response).await?;
        serde_json::from_slice(response.body()).map_err(|_| ApiError::Garbled("is not of the kind asked for"))
    }

    /// Opens a watch, which keeps its connection to itself.
    pub(super) async fn stream(&self, path: &str) -> Result<Incoming, ApiError> {
        let login = self.credential.login().await?;
        let _turn = self.pool.other_requests.acquire().await;
        Ok(self.begin(Class::Other, &login, Method::GET, path, Bytes::new()).await?.1.into_body())
    }

    /// Sends a request for JSON. Any status but success is an error.
    async fn begin(
        &self,
        class: Class,
        login: &Login,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Exchange, ApiError> {
        let busy = match class {
            Class::Lease => &self.lease_busy,
            Class::Other => &self.other_busy,
        };
        if let Some(busy) = lock(busy).clone().filter(|busy| busy.until > Instant::now()) {
            return Err(ApiError::Busy(busy));
        }
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.request(method, path)?.header(ACCEPT, "application/json").header(CONTENT_TYPE, kind);
        let (connection, response) = self.send(login, request, body).await?;
        if response.status().is_success() {
            return Ok((connection, response));
        }
        let response = self.finish(login, connection, response).await?;
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        // An overloaded or stopping server answers in plain text.
        let (status, text) = text(&response);
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let message = answer["message"].as_str().or((status == StatusCode::TOO_MANY_REQUESTS).then_some(&text));
        let error = ApiError::of_status(status, message, retry_after);
        if let ApiError::Busy(new) = &error {
            *lock(busy) = Some(new.clone());
        }
        Err(error)
    }

    fn request(&self, method: Method, path: &str) -> Result<Builder, ApiError> {
        Ok(Request::builder().method(method).uri(self.target.url(path)?))
    }

    async fn send(&self, login: &Login, request: Builder, body: Bytes) -> Result<Exchange, ApiError> {
        let mut connection = self.pool.take(&self.target, &login.tls).await?;
        // If this connection is dead, the other idle ones probably are too.
        let response = login.send(&mut connection, request, body).await.inspect_err(|_| self.disconnect())?;
        Ok((connection, response))
    }

    /// Reads the body, and returns the connection to the pool.
    async fn finish(
        &self,
        login: &Login,
        connection: Connection,
        response: Response<Incoming>,
    ) -> Result<Response<Bytes>, ApiError> {
        let response = read_body(response).await?;
        self.pool.put(connection, login.tls.clone());
        Ok(response)
    }
}

/// An answer whose body is still to be read, and the connection that it came on.
type Exchange = (Connection, Response<Incoming>);

fn text(response: &Response<Bytes>) -> (StatusCode, String) {
    (response.status(), String::from_utf8_lossy(response.body()).into_owned())
}
