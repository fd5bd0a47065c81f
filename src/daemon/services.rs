//! Runs `--services`. A task waits until no other instance of the installation serves them, and then connects the
//! cache of the API's objects to the thread that announces the addresses.

use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tracing::{Instrument, error_span};

use super::peer_port;
use super::takeover::ServicesLock;
use crate::base::Task;
use crate::config;
use crate::driver::services::{self as driver, Handover, LocalNetworkWatcher, Mail, Notice, Plan, Snapshot};
use crate::driver::{Mailbox, SetupError, Shared};
use crate::election::assign::{Location, MoveRefusal};
use crate::net::egress;
use crate::services::{self, Report, ServicesHandle, Update};
use crate::status::{STUCK_AFTER, ServicesStatus};

const REVIEW_LABELS_EVERY: Duration = Duration::from_secs(1);

pub struct Services {
    installation: config::Installation,
    handle: Handle,
    controller: JoinHandle<()>,
}

impl Services {
    /// Starts, changes or stops the Services.
    pub async fn apply(
        running: &mut Option<Self>,
        wanted: Option<&config::Services>,
        shared: &Shared,
    ) -> Result<(), SetupError> {
        if let Some(services) = running.take_if(|it| wanted.is_none_or(|new| new.installation != it.installation)) {
            services.stop().await;
            services.finish().await;
        }
        let Some(settings) = wanted else { return Ok(()) };
        let plan = Plan { settings: settings.clone(), shared: shared.clone() };
        match running {
            Some(services) => _ = services.handle.commands.send(Command::Apply(Box::new(plan))),
            None => *running = Some(Self::start(plan)?),
        }
        Ok(())
    }

    fn start(plan: Plan) -> Result<Self, SetupError> {
        let (span, installation) = (error_span!("services"), plan.settings.installation);
        let (commands, inbox) = mpsc::unbounded_channel();
        let (notify, notices) = mpsc::unbounded_channel();
        let (mailbox, network) = driver::start(installation, notify, span.clone())?;
        let controller = tokio::spawn(run(plan, network, mailbox.clone(), inbox, notices).instrument(span));
        Ok(Self { installation, handle: Handle { commands, mailbox }, controller })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// If a spare waits, stops at once and leaves the addresses to it.
    pub async fn hand_over_in_place(&self) {
        self.handle.command(Command::HandOverInPlace).await;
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
            timeout(STUCK_AFTER, self.command(|reply| Command::Report { listed, reply })).await.ok()?
        else {
            return Some(ServicesStatus::default());
        };
        Some(ServicesStatus::new(&plan, snapshot, report))
    }

    pub fn drain(&self, drained: bool) {
        self.mailbox.post(Mail::Drain(drained));
    }

    pub fn rebalance(&self) {
        self.mailbox.post(Mail::Rebalance);
    }

    /// Asks the leader to move `address`. Returns `None` if the thread is stuck.
    pub async fn move_address(&self, address: IpAddr, to: Option<String>) -> Option<Result<(), MoveRefusal>> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.post(Mail::Move { address, to, reply });
        timeout(STUCK_AFTER, answer).await.ok()?.ok()
    }

    /// Returns `None` if the thread is stuck.
    pub async fn snapshot(&self, listed: bool) -> Option<Snapshot> {
        timeout(STUCK_AFTER, ask(&self.mailbox, |reply| Mail::Snapshot { listed, reply })).await.ok()
    }

    async fn command<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).ok()?;
        answer.await.ok()
    }
}

enum Command {
    Apply(Box<Plan>),
    /// A spare has no report.
    Report {
        listed: bool,
        reply: oneshot::Sender<(Plan, Option<Report>)>,
    },
    HandOverInPlace(oneshot::Sender<()>),
    Stop(oneshot::Sender<()>),
    Finish,
}

async fn run(
    mut plan: Plan,
    network: LocalNetworkWatcher,
    mailbox: Mailbox<Mail>,
    mut inbox: mpsc::UnboundedReceiver<Command>,
    mut notices: mpsc::UnboundedReceiver<Notice>,
) {
    let mut waiting = std::pin::pin!(ServicesLock::wait::<Handover>(plan.settings.installation));
    let (lock, handover) = loop {
        tokio::select! {
            lock = &mut waiting => break lock,
            command = inbox.recv() => match command {
                Some(Command::Apply(new)) => plan = *new,
                Some(Command::Report { reply, .. }) => _ = reply.send((plan.clone(), None)),
                Some(Command::HandOverInPlace(_)) => {}
                _ => return mailbox.post(Mail::StopInPlace(oneshot::channel().0)),
            },
        }
    };
    if let Some(Handover { realm, drained, .. }) = handover {
        mailbox.post(Mail::Drain(drained));
        realm.into_iter().for_each(|realm| mailbox.post(Mail::Update(Update::Realm(realm))));
    }
    mailbox.post(Mail::Plan(Box::new(plan.clone())));
    let cache = Some(start_cache(&plan, Vec::new(), &network, &mailbox));
    let port_watch = watch_port(&plan, &mailbox);
    let mut tunnels = plan.shared.tunnels.watch();
    let mut controller =
        Controller { plan, network, mailbox, lock, cache, _port_watch: port_watch, handover: Handover::default() };
    let mut label_review = interval(REVIEW_LABELS_EVERY);
    label_review.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            command = inbox.recv() => match command {
                None | Some(Command::Finish) => break,
                Some(command) => controller.run_command(command).await,
            },
            Ok(()) = tunnels.changed() => controller.tell_cache_of_tunnels(),
            Some(notice) = notices.recv() => controller.tell_cache(notice),
            _ = label_review.tick(), if controller.plan.settings.labels_node => controller.report_held().await,
        }
    }
    controller.lock.release(&controller.handover).await;
    if controller.handover.egress_lingers {
        sleep(egress::LINGER).await;
    }
}

struct Controller {
    plan: Plan,
    network: LocalNetworkWatcher,
    mailbox: Mailbox<Mail>,
    lock: ServicesLock,
    /// `None` once stopped.
    cache: Option<ServicesHandle>,
    _port_watch: Task,
    handover: Handover,
}

impl Controller {
    async fn run_command(&mut self, command: Command) {
        let Some(cache) = &self.cache else { return };
        match command {
            Command::Apply(plan) => self.apply(*plan).await,
            Command::Report { listed, reply } => {
                let report = if listed { cache.report() } else { cache.summary() };
                let _ = reply.send((self.plan.clone(), Some(report)));
            }
            Command::HandOverInPlace(_done) if self.lock.has_spare() => {
                self.cache = None;
                self.handover = ask(&self.mailbox, Mail::StopInPlace).await;
            }
            Command::Stop(_done) => {
                self.handover = ask(&self.mailbox, Mail::Stop).await;
                if let Some(cache) = self.cache.take() {
                    cache.stop().await;
                }
            }
            Command::HandOverInPlace(_) | Command::Finish => {}
        }
    }

    fn tell_cache(&self, notice: Notice) {
        let Some(cache) = &self.cache else { return };
        match notice {
            Notice::Leading(leading) => cache.set_leading(leading),
            Notice::Attached(attachment) => cache.set_attachment(attachment),
            Notice::Observed(observations) => cache.observe(observations),
            Notice::Peers { own, peers } => cache.set_addresses(&[own], &peers),
        }
    }

    fn tell_cache_of_tunnels(&self) {
        self.cache.iter().for_each(|cache| tell_of_tunnels(cache, &self.plan));
    }

    async fn report_held(&self) {
        let Some(cache) = &self.cache else { return };
        let here = Location::On(self.plan.shared.node_name.as_str().into());
        let places = ask(&self.mailbox, |reply| Mail::Snapshot { listed: true, reply }).await.places;
        cache.set_held(places.into_iter().filter(|(_, it)| it.0 == here).map(|(address, _)| address).collect());
    }

    async fn apply(&mut self, plan: Plan) {
        let old = std::mem::replace(&mut self.plan, plan.clone());
        let has_changed = (&old.settings, &old.shared.node_name) != (&plan.settings, &plan.shared.node_name);
        self._port_watch = watch_port(&plan, &self.mailbox);
        self.mailbox.post(Mail::Plan(Box::new(plan)));
        if has_changed {
            self.cache = None;
            let wanted = ask(&self.mailbox, Mail::Resync).await;
            self.cache = Some(start_cache(&self.plan, wanted, &self.network, &self.mailbox));
        }
    }
}

fn watch_port(plan: &Plan, mailbox: &Mailbox<Mail>) -> Task {
    Task::spawn(peer_port::make_way(plan.shared.clone(), mailbox.clone()))
}

fn start_cache(
    plan: &Plan,
    already_wanted: Vec<IpAddr>,
    network: &LocalNetworkWatcher,
    mailbox: &Mailbox<Mail>,
) -> ServicesHandle {
    let mailbox = mailbox.clone();
    let tell = move |update| mailbox.post(Mail::Update(update));
    let network = network.subscribe(plan.settings.interface.clone().or(plan.settings.fallback_interface.clone()));
    let cache = services::start(&plan.settings, &plan.shared.node_name, already_wanted, network, tell);
    tell_of_tunnels(&cache, plan);
    cache
}

fn tell_of_tunnels(cache: &ServicesHandle, plan: &Plan) {
    cache.set_missing_tunnels(&plan.shared.tunnels.report().missing);
}

/// A thread that has stopped is not stuck, so its answer is the default.
async fn ask<T: Default>(mailbox: &Mailbox<Mail>, mail: impl FnOnce(oneshot::Sender<T>) -> Mail) -> T {
    let (reply, answer) = oneshot::channel();
    mailbox.post(mail(reply));
    answer.await.unwrap_or_default()
}
