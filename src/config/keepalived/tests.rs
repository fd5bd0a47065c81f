//! From a `keepalived.conf` to settings and remarks.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn translate_at(path: &Path, text: &str) -> Result<Translation, String> {
    let host = Host { config_id: "lb1".into(), script_user: "root".into() };
    translate(path, text, &host).map_err(|error| error.to_string())
}

/// A `;` stands for the end of a line.
fn translated(text: &str) -> Translation {
    translate_at(Path::new("k.conf"), &text.replace(';', "\n")).unwrap()
}

/// An instance with these lines besides its link and its address. They start on line 2.
fn instance(lines: &str) -> String {
    format!("vrrp_instance web {{;{lines};interface eth0;virtual_ipaddress {{;192.0.2.10/24;}};}};")
}

fn settings(text: &str) -> Value {
    serde_saphyr::from_str(&translated(text).yaml).unwrap()
}

fn losses(text: &str) -> Vec<String> {
    let shown = |loss: &crate::config::translation::Remark| {
        format!("{}: {}", loss.place.line, loss.text.split(" is not carried").next().unwrap())
    };
    translated(text).remarks.losses.iter().map(shown).collect()
}

#[test]
fn a_usual_file_loses_nothing_and_has_keepaliveds_defaults_written_out() {
    let text = "! Configuration File;global_defs {;router_id one;};\
                vrrp_script proxy {;script \"pidof haproxy\" # cheap;interval 2;};"
        .to_owned()
        + &instance(
            "state BACKUP;priority 150;advert_int 1;virtual_router_id 7;unicast_src_ip 192.0.2.1;\
             unicast_peer {;192.0.2.2;};track_script { proxy };notify_master \"/bin/up now\" nobody nogroup",
        );
    let check = json!({
        "name": "proxy", "target": "exec:pidof haproxy", "interval": "2s", "timeout": "2s", "rise": 1, "fall": 1,
    });
    let expected = json!({
        "name": "web", "vip": ["192.0.2.10/24"], "interface": "eth0", "priority": 150, "preempt-after": "0s",
        "peers": ["192.0.2.1", "192.0.2.2"], "check": [check], "check-required": true, "script-user": "root",
        "on-holder": { "command": "/bin/up now", "user": "nobody:nogroup" }, "on-change-timeout": "5m",
    });
    assert_eq!((settings(&text), losses(&text)), (expected, vec![]));
    assert_eq!(load(&translated(&text).yaml).unwrap().warnings, [""; 0]);
}

#[test]
fn pre_emption_is_what_keepalived_makes_of_it() {
    for (lines, expected) in [
        ("", "0s"),
        ("nopreempt", "never"),
        ("preempt_delay 1.5", "1s 500ms"),
        ("state MASTER;nopreempt", "0s"),
        ("state MASTER;preempt_delay 30", "0s"),
        ("state MASTER;priority 150;nopreempt", "0s"),
        ("priority 255;nopreempt", "0s"),
        ("priority 255;preempt_delay 30", "0s"),
        ("nopreempt;preempt", "0s"),
        ("state MASTER;priority 150;nopreempt;strict_mode", "never"),
        ("state MASTER;priority 150;preempt_delay 30;authentication {;auth_type AH;}", "30s"),
    ] {
        assert_eq!(settings(&instance(lines))["preempt-after"], expected, "{lines}");
    }
    let strict = "global_defs { vrrp_strict };".to_owned() + &instance("state MASTER;priority 150;nopreempt");
    assert_eq!(settings(&strict)["preempt-after"], "never");
}

#[test]
fn a_master_with_no_priority_has_the_highest() {
    for (lines, expected) in [("state MASTER", 255), ("state MASTER;priority 90", 90), ("state BACKUP", 100)] {
        assert_eq!(settings(&instance(lines))["priority"], expected, "{lines}");
    }
}

#[test]
fn of_two_hooks_of_one_kind_the_first_runs() {
    let text = instance("notify_master /bin/first;notify_master /bin/second");
    assert_eq!(settings(&text)["on-holder"], "/bin/first");
    assert!(translated(&text).remarks.notes.iter().any(|note| note.place.line == 3));
}

#[test]
fn weights_follow_keepaliveds_rules() {
    let script = "vrrp_script s {;script /bin/s;weight -20;rise 3;};";
    let tracking = |lines: &str| settings(&(script.to_owned() + &instance(lines)));
    let plain = tracking("track_script { s }");
    assert_eq!((&plain["check"][0]["weight"], &plain["check-required"]), (&json!(-20), &Value::Null));
    assert_eq!(tracking("track_script { s weight 0 }")["check-required"], true);
    let reversed = &tracking("track_script { s weight 5 reverse }")["check"][0];
    assert_eq!(json!([reversed["weight"], reversed["reverse"], reversed["fall"]]), json!([-5, true, 3]));
    assert_eq!(tracking("priority 255;track_script { s }")["check"], Value::Null);
    let links = tracking("track_interface {;eth0;eth1;eth2 weight 9;}");
    assert_eq!(links["check"], json!([{ "target": "link:eth1" }, { "target": "link:eth2", "weight": 9 }]));
}

#[test]
fn a_process_is_tracked_by_its_name_or_its_command_line() {
    let check = |lines: &str| {
        settings(&format!("vrrp_track_process p {{;{lines};}};{}", instance("track_process { p }")))["check"][0].take()
    };
    assert_eq!(check("process nginx;delay 2"), json!({ "name": "p", "target": "process:nginx", "rise": 3, "fall": 3 }));
    let target = check("process /bin/a.b -x;param_match partial")["target"].take();
    assert_eq!(shlex::split(target.as_str().unwrap()).unwrap(), ["exec:pgrep", "-f", r"^/bin/a\.b -x( |$)"]);
}

#[test]
fn a_sync_group_is_one_group_and_each_of_its_scripts_hears_its_own_name() {
    let text = "vrrp_sync_group both {;group {;web;wan;};notify \"echo group\";};\
                vrrp_instance wan {;interface eth1;virtual_ipaddress { 203.0.113.2/29 };notify echo;};"
        .to_owned()
        + &instance("");
    let group = settings(&text);
    assert_eq!(json!([group["name"], group["vip"]]), json!(["both", ["203.0.113.2/29%eth1", "192.0.2.10/24"]]));
    let words = shlex::split(group["notify"].as_str().unwrap()).unwrap();
    let mut hook = std::process::Command::new(&words[0]);
    let output = hook.args(&words[1..]).args(["INSTANCE", "both", "MASTER", "100"]).output().unwrap().stdout;
    assert_eq!(String::from_utf8(output).unwrap(), "INSTANCE wan MASTER 100\ngroup GROUP both MASTER 100\n");
}

#[test]
fn each_line_that_is_lost_is_named() {
    let lines = "use_vmac;smtp_alert;virtual_routes {;default via 192.0.2.1;};track_file { f };colour blue;\
                 virtual_ipaddress { 192.0.2.11 dev eth0 label eth0:1 };garp_master_delay 1;smtp_alert false";
    let text = instance(lines) + "virtual_server 192.0.2.10 80 {;lb_algo rr;};vrrp_instance none {;priority 5;}";
    let expected = [
        "2: use_vmac",
        "3: smtp_alert",
        "4: virtual_routes",
        "7: track_file",
        "8: colour",
        "9: The address's label",
        "17: virtual_server",
        "20: vrrp_instance none",
    ];
    assert_eq!(losses(&text), expected);
}

#[test]
fn includes_conditions_and_definitions_are_applied() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("conf.d")).unwrap();
    fs::write(directory.path().join("conf.d/a.conf"), "$N=1\n$ONE\n$N=2\n$ONE\n").unwrap();
    fs::write(directory.path().join("conf.d/a.conf.old"), "}}} '").unwrap();
    let text = "@lb1 $P=200\n@^lb1 $P=50\n$ONE= \\\n vrrp_instance v${N}{ \\\n priority $P \\\n\
                virtual_ipaddress \\\n { \\\n 192.0.2.${N} } \\\n }\ninclude conf.d/*.conf\n";
    let path = directory.path().join("keepalived.conf");
    let groups: Value = serde_saphyr::from_str(&translate_at(&path, text).unwrap().yaml).unwrap();
    let group =
        |n| json!({ "name": format!("v{n}"), "vip": [format!("192.0.2.{n}")], "priority": 200, "preempt-after": "0s" });
    assert_eq!(groups, json!({ "groups": [group(1), group(2)] }));

    fs::write(&path, "include keepalived.conf").unwrap();
    for endless in ["include keepalived.conf", "$A=${A} ${A}\n$A"] {
        assert!(translate_at(&path, endless).unwrap_err().contains("expands beyond"));
    }
}

#[test]
fn a_password_is_never_printed_and_signed_adverts_need_a_key() {
    for block in ["auth_type PASS;auth_pass s3cr\"et{;}", "auth_pass s3cret }", "auth_type AH;auth_pass;s3cret;}"] {
        let translation = translated(&instance(&format!("authentication {{ {block}")));
        assert!(!format!("{translation:?}").contains("s3cr"), "{translation:?}");
        assert_eq!(translation.yaml.contains("key-file: /etc/vipd/key"), block.contains("AH"));
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, words) in [
        (instance("priority high"), "k.conf:2: priority cannot be \"high\""),
        (instance("priority {{ number }}"), "k.conf:2: this is a template"),
        (instance("notify \"/bin/x"), "k.conf:2: a quote is not closed"),
        (instance("track_script {"), "k.conf:1: the block that starts here does not end"),
        (instance("") + &instance(""), "vipd would refuse the translation"),
        ("virtual_server 192.0.2.1 80 {;}".to_owned(), "has no vrrp_instance with an address"),
        ("a {;".repeat(100), "out of place"),
    ] {
        let error = translate_at(Path::new("k.conf"), &text.replace(';', "\n")).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

fn arguments_of(script: &str) -> Vec<String> {
    let text = format!("vrrp_script s {{\nscript {script}\n}}\n{}", instance("track_script { s }").replace(';', "\n"));
    let loaded = load(&translate_at(Path::new("k.conf"), &text).unwrap().yaml).unwrap();
    loaded.settings.groups[0].checks[0].command().unwrap().arguments.clone()
}

#[test]
fn a_script_gets_the_arguments_that_keepalived_gives_it() {
    assert_eq!(arguments_of(r#""/bin/x 'a b' c\x21 # | $(d); e""#), ["a b", "c!", "#", "|", "$(d);", "e"]);
    assert_eq!(arguments_of("/bin/x ignored"), [""; 0]);
    let port =
        settings(&format!("vrrp_script s {{;script \"</dev/tcp/127.0.0.1/22\";}};{}", instance("track_script { s }")));
    assert_eq!(port["check"][0]["target"], "tcp://127.0.0.1:22");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_argument_stays_the_same_text(argument in "[ -~\n\t]{1,12}") {
        let escaped = String::from_iter(argument.bytes().map(|byte| format!("\\x{byte:02x}")));
        prop_assert_eq!(arguments_of(&format!("\"/bin/x {escaped}\"")), [argument]);
    }

    #[test]
    fn no_file_panics(text in r#"(vrrp_instance|virtual_ipaddress|192.0.2.1|notify|key|include|\$A=?|[{}\n "'\\@#é]){0,24}"#) {
        translate_at(Path::new("/nonexistent/k.conf"), &text).ok();
    }
}
