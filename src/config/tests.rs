//! From flags, variables and files to settings or errors.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use clap::{Args, FromArgMatches};
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;

/// Loads a command line whose leading `NAME=value` words are variables. `DIR` is a directory with these files.
pub(crate) fn load_with(line: &str, files: &[(&str, &[u8])]) -> Result<Loaded, String> {
    let directory = TempDir::new().unwrap();
    let path = directory.path().to_str().unwrap();
    for (name, contents) in files {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    let words = shlex::split(&line.replace("DIR", path)).unwrap();
    let (variables, flags) = words.split_at(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
    let variables = variables.iter().map(|word| word.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into()));
    let matches = Layer::augment_args(clap::Command::new("run").no_binary_name(true)).try_get_matches_from(flags);
    let flags = Layer::from_arg_matches(&matches.map_err(|error| error.to_string())?).unwrap();
    let loaded = Sources::new(flags, variables).and_then(|sources| sources.load());
    loaded.map_err(|error| error.to_string().replace(path, "DIR"))
}

fn load(line: &str) -> Result<Loaded, String> {
    load_with(line, &[])
}

fn load_file(text: impl AsRef<[u8]>) -> Result<Loaded, String> {
    load_with("--config DIR/vipd.yaml", &[("vipd.yaml", text.as_ref())])
}

fn group(line: &str) -> Group {
    load(&format!("VIPD_VIP=192.0.2.10 {line}")).unwrap().settings.groups.remove(0)
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[track_caller]
pub(super) fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, String>, words: &str) {
    let error = outcome.expect_err(words);
    assert!(error.contains(words), "{words:?} is not in: {error}");
    assert!(error.lines().count() > 1, "there is no cause or fix in: {error}");
}

#[test]
fn a_vip_alone_is_complete() {
    let Loaded { settings, warnings, .. } = load("--vip 192.0.2.10").unwrap();
    let [group] = &settings.groups[..] else { panic!() };
    assert_eq!((group.name.as_str(), &group.store, group.checks.len()), ("192.0.2.10", &None, 0));
    assert_eq!((group.election.priority, group.election.heartbeat), (100, Duration::from_millis(100)));
    assert_eq!((settings.peer_port, settings.metrics_address, warnings), (7446, None, vec![]));
}

#[test]
fn a_control_plane_has_kube_vips_lease_and_the_readyz_check() {
    let group = group("--control-plane");
    let Some(Store::Kubernetes { access, lease, .. }) = group.store else { panic!() };
    assert_eq!(lease.to_string(), "kube-system/plndr-cp-lock");
    assert_eq!(access.kubeconfigs, [std::path::Path::new("/etc/kubernetes/admin.conf")]);
    assert_eq!(group.checks[0].target, CheckTarget::Readyz(access));
    let times = group.election.lease.unwrap();
    assert_eq!([times.duration, times.renew_deadline, times.renew_every].map(|time| time.as_secs()), [15, 9, 2]);
    assert_eq!(self::group("--control-plane --check none").checks, []);
    assert_eq!(self::group("VIPD_CONTROL_PLANE=True --control-plane=false").store, None);
}

#[test]
fn balancing_is_for_a_control_plane_and_follows_its_port() {
    let port = |line: &str| group(&format!("--control-plane {line}")).balance.map(|balance| balance.port);
    assert_eq!([port(""), port("--balance=false"), port("--balance")], [None, None, Some(6443)]);
    assert_eq!([port("--balance --api-port 8443"), port("--balance --balance-port 443")], [Some(8443), Some(443)]);
    assert_refused(load("--vip 192.0.2.10 --balance"), "Add --control-plane");
    assert_refused(load("--vip 192.0.2.10 --control-plane --balance --balance-port 0"), "--balance-port");
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_a_group_and_that_over_the_top_of_the_file() {
    let file = b"priority: 1\ngroups:\n- vip: 192.0.2.10\n- {vip: 192.0.2.11, priority: 2}";
    let priorities = |line: &str| -> Vec<u8> {
        let loaded = load_with(&format!("VIPD_CONFIG=DIR/f {line}"), &[("f", file)]).unwrap();
        loaded.settings.groups.iter().map(|group| group.election.priority).collect()
    };
    assert_eq!(priorities(""), [1, 2]);
    assert_eq!(priorities("VIPD_PRIORITY="), [1, 2]);
    assert_eq!(priorities("VIPD_PRIORITY=3"), [3, 3]);
    assert_eq!(priorities("VIPD_PRIORITY=3 --priority 4"), [4, 4]);
}

#[test]
fn a_group_cancels_an_inherited_value_by_leaving_it_empty() {
    let file = "check: tcp://localhost:80\ngroups:\n- vip: 192.0.2.10\n- vip: 192.0.2.11\n  check:";
    let groups = load_file(file).unwrap().settings.groups;
    assert_eq!([groups[0].election.checked, groups[1].election.checked], [true, false]);
}

#[test]
fn vips_are_sorted_however_they_are_listed() {
    for line in [
        "--vip 2001:db8::10/64 --vip 192.0.2.10/24",
        "--vip 2001:DB8::10 192.0.2.10 ::ffff:192.0.2.10",
        "VIPD_VIP=' 2001:db8::10, 192.0.2.10,'",
    ] {
        assert_eq!(load(line).unwrap().settings.groups[0].election.vips, [ip("192.0.2.10"), ip("2001:db8::10")]);
    }
}

#[test]
fn checks_and_commands_are_read_as_typed() {
    let target = |check: &str| group(&format!("--check {}", shlex::try_quote(check).unwrap())).checks.remove(0).target;
    assert_eq!(target("tcp://[::1]:80"), CheckTarget::Tcp { host: "::1".into(), port: 80 });
    let arguments = vec!["-c".into(), "a && b $HOME".into()];
    assert_eq!(
        target("exec: sh -c 'a && b $HOME'"),
        CheckTarget::Exec(Command { program: "sh".into(), arguments, user: None })
    );
    assert!(
        matches!(target("HTTPS://localhost/up?x=1"), CheckTarget::Http { url, .. } if url == "https://localhost/up?x=1")
    );
}

#[test]
fn each_error_names_its_cause_and_its_fix() {
    assert_refused(load(""), "no VIP is given");
    for (line, words) in [
        ("--vip 192.0.2", "--vip cannot be \"192.0.2\""),
        ("--vip 192.0.2.10:6443", "without a port"),
        ("--vip 192.0.2.10/33", "from 0 to 32"),
        ("--vip 224.0.0.1", "multicast"),
        ("--vip 0.0.0.0", "unspecified"),
        ("VIPD_PRIORITY=256", "VIPD_PRIORITY cannot be \"256\""),
        ("--priority -1", "from 0 to 255"),
        ("--heartbeat 100", "such as 100ms"),
        ("--heartbeat 9ms", "from 10ms to 1s"),
        ("--heartbeat 1001ms", "from 10ms to 1s"),
        ("--require lease", "no store"),
        ("--require quorum --peers 192.0.2.1,192.0.2.2,192.0.2.2", "three or more"),
        ("--peers 192.0.2.10", "That is the VIP"),
        ("--peers 2001:db8::1", "runs over IPv4"),
        ("--check localhost:80", "tcp://HOST:PORT"),
        ("--check tcp://localhost", "a host and a port"),
        ("--check http://localhost:99999/", "Write a URL"),
        ("--check 'exec:pgrep haproxy > /dev/null'", "sh -c"),
        ("--check exec:", "Name a program"),
        ("--check https://localhost --check-ca-file DIR", "is a directory"),
        ("--on-change \"echo 'a\"", "not closed"),
        ("--ignore-mac 02:00:00", "MAC address"),
        ("--lease lock", "NAMESPACE/NAME"),
        ("--lease Kube/Lock", "lower-case"),
        ("--control-plane --lease-duration 5s", "--lease-duration 5s --lease-renew-deadline 3s"),
        ("--control-plane --lease-duration 15500ms", "whole seconds"),
        ("--control-plane --lease-renew-interval 7500ms", "1.2 renew intervals"),
        ("--control-plane=maybe", "true or false"),
        ("--metrics-address nowhere", ":2112"),
        ("--log-level loud", "error, warn, info"),
        ("--key-file DIR/absent", "DIR/absent does not exist"),
        ("--key-file /dev/zero", "larger than 1 MiB"),
        ("--config DIR", "is a directory"),
    ] {
        assert_refused(load(&format!("VIPD_VIP=192.0.2.10 {line}")), words);
    }
}

#[test]
fn each_error_in_the_file_says_where_it_is() {
    let two = |first: &str, second: &str| format!("groups:\n- {{{first}}}\n- {{{second}}}");
    for (file, words) in [
        (
            "vip: 192.0.2.10\n\nprioity: 1",
            "unknown key \"prioity\" (DIR/vipd.yaml, line 3)\n  Did you mean `priority`?",
        ),
        ("nodeName: a", "`node-name`"),
        ("vips: [192.0.2.10]", "`vip`"),
        ("group:\n- vip: 192.0.2.10", "`groups`"),
        ("vip: 192.0.2.10\npriority: high", "priority (DIR/vipd.yaml, line 2) cannot be"),
        ("vip: 192.0.2.10\nvip: 192.0.2.11", "on line 1 too"),
        ("vip: 192.0.2.10\n---\nvip: 192.0.2.11", "a second YAML document"),
        ("vip:192.0.2.10", "a colon, a space"),
        ("groups:\n\t- vip: 192.0.2.10", "not valid YAML at line 2\n  tab"),
        ("metrics-address: [::1]:2112", "not valid YAML at line 1"),
        ("vip:\u{a0}192.0.2.10\npriority: 1", "not valid YAML at line 2"),
        ("```yaml\nvip: 192.0.2.10\n```", "not valid YAML at line 1"),
        ("priority: [1, 2]", "takes one value"),
        ("groups:\n  vip: 192.0.2.10", "not a list"),
        ("groups:\n- peer-port: 1", "top of the file"),
        ("groups:\n- priority: 1", "group 1: no VIP"),
        ("vip: 192.0.2.9\ngroups:\n- vip: 192.0.2.10", "beside `groups:`"),
        (&two("vip: 192.0.2.10", "vip: [192.0.2.9, 192.0.2.10/24]"), "groups 1 and 2 both have the VIP 192.0.2.10"),
        (&two("vip: 192.0.2.10, name: a", "vip: 192.0.2.11, name: a"), "both have the name a"),
        (&two("vip: 192.0.2.10, lease: a/b", "vip: 192.0.2.11, lease: a/b"), "both have the Lease a/b"),
        (&two("vip: 192.0.2.10, lease: a/b", "vip: 192.0.2.11, lease: c/b, older-lease: a/b"), "the Lease a/b"),
        (&"- ".repeat(100), "nested"),
    ] {
        assert_refused(load_file(file), words);
    }
    let doubling: String = (1..25).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert_refused(load_file(format!("a0: &a0 x\n{doubling}")), "aliases expand");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = "vip: 192.0.2.10\ncontrol-plane: true\ninterface: no\nnode-name: 010\n";
    let expected = load_file(plain).unwrap().settings;
    assert_eq!((expected.groups[0].interface.as_deref(), expected.node_name.as_str()), (Some("no"), "010"));
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        format!("\u{feff}{}", plain.replace('\n', "  \r\n")).as_bytes(),
        format!("---\n# a comment\n{}---\n", plain.replace("true", "True")).as_bytes(),
        br#"{"vip": [" 192.0.2.10"], "control-plane": "yes", "interface": "no", "node-name": "010"}"#,
        b"<<: {vip: 192.0.2.10, interface: eth0}\ncontrol-plane: on\ninterface: no\nnode-name: 010",
        &utf16,
    ] {
        assert_eq!(load_file(saved).unwrap().settings, expected);
    }
}

#[test]
fn a_text_key_survives_an_editor_and_a_binary_key_is_untouched() {
    let key = |saved: &[u8]| {
        let files = [("f", b"vip: 192.0.2.10\nkey-file: key".as_slice()), ("key", saved)];
        load_with("--config DIR/f", &files).map(|loaded| loaded.settings.keys[0].expose().to_vec())
    };
    let text = "0123456789abcdef0123456789abcdef";
    for saved in [text.to_owned(), format!("{text}\n"), format!("\u{feff}{text} \r\n\r\n")] {
        assert_eq!(key(saved.as_bytes()).unwrap(), text.as_bytes());
    }
    let binary = [[0x80; 30].as_slice(), b"\r\n"].concat();
    assert_eq!(key(&binary).unwrap(), binary);
    assert_refused(key(format!("{}\n", &text[1..]).as_bytes()), "has 31 bytes");
    assert_refused(load_with("VIPD_KEY_FILE=DIR/k,DIR/k,DIR/k --vip 192.0.2.10", &[("k", &binary)]), "names 3 keys");
}

#[test]
fn what_is_legal_but_doubtful_draws_one_warning() {
    for (line, words) in [
        ("VIPD_PRIORTY=1", "Did you mean VIPD_PRIORITY?"),
        ("--check-interval 5s", "--check-interval has no effect"),
        ("--control-plane --require lease", "cannot bootstrap"),
        ("--require quorum --peers 192.0.2.1,192.0.2.2,192.0.2.3", "cannot bootstrap"),
        ("--kubeconfig absent", "the control plane's"),
    ] {
        let warnings = load(&format!("VIPD_VIP=192.0.2.10 {line}")).unwrap().warnings;
        assert!(matches!(&warnings[..], [warning] if warning.contains(words)), "{line}: {warnings:?}");
    }
}

#[test]
fn the_variables_that_kubernetes_makes_for_services_are_passed_over() {
    let line = "VIPD_SERVICE_HOST=10.96.0.7 VIPD_SERVICE_PORT_METRICS=2112 VIPD_PORT=tcp://10.96.0.7:2112 \
                VIPD_METRICS_PORT_2112_TCP_ADDR=10.96.0.7 VIPD_PEER_PORT=udp://10.96.0.8:1 --vip 192.0.2.10";
    let loaded = load(line).unwrap();
    assert_eq!((loaded.settings.peer_port, loaded.warnings), (7446, vec![]));
}

#[test]
fn the_description_gives_the_same_settings_and_no_secret() {
    let key = tempfile::NamedTempFile::new().unwrap();
    fs::write(&key, "hunter2".repeat(5)).unwrap();
    let file = format!(
        "key-file: {}\non-change: \"echo 'a: #b' \\\"c\\\"\"\nmetrics-address: '[::1]:1'\n\
         groups:\n- {{vip: [192.0.2.10, '2001:db8::'], name: 'null', control-plane: yes}}\n- {{vip: 192.0.2.11, on-change: }}",
        key.path().display()
    );
    let loaded = load_file(file).unwrap();
    assert_eq!(load_file(&loaded.description).unwrap().settings, loaded.settings);
    assert!(!format!("{loaded:?}").contains("hunter2"));
    assert!(!load("--vip 192.0.2.10 --check http://me:hunter2@localhost/").unwrap_err().contains("hunter2"));
}

#[test]
fn the_description_keeps_a_group_from_inheriting_what_it_cancelled() {
    let file = "services: true\nkubeconfig: /a\ngroups:\n- {vip: 192.0.2.10}\n- {vip: 192.0.2.11, kubeconfig: }";
    let loaded = load_file(file).unwrap();
    assert_eq!(load_file(&loaded.description).unwrap().settings, loaded.settings);
}

#[test]
#[cfg(feature = "etcd")]
fn etcd_takes_endpoints_as_etcdctl_does() {
    let etcd = |flags: &str| {
        let loaded = load_with(&format!("--vip 192.0.2.10 --etcd {flags}"), &[("f", b"pass word \r\n")])?;
        let Some(Store::Etcd(etcd)) = loaded.settings.groups[0].store.clone() else { panic!() };
        Ok::<_, String>(etcd)
    };
    assert_eq!(etcd("192.0.2.1,http://[::1]:1/").unwrap().endpoints, ["http://192.0.2.1:2379", "http://[::1]:1"]);
    let secured = etcd("db:1 --etcd-ca-file DIR/f --etcd-user me --etcd-password-file DIR/f").unwrap();
    assert_eq!((secured.endpoints[0].as_str(), secured.election.as_str()), ("https://db:1", "vipd/192.0.2.10"));
    assert_eq!(secured.login, Some(("me".into(), Secret::new("pass word "))));
    assert_refused(etcd("db --etcd-user me"), "without --etcd-password-file");
    assert_refused(etcd("http://db --etcd-ca-file DIR/f"), "Write https");
    assert_refused(etcd("http://a,https://b"), "mixes");
    assert_refused(etcd("db --lease a/b"), "two stores");
}

#[test]
#[cfg(feature = "etcd")]
fn no_part_of_a_password_is_repeated_when_a_list_splits_it() {
    for login in ["me:hunter,2222", "me:2222,hunter", "'me:hunter 2222'", "db,http://me:hunter@,2222,hunter"] {
        let why = load(&format!("--vip 192.0.2.10 --etcd {login}@192.0.2.1")).unwrap_err();
        assert!(!why.contains("hunter") && !why.contains("2222"), "{why}");
        assert!(why.contains("\"...@192.0.2.1\"") && why.contains("cannot hold a user or a password"), "{why}");
    }
}

#[test]
#[cfg(not(feature = "etcd"))]
fn a_build_without_etcd_says_how_to_add_it() {
    assert_refused(load("--vip 192.0.2.10 --etcd 192.0.2.1"), "--features etcd");
}

#[test]
fn a_duration_that_would_overflow_is_refused() {
    for text in
        ["18446744073709551615s 1000000000ns", "1844674407 3709551615s 0.5s 0.5s", "584542046090y 19767615s 1000ms"]
    {
        assert_refused(load_file(format!("vip: 192.0.2.10\nheartbeat: {text}")), "Choose from 10ms to 1s");
    }
}

#[test]
fn a_small_file_that_would_need_much_memory_is_refused() {
    let groups: String = (0..256).map(|number| format!("- vip: 10.0.{number}.1\n")).collect();
    let inherited = |setting: String| load_file(format!("{setting}\ngroups:\n{groups}"));
    assert_refused(inherited(format!("on-change: {}", "a ".repeat(400_000))), "line 1) has 799999 bytes");
    assert_refused(inherited(format!("on-change: {}", "a ".repeat(8000))), "8000 words");
    assert_refused(inherited(format!("kubeconfig: [{}]", "a,".repeat(1000))), "has 1000 values");
    assert_refused(inherited(format!("pool: {{{}: [a]}}", "n".repeat(1000))), "namespace is too long");
    assert_refused(inherited(format!("pool: [&a {}, *a]", "a ".repeat(50_000))), "too many pools");
    assert_refused(inherited(format!("key-file: [{}]", "/dev/zero,".repeat(3000))), "names 3000 keys");
    assert_refused(
        load(&format!("--vip 192.0.2.10 --on-change {}", "a".repeat(20_000))),
        "--on-change has 20000 bytes",
    );
    assert_eq!(inherited(format!("on-change: sh -c '{}'", "true; ".repeat(2000))).unwrap().settings.groups.len(), 256);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// The VIP is fixed, so that no name is looked up.
    #[test]
    fn no_value_and_no_file_causes_a_panic(
        key in prop::sample::select(keys::all().filter(|key| **key != keys::VIP).collect::<Vec<_>>()),
        value in r#"(tcp://|https://|exec:|9{20})?[\[\]{}:,&*!|>'"/@#%é0-9a-c .\n-]{0,16}(s|ms|y)?"#,
    ) {
        let start = "vip: 192.0.2.10\ncontrol-plane: true\ncheck: https://localhost\n";
        let _ = load_file(format!("{start}{}: {value}", key.name));
        let _ = load(&format!("--vip 192.0.2.10 --{}={}", key.name, shlex::try_quote(&value).unwrap()));
    }
}
