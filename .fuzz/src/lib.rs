//! vipd's parsers, without the rest of vipd, so that the fuzzers build in seconds.

pub mod base;
pub mod bgp;
pub mod config;
pub mod election;
#[path = "../../src/wire/mod.rs"]
pub mod wire;
