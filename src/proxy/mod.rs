//! Getting clients to an API server that works.
//!
//! [`Servers`] finds the API servers and checks them, on the caller's runtime. A [`Relay`] passes TCP connections on to
//! the best of them, on a thread of its own. [`local`] and [`balancer`] each combine the two, for `--local-proxy` and
//! `--balance`.

pub mod balancer;
pub mod local;
mod relay;
mod servers;

pub use relay::{Counters, Mode, Relay, RelayHandle, Report};
pub use servers::{Health, Search, Server, Servers, Source, View};
