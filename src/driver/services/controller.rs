//! The Services' task on the main thread. It waits for this instance's turn, and owns the cache.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::Plan;
use super::local_network::LocalNetworkWatcher;
use super::thread::Mail;
use crate::daemon::control::ServicesTurn;
use crate::driver::group::Mailbox;
use crate::election::assign::{NodeName, Place};
use crate::services::{self, Report, ServicesHandle, Update};

const REVIEW_LABELS_EVERY: Duration = Duration::from_secs(1);

pub enum Command {
    Apply(Box<Plan>),
    /// A spare has no report.
    Report {
        listed: bool,
        reply: oneshot::Sender<(Plan, Option<Report>)>,
    },
    MakeWay(oneshot::Sender<()>),
    Stop(oneshot::Sender<()>),
    Finish,

    // From the thread.
    Leading(bool),
    Placed(Vec<(IpAddr, Option<NodeName>)>),
    Company {
        own: IpAddr,
        peers: Vec<IpAddr>,
    },
}

/// What an instance tells the spare that takes over from it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Legacy {
    /// With it, the spare can keep the addresses even while no API server answers.
    pub realm: Option<u64>,
    pub drained: bool,
}

pub async fn run(
    mut plan: Plan,
    network: LocalNetworkWatcher,
    mailbox: Mailbox<Mail>,
    mut inbox: mpsc::UnboundedReceiver<Command>,
) {
    let mut waiting = std::pin::pin!(ServicesTurn::wait::<Legacy>());
    let (turn, legacy) = loop {
        tokio::select! {
            turn = &mut waiting => break turn,
            order = inbox.recv() => match order {
                Some(Command::Apply(new)) => plan = *new,
                Some(Command::Report { reply, .. }) => _ = reply.send((plan.clone(), None)),
                Some(Command::MakeWay(_)) => {}
                _ => return mailbox.post(Mail::StopInPlace(oneshot::channel().0)),
            },
        }
    };
    if let Some(Legacy { realm, drained }) = legacy {
        mailbox.post(Mail::Drain(drained));
        realm.into_iter().for_each(|realm| mailbox.post(Mail::Update(Update::Realm(realm))));
    }
    mailbox.post(Mail::Plan(Box::new(plan.clone())));
    let cache = Some(follow(&plan, Vec::new(), &network, &mailbox));
    let mut controller = Steward { plan, network, mailbox, turn, cache, legacy: Legacy::default() };
    let mut label_review = interval(REVIEW_LABELS_EVERY);
    label_review.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            order = inbox.recv() => match order {
                None | Some(Command::Finish) => break,
                Some(order) => controller.obey(order).await,
            },
            _ = label_review.tick(), if controller.plan.settings.labels_node => controller.report_held().await,
        }
    }
    controller.turn.pass_on(&controller.legacy).await;
}

struct Steward {
    plan: Plan,
    network: LocalNetworkWatcher,
    mailbox: Mailbox<Mail>,
    turn: ServicesTurn,
    /// `None` once stopped.
    cache: Option<ServicesHandle>,
    legacy: Legacy,
}

impl Steward {
    async fn obey(&mut self, order: Command) {
        let Some(cache) = &self.cache else { return };
        match order {
            Command::Apply(plan) => self.apply(*plan).await,
            Command::Report { listed, reply } => {
                let report = if listed { cache.report() } else { cache.summary() };
                let _ = reply.send((self.plan.clone(), Some(report)));
            }
            Command::MakeWay(_done) if self.turn.has_spare() => {
                self.cache = None;
                self.legacy = ask(&self.mailbox, Mail::StopInPlace).await;
            }
            Command::Stop(_done) => {
                self.legacy = ask(&self.mailbox, Mail::Stop).await;
                if let Some(cache) = self.cache.take() {
                    cache.stop().await;
                }
            }
            Command::MakeWay(_) | Command::Finish => {}
            Command::Leading(leading) => cache.set_leading(leading),
            Command::Placed(places) => places.into_iter().for_each(|(address, node)| cache.placed(address, node)),
            Command::Company { own, peers } => cache.set_addresses(&[own], &peers),
        }
    }

    async fn report_held(&self) {
        let Some(cache) = &self.cache else { return };
        let here = Place::On(self.plan.host.node_name.as_str().into());
        let places = ask(&self.mailbox, |reply| Mail::Snapshot { listed: true, reply }).await.places;
        cache.set_held(places.into_iter().filter(|(_, it)| it.0 == here).map(|(address, _)| address).collect());
    }

    async fn apply(&mut self, plan: Plan) {
        let old = std::mem::replace(&mut self.plan, plan.clone());
        let has_changed = (&old.settings, &old.host.node_name) != (&plan.settings, &plan.host.node_name);
        self.mailbox.post(Mail::Plan(Box::new(plan)));
        if has_changed {
            self.cache = None;
            let wanted = ask(&self.mailbox, Mail::Resync).await;
            self.cache = Some(follow(&self.plan, wanted, &self.network, &self.mailbox));
        }
    }
}

fn follow(
    plan: &Plan,
    already_wanted: Vec<IpAddr>,
    network: &LocalNetworkWatcher,
    mailbox: &Mailbox<Mail>,
) -> ServicesHandle {
    let mailbox = mailbox.clone();
    let tell = move |update| mailbox.post(Mail::Update(update));
    let network = network.subscribe(plan.settings.interface.clone().or(plan.settings.fallback_interface.clone()));
    services::start(&plan.settings, &plan.host.node_name, already_wanted, network, tell)
}

async fn ask<T: Default>(mailbox: &Mailbox<Mail>, mail: impl FnOnce(oneshot::Sender<T>) -> Mail) -> T {
    let (reply, answer) = oneshot::channel();
    mailbox.post(mail(reply));
    answer.await.unwrap_or_default()
}
