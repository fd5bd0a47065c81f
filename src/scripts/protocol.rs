//! How the daemon talks to the runner: one request for each connection, and then the replies, each a line of JSON.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Notice;
use crate::config::Command;

/// Time for systemd to start the runner, and for the runner to read its settings.
const START_TIME: Duration = Duration::from_secs(5);
/// Verifying is not urgent, and at boot the runner may be slow to start.
const VERIFY_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The command is killed if the connection closes.
    Run { command: Command, notice: Option<Notice>, timeout: Duration },
    /// Whether the command could run.
    Verify(Command),
}

impl Request {
    pub fn command(&self) -> &Command {
        let (Self::Run { command, .. } | Self::Verify(command)) = self;
        command
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Line(String),
    Done(Result<(), String>),
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    stream.write_all(line.as_bytes()).await
}

pub async fn ask(socket: &Path, request: &Request, mut on_line: impl FnMut(String)) -> Result<(), String> {
    let exchange = async {
        let mut stream = UnixStream::connect(socket).await?;
        send(&mut stream, request).await?;
        let mut replies = BufReader::new(stream).lines();
        while let Some(reply) = replies.next_line().await? {
            match serde_json::from_str(&reply)? {
                Reply::Line(line) => on_line(line),
                Reply::Done(result) => return Ok(result),
            }
        }
        Err(io::Error::from(io::ErrorKind::UnexpectedEof))
    };
    let run_time = if let Request::Run { timeout, .. } = request { *timeout } else { VERIFY_TIME };
    let result = timeout(run_time + START_TIME, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    result.unwrap_or_else(|error| {
        Err(format!(
            "cannot run {}: nothing answers at {} ({error}). See systemctl status vipd-scripts.socket vipd-scripts",
            request.command().program,
            socket.display()
        ))
    })
}
