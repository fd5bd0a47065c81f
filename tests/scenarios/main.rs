//! Real daemons in labs of network namespaces, judged by what a client and an observer on the link see.
//!
//! `docs/internals/testing.md` explains the labs and how to write a scenario.

pub mod lab;

mod addresses;
mod beside_kube_vip;
mod checks;
mod command_line;
mod commands;
mod defaults;
mod demo;
mod deploy;
mod dhcp;
mod doctor;
mod failover;
mod guides;
mod harness;
mod hooks;
mod idle_clients;
mod keys;
mod local_proxy;
mod manager;
mod monitoring;
mod networks;
#[cfg(feature = "etcd")]
mod on_etcd;
mod on_kubernetes;
mod on_patroni;
mod privileges;
mod quorum;
mod readiness;
mod release;
mod reload;
mod reload_vips;
mod rollout;
mod routed;
mod scale;
mod services_api;
mod services_on_kubernetes;
mod soak;
mod spare;
mod succession;
mod switches;
mod waiting;
