//! The manual's VIP for a database, on real Patroni, PostgreSQL and etcd, where real vip-manager has it at first.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;
use std::time::Instant;

use serde_json::json;

use crate::lab::manual::{Machine, Page};
use crate::lab::*;

const YAML: &str = "/etc/vipd/vipd.yaml";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;
/// On a busy machine, `initdb` and the replica's first copy take long.
const START_TIMEOUT: std::time::Duration = secs(120);

/// Debian keeps PostgreSQL's programs out of `PATH`.
fn postgres_programs() -> std::path::PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is not installed. tests/run installs it.");
    versions.map(|version| version.unwrap().path().join("bin")).max().unwrap()
}

fn start_etcd(host: &Host) -> String {
    let url = format!("http://{}:2379", host.address());
    // Debian's vip-manager speaks only version 2 of the API.
    let flags = ["--listen-client-urls", &url, "--advertise-client-urls", &url, "--unsafe-no-fsync", "--enable-v2"];
    host.spawn(host.command("etcd").args(flags).args(["--logger=zap", "--log-level=error"]));
    wait_until("etcd answers", || host.run(host.command("curl").args(["-sf", &format!("{url}/health")])).succeeded());
    url
}

fn start_patroni(lab: &Lab, node: &Host, etcd: &str) {
    let (address, home) = (node.address(), lab.path(node.name()));
    fs::create_dir(&home).unwrap();
    chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
    let settings = json!({
        "scope": "lab",
        "name": node.name(),
        "log": { "level": "WARNING" },
        "etcd": { "url": etcd },
        "restapi": { "listen": "0.0.0.0:8008", "connect_address": format!("{address}:8008") },
        // The lock outlasts the scenario, so only a switchover changes the primary.
        "bootstrap": { "dcs": { "ttl": 300, "loop_wait": 1 }, "initdb": ["no-sync"] },
        "postgresql": {
            "listen": "0.0.0.0:5432",
            "connect_address": format!("{address}:5432"),
            "bin_dir": postgres_programs(),
            "data_dir": home.join("data"),
            "pgpass": home.join("pgpass"),
            "authentication": { "superuser": { "username": "postgres" }, "replication": { "username": "postgres" } },
            "pg_hba": ["local all all trust", "host all all all trust", "host replication all all trust"],
            "basebackup": ["no-sync", { "checkpoint": "fast" }],
            "parameters": {
                "fsync": "off",
                "shared_buffers": "8MB",
                "unix_socket_directories": home,
                // A server that is killed with the lab leaves nothing in /dev/shm.
                "dynamic_shared_memory_type": "mmap",
            },
        },
    });
    let file = lab.write(&format!("patroni-{node}.yaml"), settings.to_string());
    let mut patroni = node.command("unshare");
    patroni.args(["--ipc", "--mount-proc", "setpriv", "--clear-groups"]);
    node.spawn(patroni.args([&format!("--reuid={NOBODY}"), &format!("--regid={NOBODY}"), "patroni", &file]));
}

fn ask_patroni(node: &Host, path: &str) -> Command {
    let mut curl = node.command("curl");
    curl.args(["--silent", "--fail-with-body", &format!("http://127.0.0.1:8008/{path}")]);
    curl
}

/// Asks the database behind the VIP until this node takes a write, and returns when that was. No replica may answer.
fn write_through_the_vip(lab: &Lab, primary: &Host) -> Instant {
    let mut psql = lab.client().command(postgres_programs().join("psql"));
    psql.args([&format!("host={VIP} user=postgres connect_timeout=2"), "--quiet", "--no-align", "--tuples-only"]);
    psql.args(["--command=create temporary table written ()", "--command=show unix_socket_directories"]);
    wait_until(&format!("{primary} takes a write"), || {
        let answer = lab.client().run(&mut psql);
        assert!(!answer.stderr.contains("read-only"), "the VIP led to a replica: {answer:?}");
        answer.stdout.trim().ends_with(&format!("/{primary}"))
    });
    Instant::now()
}

/// Starts vip-manager on the primary and the replica, and then follows the guide.
fn replace_vip_manager(lab: &Lab, etcd: &str) {
    let guide = Page::read("guides/vip-manager.md").section("Switching over");
    assert_eq!(guide.file(YAML), Page::read("guides/standalone.md").section("A Patroni primary").file(YAML));
    let [mut primary, mut replica] = lab.each_node().map(|node| {
        let mut machine = Machine::new(lab, &node);
        let settings = json!({
            "ip": VIP,
            "netmask": 24,
            "interface": "eth0",
            "trigger-key": "/service/lab/leader",
            "trigger-value": node.name(),
            "dcs-endpoints": etcd,
        });
        machine.write("/etc/default/vip-manager.yml", &settings.to_string());
        machine.copy(&guide, &[YAML]);
        machine.run("systemctl enable --now vip-manager");
        machine
    });
    write_through_the_vip(lab, &primary.host);

    let client = lab.client().watching(VIP);
    client.wait_until_served_by(&primary.host);
    let since = Instant::now();
    let [on_replica, on_primary] = guide.blocks("sh").try_into().unwrap();
    replica.run(&on_replica);
    primary.run(&on_primary);
    write_through_the_vip(lab, &primary.host);
    client.assert_lost_nothing_since(since);
}

#[test]
fn the_vip_follows_a_switchover_and_never_lands_on_a_replica() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    fs::set_permissions(lab.path(""), Permissions::from_mode(0o755)).unwrap();
    let etcd = start_etcd(lab.client());
    for (node, role) in [(&a, "primary"), (&b, "replica")] {
        start_patroni(&lab, node, &etcd);
        let has_role = || node.run(&mut ask_patroni(node, role)).succeeded().then_some(());
        wait_for_within(START_TIMEOUT, &format!("{node} is the {role}"), has_role);
    }
    replace_vip_manager(&lab, &etcd);

    // The request fails until Patroni has seen the replica catch up.
    let request = json!({ "leader": "a", "candidate": "b" }).to_string();
    let (asked, switchover) = (Instant::now(), || a.run(ask_patroni(&a, "switchover").args(["--data", &request])));
    let written = std::thread::scope(|scope| {
        scope.spawn(|| wait_until("Patroni has switched over", || switchover().succeeded()));
        write_through_the_vip(&lab, &b)
    });
    lab.wait_until_held_by(&b);
    let announced = lab.first_announcements(&b, asked)[&VIP];
    let promoted = promotion_time(&lab, &b);
    let [announced, written] = [announced, written].map(|at| at.saturating_duration_since(promoted));
    println!("after the promotion: the VIP was announced in {announced:.2?}, and took a write in {written:.2?}");

    wait_until("a is a replica", || a.run(&mut ask_patroni(&a, "replica")).succeeded());
    b.power_off();
    a.wait_for_status("this node's check does not pass (--check-required)");
    lab.assert_vacant_for(secs(4));
    assert_eq!(a.status()["groups"][0]["counters"]["gains"], 1);
    lab.assert_never_two_answerers();
}

/// PostgreSQL writes the history of its new timeline when it is promoted.
fn promotion_time(lab: &Lab, node: &Host) -> Instant {
    let history = fs::metadata(lab.path(&format!("{node}/data/pg_wal/00000002.history"))).unwrap();
    Instant::now() - history.modified().unwrap().elapsed().unwrap()
}
