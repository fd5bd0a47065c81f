//! Gives the port filter each Service's ports before the Service is announced.
//!
//! So an address is filtered from the moment that it is added, and a takeover never waits for nftables.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::{io, mem};

use super::Problem;
use super::running::Mail;
use crate::config::Installation;
use crate::net::poller::Waker;
use crate::net::{self, HeldAddresses, OpenPorts, PortFilter};
use crate::services::{DesiredState, Port, Protocol, Update};

pub struct Filter {
    kernel: PortFilter,
    /// Mail whose ports the kernel has not been given yet.
    queued: VecDeque<Mail>,
    /// Earlier mail, whose ports it has been given.
    submitted: VecDeque<Mail>,
    /// Some of those ports may not have been written yet.
    is_waiting: bool,
    /// The addresses that the submitted mail calls unwanted.
    unwanted: Vec<IpAddr>,
}

impl Filter {
    /// Wakes the driver when mail is ready.
    pub fn start(installation: Installation, waker: Waker) -> io::Result<Self> {
        let kernel = PortFilter::start(installation, move || waker.wake())?;
        Ok(Self {
            kernel,
            queued: VecDeque::new(),
            submitted: VecDeque::new(),
            is_waiting: false,
            unwanted: Vec::new(),
        })
    }

    /// Queues the cache's mail, which must stay in order. Returns any other.
    pub fn queue(&mut self, mail: Mail) -> Option<Mail> {
        if !matches!(mail, Mail::Update(_) | Mail::Resync(_)) {
            return Some(mail);
        }
        self.queued.push_back(mail);
        None
    }

    /// The next queued mail, if the kernel is ready for it. `wanted` must reflect all that was returned before.
    pub fn next_ready(&mut self, wanted: &BTreeMap<IpAddr, DesiredState>) -> Option<Mail> {
        if self.submitted.is_empty() {
            self.submit(wanted);
        }
        self.is_waiting = self.is_waiting && !self.kernel.is_written();
        if self.is_waiting { None } else { self.submitted.pop_front() }
    }

    fn submit(&mut self, wanted: &BTreeMap<IpAddr, DesiredState>) {
        for address in self.unwanted.drain(..).filter(|address| !wanted.contains_key(address)) {
            self.kernel.forget(address);
        }
        self.submitted = mem::take(&mut self.queued);
        let mut changes = BTreeMap::new();
        for mail in &self.submitted {
            match mail {
                Mail::Update(Update::Wanted(address, want)) => _ = changes.insert(*address, &want.ports),
                Mail::Update(Update::Unwanted(address) | Update::Expired(address)) => self.unwanted.push(*address),
                _ => {}
            }
        }
        changes.retain(|address, ports| wanted.get(address).is_none_or(|before| before.ports != **ports));
        self.is_waiting = !changes.is_empty();
        if self.is_waiting {
            let convert = |ports: &Vec<Port>| ports.iter().map(for_the_kernel).collect();
            self.kernel.set(OpenPorts::from_iter(changes.iter().map(|(it, ports)| (*it, ports.as_ref().map(convert)))));
        }
    }

    pub fn held_addresses(&self) -> HeldAddresses {
        self.kernel.held_addresses()
    }

    pub fn stop(&self) {
        self.kernel.stop();
    }

    pub fn problem(&self) -> Option<Problem> {
        self.kernel.error().map(|message| Problem { kind: "port_filter".into(), message })
    }
}

fn for_the_kernel(port: &Port) -> net::Port {
    let protocol = match port.protocol {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP,
    };
    net::Port { protocol: protocol as u8, number: port.number }
}
