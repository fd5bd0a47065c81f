//! Drives the clients of one link and family.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::info;

use super::State;
use super::lease::Binding;
use super::machine::Machine;
use super::site::{Port, RecentSite};
use super::snooping::Snooping;
use super::socket::FrameSocket;
use crate::base::{BootTime, Family};
use crate::net::bpf::Field;
use crate::net::sys::boot_time;
use crate::wire::dhcp::{self, CLIENT_PORT_V4, CLIENT_PORT_V6, Identity, Message, Source};

/// A switch with DHCP snooping may shut down a port that sends 15 messages a second.
const FRAME_GAP: Duration = Duration::from_millis(100);
const LINK_WAIT: Duration = Duration::from_secs(1);
/// Timers stand still while the machine is suspended, and leases do not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub enum Command {
    Start(u64, Box<Entry>),
    Apply(u64, fn(&mut Machine)),
    Stop(u64),
}

type Accepts = Box<dyn Fn(IpAddr) -> bool + Send + Sync>;

pub struct Entry {
    identity: Identity,
    machine: Machine,
    accepts: Accepts,
    state: watch::Sender<State>,
    /// The binding that `state` was made from.
    published: Option<Binding>,
    /// Why the last message could not be sent.
    obstacle: Option<String>,
}

impl Entry {
    pub fn new(mut identity: Identity, machine: Machine, accepts: Accepts, state: watch::Sender<State>) -> Self {
        // Without one, a server could not tell this client from the node's own if `chaddr` has to be the node's.
        if identity.client_id.is_empty() {
            identity.client_id = Identity::with_mac(identity.family, identity.mac, None).client_id;
        }
        Self { identity, published: machine.binding().cloned(), machine, accepts, state, obstacle: None }
    }

    fn publish(&mut self, now: BootTime) {
        let (binding, problem) = (self.machine.binding(), self.obstacle.as_ref().or(self.machine.problem.as_ref()));
        self.state.send_if_modified(|state| {
            let (is_renewed, is_explained) = (binding != self.published.as_ref(), problem != state.problem.as_ref());
            if is_renewed {
                (self.published, state.lease) = (binding.cloned(), binding.map(|binding| binding.to_lease(now)));
            }
            if is_explained {
                state.problem = problem.cloned();
            }
            is_renewed || is_explained
        });
    }
}

pub struct Link {
    clients: BTreeMap<u64, Box<Entry>>,
    sender: Sender,
}

struct Sender {
    family: Family,
    site: RecentSite,
    /// It is open only while a client waits for an answer, as its filter sees every packet on the link.
    socket: Option<FrameSocket>,
    snooping: Snooping,
    next_frame: BootTime,
}

impl Link {
    pub fn new(name: Option<&str>, family: Family) -> Self {
        let (site, next_frame) = (RecentSite::new(name, family), BootTime::default());
        let sender = Sender { family, site, socket: None, snooping: Snooping::new(), next_frame };
        Self { clients: BTreeMap::new(), sender }
    }

    /// Returns when its last client has been dropped.
    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let (mut buffer, mut batch) = (vec![0; 2048], Vec::new());
        loop {
            let pause = self.advance(boot_time());
            tokio::select! {
                count = commands.recv_many(&mut batch, usize::MAX) => match count {
                    0 => return,
                    _ => batch.drain(..).for_each(|command| self.obey(command)),
                },
                frame = FrameSocket::receive(self.sender.socket.as_ref(), &mut buffer) => self.hear(frame),
                () = sleep(pause) => {}
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Start(id, entry) => _ = self.clients.insert(id, entry),
            Command::Apply(id, action) => self.clients.get_mut(&id).into_iter().for_each(|it| action(&mut it.machine)),
            Command::Stop(id) => _ = self.clients.remove(&id),
        }
    }

    fn hear(&mut self, frame: &[u8]) {
        let (Some(answer), now) = (dhcp::parse(frame), boot_time()) else { return };
        let site = self.sender.site.get(now);
        if self.sender.snooping.handle_answer(&answer) {
            info!("the switch at {} drops DHCP frames whose MACs differ, so vipd now makes them equal", site.link);
            self.clients.values_mut().for_each(|entry| entry.machine.retry_now());
        }
        for entry in self.clients.values_mut() {
            if answer.client_id.as_ref().is_none_or(|id| *id == entry.identity.client_id) {
                let accepts = &entry.accepts;
                let admit = |address| match accepts(address) {
                    true => site.admit(address),
                    false => Err("is kept for another use".into()),
                };
                entry.machine.handle_answer(&answer, admit, now);
            }
        }
    }

    /// Does what is due, and returns the time until more is.
    fn advance(&mut self, now: BootTime) -> Duration {
        self.clients.values_mut().for_each(|entry| entry.machine.handle_timeout(now));
        if now >= self.sender.next_frame {
            self.send_next(now);
        }
        self.clients.retain(|_, entry| !entry.machine.is_released());
        self.clients.values_mut().for_each(|entry| entry.publish(now));

        let machines = self.clients.values().map(|entry| &entry.machine);
        if !machines.clone().any(|machine| machine.awaits_answer() || machine.due() - now < FRAME_GAP) {
            self.sender.socket = None;
        }
        let sends = machines.clone().map(|machine| machine.due().max(self.sender.next_frame));
        let expiries = machines.filter_map(Machine::binding).map(|binding| binding.expires);
        sends.chain(expiries).map(|time| time - now).fold(LONGEST_SLEEP, Duration::min)
    }

    fn send_next(&mut self, now: BootTime) {
        let due = self.clients.values_mut().filter(|entry| now >= entry.machine.due());
        let Some(entry) = due.min_by_key(|entry| (!entry.machine.is_urgent(), entry.machine.due())) else { return };
        match self.sender.site.get(now).port.clone() {
            Ok(port) => {
                if let Some(message) = entry.machine.poll_transmit(now) {
                    let sent = self.sender.send(message, entry, port, now);
                    entry.obstacle = sent.err().map(|error| format!("cannot send a DHCP message: {error}"));
                }
            }
            // The messages stay due, so that they go as soon as the link works.
            Err(why) => {
                self.sender.next_frame = now + LINK_WAIT;
                let due = self.clients.values_mut().filter(|entry| now >= entry.machine.due());
                due.for_each(|entry| entry.obstacle = Some(why.clone()));
            }
        }
    }
}

impl Sender {
    fn send(&mut self, message: Message, entry: &Entry, port: Port, now: BootTime) -> io::Result<()> {
        let mac = entry.identity.mac;
        let source = match port.link_local {
            Some(link_local) => Source::V6 { mac: port.mac, link_local },
            None => self.snooping.source(port, mac),
        };
        let is_unanswered = self.family == Family::V4 && entry.machine.is_retrying();
        let tests = if is_unanswered { self.snooping.test(&message, port, mac, now) } else { Vec::new() };
        self.next_frame = now + FRAME_GAP * (1 + tests.len() as u32);
        let mut frames = [(message, source)].into_iter().chain(tests);
        let socket = self.socket(port)?;
        frames.try_for_each(|(message, source)| socket.send(&dhcp::encode(&message, &entry.identity, source)))
    }

    fn socket(&mut self, port: Port) -> io::Result<&FrameSocket> {
        let (ether_type, protocol, destination_port, client_port) = match self.family {
            Family::V4 => (libc::ETH_P_IP, 23, 36, CLIENT_PORT_V4),
            Family::V6 => (libc::ETH_P_IPV6, 20, 56, CLIENT_PORT_V6),
        };
        let fields =
            [(Field::Byte(protocol), libc::IPPROTO_UDP as u32), (Field::Half(destination_port), client_port.into())];
        FrameSocket::keep_open(&mut self.socket, port.index, ether_type as u16, &fields)
    }
}
