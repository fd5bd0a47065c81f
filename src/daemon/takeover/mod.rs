//! Restart in place: a second instance on the node waits as a spare, and takes over with the addresses left where they
//! are. Groups and Services each have a protocol for it.
//!
//! In an upgrade, the two instances are different releases. So no message may change, except by gaining fields.

pub mod group;
mod services;

pub use self::services::ServicesLock;
