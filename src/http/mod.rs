//! HTTP and TLS clients.

pub mod dial;
