//! `vipd doctor`. Each finding is produced by causing it, and is the only one.

mod node;
mod other_managers;
mod peers;

use std::process::Command;

use serde_json::Value;

use crate::lab::*;

/// What `vipd doctor --json` printed.
pub struct Diagnosis(pub Value);

impl Diagnosis {
    #[track_caller]
    pub fn of(node: &Host, command: &mut Command) -> Self {
        let finished = node.run(command.arg("--json"));
        let report: Value = serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:?}"));
        node.note(format!("doctor: {report}"));
        let diagnosis = Self(report);
        assert_eq!(finished.code, Some(i32::from(!diagnosis.kinds().is_empty())), "{finished:?}");
        let manual = include_str!("../../../docs/reference/troubleshooting.md");
        for finding in diagnosis.findings() {
            assert!(finding["evidence"][0].is_string() && finding["fix"] != "", "{finding}");
            assert!(
                manual.contains(&format!("`{}`", finding["kind"].as_str().unwrap())),
                "not in the manual: {finding}"
            );
        }
        diagnosis
    }

    fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    pub fn kinds(&self) -> Vec<&str> {
        self.findings().iter().map(|finding| finding["kind"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_says(&self, texts: &[&str]) {
        let findings = self.0["findings"].to_string();
        assert!(texts.iter().all(|text| findings.contains(text)), "{texts:?} is not all in {:#}", self.0);
    }

    #[track_caller]
    pub fn assert_only(&self, kind: &str, texts: &[&str]) {
        assert_eq!(self.kinds(), [kind], "{:#}", self.0);
        self.assert_says(texts);
    }

    #[track_caller]
    pub fn assert_nothing(&self) {
        assert!(self.kinds().is_empty(), "{:#}", self.0);
    }

    /// Nothing was found, and not for want of looking.
    #[track_caller]
    pub fn assert_healthy(&self) {
        self.assert_nothing();
        assert!(self.0["skipped"][0].is_null() && self.0["checked"][0].is_string(), "{:#}", self.0);
    }
}

impl Host {
    /// It does not see the real machine's service account.
    #[track_caller]
    pub fn doctor(&self, flags: &str) -> Diagnosis {
        Diagnosis::of(self, self.pod_command(vipd_path(), None).arg("doctor").args(flags.split_whitespace()))
    }

    /// For a daemon that needs a moment to learn of a fault, or of its end.
    #[track_caller]
    pub fn wait_for_findings(&self, kinds: &[&str]) -> Diagnosis {
        self.status();
        let look = || Some(self.doctor("")).filter(|diagnosis| diagnosis.kinds() == kinds);
        wait_for_within(secs(60), &format!("doctor on {self} finds {kinds:?}"), look)
    }
}

#[test]
fn healthy_nodes_have_no_finding_before_or_after_installing_and_nothing_changes() {
    let lab = Lab::with_nodes(["a", "b", "c"]).vips([VIP, VIP6]).build();
    let [a, b, c] = lab.each_node();
    let vips = format!("--vip {VIP} --vip {VIP6}");
    let state = |node: &Host| node.ip("-brief address show scope global") + &node.ip("route show");
    let before = state(&c);
    c.doctor(&vips).assert_nothing();

    a.start();
    lab.wait_until_held_by(&a);
    b.start();
    b.wait_until_following(&a);
    let since = std::time::Instant::now();
    a.wait_for_findings(&[]).assert_healthy();
    b.doctor("").assert_healthy();
    // The holder is no foreign host to a node that is about to join.
    c.doctor(&vips).assert_nothing();

    assert_eq!(state(&c), before);
    assert_eq!(a.status()["groups"][0]["nodes"].as_array().unwrap().len(), 2, "doctor joined the election");
    lab.assert_held_since(&a, since);
    lab.assert_never_two_answerers();
}

#[test]
fn the_screen_gives_the_evidence_and_the_fix_and_bad_usage_is_told_apart() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let finished = a.vipd(["doctor", "--vip", "198.51.100.7"]);
    assert_eq!((finished.code, &*finished.stderr), (Some(1), "error: 1 finding\n"));
    for line in ["no_subnet: 198.51.100.7 is on none", "  seen   it would go on eth0", "  fix    Choose an address"] {
        assert!(finished.stdout.contains(line), "{}", finished.stdout);
    }
    let ignoring = a.vipd(["doctor", "--vip", "198.51.100.7", "--ignore", "no_subnet"]).expect_success();
    assert!(ignoring.ends_with("Nothing is wrong in what could be checked.\n"), "{ignoring}");

    crate::commands::assert_fails(a.vipd(["doctor"]), 2, "No vipd runs on this node");
    crate::commands::assert_fails(a.vipd(["doctor", "--pod-cidr", "10.0.0.0"]), 2, "such as 10.96.0.0/12");
}
