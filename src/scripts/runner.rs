//! `vipd scripts`: runs the commands that have a user, for a daemon whose sandbox forbids that.
//!
//! It runs as root and does not trust the daemon. It reads the settings itself, and runs only a command that they give,
//! with their arguments and as their user. What a hook is told is checked first. The socket's mode says who may ask.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::geteuid;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::protocol::{Reply, Request, send};
use super::{Notice, obstacle, ownership, process};
use crate::base::lock;
use crate::config::{Script, Scripts, Sources, parse, read};

/// Each takes up to four descriptors. Further requests wait.
const MAX_AT_ONCE: usize = 200;
const MAX_REQUEST_BYTES: u64 = 256 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REASON_LETTERS: usize = 400;

pub async fn serve(listener: UnixListener, sources: Sources) {
    let allowed = Arc::new(Mutex::new(Allowed { sources, known: Scripts::default() }));
    let slots = Arc::new(Semaphore::new(MAX_AT_ONCE));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let allowed = allowed.clone();
                tokio::spawn(async move {
                    // An error means that the daemon has gone, or has not sent a request.
                    let _ = answer(stream, &allowed).await;
                    drop(slot);
                });
            }
            Err(error) => {
                warn!("cannot accept a request: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn answer(mut stream: UnixStream, allowed: &Mutex<Allowed>) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(MAX_REQUEST_BYTES)), String::new());
    timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let request = serde_json::from_str(&line)?;
    let admitted = lock(allowed).admit(request);

    let (replies, mut waiting) = mpsc::unbounded_channel();
    let work = async move {
        let result = match admitted {
            Ok(Request::Run { command, notice, timeout }) => {
                let on_line = |line| _ = replies.send(Reply::Line(line));
                process::run(&command, notice.as_ref(), timeout.min(parse::DAY), on_line).await
            }
            Ok(Request::Verify(command)) => obstacle::verify(&command).await,
            Err(refusal) => Err(refusal),
        };
        _ = replies.send(Reply::Done(result));
        Ok(())
    };
    let reply = async {
        while let Some(reply) = waiting.recv().await {
            send(&mut writer, &reply).await?;
        }
        io::Result::Ok(())
    };
    tokio::select! {
        outcome = async { tokio::try_join!(work, reply) } => outcome.map(drop),
        _ = reader.read_u8() => Ok(()),
    }
}

struct Allowed {
    sources: Sources,
    /// What the settings have given since this process started. The daemon goes on with its old commands until it is
    /// reloaded, so an edit of the file must not take them away.
    known: Scripts,
}

impl Allowed {
    /// Returns the request with nothing in it that the daemon chose freely.
    fn admit(&mut self, mut request: Request) -> Result<Request, String> {
        // The daemon verifies each command when it has loaded its settings, so that is when they are learnt here too.
        let is_a_run = matches!(request, Request::Run { .. });
        let reading = if is_a_run && self.covers(&request) { Ok(()) } else { self.read_settings() };
        if !self.covers(&request) {
            let why = reading.err().unwrap_or_else(|| "its settings have no such command. Reload vipd".into());
            return Err(format!("cannot run {}: vipd-scripts refuses, as {why}", request.command().program));
        }
        if let Request::Run { notice: Some(notice), .. } = &mut request {
            notice.node_name.clone_from(&self.known.node_name);
            notice.reason = harmless(&notice.reason);
        }
        Ok(request)
    }

    fn covers(&self, request: &Request) -> bool {
        self.known.scripts.iter().filter(|script| script.command == *request.command()).any(|script| match request {
            Request::Run { notice: Some(notice), .. } => is_for(script, notice),
            Request::Run { notice: None, .. } => script.hook.is_none(),
            Request::Verify(_) => true,
        })
    }

    fn read_settings(&mut self) -> Result<(), String> {
        // The error may quote the file, which is for root to read.
        let unreadable = |error| {
            warn!("{error}");
            "it cannot read its settings. Its log says why".to_owned()
        };
        let file = self.sources.file().map_err(unreadable)?;
        let text = file.as_deref().map(read_trusted).transpose()?.unwrap_or_default();
        let Scripts { node_name, scripts } = self.sources.scripts(&text).map_err(unreadable)?;
        self.known.node_name = node_name;
        self.known.scripts.retain(|known| !scripts.contains(known));
        self.known.scripts.extend(scripts);
        Ok(())
    }
}

/// A group without a name goes by an address.
fn is_for(script: &Script, notice: &Notice) -> bool {
    let is_its_group = script.group.as_ref().map_or(notice.group.parse::<IpAddr>().is_ok(), |it| *it == notice.group);
    script.hook == Some(notice.hook) && is_its_group
}

/// The text without anything that a careless script would let a shell act on.
fn harmless(text: &str) -> String {
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || " .,:-_/".contains(*letter);
    text.chars().filter(is_plain).take(MAX_REASON_LETTERS).collect()
}

fn read_trusted(path: &Path) -> Result<String, String> {
    read::text_of(path, Ok(ownership::open_settings(path, geteuid())?))
}
