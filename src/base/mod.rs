//! Small types and helpers that any layer may use.

mod family;
mod lock;
pub mod logging;
mod mac;
mod task;
mod time;

pub use family::Family;
pub use lock::lock;
pub use mac::Mac;
pub use task::Task;
pub use time::BootTime;
