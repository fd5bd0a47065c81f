//! What holding an address means: one ordered list of effects, for groups and Services, on a link or routed.
//!
//! To make something else follow an address, implement [`Effect`] and add it to the list in `Effects::apply`.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::clients::ClientEvents;
use super::tunnels::TunnelEffect;
use super::{SetupError, Shared};
use crate::net::{Egress, Network, Refusal};

/// What is happening to some addresses, in the order of their life on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// They come to this node. This and `Announce` are the hot path: a group's effects must not allocate or wait.
    Take,
    /// The network must learn that they are here. It is repeated from time to time.
    Announce,
    /// They stay for another lifetime. Whatever is not refreshed must end by itself (P8).
    Refresh,
    /// They stay for this long without a refresh, for the vipd that replaces this one.
    Linger(Duration),
    /// The network must stop sending their traffic here.
    Withdraw,
    /// They must be off the node when this step returns, as another node is about to be told so.
    Release,
    /// They have gone for good. This step cleans up, and may finish later.
    Depart,
}

impl Step {
    /// Completes "cannot ... the address".
    pub fn verb(self) -> &'static str {
        match self {
            Self::Take => "add",
            Self::Announce => "announce",
            Self::Refresh => "refresh",
            Self::Linger(_) => "extend the life of",
            Self::Withdraw => "withdraw",
            Self::Release => "remove",
            Self::Depart => "clean up after",
        }
    }
}

pub struct Request<'a> {
    pub step: Step,
    pub addresses: &'a [IpAddr],
    pub network: &'a mut Network,
    /// For an effect that can fail for some addresses and work for others.
    pub refused: Vec<(IpAddr, Refusal)>,
}

/// One part of holding an address. It ignores the steps that do not concern it.
pub trait Effect {
    fn apply(&mut self, request: &mut Request) -> io::Result<()>;
}

/// Addresses that are announced on their link have no routes.
pub struct NoRoutes;

impl Effect for NoRoutes {
    fn apply(&mut self, _: &mut Request) -> io::Result<()> {
        Ok(())
    }
}

pub struct Effects<L, R = NoRoutes> {
    /// The addresses on their links. On a link it also sends the announcements, and for Services it filters the ports.
    pub links: L,
    pub routes: R,
    /// For Services, gives their pods' outgoing connections the addresses.
    egress: Option<Egress>,
    tunnels: TunnelEffect,
    /// Wakes idle TCP clients after a move, and closes the local sockets of an address that has left.
    pub clients: ClientEvents,
}

impl<L: Effect, R: Effect> Effects<L, R> {
    pub fn new(links: L, routes: R, shared: &Shared) -> Result<Self, SetupError> {
        let clients = ClientEvents::new(shared.clients()?.register());
        Ok(Self { links, routes, egress: None, tunnels: TunnelEffect::Routed, clients })
    }

    pub fn with_egress(self, egress: &Egress) -> Self {
        Self { egress: Some(egress.clone()), ..self }
    }

    pub fn with_tunnels(self, tunnels: TunnelEffect) -> Self {
        Self { tunnels, ..self }
    }

    /// Applies the step to every effect, even after one has failed, and returns the first error.
    fn apply(&mut self, request: &mut Request) -> io::Result<()> {
        // Each effect may rely on those before it, so they are undone in reverse.
        let mut effects: [&mut dyn Effect; _] =
            [&mut self.links, &mut self.routes, &mut self.egress, &mut self.tunnels, &mut self.clients];
        if matches!(request.step, Step::Withdraw | Step::Release | Step::Depart) {
            effects.reverse();
        }
        effects.map(|effect| effect.apply(request)).into_iter().collect()
    }

    /// For addresses that stand or fall together.
    pub fn run(&mut self, step: Step, addresses: &[IpAddr], network: &mut Network) -> io::Result<()> {
        let mut request = Request { step, addresses, network, refused: Vec::new() };
        self.apply(&mut request)?;
        request.refused.pop().map_or(Ok(()), |(_, why)| Err(io::Error::other(why)))
    }

    /// For addresses that stand alone. Returns those for which the step failed.
    pub fn run_each(&mut self, step: Step, addresses: &[IpAddr], network: &mut Network) -> Vec<(IpAddr, Refusal)> {
        let mut request = Request { step, addresses, network, refused: Vec::new() };
        match self.apply(&mut request) {
            Ok(()) => request.refused,
            Err(error) => addresses.iter().map(|address| (*address, io::Error::from(error.kind()).into())).collect(),
        }
    }
}
