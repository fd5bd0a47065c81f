//! Asks the link again and again who has each VIP, and notes every MAC that answers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::wait::Ticker;
use super::{Frame, Host, Kind, MacAddr, OBSERVER, PacketSocket, ipv4, ipv6};

/// Questions come from this many addresses in turn, so that a late answer is not taken for the next one's.
const REQUESTERS: usize = 16;

/// One question and its answers.
#[derive(Clone, Debug)]
pub struct Round {
    pub asked: Instant,
    pub vip: IpAddr,
    pub answerers: Vec<MacAddr>,
}

pub struct Observer {
    host: Host,
    state: Arc<Mutex<State>>,
    _ticker: Ticker,
}

struct State {
    host: Host,
    socket: PacketSocket,
    vips: Vec<IpAddr>,
    paused: bool,
    turn: usize,
    rounds: Vec<Round>,
    /// The rounds before this index have had a whole period for their answers.
    complete: usize,
    /// The latest round for each requester and VIP.
    open: HashMap<(IpAddr, IpAddr), usize>,
    /// What the timeline last said of each VIP.
    logged: HashMap<IpAddr, Vec<MacAddr>>,
}

impl Observer {
    pub(super) fn start(host: &Host, period: Duration) -> Self {
        let addresses = (OBSERVER + 1..).take(REQUESTERS - 1).map(|number| {
            format!("address add {}/24 dev eth0\naddress add {}/64 dev eth0 nodad\n", ipv4(number), ipv6(number))
        });
        host.ip(&addresses.collect::<String>());
        let state = Arc::new(Mutex::new(State {
            host: host.clone(),
            socket: PacketSocket::on_link(host, "eth0"),
            vips: host.world().vips.clone(),
            paused: false,
            turn: 0,
            rounds: Vec::new(),
            complete: 0,
            open: HashMap::new(),
            logged: HashMap::new(),
        }));
        let shared = state.clone();
        Self { host: host.clone(), state, _ticker: Ticker::start(period, move || shared.lock().unwrap().tick()) }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Asks for one more address from now on.
    pub fn watch(&self, vip: IpAddr) {
        self.state.lock().unwrap().vips.push(vip);
    }

    /// Asks for these addresses from now on, and for no others.
    pub fn watch_only(&self, vips: &[IpAddr]) {
        self.state.lock().unwrap().vips = vips.to_vec();
    }

    /// Leaves the link quiet. Nothing that relies on the observer works until [`Observer::resume`].
    pub fn pause(&self) {
        self.state.lock().unwrap().paused = true;
    }

    pub fn resume(&self) {
        self.state.lock().unwrap().paused = false;
    }

    /// The completed rounds that were asked at or after `since`, oldest first.
    pub fn rounds_since(&self, since: Instant) -> Vec<Round> {
        let state = self.state.lock().unwrap();
        let complete = &state.rounds[..state.complete];
        complete[complete.partition_point(|round| round.asked < since)..].to_vec()
    }
}

impl State {
    fn tick(&mut self) {
        self.collect_answers();
        self.log_changes();
        self.complete = self.rounds.len();
        if !self.paused {
            self.ask();
        }
    }

    fn ask(&mut self) {
        self.turn = (self.turn + 1) % REQUESTERS;
        for &vip in &self.vips {
            let requester = if vip.is_ipv4() { ipv4 } else { ipv6 }(OBSERVER + self.turn as u8);
            self.open.insert((requester, vip), self.rounds.len());
            self.rounds.push(Round { asked: Instant::now(), vip, answerers: Vec::new() });
            self.socket.send(&Frame::question(self.host.mac(), requester, vip));
        }
    }

    fn collect_answers(&mut self) {
        while let Some((frame, _)) = self.socket.receive() {
            if frame.kind == Kind::Answer
                && let Some(&round) = self.open.get(&(frame.requester, frame.subject))
                && !self.rounds[round].answerers.contains(&frame.from)
            {
                self.rounds[round].answerers.push(frame.from);
                self.rounds[round].answerers.sort();
            }
        }
    }

    fn log_changes(&mut self) {
        for round in &self.rounds[self.complete..] {
            let logged = self.logged.entry(round.vip).or_default();
            if *logged != round.answerers {
                let world = self.host.world();
                logged.clone_from(&round.answerers);
                let hosts = world.hosts();
                let name = |&mac: &MacAddr| {
                    hosts.iter().find(|host| host.has_mac(mac)).map_or(mac.to_string(), Host::to_string)
                };
                let names: Vec<_> = round.answerers.iter().map(name).collect();
                let names = if names.is_empty() { "nobody".to_owned() } else { names.join(" and ") };
                world.timeline.note_at(round.asked, "observer", format!("{} is answered by {names}", round.vip));
            }
        }
    }
}
