//! Shows that the simulator can fail. Each test breaks one rule, and requires random seeds to find the damage.

use crate::runs::assert_caught_by;

fn assert_caught(file: &str, right: &str, wrong: &str, failure: &str) {
    assert_caught_by(&["no_seed_breaks_a_promise"], file, right, wrong, failure);
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn taking_one_expired_address_to_stand_for_all() {
    assert_caught("assign/leader/expiring.rs", "&silent & assigned", "&silent | assigned", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn assigning_an_address_before_it_is_released() {
    assert_caught(
        "assign/leader/assignment.rs",
        "member.has_applied(cx, *version)",
        "(*version > crate::election::assign::Version(0))",
        "P2",
    );
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn following_a_leader_that_hears_nobody() {
    assert_caught(
        "assign/leader/mod.rs",
        "if self.presence.is_isolated { Beacon::Isolated }",
        "if false { Beacon::Isolated }",
        "client",
    );
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn releasing_addresses_when_the_api_is_gone() {
    assert_caught(
        "assign/machine.rs",
        "SyncState::Stale => Eligibility::Stale",
        "SyncState::Stale => Eligibility::Leaving",
        "P4",
    );
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn taking_an_address_late() {
    assert_caught("guards.rs", "self.may_take(addresses, *by, now)", "true", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn refreshing_an_address_late() {
    assert_caught("guards.rs", "self.check_refresh(*by, now)", "true", "P2");
}

#[test]
#[ignore = "compiles a broken simulator: tests/run runs it"]
fn reporting_a_release_that_failed() {
    assert_caught("guards.rs", "&& self.unreleased.is_empty()", "", "P2");
}
