//! Services whose addresses come from DNS or from DHCP.
//!
//! The leader looks up the names and runs the DHCP clients, and what it learns becomes the Service's request. So the
//! address passes the same checks as any other, goes into the status, and is held and moved like any other.

mod binding;
pub mod dhcp_clients;
mod request;
pub mod resolver;

use std::net::IpAddr;

pub use binding::{Binding, Requester};
pub use request::{DhcpRequest, KUBE_VIP_ADDRESSES, Request};

use super::service::Problem;

/// What a Service has only if it asks for a name or for DHCP, or still shows a lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dynamic {
    pub request: Request,
    /// The leases in its status.
    pub recorded: Vec<Binding>,
    pub found: Found,
}

/// What the cache makes of a [`Dynamic`], given the answers that this node has had from DNS and DHCP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// The addresses that the names or the leases stand for.
    pub addresses: Vec<IpAddr>,
    /// The addresses in its status whose leases have ended. No node announces them.
    pub lapsed: Vec<IpAddr>,
    /// The leases that its status should show.
    pub bindings: Vec<Binding>,
    pub problem: Option<Problem>,
    /// A name has not been looked up yet, so the leader leaves the Service as it is.
    pub is_pending: bool,
}

impl Dynamic {
    pub fn new(request: Request, recorded: Vec<Binding>) -> Option<Box<Self>> {
        let is_dynamic = request.is_dynamic() || !recorded.is_empty();
        is_dynamic.then(|| Box::new(Self { request, recorded, found: Found::default() }))
    }

    pub fn uses_dhcp(&self) -> bool {
        self.request.dhcp.is_some() || !self.recorded.is_empty()
    }
}
