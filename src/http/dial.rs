//! HTTP/1.1 connections, and plain words for their failures. Callers set the deadlines.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{HOST, USER_AGENT};
use hyper::http::request::Builder;
use hyper::{Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

use super::tls::{self, Tls};
use crate::base::first_answer;

/// Any one Kubernetes object fits. At most 2 MiB go to etcd, and JSON spells a byte such as `<` in six.
pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_HEADERS: usize = 500;
/// How long one address of a name is tried alone. RFC 8305 recommends this value.
const HEAD_START: Duration = Duration::from_millis(250);

/// Each reads as a sentence after the server's name.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("refused the connection")]
    Refused,
    #[error("failed TLS: {0}")]
    Tls(String),
    #[error("answered with more than 16 MiB")]
    TooLarge,
    #[error("cannot be reached: {0}")]
    Other(String),
}

impl DialError {
    /// Finds the cause at the bottom of an HTTP or gRPC client's layers.
    pub fn from_cause(mut error: &(dyn Error + 'static)) -> Self {
        loop {
            let io = error.downcast_ref::<io::Error>();
            if io.is_some_and(|io| io.kind() == ErrorKind::ConnectionRefused) {
                return Self::Refused;
            }
            if let Some(error) = error.downcast_ref::<rustls::Error>() {
                return Self::Tls(tls::explain(error));
            }
            // `io::Error::source` skips the error that it wraps.
            let wrapped = io.and_then(io::Error::get_ref).map(|inner| inner as &(dyn Error + 'static));
            match wrapped.or_else(|| error.source()) {
                Some(cause) => error = cause,
                None => return Self::Other(excerpt(&error.to_string())),
            }
        }
    }

    fn new(error: impl Error + 'static) -> Self {
        Self::from_cause(&error)
    }
}

/// It closes once it and the body of its last answer have been dropped.
pub struct Connection {
    sender: SendRequest<Full<Bytes>>,
    pub peer: SocketAddr,
}

impl Connection {
    /// Connects to the URL's host, and uses TLS unless the scheme is `http`.
    pub async fn open(url: &Uri, tls: &Tls) -> Result<Self, DialError> {
        let addresses = lookup_host((host_of(url), port_of(url))).await.map_err(DialError::new)?;
        Self::open_at(&Vec::from_iter(addresses), url, tls, host_of(url)).await
    }

    /// Connects to the first of the addresses that accepts. Its certificate must be valid for `tls_name`.
    pub async fn open_at(addresses: &[SocketAddr], url: &Uri, tls: &Tls, tls_name: &str) -> Result<Self, DialError> {
        let attempts = Vec::from_iter(addresses.iter().copied().map(TcpStream::connect));
        let (index, tcp) = first_answer(attempts, HEAD_START).await.map_err(|errors| {
            errors.into_iter().next().map_or(DialError::Other("its name has no address".into()), DialError::new)
        })?;
        tcp.set_nodelay(true).map_err(DialError::new)?;
        let sender = match url.scheme_str() {
            Some("http") => start(tcp).await?,
            _ => start(tls.handshake(tls_name, tcp).await.map_err(DialError::new)?).await?,
        };
        Ok(Self { sender, peer: addresses[index] })
    }

    /// Speaks plain HTTP on a connection that the caller has made.
    pub async fn over(tcp: TcpStream, peer: SocketAddr) -> Result<Self, DialError> {
        Ok(Self { sender: start(tcp).await?, peer })
    }

    /// Whether it can take another request. Call it only after the last answer has been read to its end.
    pub async fn is_open(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    /// The request has a whole URL, from which the `Host` header is taken.
    pub async fn send(&mut self, request: Builder, body: Bytes) -> Result<Response<Incoming>, DialError> {
        let url = request.uri_ref().cloned().unwrap_or_default();
        // Unlike `as_str`, `to_string` puts a slash before a query that has no path.
        let request = request.uri(url.path_and_query().map_or("/".into(), ToString::to_string));
        let request = request.header(HOST, authority_of(&url));
        let request = request.header(USER_AGENT, concat!("vipd/", env!("CARGO_PKG_VERSION")));
        self.sender.send_request(request.body(Full::new(body)).map_err(DialError::new)?).await.map_err(DialError::new)
    }
}

async fn start(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Full<Bytes>>, DialError> {
    // A server that curl can read is up, even if its headers are sloppy or many.
    let mut lenient = http1::Builder::new();
    lenient.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
    lenient.ignore_invalid_headers_in_responses(true).max_headers(MAX_HEADERS);
    let (sender, connection) = lenient.handshake(TokioIo::new(stream)).await.map_err(DialError::new)?;
    tokio::spawn(connection);
    Ok(sender)
}

pub async fn read_body(response: Response<Incoming>) -> Result<Response<Bytes>, DialError> {
    let (head, body) = response.into_parts();
    match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
        Err(error) if error.is::<LengthLimitError>() => Err(DialError::TooLarge),
        Err(error) => Err(DialError::from_cause(&*error)),
    }
}

/// The host, without the brackets of an IPv6 address.
pub fn host_of(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 })
}

/// The host and any port, without the user and password.
pub fn authority_of(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

/// Another program's text, made fit for one line of a log or a terminal.
pub fn excerpt(text: &str) -> String {
    text.trim().chars().take(300).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, duplex};

    use super::*;

    #[tokio::test]
    async fn a_query_without_a_path_is_sent_after_a_slash() {
        let (client, server) = duplex(1024);
        let server = tokio::spawn(async move {
            let (mut server, mut line) = (BufReader::new(server), String::new());
            server.read_line(&mut line).await.unwrap();
            server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            line
        });
        let mut connection = Connection { sender: start(client).await.unwrap(), peer: ([192, 0, 2, 1], 8080).into() };
        connection.send(Builder::new().uri("http://192.0.2.1:8080?full=1"), Bytes::new()).await.unwrap();
        assert_eq!(server.await.unwrap(), "GET /?full=1 HTTP/1.1\r\n");
    }
}
