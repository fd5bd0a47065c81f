//! What a Service may ask of a DHCP server, and accept from it.
//!
//! A server tells its clients apart by what they say of themselves, and whoever may edit a Service chooses that.

use std::net::IpAddr;

use super::{Cache, ClientKey, Owner, namespace};
use crate::base::Family;
use crate::kubernetes::Key;
use crate::services::dynamic::Dynamic;
use crate::services::service::{Problem, Service};

pub const MAX_LEASES: usize = 256;
const MAX_LEASES_PER_NAMESPACE: usize = 64;

impl Cache {
    /// Whether a client may request an address that it is offered. One that gives a node's MAC is offered that node's.
    /// The error completes "the server gives this address, which".
    pub(super) fn check_lease(&self, (key, _): &ClientKey, address: IpAddr) -> Result<(), String> {
        let service = self.services.get(key).ok_or("is for a Service that is gone")?;
        let mut recorded = service.dynamic.iter().flat_map(|dynamic| &dynamic.recorded);
        let had_it = recorded.any(|binding| binding.lease.address == address);
        let has_it = service.assigned.contains(&address);
        let is_against = |owner: &Owner| !has_it || !matches!(owner, Owner::NodeAlias | Owner::ApiUrl);
        if let Some(owner) = self.owners.get(address).filter(is_against) {
            return Err(format!("is {}", owner.description()));
        }
        match (self.pools.containing(address), self.other_holders(key, address).next()) {
            _ if has_it => Ok(()),
            (Some(pool), _) => Err(format!("is in the pool {}", pool.name)),
            _ if had_it => Ok(()),
            _ if !self.dhcp.is_leading => Err("is for the leader to accept".into()),
            (_, Some((other, _))) => Err(format!("belongs to {other}")),
            (None, None) => Ok(()),
        }
    }

    /// Whether a Service may ask for its leases, as the client that it says it is.
    pub(super) fn check_dhcp(&self, key: &Key, service: &Service, dynamic: &Dynamic) -> Result<(), Problem> {
        let (Some(request), Some(requester)) = (&dynamic.request.dhcp, dynamic.requester()) else { return Ok(()) };
        let has =
            |family: &Family| dynamic.recorded.iter().any(|it| it.family() == *family && it.requester == requester);
        if request.families.iter().all(has) {
            return Ok(());
        }
        request.families.iter().try_for_each(|family| self.check_pools_allow_dhcp(key, service, *family))?;
        if !self.may_choose_link(service) {
            let why =
                "it asks for DHCP on a link that no DHCP pool has. Add the link to a pool's `interfaces`, or name none";
            return Err(Problem::new("BadRequest", why));
        }
        let left_behind = self.dhcp.left_behind.values().filter(|(other, _)| namespace(other) == namespace(key));
        let mut in_all = request.families.len() + self.dhcp.left_behind.len();
        let mut in_namespace = request.families.len() + left_behind.count();
        for ((other, family), claim) in self.dhcp.claims.iter().filter(|((other, _), _)| other != key) {
            let is_neighbour = namespace(other) == namespace(key);
            let may_clash = request.families.contains(family) || !is_neighbour;
            if let Some(part) = requester.common_part(claim).filter(|_| may_clash) {
                return Err(in_use(format!("{other} has {part} for DHCP. Remove the annotation, or give another")));
            }
            (in_all, in_namespace) = (in_all + 1, in_namespace + usize::from(is_neighbour));
        }
        let is_admitted = request.families.iter().all(|family| self.dhcp.client(key, *family).is_some());
        if !is_admitted && (in_all > MAX_LEASES || in_namespace > MAX_LEASES_PER_NAMESPACE) {
            let why = format!(
                "the Services may have {MAX_LEASES} DHCP leases, and those of one namespace {MAX_LEASES_PER_NAMESPACE}. \
                 Use a pool of addresses for more"
            );
            return Err(Problem::new("TooManyLeases", why));
        }
        let nodes = self.nodes.iter().map(|(name, _)| name).chain([&self.nodes.own_name]).map(|name| ("Node", &**name));
        let groups = self.settings.reserved_host_names.iter().map(|name| ("group", &**name));
        match nodes.chain(groups).find(|(_, name)| requester.is_named(name)) {
            Some((kind, name)) => Err(in_use(format!("its DHCP host name is that of the {kind} {name}. Give another"))),
            None => Ok(()),
        }
    }

    /// Whoever chooses the link chooses the server, which on a pod's link is that pod. So where pools limit a Service's
    /// addresses, the link must be one that the operator has allowed.
    pub(super) fn may_choose_link(&self, service: &Service) -> bool {
        let Some(link) = service.interface.as_deref() else { return true };
        let mut dhcp_pools = self.pools.list.iter().filter(|pool| !pool.dhcp.is_empty());
        !self.settings.allocates()
            || self.pools.cloud_provider.is_in_use
            || service.vlan.is_some()
            || self.settings.interface.as_deref() == Some(link)
            || dhcp_pools.any(|pool| pool.interfaces.iter().any(|it| it == link))
    }

    /// Pools say which addresses a Service may have, so one of them must allow DHCP. kube-vip-cloud-provider's allow
    /// any request.
    fn check_pools_allow_dhcp(&self, key: &Key, service: &Service, family: Family) -> Result<(), Problem> {
        if !self.settings.allocates() {
            return Ok(());
        }
        if !service.families.contains(&family) {
            return Err(Problem::new(
                "BadRequest",
                format!("it asks DHCP for {family}, which is not in spec.ipFamilies"),
            ));
        }
        self.pools_for(key, service)?;
        let is_named = |name: &str| service.pool.as_deref().is_none_or(|named| named == name);
        let mut usable = self.pools.usable_by(self.applicant(key, service));
        let is_free_to_ask = self.pools.cloud_provider.is_in_use && service.pool.is_none();
        if is_free_to_ask || usable.any(|(_, pool)| pool.dhcp.contains(&family) && is_named(&pool.name)) {
            return Ok(());
        }
        let word = if family == Family::V4 { "dhcp" } else { "dhcp6" };
        let why = format!(
            "it asks for DHCP, and none of its pools has `{word}` among its addresses. Add that, or remove the request"
        );
        Err(Problem::new("BadRequest", why))
    }
}

fn in_use(why: String) -> Problem {
    Problem::new("IdentityInUse", why)
}
