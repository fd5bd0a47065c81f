//! Why a sender's datagrams are refused, kept for the log and for `status`.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::MAX_PEERS;

/// A rejection that has not recurred for this long is over.
const FORGET_AFTER: Duration = Duration::from_secs(10);
/// A good datagram ends it sooner, but not so soon that a forger could fill the log.
const CLEAR_AFTER: Duration = Duration::from_secs(1);
/// A sender is told of its refusal at most once in each such period.
const NOTICE_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    WrongKey,
    PeerHasNoKey,
    NoKeyHere,
    NotListed,
    NotOnLink,
}

impl Rejection {
    /// For JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::WrongKey => "wrong_key",
            Self::PeerHasNoKey => "peer_has_no_key",
            Self::NoKeyHere => "no_key_here",
            Self::NotListed => "not_listed",
            Self::NotOnLink => "not_on_link",
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::WrongKey => "wrong key: it signs with a key that is not in this node's --key-file",
            Self::PeerHasNoKey => "missing key: this node has a --key-file, and that one has none",
            Self::NoKeyHere => "missing key: that node has a --key-file, and this one has none",
            Self::NotListed => "it is not among this node's --peers",
            Self::NotOnLink => "its datagrams crossed a router, which needs a --key-file",
        })
    }
}

/// Anybody can send a datagram, so this is bounded, and logs a sender only when it enters.
#[derive(Default)]
pub struct Rejections(Vec<(IpAddr, Rejection, BootTime)>);

impl Rejections {
    /// Returns whether the sender may be sent a notice.
    pub fn record(&mut self, sender: IpAddr, reason: Rejection, now: BootTime) -> bool {
        let period = |time: BootTime| u128::from(time.as_nanos()) / NOTICE_EVERY.as_nanos();
        self.0.retain(|(.., last)| now - *last < FORGET_AFTER);
        if let Some(entry) = self.0.iter_mut().find(|(known, ..)| *known == sender) {
            let (.., last) = std::mem::replace(entry, (sender, reason, now));
            return period(last) != period(now);
        }
        let has_room = self.0.len() < MAX_PEERS;
        if has_room {
            self.0.push((sender, reason, now));
            tracing::warn!("refusing datagrams from {sender}: {reason}");
        }
        has_room
    }

    /// Returns whether the sender was being refused.
    pub fn clear(&mut self, sender: IpAddr, now: BootTime) -> bool {
        let before = self.0.len();
        self.0.retain(|(known, _, last)| *known != sender || now - *last < CLEAR_AFTER);
        self.0.len() < before
    }

    pub fn current(&self, now: BootTime) -> Vec<(IpAddr, Rejection)> {
        self.0.iter().filter(|(.., last)| now - *last < FORGET_AFTER).map(|&(sender, why, _)| (sender, why)).collect()
    }
}
