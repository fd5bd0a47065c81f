//! A deterministic simulator around the production code that spreads the Services' addresses.
//! See `docs/simulation.md`.

#[path = "../simulator/base.rs"]
mod base;
#[path = "../../src/election/mod.rs"]
#[allow(dead_code, unused_imports, reason = "only the shares are tested here")]
mod election;
#[path = "../simulator/random.rs"]
mod random;
#[path = "../simulator/runs.rs"]
mod runs;

// The model, and its judge.
mod client;
mod fault;
mod host;
mod referee;
mod world;

// The runs.
mod breakages;
mod one_way;
mod seeds;
mod stories;
