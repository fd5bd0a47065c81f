//! Faults that let a node's traffic pass one way only (rules 11 and 12) or only on some links (rule 14),
//! as the log and `status` report them.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use crate::base::BootTime;
use crate::election::Role;

/// A holder that was alone counts as deaf until a new standby reaches it, so short deafness is not reported.
const DEAFNESS_REPORTED_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkFault {
    /// The node with the fault, which may be this one.
    pub node: IpAddr,
    pub kind: LinkFaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFaultKind {
    Deaf,
    Unreachable,
    /// It cannot serve this many VIPs.
    LostLink(u16),
    /// It holds the VIP on another subnet, and this node's echoes do not reach it.
    EchoesBlocked,
}

impl Context {
    pub fn link_faults(&self, now: BootTime) -> Vec<LinkFault> {
        let mut faults = Vec::new();
        let mut add = |node, deaf: bool, unreachable: bool, unserved: u16| {
            faults.extend(deaf.then_some(LinkFault { node, kind: LinkFaultKind::Deaf }));
            faults.extend(unreachable.then_some(LinkFault { node, kind: LinkFaultKind::Unreachable }));
            faults.extend((unserved > 0).then_some(LinkFault { node, kind: LinkFaultKind::LostLink(unserved) }));
        };
        if let Some(me) = self.link.me() {
            let unserved = self.links.report(Role::Holder).shortfall.vips;
            add(me.address, self.is_deaf() && self.reception.has_lost_gateway(), self.unreachable, unserved);
        }
        for peer in self.peers.live(now) {
            let deaf = peer.deaf_since.is_some_and(|since| peer.last_seen - since >= DEAFNESS_REPORTED_AFTER);
            add(peer.node.address, deaf, peer.report.unreachable, peer.report.links.shortfall.vips);
        }
        let unasked = self.peers.live(now).filter(|it| it.report.role == Role::Holder && it.echo_tests.are_blocked());
        faults.extend(unasked.map(|peer| LinkFault { node: peer.node.address, kind: LinkFaultKind::EchoesBlocked }));
        faults
    }
}

/// The rest of a sentence that begins with the node's name.
impl fmt::Display for LinkFaultKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Deaf => "hears no other node and no gateway on the link, so clients may be unable to reach it",
            Self::Unreachable => {
                "could not be reached at the VIP when it held it, so other nodes come first: the network drops what it \
                 sends from that address, as a cloud port without an allowed address pair does"
            }
            Self::EchoesBlocked => {
                "is on another subnet and answers no ICMP echo, so if it fails, this node must wait 6 s for its \
                 address to expire"
            }
            Self::LostLink(vips) => {
                let reason = "their link is down, has lost its address, or does not forward";
                return write!(out, "cannot serve {vips} of the group's VIPs: {reason}");
            }
        })
    }
}
