//! Checks against servers that a real API server cannot imitate, and against TLS.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crate::lab::*;

/// Answers on the node's port 8080 with whichever status `status` gives, until the result is dropped.
pub fn serve(node: &Host, status: impl Fn() -> u16 + Send + 'static) -> Arc<()> {
    let listener = node.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let guard = Arc::new(());
    let alive = Arc::downgrade(&guard);
    thread::spawn(move || {
        while alive.strong_count() > 0 {
            let Ok((mut stream, _)) = listener.accept() else {
                thread::sleep(millis(10));
                continue;
            };
            if stream.read(&mut [0; 1024]).is_ok() {
                write!(stream, "HTTP/1.1 {} \r\ncontent-length: 0\r\n\r\n", status()).ok();
            }
        }
    });
    guard
}

#[test]
fn the_vip_stays_put_while_every_server_is_overloaded_in_turn() {
    let lab = Lab::with_nodes(["a", "b", "c"]).flags(["--check=http://127.0.0.1:8080/readyz"]).build();
    let start = Instant::now();
    // Each fails for four seconds in every seven, out of phase, so another node often looks better for a moment.
    let overload = |phase| move || if (start.elapsed().as_secs() + phase) % 7 < 4 { 500 } else { 200 };
    let _servers: Vec<_> =
        lab.nodes().iter().zip([0, 2, 5]).map(|(node, phase)| serve(node, overload(phase))).collect();
    for node in lab.nodes() {
        node.start();
    }
    lab.assert_holder_stays_for(&lab.wait_for_holder(), secs(25));
}

#[test]
fn an_https_check_trusts_only_the_given_authority_unless_told_not_to_verify() {
    let lab = Lab::with_nodes(["a"]).flags(["--check=https://127.0.0.1:8443/"]).build();
    let a = lab.node("a");
    Authority::new(&a, "ca").issue("server", "/CN=server", "IP:127.0.0.1");
    let server =
        a.spawn(a.command("openssl").args("s_server -accept 8443 -www -cert server.crt -key server.key".split(' ')));
    a.start();
    a.wait_for_status("failed TLS");
    for flag in ["--check-insecure", "--check-ca-file=ca.crt"] {
        assert!(a.terminate().success());
        a.start_with([flag]);
        a.wait_until_ready();
    }
    server.kill();
    a.wait_for_status("refused the connection");
}

#[test]
fn as_process_1_the_daemon_reaps_what_its_checks_leave_behind_and_still_learns_their_results() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    // Each run of this check lists the zombies, and is then killed with its two children.
    lab.write("hangs", "echo $(grep -ls '^State:.Z' /proc/[0-9]*/status) >> zombies\nsleep 100 & sleep 100\n");
    let groups = format!(
        "{{vip: {VIP}, check: 'exec:true'}}, {{vip: {}, check: 'exec:sh hangs', check-timeout: 300ms}}",
        ipv4(101)
    );
    let file = lab.write("vipd.yaml", format!("check-interval: 20ms\ncheck-timeout: 30s\ngroups: [{groups}]"));
    let mut container = a.command("unshare");
    a.start_daemon(
        container.args(["--pid", "--fork", "--mount-proc"]).arg(vipd_path()).args(["run", "--config", &file]),
    );

    let listed = wait_for("the check has run ten times", || {
        std::fs::read_to_string(lab.path("zombies")).ok().filter(|listed| listed.lines().count() >= 10)
    });
    // A process that has only just ended is a zombie for a moment.
    let zombies = Vec::from_iter(listed.split_whitespace());
    assert!(zombies.iter().all(|zombie| zombies.iter().filter(|other| *other == zombie).count() < 3), "{listed}");
    let passing = &a.status()["groups"][0];
    assert_eq!(passing["daemon"]["pid"], 1);
    assert_eq!(passing["counters"]["failed_checks"], 0);
}
