use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tokio::sync::mpsc;

use super::bench::{Node, Pair};
use crate::driver::group::{HookEvent, Transition};
use crate::election::{Action, Ask, Loss};
use crate::net::sandbox::{self, PATIENCE, ip};
use crate::net::sys::boot_time;
use crate::wire::marker::Marker;

fn lone_node() -> (Node, mpsc::Receiver<HookEvent>) {
    sandbox::enter();
    ip("link add name eth0 up type veth peer name eth1");
    ip("link set dev eth1 up");
    ip("address add 192.0.2.11/24 dev eth0");
    let (hooks, events) = mpsc::channel(16);
    (Node::new(&[[192, 0, 2, 100].into()], None, hooks), events)
}

fn allow_changes(allowed: bool) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.set(CapabilitySet::NET_ADMIN, allowed);
    set_capabilities(None, sets).unwrap();
}

fn run_until(node: &mut Node, done: impl Fn(&Node) -> bool) {
    let started = boot_time();
    while !done(node) {
        assert!(boot_time() - started < PATIENCE);
        node.turn();
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[tokio::test]
#[ignore = "needs a network namespace: tests/run runs it"]
async fn a_vip_that_the_kernel_refused_is_not_reported_as_gained() {
    let (mut node, mut hook_events) = lone_node();
    allow_changes(false);
    run_until(&mut node, |node| node.cx.log.last_move.is_some());
    allow_changes(true);
    let events = Vec::from_iter(std::iter::from_fn(|| hook_events.try_recv().ok()));
    assert!(!events.iter().any(|event| matches!(event, HookEvent::Moved(Transition::Gained(_)))), "{events:?}");
    assert_eq!(events.last(), Some(&HookEvent::Moved(Transition::Lost(Loss::AddressRefused))));
    assert_eq!((node.cx.log.counters.gains, node.cx.log.counters.losses), (0, 0));
}

#[tokio::test]
#[ignore = "needs a network namespace: tests/run runs it"]
async fn a_node_whose_release_failed_is_silent_until_a_later_try_works() {
    let (mut node, _) = lone_node();
    run_until(&mut node, |node| node.mode.effects.links.frames_sent > 0);
    // This copy never expires, so only a release can end it.
    ip("address replace 192.0.2.100/32 dev eth0");
    node.deliver();

    let Node { mode, cx, network, .. } = &mut node;
    allow_changes(false);
    mode.carry_out(cx, network, &[Action::Release], boot_time());
    let sent = mode.effects.links.frames_sent;
    let message = Marker::decode(&[b"vd\x01".as_slice(), &[0; 21]].concat()).unwrap().message;
    mode.carry_out(cx, network, &[Action::Frame { to: None, ask: Ask::Nothing, message }], boot_time());
    mode.finish_release(cx, network);
    assert!(mode.guard.is_unreleased() && mode.effects.links.frames_sent == sent);

    allow_changes(true);
    mode.housekeeping(cx, network);
    assert!(!mode.guard.is_unreleased() && ip("address show to 192.0.2.100").is_empty());
}

#[tokio::test]
#[ignore = "needs a network namespace: tests/run runs it"]
async fn the_hot_path_does_not_allocate() {
    let dual_stack = ["192.0.2.100", "2001:db8::100"].map(|vip| vip.parse::<IpAddr>().unwrap());
    for (vips, key) in [(&dual_stack[..1], None), (&dual_stack[1..], None), (&dual_stack, Some([7; 32].as_slice()))] {
        sandbox::enter();
        let nodes = [(); 2].map(|()| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let first = format!("/proc/{}/fd/{}", std::process::id(), nodes[0].as_raw_fd());
        ip(&format!("link add eth0 index 10 type veth peer name eth0 index 11 netns {first}"));
        let mut pair = Pair::new(vips, key, |node| {
            setns(&nodes[node], CloneFlags::CLONE_NEWNET).unwrap();
            ip(&format!("address add 192.0.2.1{node}/24 dev eth0"));
            ip(&format!("address add 2001:db8::1{node}/64 dev eth0 nodad"));
            // A link-local address would appear a second later, and a change of address does allocate.
            ip("link set eth0 addrgenmode none");
            ip("link set eth0 up");
        });
        // A "go" is void after 50 ms, so on a busy machine a move may take several tries.
        let allocations = (0..20).find_map(|_| {
            pair.offer();
            let mut is_taken = false;
            let allocations = allocation_counter::measure(|| is_taken = pair.take());
            is_taken.then_some(allocations.count_total)
        });
        assert_eq!(allocations, Some(0), "{vips:?}");
    }
}
