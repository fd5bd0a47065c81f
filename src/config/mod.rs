//! Typed, validated settings.
//!
//! [`keys`] defines each setting once. Flags, variables and the file each become a [`Layer`] of text, and
//! [`Sources::load`] looks through the layers to build [`Settings`], or returns a [`ConfigError`].

mod balance;
mod checks;
mod command;
pub mod dhcp;
#[cfg(test)]
mod docs;
mod error;
mod file;
mod group;
mod hooks;
pub mod keepalived;
mod keys;
pub mod kube_vip;
mod launch;
mod layer;
mod load;
mod local_proxy;
pub mod metallb;
mod names;
mod of_daemon;
mod openstack;
mod options;
pub mod parse;
pub mod read;
mod routed;
mod scripts;
mod services;
mod settings;
mod store;
#[cfg(test)]
pub(crate) mod tests;
pub mod translation;
mod values;
pub mod vips;
mod vlan;
pub mod wireguard;
pub mod yaml;

pub use balance::Balance;
pub use checks::{Check, CheckTarget};
pub use command::{Command, User};
pub use error::{ConfigError, quoted};
pub use hooks::{Hook, HookKind};
pub use launch::{Launch, WithWorkers};
pub use layer::Layer;
pub use load::{Loaded, Sources};
pub use local_proxy::{KUBELET_CONF, LocalProxy, Seed};
pub use names::Name;
pub use openstack::{CloudAccess, FloatingSource, OpenStack};
pub use routed::{
    AddressRules, Advertisement, Advertisements, Announcer, Attributes, BfdTimes, Bgp, BgpPeer, BgpSession,
    ListedSession, Recipients, RouteKind, RouteTable, Routed,
};
pub use scripts::{Script, Scripts};
pub use services::{
    Announcing, Applicant, Egress, Form, Installation, Labels, ListedPeer, OwnLeases, Pool, Pools, Selector, Services,
};
pub use settings::*;
pub use store::ADMIN_CONF;
pub use vips::{PrefixLengths, Vip};
pub use vlan::Vlan;
