//! The routes that this node announces, and the peers that carry them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use super::peer::{Mailbox, Peer, PeerView};
use super::session::{Ending, Routes};
use crate::base::lock;
use crate::config::{Advertisements, Attributes, BgpSession, ListedSession, Recipients};

/// Any number of groups may share a speaker with the Services. Dropping it shuts its sessions down.
///
/// Only [`Speaker::stop`] and the drop wait for a session to end.
pub struct Speaker(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    serves: String,
    configured: Vec<BgpSession>,
    listed: Vec<ListedSession>,
    /// `None` until the first announcement or withdrawal.
    routes: Option<BTreeMap<IpAddr, Advertisements>>,
    complete: bool,
    peers: PeerThreads,
    /// Those that have been told to stop, and may not have done so yet.
    ending: PeerThreads,
}

impl Speaker {
    /// `serves` tells this process from another vipd that dials the same router. It has no spaces.
    ///
    /// Nothing is dialled before the first [`Speaker::announce`] or [`Speaker::withdraw`].
    pub fn new(serves: String) -> Self {
        Self(Mutex::new(Inner { serves, ..Inner::default() }))
    }

    /// Sets the sessions of `--bgp-peer`. Those that are as before stay up, and after an error all do.
    pub fn configure(&self, configured: Vec<BgpSession>) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let routers = Router::all(&configured, &inner.listed);
        inner.dial(routers).map(|()| inner.configured = configured)
    }

    /// Does the same for the sessions that are listed for the Services alone.
    pub fn set_listed(&self, listed: Vec<ListedSession>) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let routers = Router::all(&inner.configured, &listed);
        inner.dial(routers).map(|()| inner.listed = listed)
    }

    /// The longest that a router may keep the routes of a vipd that is dead or frozen.
    pub fn route_lifetime(&self) -> Option<Duration> {
        let inner = lock(&self.0);
        let sessions = inner.peers.0.iter().map(|peer| &peer.router.session);
        sessions.map(|session| session.hold_time + session.graceful_restart.unwrap_or_default()).max()
    }

    /// Adds the routes, or changes them in place. One that is as before costs no message.
    pub fn announce<'a>(&self, routes: impl IntoIterator<Item = (IpAddr, &'a Advertisements)>) {
        self.change(routes.into_iter().map(|(vip, advertisements)| (vip, Some(advertisements))));
    }

    pub fn withdraw(&self, vips: &[IpAddr]) {
        self.change(vips.iter().map(|vip| (*vip, None)));
    }

    /// Says that no route of the last run is still to come. That ends a graceful restart.
    pub fn complete(&self) {
        let mut inner = lock(&self.0);
        inner.complete = true;
        inner.update_peers();
    }

    pub fn view(&self, recipients: &Recipients) -> Vec<PeerView> {
        let inner = lock(&self.0);
        inner.peers.0.iter().filter(|it| it.router.is_among(recipients)).filter_map(|it| it.mailbox.view()).collect()
    }

    /// Ends every session. Returns once the final messages have been handed to the kernel.
    pub fn stop(&self, ending: Ending) {
        let mut inner = lock(&self.0);
        inner.peers.stop(ending);
        inner.ending.stop(ending);
    }

    fn change<'a>(&self, changes: impl Iterator<Item = (IpAddr, Option<&'a Advertisements>)>) {
        let inner = &mut *lock(&self.0);
        let mut has_changed = inner.routes.is_none();
        let routes = inner.routes.get_or_insert_default();
        for (vip, advertisements) in changes {
            if routes.get(&vip) != advertisements {
                match advertisements {
                    Some(advertisements) => routes.insert(vip, advertisements.clone()),
                    None => routes.remove(&vip),
                };
                inner.peers.0.iter_mut().for_each(|peer| peer.set_route(vip, advertisements));
                has_changed = true;
            }
        }
        if has_changed {
            inner.update_peers();
        }
    }
}

impl Inner {
    /// Starts and stops sessions until there is one with each of these routers, and no other.
    fn dial(&mut self, routers: Vec<Router>) -> io::Result<()> {
        if self.peers.0.iter().map(|peer| &peer.router).eq(&routers) {
            return Ok(());
        }
        let (mut started, mut queues) = (PeerThreads::default(), Vec::new());
        for router in routers.iter().filter(|new| self.peers.0.iter().all(|old| old.router.session != new.session)) {
            let (queue, predecessors) = mpsc::channel();
            match PeerThread::start(router.clone(), self.serves.clone(), predecessors) {
                Ok(peer) => started.0.push(peer),
                Err(error) => {
                    // The threads cannot end while they wait for their predecessors.
                    drop(queues);
                    return Err(error);
                }
            }
            queues.push(queue);
        }

        self.ending.0.retain(|peer| !peer.thread.is_finished());
        for old in self.peers.0.extract_if(.., |old| routers.iter().all(|new| new.session != old.router.session)) {
            // A router that is not dialled again must not keep the routes for a graceful restart.
            let stays = routers.iter().any(|new| new.is(&old.router.session));
            old.mailbox.stop(if stays { Ending::Restart } else { Ending::Shutdown });
            self.ending.0.push(old);
        }
        for (new, queue) in started.0.iter().zip(queues) {
            let predecessors = self.ending.0.extract_if(.., |old| new.router.is(&old.router.session));
            predecessors.for_each(|old| _ = queue.send(old.thread));
        }

        started.0.append(&mut self.peers.0);
        for router in routers {
            let Some(index) = started.0.iter().position(|peer| peer.router.session == router.session) else { continue };
            let mut peer = PeerThread { router, ..started.0.swap_remove(index) };
            self.routes.iter().flatten().for_each(|(vip, advertisements)| peer.set_route(*vip, Some(advertisements)));
            self.peers.0.push(peer);
        }
        self.update_peers();
        Ok(())
    }

    fn update_peers(&self) {
        for peer in self.peers.0.iter().filter(|_| self.routes.is_some()) {
            peer.mailbox.set_routes(peer.routes.clone(), self.complete);
        }
    }
}

/// A session, and the ways in which an advertisement can refer to it.
#[derive(Clone, PartialEq)]
struct Router {
    session: BgpSession,
    names: Vec<String>,
    is_configured: bool,
}

impl Router {
    /// A router takes one session from a node. If it is given twice, it has both names and the first one's settings.
    fn all(configured: &[BgpSession], listed: &[ListedSession]) -> Vec<Self> {
        let new = |session: &BgpSession, is_configured| Self {
            session: session.clone(),
            names: vec![session.peer.to_string()],
            is_configured,
        };
        let mut routers = Vec::from_iter(configured.iter().map(|session| new(session, true)));
        for ListedSession { name, session } in listed {
            if !routers.iter().any(|router| router.is(session)) {
                routers.push(new(session, false));
            }
            routers.iter_mut().filter(|router| router.is(session)).for_each(|router| router.names.push(name.clone()));
        }
        routers
    }

    /// Whether the session is with this router, whatever its other settings.
    fn is(&self, session: &BgpSession) -> bool {
        self.session.peer.to_string() == session.peer.to_string()
    }

    fn is_among(&self, recipients: &Recipients) -> bool {
        match recipients {
            Recipients::All => true,
            Recipients::Configured => self.is_configured,
            Recipients::Named(names) => self.names.iter().any(|name| names.contains(name)),
        }
    }

    fn attributes<'a>(&self, advertisements: &'a Advertisements) -> Option<&'a Arc<Attributes>> {
        advertisements.iter().find(|it| self.is_among(&it.recipients)).map(|it| &it.attributes)
    }
}

struct PeerThread {
    router: Router,
    /// Those of the speaker's routes that this router is to have.
    routes: Arc<Routes>,
    mailbox: Arc<Mailbox>,
    thread: JoinHandle<()>,
}

impl PeerThread {
    /// The thread first waits for its `predecessors`, which are ending earlier sessions with the same router.
    fn start(router: Router, serves: String, predecessors: mpsc::Receiver<JoinHandle<()>>) -> io::Result<Self> {
        let mailbox = Arc::new(Mailbox::new()?);
        let peer = Peer::new(router.session.clone(), serves, mailbox.clone());
        let thread = thread::Builder::new().name("bgp".into()).spawn(|| {
            predecessors.into_iter().for_each(|predecessor| drop(predecessor.join()));
            peer.run();
        })?;
        Ok(Self { router, routes: Arc::default(), mailbox, thread })
    }

    fn set_route(&mut self, vip: IpAddr, advertisements: Option<&Advertisements>) {
        match advertisements.and_then(|advertisements| self.router.attributes(advertisements)) {
            attributes if attributes == self.routes.get(&vip) => {}
            Some(attributes) => _ = Arc::make_mut(&mut self.routes).insert(vip, attributes.clone()),
            None => _ = Arc::make_mut(&mut self.routes).remove(&vip),
        }
    }
}

#[derive(Default)]
struct PeerThreads(Vec<PeerThread>);

impl PeerThreads {
    fn stop(&mut self, ending: Ending) {
        self.0.iter().for_each(|peer| peer.mailbox.stop(ending));
        mem::take(&mut self.0).into_iter().for_each(|peer| drop(peer.thread.join()));
    }
}

impl Drop for PeerThreads {
    fn drop(&mut self) {
        self.stop(Ending::Shutdown);
    }
}
