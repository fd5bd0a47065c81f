//! Tells the cache which addresses are in use around this node. It runs on the Services' loop, and outlasts reloads.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::base::BootTime;
use crate::driver::event_loop::{Driver, EventLoop};
use crate::election::timing::PRESENCE_EVERY;
use crate::net::sys::boot_time;
use crate::net::topology::Change;
use crate::net::{IPVS_LINK, Network, Survey};
use crate::services::LocalNetwork;

const READ_EVERY: Duration = Duration::from_millis(400);
/// The node listens this much longer than the time between a holder's probes, as one probe may be lost.
const LISTEN_MARGIN: Duration = Duration::from_millis(600);
/// A VIP is most at risk while its group has no holder, so it is remembered for long after it was last heard.
const REMEMBER_FOR: Duration = Duration::from_secs(600);
const MAX_VIPS: usize = 4096;

/// The survey ends when this and every receiver have been dropped.
pub struct LocalNetworkWatcher {
    network: watch::Receiver<Option<LocalNetwork>>,
    interface: watch::Sender<Option<String>>,
}

impl LocalNetworkWatcher {
    pub(super) fn start(event_loop: &EventLoop) -> Self {
        let ((found, network), (interface, named)) = (watch::channel(None), watch::channel(None));
        let (survey, addresses, last_heard) = Default::default();
        let surveyor = Surveyor {
            survey,
            addresses,
            is_outdated: true,
            started: boot_time(),
            last_heard,
            found,
            interface: named,
        };
        drop(event_loop.add(event_loop.new_waker().token(), |_| Ok(surveyor)));
        Self { network, interface }
    }

    /// `interface` is the link that the settings name for the Services.
    pub fn subscribe(&self, interface: Option<String>) -> watch::Receiver<Option<LocalNetwork>> {
        self.interface.send_replace(interface);
        self.network.clone()
    }
}

struct Surveyor {
    survey: Survey,
    addresses: Arc<BTreeSet<IpAddr>>,
    is_outdated: bool,
    started: BootTime,
    last_heard: BTreeMap<IpAddr, BootTime>,
    found: watch::Sender<Option<LocalNetwork>>,
    interface: watch::Receiver<Option<String>>,
}

impl Driver for Surveyor {
    fn links_changed(&mut self, _: &[Change]) -> bool {
        self.is_outdated = true;
        false
    }

    fn advance(&mut self, network: &mut Network) -> Option<BootTime> {
        let (now, topology, interface) = (boot_time(), network.topology(), self.interface.borrow().clone());
        if mem::take(&mut self.is_outdated) {
            self.survey.update(topology);
            let links = topology.links.values().filter(|link| link.name != IPVS_LINK);
            self.addresses = Arc::new(links.flat_map(|link| &link.addresses).map(|it| it.net.addr()).collect());
        }
        for vip in self.survey.take_vips(interface.as_deref(), topology) {
            if self.last_heard.len() < MAX_VIPS || self.last_heard.contains_key(&vip) {
                self.last_heard.insert(vip, now);
            }
        }
        self.last_heard.retain(|_, heard| now - *heard < REMEMBER_FOR);
        let found = Some(LocalNetwork {
            addresses: self.addresses.clone(),
            own: self.survey.own_addresses(),
            gateways: topology.default_routes.iter().filter_map(|route| route.gateway).collect(),
            broadcasts: self.survey.broadcasts(),
            links: topology
                .links
                .values()
                .flat_map(|it| it.alternative_names.iter().chain([&it.name]))
                .cloned()
                .collect(),
            subnets: self.survey.subnets().copied().collect(),
            vips: self.last_heard.keys().copied().collect(),
            ipvs_mode: topology.link_named(IPVS_LINK).is_some(),
            has_listened: now - self.started > PRESENCE_EVERY * (1 << self.survey.slowdown) + LISTEN_MARGIN,
        });
        self.found.send_if_modified(|told| mem::replace(told, found) != *told);
        (!self.found.is_closed()).then_some(now + READ_EVERY)
    }
}
