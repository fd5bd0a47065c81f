//! The hot path: from a successor's wake-up, with the holder's "go" in its socket, until its announcements are on
//! the wire. The target is a median under 200 µs with no allocation; divan lists allocations if there are any.
//!
//! It runs in private network namespaces, and needs `ip` but not root.

use std::cell::RefCell;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use divan::{AllocProfiler, Bencher};
use nix::sched::{CloneFlags, setns, unshare};
use vipd::bench::Pair;

#[global_allocator]
static ALLOCATOR: AllocProfiler = AllocProfiler::system();

const IPV4: &str = "192.0.2.100";
const IPV6: &str = "2001:db8::100";

fn main() {
    let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET).expect("user namespaces must be allowed");
    fs::write("/proc/self/setgroups", "deny").unwrap();
    fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
    divan::main();
}

#[divan::bench(sample_count = 25, sample_size = 1)]
fn ipv4(bencher: Bencher) {
    time_moves(bencher, &[IPV4], None);
}

#[divan::bench(sample_count = 25, sample_size = 1)]
fn ipv6(bencher: Bencher) {
    time_moves(bencher, &[IPV6], None);
}

#[divan::bench(sample_count = 25, sample_size = 1)]
fn dual_stack_with_a_key(bencher: Bencher) {
    time_moves(bencher, &[IPV4, IPV6], Some(&[7; 32]));
}

fn time_moves(bencher: Bencher, vips: &[&str], key: Option<&[u8]>) {
    let nodes = two_nodes_on_a_cable();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _context = runtime.enter();
    let vips: Vec<IpAddr> = vips.iter().map(|vip| vip.parse().unwrap()).collect();
    let pair = RefCell::new(Pair::new(&vips, key, |node| enter(&nodes[node])));
    bencher.with_inputs(|| pair.borrow_mut().offer()).bench_local_values(|()| assert!(pair.borrow_mut().take()));
}

fn two_nodes_on_a_cable() -> [File; 2] {
    let nodes = [(); 2].map(|()| {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    let first = format!("/proc/{}/fd/{}", process::id(), nodes[0].as_raw_fd());
    ip(&format!("link add eth0 index 10 type veth peer name eth0 index 11 netns {first}"));
    for (node, host) in nodes.iter().zip([11, 12]) {
        enter(node);
        ip(&format!("address add 192.0.2.{host}/24 dev eth0"));
        ip(&format!("address add 2001:db8::{host}/64 dev eth0 nodad"));
        ip("link set eth0 up");
    }
    nodes
}

fn enter(node: &File) {
    setns(node, CloneFlags::CLONE_NEWNET).unwrap();
}

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().expect("iproute2 must be installed");
    assert!(status.success(), "ip {arguments} failed");
}
