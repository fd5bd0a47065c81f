//! `vipd wait` for a VIP with no API server. `on_kubernetes` has the rest.

use crate::commands::assert_fails;
use crate::lab::*;

fn wait(host: &Host, flags: &str) -> Finished {
    host.vipd(["wait"].into_iter().chain(flags.split_whitespace()))
}

#[test]
fn wait_ends_when_the_vip_answers_and_a_timeout_names_the_missing_step() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).build();
    let (a, client) = (lab.node("a"), lab.client());
    let start = |host: &Host, flags: &[&str]| host.spawn(host.command(vipd_path()).arg("wait").args(flags));
    let waiters = [start(&a, &[]), start(client, &["--vip", &format!("{VIP},{VIP6}")])];
    assert_fails(wait(&a, "--timeout 1s"), 1, "missing  vipd runs on this node");
    assert_fails(wait(client, "--vip 192.0.2.100 --timeout 1s"), 1, "missing  192.0.2.100 answers");
    assert!(waiters.iter().all(Process::is_running));

    a.start();
    for waiter in waiters {
        assert!(waiter.wait_for_exit().success());
        waiter.wait_for_log(&format!("{VIP6} answers"));
    }
    let account = "done     192.0.2.100 answers\n  missing  192.0.2.100:8080 accepts connections";
    assert_fails(wait(client, "--vip 192.0.2.100 --port 8080 --timeout 3s"), 1, account);
    let _service = a.serve_on("0.0.0.0:8080");
    wait(client, "--vip 192.0.2.100 --port 8080").expect_success();
    assert_fails(wait(client, "--vip 192.0.2.100 --port 8080 --passes 50 --timeout 3s"), 1, "50 times running");
}

#[test]
fn a_daemon_with_only_services_is_nothing_to_wait_for() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    a.start_daemon(a.command(vipd_path()).args(["run", "--services", "--kubeconfig", "/nonexistent"]));
    wait_until("the daemon answers", || a.vipd(["status"]).stdout.contains("Services"));
    assert_fails(wait(&a, "--control-plane --timeout 3s"), 1, "missing  vipd has a VIP or a local proxy");
}

#[test]
fn a_foreign_host_is_not_a_holder_and_a_firewall_is_not_the_vip() {
    let lab = Lab::with_nodes(["a"]).build();
    let (a, client) = (lab.node("a"), lab.client());
    client.ip(&format!("address add {VIP}/32 dev eth0"));
    a.start();
    a.wait_for_status(&client.mac().to_string());
    for flags in ["--timeout 3s", "--timeout 3s --vip 192.0.2.100"] {
        assert_fails(wait(&a, flags), 1, &client.mac().to_string());
    }

    lab.router().nft("add table ip t; add chain ip t c { type filter hook forward priority 0; reject; }");
    lab.router().ip("route add 198.51.100.0/24 dev eth0");
    lab.router().sysctl("net/ipv4/icmp_ratelimit", "0");
    assert_fails(wait(client, "--vip 198.51.100.7 --timeout 5s"), 1, "a firewall rejects");
}

#[test]
fn a_vip_that_drops_connections_is_known_by_ping() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).start();
    lab.drop_frames("meta l4proto tcp");
    wait(lab.client(), &format!("--vip {VIP} --vip {VIP6} --passes 1")).expect_success();
    assert_fails(
        wait(lab.client(), "--vip 192.0.2.100 --control-plane --timeout 6s"),
        1,
        "A firewall may be in the way",
    );
}

#[test]
fn progress_is_shown_on_a_terminal_and_nowhere_else() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let line = r#""$VIPD" wait --timeout 2s"#;
    let screen = a.run(a.command("script").args(["-qec", line, "/dev/null"]).env("VIPD", vipd_path())).stdout;
    assert!(screen.contains("waiting until vipd runs on this node"), "{screen:?}");
    assert!(wait(&a, "--timeout 1s").stderr.starts_with("error: gave up after 1s\n"));

    assert_fails(wait(&a, "--timeout 300"), 2, "It needs a unit");
    assert_fails(wait(&a, "--vip 192.0.2.100:6443"), 2, "without a port");
}
