//! What a relay is for.

use std::fmt;
use std::net::SocketAddr;

use crate::proxy::{Server, Source};

#[derive(Clone, Debug)]
pub enum Mode {
    /// Listen on this address, and prefer the local server.
    LocalProxy(SocketAddr),
    /// Spread the connections that were made to these addresses, with no preference.
    Balance { fronts: Vec<SocketAddr> },
}

impl Mode {
    /// A balancer uses no seed, as that may be a proxy which leads back to it.
    pub fn usable(&self, servers: &[Server]) -> Vec<Server> {
        let is_usable = |server: &&Server| match self {
            Self::LocalProxy(_) => true,
            Self::Balance { fronts } => server.source != Source::Seed && !fronts.contains(&server.address),
        };
        servers.iter().filter(is_usable).cloned().collect()
    }

    pub(super) fn prefers_local(&self) -> bool {
        matches!(self, Self::LocalProxy(_))
    }

    pub(super) fn limit_flag(&self) -> &'static str {
        match self {
            Self::LocalProxy(_) => "--local-proxy-max-connections",
            Self::Balance { .. } => "--balance-max-connections",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::LocalProxy(_) => "the local proxy",
            Self::Balance { .. } => "the balancer",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::Health;

    #[test]
    fn a_balancer_uses_nothing_that_could_lead_back_to_it() {
        let servers = [(11, Source::Cluster), (100, Source::Cluster), (12, Source::Seed)].map(|(host, source)| {
            let address = ([192, 0, 2, host], 6443).into();
            Server { address, local: false, source, health: Health::Ready, why: String::new() }
        });
        assert_eq!(Mode::Balance { fronts: vec![servers[1].address] }.usable(&servers), servers[..1]);
    }
}
