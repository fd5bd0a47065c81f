//! The types and rules that more than one election uses.

mod display;
pub mod expiry;
pub mod health;
pub mod lease;
pub mod link;
pub mod links;
pub mod message;
pub mod pacer;
pub mod settings;
pub mod tally;
pub mod timer;
pub mod timing;
pub mod view;
