use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::*;
use crate::net::sandbox::{self, PATIENCE, SavedRuleset, ip, nft, wait_until};

/// Longer than any test takes.
const LONG: Duration = Duration::from_secs(600);
const SERVICES: [IpAddr; 2] = [v4(0), v6(0)];
const OTHERS: [IpAddr; 2] = [v4(1), v6(1)];

const fn v4(index: u32) -> IpAddr {
    IpAddr::V4(Ipv4Addr::from_bits(0xc612_0001 + index))
}

const fn v6(index: u32) -> IpAddr {
    IpAddr::V6(Ipv6Addr::from_bits((0x2001_0db8 << 96) + 1 + index as u128))
}

fn tcp(number: u16) -> Port {
    Port { protocol: libc::IPPROTO_TCP as u8, number }
}

fn answers(address: IpAddr, port: u16) -> bool {
    TcpStream::connect_timeout(&(address, port).into(), PATIENCE).is_ok()
}

fn is_silent(address: IpAddr, port: u16) -> bool {
    let connection = TcpStream::connect_timeout(&(address, port).into(), Duration::from_millis(200));
    connection.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

/// These connections come from the filtered address too, so their replies are put to the test.
#[track_caller]
fn assert_only_open(open: u16, closed: u16) {
    assert!(SERVICES.iter().all(|service| is_silent(*service, closed) && answers(*service, open)));
}

/// Accepts on ports 22 and 80 of every address, and makes the tests' addresses local.
fn serve() {
    sandbox::enter();
    ip("route add local 198.18.0.0/15 dev lo");
    ip("address add 2001:db8::1 dev lo");
    ip("address add 2001:db8::2 dev lo");
    for port in [22, 80] {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap();
        // A listener with a full queue is as silent as a filtered port.
        thread::spawn(move || listener.incoming().for_each(drop));
    }
}

fn set(filter: &PortFilter, addresses: impl IntoIterator<Item = IpAddr>, ports: Option<&[Port]>) {
    filter.set(addresses.into_iter().map(|address| (address, ports.map(<[Port]>::to_vec))).collect());
    wait_until("the ports are written", || filter.is_written());
}

/// A filter that holds the Services' addresses, with port 80 open.
fn filter_with(lifetime: Duration) -> PortFilter {
    let filter = PortFilter::start(Default::default(), || {}).unwrap();
    filter.held_addresses().hold([], lifetime);
    set(&filter, SERVICES, Some(&[tcp(80)]));
    filter.held_addresses().hold(SERVICES, lifetime);
    filter
}

/// Leaves the persistent table alone, as `kill -9` does.
fn abandon(filter: PortFilter) {
    drop(filter);
    wait_until("the owned table is gone", || !nft("list tables").contains("vipd-ports-"));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn only_the_listed_ports_of_the_held_addresses_answer() {
    serve();
    let filter = filter_with(LONG);
    assert_only_open(80, 22);
    set(&filter, OTHERS, Some(&[tcp(80)]));
    assert!(OTHERS.iter().all(|other| answers(*other, 22)), "an address that is not held is not filtered");

    set(&filter, SERVICES, Some(&[tcp(22), Port { protocol: libc::IPPROTO_UDP as u8, number: 80 }]));
    assert_only_open(22, 80);
    ip("link set dev lo mtu 1280");
    for service in SERVICES {
        let socket = UdpSocket::bind((service, 80)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        UdpSocket::bind((service, 0)).unwrap().send_to(&[7; 5000], (service, 80)).unwrap();
        assert_eq!(socket.recv(&mut [0; 5000]).unwrap(), 5000, "a datagram in fragments arrives");
    }

    filter.held_addresses().release(SERVICES);
    assert!(SERVICES.iter().all(|service| answers(*service, 80)));
    filter.held_addresses().hold(SERVICES, LONG);
    assert_only_open(22, 80);
    set(&filter, SERVICES.into_iter().chain(OTHERS), None);
    wait_until("nothing is left", || nft("list ruleset").is_empty());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn ports_are_judged_before_kube_proxy_rewrites_them() {
    serve();
    let _filter = filter_with(LONG);
    // NAT is decided in the output hook for a local client, so the client needs a network of its own.
    let node = rustix::thread::gettid().as_raw_nonzero();
    let (connected, is_connected) = mpsc::channel();
    let (configured, is_configured) = mpsc::channel();
    let client = thread::spawn(move || {
        sandbox::enter();
        ip(&format!("link add name eth0 up type veth peer name eth0 netns {node}"));
        ip("address add 192.0.2.2/24 dev eth0");
        ip("route add default via 192.0.2.11");
        connected.send(()).unwrap();
        is_configured.recv().unwrap();
        assert!(answers(v4(0), 80), "the Service's port leads to an endpoint on the node's port 22");
        assert!(answers([192, 0, 2, 11].into(), 30080), "a NodePort is open on the node's own address");
        assert!(is_silent(v4(0), 30080) && is_silent(v4(0), 22));
    });
    is_connected.recv().unwrap();
    ip("address add 192.0.2.11/24 dev eth0");
    ip("link set dev eth0 up");
    nft("add table ip proxy");
    nft("add chain ip proxy services { type nat hook prerouting priority dstnat ; }");
    nft("add rule ip proxy services tcp dport 80 dnat to :22");
    nft("add rule ip proxy services tcp dport 30080 dnat to 192.0.2.11:22");
    configured.send(()).unwrap();
    client.join().unwrap();
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn no_datagram_slips_through_while_an_address_is_being_added() {
    const MAX_ROUNDS: usize = 5_000_000;
    sandbox::enter();
    let filter = filter_with(LONG);
    let node = rustix::thread::gettid().as_raw_nonzero();
    let server = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 161)).unwrap();
    let (connected, is_connected) = mpsc::channel();
    let (running, is_running) = mpsc::channel::<()>();
    let client = thread::spawn(move || {
        sandbox::enter();
        ip(&format!("link add name eth0 up type veth peer name eth0 address 02:00:00:00:00:0b netns {node}"));
        ip("address add 192.0.2.2/24 dev eth0");
        ip("address add 2001:db8:1::2/64 dev eth0 nodad");
        for service in SERVICES {
            ip(&format!("route add {service} dev eth0"));
            ip(&format!("neighbour add {service} dev eth0 lladdr 02:00:00:00:00:0b"));
        }
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap();
        connected.send(()).unwrap();
        for _ in (0..MAX_ROUNDS).take_while(|_| is_running.try_recv() == Err(mpsc::TryRecvError::Empty)) {
            SERVICES.iter().for_each(|service| drop(socket.send_to(b"?", (*service, 161))));
        }
    });
    is_connected.recv().unwrap();
    ip("address add 192.0.2.11/24 dev eth0");
    ip("link set dev eth0 up");
    for verb in ["add", "delete"].repeat(200) {
        ip(&format!("address {verb} {} dev eth0", v4(0)));
        ip(&format!("address {verb} {} dev eth0 nodad", v6(0)));
    }
    server.set_nonblocking(true).unwrap();
    assert!(server.recv(&mut [0]).is_err());

    ip(&format!("address add {} dev eth0", v4(0)));
    filter.held_addresses().release(SERVICES);
    wait_until("datagrams arrive without the filter", || server.recv(&mut [0]).is_ok());
    drop(running);
    client.join().unwrap();
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn the_filter_outlasts_its_process_and_then_lapses() {
    serve();
    let filter = filter_with(LONG);
    abandon(filter);
    assert_only_open(80, 22);

    // The next process has not listed the Services yet, and its addresses have a shorter lifetime.
    let next = PortFilter::start(Default::default(), || {}).unwrap();
    next.held_addresses().hold(SERVICES, LONG / 2);
    wait_until("it has taken the table over", || next.is_written());
    assert_only_open(80, 22);
    nft("flush ruleset");
    assert_only_open(80, 22);
    wait_until("both tables are there", || nft("list tables").lines().count() == 2);
    set(&next, SERVICES, Some(&[tcp(22)]));
    assert_only_open(22, 80);

    next.held_addresses().hold(SERVICES, Duration::from_secs(1));
    wait_until("the lifetime is written", || next.is_written());
    abandon(next);
    wait_until("the addresses are no longer filtered", || !is_silent(v4(0), 80) && !is_silent(v6(0), 80));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_flush_opens_nothing_and_a_saved_ruleset_loads_and_is_put_right() {
    serve();
    let filter = filter_with(Duration::from_secs(300));
    // An element that was renewed for longer than its first timeout would not load.
    filter.held_addresses().hold(SERVICES, LONG);
    wait_until("the lifetime is written", || filter.is_written());
    filter.held_addresses().hold(SERVICES, LONG);
    nft("add table inet firewall");
    let saved = SavedRuleset::when(|ruleset| ruleset.matches("expires").count() == 4);
    let ruleset = || nft("--terse list ruleset").lines().count();
    let lines = ruleset();

    nft("flush ruleset");
    assert_only_open(80, 22);
    set(&filter, SERVICES, Some(&[tcp(22)]));
    for load in [SavedRuleset::load, SavedRuleset::load_after_flush] {
        load(&saved);
        wait_until("the saved ports are gone", || !nft("list ruleset").contains("tcp . 80"));
        wait_until("each rule is there once", || ruleset() == lines);
        assert_only_open(22, 80);
    }
    assert_eq!(filter.error(), None);
    abandon(filter);
    assert_only_open(22, 80);

    // As at boot. The saved copy holds no address for longer than it would have lasted.
    nft("flush ruleset");
    saved.load();
    wait_until("the owned table's copy is gone", || nft("list tables").lines().count() == 2);
    assert!(nft("list tables").contains("firewall"));
    assert_eq!(nft("list ruleset").matches("expires").count(), 2);
    let without_filter = PortFilter::start(Default::default(), || {}).unwrap();
    set(&without_filter, SERVICES, None);
    // An owned table lasts until its socket is closed, and a child that another test is starting can have a copy of that.
    wait_until("only the firewall is left", || nft("list tables") == "table inet firewall\n");
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn ten_thousand_services_need_no_more_rules_and_a_takeover_needs_no_transaction() {
    serve();
    let services = |from| (from..10_000).flat_map(|index| [v4(index), v6(index)]);
    let count = |set: &str, text: &str| nft(&format!("list set inet vipd-ports {set}")).matches(text).count();
    let filter = filter_with(LONG);
    let rules = nft("--terse list ruleset");
    set(&filter, services(0), Some(&[tcp(80)]));
    assert_eq!(nft("--terse list ruleset"), rules);

    // The filter's thread makes every transaction, and cannot run meanwhile.
    let paused = filter.0.state();
    filter.0.signals.send(held::Signal::Hold, services(0));
    assert!(is_silent(v4(9_999), 22) && answers(v4(9_999), 80) && answers(v4(10_000), 22));
    drop(paused);
    assert_eq!([count("held4", "expires"), count("held6", "expires")], [10_000; 2]);

    services(0).for_each(|address| filter.forget(address));
    filter.held_addresses().release(services(1));
    wait_until("one Service is left", || count("open6", "tcp . 80") == 1);
    assert_only_open(80, 22);
    assert_eq!(filter.error(), None);
    filter.held_addresses().release(SERVICES);
    drop(filter);
    wait_until("both tables are gone", || nft("list ruleset").is_empty());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_refusal_is_reported_with_its_fix_and_holds_nothing_up() {
    sandbox::enter();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::NET_ADMIN);
    set_capabilities(None, sets).unwrap();
    let filter = filter_with(LONG);
    assert!(filter.error().unwrap().contains("CAP_NET_ADMIN"));
    set(&filter, SERVICES, None);
    assert_eq!(filter.error(), None);
}
