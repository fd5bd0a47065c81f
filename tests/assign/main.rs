//! A deterministic simulator around the production code that spreads the Services' addresses.
//! See `docs/internals/simulation.md`.

#[path = "../simulator/base.rs"]
mod base;
#[path = "../../src/election/mod.rs"]
#[allow(dead_code, unused_imports, reason = "only the Services' election is tested here")]
mod election;
#[path = "../simulator/random.rs"]
mod random;
#[path = "../simulator/runs.rs"]
mod runs;

// The model, and the checks of the promises.
mod checker;
mod client;
mod fault;
mod host;
mod kernel;
mod world;

// The runs.
mod breakages;
mod expiry;
mod moves;
mod no_udp;
mod one_way;
mod scale;
mod scenarios;
mod seeds;
