//! Assigns the Services' addresses to the nodes of one link. It owns no socket and reads no clock. Start at
//! [`Election`].
//!
//! One node is the *leader*. It is elected as a group's holder is (rules 2, 5 and 7), and it checks that each *member*
//! is alive as a standby checks the holder (rules 3 and 4). Its *table* says who has each address. Every member keeps a
//! *replica* of it, so that the successor can carry on without the API.
//!
//! ```text
//!                    Report, each heartbeat
//!   Member ─────────────────────────────────────────► Leader ──► presence and probes, on the link
//!   (held, replica) ◄──────────────────────────────── (members, table)
//!                    Update, with the table's changes
//! ```
//!
//! The leader is a member too, and sends itself the same datagrams. A node that datagrams do not reach is no member, but
//! a *volunteer*: the leader offers it, by beacon, the addresses that no member may have.

// The types that the rest of vipd uses.
mod action;
mod digest;
mod event;
mod message;
mod moves;
mod outcome;
mod view;

// The state machine, and a node's two roles.
mod leader;
mod machine;
mod member;

// Their components.
mod context;
mod held;
mod leader_election;
mod predecessor;
mod reachability;
mod reception;
mod table;
mod timing;
mod volunteering;
mod volunteers;

pub use action::*;
pub use digest::Digest;
pub use event::*;
pub use machine::Election;
pub use message::*;
pub use moves::{MoveRefusal, MoveRequest};
pub use outcome::*;
pub use view::*;
