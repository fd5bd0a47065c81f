//! Events that the API server cannot take at first.

use super::*;

const EVENTS: &str = "/api/v1/namespaces/default/events";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// Nothing listens at the webhook's address, so the server answers each new event with 500.
fn fail_events(cluster: &Cluster) {
    let webhook = json!({
        "name": "events.vipd.test",
        "clientConfig": { "url": "https://127.0.0.1:1" },
        "rules": [{ "operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["events"] }],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    cluster.insist("POST", WEBHOOKS, &json!({ "metadata": { "name": "events" }, "webhooks": [webhook] }));
    let event = json!({ "metadata": { "name": "trial" }, "involvedObject": { "namespace": "default" } });
    wait_until("events fail", || cluster.request("POST", &format!("{EVENTS}?dryRun=All"), &event).is_none());
}

#[test]
fn an_event_that_the_server_fails_is_posted_later_and_holds_up_no_service_and_no_other_event() {
    let cluster = Lab::with_nodes(["a"]).cluster_for_services();
    let [a] = cluster.lab.each_node();
    cluster.allow_events();
    cluster.add_node_object(&a);
    fail_events(&cluster);
    cluster.add_service("first", &[ipv4(130)]);
    a.start_services("").wait_for_log("an event will be posted later, as the API server answered 500");

    cluster.add_service("second", &[ipv4(131)]);
    wait_until("the second Service shows its holder", || {
        cluster.insist("GET", &format!("{SERVICES}/second"), &Value::Null).to_string().contains("192.0.2.131 is on a")
    });

    let mut configuration = cluster.insist("GET", &format!("{WEBHOOKS}/events"), &Value::Null);
    configuration["webhooks"][0]["matchConditions"] =
        json!([{ "name": "first", "expression": "object.involvedObject.name == 'first'" }]);
    cluster.put(&format!("{WEBHOOKS}/events"), &configuration);
    cluster.wait_for_event("second", "a holds 192.0.2.131");

    // A starting server refuses vipd in the same way.
    let role = cluster.insist("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/vip", &Value::Null);
    cluster.grant(role["rules"].as_array().unwrap().split_last().unwrap().1.into());
    let tries = || cluster.requests().iter().filter(|request| request["requestURI"] == EVENTS).count();
    let before = tries();
    wait_until("vipd tries again", || tries() > before);
    cluster.insist("DELETE", &format!("{WEBHOOKS}/events"), &Value::Null);
    cluster.allow_events();
    cluster.wait_for_event("first", "a holds 192.0.2.130");
}
