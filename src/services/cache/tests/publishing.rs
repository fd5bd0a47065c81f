//! What the Services show of their addresses, who writes it, and how often.

use k8s_openapi::jiff::Timestamp;

use super::nodes::with_condition;
use super::*;
use crate::base::Mac;
use crate::election::assign::{Cause, Departure, Outcome};
use crate::services::Observation;

const ROUTED: &str = "ROUTE_TABLE=198";
const ADDRESS: &str = "192.0.2.1";
const SINCE: &str = "since 1970-01-01T00:00:00Z";

/// A cluster seen from `n1`, with a clock.
struct Publisher {
    cluster: Cluster,
    now: Instant,
    events: Vec<String>,
}

impl Publisher {
    /// It starts with the Service `x/web` at [`ADDRESS`].
    fn new(words: &str, is_leading: bool) -> Self {
        let mut cluster = Cluster::new(words);
        cluster.apply("x/web", asking(ADDRESS));
        cluster.cache.set_leading(is_leading);
        Self { cluster, now: Instant::now(), events: Vec::new() }
    }

    /// Lets this many seconds pass, and returns the Services that were written to.
    fn run_for(&mut self, seconds: u32) -> Vec<String> {
        let mut written = Vec::new();
        for _ in 0..seconds * 20 {
            if let Ok(publication) = self.cluster.cache.next_publication(self.now) {
                self.land(&publication);
                written.push(publication.key.to_string());
            }
            self.now += PACE;
        }
        written
    }

    fn land(&mut self, publication: &Publication) {
        crate::services::publisher::apply(self.cluster.objects.get_mut(&*publication.key).unwrap(), publication);
        self.cluster.cache.attempted(self.now, publication, false);
        self.events.extend(publication.events.iter().map(|event| format!("{}: {}", event.reason, event.message)));
        self.cluster.apply(&publication.key, json!({}));
    }

    fn observe(&mut self, observation: Observation) {
        self.cluster.cache.observe(Timestamp::UNIX_EPOCH, observation);
    }

    fn on_link(&mut self, address: &str, outcome: Outcome) {
        self.observe(Observation::OnLink { address: ip(address), outcome, departure: None });
    }

    fn moved(&mut self, address: &str, from: &str, to: &str, cause: Cause) {
        let departure = Some(Departure { from: from.into(), cause });
        self.observe(Observation::OnLink { address: ip(address), outcome: held(to), departure });
    }

    fn route(&mut self, obstacle: Option<&'static str>) {
        self.observe(Observation::Route { address: ip(ADDRESS), obstacle });
    }

    /// Another node writes that it announces the address of `x/web`.
    fn claim(&mut self, place: &str) {
        let condition = json!({ "type": "vipd/Served", "status": "True", "reason": "Announced", "message": "theirs" });
        self.cluster.write("x/web", json!({ "status": { "conditions": [condition] } }));
        self.cluster.apply("x/web", annotated("vipd/status", &format!("{ADDRESS} is {place} {SINCE}")));
    }

    fn condition(&self, key: &str) -> String {
        let condition = &self.cluster.objects[key]["status"]["conditions"][0];
        ["status", "reason"].map(|field| condition[field].as_str().unwrap_or("none")).join(" ")
    }

    fn annotation(&self, key: &str) -> &str {
        self.cluster.objects[key]["metadata"]["annotations"]["vipd/status"].as_str().unwrap_or_default()
    }
}

fn held(node: &str) -> Outcome {
    Outcome::Held(node.into())
}

fn routed_to(node: &str) -> String {
    format!("routed to {node} and any other eligible node")
}

fn local(address: &str) -> Value {
    let mut service = asking(address);
    service["spec"]["externalTrafficPolicy"] = "Local".into();
    service
}

#[test]
fn each_move_is_written_once_with_its_reason_and_outlasts_the_leader() {
    let mut leader = Publisher::new("KUBE_VIP_HOST_ANNOTATION=true", true);
    assert_eq!(leader.run_for(2).len(), 0);
    leader.on_link(ADDRESS, held("n2"));
    assert_eq!((leader.run_for(1).len(), leader.condition("x/web").as_str()), (1, "True Announced"));

    leader.moved(ADDRESS, "n2", "n3", Cause::Silent);
    assert_eq!(leader.run_for(1).len(), 0, "nothing is written during the failover");
    assert_eq!(leader.run_for(600).len(), 1);
    let line = format!("192.0.2.1 is on n3 {SINCE} (n2 fell silent)");
    assert_eq!(leader.annotation("x/web"), line);
    assert_eq!(leader.cluster.objects["x/web"]["metadata"]["annotations"]["kube-vip.io/vipHost"], "n3");
    assert_eq!(leader.events, ["Announced: n2 holds 192.0.2.1", "Moved: 192.0.2.1 moved to n3: n2 fell silent"]);

    leader.observe(Observation::NotLeading(ip(ADDRESS)));
    assert_eq!(leader.run_for(10).len(), 0);
    leader.on_link(ADDRESS, held("n3"));
    assert_eq!((leader.run_for(10).len(), leader.annotation("x/web")), (0, &*line));

    leader.observe(Observation::PreviousLeader("n3".into()));
    leader.on_link(ADDRESS, held("n1"));
    leader.run_for(2);
    assert!(leader.annotation("x/web").ends_with("(vipd on n3 stopped)"));
}

#[test]
fn a_reason_that_the_watch_brings_late_is_used_unless_the_move_is_shown_already() {
    for (seconds_late, why) in [(0, "(n2 is cordoned)"), (2, "(n2 was drained)")] {
        let mut leader = Publisher::new("FOLLOW_CORDON=true", true);
        leader.cluster.node("n2", json!({}));
        leader.on_link(ADDRESS, held("n2"));
        leader.run_for(1);
        leader.moved(ADDRESS, "n2", "n3", Cause::Drained);
        leader.run_for(seconds_late);
        leader.cluster.node("n2", json!({ "spec": { "unschedulable": true } }));
        leader.run_for(2);
        assert_eq!(leader.annotation("x/web"), format!("{ADDRESS} is on n3 {SINCE} {why}"));
    }
}

#[test]
fn a_new_address_is_not_served_until_it_is_announced_and_a_former_load_balancer_shows_nothing() {
    let mut leader = Publisher::new("", true);
    leader.on_link(ADDRESS, held("n2"));
    leader.run_for(1);
    leader.cluster.apply("x/web", asking("192.0.2.2"));
    assert_eq!(leader.condition("x/web"), "none none");
    leader.run_for(10);
    assert_eq!(leader.condition("x/web"), "False NotAnnounced");
    leader.on_link("192.0.2.2", held("n2"));
    leader.run_for(1);
    assert_eq!(leader.condition("x/web"), "True Announced");

    leader.cluster.apply("x/web", json!({ "spec": { "type": "ClusterIP" } }));
    leader.run_for(2);
    assert_eq!((leader.condition("x/web").as_str(), leader.annotation("x/web")), ("none none", ""));
}

#[test]
fn a_new_service_does_not_wait_behind_a_large_move() {
    let mut leader = Publisher::new("", true);
    let addresses = Vec::from_iter((1..=200).map(|host| format!("192.0.2.{host}")));
    for (number, address) in addresses.iter().enumerate().skip(1) {
        leader.cluster.apply(&format!("x/{number}"), asking(address));
    }
    addresses.iter().for_each(|address| leader.on_link(address, held("n2")));
    leader.run_for(10);
    addresses.iter().for_each(|address| leader.moved(address, "n2", "n3", Cause::Silent));
    assert_eq!(leader.run_for(2).len(), 20);
    leader.cluster.apply("x/new", asking("192.0.2.201"));
    leader.on_link("192.0.2.201", held("n3"));
    let written = leader.run_for(60);
    assert_eq!((written[0].as_str(), written.len()), ("x/new", 181));
}

#[test]
fn a_service_that_gets_no_traffic_says_why() {
    let mut leader = Publisher::new("", true);
    leader.on_link(ADDRESS, Outcome::ForeignHost(Mac([2, 0, 0, 0, 0, 9])));
    leader.cluster.apply("x/bare", json!({}));
    leader.cluster.apply("x/filtered", asking("192.0.2.2"));
    leader.on_link("192.0.2.2", Outcome::Unreachable("n2".into()));
    for (key, address, nodes) in [
        ("x/idle", "192.0.2.3", ""),
        ("x/far", "192.0.2.4", "n9"),
        ("x/one", "192.0.2.5", "n2"),
        ("x/two", "192.0.2.5", "n3"),
    ] {
        leader.cluster.apply(key, local(address));
        leader.cluster.endpoints(key, nodes);
        leader.on_link(address, if address.ends_with('5') { held("n2") } else { Outcome::Nowhere });
    }
    leader.run_for(10);
    for (key, reason, words) in [
        ("x/web", "ForeignHost", "with the MAC 02:00:00:00:00:09, answers for 192.0.2.1"),
        ("x/bare", "NoAddress", "vipd has no pool"),
        ("x/filtered", "Unreachable", "n2 holds 192.0.2.2 and is not heard to answer"),
        ("x/idle", "NoEndpoints", "no ready endpoint"),
        ("x/far", "NoNode", "its endpoints are on n9, where no vipd can hold 192.0.2.4"),
        ("x/two", "EndpointsElsewhere", "on n3, but it shares 192.0.2.5 with x/one, which has it on n2"),
    ] {
        assert_eq!(leader.condition(key), format!("False {reason}"));
        assert!(leader.annotation(key).contains(words), "{}", leader.annotation(key));
        assert_eq!(leader.events.iter().filter(|event| event.starts_with(reason)).count(), 1);
        assert_eq!(leader.cluster.cache.report(false).unserved[reason], 1);
    }
    assert_eq!(leader.condition("x/one"), "True Announced");
    assert_eq!(leader.run_for(600).len(), 0);
}

#[test]
fn a_problem_keeps_the_condition_and_is_shown_in_the_annotation() {
    let mut leader = Publisher::new("", true);
    leader.cluster.apply("x/web", asking("junk"));
    leader.on_link(ADDRESS, held("n2"));
    assert_eq!((leader.run_for(60).len(), leader.condition("x/web").as_str()), (1, "False BadRequest"));
    assert!(leader.annotation("x/web").starts_with(&format!("192.0.2.1 is on n2 {SINCE}\nNot served: vipd/addresses")));
}

#[test]
fn the_leaders_of_a_partition_overwrite_each_other_ever_less_often() {
    let mut leader = Publisher::new("", true);
    leader.on_link(ADDRESS, held("n1"));
    let mut writes = 0;
    for _ in 0..600 {
        if !leader.run_for(1).is_empty() {
            writes += 1;
            leader.claim("on n2");
        }
    }
    assert!((8..=14).contains(&writes) && leader.events.len() <= 4, "{writes} {:?}", leader.events);
}

#[test]
fn a_node_that_knows_nothing_of_an_address_writes_nothing() {
    let mut member = Publisher::new("", false);
    assert_eq!(member.run_for(60).len(), 0);
    let mut member = Publisher::new(ROUTED, false);
    member.route(Some("it is drained"));
    assert_eq!(member.run_for(60).len(), 0);
    member.claim(&routed_to("n2"));
    member.route(None);
    assert_eq!(member.run_for(60).len(), 0);
}

#[test]
fn a_route_is_claimed_by_a_node_that_has_it_and_taken_back_when_it_ends() {
    let mut member = Publisher::new(ROUTED, false);
    member.route(None);
    member.run_for(2);
    assert_eq!(member.annotation("x/web"), format!("{ADDRESS} is {} {SINCE}", routed_to("n1")));
    member.route(Some("it is drained"));
    member.run_for(60);
    assert_eq!(member.condition("x/web"), "Unknown Unconfirmed");
    member.cluster.cache.set_leading(true);
    member.run_for(10);
    assert_eq!(
        member.annotation("x/web"),
        "Not served: no node announces a route to 192.0.2.1. n1 does not, as it is drained"
    );

    member.route(None);
    member.run_for(1);
    assert_eq!(member.condition("x/web"), "True Announced");
    let retraction = member.cluster.cache.retractions(member.now, false).pop().unwrap();
    member.land(&retraction);
    assert_eq!(member.condition("x/web"), "Unknown Unconfirmed");
}

#[test]
fn the_leader_takes_back_the_claim_of_a_failed_node_once() {
    let mut leader = Publisher::new(ROUTED, true);
    leader.route(Some("it is not eligible"));
    leader.cluster.node("n2", with_condition("Ready", "True"));
    leader.claim(&routed_to("n2"));
    leader.cluster.node("n2", with_condition("Ready", "Unknown"));
    leader.run_for(10);
    assert_eq!(leader.condition("x/web"), "False NotAnnounced");
    // Only its kubelet has failed.
    leader.claim(&routed_to("n2"));
    leader.run_for(600);
    assert_eq!(leader.condition("x/web"), "True Announced");

    leader.observe(Observation::PreviousLeader("n2".into()));
    leader.run_for(10);
    assert_eq!(leader.condition("x/web"), "False NotAnnounced");
}

#[test]
fn a_route_that_names_no_node_is_replaced_or_taken_back_once() {
    let mut member = Publisher::new(ROUTED, false);
    member.cluster.node("n1", json!({}));
    member.route(None);
    member.claim(&routed_to("gone"));
    member.run_for(10);
    assert!(member.annotation("x/web").contains(&routed_to("n1")));

    member.route(Some("it is drained"));
    member.claim(&routed_to("gone"));
    let copy = member.cluster.objects["x/web"].clone();
    member.cluster.cache.set_leading(true);
    member.run_for(10);
    assert_eq!(member.condition("x/web"), "False NotAnnounced");

    member.cluster.delete("x/web");
    member.cluster.apply("x/web", copy);
    member.run_for(10);
    assert_eq!(member.condition("x/web"), "False NotAnnounced");

    // A daemon need not have a Node.
    member.claim(&routed_to("gone"));
    member.run_for(600);
    assert_eq!(member.condition("x/web"), "True Announced");
}

#[test]
fn an_address_that_is_announced_in_both_ways_is_served_only_with_both() {
    let mut leader = Publisher::new(
        r#"BGP_AS=65000 BGP_PEER=198.51.100.1:65001 POOLS=[{"name":"all","addresses":"192.0.2.1","announce":"both"}]"#,
        true,
    );
    leader.on_link(ADDRESS, held("n2"));
    leader.route(Some("it is drained"));
    leader.run_for(10);
    assert_eq!(leader.condition("x/web"), "False NotAnnounced");
    leader.route(None);
    leader.run_for(1);
    assert_eq!((leader.condition("x/web").as_str(), leader.annotation("x/web").lines().count()), ("True Announced", 2));
    leader.on_link(ADDRESS, Outcome::Nowhere);
    leader.run_for(2);
    assert_eq!(leader.condition("x/web"), "False NoNode");
}

#[test]
fn an_unfit_node_keeps_its_route_until_a_fit_one_has_claimed_it() {
    let mut unfit = Publisher::new(ROUTED, true);
    let keeps_route = |node: &Publisher, address| node.cluster.wanted[&ip(address)].lacks_fit_node;
    unfit.cluster.node("n2", json!({}));
    unfit.route(None);
    unfit.run_for(1);
    unfit.cluster.node("n1", with_condition("NetworkUnavailable", "True"));
    assert!(keeps_route(&unfit, ADDRESS), "n2 may run no vipd");
    unfit.claim(&routed_to("n2"));
    assert!(!keeps_route(&unfit, ADDRESS));

    unfit.cluster.apply("x/new", asking("192.0.2.2"));
    assert!(!keeps_route(&unfit, "192.0.2.2"));
    unfit.run_for(10);
    assert!(keeps_route(&unfit, "192.0.2.2"), "no node has claimed it");

    let mut fit = Publisher::new(ROUTED, false);
    fit.claim(&routed_to("n2"));
    fit.route(None);
    assert_eq!(fit.run_for(10).len(), 0);
    fit.cluster.node("n2", with_condition("NetworkUnavailable", "True"));
    fit.run_for(10);
    assert!(fit.annotation("x/web").contains(&routed_to("n1")));
}
