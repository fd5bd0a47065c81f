//! Runs the elections: gives them what happens on the node, and carries out their actions.

pub mod agreement;
mod clients;
mod effects;
mod egress;
mod event_loop;
pub mod group;
mod mailbox;
mod peer_macs;
mod routes;
pub mod services;
mod shared;
mod tunnels;
mod verify;

pub use self::mailbox::Mailbox;
pub use self::routes::{Owner, Routing};
pub use self::shared::{SetupError, Shared};
pub use self::verify::verify;
