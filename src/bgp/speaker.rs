//! The routes that this node announces, and the peers that carry them.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::peer::{Mailbox, Peer, PeerView};
use super::session::{Ending, Routes};
use crate::base::lock;
use crate::config::{Attributes, Bgp, BgpPeer};

/// Any number of groups may share a speaker. Dropping it shuts its sessions down.
pub struct Speaker(Mutex<Inner>);

struct Inner {
    settings: Arc<Bgp>,
    /// `None` until the first announcement or withdrawal.
    routes: Option<Arc<Routes>>,
    complete: bool,
    peers: PeerThreads,
}

impl Speaker {
    /// Nothing is dialled before the first [`Speaker::announce`] or [`Speaker::withdraw`].
    pub fn start(settings: Bgp) -> io::Result<Self> {
        let settings = Arc::new(settings);
        let peers = PeerThreads::start(&settings)?;
        Ok(Self(Mutex::new(Inner { settings, routes: None, complete: false, peers })))
    }

    /// If the settings differ, opens new sessions that carry the same routes. After an error the old ones go on.
    pub fn configure(&self, settings: &Bgp) -> io::Result<()> {
        let mut inner = lock(&self.0);
        if *inner.settings == *settings {
            return Ok(());
        }
        let settings = Arc::new(settings.clone());
        let peers = PeerThreads::start(&settings)?;
        // A router that is not dialled again must not keep the routes for a graceful restart.
        inner.peers.stop(|old| {
            let stays = settings.peers.iter().any(|new| new.to_string() == old.to_string());
            if stays { Ending::Restart } else { Ending::Shutdown }
        });
        (inner.settings, inner.peers) = (settings, peers);
        inner.update_peers();
        Ok(())
    }

    pub fn settings(&self) -> Arc<Bgp> {
        lock(&self.0).settings.clone()
    }

    pub fn announce(&self, vips: &[IpAddr], attributes: &Attributes) {
        let attributes = Arc::new(attributes.clone());
        self.change(|routes| routes.extend(vips.iter().map(|vip| (*vip, attributes.clone()))));
    }

    pub fn withdraw(&self, vips: &[IpAddr]) {
        self.change(|routes| vips.iter().for_each(|vip| drop(routes.remove(vip))));
    }

    /// Says that no route of the last run is still to come. That ends a graceful restart.
    pub fn complete(&self) {
        let mut inner = lock(&self.0);
        inner.complete = true;
        inner.update_peers();
    }

    pub fn view(&self) -> Vec<PeerView> {
        lock(&self.0).peers.0.iter().filter_map(|peer| peer.mailbox.view()).collect()
    }

    /// Ends every session. Returns once the final messages have been handed to the kernel.
    pub fn stop(&self, ending: Ending) {
        lock(&self.0).peers.stop(|_| ending);
    }

    fn change(&self, change: impl FnOnce(&mut Routes)) {
        let mut inner = lock(&self.0);
        change(Arc::make_mut(inner.routes.get_or_insert_default()));
        inner.update_peers();
    }
}

impl Inner {
    fn update_peers(&self) {
        let Some(routes) = &self.routes else { return };
        self.peers.0.iter().for_each(|peer| peer.mailbox.set_routes(routes.clone(), self.complete));
    }
}

struct PeerThread {
    settings: BgpPeer,
    mailbox: Arc<Mailbox>,
    thread: JoinHandle<()>,
}

struct PeerThreads(Vec<PeerThread>);

impl PeerThreads {
    fn start(speaker: &Arc<Bgp>) -> io::Result<Self> {
        let mut started = Self(Vec::new());
        for settings in &speaker.peers {
            let mailbox = Arc::new(Mailbox::new()?);
            let peer = Peer::new(speaker.clone(), settings.clone(), mailbox.clone());
            let thread = thread::Builder::new().name("bgp".into()).spawn(|| peer.run())?;
            started.0.push(PeerThread { settings: settings.clone(), mailbox, thread });
        }
        Ok(started)
    }

    fn stop(&mut self, ending: impl Fn(&BgpPeer) -> Ending) {
        self.0.iter().for_each(|peer| peer.mailbox.stop(ending(&peer.settings)));
        for peer in self.0.drain(..) {
            peer.thread.join().ok();
        }
    }
}

impl Drop for PeerThreads {
    fn drop(&mut self) {
        self.stop(|_| Ending::Shutdown);
    }
}
