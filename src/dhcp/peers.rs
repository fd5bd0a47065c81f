//! The nodes of a group tell each other of their lease, so that one can join while the server is down, and all follow a
//! change at once. A node with no lease has no group yet, so this cannot go by the election's messages.
//!
//! Each frame is a broadcast with a tag of the lease's identity, an HMAC-SHA256 or zeros, and JSON.

use std::net::IpAddr;
use std::time::Duration;

use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tracing::debug;

use super::site::RecentSite;
use super::socket::FrameSocket;
use super::{Identity, Lease};
use crate::net::bpf::Field;
use crate::net::sys::boot_time;
use crate::net::udp::{Key, Keyring};
use crate::wire::frame::BROADCAST;

/// IEEE 802 sets it aside for local use.
const ETHER_TYPE: u16 = 0x88b5;
const ETHERNET_LEN: usize = 14;
const ANSWER_WAIT: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "news", rename_all = "snake_case")]
pub enum News {
    /// The sender has no lease, or cannot renew its own.
    Asking,
    /// The sender's lease has just expired or been refused.
    Lost,
    /// It gives the time that is left, as the nodes' clocks may differ.
    Leased { address: IpAddr, server: Vec<u8>, seconds: u32, seconds_left: u64 },
}

impl News {
    pub fn of(lease: &Lease) -> Self {
        let Lease { address, server, seconds, .. } = lease.clone();
        Self::Leased { address, server, seconds, seconds_left: lease.time_left().as_secs() }
    }

    pub fn lease(self) -> Option<Lease> {
        let Self::Leased { address, server, seconds, seconds_left } = self else { return None };
        let left = Duration::from_secs(seconds_left.min(seconds.into()));
        Some(Lease::ending_in(left, address, server, seconds)).filter(Lease::is_usable)
    }
}

struct Format {
    tag: [u8; 4],
    /// The first signs, and any is accepted. With none, nothing is checked.
    keys: Keyring,
}

impl Format {
    fn new(identity: &Identity, keys: Keyring) -> Self {
        let mut tag = [0; 4];
        tag.copy_from_slice(&digest(&SHA256, &identity.client_id).as_ref()[..4]);
        Self { tag, keys }
    }

    /// The label keeps a signature from passing for that of a datagram.
    fn signed(&self, json: &[u8]) -> Vec<u8> {
        [b"vipd lease", &self.tag[..], json].concat()
    }

    fn encode(&self, news: &News) -> Vec<u8> {
        let json = serde_json::to_vec(news).expect("news has no map");
        let signature = self.keys.get().first().map(|key| key.sign(&self.signed(&json)));
        [&self.tag[..], signature.as_ref().map_or(&[0; SHA256_OUTPUT_LEN][..], AsRef::as_ref), &json].concat()
    }

    fn decode(&self, payload: &[u8]) -> Option<News> {
        let (signature, json) = payload.strip_prefix(&self.tag)?.split_at_checked(SHA256_OUTPUT_LEN)?;
        let keys = self.keys.get();
        let is_signed = |key: &Key| key.has_signed(&self.signed(json), signature);
        serde_json::from_slice(json).ok().filter(|_| keys.is_empty() || keys.iter().any(is_signed))
    }
}

pub struct Peers {
    format: Format,
    site: RecentSite,
    socket: Option<FrameSocket>,
}

impl Peers {
    /// It hears nothing until it has told something.
    pub fn new(link: Option<&str>, identity: &Identity, keys: Keyring) -> Self {
        Self { format: Format::new(identity, keys), site: RecentSite::new(link, identity.family), socket: None }
    }

    pub fn tell(&mut self, news: &News) {
        // The client reports what is wrong with the link.
        let Ok(port) = self.site.get(boot_time()).port.clone() else { return };
        let frame = [&BROADCAST.0[..], &port.mac.0, &ETHER_TYPE.to_be_bytes(), &self.format.encode(news)].concat();
        let tag = (Field::Word(ETHERNET_LEN as u32), u32::from_be_bytes(self.format.tag));
        let socket = FrameSocket::keep_open(&mut self.socket, port.index, ETHER_TYPE, &[tag]);
        if let Err(error) = socket.and_then(|socket| socket.send(&frame)) {
            debug!("cannot tell the other nodes of the DHCP lease: {error}");
        }
    }

    pub async fn hear(&self) -> News {
        let mut buffer = [0; 1024];
        loop {
            let frame = FrameSocket::receive(self.socket.as_ref(), &mut buffer).await;
            if let Some(news) = frame.get(ETHERNET_LEN..).and_then(|payload| self.format.decode(payload)) {
                return news;
            }
        }
    }

    /// The lease that another node has, if one answers soon.
    pub async fn ask(&mut self) -> Option<Lease> {
        self.tell(&News::Asking);
        let answer = async {
            loop {
                if let Some(lease) = self.hear().await.lease() {
                    return lease;
                }
            }
        };
        timeout(ANSWER_WAIT, answer).await.ok()
    }
}

#[test]
fn with_keys_only_signed_news_of_the_same_lease_is_believed() {
    let format = |name, keys: &[&str]| {
        let keyring = Keyring::default();
        keyring.set(keys.iter().map(|key| Key::new(key.as_bytes(), false)).collect());
        Format::new(&Identity::of_kube_vip(crate::base::Family::V4, name, None), keyring)
    };
    let hears = |sender: Format| format("api", &["old", "new"]).decode(&sender.encode(&News::Lost)).is_some();
    assert!(hears(format("api", &["new"])));
    assert!(!hears(format("api", &[])) && !hears(format("api", &["other"])) && !hears(format("web", &["new"])));
    // A link pads no frame of this length, and padding would spoil the JSON.
    assert!(ETHERNET_LEN + format("api", &[]).encode(&News::Lost).len() >= 60);
}
