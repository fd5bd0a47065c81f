//! The HTTP and TLS client that the checks, the Kubernetes API, OpenStack and `doctor` all use.

pub mod dial;
pub mod status;
pub mod tls;
