//! The part that runs `--services`. [`Services`] is the way in.
//!
//! ```text
//!  main thread                                  the Services' thread
//!  cache ───────── updates ─────────────▶  ┌─────────┐ ◀──▶ on_link: the election, addresses, frames and datagrams
//!  controller   ◀──────── notices ──────────────  │ thread  │      or
//!  Handle    ── drain, rebalance, snapshot ─▶  └─────────┘ ◀──▶ routed: addresses, and BGP or a routing table
//! ```

mod controller;
mod filter;
mod journal;
mod local_network;
mod metrics;
mod on_link;
mod routed;
pub mod status;
mod thread;

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, error_span};

use self::controller::Command;
use self::local_network::LocalNetworkWatcher;
use self::status::ServicesStatus;
use self::thread::{Mail, Snapshot};
use super::group::SetupError;
use super::group::{Mailbox, Shared};
use crate::config;
use crate::election::assign::View;
use crate::net::{self, RoutedAddresses};

/// How long the thread may take to answer before it counts as stuck.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a command waits for addresses to move. Its caller waits for longer.
const MOVES_WITHIN: Duration = Duration::from_secs(15);

/// Checks that Services can be served on this node, and changes nothing.
pub fn verify(settings: &config::Services) -> Result<(), SetupError> {
    let interface = settings.interface.clone();
    let links = net::Settings { vips: Vec::new(), interface, peers: Vec::new(), ignore_macs: Vec::new() };
    Ok(if settings.announcer.is_some() { RoutedAddresses::open(links).map(drop) } else { net::verify(&links) }?)
}

/// All that the Services run with.
#[derive(Clone)]
struct Plan {
    settings: config::Services,
    host: Shared,
}

pub struct Services {
    handle: Handle,
    controller: JoinHandle<()>,
}

impl Services {
    /// Starts, changes or stops the part.
    pub async fn apply(
        running: &mut Option<Self>,
        wanted: Option<&config::Services>,
        host: &Shared,
    ) -> Result<(), SetupError> {
        let Some(settings) = wanted else {
            if let Some(services) = running.take() {
                services.stop().await;
                services.finish().await;
            }
            return Ok(());
        };
        verify(settings)?;
        let plan = Plan { settings: settings.clone(), host: host.clone() };
        match running {
            Some(services) => _ = services.handle.commands.send(Command::Apply(Box::new(plan))),
            None => *running = Some(Self::start(plan)?),
        }
        Ok(())
    }

    fn start(plan: Plan) -> Result<Self, SetupError> {
        let span = error_span!("services");
        let (commands, inbox) = mpsc::unbounded_channel();
        let network = LocalNetworkWatcher::start()?;
        let mailbox = thread::start(commands.clone(), span.clone())?;
        let controller = tokio::spawn(controller::run(plan, network, mailbox.clone(), inbox).instrument(span));
        Ok(Self { handle: Handle { commands, mailbox }, controller })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// If a spare waits, stops at once and leaves the addresses to it.
    pub async fn make_way(&self) {
        self.handle.command(Command::MakeWay).await;
    }

    /// Hands the addresses to other nodes, unless they were left to a spare.
    pub async fn stop(&self) {
        self.handle.command(Command::Stop).await;
    }

    /// Lets a spare begin. It must find the peer port free, so the groups stop first.
    pub async fn finish(self) {
        let _ = self.handle.commands.send(Command::Finish);
        let _ = self.controller.await;
    }
}

#[derive(Clone)]
pub struct Handle {
    commands: mpsc::UnboundedSender<Command>,
    mailbox: Mailbox<Mail>,
}

impl Handle {
    /// Lists the Services only if `listed`. `None` if the thread is stuck.
    pub async fn status(&self, listed: bool) -> Option<ServicesStatus> {
        let snapshot = self.snapshot(listed).await?;
        let Some((plan, report)) =
            timeout(PATIENCE, self.command(|reply| Command::Report { listed, reply })).await.ok()?
        else {
            return Some(ServicesStatus::default());
        };
        Some(ServicesStatus::new(&plan, snapshot, report))
    }

    /// Returns once the addresses that can leave have left. A spare has nothing to say.
    pub async fn drain(&self, drained: bool) -> Option<Result<String, String>> {
        if self.is_a_spare().await { None } else { Some(self.set_drained(drained).await) }
    }

    /// Returns once the addresses are spread evenly. A spare has nothing to say.
    pub async fn rebalance(&self) -> Option<Result<String, String>> {
        if self.is_a_spare().await { None } else { Some(self.spread().await) }
    }

    async fn is_a_spare(&self) -> bool {
        self.status(false).await.is_some_and(|status| status.spare)
    }

    async fn set_drained(&self, drained: bool) -> Result<String, String> {
        self.mailbox.post(Mail::Drain(drained));
        let before = self.snapshot(false).await.ok_or_else(stuck)?;
        match (drained, before.view) {
            (false, None) => Ok("Services: no longer drained".into()),
            (false, Some(_)) => {
                Ok("Services: no longer drained. `vipd move --rebalance` gives this node its share".into())
            }
            (true, None) => Ok("Services: drained, so this node announces none".into()),
            (true, Some(view)) if view.held > 0 && (view.leader.is_none() || view.mute) => Err(no_leader()),
            (true, Some(_)) => match self.settle(|view| view.held == 0).await?.held {
                0 => Ok("Services: drained, and this node holds no address".into()),
                held => {
                    Ok(format!("Services: drained, but this node keeps {}, which no other can take", addresses(held)))
                }
            },
        }
    }

    async fn spread(&self) -> Result<String, String> {
        let before = self.snapshot(false).await.ok_or_else(stuck)?;
        match before.view {
            None if before.routing.is_some() => {
                return Err(
                    "there is nothing to rebalance\n  Every eligible node announces each routed Service.".into()
                );
            }
            Some(View { leader: Some(_), mute: false, .. }) => self.mailbox.post(Mail::Rebalance),
            _ => return Err(no_leader()),
        }
        let members = self.settle(|_| true).await?.members;
        let shares = || members.iter().map(|member| member.share);
        let (least, most) = (shares().min().unwrap_or(0), shares().max().unwrap_or(0));
        let each = if least == most { most.to_string() } else { format!("{least} to {most}") };
        Ok(format!("rebalanced {}: each node has {each}", addresses(shares().sum())))
    }

    /// Waits until nothing is on its way, and either that is as `hoped` or it has been so for a while.
    async fn settle(&self, hoped: impl Fn(&View) -> bool) -> Result<View, String> {
        const AT_REST_FOR: Duration = Duration::from_secs(2);
        let (began, mut changed, mut held) = (Instant::now(), Instant::now(), None);
        while began.elapsed() < MOVES_WITHIN {
            let view = self.snapshot(false).await.ok_or_else(stuck)?.view.ok_or_else(no_leader)?;
            if held.replace(view.held) != Some(view.held) || !view.settled {
                changed = Instant::now();
            }
            if view.settled && (hoped(&view) || changed.elapsed() > AT_REST_FOR) {
                return Ok(view);
            }
            sleep(Duration::from_millis(20)).await;
        }
        Err("the Services' addresses are still moving\n  Follow them with: vipd status --watch".into())
    }

    async fn snapshot(&self, listed: bool) -> Option<Snapshot> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.post(Mail::Snapshot { listed, reply });
        // A thread that has stopped is not stuck.
        timeout(PATIENCE, answer).await.ok().map(Result::unwrap_or_default)
    }

    async fn command<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(order(reply)).ok()?;
        answer.await.ok()
    }
}

fn stuck() -> String {
    "the Services' thread is stuck\n  Restart the daemon.".into()
}

fn no_leader() -> String {
    "this node is not in touch with one that deals out the Services' addresses\n  See why with: vipd status".into()
}

pub fn addresses(count: usize) -> String {
    if count == 1 { "1 address".into() } else { format!("{count} addresses") }
}
