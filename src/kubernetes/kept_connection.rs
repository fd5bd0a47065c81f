//! The connection that a health check keeps, since a TLS handshake costs far more than the request.
//!
//! A server that no new client can reach still answers on an old connection. So an answer there counts only if the
//! server also accepts a new TCP connection. Otherwise a new TLS connection decides.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use hyper::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::credential::Login;
use super::{Api, ApiError};
use crate::base::first_answer;
use crate::http::dial::Connection;
use crate::http::tls::Tls;

/// Only a handshake shows the server's certificate, which may have expired or been replaced.
const MAX_AGE: Duration = Duration::from_secs(60);
/// How long the kept connection is tried alone. It may have died without notice.
const HEAD_START: Duration = Duration::from_millis(250);

/// It is empty at first, and after a request that failed or was cancelled.
#[derive(Default)]
pub struct KeptConnection(Option<Open>);

struct Open {
    connection: Connection,
    tls: Tls,
    since: Instant,
}

struct Answer {
    status: StatusCode,
    page: String,
    came_on: Open,
}

impl KeptConnection {
    /// Asks for a health page. The result is the one that a new client of the server would get.
    pub async fn ask(&mut self, api: &Api, path: &str) -> Result<(StatusCode, String), ApiError> {
        let login = api.credential.login_for_check().await?;
        let kept = self.0.take().filter(|open| open.tls == login.tls && open.since.elapsed() < MAX_AGE);
        // The new connection's failure is an answer too, so it does not wait for the kept one.
        let attempts = vec![
            ask_again(kept, api, &login, path).map(|answer| answer.map(Ok).ok_or(())).boxed(),
            ask_on_new_connection(api, &login, path).map(Ok).boxed(),
        ];
        let Ok((_, answer)) = first_answer(attempts, HEAD_START).await else { return Err(ApiError::Late) };
        let Answer { status, page, came_on } = answer?;
        self.0 = Some(came_on);
        Ok((status, page))
    }
}

async fn ask_again(kept: Option<Open>, api: &Api, login: &Login, path: &str) -> Option<Answer> {
    let mut open = kept?;
    if !open.connection.is_open().await {
        return None;
    }
    let server = open.connection.peer;
    let accepted = wait_until_accepted(server).map(|result| result.map_err(drop));
    let answered = api.page_on(&mut open.connection, login, path).map(|result| result.map_err(drop));
    let ((), (status, page)) = tokio::try_join!(accepted, answered).ok()?;
    Some(Answer { status, page, came_on: open })
}

async fn ask_on_new_connection(api: &Api, login: &Login, path: &str) -> Result<Answer, ApiError> {
    let mut connection = api.connect(&login.tls.without_resumption()).await?;
    let (status, page) = api.page_on(&mut connection, login, path).await?;
    Ok(Answer { status, page, came_on: Open { connection, tls: login.tls.clone(), since: Instant::now() } })
}

/// The kernel completes a connection by itself. Only a server that has accepted it closes its end in return.
async fn wait_until_accepted(server: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect(server).await?;
    stream.shutdown().await?;
    stream.read(&mut [0]).await.map(drop)
}
