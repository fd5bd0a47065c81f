//! A deterministic simulator around the production election. See `docs/internals/simulation.md`.
//!
//! It depends on nothing but the election's source, so `rustc` alone builds it in seconds.

mod base;
#[path = "../../src/election/mod.rs"]
#[allow(dead_code, unused_imports, reason = "some of the election's types are only for the daemon")]
mod election;

// The model.
mod client;
mod fault;
mod groups;
mod host;
mod kube_vip;
mod random;
mod store;
mod wire;
mod world;

// The checks.
mod promises;
mod settling;

// The runs.
mod breakages;
mod checks;
mod links;
mod many_vips;
mod one_way;
mod plan;
mod reloads;
mod rules;
mod runs;
mod scenario;
mod seeds;
mod shared_port;
mod short;
mod speed;
