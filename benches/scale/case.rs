//! The inputs: how many groups there are, and what else the nodes have.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::lab::Lab;

/// The groups, of one VIP each, that run beside routes, links or addresses.
const USUAL_GROUPS: usize = 16;

#[derive(Clone, Copy)]
pub enum Case {
    Groups { count: usize, size: usize },
    Routes(usize),
    Links(usize),
    Addresses(usize),
}

impl Case {
    pub fn group_count(self) -> usize {
        if let Self::Groups { count, .. } = self { count } else { USUAL_GROUPS }
    }

    pub fn group_size(self) -> usize {
        if let Self::Groups { size, .. } = self { size } else { 1 }
    }

    /// Gives every node the routes, links or addresses.
    pub fn prepare(self, lab: &Lab) {
        for node in lab.nodes() {
            match self {
                Self::Groups { .. } => {}
                Self::Routes(count) => node.add_routes(count),
                Self::Links(count) => node.add_links(count, &lab.add_host(&format!("pods-{node}"))),
                Self::Addresses(count) => node.add_addresses(count),
            }
        }
    }
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.parse().map(NonZeroUsize::get).map_err(|error| format!("{text:?}: {error}"));
        match (text.split_once('='), text.split_once('x')) {
            (Some(("routes", count)), _) => number(count).map(Self::Routes),
            (Some(("links", count)), _) => number(count).map(Self::Links),
            (Some(("addresses", count)), _) => number(count).map(Self::Addresses),
            (None, Some((count, size))) => Ok(Self::Groups { count: number(count)?, size: number(size)? }),
            _ => Err("write GROUPSxVIPS, routes=N, links=N or addresses=N".into()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Groups { count: 1, size } => write!(out, "1 group of {size}"),
            Self::Groups { count, size } => write!(out, "{count} groups of {size}"),
            Self::Routes(count) => write!(out, "{count} routes"),
            Self::Links(count) => write!(out, "{count} links"),
            Self::Addresses(count) => write!(out, "{count} addresses"),
        }
    }
}
