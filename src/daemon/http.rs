//! Serves `/metrics` and `/healthz`. A port that cannot be had is a warning, and is tried again.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::registry::{Registry, Statuses};
use crate::base::Task;
use crate::config::Settings;
use crate::status::metrics;

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
/// Requests within this time of a poll that succeeded share its result.
const POLL_LASTS: Duration = Duration::from_millis(50);
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// How long a spare leaves a port that has come free to the instance that is taking over.
const SUCCESSORS_HEAD_START: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Endpoint {
    address: SocketAddr,
    has_metrics: bool,
}

#[derive(Default)]
pub struct Listeners {
    endpoints: Vec<Endpoint>,
    tasks: Vec<Task>,
}

impl Listeners {
    pub async fn update(&mut self, settings: &Settings, registry: watch::Receiver<Registry>) {
        let wanted = [(settings.metrics_address, true), (settings.health_address, false)].into_iter();
        let endpoints: Vec<Endpoint> =
            wanted.filter_map(|(at, has_metrics)| Some(Endpoint { address: at?, has_metrics })).collect();
        if endpoints != self.endpoints {
            self.close().await;
            self.tasks = endpoints.iter().map(|endpoint| Task::spawn(serve(*endpoint, registry.clone()))).collect();
            self.endpoints = endpoints;
        }
    }

    pub async fn close(&mut self) {
        for task in self.tasks.drain(..) {
            task.end().await;
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
        // A kernel may have no IPv6 at all.
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

async fn bind_when_free(
    Endpoint { address, has_metrics }: Endpoint,
    registry: &mut watch::Receiver<Registry>,
) -> TcpListener {
    let paths = if has_metrics { "/metrics and /healthz" } else { "/healthz" };
    let (mut has_warned, mut was_busy) = (false, false);
    loop {
        // A spare expects the acting instance to have the port.
        let is_spare = registry.borrow_and_update().is_only_a_spare();
        let (bound, mut pause) = (bind(address), RETRY_EVERY);
        let has_come_free = std::mem::replace(&mut was_busy, bound.is_err());
        match bound {
            Ok(listener) if is_spare && has_come_free => {
                drop(listener);
                pause = SUCCESSORS_HEAD_START;
            }
            Ok(listener) => {
                info!("serving {paths} on {address}");
                return listener;
            }
            Err(_) if has_warned || is_spare => {}
            Err(error) => {
                warn!("cannot serve {paths} on {address}, and will keep trying: {error}");
                has_warned = true;
            }
        }
        tokio::select! {
            Ok(()) = registry.changed() => {}
            () = sleep(pause) => {}
        }
    }
}

async fn serve(endpoint: Endpoint, mut registry: watch::Receiver<Registry>) {
    let listener = bind_when_free(endpoint, &mut registry).await;
    let polls = Arc::new(Polls { registry, latest: Mutex::default() });
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        // This lets the last connection be read, and keeps a flood from holding up the checks and the store.
        yield_now().await;
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_EVERY).await;
            continue;
        };
        make_room(&mut connections).await;
        connections.push(Connection::serve(stream, endpoint, polls.clone()));
    }
}

/// Closes the oldest connection if there are too many, but never a probe's: a kubelet would have the daemon killed.
async fn make_room(connections: &mut Vec<Connection>) {
    loop {
        connections.retain(|connection| !connection.task.is_finished());
        if connections.len() < MAX_CONNECTIONS {
            return;
        }
        match connections.iter().position(|connection| !connection.is_a_probe.load(Relaxed)) {
            Some(oldest) => drop(connections.remove(oldest)),
            None => sleep(Duration::from_millis(1)).await,
        }
    }
}

struct Connection {
    task: Task,
    /// It has asked for `/healthz`. That answer is short, so the connection ends whether or not the client reads.
    is_a_probe: Arc<AtomicBool>,
}

impl Connection {
    fn serve(stream: TcpStream, endpoint: Endpoint, polls: Arc<Polls>) -> Self {
        let is_a_probe = Arc::new(AtomicBool::new(false));
        let flag = is_a_probe.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            flag.store(request.uri().path() == "/healthz", Relaxed);
            let polls = polls.clone();
            async move { Ok::<_, Infallible>(respond(request.method(), request.uri().path(), endpoint, &polls).await) }
        });
        let mut builder = http1::Builder::new();
        let connection =
            builder.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service);
        Self { task: Task::spawn(async { drop(timeout(CONNECTION_DEADLINE, connection).await) }), is_a_probe }
    }
}

/// Asks the elections on behalf of all clients, so that no number of requests can keep their threads busy.
struct Polls {
    registry: watch::Receiver<Registry>,
    latest: Mutex<Option<Arc<Poll>>>,
}

struct Poll {
    finished: Instant,
    /// The error names what is stuck.
    outcome: Result<Statuses, String>,
    metrics: OnceLock<Bytes>,
}

impl Polls {
    async fn recent(&self) -> Arc<Poll> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        let lasts = |poll: &Poll| if poll.outcome.is_ok() { POLL_LASTS } else { Duration::ZERO };
        if let Some(poll) = latest.as_ref().filter(|poll| asked < poll.finished + lasts(poll)) {
            return poll.clone();
        }
        let registry = self.registry.borrow().clone();
        let outcome = registry.poll().await;
        latest.insert(Arc::new(Poll { finished: Instant::now(), outcome, metrics: OnceLock::new() })).clone()
    }
}

/// `/healthz` says only that the elections run. Restarting vipd would cure neither a store nor a failed check.
async fn respond(method: &Method, path: &str, endpoint: Endpoint, polls: &Polls) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let wants_metrics = path == "/metrics" && endpoint.has_metrics;
    let (status, content_type, body) = if !wants_metrics && path != "/healthz" {
        (StatusCode::NOT_FOUND, TEXT, "not found\n".into())
    } else if method != Method::GET && method != Method::HEAD {
        (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
    } else {
        let poll = polls.recent().await;
        match &poll.outcome {
            Ok(statuses) if wants_metrics => {
                let render = || statuses.metrics().into();
                (StatusCode::OK, metrics::CONTENT_TYPE, poll.metrics.get_or_init(render).clone())
            }
            Ok(_) => (StatusCode::OK, TEXT, "OK".into()),
            Err(what) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{what} is stuck\n").into()),
        }
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
