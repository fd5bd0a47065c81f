//! The loop on the thread of a group that is announced by BGP or through a routing table.

mod announcer;
mod sessions;

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use tokio::runtime;
use tokio::sync::oneshot;
use tracing::info;

pub use self::announcer::Announcer;
pub use self::sessions::{Owner, Sessions};
use super::journal::Journal;
use super::mailbox::Mail;
use super::runner::Wiring;
use super::{Handover, SetupError, Shared, Snapshot, link_settings};
use crate::base::Mac;
use crate::config::{self, Group};
use crate::driver::local_sockets::LocalSockets;
use crate::election::routed::{Action, Event, Routed, Rules};
use crate::election::{Change, HolderState, LinkState, MoveError, Node, Start, Stop, View};
use crate::net::RoutedAddresses;
use crate::net::sys::boot_time;
use crate::store::StoreHandle;

pub struct RoutedRunner {
    machine: Routed,
    vips: Vec<IpAddr>,
    /// The address that stands for this node. It is chosen once, or the node would not know its own Lease.
    me: Option<IpAddr>,
    addresses: RoutedAddresses,
    announcer: Announcer,
    sockets: LocalSockets,
    wiring: Wiring,
    journal: Journal,
    /// Why the kernel refused the address or the route, until it takes them.
    refusal: Option<String>,
    /// The kernel refused to remove the addresses, so each turn tries again.
    unreleased: bool,
    in_place: bool,
    stoppers: Vec<oneshot::Sender<Handover>>,
    holder_state: Option<HolderState>,
}

impl RoutedRunner {
    pub fn new(
        group: &Group,
        settings: &config::Routed,
        shared: &Shared,
        handover: Handover,
        wiring: Wiring,
    ) -> Result<Self, SetupError> {
        let (vips, addresses) =
            (&group.election.vips, RoutedAddresses::open(link_settings(group))?.with_rules(settings.addresses));
        let start = match handover.holder_state {
            Some(holder_state) if addresses.is_present() => Start::Inherited(holder_state),
            _ if addresses.has_leftover() => Start::Leftover,
            _ => Start::Clean,
        };
        let source = match &settings.announcer {
            config::Announcer::Bgp(bgp, _) => bgp.peers.iter().find_map(|peer| peer.source.filter(is_global)),
            config::Announcer::Table(_) => None,
        };
        let rules = Rules { elect: settings.elect, struggles_together: settings.depends_on_etcd };
        let mut runner = Self {
            machine: Routed::new(&group.election, rules, start, handover.drained, boot_time()),
            vips: vips.clone(),
            me: source.or(addresses.own_address()),
            addresses,
            announcer: Announcer::open(&settings.announcer, Owner::Group(vips[0]), vips, &shared.sessions)?,
            sockets: LocalSockets::on(runtime::Handle::current()),
            journal: Journal::new(vips, wiring.transitions.clone()),
            wiring,
            refusal: None,
            unreleased: false,
            in_place: false,
            stoppers: Vec::new(),
            holder_state: None,
        };
        runner.introduce();
        Ok(runner)
    }

    /// Runs until the group has stopped. `record` is called before any mail goes unanswered.
    pub fn run(mut self, record: impl FnOnce(Snapshot, Handover)) -> io::Result<()> {
        while let Some(deadline) = self.machine.deadline() {
            self.wiring.poller.wait(deadline)?;
            while let Ok(mail) = self.wiring.inbox.try_recv() {
                self.read(mail);
            }
            // A node may get its first address after vipd has started.
            self.addresses.review();
            if self.me.is_none() && self.wiring.store.is_some() && deadline <= boot_time() {
                self.me = self.addresses.own_address();
                self.introduce();
            }
            self.handle(Event::Reachable(self.announcer.is_heard()));
            self.handle(Event::Timeout);
            if self.unreleased {
                self.release();
            }
        }
        let snapshot = self.snapshot();
        let handover = Handover { holder_state: self.holder_state, drained: snapshot.view.drained };
        record(snapshot, handover);
        // The process may exit as soon as it has the reply, so the sessions end first.
        if self.in_place {
            self.announcer.park()
        } else {
            drop(self.announcer)
        }
        drop((self.wiring, self.journal));
        self.sockets.wait();
        self.stoppers.into_iter().for_each(|reply| _ = reply.send(handover));
        Ok(())
    }

    fn release(&mut self) {
        self.unreleased = !self.journal.attempt("remove", self.addresses.release());
        self.sockets.close(self.addresses.absent());
    }

    fn introduce(&mut self) {
        if let Some(store) = &self.wiring.store {
            store.set_addresses(&self.vips, self.me.as_slice(), &[]);
        }
        self.me.into_iter().for_each(|me| self.machine.set_identity(me));
    }

    fn read(&mut self, mail: Mail) {
        let store = self.wiring.store.as_ref();
        match mail {
            Mail::Store(event) => {
                let remote = store.is_some_and(StoreHandle::uses_another_control_plane);
                self.handle(Event::Store { event, remote });
            }
            Mail::Check(checked) => {
                let (outcome, why) = checked.verdict_on(self.machine.view(boot_time()).role);
                self.journal.checked(outcome, why);
                self.handle(Event::Check(outcome));
            }
            Mail::Rewired => {}
            Mail::Drain(drained) if drained == self.machine.view(boot_time()).drained => {}
            Mail::Drain(drained) => {
                info!("{}", if drained { "drained: this node announces nothing" } else { "no longer drained" });
                self.handle(Event::Drain(drained));
            }
            Mail::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Mail::Move(_, reply) => _ = reply.send(Err(MoveError::Routed)),
            Mail::Stop { stop_reason, reply } => {
                let stop = stop_reason.stop(store);
                self.in_place |= stop == Stop::InPlace && self.stoppers.is_empty();
                self.stoppers.push(reply);
                self.handle(Event::Stop(stop));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let mut actions = Vec::new();
        self.machine.handle(boot_time(), event, &mut actions);
        let answers = Vec::from_iter(actions.iter().filter_map(|action| self.act(*action)));
        if actions.contains(&Action::Withdraw) {
            self.journal.standing_by();
        }
        answers.into_iter().for_each(|answer| self.handle(answer));
    }

    fn act(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Hold => {
                self.unreleased = false;
                let outcome = self.addresses.hold(self.announcer.address_lifetime());
                return Some(Event::Held(self.insist("add", outcome)));
            }
            Action::Announce => {
                let outcome = self.announcer.announce(self.addresses.link().map_or(0, |(index, _)| index));
                self.announcer.complete();
                return (!self.insist("announce", outcome)).then_some(Event::Held(false));
            }
            Action::Withdraw => {
                self.journal.attempt("withdraw", self.announcer.withdraw());
                self.announcer.complete();
            }
            Action::Release => self.release(),
            Action::Linger(lifetime) => _ = self.journal.attempt("extend the life of", self.addresses.hold(lifetime)),
            Action::Write(write) => self.wiring.store.iter().for_each(|store| store.write(write)),
            Action::Tell(Change::Gained(_)) if self.refusal.is_some() => {}
            Action::Tell(change) => {
                self.journal.change(change, self.addresses.link().map(|link| link.1), None, boot_time())
            }
            Action::Stopped(holder_state) => self.holder_state = holder_state,
        }
        None
    }

    /// For a step without which the node cannot announce.
    fn insist(&mut self, step: &'static str, outcome: io::Result<()>) -> bool {
        self.refusal = outcome.as_ref().err().map(|cause| format!("cannot {step} the VIP: {cause}"));
        self.journal.attempt(step, outcome)
    }

    fn snapshot(&self) -> Snapshot {
        let now = boot_time();
        let me = Node { address: self.me.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), mac: Mac([0; 6]) };
        Snapshot {
            now,
            view: View {
                link: LinkState::Up { me, gateway: false },
                holder: self.machine.announcing_since().map(|since| (me, since)),
                ..self.machine.view(now)
            },
            link: self.addresses.link().map(|(_, name)| name.to_owned()),
            peer_names: Vec::new(),
            peer_digests: Vec::new(),
            peer_trouble: Vec::new(),
            port_trouble: None,
            check_reason: self.journal.check.as_ref().map(|(_, why)| why.clone()),
            store: self.wiring.store.as_ref().map(StoreHandle::state),
            last_move: self.journal.last_move,
            counters: self.journal.counters,
            routing: Some(self.announcer.snapshot(self.refusal.clone())),
        }
    }
}

/// Other nodes may have the same loopback or link-local address.
fn is_global(address: &IpAddr) -> bool {
    !address.is_loopback() && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
