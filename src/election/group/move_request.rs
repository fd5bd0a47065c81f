//! `vipd move`, which may be asked of any node: pass the request to the holder, and watch for the outcome.

use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::holder::is_fit;
use crate::base::BootTime;
use crate::election::timing::PRESENCE_EVERY;
use crate::election::{MoveError, Node, Role};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoveRequest {
    pub from: Node,
    pub to: Option<IpAddr>,
    next_request: BootTime,
    gives_up: BootTime,
}

impl MoveRequest {
    pub fn new(cx: &Context, holder: Option<Node>, to: Option<IpAddr>) -> Result<Self, MoveError> {
        let now = cx.now();
        let me = cx.link.me().map(|me| (me.address, cx.report()));
        let nodes = || cx.peers.live(now).map(|peer| (peer.node.address, peer.report)).chain(me);
        let report_of = |address| nodes().find(|(it, _)| *it == address).map(|(_, report)| report);
        let from = holder.ok_or(MoveError::NoHolder)?;
        let held = report_of(from.address).ok_or(MoveError::NoHolder)?;
        match to {
            Some(to) if to == from.address => Err(MoveError::AlreadyThere),
            Some(to) if !is_fit(&report_of(to).ok_or(MoveError::NotSeen)?, &held) => Err(MoveError::NotFit),
            None if !nodes().any(|(_, it)| it.role != Role::Holder && !it.unreachable && is_fit(&it, &held)) => {
                Err(MoveError::NoSuccessor)
            }
            _ => Ok(Self { from, to, next_request: now, gives_up: now + TIMEOUT }),
        }
    }

    pub fn outcome(&self, cx: &mut Context, holder: Option<Node>) -> Option<Result<Node, MoveError>> {
        let arrived = holder.filter(|it| *it != self.from && self.to.is_none_or(|to| to == it.address));
        arrived.map(Ok).or_else(|| cx.due(self.gives_up).then_some(Err(MoveError::TimedOut)))
    }

    pub fn request_is_due(&mut self, cx: &mut Context) -> bool {
        cx.timer.every(&mut self.next_request, PRESENCE_EVERY)
    }
}
