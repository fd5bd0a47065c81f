//! Two real nodes on one thread, stepped by hand so that `benches/hot_path.rs` can time one step alone.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::mailbox::Mailbox;
use super::runner::{Runner, Wiring};
use super::{Handover, Shared, link_settings};
use crate::config::{Group, Secret};
use crate::election::{self, Event, Role};
use crate::net::Links;
use crate::net::poller::Poller;
use crate::net::sys::boot_time;

/// The holder, and then the standby.
pub struct Pair([Runner; 2]);

impl Pair {
    /// `enter` moves the thread into node 0's or node 1's network namespace. Call it within a tokio runtime.
    pub fn new(vips: &[IpAddr], key: Option<&[u8]>, enter: impl Fn(usize)) -> Self {
        Self([0, 1].map(|node| {
            enter(node);
            plain_runner(vips, key)
        }))
    }

    /// Runs a planned move up to where the holder has let go, and its "go" waits in the successor's socket.
    pub fn offer(&mut self) {
        // Otherwise the frame budget would hold the announcement back.
        let rested = Instant::now() + Duration::from_millis(1100);
        loop {
            assert!(rested.elapsed() < Duration::from_secs(10), "the VIP did not move");
            if self.0[1].election.view(boot_time()).role == Role::Holder {
                self.0.reverse();
            }
            let [holder, standby] = &mut self.0;
            let losses = holder.journal.counters.losses;
            if Instant::now() > rested {
                holder.handle(Event::Move { to: None });
            }
            holder.turn();
            if holder.journal.counters.losses > losses {
                return;
            }
            standby.turn();
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The successor reads its sockets, finds the "go", takes the VIPs and announces them.
    pub fn take(&mut self) {
        let successor = &mut self.0[1];
        let before = (successor.journal.counters.gains, successor.links.frames_sent());
        successor.deliver();
        assert!(successor.journal.counters.gains > before.0, "the successor did not take the VIP");
        assert!(successor.links.frames_sent() > before.1, "the successor did not announce the VIP");
    }
}

/// A node with the default settings, in the calling thread's network namespace.
pub(super) fn plain_runner(vips: &[IpAddr], key: Option<&[u8]>) -> Runner {
    let election = election::Settings {
        vips: vips.to_vec(),
        heartbeat: Duration::from_millis(100),
        priority: 100,
        preempt_after: None,
        checked: false,
        lease: None,
        peers: Vec::new(),
        require: None,
    };
    let (name, ignore_macs) = Default::default();
    let group = Group {
        name,
        election,
        interface: None,
        ignore_macs,
        check: None,
        store: None,
        on_change: None,
        balance: None,
        routed: None,
        openstack: None,
        kube_vip_metrics: None,
    };
    let shared = Shared::new("bench", 7446, key.map(Secret::new).as_slice());
    let poller = Poller::new().expect("a poller");
    let links = Links::open(link_settings(&group), poller.clone()).expect("a link for the VIPs");
    let (inbox, transitions) = (Mailbox::new(poller.clone()).1, mpsc::channel(1).0);
    let wiring = Wiring { poller, inbox, transitions, store: None };
    let mut runner = Runner::new(&group, &shared, Handover::default(), links, wiring).expect("a runner");
    runner.peers.open_port();
    runner
}
