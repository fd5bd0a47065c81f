//! Real daemons on real Keystone, Neutron and OVN. `docs/internals/testing.md` explains the cloud.
//!
//! This is a program of its own so that it runs alone: the cloud's start would starve the other scenarios' daemons.

#[path = "../scenarios/lab/mod.rs"]
pub mod lab;

pub mod cloud;

mod on_neutron;
mod on_ovn;
