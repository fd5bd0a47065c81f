//! `vipd demo`, as a newcomer would run it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::lab::*;

/// `vipd demo` with no capabilities and no programs to find, after a shell command that needs them.
fn demo_without_privilege(host: &Host, lab: &Lab, preparation: &str) -> Command {
    // The build directory may be closed to other users.
    fs::set_permissions(lab.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    host.run(host.command("cp").arg("--remove-destination").arg(vipd_path()).arg("vipd")).expect_success();
    let is_real_root = fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    let drop_privilege = if is_real_root && preparation.is_empty() {
        "setpriv --reuid 65534 --regid 65534 --clear-groups"
    } else {
        "setpriv --bounding-set -all,+setfcap"
    };
    let mut command = host.command("sh");
    // A script's background jobs inherit SIGINT as ignored, and a program on a terminal does not.
    command.args(["-c", &format!("{preparation}\nexec {drop_privilege} env -i --default-signal=INT ./vipd demo")]);
    command
}

/// The processes that run the lab's copy of vipd.
fn copies_running(lab: &Lab) -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.filter(|entry| fs::read_link(entry.path().join("exe")).is_ok_and(|exe| exe == lab.path("vipd"))).count()
}

#[test]
fn an_ordinary_user_sees_four_failovers_and_the_host_is_untouched() {
    let lab = Lab::with_nodes(["laptop"]).build();
    let laptop = lab.node("laptop");
    let monitor = laptop.spawn(laptop.command("ip").args(["-4", "monitor", "address", "route"]));
    let screen = laptop.run(&mut demo_without_privilege(&laptop, &lab, "")).expect_success();

    let (timeline, summary) = screen.split_once("What the clients saw").unwrap();
    assert_eq!(timeline.matches("takes the VIP").count(), 5, "{screen}");
    for fault in ["Planned stop", "Crash", "Freeze", "Power loss"] {
        assert!(summary.lines().any(|line| line.contains(fault) && line.matches(" ms").count() == 2), "{screen}");
    }
    assert_eq!(timeline.matches("the idle client is reset").count(), 4, "{screen}");
    assert!(!screen.contains('\x1b'), "a pipe got colours");
    assert!(screen.lines().all(|line| line.chars().count() <= 80), "{screen}");
    assert_eq!(copies_running(&lab), 0);
    assert_eq!(monitor.log(), "");
    lab.assert_vacant_for(millis(100));
}

#[test]
fn an_interrupted_demo_leaves_no_process_behind() {
    let lab = Lab::with_nodes(["laptop"]).build();
    let laptop = lab.node("laptop");
    for (signal, moment) in [(Signal::INT, "SIGSTOP"), (Signal::KILL, "takes the VIP")] {
        let demo = laptop.spawn(&mut demo_without_privilege(&laptop, &lab, ""));
        demo.wait_for_log(moment);
        assert_eq!(copies_running(&lab), 5);
        demo.signal(signal);
        wait_until("every process is gone", || copies_running(&lab) == 0);
        assert!(!demo.log().contains("What the clients saw"));
    }
}

#[test]
fn where_user_namespaces_are_forbidden_it_says_what_to_do() {
    let lab = Lab::with_nodes(["laptop"]).build();
    let laptop = lab.node("laptop");
    // The limit belongs to a user namespace, so this one's can be lowered without touching the machine's.
    let demo = demo_without_privilege(&laptop, &lab, "echo 0 > /proc/sys/user/max_user_namespaces");
    let mut command = laptop.command("unshare");
    let outcome = laptop.run(command.arg("--map-root-user").arg(demo.get_program()).args(demo.get_args()));

    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(1), ""));
    for advice in ["user.max_user_namespaces is 0", "sudo ", "sysctl user.max_user_namespaces="] {
        assert!(outcome.stderr.contains(advice), "{}", outcome.stderr);
    }
}
