//! vipd keeps a virtual IP on exactly one healthy node.

mod base;
mod bgp;
mod cli;
mod clients;
mod config;
mod daemon;
mod dhcp;
mod doctor;
mod driver;
mod election;
mod health;
mod http;
mod kubernetes;
mod net;
mod openstack;
mod proxy;
mod scripts;
mod services;
mod status;
mod store;
mod upnp;
mod wire;
mod wireguard;

#[cfg(feature = "bench")]
pub use bgp::bench as bgp_bench;
pub use cli::main;
#[cfg(feature = "bench")]
pub use driver::group::bench;
