//! The two types of `src/base/` that the elections use. The rest of that folder needs other crates.

#[path = "../../src/base/mac.rs"]
mod mac;
#[path = "../../src/base/time.rs"]
#[allow(dead_code, reason = "only the daemon converts times")]
mod time;

pub use mac::Mac;
pub use time::BootTime;
