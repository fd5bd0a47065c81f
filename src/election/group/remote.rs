//! Holders on another subnet, which frames do not reach.
//!
//! Such a holder's kernel is sent an echo with each probe. A reply counts as an answer for as long as the address can
//! outlast the holder's last message. Silence proves nothing where echoes are blocked, so standbys test them at rest.

use std::net::IpAddr;

use super::context::Context;
use super::peers::Peer;
use super::search::Target;
use crate::base::{BootTime, Mac};
use crate::election::timing::{ADDRESS_OUTLIVES_DAEMON, REPORT_EVERY};
use crate::election::{Action, Node, Role, VipIndex};

/// The test that was under way when the holder failed is lost too, and one more may be lost by chance.
const TESTS_THAT_MAY_BE_LOST: u8 = 2;

/// Whether echoes reach a peer's kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EchoTests {
    next: BootTime,
    has_passed: bool,
    unanswered: u8,
}

impl EchoTests {
    pub fn are_blocked(self) -> bool {
        self.unanswered > TESTS_THAT_MAY_BE_LOST
    }

    fn pass(self) -> bool {
        self.has_passed && !self.are_blocked()
    }
}

impl Context {
    /// A claimant may be adopting a VIP that is still on its link, which a quorum does not allow.
    fn may_hold_remotely(&self, peer: &Peer) -> bool {
        let may_hold = match peer.report.role {
            Role::Holder => true,
            Role::Claimant => self.quorum.is_none(),
            Role::Standby => false,
        };
        may_hold && self.is_remote(peer) && self.now() - peer.last_seen < ADDRESS_OUTLIVES_DAEMON
    }

    fn echo(&mut self, to: IpAddr) {
        self.act(Action::Echo { to, stamp: self.transmitter.stamp(self.now()) });
    }

    /// Sends an echo now and then to a remote holder whose daemon is running.
    pub(super) fn test_echoes(&mut self, holder: IpAddr) {
        let is_remote = self.peers.get(holder).is_some_and(|peer| self.is_remote(peer));
        let is_running = self.now() < self.transmitter.sees_holder_until;
        let Some(Peer { echo_tests: tests, .. }) = self.peers.get_mut(holder).filter(|_| is_remote && is_running)
        else {
            return;
        };
        if self.timer.every(&mut tests.next, REPORT_EVERY) {
            tests.unanswered = tests.unanswered.saturating_add(1);
            self.echo(holder);
        }
    }

    pub(super) fn probe_remote(&mut self, mac: Mac) {
        let holder = self.peers.iter().find(|peer| peer.node.mac == mac && self.may_hold_remotely(peer));
        if let Some(address) = holder.map(|peer| peer.node.address) {
            self.echo(address);
        }
    }

    /// Records an echo reply. Returns the answer that it stands for, if that peer may have the VIP.
    pub(super) fn remote_answer(&mut self, from: IpAddr) -> Option<Target> {
        let tests = &mut self.peers.get_mut(from)?.echo_tests;
        (tests.has_passed, tests.unanswered) = (true, 0);
        let holder = self.peers.get(from).filter(|peer| self.may_hold_remotely(peer))?;
        Some(Target { mac: holder.node.mac, vip: VipIndex::LEAD })
    }

    /// A silent holder that cannot be asked, and whose address may not have expired yet.
    pub(super) fn holder_that_may_remain(&mut self) -> Option<Node> {
        let cannot_be_asked = |peer: &&Peer| peer.report.role == Role::Holder && !peer.echo_tests.pass();
        let holder = *self.peers.iter().filter(cannot_be_asked).find(|peer| self.may_hold_remotely(peer))?;
        (!self.due(holder.last_seen + ADDRESS_OUTLIVES_DAEMON)).then_some(holder.node)
    }
}
