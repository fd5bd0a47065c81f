//! The steps from a running daemon to a ready API, in the order in which they come true.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::Arguments;
use super::progress::{Missing, Progress};
use crate::base::logging::one_line;
use crate::cli::groups;
use crate::config::{ADMIN_CONF, KUBELET_CONF, KubeAccess, parse};
use crate::kubernetes::{Api, Credential, CredentialLoader, Target, judge_page};
use crate::net::ping::{Echo, ping};
use crate::status::{GroupStatus, Role};

const API_PORT: u16 = 6443;
const USUAL_KUBECONFIGS: [&str; 4] =
    [ADMIN_CONF, KUBELET_CONF, "/etc/rancher/k3s/k3s.yaml", "/etc/rancher/rke2/rke2.yaml"];
/// For a request, which a busy API server takes longer over than over a connection.
const DEADLINE: Duration = Duration::from_secs(5);
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

/// What must answer.
#[derive(Clone, Copy)]
enum Goal {
    /// Any answer from the address will do, unless this port turns out to be open.
    Address(SocketAddr),
    Port(SocketAddr),
    Api(SocketAddr),
}

pub struct Waiter<'a> {
    arguments: &'a Arguments,
    /// Those of `--kubeconfig`, or else those that nodes usually have.
    credentials: CredentialLoader,
    /// The servers that have been seen to listen. One that goes away again is still waited for.
    apis: HashSet<SocketAddr>,
}

/// One pass over the steps.
struct Round<'a> {
    done: &'a mut Vec<String>,
    progress: &'a Progress,
}

impl Round<'_> {
    async fn step<T>(&mut self, step: String, attempt: impl Future<Output = Result<T, String>>) -> Result<T, Missing> {
        self.progress.trying(self.done, &step);
        let found = attempt.await.map_err(|why| Missing { step: step.clone(), why })?;
        self.done.push(step);
        Ok(found)
    }
}

impl<'a> Waiter<'a> {
    pub fn new(arguments: &'a Arguments) -> Self {
        let kubeconfigs = match &arguments.kubeconfig {
            Some(given) => vec![given.clone()],
            None => USUAL_KUBECONFIGS.map(Into::into).into(),
        };
        let access = KubeAccess { kubeconfigs, server: None, port: API_PORT, control_plane: false };
        Self { arguments, credentials: CredentialLoader::new(&access), apis: HashSet::new() }
    }

    /// Returns what to say of each goal if this is the last round.
    pub async fn round(&mut self, done: &mut Vec<String>, progress: &Progress) -> Result<Vec<String>, Missing> {
        let mut round = Round { done, progress };
        let goals =
            if self.arguments.vip.is_empty() { self.of_daemon(&mut round).await } else { self.given(&mut round).await };
        let mut verdicts = Vec::new();
        for goal in goals? {
            verdicts.push(self.reach(goal, &mut round).await?);
        }
        Ok(verdicts)
    }

    /// `api_port` is the local daemon's, for a control plane.
    fn goal(&self, vip: IpAddr, api_port: Option<u16>) -> Goal {
        let Arguments { control_plane, kubeconfig, port, .. } = self.arguments;
        let api_port = self.arguments.api_port.or(api_port);
        let api = SocketAddr::new(vip, api_port.unwrap_or(API_PORT));
        match port {
            Some(port) => Goal::Port((vip, *port).into()),
            None if *control_plane || kubeconfig.is_some() || api_port.is_some() || self.apis.contains(&api) => {
                Goal::Api(api)
            }
            None => Goal::Address(api),
        }
    }

    async fn given(&self, round: &mut Round<'_>) -> Result<Vec<Goal>, Missing> {
        let mut vips = Vec::new();
        for text in &self.arguments.vip {
            vips.push(match text.parse() {
                Ok(vip) => vip,
                Err(_) => round.step(format!("{text} resolves"), resolve(text)).await?,
            });
        }
        // A daemon here knows better whether it is a control plane's, and whether what answers is a vipd.
        let local = timeout(CONNECT_DEADLINE, groups::all()).await.ok().and_then(Result::ok).unwrap_or_default();
        let mut goals = Vec::new();
        for vip in vips {
            let group = local.groups.iter().find(|group| group.vips.contains(&vip));
            if let Some(group) = group {
                round.step(format!("a node holds {vip}"), async { holder(group) }).await?;
            }
            goals.push(self.goal(vip, group.and_then(api_port)));
        }
        Ok(goals)
    }

    async fn of_daemon(&self, round: &mut Round<'_>) -> Result<Vec<Goal>, Missing> {
        let choice = groups::Choice { group: self.arguments.group.clone() };
        let daemon = async {
            let mut found = choice.find().await.map_err(one_line)?;
            found.errors.pop().map_or(Ok(found), |error| Err(one_line(error)))
        };
        let found = round.step("vipd runs on this node".into(), daemon).await?;
        if let Some(lease) = found.unleased().next() {
            let why = lease.problem.clone().unwrap_or_else(|| "vipd is asking for one".into());
            return Err(Missing { step: format!("{} has a DHCP lease", lease.group), why });
        }
        let mut goals = Vec::new();
        for group in &found.groups {
            round.step(format!("a node holds {}", group.name), async { holder(group) }).await?;
            goals.extend(group.vips.iter().map(|vip| self.goal(*vip, api_port(group))));
        }
        for proxy in found.processes.iter().filter_map(|(_, process)| process.local_proxy.as_ref()) {
            let address = async { proxy.error.clone().map_or_else(|| proxy.address.parse().map_err(one_line), Err) };
            goals.push(Goal::Api(round.step("the local proxy listens".into(), address).await?));
        }
        if goals.is_empty() {
            let why = "it has only Services. To wait for an address, name it with --vip".into();
            return Err(Missing { step: "vipd has a VIP or a local proxy".into(), why });
        }
        Ok(goals)
    }

    async fn reach(&mut self, goal: Goal, round: &mut Round<'_>) -> Result<String, Missing> {
        let (Goal::Address(address) | Goal::Port(address) | Goal::Api(address)) = goal;
        let vip = address.ip();
        let listens = round.step(format!("{vip} answers"), try_connect(address)).await?;
        if let (Goal::Address(_), Err(_)) = (goal, &listens) {
            return Ok(format!("{vip} answers. No API server listens there; --control-plane would wait for one."));
        }
        round.step(format!("{address} accepts connections"), async { listens }).await?;
        if let Goal::Port(_) = goal {
            return Ok(format!("{address} accepts connections."));
        }
        self.apis.insert(address);
        round.step(format!("/readyz passes at {address}"), self.readyz(address)).await?;
        Ok(format!("The API at {address} is ready."))
    }

    /// Without `--kubeconfig`, a credential is tried only if the server wants one, as it may be another cluster's.
    async fn readyz(&mut self, address: SocketAddr) -> Result<(), String> {
        if self.arguments.kubeconfig.is_some() {
            return ask(address, self.credentials.current()?).await.map_err(|(_, why)| why);
        }
        match ask(address, Arc::new(Credential::anonymous())).await {
            Err((Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), why)) => match self.credentials.current() {
                Ok(credential) if credential.verifies_servers() => {
                    ask(address, credential).await.map_err(|(_, why)| why)
                }
                _ => Err(format!("{why}. If that lasts, it wants a credential: give --kubeconfig")),
            },
            answer => answer.map_err(|(_, why)| why),
        }
    }
}

/// As the daemon does, it takes a name's lowest address, IPv4 first.
async fn resolve(name: &str) -> Result<IpAddr, String> {
    let found = timeout(DEADLINE, lookup_host((name, 0))).await.map_err(|_| "the resolver did not answer in time")?;
    let lowest = found.map_err(|error| error.to_string())?.map(|address| address.ip()).min();
    parse::unicast(&lowest.ok_or("it has no address")?.to_string())
}

/// The one that clients dial, which a balancer may have moved.
fn api_port(group: &GroupStatus) -> Option<u16> {
    group.balancer.as_ref().map(|balancer| balancer.port).or(group.api_port)
}

/// On its holder a VIP answers even if no router knows of it. A routed standby cannot tell who holds it.
fn holder(group: &GroupStatus) -> Result<(), String> {
    let Some(routing) = &group.routing else {
        let why = || group.waiting.clone().unwrap_or_else(|| "the election is under way".into());
        return group.holder.as_ref().map(drop).ok_or_else(why);
    };
    let is_announced = |vip| routing.sessions.iter().any(|session| session.announced.contains(vip));
    if group.role != Role::Holder || routing.table.is_some() || group.vips.iter().all(is_announced) {
        return Ok(());
    }
    let problems = group.problems.iter().map(|problem| format!(": {}", problem.message));
    Err(problems.take(1).fold("no router has been sent the route".into(), |why: String, more| why + &more))
}

/// Fails if nothing has the address. Otherwise, tells whether the port is open.
async fn try_connect(address: SocketAddr) -> Result<Result<(), String>, String> {
    let echo = async || ping(address.ip(), CONNECT_DEADLINE / 2).await;
    let why = match timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await {
        Ok(Ok(_)) => return Ok(Ok(())),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            return match echo().await {
                Ok(Echo::Rejected) => Err("a firewall rejects both connections and pings".into()),
                _ => Ok(Err("it refuses them".into())),
            };
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer from TCP port {}", address.port()),
    };
    match echo().await {
        Ok(Echo::Answered) => Ok(Err(format!("{why}, though it answers a ping. A firewall may be in the way"))),
        Ok(_) => Err(format!("{why}, and no answer to a ping")),
        Err(_) => Err(why),
    }
}

/// Each time on a new connection, which is what a move or a balancer affects.
async fn ask(address: SocketAddr, credential: Arc<Credential>) -> Result<(), (Option<StatusCode>, String)> {
    match timeout(DEADLINE, Api::new(Target::Address(address), credential).probe("/readyz")).await {
        Ok(Ok((StatusCode::OK, _))) => Ok(()),
        Ok(Ok((status, page))) => Err((Some(status), format!("/readyz {}", judge_page(status, &page).reason))),
        Ok(Err(error)) => Err((None, format!("the server {error}"))),
        Err(_) => Err((None, "the server did not answer in time".into())),
    }
}
