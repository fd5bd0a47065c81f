#[path = "../../src/election/common/message.rs"]
mod message;
pub mod assign;

pub use message::*;
