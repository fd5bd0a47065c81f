//! Why a session ended or never began: as a message for the operator, and as a NOTIFICATION for the router.

use std::fmt;
use std::time::Duration;

/// An error code, its subcode and its data (RFC 4271 section 4.5).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub code: u8,
    pub subcode: u8,
    pub data: Vec<u8>,
}

impl Notification {
    pub fn new(code: u8, subcode: u8, data: &[u8]) -> Self {
        Self { code, subcode, data: data.to_vec() }
    }

    /// Cease: administrative shutdown.
    pub fn shutdown() -> Self {
        Self::new(6, 2, &[])
    }

    fn meaning(&self) -> &'static str {
        match (self.code, self.subcode) {
            (1, 1) => "a message had a bad marker",
            (1, 2) => "a message had a bad length",
            (1, 3) => "a message had an unknown type",
            (1, _) => "a message had a bad header",
            (2, 1) => "the BGP version is not supported",
            (2, 2) => "wrong AS",
            (2, 3) => "the router ID is not acceptable",
            (2, 4) => "an OPEN parameter is not supported",
            (2, 6) => "the hold time is not acceptable",
            (2, 7) => "a required capability is missing",
            (2, 11) => "the BGP roles do not match",
            (2, _) => "an OPEN was malformed",
            (3, 8) => "the next hop is not valid",
            (3, _) => "an UPDATE was malformed",
            (4, _) => "the hold timer expired",
            (5, _) => "a message came out of order",
            (6, 1) => "too many prefixes",
            (6, 2) => "shut down by its operator",
            (6, 3) => "this node was removed from its configuration",
            (6, 4) => "reset by its operator",
            (6, 5) => "the connection was rejected",
            (6, 6) => "its configuration changed",
            (6, 7) => "it has another session with this node",
            (6, 8) => "it is out of resources",
            (6, 10) => "BFD went down",
            (7, _) => "a ROUTE-REFRESH was malformed",
            _ => "no known reason",
        }
    }

    /// The operator's message that may come with a shutdown or reset (RFC 9003).
    fn shutdown_message(&self) -> Option<&str> {
        let (&length, text) = self.data.split_first().filter(|_| matches!((self.code, self.subcode), (6, 2 | 4)))?;
        str::from_utf8(text.get(..length.into())?).ok().filter(|text| !text.is_empty())
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.meaning())?;
        if let Some(text) = self.shutdown_message() {
            // Debug quoting keeps a router's control characters out of logs and terminals.
            write!(out, ", saying {text:?}")?;
        }
        write!(out, " (error {}/{})", self.code, self.subcode)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionError {
    /// The connection could not be made, or broke.
    #[error("{0}")]
    Transport(String),
    #[error("no answer to the connection: check the address, the firewall, and that both ends have the same password")]
    NoAnswer,
    #[error("the router closed the connection before the session opened: check that it has this node as a neighbour")]
    Rejected,
    #[error("the router closed the connection")]
    Closed,
    #[error("the router ended the session: {0}")]
    Notified(Notification),
    #[error("the router broke the protocol: {0}")]
    Malformed(Notification),
    #[error("wrong AS: the router is in AS {found}, and the settings say {expected}")]
    WrongAs { expected: u32, found: u32 },
    #[error("the router has this node's router ID: set another with --bgp-router-id")]
    SameRouterId,
    #[error("the hold timer expired: nothing came from the router for {}s", .0.as_secs())]
    HoldTimer(Duration),
    #[error("BFD went down")]
    BfdDown,
}

impl SessionError {
    /// The NOTIFICATION to send. `None` if the connection is gone, or if the router ended the session itself.
    pub fn notification(&self) -> Option<Notification> {
        match self {
            Self::Transport(_) | Self::NoAnswer | Self::Rejected | Self::Closed | Self::Notified(_) => None,
            Self::Malformed(notification) => Some(notification.clone()),
            Self::WrongAs { .. } => Some(Notification::new(2, 2, &[])),
            Self::SameRouterId => Some(Notification::new(2, 3, &[])),
            Self::HoldTimer(_) => Some(Notification::new(4, 0, &[])),
            Self::BfdDown => Some(Notification::new(6, 10, &[])),
        }
    }

    /// The two ends' settings or protocols do not match, so trying again soon would only fill the router's log.
    pub fn is_mismatch(&self) -> bool {
        match self {
            Self::Malformed(_) | Self::WrongAs { .. } | Self::SameRouterId => true,
            Self::Notified(notification) => !matches!(notification.code, 4 | 6),
            _ => false,
        }
    }
}
