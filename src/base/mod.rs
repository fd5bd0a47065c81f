//! Small types and helpers that any layer may use.

pub mod logging;
mod mac;
mod task;
mod time;

pub use mac::Mac;
pub use task::Task;
pub use time::BootTime;
