//! The types of `src/base/` that need no other crate.

#[path = "../../src/base/connection.rs"]
mod connection;
#[path = "../../src/base/family.rs"]
mod family;
#[path = "../../src/base/mac.rs"]
mod mac;
#[path = "../../src/base/time.rs"]
mod time;

pub use connection::Connection;
pub use family::Family;
pub use mac::Mac;
pub use time::BootTime;
