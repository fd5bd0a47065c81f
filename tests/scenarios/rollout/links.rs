//! New settings that would put the VIP elsewhere.

use std::time::Instant;

use super::*;

#[test]
fn a_wrong_link_or_vip_halts_on_a_lone_node_and_the_client_loses_nothing() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    lab.add_lan("storage", [&a]);
    a.ip("address add 198.51.100.11/24 dev storage");
    // No API server answers, which holds up neither the first start nor the rollout.
    let start = |flags: &str| {
        let mut command = a.pod_command(vipd_path(), None);
        a.start_daemon(command.args(["run", "--lease=a/b"]).args(flags.split(' ')))
    };
    let old = start("--vip 192.0.2.100");
    wait_until_ready(&a, &old);
    let client = lab.client().watching(VIP);
    client.wait_until_served_by(&a);
    let since = Instant::now();

    let wrong = start("--vip 192.0.2.100 --interface storage");
    let reason = "192.0.2.100 would move from eth0 to storage, which does not have its subnet";
    wait_until_unready(&a, &wrong, reason);
    a.wait_for_findings(&["store_down", "rollout_halted"]).assert_says(&[reason, "startupProbe"]);
    assert_halts(&a, wrong, reason);
    assert_halts(&a, start("--vip 192.0.2.101"), "the running vipd keeps 192.0.2.100, and these settings do not");
    assert_halts(
        &a,
        start("--vip 192.0.2.100 --route-table 198"),
        "on a link, and this one would do so in the routing",
    );

    // In a container of its own, the probe finds only that container's daemon.
    let script = r#""$0" run --vip 192.0.2.100 "$1" & while ! "$0" ready; do sleep 0.2; done; echo passed; kill $!"#;
    let pod =
        |flag| a.spawn(a.command("unshare").args(["--pid", "--fork", "sh", "-c", script]).arg(vipd_path()).arg(flag));
    let (bad, good) = (pod("--interface=storage"), pod("--interface=eth0"));
    good.wait_for_log("passed");
    bad.wait_for_log(&format!("not ready: {reason}"));
    assert!(!bad.log().contains("passed"));
    bad.kill();
    good.wait_for_exit();

    replace(&a, &old, start("--vip 192.0.2.100 --interface eth0")).wait_for_log("left it in place");
    client.assert_lost_nothing_since(since);
}

#[test]
fn a_daemon_that_outlives_its_predecessor_on_a_wrong_link_stays_unready_and_can_be_repaired() {
    let lab = Lab::with_nodes(["a"]).start();
    let [a] = lab.each_node();
    lab.add_lan("storage", [&a]);
    lab.wait_until_held_by(&a);
    let (old, wrong) = (a.daemon(), a.start_with(["--interface=storage"]));
    wait_until_unready(&a, &wrong, "would move");
    old.kill();
    wait_until("the predecessor is known to be gone", || {
        let status = a.status();
        status["groups"][0]["link"] == "storage" && status["rollout_halted"].is_null()
    });
    wait_until_unready(&a, &wrong, "would move");

    replace(&a, &wrong, a.start());
    wait_until("the VIP is on the right link", || a.ip("address show dev eth0").contains("192.0.2.100"));
    lab.assert_clients_reach(&a);
}

#[test]
fn a_leased_vip_is_compared_like_any_other() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    lab.add_lan("storage", [&a]);
    let _server = DhcpServer::dnsmasq(&lab);
    let start = |flags: &str| run(&a, &format!("--dhcp api --state-dir state {flags}"));
    let old = start("");
    old.wait_for_log("holding 192.0.2.");

    assert_halts(&a, start("--interface storage"), "would move from eth0 to storage");
    replace(&a, &old, start("")).wait_for_log("left it in place");
}

#[test]
fn a_new_daemon_with_only_one_of_two_leases_is_not_ready() {
    let lab = Lab::with_nodes(["a"]).vips([]).build();
    let (a, mut server) = (lab.node("a"), DhcpServer::dnsmasq(&lab));
    let start = || run(&a, "--dhcp api --dhcp-family dual --state-dir state");
    let old = start();
    let [ipv4_lease, ipv6_lease] = ["IPv4", "IPv6"].map(|family| lab.path(&format!("state/dhcp-api-{family}.json")));
    wait_until("both leases are saved", || ipv4_lease.exists() && ipv6_lease.exists());
    wait_until("the group has both", || a.status()["groups"][0]["vips"].as_array().is_some_and(|vips| vips.len() == 2));

    server.stop();
    std::fs::remove_file(ipv6_lease).unwrap();
    let new = start();
    new.wait_for_log("waits as a spare");
    // It compares itself with the old one again within this time.
    std::thread::sleep(secs(2));
    wait_until_unready(&a, &new, "it has no DHCP lease for api yet");
    server.start();
    replace(&a, &old, new).wait_for_log("left it in place");
}
