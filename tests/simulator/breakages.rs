//! Shows that the simulator can fail. Each test breaks one rule, and requires random seeds to find the damage.

use crate::runs::assert_caught_by;

/// Whole runs and short schedules must each find it.
fn assert_caught(file: &str, right: &str, wrong: &str, failure: &str) {
    assert_caught_by(&["no_seed_breaks_a_promise", "no_short_schedule_breaks_a_promise"], file, right, wrong, failure);
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn ignoring_a_kernel_that_answers() {
    assert_caught("group/standby/receive.rs", "Answerer::Vipd => true", "Answerer::Vipd => false", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn refreshing_an_address_that_has_lapsed() {
    assert_caught("group/holder/mod.rs", "cx.was_just_stalled() || self.asking_until.is_some()", "false", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn honouring_a_late_go() {
    assert_caught("group/standby/receive.rs", "cx.now() - accepted <= cx.intervals.go_valid()", "true", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn holding_on_for_longer_than_the_voters_wait() {
    assert_caught("group/quorum.rs", "intervals.tenths(25)", "intervals.tenths(45)", "P3");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn dropping_the_vip_when_the_store_is_gone() {
    let right = "LeaseState::Unknown | LeaseState::Unreadable => return None";
    let wrong = "LeaseState::Unknown => return None, LeaseState::Unreadable => return cx.lease.tenure().map(|_| Loss::LeaseTaken)";
    assert_caught("group/holder/rivals.rs", right, wrong, "P4");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn letting_an_unready_node_outrank_a_ready_one() {
    assert_caught("group/holder/handover.rs", "&& standby.readiness >= holder.readiness", "", "P5");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn keeping_the_vip_although_a_required_check_fails() {
    assert_caught("common/health.rs", "Ineligible::Witness || has_failed", "Ineligible::Witness", "required check");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn overwriting_a_live_lease_of_kube_vip() {
    assert_caught(
        "common/lease.rs",
        "Owner::Foreign => LeaseState::Foreign",
        "Owner::Foreign => LeaseState::Free",
        "P7",
    );
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn letting_every_standby_probe_fast() {
    assert_caught("group/standby/mod.rs", "match place {", "match place * 0 {", "P9");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn never_yielding_to_a_rival() {
    assert_caught("group/holder/rivals.rs", "return Some(Loss::Rival(received.from));", "", "both hold the VIP");
}

/// Before rule 11, a node that received nothing took the VIP, or kept it, like any other.
#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn never_reporting_deafness() {
    assert_caught("group/transmit.rs", "deaf: self.is_deaf()", "deaf: false", "the client gets nothing");
}

/// Before rule 12, heartbeats alone showed that a holder works.
#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn never_checking_that_the_holder_answers() {
    assert_caught("group/standby/mod.rs", "check.advance(cx, *node);", "", "the client gets nothing");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn taking_the_vip_late() {
    assert_caught("guards.rs", "self.decided + self.take_within", "now", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn refreshing_the_vip_late() {
    assert_caught("guards.rs", "Action::Refresh { by } => self.is_in_time(by, now),", "", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn sending_a_stale_heartbeat() {
    assert_caught("guards.rs", "=> is_fresh && is_on_link", "=> is_on_link", "without the VIP");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn acting_as_the_holder_of_a_vip_that_was_refused() {
    assert_caught("guards.rs", "self.address_failure.is_none()", "true", "without the VIP");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn sending_go_after_a_release_that_failed() {
    assert_caught("guards.rs", "Action::Send { .. } if self.unreleased", "Action::Send { .. } if false", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn releasing_the_lease_after_a_release_that_failed() {
    assert_caught(
        "guards.rs",
        "Action::Write(_) if self.unreleased",
        "Action::Write(_) if false",
        "releases the Lease",
    );
}
