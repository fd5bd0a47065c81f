//! Decides which node on a link holds a group's VIPs. Start at [`Election`](machine::Election).
//!
//! The Lease picks the holder, probes on the link detect its failure, and a quorum can veto a takeover. When no store
//! answers, the nodes pick the holder over the link. Comments cite the rules of `docs/internals/election.md`
//! and the promises of `docs/design.md` by number.
//!
//! Groups that share a switch port also share its frame budget: see [`port`] and [`warning`].
//!
//! ```text
//!             silence (search)        nobody objects (claim), and the Lease and quorum agree
//!   Standby ───────────────────► Claimant ───────────────────────────────────────────► Holder
//!      ▲  └────────────────────────── the holder sends "go" ─────────────────────────────▲ │
//!      └───────── handed over, lapsed, link down, lost to a rival, lost the Lease ─────────┘
//! ```

// Inputs and outputs.
pub mod action;
pub mod event;
pub mod link_fault;

// The state machine and its two roles.
mod holder;
pub mod machine;
mod move_request;
mod standby;

// The state and rules that both roles use.
mod budget;
mod context;
pub mod link_watch;
mod peers;
pub mod port;
mod quorum;
mod receive;
mod reception;
mod remote;
mod search;
mod transmit;
mod unverified;
pub mod vips;
pub mod warning;
