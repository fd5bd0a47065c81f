//! The nftables table for egress. Each translation is one rule, with sets of its own that bear its number.

use ipnet::IpNet;
use tracing::info;

use crate::base::Family;
use crate::base::egress::{Rules, Translation};
use crate::election::ADDRESS_LIFETIME;
use crate::net::nftables::{
    Field, Filled, Hook, MAX_NETWORKS, Refusal, Rule, SOURCE_NAT_PRIORITY, Table, Transaction, disjoint, octets,
};
use crate::net::signals::{SIGNAL_PRIORITY, matching};

const TRANSLATE: &str = "translate";
const READ_SIGNALS: &str = "read-signals";
/// A set has one element while its address is held: the packet type `host`, which signals and connections both have.
const HELD: Field = Field::PacketType;

#[derive(Clone, Copy)]
pub enum Signal {
    Hold = 250,
    Release = 251,
}

/// The table translates nothing before it gets a signal.
pub fn install(purpose: &str, rules: &Rules) -> Result<Table, Refusal> {
    let table = Table::create(purpose)?;
    // The node's own traffic is left alone, and so is what kube-proxy has sent to a Service's endpoint.
    let mut postrouting = vec![Rule::new().of_this_node().accept(), Rule::new().has_dnat().accept()];
    for family in Family::BOTH {
        let set = if family == Family::V4 { "cluster4" } else { "cluster6" };
        for networks in disjoint(&rules.cluster, family).chunks(MAX_NETWORKS) {
            let mut transaction = table.transaction();
            transaction.add_network_set(set, family);
            transaction.add_networks(set, networks);
            transaction.commit()?;
        }
        if rules.cluster.iter().any(|network| Family::of(network.addr()) == family) {
            // The two differ after IPVS has chosen an endpoint.
            let destinations = [Field::Destination(family), Field::OriginalDestination(family)];
            postrouting.extend(destinations.map(|field| Rule::new().family(family).in_set(set, &[field]).accept()));
        }
    }
    postrouting.push(Rule::new().go_to(TRANSLATE));
    for (number, translation) in rules.translations.iter().enumerate() {
        let mut transaction = table.transaction();
        add_translation(&mut transaction, number, translation);
        transaction.commit()?;
    }

    // Every egress table on the node reads a signal before any of them discards it.
    let signals = || [Signal::Hold, Signal::Release].map(|signal| matching(signal as u8));
    let mut transaction = table.transaction();
    transaction.add_chain("signals", Hook::Output, SIGNAL_PRIORITY, signals().map(|rule| rule.go_to(READ_SIGNALS)));
    transaction.add_chain("discard-signals", Hook::Output, SIGNAL_PRIORITY + 1, signals().map(Rule::discard));
    transaction.add_nat_chain("postrouting", Hook::Postrouting, SOURCE_NAT_PRIORITY - 10, postrouting);
    transaction.commit()?;
    Ok(table)
}

fn add_translation(transaction: &mut Transaction<'_>, number: usize, translation: &Translation) {
    let (Translation { address, pods, filter }, family) = (translation, Family::of(translation.address));
    let [pod_set, held, ports, allowed, denied] =
        ["pods", "held", "ports", "allowed", "denied"].map(|name| format!("{name}-{number}"));
    let (source, destination) = ([Field::Source(family)], [Field::Destination(family)]);

    transaction.add_set(&held, &[HELD], Filled::ByPackets);
    let signal = |signal: Signal| Rule::new().destination(*address).protocol(signal as i32);
    let signals =
        [signal(Signal::Hold).refresh(&held, HELD, ADDRESS_LIFETIME), signal(Signal::Release).remove(&held, HELD)];
    transaction.add_regular_chain(READ_SIGNALS, signals);

    transaction.add_set(&pod_set, &source, Filled::ByTransactions);
    transaction.add_elements(&pod_set, &Vec::from_iter(pods.iter().copied().map(octets)));
    let mut rule = Rule::new().family(family).in_set(&pod_set, &source).in_set(&held, &[HELD]);
    let mut add_networks = |set: &str, networks: &[IpNet]| {
        transaction.add_network_set(set, family);
        transaction.add_networks(set, &disjoint(networks, family));
    };
    if !filter.allowed.is_empty() {
        add_networks(&allowed, &filter.allowed);
        rule = rule.in_set(&allowed, &destination);
    }
    if !filter.denied.is_empty() {
        add_networks(&denied, &filter.denied);
        rule = rule.not_in_set(&denied, &destination);
    }
    if !filter.ports.0.is_empty() {
        let key = [Field::Protocol, Field::DestinationPort];
        let element = |&(protocol, port): &(u8, u16)| [&[protocol, 0, 0, 0][..], &port.to_be_bytes(), &[0, 0]].concat();
        transaction.add_set(&ports, &key, Filled::ByTransactions);
        transaction.add_elements(&ports, &Vec::from_iter(filter.ports.0.iter().map(element)));
        rule = rule.in_set(&ports, &key);
    }
    transaction.add_regular_chain(TRANSLATE, [rule.snat(*address)]);
}

/// There is usually no such table or chain, so a failure is not reported.
pub fn remove_kube_vips_chain(table: &str, service_uid: &str) {
    for (family, suffix) in [(Family::V4, "v4"), (Family::V6, "v6")] {
        let (name, chain) = (format!("{table}_{suffix}"), format!("kube_vip_snat_{service_uid}"));
        let Some(table) = Table::foreign(family, &name).ok().filter(|it| it.fingerprint().is_some()) else { continue };
        let mut transaction = table.transaction();
        transaction.delete_chain(&chain);
        if transaction.commit().is_ok() {
            info!("removed the chain {chain}, which kube-vip left in the nftables table {name}");
        }
    }
}
