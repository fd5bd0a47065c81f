//! Small types and helpers that any layer may use.

mod family;
pub mod logging;
mod mac;
mod task;
mod time;

pub use family::Family;
pub use mac::Mac;
pub use task::Task;
pub use time::BootTime;
