//! The daemon and its commands as users other than root.

use std::fs::{self, Permissions};
use std::io::Write;
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::Instant;

use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};

use crate::commands::{assert_fails, wait_until_acquainted};
use crate::hooks;
use crate::lab::*;
use crate::monitoring::get;

const SERVICE: u32 = 61_001;
const VISITOR: u32 = 61_002;

/// A lab with a copy of vipd that any user can run.
fn open_lab<const N: usize>(names: [&str; N]) -> Lab {
    let users = fs::read_to_string("/proc/self/uid_map").unwrap();
    assert!(!users.trim_end().ends_with(" 1"), "this scenario needs several users: run it as root");
    let lab = Lab::with_nodes(names).build();
    fs::set_permissions(lab.path(""), Permissions::from_mode(0o755)).unwrap();
    // A descriptor for writing must not leak into another test's child, or the copy could not be run.
    lab.client().run(lab.client().command("cp").arg(vipd_path()).arg("vipd")).expect_success();
    lab
}

/// `vipd` as this user with these ambient capabilities. Its `/proc` shows the lab's processes, as a node's would.
fn vipd_as(node: &Host, user: u32, capabilities: &str, arguments: &str) -> Command {
    let mut command = node.command("unshare");
    command.args(["--mount-proc", "setpriv", "--clear-groups", &format!("--reuid={user}"), &format!("--regid={user}")]);
    command.args([format!("--inh-caps={capabilities}"), format!("--ambient-caps={capabilities}")]);
    command.arg("./vipd").args(arguments.split(' '));
    command
}

fn start_as_service(node: &Host) -> Process {
    node.start_daemon(&mut vipd_as(node, SERVICE, "+net_admin,+net_raw", &format!("run --vip {VIP}")))
}

#[test]
fn a_missing_capability_is_named_and_nothing_changes() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    for (has, lacks) in [("+net_raw", "lacks CAP_NET_ADMIN\n"), ("+net_admin", "lacks CAP_NET_RAW\n")] {
        assert_fails(a.run(&mut vipd_as(&a, SERVICE, has, &format!("run --vip {VIP}"))), 2, lacks);
    }
    assert!(!a.has_address(VIP));
    a.run(&mut vipd_as(&a, VISITOR, "-all", &format!("run --dry-run --vip {VIP}"))).expect_success();
}

#[test]
fn other_users_learn_that_a_reload_failed_but_not_what_the_file_says() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    a.start_with(["--config", &lab.write("vipd.yaml", "")]);
    lab.wait_until_held_by(&a);
    lab.write("vipd.yaml", "priority: hunter2");
    assert_fails(a.vipd(["reload"]), 2, "hunter2");
    let status = a.run(&mut vipd_as(&a, VISITOR, "-all", "status")).expect_success();
    assert!(status.contains("The last reload failed") && !status.contains("hunter2"), "{status}");
}

#[test]
fn other_users_learn_that_a_check_failed_but_not_what_it_printed() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    a.start_with(["--check=exec:sh -c 'echo hunter2; exit 7'"]);
    a.wait_for_status("hunter2");
    for command in ["status", "status --json"] {
        let status = a.run(&mut vipd_as(&a, VISITOR, "-all", command)).expect_success();
        assert!(status.contains("sh failed (exit status: 7)") && !status.contains("hunter2"), "{status}");
    }
}

#[test]
fn anybody_may_see_the_status_but_only_root_and_the_daemons_user_may_change_it() {
    let lab = open_lab(["a", "b"]);
    let [a, b] = lab.each_node();
    start_as_service(&a);
    lab.wait_until_held_by(&a);
    b.start();
    let run_as = |user, arguments| a.run(&mut vipd_as(&a, user, "-all", arguments));
    wait_until("a visitor sees both nodes", || run_as(VISITOR, "status --json").stdout.contains(r#""name": "b""#));

    let diagnosis = run_as(VISITOR, "doctor").stdout;
    assert!(
        diagnosis.contains("may read its settings. Try sudo") && diagnosis.contains("checked  the daemon"),
        "{diagnosis}"
    );
    run_as(VISITOR, "wait").expect_success();
    run_as(VISITOR, "holds").expect_success();
    run_as(SERVICE, "reload").expect_success();

    for change in ["move", "drain", "undrain", "reload"] {
        assert_fails(run_as(VISITOR, change), 1, "Try sudo");
    }
    lab.assert_holder_stays(&a);
    run_as(SERVICE, "move b").expect_success();
    lab.wait_until_held_by(&b);
    run_as(0, "move a").expect_success();
    lab.wait_until_held_by(&a);
}

#[test]
fn a_daemon_without_root_hands_over_in_place_to_one_with_it() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    let first = start_as_service(&a);
    lab.wait_until_held_by(&a);
    let spare = a.spawn(&mut vipd_as(&a, 0, "-all", &format!("run --vip {VIP}")));
    first.wait_for_log("a spare is waiting");
    first.terminate();
    spare.wait_for_log("left it in place");
    lab.assert_holder_stays(&a);
}

#[test]
fn the_daemon_runs_on_when_another_user_has_its_sockets_name() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    // The second name says that another group has the VIP.
    let names = [format!("vipd/{VIP}"), format!("vipd/{}/{VIP}", ipv4(99))];
    let other = a.enter(|| {
        // The thread ends with this closure.
        rustix::thread::set_thread_uid(Uid::from_raw(VISITOR)).unwrap();
        names.map(|name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap())
    });
    let daemon = a.start();
    lab.wait_until_held_by(&a);
    daemon.wait_for_log("running without a control socket");
    assert_fails(a.vipd(["status"]), 1, &format!("belongs to user {VISITOR}"));

    drop(other);
    a.wait_for_status("is held by a");
}

#[test]
fn idle_connections_to_every_control_socket_disturb_neither_the_daemon_nor_other_users() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    let vips = Vec::from_iter((100..128).map(ipv4));
    let file =
        lab.write("vipd.yaml", vips.iter().fold("groups:".to_owned(), |file, vip| format!("{file}\n- vip: {vip}")));
    let mut limited = a.command("prlimit");
    a.start_daemon(limited.args(["--nofile=1024", "./vipd", "run", "--health-address=8080", "--config", &file]));
    lab.wait_until_held_by(&a);
    wait_until("every group answers", || a.status()["groups"].as_array().unwrap().len() == vips.len());
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", a.daemon().id())).unwrap().count();
    let (before, since) = (descriptors(), Instant::now());

    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let _idle: Vec<_> = a.enter(|| {
        rustix::thread::set_thread_uid(Uid::from_raw(VISITOR)).unwrap();
        let names = vips.iter().map(|vip| SocketAddr::from_abstract_name(format!("vipd/{vip}")).unwrap());
        names.flat_map(|name| [(); 32].map(|()| UnixStream::connect_addr(&name).unwrap())).collect()
    });
    for _ in 0..20 {
        assert!(descriptors() < before + 100, "{} descriptors, after {before}", descriptors());
        assert!(get(&a, 8080, "/healthz").unwrap().starts_with("HTTP/1.1 200"));
    }
    let status = a.run(&mut vipd_as(&a, SERVICE, "-all", "status --json")).expect_success();
    assert!(vips.iter().all(|vip| status.contains(&format!("\"{vip}\""))), "{status}");
    lab.assert_held_since(&a, since);
}

#[test]
fn a_probe_of_healthz_is_answered_however_many_other_clients_connect() {
    let lab = Lab::with_nodes(["a"]).flags(["--metrics-address=2112"]).start();
    let a = lab.wait_for_holder();
    let connect = |request: &str| {
        let mut stream = TcpStream::connect("127.0.0.1:2112").unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    };
    wait_until("the port is open", || get(&a, 2112, "/healthz").is_some());
    for other in ["", "G", "GET /metrics HTTP/1.1\r\n\r\n"] {
        // The daemon finds all of them waiting when it resumes, so they arrive while the probe is being answered.
        a.freeze();
        let (probe, _others) =
            a.enter(|| (connect("GET /healthz HTTP/1.1\r\n\r\n"), [(); 100].map(|()| connect(other))));
        a.thaw();
        let response = std::io::read_to_string(probe).unwrap_or_else(|error| error.to_string());
        assert!(response.starts_with("HTTP/1.1 200"), "beside {other:?}: {response}");
    }
}

#[test]
fn a_daemon_that_can_start_no_more_threads_keeps_its_vip_through_reloads_and_moves() {
    // The limit counts all of a user's threads, so no other scenario may run as this one.
    let user = 62_000 + std::process::id() % 3000;
    let lab = open_lab(["a", "b"]);
    let [a, b] = lab.each_node();
    let file = lab.write("vipd.yaml", format!("vip: {VIP}"));
    let daemon = a.start_daemon(&mut vipd_as(&a, user, "+net_admin,+net_raw", &format!("run --config {file}")));
    lab.wait_until_held_by(&a);
    b.start();
    wait_until_acquainted(&lab, &b);
    let limit_threads = |most: &str| {
        let (user, pid) = (user.to_string(), daemon.id().to_string());
        let mut prlimit = Command::new("setpriv");
        prlimit.args(["--clear-groups", "--reuid", &user, "--regid", &user, "--inh-caps=+net_admin,+net_raw"]);
        prlimit.args(["--ambient-caps=+net_admin,+net_raw", "prlimit", "--pid", &pid, &format!("--nproc={most}:")]);
        assert!(prlimit.status().unwrap().success());
    };
    limit_threads("1");
    let since = Instant::now();

    daemon.signal(Signal::HUP);
    daemon.wait_for_log("reloaded the settings");
    lab.write("vipd.yaml", format!("vip: {VIP}\npriority: 7"));
    daemon.signal(Signal::HUP);
    wait_until("the reload applies", || b.status()["groups"][0]["nodes"][1]["priority"] == 7);
    lab.assert_held_since(&a, since);

    b.vipd(["move", "b"]).expect_success();
    lab.wait_until_held_by(&b);
    limit_threads("100");
    assert!(a.terminate().success());
}

#[test]
fn a_root_program_or_a_settings_file_that_another_user_can_change_is_named() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    fs::create_dir(lab.path("bin")).unwrap();
    let hook = lab.write("bin/hook", "#!/bin/sh\n");
    fs::set_permissions(&hook, Permissions::from_mode(0o755)).unwrap();
    let file = lab.write("vipd.yaml", format!("vip: {VIP}\nscript-user: root\non-fault: {hook}"));
    let warnings = || a.vipd(["run", "--dry-run", "--config", &file]).stderr;
    assert_eq!(warnings(), "");
    for path in [&hook, &lab.path("bin").display().to_string(), &file] {
        std::os::unix::fs::chown(path, Some(VISITOR), None).unwrap();
        for said in [warnings(), a.vipd(["doctor", "--json", "--config", &file]).stdout] {
            assert!(said.contains(&format!("not only root can change {path}.")), "{said}");
        }
        std::os::unix::fs::chown(path, Some(0), None).unwrap();
    }
}

#[test]
fn every_link_on_the_way_to_a_root_program_is_judged() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    fs::create_dir(lab.path("middle")).unwrap();
    for (link, target) in [("first", "middle/second/"), ("middle/second", "/bin"), ("loop", "loop")] {
        std::os::unix::fs::symlink(target, lab.path(link)).unwrap();
    }
    let warnings = |hook: &str| {
        let hook = lab.path(hook).display().to_string();
        a.vipd(["run", "--dry-run", "--vip", &VIP.to_string(), "--script-user", "root", "--on-fault", &hook]).stderr
    };
    assert_eq!(warnings("first/true"), "");
    for name in ["middle", "middle/second"] {
        let path = lab.path(name);
        std::os::unix::fs::lchown(&path, Some(VISITOR), None).unwrap();
        let said = warnings("first/true");
        assert!(said.contains(&format!("not only root can change {}.", path.display())), "{said}");
        std::os::unix::fs::lchown(&path, Some(0), None).unwrap();
    }
    assert!(warnings("loop").contains("its symbolic links form a loop"));
}

#[test]
fn a_hook_is_not_run_as_root_while_another_user_can_change_it() {
    let lab = open_lab(["a"]);
    let [a] = lab.each_node();
    let hook = lab.write("hook", "#!/bin/sh\necho $VIPD_EVENT >> a.events\n");
    fs::set_permissions(&hook, Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::chown(&hook, Some(VISITOR), None).unwrap();
    let daemon = a.start_with(["--script-user", "root", "--on-holder", &hook]);
    daemon.wait_for_log(&format!(
        "command failed: cannot run {hook}: it would run as root, but not only root can change"
    ));
    lab.wait_until_held_by(&a);
    assert_eq!(hooks::events(&lab, &a), "");

    std::os::unix::fs::chown(&hook, Some(0), None).unwrap();
    a.lose_carrier();
    wait_until("the VIP has gone", || !a.has_address(VIP));
    a.regain_carrier();
    hooks::wait_for_events(&lab, &a, "gained");
}
