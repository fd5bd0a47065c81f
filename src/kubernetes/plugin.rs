//! A kubeconfig's `exec` credential plugin.
//!
//! One run serves the whole process, and goes on when the request that started it gives up. As in client-go, the plugin
//! runs again when its credential has expired or a server has refused it, and at no other time. One server's
//! refusal need not be another's, so a login is used until it expires or a run replaces it.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::header::AUTHORIZATION;
use kube::config::ExecConfig;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::credential::{Login, authorization};
use crate::base::children::ProcessGroup;
use crate::base::{Backoff, Task, lock};
use crate::http::tls::{self, Tls, Trust};

/// A plugin that takes longer has hung. It is killed, so that it can be run again.
const DEADLINE: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

pub struct Plugin {
    exec: ExecConfig,
    /// What a request has without the plugin.
    base: Arc<Login>,
    trust: Trust,
    /// `None` before the first run, and during each.
    last: watch::Sender<Option<Run>>,
    /// The login of the latest successful run before `last`.
    previous: Mutex<Option<Arc<Login>>>,
    task: Mutex<Option<Task>>,
    backoff: Mutex<Backoff>,
}

struct Run {
    login: Result<Arc<Login>, String>,
    ended: Instant,
    /// How long after its end the next run must wait, if this one failed or its credential is refused.
    pause: Duration,
}

impl Run {
    fn is_outdated(&self) -> bool {
        match &self.login {
            Ok(login) if login.has_expired() => self.ended.elapsed() > FIRST_PAUSE,
            Ok(login) if !login.was_refused() => false,
            _ => self.ended.elapsed() > self.pause,
        }
    }
}

impl Plugin {
    pub fn new(exec: ExecConfig, base: Arc<Login>, trust: Trust) -> Self {
        let backoff = Mutex::new(Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
        Self {
            exec,
            base,
            trust,
            last: watch::Sender::new(None),
            previous: Mutex::default(),
            task: Mutex::default(),
            backoff,
        }
    }

    pub async fn login(&self) -> Result<Arc<Login>, String> {
        self.start_if_due();
        let mut last = self.last.subscribe();
        let has_succeeded = last.borrow().as_ref().is_some_and(|run| run.login.is_ok());
        if let Some(login) = lock(&self.previous).clone().filter(|login| !has_succeeded && !login.has_expired()) {
            return Ok(login);
        }
        let run = last.wait_for(Option::is_some).await.ok();
        run.and_then(|run| Some(run.as_ref()?.login.clone())).unwrap_or(Err("the credential plugin has stopped".into()))
    }

    fn start_if_due(&self) {
        let (mut task, mut backoff) = (lock(&self.task), lock(&self.backoff));
        if task.is_some() && !self.last.borrow().as_ref().is_some_and(Run::is_outdated) {
            return;
        }
        let (replaced, mut previous) = (self.last.send_replace(None), lock(&self.previous));
        if replaced.as_ref().is_some_and(|run| run.ended.elapsed() > 2 * LONGEST_PAUSE) {
            backoff.reset();
        }
        *previous = replaced.and_then(|run| run.login.ok()).or(previous.take()).filter(|login| !login.has_expired());
        let has_previous = previous.is_some();
        let (exec, base, trust) = (self.exec.clone(), self.base.clone(), self.trust.clone());
        let (last, pause) = (self.last.clone(), backoff.next_pause());
        *task = Some(Task::spawn(async move {
            let output = timeout(DEADLINE, run(&exec)).await.unwrap_or(Err("did not finish, and was killed".into()));
            let login = output.and_then(|output| parse(&output, &base, trust)).map(Arc::new);
            let login = login.map_err(|why| format!("the credential plugin {why}"));
            if has_previous && let Err(why) = &login {
                warn!("{why}, so its last credential is still used");
            }
            last.send_replace(Some(Run { login, ended: Instant::now(), pause }));
        }));
    }
}

/// Returns what the plugin prints. What it writes to standard error goes to vipd's.
async fn run(exec: &ExecConfig) -> Result<Vec<u8>, String> {
    let program = exec.command.as_deref().unwrap_or_default();
    let spec = json!({ "interactive": false, "cluster": exec.cluster });
    let mut command = Command::new(program);
    command
        .args(exec.args.iter().flatten())
        .env_remove("NOTIFY_SOCKET")
        .envs(exec.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value"))))
        .env(
            "KUBERNETES_EXEC_INFO",
            json!({ "apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec }).to_string(),
        )
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    let cannot_run = |error| format!("{program} cannot be run ({error})");
    let (mut group, mut output) = (ProcessGroup::spawn(&mut command).map_err(cannot_run)?, Vec::new());
    if let Some(pipe) = group.take_stdout() {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await.map_err(cannot_run)?;
    }
    let status = group.wait().await.map_err(cannot_run)?;
    if status.success() { Ok(output) } else { Err(format!("{program} failed ({status})")) }
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// No error quotes the output, which may hold a secret.
fn parse(output: &[u8], base: &Login, trust: Trust) -> Result<Login, String> {
    const NO_CREDENTIAL: &str = "printed no credential";
    let ExecCredential { status } = serde_saphyr::from_slice(output).map_err(|_| NO_CREDENTIAL)?;
    let [token, certificate] = [status.token, status.client_certificate_data].map(|it| it.filter(|it| !it.is_empty()));
    let expires = status.expiration_timestamp.map(|text| text.parse()).transpose();
    let mut login = Login::new(base.tls.clone(), base.headers.clone(), expires.map_err(|_| "printed no valid time")?);
    if let Some(token) = &token {
        login.headers.insert(AUTHORIZATION, authorization("Bearer", token).map_err(|_| NO_CREDENTIAL)?);
    }
    if let Some(certificate) = &certificate {
        let identity = tls::identity(certificate.as_bytes(), status.client_key_data.unwrap_or_default().as_bytes());
        login.tls = Tls::new(trust, Some(identity.map_err(|why| format!("printed a certificate that {why}"))?));
    }
    if token.is_some() || certificate.is_some() { Ok(login) } else { Err(NO_CREDENTIAL.into()) }
}
