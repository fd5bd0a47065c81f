#[path = "../../../src/election/assign/message.rs"]
mod message;

pub use message::*;

pub type NodeName = std::sync::Arc<str>;
