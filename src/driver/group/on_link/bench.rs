//! Two real nodes on one thread, stepped by hand so that the hot path can be measured alone.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::OnLink;
use crate::base::BootTime;
use crate::config::{Group, Secret};
use crate::driver::group::running::{Context, Mode};
use crate::driver::group::{Handover, HookEvent};
use crate::driver::{Mailbox, Shared};
use crate::election::{self, Event, Role};
use crate::net::Network;
use crate::net::poller::{Poller, Token};
use crate::net::topology::Change;

/// The holder, and then the standby.
pub struct Pair([Node; 2]);

impl Pair {
    /// `enter` moves the thread into node 0's or node 1's network namespace. Call it within a tokio runtime.
    pub fn new(vips: &[IpAddr], key: Option<&[u8]>, enter: impl Fn(usize)) -> Self {
        Self([0, 1].map(|node| {
            enter(node);
            Node::new(vips, key, mpsc::channel(1).0)
        }))
    }

    /// Runs a planned move up to where the holder has let go, and its "go" waits in the successor's socket.
    pub fn offer(&mut self) {
        // Otherwise the frame budget would hold the announcement back.
        let rested = Instant::now() + Duration::from_millis(1100);
        loop {
            assert!(rested.elapsed() < Duration::from_secs(10), "the VIP did not move");
            if self.0[1].mode.view().role == Role::Holder {
                self.0.reverse();
            }
            let [holder, standby] = &mut self.0;
            let losses = holder.cx.log.counters.losses;
            if Instant::now() > rested {
                holder.mode.handle(&mut holder.cx, &mut holder.network, Event::Move { to: None });
            }
            holder.turn();
            if holder.cx.log.counters.losses > losses {
                return;
            }
            standby.turn();
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The successor reads its sockets, finds the "go", takes the VIPs and announces them.
    /// Returns whether it did.
    pub fn take(&mut self) -> bool {
        let successor = &mut self.0[1];
        let before = (successor.cx.log.counters.gains, successor.mode.effects.links.frames_sent);
        successor.deliver();
        successor.cx.log.counters.gains > before.0 && successor.mode.effects.links.frames_sent > before.1
    }
}

/// A node with the default settings, in the calling thread's network namespace.
pub(super) struct Node {
    pub mode: OnLink,
    pub cx: Context,
    pub network: Network,
    poller: Poller,
    ready: Vec<Token>,
    changes: Vec<Change>,
}

impl Node {
    pub fn new(vips: &[IpAddr], key: Option<&[u8]>, hooks: mpsc::Sender<HookEvent>) -> Self {
        let (shared, poller) = (Shared::new("bench", 7446, key.map(Secret::new).as_slice()), Poller::new().unwrap());
        let (mut network, cx) = (Network::open(&poller).unwrap(), Context::new(vips, None, hooks));
        let mode =
            OnLink::new(&group(vips), &shared, Handover::default(), Mailbox::new(poller.waker()).0, &cx, &mut network)
                .unwrap();
        Self { mode, cx, network, poller, ready: Vec::new(), changes: Vec::with_capacity(8) }
    }

    pub fn deliver(&mut self) {
        self.poller.wait(BootTime::default(), &mut self.ready).unwrap();
        self.network.read(&self.ready, &mut self.changes);
        self.mode.links_changed(&self.changes);
        self.ready.clear();
        self.changes.clear();
        self.mode.deliver(&mut self.cx, &mut self.network);
    }

    pub fn turn(&mut self) {
        self.deliver();
        self.mode.advance(&mut self.cx, &mut self.network);
    }
}

fn group(vips: &[IpAddr]) -> Group {
    let election = election::Settings {
        vips: vips.to_vec(),
        heartbeat: Duration::from_millis(100),
        priority: 100,
        preempt_after: None,
        checked: false,
        check_required: false,
        witness: false,
        lease: None,
        peers: Vec::new(),
        require: None,
        rate: None,
    };
    let (name, ignore_macs) = Default::default();
    Group {
        name,
        election,
        vips: vips.iter().map(|&vip| vip.into()).collect(),
        interface: None,
        ignore_macs,
        checks: Vec::new(),
        store: None,
        hooks: Vec::new(),
        balance: None,
        routed: None,
        openstack: None,
        dhcp: None,
        kube_vip_metrics: None,
    }
}
