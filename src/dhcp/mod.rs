//! A DHCP client for addresses that move between nodes. Start at [`Clients::start`].
//!
//! A lease belongs to an [`Identity`], so any node can get it or renew it, whether or not it has the address, and several
//! can at once. The client uses packet sockets: it binds no port, and changes nothing on the node.

mod lease;
mod link;
mod machine;
pub mod peers;
mod site;
mod snooping;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use self::lease::Binding;
pub use self::lease::Lease;
use self::link::{Command, Entry, Link};
use self::machine::Machine;
use self::site::RecentSite;
use crate::base::Family;
use crate::net::sys::boot_time;
pub use crate::wire::dhcp::Identity;

/// How long a release may wait for its turn on the link.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// What is known of a lease when its client starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Fresh,
    /// The server may give another address.
    Wanting(IpAddr),
    /// It is renewed at once, and is in force until it expires or a server refuses it.
    Resuming(Lease),
    /// The same, but nothing is sent until half of it has passed.
    Keeping(Lease),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub lease: Option<Lease>,
    /// Why there is no lease, or why it has not been renewed.
    pub problem: Option<String>,
}

/// The clients of one link and family share a task and a limit on their rate.
#[derive(Default)]
pub struct Clients {
    links: BTreeMap<(Option<String>, Family), (mpsc::WeakUnboundedSender<Command>, RecentSite)>,
    started: u64,
}

impl Clients {
    /// The client never gives up, and waits for its link if that is missing. With no link named, it uses the default
    /// route's. It never asks for an address that would harm the node, nor for one that `accepts` refuses.
    pub fn start(
        &mut self,
        link: Option<&str>,
        identity: Identity,
        start: Start,
        accepts: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
    ) -> Client {
        let (key, family) = ((link.map(str::to_owned), identity.family), identity.family);
        self.links.retain(|_, (commands, _)| commands.strong_count() > 0);
        let commands = self.links.get(&key).and_then(|(commands, _)| commands.upgrade()).unwrap_or_else(|| {
            let (commands, inbox) = mpsc::unbounded_channel();
            tokio::spawn(Link::new(link, family).run(inbox));
            commands
        });
        let (known, site) = self.links.entry(key).or_insert((commands.downgrade(), RecentSite::new(link, family)));
        *known = commands.downgrade();

        let now = boot_time();
        let renews_now = matches!(start, Start::Resuming(_));
        let (wanted, lease) = match start {
            Start::Fresh => (None, None),
            Start::Wanting(address) => (Some(address), None),
            Start::Resuming(lease) | Start::Keeping(lease) => (Some(lease.address), Some(lease)),
        };
        let wanted = wanted.filter(|address| accepts(*address) && site.get(now).admit(*address).is_ok());
        let lease = lease.filter(|lease| wanted.is_some() && lease.is_usable());
        let binding = lease.as_ref().map(|lease| Binding::of(lease, now));
        let due = binding.as_ref().filter(|_| !renews_now).map_or(now, |binding| binding.renews);
        let machine = Machine::new(wanted, binding, due);
        let (state, states) = watch::channel(State { lease, problem: None });
        self.started += 1;
        let entry = Entry::new(identity, machine, Box::new(accepts), state);
        let _ = commands.send(Command::Start(self.started, Box::new(entry)));
        Client { id: self.started, commands, states }
    }
}

/// Dropping it stops the client, and leaves the lease on the server for another node to keep.
pub struct Client {
    id: u64,
    commands: mpsc::UnboundedSender<Command>,
    states: watch::Receiver<State>,
}

impl Client {
    pub fn state(&self) -> State {
        self.states.borrow().clone()
    }

    /// Waits for the next state. Each renewal brings one.
    pub async fn changed(&mut self) -> State {
        if self.states.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.states.borrow_and_update().clone()
    }

    /// Asks the server now, as another node may have been given another address.
    pub fn confirm(&self) {
        let _ = self.commands.send(Command::Apply(self.id, Machine::confirm));
    }

    /// Tells the server that another host has the address, and asks for another.
    pub fn decline(&self) {
        let _ = self.commands.send(Command::Apply(self.id, Machine::decline));
    }

    /// Ends the lease for every node.
    pub async fn release(mut self) {
        let _ = self.commands.send(Command::Apply(self.id, Machine::release));
        let _ = timeout(RELEASE_WAIT, self.states.wait_for(|_| false)).await;
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop(self.id));
    }
}
