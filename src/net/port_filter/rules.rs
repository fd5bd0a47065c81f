//! One table of the port filter. Its rules are the same few for any number of Services, and look addresses and ports
//! up in hash sets.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use super::held::Signal;
use super::{OpenPorts, Port};
use crate::base::Family;
use crate::net::nftables::{Field, Filled, Hook, MAX_ELEMENTS, Refusal, Rule, Table, Transaction, octets};
use crate::net::signals::{SIGNAL_PRIORITY, matching};

/// After connection tracking, which puts fragments together, and before kube-proxy rewrites the destination. Later,
/// every NodePort and host port would be open on the address.
const FILTER_PRIORITY: i32 = -150;
const CHECK_PORTS: &str = "check-ports";

/// A member of one of the sets: an open port, or with none, an address that is filtered.
type Element = (IpAddr, Option<Port>);

pub struct Rules {
    pub table: Table,
    /// What the kernel has, even after a transaction has failed.
    elements: BTreeSet<Element>,
}

impl Rules {
    /// Replaces the table's rules in one step, and keeps the elements that it has. An address counts as held for
    /// `timeout` after each signal.
    pub fn install(table: Table, timeout: Duration) -> Result<Self, Refusal> {
        let mut transaction = table.transaction();
        transaction.reset_table();
        // Neighbour discovery and path MTU discovery need ICMP. A local client may have the address as its source.
        let mut check_ports = vec![
            Rule::new().protocol(libc::IPPROTO_ICMP).accept(),
            Rule::new().protocol(libc::IPPROTO_ICMPV6).accept(),
            Rule::new().reply().accept(),
        ];
        let mut signals = Vec::new();
        for family in Family::BOTH {
            let address = [Field::Destination(family)];
            let port = [Field::Destination(family), Field::Protocol, Field::DestinationPort];
            transaction.add_set(open(family), &port, Filled::ByTransactions);
            transaction.add_set(filtered(family), &address, Filled::ByTransactions);
            transaction.add_set(held(family), &address, Filled::ByPackets);
            check_ports.push(Rule::new().family(family).not_in_set(open(family), &port).for_this_node().discard());
            signals.extend(signal_rules(family, timeout));
        }
        // What is left of these is for an open port, or is a later fragment of a local packet and so has no port.
        let with_ports = [libc::IPPROTO_TCP, libc::IPPROTO_UDP, libc::IPPROTO_SCTP];
        check_ports.extend(with_ports.map(|protocol| Rule::new().protocol(protocol).accept()));
        check_ports.push(Rule::new().for_this_node().discard());
        transaction.add_regular_chain(CHECK_PORTS, check_ports);
        transaction.add_chain("prerouting", Hook::Prerouting, FILTER_PRIORITY, Family::BOTH.map(check_if_filtered));
        // An address can be added between that chain and the routing of a packet, which then comes here unchecked.
        // A translated packet no longer has the port that the client asked for, so it is not judged again.
        let input = [Rule::new().has_dnat().accept()].into_iter().chain(Family::BOTH.map(check_if_filtered));
        transaction.add_chain("input", Hook::Input, FILTER_PRIORITY, input);
        transaction.add_chain("signals", Hook::Output, SIGNAL_PRIORITY - i32::from(table.is_owned()), signals);
        if !table.is_owned() {
            let discard = [Signal::Hold, Signal::Release, Signal::Reset].map(|signal| matching(signal as u8).discard());
            transaction.add_chain("discard-signals", Hook::Output, SIGNAL_PRIORITY + 1, discard);
        }
        transaction.commit()?;

        let mut elements = BTreeSet::new();
        for family in Family::BOTH {
            for set in [open(family), filtered(family)] {
                elements.extend(table.elements(set)?.iter().filter_map(|key| element(family, key)));
            }
        }
        Ok(Self { table, elements })
    }

    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// The addresses that the table lists, some more than once.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.elements.iter().map(|(address, _)| *address)
    }

    /// The filtered addresses, each with its open ports.
    pub fn ports(&self) -> OpenPorts {
        let mut filtered = OpenPorts::new();
        // An address's own element sorts before those of its ports.
        for &(address, port) in &self.elements {
            match (port, filtered.get_mut(&address)) {
                (None, _) => _ = filtered.insert(address, Some(Vec::new())),
                (Some(port), Some(Some(ports))) => ports.push(port),
                (Some(_), _) => {}
            }
        }
        filtered
    }

    /// The addresses that the kernel counts as held.
    pub fn held(&self) -> Result<BTreeSet<IpAddr>, Refusal> {
        let mut addresses = BTreeSet::new();
        for family in Family::BOTH {
            let keys = self.table.elements(held(family))?;
            addresses.extend(keys.iter().filter_map(|key| element(family, key)).map(|(address, _)| address));
        }
        Ok(addresses)
    }

    /// A large change takes several transactions. Their order never shuts a port that is open before and after.
    pub fn update(&mut self, changes: &OpenPorts) -> Result<(), Refusal> {
        let (mut new, mut stale) = (Vec::new(), Vec::new());
        for (&address, ports) in changes {
            let ports = ports.iter().flat_map(|ports| ports.iter().copied().map(Some).chain([None]));
            let wanted: BTreeSet<Element> = ports.map(|port| (address, port)).collect();
            let present = self.elements.range((address, None)..).take_while(|element| element.0 == address);
            stale.extend(present.filter(|element| !wanted.contains(element)));
            new.extend(wanted.into_iter().filter(|element| !self.elements.contains(element)));
        }
        for sets in [open, filtered] {
            self.change(&new, sets, true)?;
        }
        for sets in [filtered, open] {
            self.change(&stale, sets, false)?;
        }
        Ok(())
    }

    /// Adds or deletes those of the elements that belong in these sets.
    fn change(&mut self, elements: &[Element], sets: fn(Family) -> &'static str, add: bool) -> Result<(), Refusal> {
        let edit = if add { Transaction::add_elements } else { Transaction::delete_elements };
        for set in Family::BOTH.map(sets) {
            let members: Vec<Element> = elements.iter().copied().filter(|element| set_of(*element) == set).collect();
            for some in members.chunks(MAX_ELEMENTS) {
                let mut transaction = self.table.transaction();
                edit(&mut transaction, set, &some.iter().copied().map(key).collect::<Vec<_>>());
                transaction.commit()?;
                for element in some {
                    _ = if add { self.elements.insert(*element) } else { self.elements.remove(element) };
                }
            }
        }
        Ok(())
    }
}

fn check_if_filtered(family: Family) -> Rule {
    let address = [Field::Destination(family)];
    Rule::new().family(family).in_set(held(family), &address).in_set(filtered(family), &address).go_to(CHECK_PORTS)
}

/// A signal is for both tables of every installation on the node, so a later chain discards it.
fn signal_rules(family: Family, timeout: Duration) -> [Rule; 3] {
    let (set, address) = (held(family), Field::Destination(family));
    let on = |signal: Signal| matching(signal as u8).family(family);
    let rules = [
        on(Signal::Hold).refresh(set, address, timeout),
        on(Signal::Release).remove(set, address),
        on(Signal::Reset).remove(set, address).refresh(set, address, timeout),
    ];
    rules.map(Rule::accept)
}

fn open(family: Family) -> &'static str {
    if family == Family::V4 { "open4" } else { "open6" }
}

fn filtered(family: Family) -> &'static str {
    if family == Family::V4 { "filtered4" } else { "filtered6" }
}

fn held(family: Family) -> &'static str {
    if family == Family::V4 { "held4" } else { "held6" }
}

fn set_of((address, port): Element) -> &'static str {
    if port.is_some() { open(Family::of(address)) } else { filtered(Family::of(address)) }
}

fn key((address, port): Element) -> Vec<u8> {
    let mut key = octets(address);
    if let Some(Port { protocol, number }) = port {
        let [high, low] = number.to_be_bytes();
        key.extend([protocol, 0, 0, 0, high, low, 0, 0]);
    }
    key
}

/// The reverse of [`key`].
fn element(family: Family, key: &[u8]) -> Option<Element> {
    let (address, port) = match family {
        Family::V4 => key.split_first_chunk::<4>().map(|(address, port)| (IpAddr::from(*address), port))?,
        Family::V6 => key.split_first_chunk::<16>().map(|(address, port)| (IpAddr::from(*address), port))?,
    };
    match *port {
        [] => Some((address, None)),
        [protocol, _, _, _, high, low, _, _] => {
            Some((address, Some(Port { protocol, number: u16::from_be_bytes([high, low]) })))
        }
        _ => None,
    }
}
