//! The holder's work for one address: it brings the gateway into line with the plan, and tells the Services how that went.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::Plan;
use crate::base::{Backoff, jitter, list_some};
use crate::http::dial::excerpt;
use crate::kubernetes::{Api, ApiError, Key, within};
use crate::services::cache::{Forward, ServiceEvent};
use crate::services::events;
use crate::services::service::PROXY_MODE;
use crate::services::shared::Shared;
use crate::services::writer::{field, service_path};
use crate::services::{Port, Protocol};
use crate::upnp::{Error, Gateway, Mapping, Transport};

/// A gateway that has restarted gets its ports back within this time.
const RENEW_EVERY: Duration = Duration::from_secs(60);
/// However often a Service is edited, the gateway is left alone for this long between two rounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const API_DEADLINE: Duration = Duration::from_secs(2);
const PORTS_NAMED: usize = 8;

pub struct Forwarder {
    shared: Arc<Shared>,
    turns: Arc<Semaphore>,
    address: IpAddr,
    link: Option<u32>,
    /// The one that answered in the last round.
    gateway: Option<Gateway>,
    /// The plan's former ports that are known to be closed.
    closed: BTreeSet<(Port, Instant)>,
    reports: BTreeMap<Key, Report>,
}

/// What one round did for one Service.
#[derive(Default)]
struct Outcome {
    open: Vec<Port>,
    failure: Option<String>,
    /// What the status is to show. It is `None` if the gateway did not say, and then the status stays as it is.
    external: Option<Vec<IpAddr>>,
}

/// What a Service has been told.
#[derive(Default)]
struct Report {
    last_round: Option<ServiceEvent>,
    posted: Option<ServiceEvent>,
    /// An entry that kube-vip wrote has the right address, but lacks vipd's mark.
    has_written_status: bool,
}

impl Forwarder {
    pub fn new(shared: Arc<Shared>, turns: Arc<Semaphore>, address: IpAddr, link: Option<u32>) -> Self {
        Self { shared, turns, address, link, gateway: None, closed: BTreeSet::new(), reports: BTreeMap::new() }
    }

    pub(super) async fn run(mut self, mut plans: watch::Receiver<Plan>) {
        let mut backoff = Backoff::new(Duration::from_secs(1), RENEW_EVERY);
        loop {
            let plan = plans.borrow_and_update().clone();
            let services = &plan.forwarding.services;
            let (outcomes, mut is_done) = self.ask_gateway(&plan).await;
            self.reports.retain(|key, _| services.iter().any(|service| service.key == *key));
            for (service, outcome) in services.iter().zip(outcomes) {
                is_done &= self.report(service, outcome).await;
            }
            let leases = services.iter().map(|it| it.request.lease_seconds).filter(|seconds| *seconds > 0);
            let mut pause =
                jitter(leases.map(|it| Duration::from_secs(it.into()) / 3).fold(RENEW_EVERY, Duration::min));
            match is_done {
                true => backoff.reset(),
                false => pause = pause.min(backoff.next_pause()),
            }
            sleep(SHORTEST_PAUSE).await;
            if timeout(pause.saturating_sub(SHORTEST_PAUSE), plans.changed()).await.is_ok() {
                backoff.reset();
            }
        }
    }

    /// Returns an outcome for each Service, and whether all former ports are closed.
    async fn ask_gateway(&mut self, Plan { forwarding, former }: &Plan) -> (Vec<Outcome>, bool) {
        let services = &forwarding.services;
        let for_all = |failure: Option<String>| {
            Vec::from_iter(services.iter().map(|_| Outcome { failure: failure.clone(), ..Outcome::default() }))
        };
        self.closed.retain(|(port, since)| former.get(port).is_some_and(|(_, latest)| latest == since));
        let has_work = self.closed.len() < former.len() || services.iter().any(|service| !service.ports.is_empty());
        let Some(link) = self.link.filter(|_| has_work) else {
            return (for_all(forwarding.obstacle.map(|why| format!("no port is forwarded, as {why}"))), true);
        };
        let turns = self.turns.clone();
        let _turn = turns.acquire().await;
        let round = async {
            let gateway = Gateway::find(self.address, link, self.gateway.take()).await?;
            self.close_former(&gateway, former).await?;
            let mut outcomes = Vec::new();
            for service in services {
                outcomes.push(open(&gateway, service).await?);
            }
            self.gateway = Some(gateway);
            Ok::<_, Error>(outcomes)
        };
        match round.await {
            Ok(outcomes) => (outcomes, true),
            Err(error) => (for_all(Some(format!("cannot forward ports to {}: {error}", self.address))), false),
        }
    }

    async fn close_former(&mut self, gateway: &Gateway, former: &BTreeMap<Port, (Key, Instant)>) -> Result<(), Error> {
        for (&port, (key, since)) in former {
            if self.closed.contains(&(port, *since)) {
                continue;
            }
            match gateway.close(mapping(key, port)).await {
                Ok(false) => {}
                Ok(true) => info!("the gateway no longer forwards {} to {} for {key}", name(&port), self.address),
                Err(error) if error.concerns_one_port() => warn!("cannot close {} of {key}: {error}", name(&port)),
                Err(error) => return Err(error),
            }
            self.closed.insert((port, *since));
        }
        Ok(())
    }

    /// Returns false if the next round should come soon.
    async fn report(&mut self, service: &Forward, Outcome { open, failure, external }: Outcome) -> bool {
        let (report, mut is_done) = (self.reports.entry(service.key.clone()).or_default(), failure.is_none());
        if let Some((api, external)) = self.shared.api().zip(external.as_ref())
            && service.writes_status
            && (service.request.shown != *external || !report.has_written_status)
        {
            report.has_written_status = within(API_DEADLINE, show(&api, service, external)).await.is_ok();
            is_done &= report.has_written_status;
        }
        let problems = Vec::from_iter(service.request.problem.iter().cloned().chain(failure));
        let event = if problems.is_empty() {
            let ports = list_some(&Vec::from_iter(open.iter().map(name)), PORTS_NAMED);
            let from = String::from_iter(external.iter().flatten().map(|address| format!(" from {address}")));
            let message = format!("the gateway forwards {ports}{from} to {}", self.address);
            (!open.is_empty()).then(|| ServiceEvent { is_warning: false, reason: "Forwarded".into(), message })
        } else {
            let message = excerpt(&problems.join("; "));
            Some(ServiceEvent { is_warning: true, reason: "NotForwarded".into(), message })
        };
        let is_repeated = std::mem::replace(&mut report.last_round, event.clone()) == event;
        match event.filter(|event| report.posted.as_ref() != Some(event)) {
            // One failure may be only a lost datagram, or a port that another node is just closing.
            Some(event) if event.is_warning && !is_repeated => return false,
            Some(event) => events::report(&self.shared, &service.key, report.posted.insert(event)).await,
            None => {}
        }
        is_done
    }
}

/// Fails only if the gateway has stopped working.
async fn open(gateway: &Gateway, service: &Forward) -> Result<Outcome, Error> {
    let mut outcome = Outcome::default();
    for &port in &service.ports {
        match gateway.open(mapping(&service.key, port), service.request.lease_seconds).await {
            Ok(()) => outcome.open.push(port),
            Err(error) if error.concerns_one_port() => {
                outcome.failure.get_or_insert(format!("cannot forward {}: {error}", name(&port)));
            }
            Err(error) => return Err(error),
        }
    }
    outcome.external =
        if outcome.open.is_empty() { Some(Vec::new()) } else { gateway.external_address.map(|it| vec![it]) };
    Ok(outcome)
}

/// Lists the gateway's address after the Service's own. Its mode keeps kube-proxy from capturing it on the nodes.
async fn show(api: &Api, Forward { key, request, .. }: &Forward, external: &[IpAddr]) -> Result<(), ApiError> {
    let path = service_path(key);
    let mut service = api.get(&path).await?;
    let ingress = field(field(field(&mut service, "status"), "loadBalancer"), "ingress");
    let is_among = |entry: &Value, addresses: &[IpAddr]| addresses.iter().any(|it| entry["ip"] == it.to_string());
    let entries = ingress.as_array().into_iter().flatten();
    let own = Vec::from_iter(entries.filter(|it| !is_among(it, &request.shown)).cloned());
    let Some(first) = own.first() else { return Ok(()) };
    let added = external.iter().filter(|address| !own.iter().any(|entry| is_among(entry, &[**address])));
    let added = added.map(|address| json!({ "ip": address, "ipMode": PROXY_MODE, "ports": first["ports"] }));
    let new = Value::from_iter(own.iter().cloned().chain(added));
    if std::mem::replace(ingress, new.clone()) != new {
        api.write(Method::PUT, &format!("{path}/status"), &service).await?;
    }
    Ok(())
}

fn mapping(service: &str, port: Port) -> Mapping<'_> {
    let transport = if port.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
    Mapping { transport, port: port.number, service }
}

fn name(port: &Port) -> String {
    format!("{} port {}", port.protocol.name(), port.number)
}
