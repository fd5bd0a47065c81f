//! A thread that tells the cache which addresses are in use around this node. It outlasts reloads.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::watch;

use crate::net::Survey;
use crate::services::LocalNetwork;

const READ_EVERY: Duration = Duration::from_millis(400);
/// A group's holder probes twice a second, and one probe may be lost.
const LISTEN_FOR: Duration = Duration::from_millis(1100);
/// A VIP is most at risk while its group has no holder, so it is remembered for long after it was last heard.
const REMEMBER_FOR: Duration = Duration::from_secs(600);
const MAX_VIPS: usize = 4096;

/// The thread ends when this and every receiver have been dropped.
pub struct LocalNetworkWatcher {
    network: watch::Receiver<Option<LocalNetwork>>,
    interface: watch::Sender<Option<String>>,
}

impl LocalNetworkWatcher {
    pub fn start() -> io::Result<Self> {
        let survey = Survey::open()?;
        let ((found, network), (interface, named)) = (watch::channel(None), watch::channel(None));
        thread::Builder::new().name("local network".into()).spawn(move || run(survey, &found, &named))?;
        Ok(Self { network, interface })
    }

    /// `interface` is the link that the settings name for the Services.
    pub fn subscribe(&self, interface: Option<String>) -> watch::Receiver<Option<LocalNetwork>> {
        self.interface.send_replace(interface);
        self.network.clone()
    }
}

fn run(mut survey: Survey, found: &watch::Sender<Option<LocalNetwork>>, interface: &watch::Receiver<Option<String>>) {
    let (started, mut last_heard) = (Instant::now(), BTreeMap::<IpAddr, Instant>::new());
    while !found.is_closed() {
        survey.catch_up();
        let (now, interface) = (Instant::now(), interface.borrow().clone());
        for vip in survey.take_vips(interface.as_deref()) {
            if last_heard.len() < MAX_VIPS || last_heard.contains_key(&vip) {
                last_heard.insert(vip, now);
            }
        }
        last_heard.retain(|_, heard| now - *heard < REMEMBER_FOR);
        let network = Some(LocalNetwork {
            own: survey.own_addresses(),
            gateways: survey.gateways(),
            broadcasts: survey.broadcasts(),
            vips: last_heard.keys().copied().collect(),
            ipvs_mode: survey.has_ipvs_link(),
            has_listened: now - started > LISTEN_FOR,
        });
        found.send_if_modified(|told| std::mem::replace(told, network) != *told);
        thread::sleep(READ_EVERY);
    }
}
