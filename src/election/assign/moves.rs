//! `vipd move --service`: the request to the leader, and what a member can tell from its replica before it asks.

use std::collections::VecDeque;
use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use super::context::Context;
use super::table::Replica;
use super::{MemberInfo, NodeName, Owner};
use crate::base::BootTime;

/// Members are given by their own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoveRequest {
    pub address: IpAddr,
    /// The request is void unless this member has the address, so one that is repeated moves it only once.
    pub from: IpAddr,
    /// With `None`, the leader chooses among the other members.
    pub to: Option<IpAddr>,
}

/// Why the leader is not asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MoveRefusal {
    NotOnALink,
    NoLeader,
    NotOnAMember,
    UnknownNode(String),
    AlreadyThere(NodeName),
    NotEligible(NodeName),
    NoOtherNode,
}

impl Display for MoveRefusal {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotOnALink => write!(out, "it is not announced on a link of this node"),
            Self::NoLeader => write!(out, "this node is not in touch with the leader for Services"),
            Self::NotOnAMember => write!(out, "no node that exchanges peer UDP with the leader holds it"),
            Self::UnknownNode(name) => write!(out, "no node called {name} exchanges peer UDP with the leader"),
            Self::AlreadyThere(name) => write!(out, "it is already on {name}"),
            Self::NotEligible(name) => {
                write!(out, "{name} has no endpoint of this Local Service, or the pool does not select that node")
            }
            Self::NoOtherNode => write!(out, "no other node may hold it"),
        }
    }
}

impl MoveRequest {
    /// `to` is a member's name or address.
    pub(super) fn check(
        cx: &Context,
        replica: &Replica,
        address: IpAddr,
        to: Option<&str>,
    ) -> Result<Self, MoveRefusal> {
        let Some(&Owner::Member(from, _)) = replica.owners.get(&address) else { return Err(MoveRefusal::NotOnAMember) };
        let Some(to) = to else {
            let has_other = replica.members.iter().any(|(node, info)| *node != from && cx.allows(address, &info.name));
            return if has_other { Ok(Self { address, from, to: None }) } else { Err(MoveRefusal::NoOtherNode) };
        };
        let is_meant = |(node, info): &(&IpAddr, &MemberInfo)| *info.name == *to || to.parse() == Ok(**node);
        match replica.members.iter().find(is_meant) {
            None => Err(MoveRefusal::UnknownNode(to.to_owned())),
            Some((node, info)) if *node == from => Err(MoveRefusal::AlreadyThere(info.name.clone())),
            Some((_, info)) if !cx.allows(address, &info.name) => Err(MoveRefusal::NotEligible(info.name.clone())),
            Some((node, _)) => Ok(Self { address, from, to: Some(*node) }),
        }
    }
}

/// A member's requests. Its reports repeat the first until the leader has echoed one of those reports.
#[derive(Default)]
pub(super) struct MoveQueue {
    requests: VecDeque<MoveRequest>,
    first_reported: Option<BootTime>,
}

impl MoveQueue {
    pub fn push(&mut self, request: MoveRequest) {
        self.requests.push_back(request);
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The request for a report that is sent now.
    pub fn report(&mut self, now: BootTime) -> Option<MoveRequest> {
        self.requests.front().copied().inspect(|_| _ = self.first_reported.get_or_insert(now))
    }

    /// The leader has read the report that was sent at `echo`.
    pub fn acknowledge(&mut self, echo: BootTime) {
        if self.first_reported.take_if(|reported| *reported <= echo).is_some() {
            self.requests.pop_front();
        }
    }
}
