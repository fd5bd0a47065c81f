//! The other nodes that this process has seen. The list is not stored, so machines may come and go.

use std::net::IpAddr;
use std::time::Duration;

use super::link_watch::Hearing;
use super::remote::EchoTests;
use crate::base::{BootTime, Mac};
use crate::election::timing::{KERNEL_OUTLIVES_DAEMON, LINGER, PEER_FORGOTTEN_AFTER, PEER_LIVES_FOR, UDP_WORKS_FOR};
use crate::election::{MAX_PEERS, Node, Rank, Report, Role, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub node: Node,
    pub report: Report,
    pub last_seen: BootTime,
    /// The stamp of its last datagram, and when that came.
    pub stamp: Option<(Stamp, BootTime)>,
    /// When this node sent the latest datagram that the peer is known to have received.
    pub confirmed: Option<BootTime>,
    /// It let an offer go unanswered, so others are tried first until then.
    pub passed_over_until: BootTime,
    /// Since when all its reports have shown that it is the holder and is deaf.
    pub deaf_since: Option<BootTime>,
    /// How much longer than usual it may stay silent, because UDP does not work and its frames are slowed (rule 13).
    pub extra_gap: Duration,
    pub hearing: Hearing,
    pub echo_tests: EchoTests,
    proxy_evidence: ProxyEvidence,
}

/// A standby's kernel may answer for a VIP that it does not hold, through proxy ARP or kube-proxy's IPVS mode.
/// One answer proves nothing, as it may be older or newer than the report. A report between two answers does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum ProxyEvidence {
    No,
    Answered,
    AnsweredThenDenied,
    Yes,
}

/// Who answered a probe. It is not always a holder (rule 4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answerer {
    /// A vipd node's kernel.
    Vipd,
    /// The kernel of the standby at this address, which does not hold the VIP.
    ProxyingStandby(IpAddr),
    Gateway,
    ForeignHost,
}

impl Peer {
    pub fn is_live(&self, now: BootTime) -> bool {
        now - self.last_seen < PEER_LIVES_FOR + self.extra_gap * 2
    }

    pub fn udp_works(&self, now: BootTime) -> bool {
        self.confirmed.is_some_and(|sent| now - sent < UDP_WORKS_FOR)
    }

    /// It has reported more than once that it holds the VIP and sees nobody, so this node treats it as failed.
    pub fn is_deaf_holder(&self) -> bool {
        self.deaf_since.is_some_and(|since| since < self.last_seen)
    }

    /// It holds the VIP, as far as this node knows, and is not deaf.
    pub fn is_working_holder(&self) -> bool {
        self.report.role == Role::Holder && !self.is_deaf_holder()
    }

    /// It could take the VIP.
    pub fn is_candidate(&self, now: BootTime) -> bool {
        self.is_live(now) && self.report.able && self.report.role != Role::Holder
    }

    /// How long its address can outlast its last message. A holder that was stopping may have left it on purpose.
    fn address_may_last(&self) -> Duration {
        let was_stopping = self.report.role == Role::Holder && !self.report.able;
        KERNEL_OUTLIVES_DAEMON + self.extra_gap + if was_stopping { LINGER } else { Duration::ZERO }
    }

    pub fn rank(&self) -> Rank {
        self.report.rank(self.node.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peers(Vec<Peer>);

impl Peers {
    pub fn new() -> Self {
        Self(Vec::with_capacity(MAX_PEERS))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter()
    }

    pub fn live(&self, now: BootTime) -> impl Iterator<Item = &Peer> {
        self.iter().filter(move |peer| peer.is_live(now))
    }

    pub fn candidates(&self, now: BootTime) -> impl Iterator<Item = &Peer> {
        self.iter().filter(move |peer| peer.is_candidate(now))
    }

    pub fn get(&self, address: IpAddr) -> Option<&Peer> {
        self.iter().find(|peer| peer.node.address == address)
    }

    pub fn get_mut(&mut self, address: IpAddr) -> Option<&mut Peer> {
        self.0.iter_mut().find(|peer| peer.node.address == address)
    }

    /// Records a report. Returns `None` if a newer one overtook it, as frames and datagrams take different paths.
    pub fn record(&mut self, now: BootTime, node: Node, report: Report) -> Option<&mut Peer> {
        let index = self.0.iter().position(|peer| peer.node.address == node.address).unwrap_or_else(|| {
            self.make_room(now);
            let (stamp, confirmed, deaf_since, proxy_evidence) = (None, None, None, ProxyEvidence::No);
            self.0.push(Peer {
                node,
                report,
                last_seen: now,
                stamp,
                confirmed,
                passed_over_until: now,
                deaf_since,
                extra_gap: Duration::ZERO,
                hearing: Hearing::default(),
                echo_tests: EchoTests::default(),
                proxy_evidence,
            });
            self.0.len() - 1
        });
        let peer = &mut self.0[index];
        let same_run = peer.is_live(now) && peer.report.instance == report.instance;
        if same_run && report.epoch.wrapping_sub(peer.report.epoch).cast_signed() < 0 {
            return None;
        }
        if !same_run {
            peer.hearing = Hearing::default();
        }
        let still_standby = same_run && peer.report.epoch == report.epoch && report.role == Role::Standby;
        peer.proxy_evidence = match peer.proxy_evidence {
            ProxyEvidence::Yes if same_run && report.role != Role::Holder => ProxyEvidence::Yes,
            ProxyEvidence::Answered | ProxyEvidence::AnsweredThenDenied if still_standby => {
                ProxyEvidence::AnsweredThenDenied
            }
            _ => ProxyEvidence::No,
        };
        let known_deaf = peer.deaf_since.filter(|_| same_run && peer.report.epoch == report.epoch);
        peer.deaf_since = (report.role == Role::Holder && report.deaf).then(|| known_deaf.unwrap_or(now));
        (peer.node, peer.report, peer.last_seen) = (node, report, now);
        Some(peer)
    }

    fn make_room(&mut self, now: BootTime) {
        self.forget_the_silent(now);
        if self.0.len() == MAX_PEERS
            && let Some(stalest) = (0..MAX_PEERS).min_by_key(|&index| self.0[index].last_seen)
        {
            self.0.swap_remove(stalest);
        }
    }

    pub fn forget_the_silent(&mut self, now: BootTime) {
        self.0.retain(|peer| now - peer.last_seen < PEER_FORGOTTEN_AFTER);
    }

    /// Notes that `mac` answered for a VIP.
    pub fn answered(&mut self, mac: Mac) {
        for peer in self.0.iter_mut().filter(|peer| peer.node.mac == mac) {
            peer.proxy_evidence = match peer.proxy_evidence {
                ProxyEvidence::No | ProxyEvidence::Answered => ProxyEvidence::Answered,
                ProxyEvidence::AnsweredThenDenied | ProxyEvidence::Yes => ProxyEvidence::Yes,
            };
        }
    }

    /// Notes that `mac` announced a VIP, or was told to take it. Its next answers are therefore not a proxy's.
    pub fn may_hold(&mut self, mac: Mac) {
        self.0.iter_mut().filter(|peer| peer.node.mac == mac).for_each(|peer| peer.proxy_evidence = ProxyEvidence::No);
    }

    pub fn identify(&self, now: BootTime, mac: Mac, gateway: Option<Mac>) -> Answerer {
        match self.iter().filter(|peer| peer.node.mac == mac).max_by_key(|peer| peer.last_seen) {
            Some(peer) if peer.is_live(now) && peer.proxy_evidence == ProxyEvidence::Yes => {
                Answerer::ProxyingStandby(peer.node.address)
            }
            Some(peer) if now - peer.last_seen < peer.address_may_last() => Answerer::Vipd,
            None if gateway == Some(mac) => Answerer::Gateway,
            _ => Answerer::ForeignHost,
        }
    }
}
