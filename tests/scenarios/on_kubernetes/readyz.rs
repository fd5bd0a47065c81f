//! The `/readyz` check keeps its connection, and still finds each fault that only a new client would meet.

use std::net::SocketAddr;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::lab::*;

#[test]
fn a_kept_connection_hides_no_fault_of_the_server() {
    let cluster = Lab::with_nodes(["a"]).flags(["--control-plane", "--kubeconfig=admin.conf"]).cluster();
    let a = cluster.lab.node("a");
    let server = cluster.start_api_with(&a, &["--shutdown-delay-duration=0s"]);
    cluster.grant(Cluster::kube_vip_rules());
    let daemon = a.start_pod(&[]);
    a.wait_until_ready();

    // With no credential there is no Lease, so the only connection is the check's.
    let port = wait_for_reused_connection(&a, None);
    a.nft(&fault_table(&format!("tcp sport {port} drop")));
    let lines = daemon.log().lines().count();
    wait_for_reused_connection(&a, Some(port));
    let new_lines = Vec::from_iter(daemon.log().lines().skip(lines).map(str::to_owned));
    assert!(!new_lines.iter().any(|line| line.contains("/readyz")), "a dead connection failed a check: {new_lines:?}");
    a.nft("delete table inet fault");

    cluster.write_kubeconfig("admin.conf", "vip", VIP);
    cluster.wait_until_lease_names(&a);
    for (verdict, reason) in [("reject with tcp reset", "refused the connection"), ("drop", "did not answer in 2s")] {
        let rule = format!("tcp dport {API_PORT} tcp flags == syn {verdict}");
        assert_next_check_finds(&cluster, reason, || _ = a.nft(&fault_table(&rule)));
        a.nft("delete table inet fault");
    }

    // A server with no descriptor to spare leaves new connections in the kernel's queue.
    let (id, usual) = (Pid::from_raw(server.id().cast_signed()), getrlimit(Resource::Nofile).maximum);
    let limit_descriptors = |current| _ = prlimit(id, Resource::Nofile, Rlimit { current, maximum: usual }).unwrap();
    assert_next_check_finds(&cluster, "did not answer in 2s", || limit_descriptors(Some(0)));
    limit_descriptors(usual);
    a.wait_until_ready();

    // The server loads a new certificate without closing any connection.
    Authority::new(&a, "other-ca").issue("api", "/CN=kube-apiserver", "DNS:kubernetes");
    let is_refused = || a.vipd(["status"]).stdout.contains("/readyz failed TLS").then_some(());
    wait_for_within(secs(150), "the new certificate is refused", is_refused);
    std::fs::remove_file(cluster.lab.path("admin.conf")).unwrap();
    a.wait_until_ready();

    server.signal(Signal::TERM);
    a.wait_for_status("/readyz refused the connection");
}

fn fault_table(rule: &str) -> String {
    format!("table inet fault {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")
}

/// Waits until a connection to the API server has carried more than a handshake and one request. Returns its port.
fn wait_for_reused_connection(node: &Host, other_than: Option<u16>) -> u16 {
    wait_for("several checks use one connection", || {
        let mut list = node.command("ss");
        list.args(["--tcp", "--numeric", "--info", "--oneline", "dst", &format!("127.0.0.1:{API_PORT}")]);
        node.run(&mut list).expect_success().lines().find_map(|line| {
            let port = line.split_whitespace().find_map(|word| word.parse::<SocketAddr>().ok())?.port();
            let sent: u32 = line.split_once("data_segs_out:")?.1.split(' ').next()?.parse().ok()?;
            // The API server reaches itself over IPv6, so this is the daemon.
            (sent >= 7 && Some(port) != other_than).then_some(port)
        })
    })
}

/// One check may be under way when the fault begins, and the next sends its request before it learns of the fault.
#[track_caller]
fn assert_next_check_finds(cluster: &Cluster, reason: &str, begin_fault: impl FnOnce()) {
    let node = cluster.lab.node("a");
    let checks = || cluster.requests().iter().filter(|request| request["requestURI"] == "/readyz").count();
    node.wait_until_ready();
    let earlier = checks();
    wait_until("the server's audit log shows a check", || checks() > earlier);
    begin_fault();
    let before = checks();
    node.wait_for_status(&format!("/readyz {reason}"));
    let answered = checks() - before;
    assert!(answered <= 2, "{answered} checks reached the server before one {reason}");
}
