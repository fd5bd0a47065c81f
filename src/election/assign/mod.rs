//! Spreads the Services' addresses over the nodes of one link. It owns no socket and reads no clock.
//! Start at [`Election`].
//!
//! One node is the *leader*. It is found and replaced as a group's holder is (rules 2, 5 and 7), and it judges each
//! *member* as a standby judges the holder (rules 3 and 4). Its *ledger* says who has each address, and every member
//! keeps a copy, so that the successor can carry on without the API.
//!
//! ```text
//!                    Report, each heartbeat
//!   Member ─────────────────────────────────────────► Leader ──► presence and probes, on the link
//!   (hand, copy) ◄─────────────────────────────────── (seats, ledger)
//!                    Page, with the ledger's changes
//! ```
//!
//! The leader is a member too, and talks to itself in the same datagrams.

// The vocabulary that the rest of vipd shares with it.
mod action;
mod event;
mod message;
mod view;

// The machine, and a node's two parts.
mod leader;
mod machine;
mod member;

// What they are made of.
mod context;
mod hand;
mod ledger;
mod reachability;
mod reception;
mod succession;
mod timing;

pub use action::*;
pub use event::*;
pub use machine::Election;
pub use message::*;
pub use view::*;
