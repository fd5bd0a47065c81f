//! Exit codes and output of commands that start no daemon.

use crate::commands::assert_fails;
use crate::lab::*;

#[test]
fn bad_usage_and_bad_settings_exit_2_before_anything_changes() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let addresses = || a.ip("-4 -oneline address");
    let before = addresses();
    lab.write("second-is-bad", format!("groups:\n- vip: {VIP}\n- vip: {}", a.address()));
    for (line, words) in [
        ("run", "no VIP is given"),
        ("run --vip 192.0.2.100 --prioity 1", "--priority"),
        ("run --vip 192.0.2.100 --heartbeat 2s", "from 10ms to 1s"),
        ("run --config second-is-bad", "own address"),
        ("run --config absent", "does not exist"),
        ("manager --controlplane --arp --address 192.0.2.100 --wireguard", "several ways of announcing"),
        ("translate second-is-bad", "has 0 containers"),
        ("completions dos", "bash"),
    ] {
        assert_fails(a.vipd(line.split(' ')), 2, words);
    }
    assert_eq!(addresses(), before);
}

#[test]
fn a_dry_run_prints_each_setting_with_its_source() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let finished = a.run(a.run_command().arg("--dry-run").env("VIPD_PRIORITY", "7").env("VIPD_PRIORITI", "8"));
    assert!(finished.stderr.contains("Did you mean VIPD_PRIORITY?"), "{finished:?}");
    let output = finished.expect_success();
    for line in ["vip: [192.0.2.100]  # --vip", "priority: 7  # VIPD_PRIORITY", "node-name: a  # default"] {
        assert!(output.lines().any(|printed| printed == line), "{output}");
    }
    assert!(!a.has_address(VIP));
}

#[test]
fn bash_completes_a_flag() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    lab.write("completions", a.vipd(["completions", "bash"]).expect_success());
    let script = ". ./completions; COMP_WORDS=(vipd run --pree); COMP_CWORD=2; _vipd vipd --pree run; echo $COMPREPLY";
    assert_eq!(a.run(a.command("bash").args(["-c", script])).expect_success().trim(), "--preempt-after");
}

/// `cargo install --git` searches every directory that is not hidden, and gives up if two packages have binaries.
#[test]
fn cargo_install_finds_no_other_package_in_the_repository() {
    let mut find = std::process::Command::new("find");
    find.current_dir(env!("CARGO_MANIFEST_DIR"));
    find.args(". ( -name .?* -o -name target ) -prune -o -name Cargo.toml -print".split(' '));
    assert_eq!(String::from_utf8_lossy(&find.output().unwrap().stdout), "./Cargo.toml\n");
}
