//! The Services' task on the main thread. It waits for this instance's turn, and owns the catalogue.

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

pub enum Order {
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
    Dealing(bool),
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
    mut inbox: mpsc::UnboundedReceiver<Order>,
) {
    let mut waiting = std::pin::pin!(ServicesTurn::wait::<Legacy>());
    let (turn, legacy) = loop {
        tokio::select! {
            turn = &mut waiting => break turn,
            order = inbox.recv() => match order {
                Some(Order::Apply(new)) => plan = *new,
                Some(Order::Report { reply, .. }) => _ = reply.send((plan.clone(), None)),
                Some(Order::MakeWay(_)) => {}
                _ => return mailbox.post(Mail::StopInPlace(oneshot::channel().0)),
            },
        }
    };
    if let Some(Legacy { realm, drained }) = legacy {
        mailbox.post(Mail::Drain(drained));
        realm.into_iter().for_each(|realm| mailbox.post(Mail::Update(Update::Realm(realm))));
    }
    mailbox.post(Mail::Plan(Box::new(plan.clone())));
    let catalogue = Some(follow(&plan, Vec::new(), &network, &mailbox));
    let mut steward = Steward { plan, network, mailbox, turn, catalogue, legacy: Legacy::default() };
    let mut label_review = interval(REVIEW_LABELS_EVERY);
    label_review.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            order = inbox.recv() => match order {
                None | Some(Order::Finish) => break,
                Some(order) => steward.obey(order).await,
            },
            _ = label_review.tick(), if steward.plan.settings.labels_node => steward.report_held().await,
        }
    }
    steward.turn.pass_on(&steward.legacy).await;
}

struct Steward {
    plan: Plan,
    network: LocalNetworkWatcher,
    mailbox: Mailbox<Mail>,
    turn: ServicesTurn,
    /// `None` once stopped.
    catalogue: Option<ServicesHandle>,
    legacy: Legacy,
}

impl Steward {
    async fn obey(&mut self, order: Order) {
        let Some(catalogue) = &self.catalogue else { return };
        match order {
            Order::Apply(plan) => self.apply(*plan).await,
            Order::Report { listed, reply } => {
                let report = if listed { catalogue.report() } else { catalogue.summary() };
                let _ = reply.send((self.plan.clone(), Some(report)));
            }
            Order::MakeWay(_done) if self.turn.has_spare() => {
                self.catalogue = None;
                self.legacy = ask(&self.mailbox, Mail::StopInPlace).await;
            }
            Order::Stop(_done) => {
                self.legacy = ask(&self.mailbox, Mail::Stop).await;
                if let Some(catalogue) = self.catalogue.take() {
                    catalogue.stop().await;
                }
            }
            Order::MakeWay(_) | Order::Finish => {}
            Order::Dealing(dealing) => catalogue.set_dealing(dealing),
            Order::Placed(places) => places.into_iter().for_each(|(address, node)| catalogue.placed(address, node)),
            Order::Company { own, peers } => catalogue.set_addresses(&[own], &peers),
        }
    }

    async fn report_held(&self) {
        let Some(catalogue) = &self.catalogue else { return };
        let here = Place::On(self.plan.host.node_name.as_str().into());
        let places = ask(&self.mailbox, |reply| Mail::Snapshot { listed: true, reply }).await.places;
        catalogue.set_held(places.into_iter().filter(|(_, it)| it.0 == here).map(|(address, _)| address).collect());
    }

    async fn apply(&mut self, plan: Plan) {
        let old = std::mem::replace(&mut self.plan, plan.clone());
        let has_changed = (&old.settings, &old.host.node_name) != (&plan.settings, &plan.host.node_name);
        self.mailbox.post(Mail::Plan(Box::new(plan)));
        if has_changed {
            self.catalogue = None;
            let wanted = ask(&self.mailbox, Mail::Retell).await;
            self.catalogue = Some(follow(&self.plan, wanted, &self.network, &self.mailbox));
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
