//! An etcd election, shared with kube-vip's.
//!
//! Standbys do not queue. A successor writes its own name and etcd lease into the leading key, which keeps the
//! key's position at the head, so a kube-vip that is queued behind it is not woken by a move between vipd nodes.
//!
//! The holder writes once, and then only renews its etcd lease. So an election at rest adds nothing to etcd's history.

mod connect;
mod keys;
mod renewals;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, EventType, GetOptions, KeyValue, PutOptions, ResponseHeader, Txn, TxnOp, WatchOptions,
};
use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, sleep};

use super::backend::{Backend, Changes, Claim, Entry, Failure, Server};
use super::state::SharedState;
use crate::base::lock;
use crate::config;
use crate::election::Owner;
use crate::http::dial::host_of;
use keys::{Keys, Name, Stored};
use renewals::{Renewals, Sample};

/// How often a standby asks how long the holder's lease has left. It must see a renewal before that is 1 s late.
const SAMPLE_EVERY: Duration = Duration::from_millis(500);

pub struct Etcd {
    members: Vec<Member>,
    common: Arc<Common>,
    shared: Arc<SharedState>,
}

struct Common {
    settings: config::Etcd,
    election: Name,
    node_name: String,
    /// The etcd lease that this node's key is attached to, and its time to live.
    lease: Mutex<Option<(i64, i32)>>,
    renewals: Mutex<Renewals>,
}

impl Etcd {
    pub fn new(settings: &config::Etcd, election: &str, node_name: &str, shared: Arc<SharedState>) -> Self {
        let (settings, election, node_name) = (settings.clone(), Name(election.to_owned()), node_name.to_owned());
        let (lease, renewals) = Default::default();
        let common = Arc::new(Common { settings, election, node_name, lease, renewals });
        let member = |url: &String| Member { url: url.clone(), client: Arc::default(), common: common.clone() };
        Self { members: common.settings.endpoints.iter().map(member).collect(), common, shared }
    }
}

impl Backend for Etcd {
    type Server = Member;

    fn name(&self) -> String {
        self.common.election.0.clone()
    }

    fn servers(&mut self) -> Result<Vec<Member>, String> {
        let vips = self.shared.lock().addresses.vips.clone();
        let address = |url: &str| host_of(&url.parse().ok()?).parse().ok();
        let usable = |member: &&Member| address(&member.url).is_none_or(|address| !vips.contains(&address));
        Ok(self.members.iter().filter(usable).cloned().collect())
    }
}

/// Each member has a client of its own. One client would spread its calls over them all, dead or alive.
#[derive(Clone)]
pub struct Member {
    url: String,
    client: Arc<Mutex<Option<Client>>>,
    common: Arc<Common>,
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        self.url == other.url
    }
}

impl fmt::Display for Member {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.url)
    }
}

impl Member {
    async fn client(&self) -> Result<Client, Failure> {
        if let Some(client) = &*lock(&self.client) {
            return Ok(client.clone());
        }
        let client = connect::connect(&self.url, &self.common.settings).await?;
        *lock(&self.client) = Some(client.clone());
        Ok(client)
    }

    fn entry(&self, keys: Keys, as_of: u64) -> Entry<Keys> {
        let mut entry = keys.interpret(&self.common.election, &self.common.node_name, as_of);
        if let Owner::Vipd(_) = entry.owner {
            entry.renewal = entry.renewal.wrapping_add(lock(&self.common.renewals).count);
        }
        entry
    }

    async fn get(&self) -> Result<Entry<Keys>, Failure> {
        let name = &self.common.election;
        let range = self.client().await?.get(name.mark(), Some(GetOptions::new().with_range(name.end()))).await?;
        Ok(self.entry(Keys(range.kvs().iter().map(stored).collect()), revision(range.header())))
    }

    /// How long the leading key has left, if it is another vipd's and its lease is alive.
    async fn sample(&self, entry: &Entry<Keys>) -> Result<Option<Sample>, Failure> {
        let lease = entry.basis.leader(&self.common.election).map_or(0, |(_, leader)| leader.lease);
        let is_own = lock(&self.common.lease).is_some_and(|(own, _)| own == lease);
        if lease == 0 || is_own || !matches!(entry.owner, Owner::Vipd(_)) {
            return Ok(None);
        }
        let (mut client, asked) = (self.client().await?, Instant::now());
        let seconds_left = u32::try_from(client.lease_time_to_live(lease, None).await?.ttl()).ok();
        Ok(seconds_left.map(|seconds_left| Sample { lease, asked, answered: Instant::now(), seconds_left }))
    }

    /// Whether another vipd has renewed the leading key since the last look.
    async fn is_renewed(&self, entry: &Entry<Keys>) -> Result<bool, Failure> {
        let sample = self.sample(entry).await?;
        Ok(sample.is_some_and(|sample| lock(&self.common.renewals).observe(sample)))
    }

    /// A failure counts as no renewal, upon which the driver reads and finds out why.
    async fn until_renewed(&self, entry: &Entry<Keys>) {
        loop {
            sleep(SAMPLE_EVERY).await;
            if let Ok(true) = self.is_renewed(entry).await {
                return;
            }
        }
    }

    /// After this node has renewed its lease, checks with a quorum of etcd that its key still leads.
    async fn confirm_renewal(&self, over: &Entry<Keys>) -> Result<Entry<Keys>, Failure> {
        lock(&self.common.renewals).count += 1;
        let entry = self.get().await?;
        if (entry.written, entry.owner) == (over.written, over.owner) { Ok(entry) } else { Err(Failure::Conflict) }
    }

    /// Renews this node's etcd lease, or gets a new one.
    async fn live_lease(&self, client: &mut Client, seconds: i32) -> Result<i64, Failure> {
        let known = *lock(&self.common.lease);
        if let Some((id, _)) = known.filter(|(_, granted)| *granted == seconds) {
            // Opening the stream sends one renewal, and waits for its reply.
            match client.lease_keep_alive(id).await {
                Ok(_) => return Ok(id),
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let id = client.lease_grant(seconds.into(), None).await?.id();
        *lock(&self.common.lease) = Some((id, seconds));
        Ok(id)
    }
}

impl Server for Member {
    type Basis = Keys;

    fn disconnect(&self) {
        *lock(&self.client) = None;
    }

    async fn read(&self) -> Result<Entry<Keys>, Failure> {
        let entry = self.get().await?;
        self.is_renewed(&entry).await?;
        Ok(self.entry(entry.basis, entry.as_of))
    }

    async fn watch(&self) -> Result<Changes<Keys>, Failure> {
        let name = &self.common.election;
        let first = self.read().await?;
        let options = WatchOptions::new().with_range(name.end()).with_start_revision(first.as_of.cast_signed() + 1);
        let responses = self.client().await?.watch(name.mark(), Some(options)).await?;
        let start = (self.clone(), responses, first.clone());
        let changes = stream::unfold(start, move |(member, mut responses, last)| async move {
            let (mut keys, mut as_of) = (last.basis.clone(), None);
            while as_of.is_none() {
                let response = tokio::select! {
                    response = responses.message() => response.ok()?.filter(|response| !response.canceled())?,
                    () = member.until_renewed(&last) => break,
                };
                for event in response.events() {
                    let (key, value) = stored(event.kv()?);
                    as_of = Some(value.written);
                    match event.event_type() {
                        EventType::Put => keys.0.insert(key, value),
                        EventType::Delete => keys.0.remove(&key),
                    };
                }
            }
            let entry = member.entry(keys, as_of.unwrap_or(last.as_of));
            Some((entry.clone(), (member, responses, entry)))
        });
        Ok(stream::iter([first]).chain(changes).boxed())
    }

    async fn write(&self, over: &Entry<Keys>, claim: Option<Claim>) -> Result<Entry<Keys>, Failure> {
        let name = &self.common.election;
        let leader = over.basis.leader(name);
        let waits_for_expiry = self.common.settings.waits_for_expiry;
        let mark = keys::mark_value(claim, over.term, waits_for_expiry);
        let mut client = self.client().await?;
        let change = match (claim, over.owner, leader) {
            (Some(claim), owner, _) if owner != Owner::Foreign => {
                let is_mine = owner == Owner::Vipd(claim.address);
                // The comparison below cannot notice that the other node has just renewed its lease.
                if waits_for_expiry && !is_mine && self.sample(over).await?.is_some() {
                    return Err(Failure::Conflict);
                }
                let lease = self.live_lease(&mut client, claim.seconds()).await?;
                let same_mark =
                    over.basis.0.get(name.mark().as_bytes()).is_some_and(|old| old.value == mark.as_bytes());
                if is_mine && same_mark && leader.is_some_and(|(_, leader)| leader.lease == lease) {
                    return self.confirm_renewal(over).await;
                }
                let key = leader.map_or_else(|| name.candidate(lease), |(key, _)| key.clone());
                Some(TxnOp::put(key, &*self.common.node_name, Some(PutOptions::new().with_lease(lease))))
            }
            (None, Owner::Vipd(_), Some((key, _))) => Some(TxnOp::delete(key.clone(), None)),
            (None, _, None) => None,
            _ => return Err(Failure::Denied("has another program's key in the lead, which vipd leaves alone".into())),
        };
        let mark = TxnOp::put(name.mark(), mark, None);
        let result = TxnOp::get(name.mark(), Some(GetOptions::new().with_range(name.end())));
        let steps: Vec<_> = change.into_iter().chain([mark, result]).collect();
        let unchanged = match leader {
            Some((key, stored)) => Compare::mod_revision(key.clone(), CompareOp::Equal, stored.written.cast_signed()),
            None => Compare::create_revision(name.prefix(), CompareOp::Equal, 0).with_range(name.end()),
        };
        let done = client.txn(Txn::new().when([unchanged]).and_then(steps)).await?;
        match done.op_responses().pop() {
            Some(etcd_client::TxnOpResponse::Get(range)) if done.succeeded() => {
                Ok(self.entry(Keys(range.kvs().iter().map(stored).collect()), revision(done.header())))
            }
            _ => Err(Failure::Conflict),
        }
    }
}

fn stored(pair: &KeyValue) -> (Vec<u8>, Stored) {
    let (created, written) = (pair.create_revision().unsigned_abs(), pair.mod_revision().unsigned_abs());
    (pair.key().to_vec(), Stored { value: pair.value().to_vec(), created, written, lease: pair.lease() })
}

fn revision(header: Option<&ResponseHeader>) -> u64 {
    header.map_or(0, |header| header.revision().unsigned_abs())
}
