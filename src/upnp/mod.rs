//! A client of UPnP's Internet Gateway Device. [`Gateway::find`] is the way in.
//!
//! It keeps no record of ports, so a restart of the gateway or a move of the address needs no special care. Every request comes
//! from the address that it concerns, as most gateways let a host change only its own ports.

mod gateway;
mod ports;
mod search;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;

pub use self::gateway::Gateway;
pub use self::ports::{Mapping, Transport};
use crate::http::dial::DialError;

/// Each completes "cannot forward the port:".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no UPnP gateway answers on {0}. Turn UPnP on in the gateway, and let the node receive UDP from it")]
    NoGateway(String),
    #[error("the gateway offers no {0}")]
    NoService(&'static str),
    #[error("the gateway refused it with error {code}, {description}")]
    Refused { code: u16, description: String },
    #[error("the gateway already forwards it to {client} port {port}, for {description:?}")]
    Taken { client: String, port: String, description: String },
    #[error("the gateway {0} {1}")]
    Unreachable(IpAddr, DialError),
    #[error("the gateway {0} {1}")]
    BadAnswer(IpAddr, String),
    #[error("{0}")]
    Local(#[from] io::Error),
}

impl Error {
    /// Whether the gateway works, and so may accept another port.
    pub fn concerns_one_port(&self) -> bool {
        matches!(self, Self::Refused { .. } | Self::Taken { .. })
    }
}
