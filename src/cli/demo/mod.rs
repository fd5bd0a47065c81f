//! `vipd demo`: three real daemons and two clients on a private network, and four ways for the holder to fail.

mod client;
mod idle_client;
mod network;
mod sandbox;
mod screen;

use std::io::Read;
use std::net::Ipv4Addr;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use client::{Client, Switch};
use idle_client::IdleClient;
use network::Network;
use screen::{Lane, Move, Screen};

const VIP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);
const NODES: [&str; 3] = ["a", "b", "c"];
/// Time for a node that has just started to meet the others, and for the user to read.
const PAUSE: Duration = Duration::from_millis(1500);
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for a new holder to repeat its segments twice.
const WAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    Stop,
    Kill,
    Freeze,
    PowerOff,
}

/// The process must have only one thread, or the kernel refuses it a user namespace.
pub fn run() -> Result<()> {
    if !sandbox::is_inside() {
        return sandbox::run_inside();
    }
    sandbox::end_with_parent()?;
    let mut demo = Demo::start()?;
    let mut holder = demo.wait_for_server()?.server;
    demo.screen.first_holder(holder)?;
    let idle_client = IdleClient::start(&demo.network)?;
    idle_client.served_by(holder, TAKEOVER_TIMEOUT).context("the TCP client cannot connect to the VIP")?;
    for fault in [Fault::Stop, Fault::Kill, Fault::Freeze, Fault::PowerOff] {
        thread::sleep(PAUSE);
        demo.wait_for_replication(holder)?;
        holder = demo.inject(fault, holder, &idle_client)?;
    }
    Ok(demo.screen.summary()?)
}

/// Nodes are known by their index in [`NODES`].
struct Demo {
    network: Network,
    /// Each node's daemon, unless the demo has ended it.
    daemons: [Option<Child>; NODES.len()],
    client: Client,
    screen: Screen,
}

impl Demo {
    fn start() -> Result<Self> {
        let network = Network::build().context("cannot build the demo's network, which needs veth and bridge links")?;
        let client = Client::start(&network)?;
        let mut demo = Self { network, daemons: Default::default(), client, screen: Screen::open()? };
        for node in 0..NODES.len() {
            demo.start_daemon(node)?;
        }
        Ok(demo)
    }

    /// Makes the holder fail and then brings it back. Returns its successor.
    fn inject(&mut self, fault: Fault, holder: usize, idle_client: &IdleClient) -> Result<usize> {
        self.screen.fault(fault, holder)?;
        match fault {
            Fault::Stop => self.signal(holder, Signal::TERM)?,
            Fault::Kill => self.signal(holder, Signal::KILL)?,
            Fault::Freeze => self.signal(holder, Signal::STOP)?,
            Fault::PowerOff => {
                self.network.unplug(holder)?;
                self.signal(holder, Signal::KILL)?;
            }
        }
        if fault != Fault::Freeze
            && let Some(mut daemon) = self.daemons[holder].take()
        {
            daemon.wait()?;
        }

        let switch = self.wait_for_server()?;
        // Until the outage began, the old holder's kernel still had the connection.
        let served_at = idle_client.served_by(switch.server, WAKE_TIMEOUT);
        let idle_wait = served_at.map(|at| at.saturating_duration_since(switch.at - switch.outage));
        self.screen.moved(Move { fault, from: holder, switch, idle_wait })?;

        match fault {
            Fault::Stop | Fault::Kill => {
                self.start_daemon(holder)?;
                self.screen.back(holder, "starts again, as a standby")?;
            }
            Fault::Freeze => {
                self.signal(holder, Signal::CONT)?;
                self.screen.back(holder, "is thawed")?;
            }
            Fault::PowerOff => {}
        }
        Ok(switch.server)
    }

    fn start_daemon(&mut self, node: usize) -> Result<()> {
        let mut command = sandbox::this_program()?;
        command.env_clear().args(["run", "--vip", &VIP.to_string(), "--node-name", NODES[node]]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        self.daemons[node] = Some(self.network.on_node(node, || command.spawn())?);
        Ok(())
    }

    fn signal(&self, node: usize, signal: Signal) -> Result<()> {
        let daemon = self.daemons[node].as_ref().context("a node without a daemon served the client")?;
        Ok(kill_process(Pid::from_child(daemon), signal)?)
    }

    /// Waits until a node other than the last one serves the client.
    fn wait_for_server(&mut self) -> Result<Switch> {
        let start = Instant::now();
        while start.elapsed() < TAKEOVER_TIMEOUT {
            if let Some(switch) = self.client.next_switch(Duration::from_millis(200)) {
                return Ok(switch);
            }
            self.check_daemons()?;
        }
        bail!("no node took the VIP within {} s", TAKEOVER_TIMEOUT.as_secs())
    }

    /// Gives the standbys time to learn of the idle client. On a busy machine, one that has just started needs it.
    fn wait_for_replication(&self, holder: usize) -> Result<()> {
        let start = Instant::now();
        // The holder comes first, as a standby may still count a connection to an earlier holder.
        let standbys = (0..NODES.len()).filter(|node| *node != holder).map(|node| (node, "replicated"));
        for (node, list) in [(holder, "local")].into_iter().chain(standbys) {
            while !self.knows_a_connection(node, list)? && start.elapsed() < WAKE_TIMEOUT {
                thread::sleep(Duration::from_millis(100));
            }
        }
        Ok(())
    }

    fn knows_a_connection(&self, node: usize, list: &str) -> Result<bool> {
        let mut command = sandbox::this_program()?;
        let output = self.network.on_node(node, || command.env_clear().args(["status", "--json"]).output())?;
        let status: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        Ok(status["groups"][0]["clients"][list].as_u64().is_some_and(|count| count > 0))
    }

    fn check_daemons(&mut self) -> Result<()> {
        for (name, daemon) in NODES.iter().zip(&mut self.daemons) {
            let Some(daemon) = daemon else { continue };
            if let Some(status) = daemon.try_wait()? {
                let mut log = String::new();
                daemon.stderr.take().map(|mut stderr| stderr.read_to_string(&mut log)).transpose()?;
                bail!("the daemon on node {name} ended ({status}). It said:\n{}", log.trim_end());
            }
        }
        Ok(())
    }
}

impl Fault {
    /// How the holder looks while the others take over.
    fn lane(self) -> Lane {
        match self {
            Self::Kill | Self::Freeze => Lane::KernelOnly,
            Self::Stop | Self::PowerOff => Lane::Gone,
        }
    }
}
