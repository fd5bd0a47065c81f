//! The text of the election's reasons, for logs and `status`.

use std::fmt::{Display, Formatter, Result};

use crate::election::{Cause, Conflict, Gain, Ineligible, Loss, MoveError, Wait};

impl Display for Gain {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        match self {
            Self::Vacant => write!(out, "nobody answered for it"),
            Self::Silence(node) => write!(out, "{} fell silent", node.address),
            Self::HandedOver(node) => write!(out, "{} handed it over", node.address),
            Self::OverrodeForeignHost(mac) => write!(out, "this node won the Lease, though {mac} still answers for it"),
            Self::Adopted => write!(out, "it was on the link at start, and nobody else answered for it"),
            Self::Inherited => write!(out, "the previous instance on this node left it in place"),
            Self::Ready => write!(out, "this node is ready"),
            Self::Elected => write!(out, "the store elected this node"),
            Self::NoneElected => write!(out, "this node is ready, and no store has elected another"),
        }
    }
}

impl Display for Loss {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        match self {
            Self::HandedOver { to, cause } => write!(out, "handed over to {}: {cause}", to.address),
            Self::Stopping => write!(out, "this node is leaving the election, and no other node has taken over"),
            Self::NoCarrier => write!(out, "the link has no carrier"),
            Self::NoAddress => write!(out, "the node lost its own address on the link"),
            Self::Lapsed => write!(out, "the address ended while vipd was stalled"),
            Self::AddressRefused => write!(out, "the kernel refused the address"),
            Self::Rival(node) => write!(out, "{} also holds it, and takes precedence", node.address),
            Self::ForeignHost(mac) => write!(out, "{mac} announced it and answers for it"),
            Self::LeaseTaken => write!(out, "the Lease now names another node"),
            Self::LeaseNotRenewed => write!(out, "the Lease was not renewed in time (--require lease)"),
            Self::NoQuorum => write!(out, "no majority of the peers answers (--require quorum)"),
            Self::NoRouter => write!(out, "no BGP session carries the route, so another node may have the Lease"),
            Self::Withdrawn(cause) => write!(out, "the route was withdrawn: {cause}"),
            Self::Ineligible(why) => why.fmt(out),
        }
    }
}

impl Display for Ineligible {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        out.write_str(match self {
            Self::Witness => "this node is a witness",
            Self::CheckFails => "this node's check does not pass (--check-required)",
        })
    }
}

impl Display for Cause {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        out.write_str(match self {
            Self::Stopping => "this node is leaving the election",
            Self::Asked => "asked by `vipd move`",
            Self::Drained => "the node is drained",
            Self::Unreachable => "the network drops what this node sends from the VIP",
            Self::LostLink => "this node has lost a link or an address, and that one is better off",
            Self::Unhealthy => "the health check fails",
            Self::Witness => "this node is now a witness",
            Self::Preempted => "pre-empted by a higher priority",
        })
    }
}

impl Display for Wait {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        match self {
            Self::Link => write!(out, "the link is down, or the node has no address of its own on it"),
            Self::FreshLink => write!(out, "no other host has been heard on the link, so it may not be forwarding yet"),
            Self::HolderKernel(mac) => write!(out, "the holder's vipd is silent, but its kernel ({mac}) still answers"),
            Self::RemoteHolder(node) => write!(out, "{} is silent, and its address may not have expired", node.address),
            Self::ForeignHost(mac) => write!(out, "{mac} answers for the VIP, and is not a vipd node"),
            Self::NotReady => write!(out, "this node is not ready or is drained, so others get the first chance"),
            Self::Ineligible(why) => why.fmt(out),
            Self::Lease => write!(out, "the Lease names another node and has not expired"),
            Self::Store => write!(out, "the store does not answer (--require lease)"),
            Self::Quorum => write!(out, "no majority of the peers votes for this node (--require quorum)"),
            Self::Peer(node) => write!(out, "{} has a better rank, or still hears the holder", node.address),
        }
    }
}

impl Display for Conflict {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let mac = self.mac;
        match self.standby {
            Some(standby) => write!(
                out,
                "the standby {standby} ({mac}) answers for the VIP without holding it: `sudo vipd doctor` there tells \
                 whether keepalived, proxy ARP or kube-proxy without strictARP is the cause"
            ),
            None => write!(
                out,
                "{mac} answers for the VIP: `sudo vipd doctor` tells whether that host uses the address, runs \
                 keepalived or does proxy ARP. If it is a node with kube-proxy in IPVS mode, set strictARP"
            ),
        }
    }
}

impl Display for MoveError {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        out.write_str(match self {
            Self::NoHolder => "no vipd node is known to hold the VIP",
            Self::AlreadyThere => "that node holds the VIP already",
            Self::NotSeen => "that node is not being heard",
            Self::NotFit => "that node is drained, stopping, a witness, or less ready than the holder",
            Self::NoSuccessor => "no standby is heard that is in service and as ready as the holder",
            Self::Busy => "another move, or a stop, is under way",
            Self::TimedOut => "the successor did not take the VIP in time",
            Self::Routed => "a routed VIP cannot be sent to a node: run `vipd drain` on the node that it should leave",
        })
    }
}
