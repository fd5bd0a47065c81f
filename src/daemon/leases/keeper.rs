//! Keeps one lease: finds what to start from, checks a new address on the link, and stays in step with the other nodes.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use tracing::{info, warn};

use super::saved;
use crate::base::{Family, lock};
use crate::config::dhcp::Dhcp;
use crate::config::{Group, Settings};
use crate::daemon::in_use::find_user;
use crate::dhcp::peers::{News, Peers};
use crate::dhcp::{Client, Clients, Identity, Lease, Start, State};
use crate::net::udp::Keyring;

const ASK_PEERS_EVERY: Duration = Duration::from_secs(2);
/// The DHCP server is often the DNS server too, and may be down.
const LOOKUP_WAIT: Duration = Duration::from_secs(2);
/// The least time between two answers to other nodes, and between two exchanges with the server that they cause.
const ANSWER_GAP: Duration = Duration::from_millis(100);
const CONFIRM_GAP: Duration = Duration::from_secs(1);
/// Each node rounds the end of a lease to a second.
const ROUNDING: u64 = 2;
/// A host that answers for every address must not make vipd decline the server's whole pool.
const MAX_DECLINES: u8 = 3;

/// All the settings that one lease depends on.
#[derive(PartialEq, Eq)]
pub struct Plan {
    pub group: Group,
    pub dhcp: Dhcp,
    pub identity: Identity,
    pub file: PathBuf,
    fixed_vips: Vec<IpAddr>,
}

impl Plan {
    pub fn all(settings: &Settings) -> impl Iterator<Item = Self> {
        let groups = settings.dhcp_groups.iter().filter_map(|group| Some((group, group.dhcp.as_ref()?)));
        groups.flat_map(move |(group, dhcp)| {
            dhcp.families.iter().map(move |&family| Self {
                group: group.clone(),
                dhcp: dhcp.clone(),
                identity: Identity::of_kube_vip(family, &dhcp.host_name, None),
                file: settings.state_directory.join(format!("dhcp-{}-{family}.json", dhcp.host_name)),
                fixed_vips: settings.groups.iter().flat_map(|group| group.election.vips.clone()).collect(),
            })
        })
    }

    pub fn start_client(self: &Arc<Self>, clients: &Mutex<Clients>, start: Start) -> Client {
        let plan = self.clone();
        let accepts =
            move |address| !plan.fixed_vips.contains(&address) && !plan.group.election.peers.contains(&address);
        lock(clients).start(self.group.interface.as_deref(), self.identity.clone(), start, accepts)
    }

    pub fn peers(&self, keys: Keyring) -> Peers {
        Peers::new(self.group.interface.as_deref(), &self.identity, keys)
    }

    /// The address of `--dhcp-request`.
    async fn requested(&self) -> Option<IpAddr> {
        for text in &self.dhcp.requested {
            let answers = timeout(LOOKUP_WAIT, lookup_host((text.as_str(), 0))).await.ok().and_then(Result::ok);
            let addresses = answers.into_iter().flatten().map(|answer| answer.ip());
            if let Some(address) = addresses.filter(|address| Family::of(*address) == self.identity.family).min() {
                return Some(address);
            }
        }
        None
    }
}

pub struct Keeper {
    plan: Arc<Plan>,
    clients: Arc<Mutex<Clients>>,
    client: Client,
    peers: Peers,
    published: watch::Sender<State>,
    changed: Arc<Notify>,
    /// Whoever answers for this address is no stranger: another node, or a kube-vip that has yet to be replaced.
    known: Option<IpAddr>,
    declines_left: u8,
    /// The server has ended its lease early. A node that still has it has yet to learn that.
    refused: Option<IpAddr>,
    /// The last address that another node had in place of this one's. The server is asked about each only once.
    rival: Option<IpAddr>,
    next_answer: Instant,
    next_confirmation: Instant,
}

impl Keeper {
    /// `published` begins with the lease that was in force before a reload, if any.
    pub async fn run(
        plan: Arc<Plan>,
        clients: Arc<Mutex<Clients>>,
        keys: Keyring,
        published: watch::Sender<State>,
        changed: Arc<Notify>,
    ) {
        let (mut peers, inherited) = (plan.peers(keys), published.borrow().lease.clone());
        let lease = match peers.ask().await.or(inherited) {
            Some(lease) => Some(lease),
            None => saved::read(plan.file.clone()).await,
        };
        let (start, known) = match lease {
            Some(lease) if lease.is_usable() => (Start::Resuming(lease.clone()), Some(lease.address)),
            expired => {
                let requested = plan.requested().await;
                (requested.or(expired.map(|lease| lease.address)).map_or(Start::Fresh, Start::Wanting), requested)
            }
        };
        // If the requested name does not resolve, any address may be the one that is expected to be in use.
        let declines_left = if known.is_none() && !plan.dhcp.requested.is_empty() { 0 } else { MAX_DECLINES };
        let (client, now) = (plan.start_client(&clients, start), Instant::now());
        Self {
            plan,
            clients,
            client,
            peers,
            published,
            changed,
            known,
            declines_left,
            refused: None,
            rival: None,
            next_answer: now,
            next_confirmation: now,
        }
        .keep()
        .await;
    }

    async fn keep(mut self) {
        let mut ticks = interval(ASK_PEERS_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.follow(self.client.state()).await;
        loop {
            let needs_help = self.needs_help();
            tokio::select! {
                state = self.client.changed() => self.follow(state).await,
                news = self.peers.hear() => self.hear(news),
                _ = ticks.tick(), if needs_help => self.peers.tell(&News::Asking),
            }
        }
    }

    fn needs_help(&self) -> bool {
        let state = self.published.borrow();
        state.lease.is_none() || state.problem.is_some()
    }

    async fn follow(&mut self, state: State) {
        if let Some(address) = address_of(&state).filter(|address| Some(*address) != self.known) {
            if self.declines_left > 0 && self.is_a_strangers(address).await {
                self.declines_left -= 1;
                return self.client.decline();
            }
            (self.known, self.declines_left) = (Some(address), MAX_DECLINES);
        }
        self.publish(state);
    }

    async fn is_a_strangers(&mut self, address: IpAddr) -> bool {
        let Ok(Some(mac)) = find_user(&self.plan.group.with_addresses(&[address]), address, None).await else {
            return false;
        };
        // Another node may have started at the same moment, and be quicker.
        let is_a_strangers = self.peers.ask().await.is_none_or(|lease| lease.address != address);
        if is_a_strangers {
            warn!("the DHCP server has leased {address}, but {mac} answers for it");
        }
        is_a_strangers
    }

    fn publish(&mut self, state: State) {
        let old = self.published.send_replace(state.clone());
        if state.lease != old.lease {
            self.peers.tell(&state.lease.as_ref().map_or(News::Lost, News::of));
        }
        if address_of(&state) != address_of(&old) {
            self.refused = old.lease.filter(|lease| lease.time_left().as_secs() > ROUNDING).map(|lease| lease.address);
            self.changed.notify_one();
            state.lease.iter().for_each(|it| info!("leased {} by DHCP for {} s", it.address, it.time_left().as_secs()));
        }
        match (&state.problem, &state.lease) {
            (problem, _) if *problem == old.problem => {}
            (Some(why), Some(lease)) => warn!("cannot renew the DHCP lease of {}: {why}", lease.address),
            (Some(why), None) => warn!("no DHCP lease for {}: {why}", self.plan.identity.family),
            (None, _) => {}
        }
    }

    fn hear(&mut self, news: News) {
        let (own, now) = (self.published.borrow().lease.clone(), Instant::now());
        match (news, own) {
            (News::Asking, Some(own)) if now >= self.next_answer => {
                self.next_answer = now + ANSWER_GAP;
                self.peers.tell(&News::of(&own));
            }
            (News::Lost, Some(_)) => _ = self.confirm(now),
            (news, own) => match (news.lease(), own) {
                (Some(theirs), None) if Some(theirs.address) != self.refused => self.adopt(theirs),
                (Some(theirs), Some(own)) if theirs.address != own.address => {
                    let is_new = self.rival != Some(theirs.address);
                    if is_new && self.confirm(now) {
                        self.rival = Some(theirs.address);
                    }
                }
                (Some(theirs), Some(own))
                    if self.needs_help() && theirs.expires > own.expires.saturating_add(ROUNDING) =>
                {
                    self.adopt(theirs);
                }
                _ => {}
            },
        }
    }

    /// Returns whether it was not too soon after the last time.
    fn confirm(&mut self, now: Instant) -> bool {
        let is_time = now >= self.next_confirmation;
        if is_time {
            self.next_confirmation = now + CONFIRM_GAP;
            self.client.confirm();
        }
        is_time
    }

    /// The server still has the last word, as the lease is renewed at once.
    fn adopt(&mut self, lease: Lease) {
        let client = self.plan.start_client(&self.clients, Start::Resuming(lease));
        let state = client.state();
        if state.lease.is_some() {
            (self.client, self.known) = (client, address_of(&state));
            self.publish(state);
        }
    }
}

fn address_of(state: &State) -> Option<IpAddr> {
    state.lease.as_ref().map(|lease| lease.address)
}
