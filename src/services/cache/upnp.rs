//! Which ports the gateway is to forward to each address.
//!
//! A gateway lets only the address itself close its ports. So an address that loses its Service or its last endpoint
//! stays wanted, with every port filtered, until [`Cache::end_forwarding`].

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Cache;
use crate::election::assign::Eligible;
use crate::kubernetes::Key;
use crate::services::service::{Role, Service};
use crate::services::upnp::UpnpRequest;
use crate::services::{DesiredState, Port, Protocol};

const MAX_PORTS: usize = 100;

#[derive(Default)]
pub struct Forwardings {
    by_address: BTreeMap<IpAddr, Forwarding>,
    has_changed: bool,
}

/// The Services on one address that ask for UPnP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forwarding {
    pub services: Vec<Forward>,
    /// Why no node can ask the gateway. The Services then have no ports here.
    pub obstacle: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forward {
    pub key: Key,
    pub request: UpnpRequest,
    pub ports: Vec<Port>,
    /// The status is vipd's to write, and this is the address whose gateway it shows.
    pub writes_status: bool,
}

impl Cache {
    /// Call it before what is wanted of an address changes. Returns what is to be wanted in its place.
    pub(super) fn review_forwarding(&mut self, address: IpAddr, want: Option<DesiredState>) -> Option<DesiredState> {
        let asks = self.users_of(address).iter().any(|key| self.services[key].upnp.is_some());
        let old = self.forwardings.by_address.get(&address);
        if !asks && old.is_none() {
            return want;
        }
        let is_held = want.as_ref().is_some_and(|want| want.eligible != Eligible::Only(Vec::new()));
        let obstacle = match &want {
            _ if !self.settings.upnp => {
                Some("UPnP is off in vipd. The cluster's operator turns it on with --services-upnp")
            }
            _ if self.is_vip(address) => Some("its address is a group's VIP. Give the Service one of its own"),
            Some(want) if !self.announcing_by(want.announcing.as_ref()).on_link => {
                Some("its address is routed, and a gateway forwards only to its own link")
            }
            Some(_) => None,
            None => old.and_then(|old| old.obstacle),
        };
        let services = if is_held || self.is_vip(address) { self.forwards(address, obstacle) } else { Vec::new() };
        let stays = !is_held && obstacle.is_none() && old.is_some() && !self.is_for_another(address);
        let new = Forwarding { services, obstacle };
        if old.map_or(!new.services.is_empty(), |old| *old != new) {
            self.forwardings.by_address.insert(address, new);
            self.forwardings.has_changed = true;
        }
        let last = self.wanted.get(&address).filter(|_| stays).cloned().flatten();
        last.map(|last| DesiredState { ports: last.ports.as_ref().map(|_| Vec::new()), has_egress: false, ..last })
            .or(want)
    }

    /// Whether something other than vipd's Services may be about to use the address.
    fn is_for_another(&self, address: IpAddr) -> bool {
        let is_anothers = |it: &Service| it.role != Role::Served || self.kube_vip_leases.blocks(it);
        self.owners.get(address).is_some() || self.users_of(address).iter().any(|key| is_anothers(&self.services[key]))
    }

    fn forwards(&self, address: IpAddr, obstacle: Option<&str>) -> Vec<Forward> {
        let (sharers, mut forwards) = (self.sharers(address), Vec::new());
        for (place, &(key, service)) in sharers.iter().enumerate() {
            // kube-proxy takes the ports only of an address in the status. Until then, they would lead to the node.
            let Some(request) = service.upnp.as_deref().filter(|_| service.assigned.contains(&address)) else {
                continue;
            };
            // The gateway has each port once, so it can lead to only one of a Service's IPv4 addresses.
            if address.is_ipv4() && service.assigned.iter().find(|it| it.is_ipv4()) != Some(&address) {
                continue;
            }
            // One Service must not expose another's port by naming it too.
            let is_own = |port: &Port| sharers[..place].iter().all(|(_, earlier)| !earlier.ports.contains(port));
            let mut ports = Vec::from_iter(service.ports.iter().copied().filter(is_own));
            let mut request = request.clone();
            if ports.extract_if(.., |port| port.protocol == Protocol::Sctp).count() > 0 {
                request.problem.get_or_insert("UPnP forwards no SCTP port".into());
            }
            if ports.len() > MAX_PORTS {
                request.problem.get_or_insert(format!("only the first {MAX_PORTS} of its ports are forwarded"));
            }
            ports.truncate(if request.is_on && obstacle.is_none() { MAX_PORTS } else { 0 });
            let has_status =
                self.settings.writes_status && (self.settings.allocates() || !service.requested.is_empty());
            forwards.push(Forward { key: key.clone(), request, ports, writes_status: has_status && address.is_ipv4() });
        }
        forwards
    }

    /// All of them, if any has changed since the last call.
    pub fn changed_forwardings(&mut self) -> Option<BTreeMap<IpAddr, Forwarding>> {
        std::mem::take(&mut self.forwardings.has_changed).then(|| self.forwardings.by_address.clone())
    }

    /// The holder has had time to close the ports of an address that has none to forward any more.
    pub fn end_forwarding(&mut self, address: IpAddr) {
        if self.forwardings.by_address.get(&address).is_some_and(|it| it.services.is_empty()) {
            self.forwardings.by_address.remove(&address);
            self.forwardings.has_changed = true;
            self.dirty_addresses.insert(address);
        }
    }
}
