//! Tells the rules for egress what happens to the Services' addresses.

use std::io;

use super::effects::{Effect, Request, Step};
use crate::net::Egress;

/// A group has none.
impl Effect for Option<Egress> {
    fn apply(&mut self, Request { step, addresses, refused, .. }: &mut Request) -> io::Result<()> {
        let Some(egress) = self else { return Ok(()) };
        let on_node = addresses.iter().copied().filter(|address| refused.iter().all(|(it, _)| it != address));
        match step {
            Step::Take => egress.take(on_node),
            Step::Refresh => egress.hold(on_node),
            Step::Release => egress.release(addresses.iter().copied()),
            Step::Announce | Step::Linger(_) | Step::Withdraw | Step::Depart => {}
        }
        Ok(())
    }
}
