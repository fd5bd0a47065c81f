//! Small types and helpers that any layer may use.

mod backoff;
pub mod children;
mod connection;
pub mod egress;
mod family;
mod first_answer;
mod list;
mod lock;
pub mod logging;
mod mac;
pub mod other_managers;
pub mod processes;
mod registry;
mod task;
mod time;

pub use backoff::{Backoff, jitter};
pub use connection::Connection;
pub use family::Family;
pub use first_answer::first_answer;
pub use list::list_some;
pub use lock::lock;
pub use mac::Mac;
pub use registry::Registry;
pub use task::Task;
pub use time::BootTime;
