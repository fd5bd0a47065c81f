//! What a Service shows of where its addresses are announced: the condition `vipd/Served`, and the annotation
//! `vipd/status`, which `kubectl describe` prints.
//!
//! ```text
//! 192.0.2.64 is on n2 since 2026-03-01T09:30:00Z (n1 fell silent)
//! 203.0.113.7 is routed to n3 and any other eligible node since 2026-03-01T08:00:00Z
//! ```
//!
//! The annotation is also how nodes learn of announcements that they cannot see for themselves.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;

use crate::base::Mac;
use crate::election::assign::NodeName;
use crate::http::dial::excerpt;

pub const ANNOTATION: &str = "vipd/status";
/// More than vipd writes for the most addresses that a Service may have.
const MAX_ANNOTATION_LEN: usize = 32 * 1024;
const OTHER_NODES: &str = " and any other eligible node";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Published {
    pub annotation: Option<Box<str>>,
    /// `None` also while the condition shows a [`Problem`](super::service::Problem) with the Service's request.
    pub verdict: Option<Verdict>,
}

impl Published {
    /// An annotation that is too long is read as empty, and so is replaced.
    pub fn new(annotation: Option<&str>, verdict: Option<Verdict>) -> Self {
        let annotation = annotation.map(|text| if text.len() > MAX_ANNOTATION_LEN { "" } else { text });
        Self { annotation: annotation.map(Box::from), verdict }
    }

    pub fn announcements(&self) -> Vec<Announcement> {
        self.annotation.iter().flat_map(|text| text.lines()).filter_map(Announcement::parse).collect()
    }

    pub fn reason(&self) -> Option<Reason> {
        self.verdict.as_ref().map(|verdict| verdict.reason)
    }

    pub fn is_served(&self) -> bool {
        self.reason().is_some_and(|reason| reason.is_served() == Some(true))
    }
}

/// Whether a Service gets its traffic.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Verdict {
    pub reason: Reason,
    /// It never begins with "ADDRESS is", which marks a refused address.
    pub message: Box<str>,
}

impl Verdict {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: excerpt(message.as_ref()).trim_end().into() }
    }

    pub fn foreign_host(mac: Mac, address: IpAddr) -> Self {
        Self::new(Reason::ForeignHost, format!("another host, with the MAC {mac}, answers for {address}"))
    }

    /// The address of a [`Verdict::foreign_host`]. The node that allocates may be on another link, and then has only the
    /// Service's condition to learn it from.
    pub fn foreign_hosts_address(&self) -> Option<IpAddr> {
        self.message.rsplit(' ').next().filter(|_| self.reason == Reason::ForeignHost)?.parse().ok()
    }

    pub fn is_fault(&self) -> bool {
        self.reason.is_served() == Some(false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Announced,
    Unconfirmed,
    NoAddress,
    NoEndpoints,
    EndpointsElsewhere,
    NoNode,
    NoTunnel,
    ForeignHost,
    Unreachable,
    NotAnnounced,
}

impl Reason {
    const ALL: [Self; 10] = [
        Self::Announced,
        Self::Unconfirmed,
        Self::NoAddress,
        Self::NoEndpoints,
        Self::EndpointsElsewhere,
        Self::NoNode,
        Self::NoTunnel,
        Self::ForeignHost,
        Self::Unreachable,
        Self::NotAnnounced,
    ];

    pub fn faults() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|reason| reason.is_served() == Some(false))
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Announced => "Announced",
            Self::Unconfirmed => "Unconfirmed",
            Self::NoAddress => "NoAddress",
            Self::NoEndpoints => "NoEndpoints",
            Self::EndpointsElsewhere => "EndpointsElsewhere",
            Self::NoNode => "NoNode",
            Self::NoTunnel => "NoTunnel",
            Self::ForeignHost => "ForeignHost",
            Self::Unreachable => "Unreachable",
            Self::NotAnnounced => "NotAnnounced",
        }
    }

    /// The condition's status. `None` is `Unknown`.
    pub fn is_served(self) -> Option<bool> {
        (self != Self::Unconfirmed).then_some(self == Self::Announced)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Link,
    /// BGP or a routing table.
    Route,
}

/// One line of the annotation: a node announces an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub address: IpAddr,
    pub medium: Medium,
    pub node: NodeName,
    pub since: Timestamp,
    /// Why the address left its last node.
    pub moved_because: Option<Box<str>>,
}

impl Announcement {
    fn parse(line: &str) -> Option<Self> {
        let (address, rest) = line.split_once(" is ")?;
        let (place, rest) = rest.split_once(" since ")?;
        let (medium, node) = match place.strip_prefix("on ") {
            Some(node) => (Medium::Link, node),
            None => (Medium::Route, place.strip_prefix("routed to ")?.strip_suffix(OTHER_NODES)?),
        };
        let (since, moved_because) = match rest.split_once(" (") {
            Some((since, why)) => (since, Some(why.strip_suffix(')')?.into())),
            None => (rest, None),
        };
        let (address, since) = (address.parse().ok()?, since.parse().ok()?);
        let announcement = Self { address, medium, node: node.into(), since, moved_because };
        // A Service's owner can edit the annotation, and parts of it go into the log.
        (!line.contains(char::is_control)).then_some(announcement)
    }

    /// The same without its history, for the condition and the events.
    pub fn summary(&self) -> String {
        match self.medium {
            Medium::Link => format!("{} holds {}", self.node, self.address),
            Medium::Route => format!("{} announces a route to {}", self.node, self.address),
        }
    }
}

impl Display for Announcement {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { address, node, since, .. } = self;
        match self.medium {
            Medium::Link => write!(out, "{address} is on {node} since {since:.0}")?,
            Medium::Route => write!(out, "{address} is routed to {node}{OTHER_NODES} since {since:.0}")?,
        }
        self.moved_because.iter().try_for_each(|why| write!(out, " ({why})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_back_as_written_and_all_else_is_left_out() {
        let lines = [
            "192.0.2.64 is on n2 since 2026-03-01T09:30:00Z (n1 fell silent)",
            "2001:db8::1 is routed to n3 and any other eligible node since 2026-03-01T08:00:00Z",
        ];
        let junk = "Not served: x is on y since z\n\n192.0.2.1 is on \u{1b}[2J since 2026-03-01T09:30:00Z";
        let published = Published::new(Some(&format!("{}\r\n{junk}\n{}", lines[0], lines[1])), None);
        assert_eq!(Vec::from_iter(published.announcements().iter().map(ToString::to_string)), lines);
        let huge = format!("{}\n", lines[0]).repeat(1000);
        assert_eq!(Published::new(Some(&huge), None).announcements(), []);
    }
}
