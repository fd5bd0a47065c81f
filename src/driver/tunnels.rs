//! Brings up an address's WireGuard tunnel on the node that holds it.

use std::io;

use super::effects::{Effect, Request, Step};
use crate::election::ADDRESS_LIFETIME;
use crate::net::Refusal;
use crate::wireguard::Tunnels;

pub enum TunnelEffect {
    /// Several nodes have a routed address, and a tunnel can end on only one.
    Routed,
    /// A node whose tunnel cannot work is not ready, and so holds the VIP only while no other can.
    OfGroup(Tunnels),
    /// Such a node refuses the address.
    OfServices(Tunnels),
}

impl Effect for TunnelEffect {
    fn apply(&mut self, Request { step, addresses, network, refused }: &mut Request) -> io::Result<()> {
        let refuses = matches!(self, Self::OfServices(_));
        let (Self::OfGroup(tunnels) | Self::OfServices(tunnels)) = self else { return Ok(()) };
        if tunnels.is_empty() {
            return Ok(());
        }
        for &address in *addresses {
            let hold = |lifetime| tunnels.hold(address, lifetime, &network.netlink);
            let outcome = match *step {
                Step::Take | Step::Refresh if refused.iter().any(|(it, _)| *it == address) => continue,
                Step::Take | Step::Refresh => hold(ADDRESS_LIFETIME),
                Step::Linger(lifetime) => hold(lifetime),
                Step::Announce => {
                    tunnels.announce(address);
                    continue;
                }
                Step::Release => {
                    refused.extend(tunnels.release(address, &network.netlink).err().map(|why| (address, why.into())));
                    continue;
                }
                Step::Withdraw | Step::Depart => break,
            };
            refused.extend(outcome.err().filter(|_| refuses).map(|why| (address, Refusal::Link(why))));
        }
        Ok(())
    }
}
