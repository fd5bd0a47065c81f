//! vipd on Debian's kernel and systemd, in an emulated machine. `docs/internals/testing.md` explains the lab.
//!
//! A boot is slow, so each test is one boot and a series of steps. Run them one at a time.

#[path = "../scenarios/lab/mod.rs"]
pub mod lab;

mod machine;
mod pair;
mod qmp;

mod ipvs;
mod links;
mod managers;
mod package;
mod short;
mod vlans;
mod wireguard;
